"""Resizing, one dimension at a time: each output is a weighted sum of a few looked-up inputs."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.float_sizes import Float
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, reductions, views
from tensorkiln.ir.sizes import Size

_REAL = DType.FLOAT32
_TIE_WIDTH = 1e-6
"""A position this close to a half is a tie, as in onnxruntime: a scale such as 19 / 28 has been rounded."""


class Interpolation(enum.Enum):
    NEAREST = "nearest"
    LINEAR = "linear"
    CUBIC = "cubic"


class Coordinates(enum.Enum):
    """How an output position maps to an input position; the names are ONNX's."""

    HALF_PIXEL = "half_pixel"
    HALF_PIXEL_SYMMETRIC = "half_pixel_symmetric"
    PYTORCH_HALF_PIXEL = "pytorch_half_pixel"
    TF_HALF_PIXEL_FOR_NN = "tf_half_pixel_for_nn"
    ALIGN_CORNERS = "align_corners"
    ASYMMETRIC = "asymmetric"
    TF_CROP_AND_RESIZE = "tf_crop_and_resize"


class Rounding(enum.Enum):
    ROUND_PREFER_FLOOR = "round_prefer_floor"
    ROUND_PREFER_CEIL = "round_prefer_ceil"
    FLOOR = "floor"
    CEIL = "ceil"


@dataclass(frozen=True)
class Sampling:
    interpolation: Interpolation
    coordinates: Coordinates
    rounding: Rounding | None = Rounding.FLOOR
    """None rounds up where a dimension shrinks, and else down."""
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0


@dataclass(frozen=True)
class Stretch:
    """What happens to one dimension."""

    axis: int
    extent: Size
    scale: Float | None = None
    """The model's own factor; without one it is the ratio of the sizes."""
    region: tuple[float, float] = (0.0, 1.0)

    def scales_by(self, factor: int) -> bool:
        """Whether the model's own factor, if there is one, is that."""
        return self.scale is None or self.scale.number == factor


def scaled_extent(extent: Size, scale: Float) -> Size:
    """floor(extent * scale), with the product rounded to float32 first, as onnxruntime has it."""
    if scale.number is not None and scale.number <= 0:
        raise ModelError(f"a scale must be positive, not {scale.number}")
    if scale.number is not None and scale.number.is_integer():
        return extent * int(scale.number)
    core.require_at_least(scale.ordinal, 0, "a scale must not be negative")
    return (Float.of_size(extent).rounded_to(_REAL) * scale.rounded_to(_REAL)).rounded_to(_REAL).floor()


def scales_of(factors: Sequence[float]) -> list[Float]:
    if not all(map(math.isfinite, factors)):
        raise ModelError(f"scales must be finite, not {list(factors)}")
    return list(map(Float.of, factors))


def resize(source: Value, stretches: list[Stretch], sampling: Sampling) -> Value:
    cropping = sampling.coordinates is Coordinates.TF_CROP_AND_RESIZE
    nearest = sampling.interpolation is Interpolation.NEAREST
    result = source if nearest else op.cast(source, source.dtype.computed_as if source.dtype.is_float else _REAL)
    outside: list[Value] = []
    for stretch in stretches:
        before = source.shape[stretch.axis]
        if stretch.extent == before and stretch.scales_by(1) and stretch.region == (0, 1):
            continue
        if nearest and (factor := _repeat_factor(before, stretch, sampling)):
            shape = views.replaced(result.shape, stretch.axis, stretch.extent)
            index = axes_of(shape)
            result = views.reindex(result, shape, views.replaced(index, stretch.axis, index[stretch.axis] // factor))
            continue
        position = _source_position(before, stretch, sampling.coordinates)
        if nearest:
            places = _round(position, sampling.rounding, _scale(before, stretch))
            result = views.take(result, op.cast(places, DType.INT32), stretch.axis)
        else:
            result = _interpolate(result, position, stretch, sampling)
        if cropping:
            beyond = op.either(op.less(position, 0), op.less(core.size_scalar(before - 1, _REAL), position))
            outside.append(_along(beyond, stretch.axis, source.rank))
    if outside:
        result = op.where(functools.reduce(op.either, outside), sampling.extrapolation, result)
    if result.dtype.is_float and not source.dtype.is_float:
        result = op.round_even(result)
    return op.cast(result, source.dtype)


def _repeat_factor(before: Size, stretch: Stretch, sampling: Sampling) -> int | None:
    """How often each input is repeated, where nearest sampling does no more than that."""
    factor = sizes.divide_exactly(stretch.extent, before)
    if not isinstance(factor, int) or factor < 1 or not stretch.scales_by(factor):
        return None
    if sampling.coordinates in (Coordinates.ASYMMETRIC, Coordinates.TF_HALF_PIXEL_FOR_NN):
        return factor if sampling.rounding in (Rounding.FLOOR, None) else None
    centred = (Coordinates.HALF_PIXEL, Coordinates.HALF_PIXEL_SYMMETRIC, Coordinates.PYTORCH_HALF_PIXEL)
    to_closest = (Rounding.ROUND_PREFER_FLOOR, Rounding.ROUND_PREFER_CEIL)
    return factor if sampling.coordinates in centred and sampling.rounding in to_closest else None


def _scale(before: Size, stretch: Stretch) -> Value:
    if stretch.scale is not None:
        return op.cast(op.bitcast(core.size_scalar(stretch.scale.ordinal), DType.FLOAT64), _REAL)
    return op.divide(core.size_scalar(stretch.extent, _REAL), core.size_scalar(before, _REAL))


def _source_position(before: Size, stretch: Stretch, coordinates: Coordinates) -> Value:
    shape = (stretch.extent,)
    place = op.cast(core.iota(axes_of(shape)[0], shape), _REAL)
    old, new = core.size_scalar(before, _REAL), core.size_scalar(stretch.extent, _REAL)
    scale = _scale(before, stretch)
    middle = op.add(place, 0.5)
    # Dividing by a rounded ratio of the sizes would break nearest sampling's ties either way.
    centre = op.divide(op.multiply(middle, old), new) if stretch.scale is None else op.divide(middle, scale)
    last, gaps = op.subtract(old, 1), op.maximum(op.subtract(new, 1), 1)
    match coordinates:
        case Coordinates.ASYMMETRIC:
            return op.divide(place, scale)
        case Coordinates.TF_HALF_PIXEL_FOR_NN:
            return centre
        case Coordinates.HALF_PIXEL:
            return op.subtract(centre, 0.5)
        case Coordinates.PYTORCH_HALF_PIXEL:
            return op.where(op.less(1, new), op.subtract(centre, 0.5), 0)
        case Coordinates.HALF_PIXEL_SYMMETRIC:
            shift = op.multiply(op.multiply(old, 0.5), op.subtract(1, op.divide(new, op.multiply(scale, old))))
            return op.subtract(op.add(shift, centre), 0.5)
        case Coordinates.ALIGN_CORNERS:
            return op.divide(op.multiply(place, last), gaps)
        case Coordinates.TF_CROP_AND_RESIZE:
            start, end = stretch.region
            swept = op.divide(op.multiply(op.multiply(place, end - start), last), gaps)
            middle = op.multiply(last, 0.5 * (start + end))
            return op.where(op.less(1, new), op.add(op.multiply(last, start), swept), middle)


def _round(position: Value, rounding: Rounding | None, scale: Value) -> Value:
    match rounding:
        case None:
            return op.where(op.less(scale, 1), op.ceil(position), op.floor(position))
        case Rounding.FLOOR:
            return op.floor(position)
        case Rounding.CEIL:
            return op.ceil(position)
    below = op.floor(position)
    least = 0.5 + _TIE_WIDTH if rounding is Rounding.ROUND_PREFER_FLOOR else 0.5 - _TIE_WIDTH
    return op.where(op.less(least, op.subtract(position, below)), op.add(below, 1), below)


def _interpolate(source: Value, position: Value, stretch: Stretch, sampling: Sampling) -> Value:
    axis, before = stretch.axis, source.shape[stretch.axis]
    support = radius = 1 if sampling.interpolation is Interpolation.LINEAR else 2
    squeeze = core.constant(1, _REAL)
    if sampling.antialias:
        # Shrinking widens the filter, so that every input counts.
        squeeze = op.minimum(_scale(before, stretch), 1)
        least_scale = (stretch.scale and stretch.scale.number) or max(sizes.low(stretch.extent), 1) / max(
            sizes.high(before), 1
        )
        radius = math.ceil(support / min(least_scale, 1))
    offsets = op.cast(op.add(core.positions((2 * radius, 1), 0), 1 - radius), _REAL)
    places = op.add(op.floor(position), offsets)
    distances = op.multiply(op.subtract(places, position), squeeze)
    weights = _filter(op.absolute(distances), sampling)
    # A tap that is not part of the window must read zero, as a weight of zero would let a NaN through.
    masks = [op.less(-support, distances), op.less_equal(distances, support)] if radius > support else []
    if sampling.exclude_outside:
        masks.append(op.both(op.less_equal(0, places), op.less(places, core.size_scalar(before, _REAL))))
        weights = op.where(masks[-1], weights, 0)
    if sampling.exclude_outside or sampling.antialias:
        weights = op.divide(weights, reductions.total(weights, [0]))
    weights, places = op.cast(weights, source.dtype), op.cast(places, DType.INT32)

    def terms(pick: Callable[[Value], Value]) -> Value:
        """The weighted inputs at the taps that `pick` takes from a table [taps, outputs]."""

        def spread(table: Value) -> Value:
            return views.reshape(picked := pick(table), (*picked.shape, *[1] * (source.rank - axis - 1)))

        elements = views.take(source, pick(places), axis)
        if masks:
            elements = op.where(spread(functools.reduce(op.both, masks)), elements, 0)
        return op.multiply(elements, spread(weights))

    if radius > 2:
        return views.squeeze(reductions.total(terms(lambda table: table), [axis]), [axis])
    taps = (terms(functools.partial(views.select, axis=0, position=tap)) for tap in range(2 * radius))
    return functools.reduce(op.add, taps)


def _filter(distance: Value, sampling: Sampling) -> Value:
    if sampling.interpolation is Interpolation.LINEAR:
        return op.maximum(op.subtract(1, distance), 0)
    return cubic(distance, sampling.cubic_coefficient)


def cubic(distance: Value, a: float) -> Value:
    """Keys' cubic convolution filter."""

    def polynomial(*coefficients: float) -> Value:
        result = op.multiply(distance, coefficients[0])
        for coefficient in coefficients[1:-1]:
            result = op.multiply(op.add(result, coefficient), distance)
        return op.add(result, coefficients[-1])

    far = op.where(op.less(distance, 2), polynomial(a, -5 * a, 8 * a, -4 * a), 0)
    return op.where(op.less_equal(distance, 1), polynomial(a + 2, -a - 3, 0, 1), far)


def _along(vector: Value, axis: int, rank: int) -> Value:
    return views.reshape(vector, views.replaced([1] * rank, axis, vector.shape[0]))
