"""Samplers whose positions come from data: GridSample, RoiAlign, RoiPool and deformable convolution."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, data_dependent_sizes, indexing, linear, reductions, resize, views, windows
from tensorkiln.ir.ops.resize import Interpolation
from tensorkiln.ir.sizes import Size

_PLACE = DType.INT32
_TYPICAL_BIN_PIXELS = 4
"""Along a side of the largest region's bins. Tactics are chosen and timed for this, not for the bound."""


class Outside(enum.Enum):
    """What a sample beyond the image's edge reads."""

    ZEROS = "zeros"
    BORDER = "border"
    REFLECTION = "reflection"


@dataclass(frozen=True)
class _Tap:
    """One of the inputs along a dimension that a sample is made of."""

    place: Value
    weight: Value
    is_inside: Value | None = None
    """Where it is false, the tap reads a zero. A weight of zero would let a NaN at the edge through."""


def _taps(position: Value, interpolation: Interpolation) -> list[_Tap]:
    if interpolation is Interpolation.NEAREST:
        return [_Tap(op.cast(op.round_even(position), _PLACE), core.constant(1, position.dtype))]
    below = op.floor(position)
    fraction = op.subtract(position, below)
    if interpolation is Interpolation.LINEAR:
        weights = {0: op.subtract(1, fraction), 1: fraction}
    else:
        weights = {shift: resize.cubic(op.absolute(op.subtract(fraction, shift)), -0.75) for shift in (-1, 0, 1, 2)}
    return [_Tap(op.add(op.cast(below, _PLACE), shift), weight) for shift, weight in weights.items()]


def _zero_outside(taps: Sequence[_Tap], extent: Size) -> list[_Tap]:
    def inside(place: Value) -> Value:
        return op.both(op.less_equal(0, place), op.less(place, op.size_like(extent, place)))

    return [_Tap(tap.place, op.where(held := inside(tap.place), tap.weight, 0), held) for tap in taps]


def _where_all(conditions: Sequence[Value], value: Value, fill: float) -> Value:
    """One at a time. Channels would share their conjunction, which would be stored for every pair of samples."""
    return functools.reduce(lambda inner, condition: op.where(condition, inner, fill), conditions, value)


def _terms(
    image: Value,
    shape: Sequence[Size],
    leading: Sequence[Size | Value],
    taps: Sequence[Sequence[_Tap]],
    gather: Callable[..., Value] = views.gather,
) -> Iterator[Value]:
    """A weighted element for each way to pick a tap in every spatial dimension."""
    for picked in itertools.product(*taps):
        element = op.widen(gather(image, shape, (*leading, *(tap.place for tap in picked))))
        element = _where_all([tap.is_inside for tap in picked if tap.is_inside is not None], element, 0)
        yield functools.reduce(op.multiply, (tap.weight for tap in picked), element)


def _sum(terms: Sequence[Value]) -> Value:
    """By halves, which keeps the expression shallow."""
    half = len(terms) // 2
    return op.add(_sum(terms[:half]), _sum(terms[half:])) if half else terms[0]


def sample_grid(image: Value, grid: Value, interpolation: Interpolation, outside: Outside, *, corners: bool) -> Value:
    """`grid` is [batch, *space, coordinate], from -1 to 1 and innermost first. With `corners`, those are centres."""
    core.keep_precision()
    if image.rank < 3 or grid.rank != image.rank:
        raise ModelError(f"the grid {grid} does not fit the input {image}")
    core.require_equal(grid.shape[-1], image.rank - 2, "the grid has {left} coordinates, not {right}")
    batch = core.require_equal(image.shape[0], grid.shape[0], "the batches are {left} and {right}")
    shape = (batch, image.shape[1], *grid.shape[1:-1])
    taps: list[list[_Tap]] = []
    for place, extent in enumerate(image.shape[2:]):
        unit = op.add(op.widen(views.unsqueeze(views.select(grid, -1, image.rank - 3 - place), [1])), 1)
        if corners:
            position = op.multiply(op.multiply(unit, 0.5), op.size_like(extent - 1, unit))
        else:
            position = op.multiply(op.subtract(op.multiply(unit, op.size_like(extent, unit)), 1), 0.5)
        if outside is Outside.REFLECTION and interpolation is Interpolation.NEAREST:
            position = _reflected(position, extent, corners=corners)
        if outside is Outside.BORDER:  # Far enough out for every tap to read the edge, yet finite.
            position = op.clip(position, -2, op.size_like(extent + 1, position))
        own = _taps(position, interpolation)
        if outside is Outside.REFLECTION:
            places = [_reflected(op.cast(tap.place, position.dtype), extent, corners=corners) for tap in own]
            own = [_Tap(op.cast(place, _PLACE), tap.weight) for place, tap in zip(places, own, strict=True)]
        taps.append(_zero_outside(own, extent) if outside is Outside.ZEROS else own)
    real = op.cast(image, taps[0][0].weight.dtype) if image.dtype.computed_as != grid.dtype.computed_as else image
    return op.cast(_sum(list(_terms(real, shape, axes_of(shape)[:2], taps))), image.dtype)


def _reflected(position: Value, extent: Size, *, corners: bool) -> Value:
    margin = 0 if corners else 0.5
    period = op.size_like(sizes.maximum(2 * extent - 2 * corners, 1), position)
    distance = op.absolute(op.add(position, margin))
    phase = op.subtract(distance, op.multiply(op.floor(op.divide(distance, period)), period))
    return op.subtract(op.minimum(phase, op.subtract(period, phase)), margin)


@dataclass(frozen=True)
class Bins:
    """How regions of interest are divided along one dimension: `count` bins from `start` on, of `length` together."""

    start: Value
    length: Value
    count: int


def _owners(image: Value, owners: Value, shape: Sequence[Size]) -> Value:
    return views.reshape(indexing.checked(owners, image.shape[0], "a region's batch index"), shape)


class Pooling(enum.Enum):
    MEAN = enum.auto()
    LARGEST_SAMPLE = enum.auto()
    LARGEST_TERM = enum.auto()
    """Of the four that make a sample, as ONNX has it."""


def align_regions(
    images: Sequence[Value], levels: Value | None, owners: Value, bins: Sequence[Bins], samples: int, pooling: Pooling
) -> Value:
    """Pools bilinear samples in each bin. With 0 samples, a bin has about one a pixel.

    Of several images, `levels` has the one for each region.
    """
    core.keep_precision()
    spread = views.replaced([1] * (2 + 2 * len(bins)), 0, owners.shape[0])
    image, levels = images[0], levels and views.reshape(levels, spread)
    taps: list[list[_Tap]] = []
    shape = [owners.shape[0], image.shape[1], *(item.count for item in bins)]
    counts: list[Value] = []
    needed: list[Value] = []
    for axis, item in enumerate(bins, 2):
        size, extents = op.divide(views.reshape(item.length, spread), item.count), [own.shape[axis] for own in images]
        count = core.constant(samples, size.dtype) if samples else op.maximum(op.ceil(size), 0)
        # Samples are over half a pixel apart, so only so many of a bin's can be inside the image.
        most = samples or data_dependent_sizes.count(
            op.cast(views.reshape(reductions.largest(count, [0]), ()), DType.INT64),
            2 * max(map(sizes.high, extents)) + 8,
            _TYPICAL_BIN_PIXELS,
        )
        shape.append(most)
        number = op.cast(core.positions(views.replaced(spread, axis, item.count), axis), size.dtype)
        start = op.add(views.reshape(item.start, spread), op.multiply(number, size))
        sample = op.cast(core.positions(views.replaced(spread, axis + len(bins), most), axis + len(bins)), size.dtype)
        if not samples:
            before = op.floor(op.divide(op.multiply(op.subtract(-1, start), count), size))
            skipped = op.where(op.less(2, before), op.minimum(op.subtract(before, 2), op.subtract(count, 1)), 0)
            sample = op.add(sample, skipped)
            needed.append(op.subtract(count, skipped))
        position = op.add(start, op.divide(op.multiply(op.add(sample, 0.5), size), count))
        inside = op.both(op.less_equal(-1, position), op.less_equal(position, _by_level(extents, levels, position)))
        last = _by_level([extent - 1 for extent in extents], levels, position)
        own = _taps(op.clip(position, 0, last), Interpolation.LINEAR)
        taps.append([_Tap(tap.place, op.where(inside, tap.weight, 0), inside) for tap in own])
        counts.append(count)
    if levels is not None:
        image, taps = _in_pyramid(images, levels, *taps)
    gather = views.gather if levels is None else _gather_from_pyramid
    terms = list(_terms(image, shape, (_owners(image, owners, spread), axes_of(shape)[1]), taps, gather))
    total, reduced = functools.reduce(op.multiply, counts), range(2 + len(bins), len(shape))
    if pooling is not Pooling.MEAN:
        best = functools.reduce(op.maximum, terms) if pooling is Pooling.LARGEST_TERM else _sum(terms)
        result = op.where(op.less(0, total), reductions.largest(_first(needed, best, -math.inf), reduced), 0)
    else:
        result = op.divide(reductions.total(_first(needed, _sum(terms), 0), reduced), op.maximum(total, 1))
    return op.cast(views.squeeze(result, reduced), image.dtype)


def _first(counts: Sequence[Value], samples: Value, fill: float) -> Value:
    """That many along each of the last dimensions, as conditions on indices, at which a loop can stop.

    What is looked up is how many are left out, as tactics are rated and timed on small lookups.
    """
    for place, count in enumerate(counts, samples.rank - len(counts)):
        most = samples.shape[place]
        unused = sizes.Axis("lookup0", most + 1)
        shortfall = op.cast(op.subtract(op.size_like(most, count), count), _PLACE)
        mask = views.where_all_hold(samples, [most - 1 - unused - samples.axes[place]], {unused: shortfall})
        samples = op.where(mask, samples, fill)
    return samples


def _by_level(numbers: Sequence[Size], levels: Value | None, like: Value) -> Value:
    result = op.size_like(numbers[0], like)
    for level, number in enumerate(numbers[1:], 1):
        assert levels is not None
        result = op.where(op.equal(levels, level), op.size_like(number, like), result)
    return result


def _in_pyramid(
    images: Sequence[Value], levels: Value, rows: Sequence[_Tap], columns: Sequence[_Tap]
) -> tuple[Value, list[list[_Tap]]]:
    """The pixels of all the images as one column, and the same taps, with a row's given as the place of its start."""
    areas, like = [sizes.product(own.shape[2:]) for own in images], rows[0].place
    pixels = [views.reshape(own, (*own.shape[:2], area, 1)) for own, area in zip(images, areas, strict=True)]
    start = _by_level(list(itertools.accumulate(areas[:-1], initial=0)), levels, like)
    bottom, right = (_by_level([own.shape[axis] - 1 for own in images], levels, like) for axis in (2, 3))
    starts = (op.add(start, op.multiply(op.minimum(tap.place, bottom), op.add(right, 1))) for tap in rows)
    return views.concat(pixels, 2), [
        [_Tap(place, tap.weight, tap.is_inside) for place, tap in zip(starts, rows, strict=True)],
        [_Tap(op.minimum(tap.place, right), tap.weight, tap.is_inside) for tap in columns],
    ]


def _gather_from_pyramid(pixels: Value, shape: Sequence[Size], index: Sequence[Size | Value]) -> Value:
    """The start and the column are added in the index, as their sum would be stored for every pair of samples."""
    count = pixels.shape[2]
    (*leading, start, column), lookups = views.with_lookups(index, (*pixels.shape[:3], count), shape)
    view = primitives.Reindex((*leading, sizes.minimum(start + column, count - 1), 0), lookups=tuple(lookups))
    return core.make(view, [pixels, *lookups.values()], pixels.dtype, shape)


def pool_regions(image: Value, owners: Value, bins: Sequence[Bins]) -> Value:
    """The largest element in each bin, rounded out to whole pixels; zero for an empty one."""
    core.keep_precision()
    spread = views.replaced([1] * (2 + 2 * len(bins)), 0, owners.shape[0])
    shape = [owners.shape[0], image.shape[1], *(item.count for item in bins)]
    places: list[Value] = []
    filled: list[Value] = []
    for axis, (item, extent) in enumerate(zip(bins, image.shape[2:], strict=True), 2):
        size = op.divide(views.reshape(item.length, spread), item.count)
        number = op.cast(core.positions(views.replaced(spread, axis, item.count), axis), size.dtype)
        first, last = (
            op.cast(op.clip(op.add(edge, views.reshape(item.start, spread)), 0, op.size_like(extent, size)), _PLACE)
            for edge in (op.floor(op.multiply(number, size)), op.ceil(op.multiply(op.add(number, 1), size)))
        )
        widest = reductions.largest(views.flatten(op.subtract(last, first)), [0])
        shape.append(data_dependent_sizes.count(widest, extent, _TYPICAL_BIN_PIXELS))
        step = core.positions(views.replaced(spread, axis + len(bins), shape[-1]), axis + len(bins))
        places.append(op.minimum(op.add(first, op.cast(step, _PLACE)), op.subtract(last, 1)))
        filled.append(op.less(first, last))
    elements = views.gather(image, shape, (_owners(image, owners, spread), axes_of(shape)[1], *places))
    reduced = range(2 + len(bins), len(shape))
    return views.squeeze(op.where(functools.reduce(op.both, filled), reductions.largest(elements, reduced), 0), reduced)


def convolve_deformed(
    image: Value,
    weights: Value,
    offsets: Value,
    mask: Value | None,
    slides: Sequence[windows.Slide],
    groups: int,
    offset_groups: int,
) -> Value:
    """A convolution whose every tap is moved by `offsets` [batch, offset_groups * taps * dimensions, *space]."""
    batch, channels, *_ = image.shape
    space, window = windows.output_space(image, slides), [slide.taps for slide in slides]
    count = math.prod(window)
    spread = (batch, offset_groups, 1, count, *space)
    shape = views.replaced(spread, 2, sizes.floor_divide(channels, offset_groups))
    core.require_equal(shape[2] * offset_groups, channels, "{right} channels can't be split into the offset groups")
    offsets = views.reshape(offsets, (*spread[:4], len(slides), *space))
    grid_shape = (1, 1, 1, count, *space)
    *_, tap = (grid_axes := axes_of(grid_shape))[:4]
    taps: list[list[_Tap]] = []
    for place, (slide, own_tap) in enumerate(zip(slides, sizes.split_index(tap, window), strict=True)):
        shift = op.widen(views.select(offsets, 4, place))
        usual = core.iota(grid_axes[4 + place] * slide.stride + own_tap * slide.dilation - slide.before, grid_shape)
        position = op.add(op.cast(usual, shift.dtype), shift)
        taps.append(_zero_outside(_taps(position, Interpolation.LINEAR), image.shape[2 + place]))
    own_image, group, member, *_ = axes_of(shape)
    columns = op.cast(_sum(list(_terms(image, shape, (own_image, group * shape[2] + member), taps))), image.dtype)
    if mask is not None:
        columns = op.multiply(columns, views.reshape(mask, spread))
    # Channels come innermost, so that neighbouring lanes share a sample's taps and read one run of memory.
    by_tap = views.move_axis(views.reshape(weights, (*weights.shape[:2], count)), 2, 1)
    flat_weights = views.reshape(by_tap, (weights.shape[0], count * weights.shape[1], *[1] * len(slides)))
    grouped = views.reshape(columns, (batch, groups, weights.shape[1], count, *space))
    stacked = views.reshape(views.move_axis(grouped, 3, 2), (batch, channels * count, *space))
    return linear.convolve(stacked, flat_weights, [windows.Slide(1)] * len(slides), groups)
