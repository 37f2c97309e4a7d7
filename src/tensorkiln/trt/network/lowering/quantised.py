"""Quantize, Dequantize and DynamicQuantize, with a scale for a tensor, for each channel or for each block.

Only constants have 4 bits. Computed INT4 values are held in INT8, FP4 ones in FP8, and E8M0 scales in float32.
"""

from __future__ import annotations

from tensorkiln.dtypes import LARGEST_FLOAT8, DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.fold import fixed_contents, is_fixed
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, quantising, reductions, views
from tensorkiln.trt.network.lowering.common import Integers, check_floats, lowers, named_type
from tensorkiln.trt.values import NIBBLE_TYPES, DataType

_LARGEST = {"FP8": LARGEST_FLOAT8, "FP4": 6.0}
_MANTISSA_BITS = 23


def _blocks(parameter: Value, data: Value, block_shape: Integers) -> dict[int, int]:
    """By axis, the length of its blocks, where that is not 1. Without a `block_shape`, it follows from the scale's."""
    if block_shape:
        if len(block_shape) != data.rank or any(length < 1 and length != -1 for length in block_shape):
            raise ModelError(f"block_shape needs a positive length or -1 for each of {data.rank} dimensions")
        whole = [max(sizes.high(extent), 1) for extent in data.shape]
        return {axis: whole[axis] if length < 0 else length for axis, length in enumerate(block_shape) if length != 1}
    pairs = enumerate(zip(data.shape, parameter.shape, strict=True))
    highs = {axis: (sizes.high(whole), sizes.high(count)) for axis, (whole, count) in pairs if whole != count}
    return {axis: -(-whole // max(count, 1)) for axis, (whole, count) in highs.items()}


def _over_blocks(parameter: Value, data: Value, blocks: dict[int, int]) -> Value:
    counts = [sizes.ceil_divide(extent, blocks.get(axis, 1)) for axis, extent in enumerate(data.shape)]
    index = [position // blocks.get(axis, 1) for axis, position in enumerate(data.axes)]
    return views.reindex(views.broadcast_to(parameter, counts), data.shape, index)


def _spread(parameter: Value, data: Value, axis: int | None, block_shape: Integers) -> Value:
    if all(extent == 1 for extent in parameter.shape):
        return views.reshape(parameter, ())
    if block_shape or parameter.rank == data.rank > 1:
        return _over_blocks(parameter, data, _blocks(parameter, data, block_shape))
    if axis is None:
        raise ModelError("it has a scale for each channel, so its axis must be set")
    return quantising.spread(parameter, data, axis)


def _nonzero(zero: Value | None) -> Value | None:
    return None if zero is None or quantising.is_always(zero, 0) else quantising.in_bytes(zero)


def quantised(data: Value, scale: Value, to_type: str, zero: Value | None = None) -> Value:
    """The scale and zero point broadcast to the data."""
    scale = op.cast(scale, DType.FLOAT32)
    if to_type in ("INT8", "UINT8", "FP8"):
        return quantising.quantise(data, scale, zero and op.cast(zero, named_type(to_type)), named_type(to_type))
    if to_type not in ("INT4", "FP4") or zero is not None:
        raise ModelError(f"it can make INT8 or UINT8, or with no zero point FP8, INT4 or FP4, but not this {to_type}")
    if data.array is not None and is_fixed(scale):
        return core.constant(fixed_contents(quantising.quantise(data, scale, None, NIBBLE_TYPES[DataType[to_type]])))
    core.keep_precision()
    steps = op.divide(op.cast(data, DType.FLOAT32), scale)
    if to_type == "INT4":
        return quantising.quantise(op.clip(steps, DType.INT4.lowest, DType.INT4.highest), 1, None, DType.INT8)
    steps = op.clip(steps, -_LARGEST["FP4"], _LARGEST["FP4"])
    size, half = op.absolute(steps), core.constant(0.5, DType.FLOAT32)
    spacing = op.where(op.less(size, 4), op.where(op.less(size, 2), half, 1), 2)
    return quantising.quantise(op.multiply(op.round_even(op.divide(steps, spacing)), spacing), 1, None, DType.FLOAT8)


def _real(scale: Value) -> Value:
    return quantising.dequantise(scale, 1) if scale.dtype is DType.FLOAT8 else scale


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
    offset = zero and _spread(zero, data, axis, block_shape)
    return quantised(data, _spread(_real(scale), data, axis, block_shape), to_type, offset)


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
    dtype, scale, zero = named_type(to_type or output_type), _real(scale), _nonzero(zero)
    dtype = dtype if dtype.is_float else DType.FLOAT32
    zero = zero and op.cast(zero, quantising.in_bytes(data).dtype)
    if scale.rank == data.rank > 1 and len(blocks := _blocks(scale, data, block_shape)) == 1:
        ((along, length),) = blocks.items()
        if scale.shape[along] != 1:
            return quantising.dequantise_along(data, scale, zero, along, length, dtype)
    factor, offset = _spread(scale, data, axis, block_shape), zero and _spread(zero, data, axis, block_shape)
    return op.cast(quantising.dequantise(quantising.in_bytes(data), factor, offset), dtype)


def _power_above(numbers: Value) -> Value:
    """The least power of two that is no less."""
    bits = op.add(op.bitcast(numbers, DType.INT32), (1 << _MANTISSA_BITS) - 1)
    return op.bitcast(op.shift_left(op.shift_right(bits, _MANTISSA_BITS), _MANTISSA_BITS), DType.FLOAT32)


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
    """A block's scale takes its largest magnitude to the type's, and is itself a multiple of `outer_scale`."""
    check_floats(data)
    core.keep_precision()
    if to_type not in _LARGEST or scale_type not in ("FLOAT", "HALF", "BF16", "FP8", "E8M0"):
        raise ModelError(f"it makes FP4 or FP8 with scales of a float type, not {to_type} with {scale_type}")
    along = core.normalise_axis(axis, data.rank)
    blocks = _blocks(data, data, block_shape or [block_size if at == along else 1 for at in range(data.rank)])
    largest = op.absolute(op.widen(data))
    for at, length in blocks.items():
        count = sizes.ceil_divide(largest.shape[at], length)
        split = (*largest.shape[:at], count, length, *largest.shape[at + 1 :])
        whole = views.reshape(views.resized(largest, at, count * length), split)
        largest = views.squeeze(reductions.largest(whole, [at + 1]), [at + 1])
    outer = views.reshape(op.cast(outer_scale or core.constant(1), DType.FLOAT32), ())
    scale = op.divide(op.divide(largest, _LARGEST[to_type]), outer)
    if scale_type == "FP8":
        scale = quantising.quantise(scale, 1, None, DType.FLOAT8)
    else:
        scale = _power_above(scale) if scale_type == "E8M0" else op.cast(scale, named_type(scale_type))
    step = op.multiply(op.widen(_real(scale)), outer)
    return [quantised(data, _over_blocks(op.where(op.equal(step, 0), 1, step), data, blocks), to_type), scale]


def rounded(data: Value, scale: Value, to_type: str, block_shape: Integers = (), scale_type: str = "FLOAT") -> Value:
    """Quantised and dequantised: by the scale, or with a `block_shape` dynamically under it."""
    scale = views.reshape(op.cast(scale, DType.FLOAT32), ())
    if block_shape:
        codes, own = lower_dynamic_quantize(
            data, scale, to_type=to_type, scale_type=scale_type, block_shape=block_shape
        )
        scale = _spread(op.multiply(op.widen(_real(own)), scale), data, None, block_shape)
    else:
        codes = quantised(data, scale, to_type)
    return op.cast(quantising.dequantise(quantising.in_bytes(codes), scale), data.dtype)
