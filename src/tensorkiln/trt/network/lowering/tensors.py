"""Constants, shapes, and the layers that move or resample elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_tensors import lower_reshape
from tensorkiln.frontends.onnx.ops_vision import lower_grid_sample
from tensorkiln.ir import sizes
from tensorkiln.ir.fold import size_tensor
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic, core, data_dependent_sizes, random, resize, views
from tensorkiln.ir.sizes import Shape, Size
from tensorkiln.trt.network.lowering.common import (
    Integers,
    alike,
    in_one_batch,
    lowers,
    named_type,
    own_axis,
    shaped,
)

_BORDERS = {"WRAP": views.Border.WRAP, "CLAMP": views.Border.EDGE, "REFLECT": views.Border.REFLECT}
_GRID_BORDERS = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}
_ROUNDINGS = {
    "HALF_UP": resize.Rounding.ROUND_PREFER_CEIL,
    "HALF_DOWN": resize.Rounding.ROUND_PREFER_FLOOR,
    "FLOOR": resize.Rounding.FLOOR,
    "CEIL": resize.Rounding.CEIL,
}


def _vector(given: Value | None, static: Integers) -> Value:
    """An input takes the place of the attribute."""
    return given or core.constant(static, DType.INT64)


@lowers("Constant")
def lower_constant(weights: Value, *, shape: Integers, implicit_batch: int) -> Value:
    return views.with_rank(shaped(weights, shape, "shape"), len(shape) + implicit_batch)


@lowers("Shape")
def lower_shape(data: Value, *, to_type: str = "INT64") -> Value:
    return size_tensor(data.shape, (data.rank,), named_type(to_type))


@lowers("Fill")
def lower_fill(
    given_shape: Value | None = None,
    given_alpha: Value | None = None,
    given_beta: Value | None = None,
    *,
    shape: Integers,
    operation: str,
    alpha: float,
    beta: float,
    to_type: str = "",
    output_type: str = "",
) -> Value:
    extents, asked = data_dependent_sizes.extents(_vector(given_shape, shape)), to_type or output_type
    dtype = named_type(asked) if asked else given_alpha.dtype if given_alpha else DType.FLOAT32
    wide = dtype.computed_as
    first = views.reshape(arithmetic.cast(given_alpha or core.constant(alpha), wide), ())
    second = arithmetic.cast(given_beta or core.constant(beta), wide)
    if operation == "LINSPACE":
        if sizes.product(second.shape) != len(extents):
            raise ModelError(f"LINSPACE needs a step for each of {len(extents)} dimensions; give them as input 2")
        steps = (views.select(views.flatten(second), 0, axis) for axis in range(len(extents)))
        places = (arithmetic.cast(core.positions(extents, axis), wide) for axis in range(len(extents)))
        return arithmetic.cast(functools.reduce(arithmetic.add, map(arithmetic.multiply, places, steps), first), dtype)
    if not dtype.is_float or dtype is DType.FLOAT8:
        raise ModelError(f"random numbers can't be {dtype}")
    second = views.reshape(second, ())
    if operation == "RANDOM_NORMAL":
        spread = arithmetic.multiply(random.normal(extents, wide, None, 0, 1), second)
    else:
        spread = arithmetic.multiply(
            arithmetic.widen(random.uniform(extents, dtype, None)), arithmetic.subtract(second, first)
        )
    return arithmetic.cast(arithmetic.add(spread, first), dtype)


@lowers("Shuffle")
def lower_shuffle(
    data: Value,
    given_shape: Value | None = None,
    *,
    zero_is_placeholder: int,
    implicit_batch: int,
    first_transpose: Integers | None = None,
    reshape_dims: Integers | None = None,
    second_transpose: Integers | None = None,
) -> Value:
    def transposed(value: Value, order: Integers | None) -> Value:
        if order is None:
            return value
        own = [axis + implicit_batch for axis in order[: value.rank - implicit_batch]]
        if sorted(own) != list(range(implicit_batch, value.rank)):
            raise ModelError(f"{list(order)} is not an order of {value.rank - implicit_batch} dimensions")
        return views.transpose(value, [*range(implicit_batch), *own])

    data = transposed(data, first_transpose)
    if given_shape is not None or reshape_dims is not None:
        shape = given_shape or core.size_vector([*data.shape[:implicit_batch], *(reshape_dims or ())])
        data = lower_reshape(data, shape, allowzero=not zero_is_placeholder)
    return transposed(data, second_transpose)


@lowers("Squeeze")
def lower_squeeze(data: Value, axes: Value) -> Value:
    return views.squeeze(data, core.known_integers(axes, "the axes"))


@lowers("Unsqueeze")
def lower_unsqueeze(data: Value, axes: Value) -> Value:
    return views.unsqueeze(data, core.known_integers(axes, "the axes"))


@lowers("Concatenation")
def lower_concatenation(*parts: Value, implicit_batch: int, strongly_typed: int, axis: int | None = None) -> Value:
    joined = in_one_batch(alike(parts, strongly_typed), implicit_batch)
    return views.concat(joined, own_axis(axis, parts[0], implicit_batch))


@lowers("Padding")
def lower_padding(data: Value, *, pre_padding_nd: Integers, post_padding_nd: Integers, implicit_batch: int) -> Value:
    if not len(pre_padding_nd) == len(post_padding_nd) <= data.rank - implicit_batch:
        raise ModelError("pre_padding and post_padding must be equally long, and no longer than the input's shape")
    untouched = [0] * (data.rank - len(pre_padding_nd))
    return views.pad(data, [*untouched, *pre_padding_nd], [*untouched, *post_padding_nd])


@lowers("Slice")
def lower_slice(
    data: Value,
    given_start: Value | None = None,
    given_shape: Value | None = None,
    given_stride: Value | None = None,
    fill: Value | None = None,
    given_axes: Value | None = None,
    *,
    start: Integers,
    shape: Integers,
    stride: Integers,
    mode: str,
    implicit_batch: int,
    axes: Integers = (),
) -> Value:
    named = core.known_integers(_vector(given_axes, axes), "the axes")
    chosen = core.normalise_axes(named or range(implicit_batch, data.rank), data.rank)
    is_strict = mode not in (*_BORDERS, "FILL")
    if fill is not None and mode != "FILL":
        raise ModelError("it has a fill value, so its mode must be FILL")

    def numbers(given: Value, role: str) -> Shape:
        if given.shape != (len(chosen),):
            raise ModelError(f"{role} must have a number for each of {len(chosen)} dimensions, but is {given}")
        try:
            return data_dependent_sizes.known_sizes(given, role, signed=role != "shape")
        except core.NotKnownError:
            if not is_strict:
                raise
        # Whatever lies beyond these limits is out of bounds, and stays so at the limit.
        extents = [sizes.high(data.shape[axis]) + 1 for axis in chosen]
        return data_dependent_sizes.clamped_sizes(given, role, [(-extent, 1, extent) for extent in extents])

    starts, steps = numbers(_vector(given_start, start), "start"), numbers(_vector(given_stride, stride), "stride")
    counts = dict(zip(chosen, numbers(_vector(given_shape, shape), "shape"), strict=True))
    for count in counts.values():
        core.require_at_least(count, 0, "a size of {left} is asked for")
    result_shape = [sizes.maximum(counts.get(axis, extent), 0) for axis, extent in enumerate(data.shape)]
    index = list(axes_of(result_shape))
    conditions: list[Size] = []
    for axis, first, step in zip(chosen, starts, steps, strict=True):
        position, extent = first + step * index[axis], data.shape[axis]
        if is_strict:
            _check_within(first, first + step * (counts[axis] - 1), result_shape[axis], extent, axis)
        elif mode == "FILL":
            conditions += [position, extent - 1 - position]
        elif not sizes.is_within(position, extent):
            core.require_at_least(extent, sizes.minimum(counts[axis], 1), f"dimension {axis} has nothing to sample")
            position = views.bordered(position, extent, _BORDERS[mode])
        index[axis] = position
    sample = functools.partial(views.reindex, shape=result_shape, index=index, conditions=conditions)
    fill = arithmetic.cast(views.reshape(fill or core.constant(0), ()), data.dtype)
    if fill.array is not None:
        return sample(data, fill=fill.array.item())
    return arithmetic.where(sample(views.expand(core.constant(True), data.shape)), sample(data), fill)


def _check_within(first: Size, last: Size, count: Size, extent: Size, axis: int) -> None:
    any_read = sizes.minimum(count, 1)
    for position in (first, last):
        core.require_at_least(any_read * position, 0, f"it reads position {{left}} of dimension {axis}")
        message = f"it reads as far as element {{right}} of dimension {axis}, which has {{left}}"
        core.require_at_least(extent, any_read * (position + 1), message)


@lowers("Resize")
def lower_resize(
    data: Value,
    given_shape: Value | None = None,
    *,
    resize_mode: str,
    coordinate_transformation: str,
    selector_for_single_pixel: str,
    nearest_rounding: str,
    cubic_coeff: float,
    exclude_outside: int,
    implicit_batch: int,
    shape: Integers | None = None,
    scales: Sequence[float] | None = None,
) -> Value:
    own = data.shape[implicit_batch:]
    wanted: Sequence[Size | float]
    if given_shape is not None or shape is not None:
        wanted = extents = data_dependent_sizes.extents(_vector(given_shape, shape or ()))
    else:
        wanted = [1.0] * len(own) if scales is None else scales
        extents = tuple(map(resize.scaled_extent, own, resize.scales_of(wanted)))
    if len(wanted) != len(own):
        raise ModelError(f"{len(wanted)} sizes or scales are given for {len(own)} dimensions")
    coordinates = resize.Coordinates[coordinate_transformation]
    if selector_for_single_pixel == "UPPER" and coordinates is resize.Coordinates.HALF_PIXEL:
        coordinates = resize.Coordinates.PYTORCH_HALF_PIXEL  # The other formulas give the first pixel anyway.
    interpolation, rounding = resize.Interpolation[resize_mode], _ROUNDINGS[nearest_rounding]
    sampling = resize.Sampling(interpolation, coordinates, rounding, cubic_coeff, bool(exclude_outside))
    return resize.resize(data, [resize.Stretch(*pair) for pair in enumerate(extents, implicit_batch)], sampling)


@lowers("GridSample")
def lower_sample(
    image: Value, grid: Value, *, interpolation_mode: str, align_corners: int, sample_mode: str, strongly_typed: int
) -> Value:
    if sample_mode not in _GRID_BORDERS:
        raise ModelError(f"its sample_mode must be one of {', '.join(_GRID_BORDERS)}, not {sample_mode}")
    image, grid = alike([image, grid], strongly_typed)
    mode, border = interpolation_mode.lower(), _GRID_BORDERS[sample_mode]
    return lower_grid_sample(image, grid, align_corners=align_corners, mode=mode, padding_mode=border)
