"""Converting between real numbers and the integers that stand for them: real = (integer - zero) * scale."""

from __future__ import annotations

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views


def spread(parameter: Value, data: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each position along `axis`, or for each block along it."""
    if sizes.product(parameter.shape) == 1:
        return views.reshape(parameter, ())
    axis = core.normalise_axis(axis, data.rank)
    extent = data.shape[axis]
    if block <= 0:
        return views.reshape(parameter, views.replaced([1] * data.rank, axis, extent))
    parameter = views.broadcast_to(parameter, views.replaced(data.shape, axis, sizes.ceil_divide(extent, block)))
    return views.reindex(parameter, data.shape, views.replaced(data.axes, axis, data.axes[axis] // block))


def centred(integers: Value, zero: Value | None) -> Value:
    if not integers.dtype.is_integer:
        raise ModelError(f"a quantised tensor must be integers, not {integers.dtype}")
    wide = op.cast(integers, DType.INT32)
    return wide if zero is None else op.subtract(wide, op.cast(zero, DType.INT32))


def dequantise(integers: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return op.cast(op.multiply(op.cast(centred(integers, zero), DType.FLOAT32), op.cast(scale, DType.FLOAT32)), dtype)


def rounded(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """A real number that has been divided by its scale, as the nearest integer that the type has."""
    if not dtype.is_integer:
        raise ModelError(f"a quantised tensor must be integers, not {dtype}")
    whole = op.round_even(op.widen(steps))
    return op.cast(whole if zero is None else op.add(whole, op.cast(zero, whole.dtype)), dtype)
