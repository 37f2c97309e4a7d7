"""Quantize, Dequantize and DynamicQuantize, with a scale for a tensor, for each channel or for each block."""

from __future__ import annotations

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import block_scaling, quantising, views
from tensorkiln.trt.network.lowering.common import Integers, lowers, named_type
from tensorkiln.trt.values import NIBBLE_TYPES, DataType


def _quantised_type(name: str) -> DType:
    if name not in ("INT8", "UINT8", "FP8", "INT4", "FP4"):
        raise ModelError(f"it can make INT8, UINT8, FP8, INT4 or FP4, not {name}")
    return NIBBLE_TYPES.get(DataType[name]) or named_type(name)


def _blocks(parameter: Value, data: Value, block_shape: Integers) -> dict[int, int]:
    """Without a `block_shape`, they follow from the scale's shape."""
    if block_shape:
        return block_scaling.blocks_of(data, block_shape)
    pairs = enumerate(zip(data.shape, parameter.shape, strict=True))
    highs = {axis: (sizes.high(whole), sizes.high(count)) for axis, (whole, count) in pairs if whole != count}
    return {axis: sizes.ceil_divide(whole, max(count, 1)) for axis, (whole, count) in highs.items()}


def _spread(parameter: Value, data: Value, axis: int | None, block_shape: Integers) -> Value:
    if all(extent == 1 for extent in parameter.shape):
        return views.reshape(parameter, ())
    if block_shape or parameter.rank == data.rank > 1:
        return block_scaling.spread(parameter, data, _blocks(parameter, data, block_shape))
    if axis is None:
        raise ModelError("it has a scale for each channel, so its axis must be set")
    return quantising.spread(parameter, data, axis)


def _nonzero(zero: Value | None) -> Value | None:
    return None if zero is None or quantising.is_always(zero, 0) else quantising.in_bytes(zero)


@lowers("Quantize")
def lower_quantize(
    data: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_shape: Integers = (),
    to_type: str = "",
    output_type: str = "",
) -> Value:
    to_type, zero = to_type or (output_type if output_type in ("FP8", "INT4", "FP4") else "INT8"), _nonzero(zero)
    dtype, divisor = _quantised_type(to_type), _spread(block_scaling.real_scale(scale), data, axis, block_shape)
    if zero is None:
        return block_scaling.quantise(data, divisor, dtype)
    if dtype not in (DType.INT8, DType.UINT8):
        raise ModelError(f"the zero point of {to_type} must be 0")
    return quantising.quantise(data, divisor, op.cast(_spread(zero, data, axis, block_shape), dtype), dtype)


@lowers("Dequantize")
def lower_dequantize(
    data: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_shape: Integers = (),
    to_type: str = "",
    output_type: str = "FLOAT",
) -> Value:
    if data.dtype.is_float and data.dtype.bits > 8:
        raise ModelError(f"its input must be quantised, not {data.dtype}")
    dtype, scale, zero = named_type(to_type or output_type), block_scaling.real_scale(scale), _nonzero(zero)
    dtype = dtype if dtype.is_float else DType.FLOAT32
    zero = zero and op.cast(zero, quantising.in_bytes(data).dtype)
    if scale.rank == data.rank > 1 and len(blocks := _blocks(scale, data, block_shape)) == 1:
        ((along, length),) = blocks.items()
        if scale.shape[along] != 1:
            return quantising.dequantise_along(data, scale, zero, along, length, dtype)
    factor, offset = _spread(scale, data, axis, block_shape), zero and _spread(zero, data, axis, block_shape)
    return op.cast(quantising.dequantise(quantising.in_bytes(data), factor, offset), dtype)


@lowers("DynamicQuantize")
def lower_dynamic_quantize(
    data: Value,
    outer_scale: Value | None = None,
    *,
    to_type: str,
    scale_type: str,
    axis: int = -1,
    block_size: int = 0,
    block_shape: Integers = (),
) -> list[Value]:
    blocks = (
        block_scaling.blocks_of(data, block_shape)
        if block_shape
        else block_scaling.blocks_along(data, axis, block_size)
    )
    scales = None if scale_type == "E8M0" else named_type(scale_type)
    return block_scaling.quantise_dynamically(data, outer_scale, blocks, _quantised_type(to_type), scales)


def rounded(data: Value, scale: Value, to_type: str, block_shape: Integers = (), scale_type: str = "FLOAT") -> Value:
    """Quantised and dequantised: by the scale, or with a `block_shape` dynamically under it."""
    scale = views.reshape(op.cast(scale, DType.FLOAT32), ())
    if block_shape:
        codes, own = lower_dynamic_quantize(
            data, scale, to_type=to_type, scale_type=scale_type, block_shape=block_shape
        )
        scale = _spread(op.multiply(op.widen(block_scaling.real_scale(own)), scale), data, None, block_shape)
    else:
        codes = block_scaling.quantise(data, scale, _quantised_type(to_type))
    return op.cast(quantising.dequantise(quantising.in_bytes(codes), scale), data.dtype)
