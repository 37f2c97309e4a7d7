"""Running inline PTX whose results are pairs of halves, an instruction at a time, so that its bit tricks are tested."""

import ml_dtypes
import numpy as np


def _on_halves(function, dtype=np.float16):
    def apply(*words):
        halves = (np.ascontiguousarray(own).view(dtype).astype(np.float64) for own in words)
        return function(*halves).astype(dtype).view(np.uint32)

    return apply


def _lop3(a, b, c, table):
    minterms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8))
    return sum(term * (table >> row & 1) for row, term in enumerate(minterms))


def _prmt(low, high, selector):
    both = low.astype(np.uint64) | high.astype(np.uint64) << 32
    return sum((both >> 8 * (selector >> 4 * at & 7) & 0xFF) << 8 * at for at in range(4)).astype(np.uint32)


_INSTRUCTIONS = {
    "mov.b32": lambda word: word,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "mul.f16x2": _on_halves(np.multiply),
    "fma.rn.f16x2": _on_halves(lambda a, b, c: a * b + c),
    "fma.rn.bf16x2": _on_halves(lambda a, b, c: a * b + c, ml_dtypes.bfloat16),
}


def run(text, arrays, pack):
    """Each `pack` neighbouring elements of an array are its registers, numbered on from those of the result."""
    arrays = np.broadcast_arrays(*arrays)
    given = [word for own in arrays for word in np.ascontiguousarray(own).reshape(-1, pack).view(np.uint32).T]
    registers = {f"${number}": word for number, word in enumerate(given, pack // 2)}
    for statement in text.strip("{ };").split("; "):
        name, result, *sources = statement.replace(",", "").split()
        if name != ".reg":
            words = (registers[own] if own in registers else np.full_like(given[0], int(own, 0)) for own in sources)
            registers[result] = _INSTRUCTIONS[name](*words)
    return (
        np.stack([registers[f"${number}"] for number in range(pack // 2)], 1).view(np.float16).reshape(arrays[0].shape)
    )
