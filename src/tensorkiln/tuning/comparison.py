"""A kernel that counts where two buffers disagree, so that large results never have to leave the device."""

from __future__ import annotations

import functools

from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel, Chain, Kernel, LoopKernel, Slot
from tensorkiln.ir.scalars import Load, Scalar, apply

CHUNK = 64
CHUNKS = sizes.Symbol(0, "chunks", 1, 1 << 10, 1 << 34)
WIDTH = 128
"""The buffers are compared in CHUNKS blocks of CHUNK rows of WIDTH elements, with a count for each column."""

# The trial data make sums exact in any order, so only a rounding or two of the stored type may differ.
_TOLERANCES = {
    DType.FLOAT8: 2.0**-2,
    DType.BFLOAT16: 2.0**-6,
    DType.FLOAT16: 2.0**-9,
    DType.FLOAT32: 1e-4,
    DType.FLOAT64: 1e-10,
}


def comparison_for(kernel: Kernel, store: scalars.Store) -> LoopKernel:
    dtype = store.value.dtype
    tolerance = _TOLERANCES.get(dtype, 0)
    if isinstance(store.value, scalars.Apply) and store.value.function is Function.QUANTISE:
        tolerance = 1
    elif isinstance(kernel, AttentionKernel | Chain) and dtype.is_float and dtype is not DType.FLOAT8:
        # One product's results are rounded for the next, and which way may depend on the tactic.
        rounded = DType.FLOAT16 if kernel.arithmetic.tf32 else kernel.arithmetic.operands
        tolerance = 8 * max(tolerance, _TOLERANCES[rounded] if rounded.bits > 8 else 0)
    return _comparison(dtype, tolerance)


@functools.cache
def _comparison(dtype: DType, tolerance: float) -> LoopKernel:
    chunk, row, column = sizes.Axis("chunk", CHUNKS), sizes.Axis("term", CHUNK), sizes.Axis("column", WIDTH)
    compared = Slot(dtype, (CHUNKS, CHUNK, WIDTH))
    offset = sizes.flatten_index((chunk, row, column), compared.shape)
    got, wanted = (scalars.cast(Load(dtype, slot, offset), dtype.computed_as) for slot in (0, 1))
    agree = apply(Function.EQUAL, got, wanted)
    if dtype.is_float:
        agree = apply(Function.OR, agree, _nearly_equal(got, wanted, tolerance))
    elif tolerance:
        gap = apply(Function.SUBTRACT, *(scalars.cast(codes, DType.INT32) for codes in (got, wanted)))
        agree = apply(Function.LESS_EQUAL, apply(Function.ABSOLUTE, gap), scalars.literal(tolerance, DType.INT32))
    differences = apply(Function.WHERE, agree, scalars.literal(0, DType.UINT8), scalars.literal(1, DType.UINT8))
    store = scalars.Store(2, chunk * WIDTH + column, scalars.Fold(DType.UINT8, Function.ADD, (row,), differences))
    return LoopKernel((compared, compared, Slot(DType.UINT8, (CHUNKS, WIDTH))), store, (chunk, column))


def _nearly_equal(got: Scalar, wanted: Scalar, tolerance: float) -> Scalar:
    """Within the tolerance, relative to the smaller of them or to 1/4; or both NaN."""
    smaller = apply(Function.MINIMUM, apply(Function.ABSOLUTE, got), apply(Function.ABSOLUTE, wanted))
    scale = apply(Function.MAXIMUM, smaller, scalars.literal(0.25, got.dtype))
    allowed = apply(Function.MULTIPLY, scale, scalars.literal(tolerance, got.dtype))
    close = apply(Function.LESS, apply(Function.ABSOLUTE, apply(Function.SUBTRACT, got, wanted)), allowed)
    a_number = apply(Function.OR, apply(Function.EQUAL, got, got), apply(Function.EQUAL, wanted, wanted))
    return apply(Function.OR, close, apply(Function.XOR, a_number, scalars.literal(True, DType.BOOL)))
