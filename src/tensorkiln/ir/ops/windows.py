"""Windows that slide over the spatial dimensions of [batch, channels, *space], and pooling."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic, core, reductions, views
from tensorkiln.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Slide:
    """How a window moves along one dimension."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    def __post_init__(self) -> None:
        if min(self.taps, self.stride, self.dilation) < 1:
            raise ModelError("window sizes, strides and dilations must be at least 1")

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, extent: Size) -> Size:
        """How many whole windows fit."""
        padded = extent + self.before + self.after
        core.require_at_least(padded, self.span, "a window of {right} does not fit in a padded size of {left}")
        return (padded - self.span) // self.stride + 1

    def padded_by(self, amount: Size, *, extra_after: bool) -> Slide:
        """With `amount` of padding shared between the two ends."""
        small, large = amount // 2, amount - amount // 2
        before, after = (small, large) if extra_after else (large, small)
        return dataclasses.replace(self, before=before, after=after)

    def same(self, extent: Size, *, extra_after: bool) -> Slide:
        """Padded so that there is a window for every stride."""
        needed = sizes.maximum(self.span - 1 - (extent - 1) % self.stride, 0)
        before = self.padded_by(needed, extra_after=extra_after).before
        return dataclasses.replace(self, before=before).ending_after(sizes.ceil_divide(extent, self.stride), extent)

    def rounded_up(self, extent: Size) -> Slide:
        """Padded further to keep a last partial window, unless that would start beyond the data."""
        count = sizes.ceil_divide(extent + self.before + self.after - self.span, self.stride) + 1
        count = sizes.minimum(count, sizes.ceil_divide(extent + self.before, self.stride))
        core.require_at_least(count, 1, "no window fits in the input")
        return self.ending_after(count, extent)

    def ending_after(self, count: Size, extent: Size) -> Slide:
        """Padded so that exactly `count` windows fit, in a form from which `count` comes back unchanged."""
        after = (count - 1) * self.stride + self.span - extent - self.before
        return dataclasses.replace(self, after=after)


def output_space(data: Value, slides: Sequence[Slide]) -> Shape:
    if data.rank != len(slides) + 2:
        raise ModelError(f"a {len(slides)}-D window needs an input of {len(slides) + 2} dimensions, not {data}")
    return tuple(slide.count(extent) for slide, extent in zip(slides, data.shape[2:], strict=True))


def padded(data: Value, slides: Sequence[Slide], fill: float = 0) -> Value:
    before, after = [slide.before for slide in slides], [slide.after for slide in slides]
    return views.pad(data, [0, 0, *before], [0, 0, *after], fill=fill)


def windows(data: Value, slides: Sequence[Slide], fill: float = 0) -> Value:
    """The view [batch, channels, *output space, *taps]."""
    shape = (*data.shape[:2], *output_space(data, slides), *(slide.taps for slide in slides))
    axes = axes_of(shape)
    steps = zip(slides, axes[2 : data.rank], axes[data.rank :], strict=True)
    index = [*axes[:2], *(place * slide.stride + tap * slide.dilation for slide, place, tap in steps)]
    return views.reindex(padded(data, slides, fill), shape, index)


def reduce_taps(function: Function, windowed: Value, count: int) -> Value:
    """Reduce the last `count` dimensions away."""
    taps = range(windowed.rank - count, windowed.rank)
    return views.squeeze(reductions.reduce(function, windowed, taps), taps)


def max_pool(data: Value, slides: Sequence[Slide]) -> Value:
    return reduce_taps(Function.MAXIMUM, windows(data, slides, data.dtype.lowest), len(slides))


def sum_pool(data: Value, slides: Sequence[Slide]) -> Value:
    return reduce_taps(Function.ADD, windows(data, slides), len(slides))


def average_pool(data: Value, slides: Sequence[Slide], counted: Sequence[tuple[Size, Size]]) -> Value:
    """The mean of each window. `counted` is how much of the padding at each end counts as elements."""
    wide = arithmetic.widen(data)
    sums = sum_pool(wide, slides)
    counts: list[Value] = []
    for axis, (slide, (before, after)) in enumerate(zip(slides, counted, strict=True), 2):
        shape = views.replaced([1] * data.rank, axis, sums.shape[axis])
        start = axes_of(shape)[axis] * slide.stride - slide.before
        first = sizes.maximum(sizes.ceil_divide(-before - start, slide.dilation), 0)
        last = sizes.minimum((data.shape[axis] + after - 1 - start) // slide.dilation, slide.taps - 1)
        count = sizes.maximum(last - first + 1, 1)
        counts.append(core.iota(count, shape) if sizes.variables(count) else core.size_scalar(count))
    divisor = arithmetic.cast(functools.reduce(arithmetic.multiply, counts), wide.dtype)
    return arithmetic.cast(arithmetic.divide(sums, divisor), data.dtype)


def max_pool_places(data: Value, pooled: Value, slides: Sequence[Slide]) -> Value:
    """Where each window's first maximum is, as a position in the flattened data."""
    last = int(DType.INT64.highest)
    places = windows(core.iota(sizes.flatten_index(data.axes, data.shape), data.shape), slides, last)
    largest = views.reshape(pooled, (*pooled.shape, *[1] * len(slides)))
    elements = windows(data, slides)
    hit = arithmetic.either(arithmetic.equal(elements, largest), arithmetic.is_nan(elements))
    return reduce_taps(Function.MINIMUM, arithmetic.where(hit, places, last), len(slides))


def overlap_sum(blocks: Value, slides: Sequence[Slide], shape: Shape) -> Value:
    """Windows [batch, channels, *taps, *space] put back where they came from, and summed where they overlap."""
    whole = (*shape, *(slide.taps for slide in slides))
    axes = axes_of(whole)
    taps = axes[len(shape) :]
    index: list[Size] = [*axes[:2], *taps]
    conditions: list[Size] = []
    for slide, place, tap, count in zip(slides, axes[2:], taps, blocks.shape[len(shape) :], strict=False):
        start = place + slide.before - tap * slide.dilation
        index.append(start // slide.stride)
        conditions += [start, count - 1 - index[-1], -(start % slide.stride)]
    return reduce_taps(Function.ADD, views.reindex(blocks, whole, index, conditions=conditions), len(slides))
