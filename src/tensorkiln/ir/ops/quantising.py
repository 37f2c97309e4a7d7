"""Quantise and dequantise: real = (quantised - zero) * scale."""

from __future__ import annotations

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.ops.broadcasting import broadcast_shape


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


def quantise(real: Value, scale: op.Operand, zero: op.Operand | None, dtype: DType) -> Value:
    if not (dtype.is_integer and dtype.bits <= 16) and dtype is not DType.FLOAT8:
        raise ModelError(f"a quantised tensor can't be {dtype}")
    return _converted(Function.QUANTISE, op.cast(real, DType.FLOAT32), scale, zero, dtype)


def dequantise(quantised: Value, scale: op.Operand, zero: op.Operand | None = None) -> Value:
    return _converted(Function.DEQUANTISE, quantised, scale, zero, DType.FLOAT32)


def centred(integers: Value, zero: Value | None) -> Value:
    if not integers.dtype.is_integer or integers.dtype.bits > 16:
        raise ModelError(f"a quantised tensor must be small integers, not {integers.dtype}")
    return op.cast(dequantise(integers, 1, zero), DType.INT32)


def _converted(function: Function, source: Value, scale: op.Operand, zero: op.Operand | None, dtype: DType) -> Value:
    operands = [source, _parameter(scale), _parameter(0 if zero is None else zero)]
    if DType.FLOAT8 in (source.dtype, dtype) and not is_always(operands[2], 0):
        raise ModelError("the zero point of 8-bit floats must be 0")
    shape = broadcast_shape(*(operand.shape for operand in operands))
    return core.make(primitives.Elementwise(function), [views.align(item, shape) for item in operands], dtype, shape)


def _parameter(given: op.Operand) -> Value:
    return uniform(op.cast(given, DType.FLOAT32) if isinstance(given, Value) else core.constant(given, DType.FLOAT32))


def uniform(value: Value) -> Value:
    """A constant that is the same throughout as one number, which kernels need not load."""
    if value.array is not None and value.array.size > 1 and is_always(value, value.array.flat[0]):
        return core.constant(value.array.flat[0])
    return value


def is_always(value: Value, number: float) -> bool:
    return value.array is not None and bool((value.array == number).all())
