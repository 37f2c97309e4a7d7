"""PTX that turns a word of 4- or 8-bit codes into pairs of halves by logic and FMA, as conversions are far slower.

An integer that is ORed into the low bits of 1024.0 adds itself to that (Kim and others, 2022). A small float's bits
are a float16's, but for their place and the exponent's bias.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.ir.packed_weights import Code

_AND_OR = "0xea"


def half_type(code: Code, wanted: DType) -> DType:
    """What the codes can be turned into. Only four bits fit in a bfloat16's mantissa."""
    return wanted if code is Code.INT4 and wanted.is_half else DType.FLOAT16


def to_halves(code: Code, count: int, dtype: DType, *, has_zeros: bool) -> tuple[str, str]:
    """The text and its constraints, for `count` codes' numbers less their zero points, in a `half_type`. Exact.

    It takes the word, repeated for each code, and then any zero points in that type. Four-bit codes come out in the
    order 0, 4, 1, 5, 2, 6, 3, 7.
    """
    pairs, fma = count // 2, f"fma.rn.{'f16' if dtype is DType.FLOAT16 else 'bf16'}x2"
    zero = f"${pairs + count}" if has_zeros else _both(code.usual_zero, dtype)
    lines = [".reg .b32 word, zero, minus, high, bits, factor, addend", f"mov.b32 word, ${pairs}"]
    lines += [f"mov.b32 zero, {zero}", f"mov.b32 minus, {_both(-1, dtype)}"]
    for pair in range(pairs):
        placing, factor, addend = _placed(code, pair, dtype)
        lines += [*placing, f"mov.b32 factor, {_both(factor, dtype)}", f"mov.b32 addend, {_both(addend, dtype)}"]
        lines += [f"{fma} addend, zero, minus, addend", f"{fma} ${pair}, bits, factor, addend"]
    return f"{{ {'; '.join(lines)}; }}", ",".join(["=r"] * pairs + ["r"] * (count + pairs * has_zeros))


def _placed(code: Code, pair: int, dtype: DType) -> tuple[list[str], float, float]:
    """What puts two codes in `bits`, and the factor and the addend that make their numbers of that."""
    if code is Code.INT4:
        base, place = (1024, pair % 2) if dtype is DType.FLOAT16 else (128, 0)
        masking = f"lop3.b32 bits, high, {0xF000F << 4 * place:#x}, {_both(base, dtype)}, {_AND_OR}"
        return [f"shr.u32 high, word, {4 * (pair - place)}", masking], 16**-place, -base * 16**-place
    if code is Code.INT8:
        return [f"prmt.b32 bits, word, 0x64, {0x4140 + 0x202 * pair:#x}"], 1, -1024
    if code is Code.FP4:
        to_top, shift, magnitude, bias = f"shl.b32 high, word, {12 - 4 * pair}", 3, 0x0E000E00, 1
    else:
        to_top, shift, magnitude, bias = f"prmt.b32 high, word, 0, {0x1404 + 0x2020 * pair:#x}", 1, 0x3F803F80, 7
    unsigned = f"shr.u32 bits, high, {shift}", f"and.b32 bits, bits, {magnitude:#x}"
    return [to_top, *unsigned, f"lop3.b32 bits, high, 0x80008000, bits, {_AND_OR}"], 2 ** (15 - bias), 0


def _both(number: float, dtype: DType) -> str:
    return hex(0x10001 * int(np.array(number, dtype.numpy).view(np.uint16)))
