"""Register-tiled pooling and depthwise convolution: each thread computes a patch of results by itself.

A tile has a row for each thread, and every access has the tile's shape. So Triton gives them all one layout, and
nothing passes between threads. The patch is written out, and the printer loads what its windows share only once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Tactic
from tensorkiln.backends.cuda.arch import CYCLES_PER_US, Arch
from tensorkiln.backends.cuda.loops.max_pools import with_lean_extremes
from tensorkiln.backends.cuda.loops.tree_sums import accumulated
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import cost, operands, scheduler
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.graph import binding
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.ir.scalars import Load, Reduction, Store, Substitution
from tensorkiln.ir.sizes import Atom, Axis, Size

_WARPS = 4
_THREADS = 32 * _WARPS
_MOST_SUMS = 64
# Triton's time grows faster than the code does. This many terms take it about two seconds.
_MOST_WRITTEN_TERMS = 200
_WIDTHS = (1, 2, 4, 7, 14)
_LONGEST_WRITTEN_LINE = 32
"""A line of this many taps may have the widest patch all the same, as a narrow one converts more than it multiplies."""


def patch_tactics(kernel: LoopKernel, arch: Arch) -> Iterator[Tactic]:
    """For one reduction of a fixed length, whose accesses are whole vectors along the innermost axis, or a window."""
    if kernel.steps or kernel.row or len(kernel.reductions) != 1 or len(kernel.axes) < 2:
        return
    (reduction,), (*outer, inner) = kernel.reductions, kernel.axes
    if (
        any(load.is_gather for load in kernel.loads)
        or not isinstance(reduction.length, int)
        or not reduction.length
        or not reduction.axes
    ):
        return
    moving = [load for load in kernel.loads if inner in load.variables]
    vectors = [own for own in (8, 4, 2) if all(operands.is_vectorised(load, inner, own) for load in moving)]
    most_height, most_width = [1, *(max(sizes.low(axis.extent), 1) for axis in outer)][-2:]
    shapes = itertools.product((1, 2, 4, 7), _WIDTHS, vectors, dict.fromkeys((reduction.axes, reduction.axes[-1:])))
    # With channels first, a warp lies along a row of the image, and each thread takes a run of the column below it.
    columns = [(tap,) for tap in reduction.axes if any(_distinct(own, {outer[-1]: 2, tap: 2}) == 3 for own in moving)][
        :1
    ]
    for height, width, vector, written in shapes if vectors else itertools.product([1], _WIDTHS[2:], [1], columns):
        taps = sizes.high(sizes.product(_extents(written)))
        is_line = height == 1 and len(written) < len(reduction.axes) and taps <= _LONGEST_WRITTEN_LINE
        is_short = is_line or height * width * taps <= _MOST_WRITTEN_TERMS
        if is_short and height <= most_height and width <= most_width and height * width * vector <= _MOST_SUMS:
            yield Patches(kernel, arch, height, width, vector, written)


def _extents(axes: Sequence[Axis]) -> list[Size]:
    return [axis.extent for axis in axes]


def _positions(counts: Mapping[Axis, int]) -> list[dict[Atom, Size]]:
    return [binding(list(counts), index) for index in itertools.product(*map(range, counts.values()))]


def _distinct(load: Load, counts: Mapping[Axis, int]) -> int:
    """How many elements it reads over that many positions along each axis."""
    offsets, apart = {0}, 1
    for axis, count in counts.items():
        if (stride := sizes.stride_along(load.offset, axis)) is None or sizes.variables(stride):
            apart *= count
        else:
            step = sizes.typical(stride)
            offsets = {offset + position * step for offset in offsets for position in range(count)}
    return len(offsets) * apart


@dataclass(frozen=True)
class Patches(Tactic):
    """A thread computes `vector` results along the innermost axis, by `width` and `height` along the next two."""

    family = "loops"
    kernel: LoopKernel
    arch: Arch
    height: int
    width: int
    vector: int
    written: tuple[Axis, ...]
    """The reduction's axes that are written out. The others are a loop."""

    @property
    def settings(self) -> str:
        return f"patches-{self.height}x{self.width}x{self.vector}" + "-looped" * bool(self._looped)

    @property
    def _patch(self) -> dict[Axis, int]:
        return dict(zip(self.kernel.axes[-2::-1], (self.width, self.height), strict=False))

    @property
    def _looped(self) -> list[Axis]:
        return [axis for axis in self.kernel.reductions[0].axes if axis not in self.written]

    @property
    def _steps(self) -> list[Size]:
        return _extents(self._looped)

    @property
    def _taps(self) -> dict[Axis, int]:
        return {axis: sizes.high(axis.extent) for axis in self.written}

    @property
    def _spans(self) -> dict[Axis, int]:
        """How far a thread reaches along each of the kernel's axes."""
        return dict.fromkeys(self.kernel.axes, 1) | self._patch | {self.kernel.axes[-1]: self.vector}

    @property
    def _counts(self) -> list[Size]:
        return [sizes.ceil_divide(axis.extent, span) for axis, span in self._spans.items()]

    def estimate_us(self) -> float:
        """The largest of four times, softly. The constants are in cycles, and were fitted to timings on an H100."""
        kernel, arch, vector = self.kernel, self.arch, self.vector
        steps, results = sizes.high(sizes.product(self._steps)), self.height * self.width
        within = set(scalars.walk(kernel.reductions[0].body))
        loads = {load: _distinct(load, self._patch | self._taps) for load in kernel.loads if load in within}
        count, loaded = sum(loads.values()), vector * sum(load.dtype.itemsize * own for load, own in loads.items())
        terms = results * math.prod(self._taps.values())
        step = vector * (terms + 7 * count) + count
        instructions = 40 + steps * step + 0.125 * results * vector * (len(kernel.nodes) - len(within))
        warps = math.prod(map(sizes.typical, self._counts)) / (32 * arch.sms)
        resident = 2048 / min(12 + results * vector + 0.15 * loaded / 4, 255)
        times = (
            kernel.typical_bytes / arch.memory_bytes_per_cycle,
            0.66 * warps * instructions / 4,
            warps * steps * loaded * 32 / 256,
            max(warps / resident, 1) * (steps * 180 + 0.9 * instructions + 26 * steps * count),
        )
        return cost.soft_maximum(*times, sharpness=3) / CYCLES_PER_US

    def implement(self) -> Implementation:
        kernel, printer = self.kernel, TritonPrinter(self.kernel, self.arch)
        total = sizes.product(self._counts)
        grid, cta, _ = scheduler.grid(printer, [sizes.ceil_divide(total, _THREADS)])
        # Spare threads repeat the last one's work and the last patch is moved back, so only stores need more masks.
        thread, working = cta * _THREADS + printer.lanes(_THREADS, down=True), Axis("thread", total)
        printer.bind(working, printer.index_operation("min", printer.size(thread), printer.size(total - 1)))
        corner: dict[Atom, Size] = {}
        positions = sizes.split_index(working, self._counts)
        for (axis, span), count, position in zip(self._spans.items(), self._counts, positions, strict=True):
            printer.bind(number := Axis(f"{axis.name}_patch", count), printer.size(position))
            corner[axis] = number * span
        origin = corner | {axis: sizes.minimum(corner[axis], axis.extent - span) for axis, span in self._patch.items()}
        origin[kernel.axes[-1]] += printer.lanes(self.vector, down=False)
        stores, lean = [], with_lean_extremes(kernel.store, self.arch)
        for shift in _positions(self._patch):
            place = origin | {axis: origin[axis] + shift[axis] for axis in shift}
            store = Substitution(place).store(lean)
            is_own = [total - 1 - thread, *(place[axis] - corner[axis] for axis in shift)]
            stores.append(
                Store(store.buffer, store.offset, store.value, scalars.unproved((*store.conditions, *is_own)))
            )
        printer.wait_for_inputs()
        self._reduce(printer, scalars.reductions_of(*stores))
        # The epilogue's loads all go first, as no compiler may move them past a store.
        for store in stores:
            printer.scalar(store.value)
        for store in stores:
            printer.run(store)
        return printer.finish(grid, _WARPS)

    def _reduce(self, printer: TritonPrinter, reductions: Sequence[Reduction]) -> None:
        shape, looped = (_THREADS, self.vector), self._looped

        def add_step(step: Size, totals: Sequence[Operand]) -> None:
            for tap in _positions(self._taps):
                here = Substitution(binding(looped, sizes.split_index(step, self._steps)) | tap)
                for reduction, total in zip(reductions, totals, strict=True):
                    printer.accumulate(reduction.function, total, printer.scalar(here.scalar(reduction.body)))

        totals = accumulated(printer, reductions, shape, sizes.product(self._steps), add_step)
        for reduction, total in zip(reductions, totals, strict=True):
            printer.bind(reduction, total)
