"""A convolution of a nearest-neighbour upsampling, as a sub-pixel convolution of the small image."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import core, linear, views
from tensorkiln.ir.ops.windows import Slide
from tensorkiln.passes.graph.precision import overflows_float16
from tensorkiln.passes.graph.rewriting import RewriteContext

_FEWEST_CHANNELS = 16


def convolve_before_repeating(value: Value, context: RewriteContext) -> Value | None:
    """Taps that read copies of one pixel become one tap, with the sum of their weights. Changes rounding.

    Which taps those are depends on the result's phase, so each phase is a group: 3x3 after doubling is four of 2x2.
    """
    convolution = value.primitive
    if type(convolution) is not primitives.Convolution or (weights := value.operands[1].array) is None:
        return None
    is_plain = {convolution.groups, *convolution.strides, *convolution.dilations} == {1} and value.dtype.is_float
    if not is_plain or weights.shape[1] < _FEWEST_CHANNELS or 0 in value.shape:
        return None
    if context.target_info.has_winograd and weights.shape[2:] == (3, 3):
        return None
    enlarged, befores = _under_padding(value.operands[0])
    small, factors = _under_repeats(enlarged)
    slides = [Slide(taps, by, 1, before) for taps, by, before in zip(weights.shape[2:], factors, befores, strict=True)]
    space = [sizes.divide_exactly(extent, factor) for extent, factor in zip(value.shape[2:], factors, strict=True)]
    # Otherwise some phases would have fewer taps than others.
    if set(factors) == {1} or None in space or any((own.taps - 1) % own.stride for own in slides):
        return None
    summed = _summed_taps(weights, slides)
    if not np.isfinite(summed).all() or overflows_float16(summed):
        return None
    plane, groups = [own for own in space if own is not None], math.prod(factors)
    reach = (side + taps - 1 for side, taps in zip(plane, summed.shape[2:], strict=True))
    shape = (small.shape[0] * groups, small.shape[1], *reach)
    outer, channel, *places = axes_of(shape)
    image, *phases = sizes.split_index(outer, (small.shape[0], *factors))
    pixel = [
        place + (phase - own.before) // own.stride for place, phase, own in zip(places, phases, slides, strict=True)
    ]
    inside = [margin for own, side in zip(pixel, small.shape[2:], strict=True) for margin in (own, side - 1 - own)]
    operands = views.reindex(small, shape, [image, channel, *pixel], conditions=inside), core.constant(summed)
    grouped = dataclasses.replace(convolution, groups=groups)
    phased = Value(grouped, operands, value.dtype, (value.shape[0], summed.shape[0], *plane), value.layers)
    return linear.interleave(phased, [Slide(1, factor) for factor in factors], value.shape, 1)


def _under_padding(value: Value) -> tuple[Value, list[int]]:
    """What has had zeros put around its images, and how many before each dimension."""
    if isinstance(view := value.primitive, primitives.Reindex) and (source := value.operands[0]).rank == value.rank:
        befores = [
            own for axis, index in zip(value.axes, view.index, strict=True) if isinstance(own := axis - index, int)
        ]
        afters = [new - old - own for new, old, own in zip(value.shape, source.shape, befores, strict=False)]
        is_padding = (
            len(befores) == value.rank
            and {*befores[:2], *afters[:2]} == {0}
            and min(map(sizes.low, (*befores, *afters))) >= 0
        )
        if is_padding and views.pad(source, befores, afters).primitive == view:
            return source, befores[2:]
    return value, [0] * (value.rank - 2)


def _under_repeats(value: Value) -> tuple[Value, list[int]]:
    """What has had each pixel repeated, and how often along each dimension."""
    if isinstance(value.primitive, primitives.Reindex) and (source := value.operands[0]).rank == value.rank:
        ratios = map(sizes.divide_exactly, value.shape, source.shape)
        factors = [own if isinstance(own, int) else 0 for own in ratios]
        repeating = primitives.Reindex(tuple(map(sizes.floor_divide, value.axes, factors)))
        if factors[:2] == [1, 1] and min(factors) > 0 and value.primitive == repeating:
            small, earlier = _under_repeats(source)
            return small, [one * other for one, other in zip(earlier, factors[2:], strict=True)]
    return value, [1] * (value.rank - 2)


def _summed_taps(weights: Array, slides: Sequence[Slide]) -> Array:
    """With maps that run over [*phases, map]."""
    parts = []
    for phases in itertools.product(*(range(slide.stride) for slide in slides)):
        part = weights.astype(np.promote_types(weights.dtype, np.float32))
        for axis, (phase, slide) in enumerate(zip(phases, slides, strict=True), 2):
            pixels = (np.arange(slide.taps) + phase - sizes.low(slide.before)) // slide.stride
            part = np.add.reduceat(part, np.unique(pixels, return_index=True)[1], axis)
        parts.append(part)
    with np.errstate(over="ignore"):
        return np.concatenate(parts).astype(weights.dtype)
