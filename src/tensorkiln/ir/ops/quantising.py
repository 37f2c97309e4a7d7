"""Quantise and dequantise: real = (quantised - zero) * scale."""

from __future__ import annotations

import numpy as np

from tensorkiln.constants.tracing import assume
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import fixed_contents, is_fixed
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, packing, views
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
    if not (dtype.is_integer and dtype.bits <= 16) and dtype not in (DType.FLOAT8, DType.FLOAT4):
        raise ModelError(f"a quantised tensor can't be {dtype}")
    return _converted(Function.QUANTISE, op.cast(real, DType.FLOAT32), scale, zero, dtype)


def dequantise(quantised: Value, scale: op.Operand, zero: op.Operand | None = None) -> Value:
    return _converted(Function.DEQUANTISE, quantised, scale, zero, DType.FLOAT32)


def dequantise_along(quantised: Value, scale: Value, zero: Value | None, axis: int, block: int, dtype: DType) -> Value:
    """With parameters as `spread` takes them. Constant weights in blocks are packed; others wait for the passes."""
    if quantised.dtype.is_float and zero and not is_always(zero, 0):
        raise ModelError(f"the zero point of {quantised.dtype.bits}-bit floats must be 0")
    is_constant = quantised.array is not None and is_fixed(scale) and (zero is None or is_fixed(zero))
    if is_constant and quantised.rank > 1 and packing.can_pack(fixed_contents(quantised)):
        is_blocked = block > 0 and sizes.product(scale.shape) != 1
        if is_blocked and block < sizes.high(quantised.shape[core.normalise_axis(axis, quantised.rank)]):
            return _in_blocks(quantised, scale, zero, axis % quantised.rank, block, dtype)
    factor, offset = spread(scale, quantised, axis, block), zero and spread(in_bytes(zero), quantised, axis, block)
    return op.cast(dequantise(in_bytes(quantised), factor, offset), dtype)


def _in_blocks(quantised: Value, scale: Value, zero: Value | None, axis: int, block: int, dtype: DType) -> Value:
    blocks = views.replaced(quantised.shape, axis, sizes.ceil_divide(quantised.shape[axis], block))

    def as_rows(value: Value, shape: sizes.Shape) -> Array:
        array = np.moveaxis(fixed_contents(views.broadcast_to(value, shape)), axis, -1)
        return array.reshape(-1, array.shape[-1])

    scales = as_rows(scale if scale.dtype.is_half else op.cast(scale, DType.FLOAT32), blocks)
    zeros = None if zero is None else as_rows(zero, blocks)
    real = packing.unpack(packing.from_quantised(as_rows(quantised, quantised.shape), scales, zeros, block), dtype)
    others = [extent for at, extent in enumerate(quantised.shape) if at != axis]
    return views.move_axis(views.reshape(real, (*others, quantised.shape[axis])), -1, axis)


def in_bytes(value: Value) -> Value:
    """Constants of 4 bits, in the 8-bit type that holds them."""
    if value.dtype.bits > 4:
        return value
    wider = {DType.INT4: DType.INT8, DType.UINT4: DType.UINT8, DType.FLOAT4: DType.FLOAT8}[value.dtype]
    if (array := value.array) is None:  # A sketch has no contents.
        return op.cast(value, wider)
    return core.constant(array.astype(np.float32) if wider.is_float else array, wider)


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
    if value.array is not None and value.array.size > 1 and assume((value.array == value.array.ravel()[0]).all()):
        return core.constant(value.array.ravel()[0])
    return value


def is_always(value: Value, number: float) -> bool:
    return value.array is not None and assume((value.array == number).all())
