"""Tactics for maps and reductions, which include pooling and depthwise convolution."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Choices, Implementation, Tactic
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm.printer import LlvmPrinter
from tensorkiln.backends.cpu.vector_loops import Step, nest, sweep
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import binding
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.ir.scalars import Apply, Load, Lookup, Reduction, Store, Substitution, Within
from tensorkiln.ir.sizes import Axis, Size

_MOST_UNROLLED_TERMS = 9
_VECTORS_PER_PIECE = 256
_SQUARES_PER_PIECE = 16
_FEW_CHANNELS = 4
_CYCLES_PER_US, _PIECE_CYCLES = 3000, 10


def loop_tactics(kernel: LoopKernel, isa: InstructionSet) -> Choices:
    kernel = kernel.coalesced()
    scalar = AcrossResults(kernel, isa, lanes=1)  # Where vectors would gather and scatter, it can be the fastest.
    return Choices(
        scalar,
        [scalar, *_vector_tactics(kernel, isa), *_pixel_tactics(kernel, isa), *_transposing_tactics(kernel, isa)],
    )


def _pixel_tactics(kernel: LoopKernel, isa: InstructionSet) -> Iterator[Tactic]:
    """An image's few channels are too short a loop to start for each pixel, so they are written out."""
    if len(kernel.axes) > 1 and not (kernel.reductions or kernel.row or kernel.steps):
        *outer, channels = kernel.axes
        if isinstance(channels.extent, int) and channels.extent <= _FEW_CHANNELS:
            pixels = dataclasses.replace(kernel, axes=tuple(outer), row=(channels,))
            yield from (AcrossResults(pixels, isa, lanes, is_by_pixels=True) for lanes in (1, isa.lanes))


def _transposing_tactics(kernel: LoopKernel, isa: InstructionSet) -> Iterator[Tactic]:
    """For a map that would gather along its result's rows, and whose operands lie along another axis."""
    if len(kernel.axes) < 2 or kernel.reductions or kernel.row or kernel.steps:
        return
    *outer, inner = kernel.axes
    gathered = [load for load in kernel.loads if sizes.stride_along(load.offset, inner) not in (0, 1)]
    for axis in outer if sizes.stride_along(kernel.store.offset, inner) == 1 else ():
        if any(sizes.stride_along(load.offset, axis) == 1 for load in gathered):
            side = min(sizes.high(axis.extent), sizes.high(inner.extent))
            fitting = [lanes for lanes in (4, 8, 16) if lanes <= isa.lanes and lanes < 2 * side]
            yield from (Transposing(kernel, isa, lanes, axis) for lanes in fitting[-1:])


def _vector_tactics(kernel: LoopKernel, isa: InstructionSet) -> Iterator[Tactic]:
    if kernel.reductions:
        yield AlongReductions(kernel, isa, isa.lanes)
    if not kernel.axes:
        return
    most = sizes.high(kernel.axes[-1].extent)
    fitting = [lanes for lanes in (4, 8, 16) if lanes <= isa.lanes and lanes < 2 * most]
    for lanes in fitting[-1:] if most % isa.lanes == 0 else fitting[-2:]:
        yield AcrossResults(kernel, isa, lanes)
        if kernel.reductions and not kernel.row and len(kernel.axes) > 1 and not kernel.steps:
            neighbours = sizes.low(kernel.axes[-2].extent)
            yield from (AcrossResults(kernel, isa, lanes, count) for count in (4, 7) if count <= neighbours)


@dataclass(frozen=True)
class AcrossResults(Tactic):
    """A vector holds neighbouring results. Several vectors along the next axis out share their loads."""

    family = "loops"
    kernel: LoopKernel
    isa: InstructionSet
    lanes: int
    neighbours: int = 1
    is_by_pixels: bool = False

    @property
    def settings(self) -> str:
        return f"across-{self.neighbours}x{self.lanes}" + "-pixels" * self.is_by_pixels

    def estimate_us(self) -> float:
        inner = self.kernel.axes[-1] if self.kernel.axes and self.lanes > 1 else None
        sharing = 0.6 + 0.4 / self.neighbours
        pieces = sizes.typical(sizes.product(axis.extent for axis in self.kernel.axes[:-1])) / self.neighbours
        return sharing * _estimate_us(self.kernel, self.lanes, inner, inner) + pieces * _PIECE_CYCLES / _CYCLES_PER_US

    def implement(self) -> Implementation:
        kernel = self.kernel
        printer = LlvmPrinter(self.lanes, has_bf16=self.isa.has_bf16)
        *outer, inner = kernel.axes or (Axis("only", 1),)
        counts = [axis.extent for axis in outer]
        if self.neighbours > 1:
            counts[-1] = sizes.ceil_divide(counts[-1], self.neighbours)
        run = max(_VECTORS_PER_PIECE // _work_per_result(kernel), 4)
        counts.append(
            sizes.ceil_divide(inner.extent, run * self.lanes) if sizes.high(inner.extent) > run * self.lanes else 1
        )
        piece = Axis("piece", sizes.product(counts))
        *index, part = sizes.split_index(piece, counts)
        places = [index]
        if self.neighbours > 1:
            # The last group moves back to fit, and computes some results a second time.
            first = sizes.minimum(index[-1] * self.neighbours, outer[-1].extent - self.neighbours)
            places = [[*index[:-1], first + shift] for shift in range(self.neighbours)]
        store = scalars.unrolled(kernel.store, _MOST_UNROLLED_TERMS)

        def results(step: Step, _: list[Operand]) -> list[Operand]:
            spots = [Step(step.values | binding(outer, place), step.limits) for place in places]
            _in_steps(printer, kernel, store, spots, vectors=False)
            return []

        with printer.pieces(piece):
            sweep(printer, inner, Step({}, {}), [], results, part=None if counts[-1] == 1 else (part, run))
        return Implementation((printer.finish(piece.extent),))


@dataclass(frozen=True)
class Transposing(Tactic):
    """Results are computed in vectors along the axis that is `read`, and transposed in squares to be stored."""

    family = "loops"
    kernel: LoopKernel
    isa: InstructionSet
    lanes: int
    read: Axis

    @property
    def settings(self) -> str:
        return f"transposing-{self.kernel.axes.index(self.read)}x{self.lanes}"

    def estimate_us(self) -> float:
        *outer, inner = self.kernel.axes
        others = math.prod(sizes.typical(axis.extent) for axis in outer if axis != self.read)
        squares = math.prod(sizes.ceil_divide(sizes.typical(own.extent), self.lanes) for own in (self.read, inner))
        shuffling = others * squares * (self.lanes * (self.lanes.bit_length() + 1) + _PIECE_CYCLES)
        staging = dataclasses.replace(self.kernel, store=dataclasses.replace(self.kernel.store, offset=self.read))
        return _estimate_us(staging, self.lanes, None, self.read) + shuffling / _CYCLES_PER_US

    def implement(self) -> Implementation:
        kernel, read, lanes = self.kernel, self.read, self.lanes
        printer = LlvmPrinter(lanes, has_bf16=self.isa.has_bf16)
        *outer, inner = (axis for axis in kernel.axes if axis != read)
        length, dtype = _SQUARES_PER_PIECE * lanes, kernel.store.value.dtype
        counts = [axis.extent for axis in outer]
        counts += [sizes.ceil_divide(inner.extent, length), sizes.ceil_divide(read.extent, lanes)]
        piece, staged = Axis("piece", sizes.product(counts)), printer.stack_buffer(dtype, length * lanes)
        *index, run, vector = sizes.split_index(piece, counts)

        def cell(position: Size) -> Load:
            return Load(dtype, staged, (position - run * length) * lanes + printer.lane)

        def strip(column: Step, _: list[Operand]) -> list[Operand]:
            def square(row: Step, _: list[Operand]) -> list[Operand]:
                first = row.values[inner] - printer.lane
                vectors = printer.transposed([printer.load(cell(first + lane)) for lane in range(lanes)])
                for lane, results in enumerate(vectors):
                    place = column.values[read] - printer.lane + lane
                    stored = dataclasses.replace(kernel.store, value=printer.held(results))
                    # A store that is wholly masked is very slow where no memory is mapped.
                    with printer.unless_negative(read.extent - 1 - place):
                        printer.run(Substitution(row.values | {read: place}, row.limits).store(stored))
                return []

            position = Axis("position", inner.extent)
            with printer.loop(position, start=run * length, stop=sizes.minimum((run + 1) * length, inner.extent)):
                here = Substitution(column.values | {inner: position}, column.limits)
                printer.store(cell(position), printer.scalar(here.scalar(kernel.store.value)))
            return sweep(printer, inner, Step(column.values, {}), [], square, part=(run, _SQUARES_PER_PIECE))

        with printer.pieces(piece):
            sweep(printer, read, Step(binding(outer, index), {}), [], strip, part=(vector, 1))
        return Implementation((printer.finish(piece.extent),))


@dataclass(frozen=True)
class AlongReductions(Tactic):
    """A vector holds neighbouring terms of one reduction."""

    family = "loops"
    kernel: LoopKernel
    isa: InstructionSet
    lanes: int

    @property
    def settings(self) -> str:
        return f"along-{self.lanes}"

    def estimate_us(self) -> float:
        kernel = self.kernel
        results = math.prod(sizes.typical(axis.extent) for axis in kernel.axes)
        combining = 20 * results * len(kernel.reductions) / _CYCLES_PER_US
        return combining + _estimate_us(
            kernel, self.lanes, kernel.reductions[0].axes[-1], kernel.row[-1] if kernel.row else None
        )

    def implement(self) -> Implementation:
        kernel = self.kernel
        printer = LlvmPrinter(self.lanes, has_bf16=self.isa.has_bf16)
        extents = [axis.extent for axis in kernel.axes]
        piece = Axis("piece", sizes.product(extents))
        with printer.pieces(piece):
            spot = Step(binding(kernel.axes, sizes.split_index(piece, extents)), {})
            _in_steps(printer, kernel, kernel.store, [spot], vectors=True)
        return Implementation((printer.finish(piece.extent),))


def _in_steps(printer: LlvmPrinter, kernel: LoopKernel, store: Store, spots: Sequence[Step], *, vectors: bool) -> None:
    """The store at each of these values of the kernel's axes."""

    def once(step: Step, _: list[Operand]) -> list[Operand]:
        stores = [Substitution(spot.values | step.values, spot.limits).store(store) for spot in spots]
        with printer.changing(store.buffer) if kernel.steps else contextlib.nullcontext():
            _compute(printer, stores, kernel.row, vectors=vectors)
        return []

    nest(printer, kernel.steps, [], once, vectors=False)


def _compute(printer: LlvmPrinter, stores: Sequence[Store], row: Sequence[Axis], *, vectors: bool) -> None:
    """The stores' reductions, those over the same axes in one loop where they can be; then the stores along the row."""
    pending = scalars.reductions_of(*stores)
    while pending:
        ready = [
            reduction
            for reduction in pending
            if reduction.axes == pending[0].axes and set(scalars.walk(reduction.body)).isdisjoint(pending)
        ]
        _reduce_together(printer, ready, vectors=vectors)
        pending = [reduction for reduction in pending if reduction not in ready]

    def write(step: Step, _: list[Operand]) -> list[Operand]:
        for store in stores:
            printer.run(Substitution(step.values, step.limits).store(store) if row else store)
        return []

    nest(printer, row, [], write, vectors=vectors)


def _reduce_together(printer: LlvmPrinter, reductions: Sequence[Reduction], *, vectors: bool) -> None:
    identities = [
        scalars.literal(reduction.function.identity(reduction.dtype), reduction.dtype) for reduction in reductions
    ]

    def merge(accumulators: list[Operand], terms: list[Operand]) -> list[Operand]:
        return [
            printer.apply(reduction.function, total, term)
            for reduction, total, term in zip(reductions, accumulators, terms, strict=True)
        ]

    def accumulate(step: Step, accumulators: list[Operand]) -> list[Operand]:
        here = Substitution(step.values, step.limits)
        terms = (
            scalars.choose(step.limits.values(), here.scalar(reduction.body), identity)
            for reduction, identity in zip(reductions, identities, strict=True)
        )
        return merge(accumulators, [printer.scalar(term) for term in terms])

    starts = [
        printer.spread(
            printer.scalar(identity), (printer.lanes,) if vectors or printer.lane in reduction.variables else ()
        )
        for reduction, identity in zip(reductions, identities, strict=True)
    ]
    axes = reductions[0].axes
    stops = {
        axis: functools.reduce(sizes.maximum, (_stop(own, axis, printer.lane) for own in reductions)) for axis in axes
    }
    results = nest(printer, axes, starts, accumulate, vectors=vectors, merge=merge, stops=stops)
    for reduction, result in zip(reductions, results, strict=True):
        printer.bind(reduction, printer.combine_lanes(reduction.function, result) if vectors else result)


def _stop(reduction: Reduction, axis: Axis, lane: Size) -> Size:
    """From where on along the axis the data mask every term, as they do the samples that a small region lacks."""
    stop, term = axis.extent, reduction.body
    identity = scalars.literal(reduction.function.identity(reduction.dtype), reduction.dtype)
    while isinstance(term, Apply) and term.function is Function.WHERE and term.arguments[2] == identity:
        mask, term, _ = term.arguments
        for margin in mask.conditions if isinstance(mask, Within) else ():
            variables = sizes.variables(margin + axis)
            if variables.isdisjoint((*reduction.axes, lane)) and any(isinstance(own, Lookup) for own in variables):
                stop = sizes.minimum(stop, margin + axis + 1)
    return stop


def _work_per_result(kernel: LoopKernel) -> int:
    return max((sizes.typical(reduction.length) for reduction in kernel.reductions), default=1) or 1


def _estimate_us(kernel: LoopKernel, lanes: int, in_reductions: Axis | None, in_store: Axis | None) -> float:
    """A cycle for each operation on a vector, and two for each element that is gathered or scattered."""

    def cycles(roots: Sequence[scalars.Scalar], axes: Sequence[Axis], along: Axis | None) -> float:
        nodes = set(scalars.walk(*roots))
        nodes -= set(scalars.walk(*(node.body for node in nodes if isinstance(node, Reduction))))
        loads = [node for node in nodes if isinstance(node, scalars.Load)]
        gathers = sum(along is not None and sizes.stride_along(load.offset, along) not in (0, 1) for load in loads)
        steps = math.prod(sizes.ceil_divide(sizes.typical(axis.extent), lanes if axis == along else 1) for axis in axes)
        return steps * (1 + len(nodes) + 2 * lanes * gathers)

    total = cycles(kernel.expressions, kernel.all_axes, in_store)
    total += sum(
        cycles([reduction.body], kernel.axes + reduction.axes, in_reductions) for reduction in kernel.reductions
    )
    return total / _CYCLES_PER_US
