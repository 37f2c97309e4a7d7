"""Group and instance norms with channels last, in passes that run along memory and that every thread can share."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Tactic
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.loops import loop_tactics
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import LoopKernel, Slot
from tensorkiln.ir.memory_order import group_size, in_memory_order
from tensorkiln.ir.scalars import Load, Reduction, Scalar, Store, Substitution
from tensorkiln.ir.sizes import Axis
from tensorkiln.ir.spans import length_of, term_at

_PIXELS_IN_PART = 64
_FEWEST_PARTS = 8
_GAIN = 0.6
"""Over one kernel with as many instructions, which walks down columns that the caches can't hold."""


def channel_norm_tactics(kernel: LoopKernel, isa: InstructionSet) -> Iterator[Tactic]:
    if kernel.steps or not (kernel.reductions and kernel.row and kernel.axes):
        return
    size = group_size(kernel := in_memory_order(kernel).coalesced())
    is_long = sizes.typical(length_of(kernel.row)) >= _FEWEST_PARTS * _PIXELS_IN_PART * size
    if is_long and sizes.stride_along(kernel.store.offset, kernel.axes[-1]) == size:
        yield ChannelNorm(kernel, isa, size)


@dataclass(frozen=True)
class ChannelNorm(Tactic):
    """Each reduction is taken over runs of pixels for every channel, then over the runs, and then over each group."""

    family = "loops"
    settings = "channels"
    kernel: LoopKernel
    isa: InstructionSet
    size: int
    """The channels in a group. With more than one, they are the last axis of the row and of each reduction."""

    @functools.cached_property
    def _plan(self) -> tuple[list[Tactic], list[Slot]]:
        kernel, size, grouped = self.kernel, self.size, self.size > 1
        *outer, groups = kernel.axes
        channel = Axis("channel", groups.extent * size)
        stages, workspace, known = list[tuple[Store, tuple[Axis, ...]]](), list[Slot](), dict[Scalar, Scalar]()

        def stored(value: Scalar, *inner: Axis) -> Load:
            axes = *outer, *inner, channel
            workspace.append(slot := Slot(value.dtype, tuple(axis.extent for axis in axes)))
            store = Store(len(kernel.slots) + len(workspace) - 1, sizes.flatten_index(axes, slot.shape), value)
            stages.append((store, axes))
            return store.address

        def by_channel(axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], Substitution]:
            values = {groups: channel // size} | ({axes[-1]: channel % size} if grouped else {})
            return axes[: len(axes) - grouped], Substitution(dict(values.items()), replace=known.get)

        for reduction in kernel.reductions:
            over = functools.partial(Reduction, reduction.dtype, reduction.function)
            pixels, moved = by_channel(reduction.axes)
            part, pixel = (
                Axis("part", sizes.ceil_divide(length_of(pixels), _PIXELS_IN_PART)),
                Axis("term", _PIXELS_IN_PART),
            )
            term = term_at(over(pixels, moved.scalar(reduction.body)), part * _PIXELS_IN_PART + pixel)
            total = stored(over((part,), stored(over((pixel,), term), part)))
            if grouped:
                member = Axis("member", size)
                total = stored(over((member,), Substitution({channel: channel // size * size + member}).load(total)))
            known[reduction] = total
        pixels, moved = by_channel(kernel.row)
        stages.append((moved.store(kernel.store), (*outer, *pixels, channel)))
        kernels = (LoopKernel((*kernel.slots, *workspace), store, axes) for store, axes in stages)
        offers = (loop_tactics(own, self.isa).others for own in kernels)
        return [min(offer, key=lambda tactic: tactic.estimate_us()) for offer in offers], workspace

    def estimate_us(self) -> float:
        return _GAIN * sum(stage.estimate_us() for stage in self._plan[0])

    def implement(self) -> Implementation:
        stages, workspace = self._plan
        invocations = tuple(own for stage in stages for own in stage.implement().invocations)
        return Implementation(invocations, workspace=tuple(workspace))
