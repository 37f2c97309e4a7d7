"""Quantisation with a scale for each block, as in NVFP4 and MXFP8, and to types of 4 bits.

Only constants have 4 bits. Computed INT4 values are held in INT8, FP4 ones in FP8, and E8M0 scales in float32.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.dtypes import LARGEST_FLOAT8, DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.fold import fixed_contents, is_fixed
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, quantising, reductions, views

_LARGEST = {DType.FLOAT8: LARGEST_FLOAT8, DType.FLOAT4: 6.0}
_MANTISSA_BITS = 23


def blocks_of(data: Value, block_shape: Sequence[int]) -> dict[int, int]:
    """By axis, the length of its blocks, where that is not 1. A length of -1 is the whole axis."""
    if len(block_shape) != data.rank or any(length < 1 and length != -1 for length in block_shape):
        raise ModelError(f"a block needs a positive length or -1 for each of {data.rank} dimensions")
    whole = [max(sizes.high(extent), 1) for extent in data.shape]
    return {axis: whole[axis] if length < 0 else length for axis, length in enumerate(block_shape) if length != 1}


def blocks_along(data: Value, axis: int, length: int) -> dict[int, int]:
    along = core.normalise_axis(axis, data.rank)
    return blocks_of(data, [length if at == along else 1 for at in range(data.rank)])


def spread(parameter: Value, data: Value, blocks: Mapping[int, int]) -> Value:
    counts = [sizes.ceil_divide(extent, blocks.get(axis, 1)) for axis, extent in enumerate(data.shape)]
    index = [position // blocks.get(axis, 1) for axis, position in enumerate(data.axes)]
    return views.reindex(views.broadcast_to(parameter, counts), data.shape, index)


def real_scale(scale: Value) -> Value:
    return quantising.dequantise(scale, 1) if scale.dtype is DType.FLOAT8 else scale


def quantise(data: Value, scale: Value, dtype: DType) -> Value:
    """With no zero point. The scale broadcasts to the data."""
    scale = op.cast(scale, DType.FLOAT32)
    if dtype.bits > 4:
        return quantising.quantise(data, scale, None, dtype)
    if data.array is not None and is_fixed(scale):
        return core.constant(fixed_contents(quantising.quantise(data, scale, None, dtype)))
    core.keep_precision()
    steps = op.divide(op.cast(data, DType.FLOAT32), scale)
    if dtype.is_integer:
        return quantising.quantise(op.clip(steps, dtype.lowest, dtype.highest), 1, None, DType.INT8)
    steps = op.clip(steps, -_LARGEST[dtype], _LARGEST[dtype])
    size, half = op.absolute(steps), core.constant(0.5, DType.FLOAT32)
    spacing = op.where(op.less(size, 4), op.where(op.less(size, 2), half, 1), 2)
    return quantising.quantise(op.multiply(op.round_even(op.divide(steps, spacing)), spacing), 1, None, DType.FLOAT8)


def quantise_dynamically(
    data: Value, outer_scale: Value | None, blocks: Mapping[int, int], dtype: DType, scale_type: DType | None
) -> list[Value]:
    """The values, and each block's scale, which is of `scale_type` or else E8M0, and in units of `outer_scale`."""
    if not data.dtype.is_float or dtype not in _LARGEST or (scale_type and not scale_type.is_float):
        raise ModelError(f"it turns floats into FP4 or FP8 with scales that are floats, not {data.dtype} into {dtype}")
    core.keep_precision()
    largest = op.absolute(op.cast(data, DType.FLOAT32))
    for axis, length in blocks.items():
        count = sizes.ceil_divide(largest.shape[axis], length)
        split = (*largest.shape[:axis], count, length, *largest.shape[axis + 1 :])
        whole = views.reshape(views.resized(largest, axis, count * length), split)
        largest = views.squeeze(reductions.largest(whole, [axis + 1]), [axis + 1])
    outer = views.reshape(op.cast(outer_scale or core.constant(1), DType.FLOAT32), ())
    scale = op.divide(op.divide(largest, _LARGEST[dtype]), outer)
    if scale_type is DType.FLOAT8:
        scale = quantising.quantise(scale, 1, None, scale_type)
    else:
        scale = op.cast(scale, scale_type) if scale_type else _power_above(scale)
    step = op.multiply(op.widen(real_scale(scale)), outer)
    return [quantise(data, spread(op.where(op.equal(step, 0), 1, step), data, blocks), dtype), scale]


def from_exponents(biased: Value) -> Value:
    """E8M0 scales, from their bytes."""
    return op.bitcast(op.shift_left(op.cast(biased, DType.INT32), _MANTISSA_BITS), DType.FLOAT32)


def _power_above(numbers: Value) -> Value:
    """The least power of two that is no less."""
    bits = op.add(op.bitcast(numbers, DType.INT32), (1 << _MANTISSA_BITS) - 1)
    return from_exponents(op.shift_right(bits, _MANTISSA_BITS))
