"""PTX that turns a word of 4- or 8-bit codes into float16 pairs by logic and FMA, as conversions run at an eighth the rate.

An integer that is ORed into the low bits of 1024.0 adds itself to that (Kim and others, 2022). A small float's bits
are a float16's, but for their place and the exponent's bias.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.ir.packed_weights import Code

_AND_OR = "0xea"


def to_halves(code: Code) -> tuple[str, str]:
    """The text and its constraints, for each code's number less the usual zero point. Exact.

    Four-bit codes come out in the order 0, 4, 1, 5, 2, 6, 3, 7.
    """
    pairs = code.per_word // 2
    lines = [line for pair in range(pairs) for line in _pair(code, pair, f"${pair}")]
    text = f"{{ .reg .b32 word, high, bits, factor, addend; mov.b32 word, ${pairs}; {'; '.join(lines)}; }}"
    return text, ",".join(["=r"] * pairs + ["r"] * code.per_word)


def _pair(code: Code, pair: int, result: str) -> list[str]:
    if code is Code.INT4:
        step = 16 ** (pair % 2)
        lines = [f"shr.u32 high, word, {pair // 2 * 8}", f"lop3.b32 bits, high, {0xF000F * step:#x}, {_both(1024)}, {_AND_OR}"]
        factor, addend = 1 / step, -1024 / step - code.usual_zero
    elif code is Code.INT8:
        lines = [f"prmt.b32 bits, word, 0x64, {0x4140 + 0x202 * pair:#x}"]
        factor, addend = 1, -1024 - code.usual_zero
    else:
        to_top = f"shl.b32 high, word, {12 - 4 * pair}" if code is Code.FP4 else f"prmt.b32 high, word, 0, {0x1404 + 0x2020 * pair:#x}"
        shift, magnitude, bias = (3, 0x0E000E00, 1) if code is Code.FP4 else (1, 0x3F803F80, 7)
        lines = [to_top, f"shr.u32 bits, high, {shift}", f"and.b32 bits, bits, {magnitude:#x}"]
        lines.append(f"lop3.b32 bits, high, 0x80008000, bits, {_AND_OR}")
        factor, addend = 2 ** (15 - bias), -0.0
    constants = f"mov.b32 factor, {_both(factor)}", f"mov.b32 addend, {_both(addend)}"
    return [*lines, *constants, f"fma.rn.f16x2 {result}, bits, factor, addend"]


def _both(number: float) -> str:
    return hex(0x10001 * int(np.float16(number).view(np.uint16)))
