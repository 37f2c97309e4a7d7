"""The tactic for sliding windows and narrow transposes: each thread computes a patch of results by itself.

A tile has a row for each thread, and every access is that whole tile or one column of it. So Triton gives them all
one layout, and nothing passes between threads. The patch is written out, and the printer loads each element once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Tactic
from tensorkiln.backends.cuda.gpus import CYCLES_A_MICROSECOND, Gpu
from tensorkiln.backends.cuda.triton_printer import TritonPrinter
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.graph import binding
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.ir.scalars import Fold, Load, Scalar, Store, Substitution
from tensorkiln.ir.sizes import Atom, Axis, Size

_WARPS = 4
_THREADS = 32 * _WARPS
_MOST_UNROLLED_TAPS = 16
_MOST_TAPS = 1024
_MOST_SUMS = 64
_LINE_BYTES = 128


def patch_tactics(kernel: LoopKernel, gpu: Gpu) -> Iterator[Tactic]:
    if kernel.steps or kernel.row or len(kernel.folds) > 1 or len(kernel.axes) < 2:
        return
    if any(isinstance(item, scalars.Lookup) for load in kernel.loads for item in load.variables):
        return
    inner = kernel.axes[-1]
    if kernel.folds:
        taps = kernel.folds[0].length
        if not isinstance(taps, int) or not 0 < taps <= _MOST_TAPS:
            return
        vectors = [own for own in (8, 4, 2) if not any(_is_scattered(load, inner, own) for load in kernel.loads)]
        shapes = list(itertools.product((1, 2, 4), (1, 2, 4, 7, 8, 14)))
    else:
        vectors = [own for own in (16, 8, 4, 2) if own == inner.extent]
        scattered = {load.dtype for own in vectors for load in kernel.loads if _is_scattered(load, inner, own)}
        if not scattered or DType.FLOAT8 in scattered:
            return
        shapes = [(1, 1), (2, 1), (4, 1)]
    for vector, (height, width) in itertools.product(vectors, shapes):
        tactic = Patches(
            kernel, gpu, height, width, vector, 128 * bool(kernel.folds and sizes.high(kernel.folds[0].length) > 16)
        )
        fits = all(count <= max(sizes.low(axis.extent), 1) for axis, count in tactic.patch.items())
        if (
            fits
            and math.prod(tactic.patch.values()) == height * width <= _MOST_SUMS // vector
            and sizes.divisor(inner.extent) % vector == 0
            and not _is_scattered(kernel.store.address, inner, vector)
        ):
            yield tactic


def _is_scattered(access: Load, axis: Axis, vector: int) -> bool:
    """Whether it moves along the axis, but not in aligned runs that share a mask."""
    return axis in access.variables and (
        sizes.stride_along(access.offset, axis) != 1
        or sizes.divisor(access.offset - axis) % vector != 0
        or any(axis in sizes.variables(condition) for condition in access.conditions)
    )


def _distinct(load: Load, counts: Mapping[Axis, int]) -> int:
    """How many elements it reads over that many positions along each axis."""
    offsets, apart = {0}, 1
    for axis, count in counts.items():
        if (stride := sizes.stride_along(load.offset, axis)) is None or sizes.variables(stride):
            apart *= count
        else:
            offsets = {offset + position * sizes.typical(stride) for offset in offsets for position in range(count)}
    return len(offsets) * apart


def _positions(counts: Mapping[Axis, int]) -> list[dict[Atom, Size]]:
    return [binding(list(counts), index) for index in itertools.product(*map(range, counts.values()))]


@dataclass(frozen=True)
class Patches(Tactic):
    """A thread computes `vector` results along the innermost axis, by `height` and `width` along the next two."""

    family = "loops"
    kernel: LoopKernel
    gpu: Gpu
    height: int
    width: int
    vector: int
    line: int = 0
    warps: int = 4
    unroll: int = 16

    @property
    def settings(self) -> str:
        return f"patches-{self.height}x{self.width}x{self.vector}-l{self.line}-w{self.warps}-u{self.unroll}"

    @property
    def patch(self) -> dict[Axis, int]:
        return dict(zip(self.kernel.axes[-2::-1], (self.width, self.height), strict=False))

    def _taps(self) -> tuple[Sequence[Axis], dict[Axis, int]]:
        """The fold's axes that are looped over, and those that are written out."""
        looped = [axis for fold in self.kernel.folds for axis in fold.axes]
        written: dict[Axis, int] = {}
        while looped and math.prod(written.values()) * sizes.high(looped[-1].extent) <= self.unroll:
            axis = looped.pop()
            written = {axis: sizes.high(axis.extent)} | written
        return looped, written

    def _grid(self) -> tuple[list[Axis], dict[Atom, Size]]:
        """The axes that number the threads, outermost first, and each thread's corner in terms of them."""
        kernel = self.kernel
        counts = self.patch | {kernel.axes[-1]: self.vector}
        steps = [
            Axis(f"{axis.name}_patch", sizes.ceil_divide(axis.extent, counts.get(axis, 1))) for axis in kernel.axes
        ]
        corner: dict[Atom, Size] = {
            axis: step * counts.get(axis, 1) for axis, step in zip(kernel.axes, steps, strict=True)
        }
        *outer, inner = steps
        if not self.line or not isinstance(inner.extent, int):
            return steps, corner
        most = self.line // (self.vector * kernel.store.value.dtype.itemsize)
        run = max(count for count in range(1, max(most, 1) + 1) if inner.extent % count == 0)
        line, within = Axis("line", inner.extent // run), Axis("within", run)
        corner[kernel.axes[-1]] = (line * run + within) * self.vector
        return [*outer[:-2], line, *outer[:-3:-1], within], corner

    def estimate_us(self) -> float:
        kernel, gpu = self.kernel, self.gpu
        looped, written = self._taps()
        steps, results = math.prod(sizes.high(axis.extent) for axis in looped), self.height * self.width
        loads = steps * sum(_distinct(load, self.patch | written) for load in kernel.loads)
        terms = results * steps * math.prod(written.values())
        instructions = 60 + self.vector * (terms + loads + results * len(kernel.nodes) / 4) + 3 * loads
        warps = sizes.typical(sizes.product(step.extent for step in self._grid()[0])) / (32 * gpu.processors)
        latency = math.ceil(warps / 16) * (steps * 600 + 2 * instructions)
        times = (kernel.typical_bytes / gpu.memory_bytes_a_cycle, warps * instructions / 4, latency)
        return math.hypot(*times) / CYCLES_A_MICROSECOND

    def implement(self) -> Implementation:
        kernel, printer = self.kernel, TritonPrinter(self.kernel, self.gpu)
        steps, corner = self._grid()
        extents = [step.extent for step in steps]
        last = sizes.product(extents) - 1
        threads = 32 * self.warps
        grid, (block,) = printer.block([sizes.ceil_divide(last + 1, threads)])
        # Spare threads repeat the last one's work and the last patch is moved back, so only stores need masks.
        thread = block * threads + printer.lanes(threads, down=True)
        clamped = Axis("thread", last + 1)
        printer.bind(clamped, printer.index_operation("min", printer.size(thread), printer.size(last)))
        for step, position in zip(steps, sizes.split_index(clamped, extents), strict=True):
            printer.bind(step, printer.size(position))
        starts = {axis: sizes.minimum(corner[axis], axis.extent - count) for axis, count in self.patch.items()}
        lane = printer.lanes(self.vector, down=False)
        origin = corner | starts | {kernel.axes[-1]: corner[kernel.axes[-1]] + lane}
        stores = []
        for shift in _positions(self.patch):
            place = origin | {axis: origin[axis] + shift[axis] for axis in shift}
            store = Substitution(place).store(kernel.store)
            fresh = [last - thread, *(place[axis] - corner[axis] for axis in shift)]
            value = _lane_by_lane(store.value, lane, self.vector)
            stores.append(Store(store.buffer, store.offset, value, scalars.unproved((*store.conditions, *fresh))))
        printer.wait_for_inputs()
        self._fold(printer, scalars.folds_of(*stores))
        # No load can be moved past a store, which may be to the same memory.
        for store in stores:
            printer.scalar(store.value)
        for store in stores:
            printer.run(store)
        return Implementation((printer.finish(grid, warps=self.warps),))

    def _fold(self, printer: TritonPrinter, folds: Sequence[Fold]) -> None:
        looped, written = self._taps()
        extents = [axis.extent for axis in looped]
        shape = (32 * self.warps, self.vector)
        totals = {fold: printer.variable(fold.function.identity(fold.dtype), fold.dtype, shape) for fold in folds}
        with printer.loop(sizes.product(extents)) as step:
            for tap in _positions(written):
                here = Substitution(binding(looped, sizes.split_index(step, extents)) | tap)
                for fold, total in totals.items():
                    printer.accumulate(fold.function, total, printer.scalar(here.scalar(fold.body)))
        for fold, total in totals.items():
            printer.bind(fold, total)


def _lane_by_lane(value: Scalar, lane: Size, count: int) -> Scalar:
    """With each scattered load as one for every lane, as Triton would otherwise spread the lanes over threads."""
    assert isinstance(lane, Axis)

    def gathered(node: Scalar) -> Scalar | None:
        if not isinstance(node, Load) or not _is_scattered(node, lane, count):
            return None
        result: Scalar = scalars.literal(0, node.dtype)
        for position in reversed(range(count)):
            load = Substitution({lane: position}).load(node)
            if all(sizes.high(condition) >= 0 for condition in load.conditions):
                result = scalars.choose([position - lane, lane - position], load, result)
        return result

    return Substitution({}, replace=gathered).scalar(value)
