"""PTX that turns a word of 4- or 8-bit codes into float16 pairs by logic and FMA, as conversions are far slower.

An integer that is ORed into the low bits of 1024.0 adds itself to that (Kim and others, 2022). A small float's bits
are a float16's, but for their place and the exponent's bias.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.ir.packed_weights import Code

_AND_OR = "0xea"


def to_halves(code: Code, count: int, *, has_zeros: bool) -> tuple[str, str]:
    """The text and its constraints, for `count` codes' numbers less their zero points. Exact.

    It takes the word, repeated for each code, and then any zero points as float16. Four-bit codes come out in the
    order 0, 4, 1, 5, 2, 6, 3, 7.
    """
    pairs = count // 2
    zero = f"${pairs + count}" if has_zeros else _both(code.usual_zero)
    lines = [".reg .b32 word, zero, high, bits, factor, addend", f"mov.b32 word, ${pairs}", f"mov.b32 zero, {zero}"]
    for pair in range(pairs):
        placing, factor, addend = _placed(code, pair)
        lines += [*placing, f"mov.b32 factor, {_both(factor)}", f"mov.b32 addend, {_both(addend)}"]
        lines += ["sub.f16x2 addend, addend, zero", f"fma.rn.f16x2 ${pair}, bits, factor, addend"]
    return f"{{ {'; '.join(lines)}; }}", ",".join(["=r"] * pairs + ["r"] * (count + pairs * has_zeros))


def _placed(code: Code, pair: int) -> tuple[list[str], float, float]:
    """What puts two codes in `bits`, and the factor and the addend that make their numbers of that."""
    if code is Code.INT4:
        step = 16 ** (pair % 2)
        masking = f"lop3.b32 bits, high, {0xF000F * step:#x}, {_both(1024)}, {_AND_OR}"
        return [f"shr.u32 high, word, {pair // 2 * 8}", masking], 1 / step, -1024 / step
    if code is Code.INT8:
        return [f"prmt.b32 bits, word, 0x64, {0x4140 + 0x202 * pair:#x}"], 1, -1024
    if code is Code.FP4:
        to_top, shift, magnitude, bias = f"shl.b32 high, word, {12 - 4 * pair}", 3, 0x0E000E00, 1
    else:
        to_top, shift, magnitude, bias = f"prmt.b32 high, word, 0, {0x1404 + 0x2020 * pair:#x}", 1, 0x3F803F80, 7
    unsigned = f"shr.u32 bits, high, {shift}", f"and.b32 bits, bits, {magnitude:#x}"
    return [to_top, *unsigned, f"lop3.b32 bits, high, 0x80008000, bits, {_AND_OR}"], 2 ** (15 - bias), 0


def _both(number: float) -> str:
    return hex(0x10001 * int(np.float16(number).view(np.uint16)))
