"""Split reductions: several CTAs share each long row, and pass their partial results through the workspace."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Tactic
from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.loops.blocked import Rows, arranged
from tensorkiln.backends.cuda.loops.channel_groups import GroupRows, group_tactics, slab_widths
from tensorkiln.backends.cuda.loops.merging import merged_term
from tensorkiln.backends.cuda.loops.traffic import is_outer
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import LoopKernel, Slot
from tensorkiln.ir.memory_order import group_size
from tensorkiln.ir.scalars import AlsoStoring, Load, Reduction, Scalar, Store, Substitution
from tensorkiln.ir.sizes import Axis, Size
from tensorkiln.ir.spans import length_of, spanning

# Elements of a tile, and warps.
_TILES = ((2048, 4), (2048, 1), (4096, 4), (4096, 2), (8192, 4), (16384, 8))
_SHORTEST_ROW = 512
_WIDEST_MERGE = 4096
_LAUNCH_US = 0.7
_MERGED_SHARE = 8
"""A CTA with one row merges the partial results itself, if its tile is this many times larger than they are."""


def split_reduction_tactics(kernel: LoopKernel, arch: Arch) -> Iterator[Tactic]:
    """For rows that are too few to fill the GPU, too long to stay in registers, or interleaved in memory."""
    if kernel.steps or not kernel.reductions:
        return
    yield from group_tactics(kernel := arranged(kernel), arch)
    if max(sizes.typical(own.length) for own in kernel.reductions) < _SHORTEST_ROW:
        return
    size, most_rows = group_size(kernel), sizes.next_power_of_two(sizes.high(length_of(kernel.axes)))
    neighbours = sizes.next_power_of_two(sizes.high(length_of(kernel.axes[-1:])))
    tall = (32, 64, min(neighbours, 32)) if is_outer(kernel) else ()
    heights = {1, *(min(rows, most_rows) for rows in tall)}
    for height in slab_widths(kernel, size) if size > 1 else sorted(heights):
        rows = sizes.next_power_of_two(height)
        for elements, warps in _TILES:
            shape = kernel, arch, rows, elements // rows, warps
            whole = GroupRows(*shape, size, height) if size > 1 else Rows(*shape)
            if sizes.typical(whole.longest) > whole.width:
                yield SplitRows(whole)


@dataclass(frozen=True)
class SplitRows(Tactic):
    """Each CTA takes one tile of `whole`. A first launch stores partial results, and the last merges them.

    A reduction that can't be merged with those before it has a launch of its own. Parts are merged in a fixed order,
    so every run gives the same bits.
    """

    family = "loops"
    whole: Rows

    @property
    def kernel(self) -> LoopKernel:
        return self.whole.kernel

    @property
    def arch(self) -> Arch:
        return self.whole.arch

    @property
    def settings(self) -> str:
        return f"{self.whole.settings}-split"

    @functools.cached_property
    def _plan(self) -> _Plan:
        return _Plan(self.whole)

    def estimate_us(self) -> float:
        return sum(stage.estimate_us() + _LAUNCH_US for stage in self._plan.stages) - _LAUNCH_US

    def implement(self) -> Implementation:
        invocations = tuple(launch for stage in self._plan.stages for launch in stage.implement().invocations)
        return Implementation(invocations, workspace=tuple(self._plan.workspace))


class _Plan:
    """The launches, each as a tactic for a kernel of its own."""

    def __init__(self, whole: Rows) -> None:
        self._whole, self._kernel = whole, whole.kernel
        self.stages: list[Rows] = []
        self.workspace: list[Slot] = []
        self._count = sizes.ceil_divide(whole.longest, whole.width)
        self._part, self._merged_part = Axis("part", self._count), Axis("merged", self._count)
        self._passes = itertools.count()
        self._stores: dict[Scalar, Store] = {}
        self._known: dict[Scalar, Scalar] = {}
        """The reductions whose parts an earlier launch has stored."""
        self._pending: dict[Scalar, Scalar] = {}
        kernel = whole.kernel
        for reduction in kernel.reductions:
            self._take(reduction)
        self._finish_pass(is_last=not kernel.row)
        store = Substitution({}, replace=self._known.get).store(kernel.store)
        if kernel.row:
            row, here = self._share(kernel.row)
            self._add_stage(here.store(store), row)
        else:
            self._add_merge(store)

    def within(self, reduction: Reduction) -> Scalar:
        axes, here = self._share(reduction.axes)
        identity = scalars.literal(reduction.function.identity(reduction.dtype), reduction.dtype)
        margin = self._left(reduction.axes, self._part) - 1 - axes[0]
        return dataclasses.replace(
            reduction, axes=axes, body=scalars.choose([margin], here.scalar(reduction.body), identity)
        )

    def kept(self, partial: Scalar) -> Scalar:
        stored = self._stored(partial, (*self._kernel.axes, self._part))
        return Substitution({self._part: self._merged_part}).scalar(stored)

    def terms(self, reduction: Reduction, *, merging: bool) -> Size:
        left = self._left(reduction.axes, self._merged_part if merging else self._part)
        inner = reduction.axes[len(self._whole.across(reduction.axes)) :]
        return sizes.clamp(left, 1, self._whole.width) * length_of(inner)

    def _left(self, axes: Sequence[Axis], part: Size) -> Size:
        """How many terms there are from the start of that part on."""
        return length_of(self._whole.across(axes)) - part * self._whole.width

    def _share(self, axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], Substitution]:
        """The axes of one part, and what puts the whole row's there."""
        shared, term = self._whole.across(axes), Axis("term", self._whole.width)
        return (term, *axes[len(shared) :]), spanning(shared, self._part * term.extent + term)

    def _stored(self, value: Scalar, axes: Sequence[Axis]) -> Load:
        if value not in self._stores:
            self.workspace.append(slot := Slot(value.dtype, tuple(axis.extent for axis in axes)))
            number = len(self._kernel.slots) + len(self.workspace) - 1
            self._stores[value] = Store(number, sizes.flatten_index(axes, slot.shape), value)
        return self._stores[value].address

    def _take(self, reduction: Reduction) -> None:
        keeping = {own: own for own in self._pending}
        body = Substitution({}, replace=(self._known | keeping).get).scalar(reduction.body)
        # A part with no terms has no mean, and no place for an arg-max.
        is_even = length_of(self._whole.across(reduction.axes)) == self._whole.longest
        uses_pending = any(node in self._pending for node in scalars.walk(body))
        own = dataclasses.replace(reduction, body=body)
        if (uses_pending and not is_even) or (term := merged_term(own, self._pending, self)) is None:
            self._finish_pass(is_last=False)
            self._take(reduction)
            return
        term = Substitution({}, replace=self._pending.get).scalar(term)
        self._pending[reduction] = dataclasses.replace(reduction, axes=(self._merged_part,), body=term)

    def _finish_pass(self, *, is_last: bool) -> None:
        self._add_stage(self._all_stores(), ())
        is_small = self._whole.rows == 1 and _MERGED_SHARE * sizes.typical(self._count) <= self._whole.width
        if not (is_last or is_small):
            self._pending = {own: self._stored(merged, self._kernel.axes) for own, merged in self._pending.items()}
            self._add_merge(self._all_stores())
        self._known, self._pending = self._known | self._pending, {}

    def _all_stores(self) -> Store:
        (*others, last), self._stores = self._stores.values(), {}
        value = functools.reduce(lambda inner, other: AlsoStoring(inner.dtype, inner, other), others, last.value)
        return dataclasses.replace(last, value=value)

    def _loop_kernel(self, store: Store, axes: tuple[Axis, ...], row: tuple[Axis, ...] = ()) -> LoopKernel:
        return LoopKernel((*self._kernel.slots, *self.workspace), store, axes, row)

    def _add_stage(self, store: Store, row: tuple[Axis, ...]) -> None:
        """CTAs that follow each other take neighbouring tiles. Passes take turns to go backwards, to start in L2."""
        axes, at = self._kernel.axes, len(self._kernel.axes) - (self._whole.rows > 1)
        kernel = self._loop_kernel(store, (*axes[:at], self._part, *axes[at:]), row)
        self.stages.append(dataclasses.replace(self._whole, kernel=kernel, is_reversed=next(self._passes) % 2 == 1))

    def _add_merge(self, store: Store) -> None:
        width = max(min(sizes.next_power_of_two(sizes.typical(self._count)), _WIDEST_MERGE), 2)
        rows = min(max(128 // width, 1), sizes.next_power_of_two(sizes.high(length_of(self._kernel.axes))))
        warps = max(width // 512, 1)
        self.stages.append(Rows(self._loop_kernel(store, self._kernel.axes), self._whole.arch, rows, width, warps))
