"""Recovering a convolution's geometry from an implicit GEMM's A operand, so that TMA can load it.

Each tap reads an evenly strided view of the images, moved by a few pixels, and TMA's bounds supply the padding. With
a stride of one, all the taps move over one view. A plain matrix is one image, one pixel high, under one tap.

The GEMM's batch is the convolution's groups. A group may have channels of its own, or be a phase of an enlarged result
with its own shift and its own taps.
"""

from __future__ import annotations

import collections
import operator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.cuda.printers.tensor_maps import MOST_DIMENSIONS
from tensorkiln.backends.cuda.tile import tma
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.sizes import Axis, Shape, Size

_MOST_TAPS = 49
_MOST_VIEWS = 8


@dataclass(frozen=True)
class View:
    origin: Size
    extents: Shape
    """Along the window's `plane`."""
    drift: Shape
    """What its taps all add to their shifts: it depends on the kernel's `batch`, or on dynamic padding."""


@dataclass(frozen=True)
class Tap:
    number: int
    view: View
    shift: tuple[int, ...]
    """From a pixel of the result to the one that it reads."""


@dataclass(frozen=True)
class Window:
    plane: Shape
    """What `m` counts: images, the depth if there is one, height and width."""
    strides: Shape
    taps: tuple[Tap, ...]
    group_offset: Size
    """Of a group's channels from the first's, over the kernel's `batch`."""


class _Reach(NamedTuple):
    """A tap reads pixel + shift in the view at `origin`, which is padding from `limits` on, if there are any."""

    origin: Size
    limits: tuple[Size | None, ...]
    shift: Shape


def window_of(kernel: Contraction) -> Window | None:
    left, count = kernel.left, kernel.tap.extent
    if not isinstance(count, int) or count > _MOST_TAPS or sizes.stride_along(left.offset, kernel.k) != 1:
        return None
    if (plane := tma.factors_of(kernel.m, left.indices, most=4)) is None:
        return None
    pixel, m = tma.unflattened(plane)
    indices = [left.offset, *(own for own in left.conditions if own not in kernel.tap_masks or sizes.symbols(own))]
    indices = [sizes.recombine(sizes.substitute(index, {kernel.m: m, kernel.k: 0})) for index in indices]
    reads = [[sizes.substitute(index, {kernel.tap: tap}) for index in indices] for tap in range(count)]
    origin, strides = tma.strided(reads[0][0], pixel)
    moving = reads[0][0] - origin
    reaches: list[_Reach] = []
    for offset, *conditions in reads:
        if (reach := _reach(offset - moving, conditions, pixel, strides, reaches, kernel.batch)) is None:
            return None
        reaches.append(reach)
    group_offset = reaches[0].origin - sizes.substitute(reaches[0].origin, {kernel.batch: 0})
    window = Window(plane, strides, _taps(reaches, plane, group_offset), group_offset)
    return window if _suits_tma(window, kernel) else None


def _reach(
    origin: Size, conditions: list[Size], pixel: list[Axis], strides: Shape, earlier: list[_Reach], batch: Axis
) -> _Reach | None:
    """Its view starts where its padding ends, or else where an earlier tap's does, if that is whole pixels away."""
    lowers, uppers = dict[Axis, Size](), dict[Axis, Size]()
    for condition in conditions:
        axis = next((axis for axis in pixel if sizes.variables(condition) - {batch} == {axis}), None)
        if axis and isinstance(slope := sizes.stride_along(condition, axis), int):
            bounds, bound = lowers if slope > 0 else uppers, (condition - slope * axis) // abs(slope)
            bounds[axis] = sizes.minimum(bounds.get(axis, bound), bound)
        elif not sizes.is_nonnegative(condition):
            return None
    steps = dict(zip(pixel, strides, strict=True))
    origin -= sizes.total(shift * steps[axis] for axis, shift in lowers.items())
    unpadded = {axis: stride for axis, stride in steps.items() if axis not in lowers}
    for start in dict.fromkeys(own.origin for own in earlier):
        if (shifts := _in_pixels(origin - start, unpadded)) is not None:
            origin, lowers = start, lowers | shifts
            break
    shift = tuple(lowers.get(axis, 0) for axis in pixel)
    limits = (uppers[axis] + own + 1 if axis in uppers else None for axis, own in zip(pixel, shift, strict=True))
    return _Reach(origin, tuple(limits), shift)


def _in_pixels(distance: Size, strides: dict[Axis, Size]) -> dict[Axis, Size] | None:
    """How many steps along each axis cover it exactly."""
    counts: dict[Axis, Size] = {}
    for axis, stride in strides.items():
        count = 0 if sizes.variables(distance + stride) else sizes.floor_divide(*map(sizes.typical, (distance, stride)))
        if 0 < sizes.low(count) < sizes.high(axis.extent):
            counts[axis], distance = count, distance - count * stride
    return counts if distance == 0 else None


def _taps(reaches: list[_Reach], plane: Shape, group_offset: Size) -> tuple[Tap, ...]:
    """Those that differ only by fixed shifts share a view, which ends where the furthest of them does."""
    alike: dict[_Reach, dict[int, tuple[int, ...]]] = collections.defaultdict(dict)
    for number, reach in enumerate(reaches):
        fixed = tuple(sizes.terms(own).get((), 0) for own in reach.shift)
        alike[reach._replace(shift=tuple(map(operator.sub, reach.shift, fixed)))][number] = fixed
    taps: list[Tap] = []
    for (origin, limits, drift), shifts in alike.items():
        furthest = tuple(map(max, zip(*shifts.values(), strict=True)))
        most = [sizes.high(own) if sizes.variables(own) else own for own in drift]
        for number, shift in shifts.items():
            # The far corner of a view must be one that some tap reads, or else it could lie outside the buffer.
            ends = map(sizes.total, zip(plane, most, furthest if furthest in shifts.values() else shift, strict=True))
            sides = (
                end if limit is None else sizes.minimum(end, limit) for end, limit in zip(ends, limits, strict=True)
            )
            taps.append(Tap(number, View(origin - group_offset, tuple(sides), drift), shift))
    return tuple(sorted(taps, key=lambda tap: tap.number))


def _suits_tma(window: Window, kernel: Contraction) -> bool:
    views, dtype = {tap.view for tap in window.taps}, kernel.left.dtype
    strides = [stride for stride, side in zip(window.strides, window.plane, strict=True) if side != 1]
    sides = [side for view in views for side in view.extents]
    if len(views) > _MOST_VIEWS or any(sizes.low(size) <= 0 or sizes.variables(size) for size in (*strides, *sides)):
        return False
    if sizes.low(window.group_offset) < 0 or len(strides) + 1 + (window.group_offset != 0) > MOST_DIMENSIONS:
        return False
    return tma.is_aligned((*strides, sizes.divisor(window.group_offset), *(view.origin for view in views)), dtype)
