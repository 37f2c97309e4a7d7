"""Register-tiled GEMM over packed weights, for matmuls and convolutions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tensorkiln.backends.base import Implementation, Invocation, Packing, Tactic
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm.printer import LlvmPrinter
from tensorkiln.backends.cpu.vector_loops import Step, sweep
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.scalars import Load, Substitution
from tensorkiln.ir.sizes import Axis, Size

LINE_BYTES = 64
_CACHE_BYTES = 512 << 10
CYCLES_PER_US = 3000
FMA_LATENCY = 4
_MOST_AARCH64_ACCUMULATORS = 20
"""LLVM loads the next terms early there, so a tile with more spills in its innermost loop."""


def plain_tile(kernel: Contraction, isa: InstructionSet) -> Tactic:
    return RegisterTile(kernel, isa.lanes, rows=min(4, max(sizes.high(kernel.m.extent), 1)), vectors=1, prefetch=False)


def tile_shapes(kernel: Contraction, isa: InstructionSet, spare_registers: int) -> Iterator[tuple[int, int, int, bool]]:
    """The lanes, rows, vectors and order of each tile that is worth trying."""
    most_rows, most_columns = sizes.high(kernel.m.extent), sizes.high(kernel.n.extent)
    typical_rows = sizes.typical(kernel.m.extent)
    lanes = isa.lanes if 2 * most_columns > isa.lanes else min(isa.lanes, 8)
    for vectors in (1, 2, 3, 4, 5, 6, 8):
        fitting = min((isa.registers - spare_registers) // vectors - 1, 12, most_rows)
        fitting = fitting if isa.is_x86 else min(fitting, _MOST_AARCH64_ACCUMULATORS // vectors)
        if fitting < 1 or (vectors - 1) * lanes >= most_columns:
            continue
        least_waste = min(range(fitting, fitting // 2, -1), key=lambda rows: sizes.round_up(typical_rows, rows))
        for rows in dict.fromkeys((fitting, least_waste)):
            for weights_outside in (True, False) if rows < most_rows and vectors * lanes < most_columns else (True,):
                yield lanes, rows, vectors, weights_outside


class Place(NamedTuple):
    """Of one term's weights in a panel."""

    batch: Size
    panel: Size
    tap: Size
    k: Size


@dataclass(frozen=True)
class RegisterTile(Tactic):
    """A piece of work is `rows` rows of the result by one panel of `vectors` vectors of columns."""

    family = "products"
    terms_per_step: ClassVar[int] = 1
    """How many products one instruction adds to each lane."""
    latency: ClassVar[int] = FMA_LATENCY
    """Of that instruction, in cycles."""
    has_bf16: ClassVar[bool] = False
    kernel: Contraction
    lanes: int
    rows: int
    vectors: int
    weights_outside: bool = True
    """Whether a panel of weights stays in the cache while the rows go by, or the other way round."""
    prefetch: bool = True

    @property
    def settings(self) -> str:
        order = "" if self.weights_outside else "-rows-outside"
        return f"{self.rows}x{self.width}{order}{'' if self.prefetch else '-plain'}"

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def estimate_us(self) -> float:
        batch, m, n, taps, k = self.kernel.typical_extents
        tiles, panels = sizes.ceil_divide(m, self.rows), sizes.ceil_divide(n, self.width)
        accumulators = self.rows * self.vectors
        cycles = tiles * panels * (taps * (k * self._cycles_per_term() + 4 * self.rows) + 3 * accumulators + 30)
        data, weights, result = (self.kernel.left.dtype.itemsize * count for count in (m * k, n * taps * k, m * n))
        streamed, passes = (data, panels) if self.weights_outside else (weights, tiles)
        traffic = streamed * (passes if streamed > _CACHE_BYTES else 1)
        if self.weights_outside:
            traffic += (weights * tiles if weights > _CACHE_BYTES * panels else 0) + (
                result if result > _CACHE_BYTES else 0
            )
        return batch * (cycles + traffic / 32) * (1 if self.prefetch else 1.1) / CYCLES_PER_US

    def _cycles_per_term(self) -> float:
        """Two multiply-adds start a cycle; so does a load, less the pointers that spill."""
        loading = (self.rows + self.vectors) / 8 + max(self.rows - 8, 0) / 4
        return (max(self.rows * self.vectors / 2, self.latency) + loading) / self.terms_per_step

    @property
    def packings(self) -> dict[int, Packing]:
        return {self.kernel.right.buffer: self._packing()} if self.kernel.has_weights else {}

    def implement(self) -> Implementation:
        return Implementation((self._launch(),), self.packings)

    def _launch(self) -> Invocation:
        kernel = self.kernel
        printer = LlvmPrinter(self.lanes, has_bf16=self.has_bf16)
        tiles, panels = (sizes.ceil_divide(kernel.m.extent, self.rows), sizes.ceil_divide(kernel.n.extent, self.width))
        counts = (kernel.batch.extent, *((panels, tiles) if self.weights_outside else (tiles, panels)))
        piece = Axis("piece", sizes.product(counts))
        batch, outer, inner = sizes.split_index(piece, counts)
        panel, tile = (outer, inner) if self.weights_outside else (inner, outer)
        spilled = printer.stack_buffer(kernel.arithmetic.accumulator, self.rows * self.width)
        with printer.pieces(piece):
            rows = (Substitution({kernel.batch: batch, kernel.m: row}) for row in self._rows_of(tile))
            with printer.unless_negative(sizes.total(row.size(kernel.demand) for row in rows) - 1):
                self._multiply(printer, spilled, batch, tile, panel)
            self._epilogue(printer, spilled, batch, tile, panel)
        return printer.finish(piece.extent)

    def _multiply(self, printer: LlvmPrinter, spilled: int, batch: Size, tile: Size, panel: Size) -> None:
        for place, vector in enumerate(self._accumulate(printer, batch, tile, panel)):
            printer.store(Load(vector.dtype, spilled, place * self.lanes + printer.lane), vector)

    def _packing(self) -> Packing:
        """[batch, panel, tap, k, column]: the order in which a tile reads."""
        batch, _, n, taps, k = self.kernel.typical_extents
        panels = sizes.ceil_divide(n, self.width)
        return Packing((batch, panels * self.width, taps, k), (batch, panels, self.width, taps, k), (0, 1, 3, 4, 2))

    def _packing_in_groups(self, terms: int) -> Packing:
        """[batch, panel, tap, group, column, term], for an instruction that takes that many terms in each lane."""
        batch, _, n, taps, k = self.kernel.typical_extents
        panels, groups = sizes.ceil_divide(n, self.width), sizes.ceil_divide(k, terms)
        padded = (batch, panels * self.width, taps, groups * terms)
        return Packing(padded, (batch, panels, self.width, taps, groups, terms), (0, 1, 3, 4, 2, 5))

    def _first_row(self, tile: Size) -> Size:
        """The last tile moves back to fit where it can, which keeps its rows evenly spaced."""
        extent = self.kernel.m.extent
        return (
            sizes.minimum(tile * self.rows, extent - self.rows) if sizes.low(extent) >= self.rows else tile * self.rows
        )

    def _rows_of(self, tile: Size, among: Sequence[Size] = ()) -> list[Size]:
        """All of them, or else those at some places in the tile."""
        first, last = self._first_row(tile), self.kernel.m.extent - 1
        return [sizes.minimum(first + row, last) for row in among or range(self.rows)]

    def _row_starts(self, batch: Size, tile: Size, tap: Size, among: Sequence[Size] = ()) -> list[Load]:
        """The first term of each of those rows at one tap."""
        kernel = self.kernel
        return [
            Substitution({kernel.batch: batch, kernel.m: row, kernel.tap: tap, kernel.k: 0}).load(kernel.left)
            for row in self._rows_of(tile, among)
        ]

    def _run(self, printer: LlvmPrinter, start: Load) -> Operand:
        """A pointer to a row's terms. Rows in the padding get a run of zeros, so the innermost loop tests nothing."""
        pointer = printer.advanced(printer.buffer(start.buffer, start.dtype), start.offset)
        return printer.or_zeros(pointer, start.conditions, sizes.high(self.kernel.k.extent))

    def _accumulate(self, printer: LlvmPrinter, batch: Size, tile: Size, panel: Size) -> list[Operand]:
        kernel, step = self.kernel, self.terms_per_step
        steps, rest = sizes.floor_divide(kernel.k.extent, step), Axis("rest", sizes.remainder(kernel.k.extent, step))
        unroll = next(count for count in (4, 3, 2, 1) if sizes.divisor(steps) % count == 0)
        tap, block = Axis("tap_number", kernel.tap.extent), Axis("block", sizes.floor_divide(steps, unroll))
        starts, zero = self._row_starts(batch, tile, tap), printer.splat(0, kernel.arithmetic.accumulator)

        def add_terms(accumulators: list[Operand], k: Size, count: int) -> None:
            weights = [
                self._step_weights(printer, Place(batch, panel, tap, k), at, count) for at in range(self.vectors)
            ]
            for row, start in enumerate(starts):
                data = self._step_data(printer, start, k, count)
                for place, vector in enumerate(weights, row * self.vectors):
                    accumulators[place] = self._multiply_add(printer, data, vector, accumulators[place])

        with printer.loop(tap, [zero] * (self.rows * self.vectors)) as over_taps:
            with printer.loop(block, over_taps.values, stop=block.extent * kernel.has_tap(batch, tap)) as loop:
                self._prefetch(printer, batch, tile, panel, tap * block.extent + block, unroll * step)
                for shift in range(unroll):
                    add_terms(loop.values, (unroll * block + shift) * step, step)
            if rest.extent != 0:
                with printer.loop(rest, loop.values, stop=rest.extent * kernel.has_tap(batch, tap)) as loop:
                    add_terms(loop.values, steps * step + rest, 1)
            over_taps.values = loop.values
        return over_taps.values

    def _step_data(self, printer: LlvmPrinter, start: Load, k: Size, count: int) -> Operand:
        """A row's `count` terms from `k` on, as one instruction takes them."""
        return printer.cast(self._term(printer, start, k), self.kernel.arithmetic.accumulator)

    def _step_weights(self, printer: LlvmPrinter, place: Place, vector: int, count: int) -> Operand:
        return printer.cast(printer.scalar(self._weights(printer, place, vector)), self.kernel.arithmetic.accumulator)

    def _multiply_add(self, printer: LlvmPrinter, data: Operand, weights: Operand, accumulator: Operand) -> Operand:
        return printer.multiply_add(data, weights, accumulator)

    def _term(self, printer: LlvmPrinter, start: Load, k: Size) -> Operand:
        stride = sizes.stride_along(self.kernel.left.offset, self.kernel.k)
        assert stride is not None
        if stride == 1:
            return printer.read(printer.advanced(self._run(printer, start), k))
        return printer.load(dataclasses.replace(start, offset=start.offset + k * stride))

    def _weights(self, printer: LlvmPrinter, place: Place, vector: int) -> Load:
        kernel, (batch, panel, tap, k) = self.kernel, place
        column = vector * self.lanes + printer.lane
        if kernel.has_weights:
            return Load(kernel.right.dtype, kernel.right.buffer, self._packed_offset(*place) + column)
        n = panel * self.width + column
        values: dict[sizes.Atom, Size] = {kernel.batch: batch, kernel.n: n, kernel.tap: tap, kernel.k: k}
        return Substitution(values, {kernel.n: kernel.n.extent - 1 - n}).load(kernel.right)

    def _packed_offset(self, batch: Size, panel: Size, tap: Size, k: Size) -> Size:
        batches, columns, taps, depth = self._packing().padded
        return self.width * sizes.flatten_index((batch, panel, tap, k), (batches, columns // self.width, taps, depth))

    def _prefetch(self, printer: LlvmPrinter, batch: Size, tile: Size, panel: Size, block: Size, unroll: int) -> None:
        """Weights come from memory once a run. Each tile asks for its share of the panel after this one."""
        if not (self.prefetch and self.weights_outside and self.kernel.has_weights):
            return
        _, m, _, taps, k = self.kernel.typical_extents
        share = sizes.ceil_divide(unroll * self.width, max(sizes.ceil_divide(m, self.rows), 1))
        start = self._packed_offset(batch, panel + 1, 0, 0) + (tile * (taps * k // unroll) + block) * share
        weights = printer.buffer(self.kernel.right.buffer, self.kernel.right.dtype)
        for line in range(0, share, LINE_BYTES // weights.dtype.itemsize):
            printer.prefetch(printer.advanced(weights, start + line))

    def _epilogue(self, printer: LlvmPrinter, spilled: int, batch: Size, tile: Size, panel: Size) -> None:
        kernel = self.kernel
        row, first = Axis("row", self.rows), self._first_row(tile)

        def finish(step: Step, _: list[Operand]) -> list[Operand]:
            accumulator = Load(
                kernel.arithmetic.accumulator, spilled, row * self.width + step.values[kernel.n] - panel * self.width
            )
            replace = scalars.replacing(scalars.Accumulator, accumulator)
            printer.run(Substitution(step.values, step.limits, replace).store(kernel.store))
            return []

        with printer.loop(row, start=tile * self.rows - first, stop=sizes.minimum(kernel.m.extent - first, self.rows)):
            step = Step({kernel.batch: batch, kernel.m: first + row}, {})
            if sizes.divisor(kernel.n.extent) % self.width == 0 and len(kernel.nodes) * self.vectors < 100:
                for vector in range(self.vectors):
                    finish(step.at(kernel.n, panel * self.width + vector * self.lanes + printer.lane), [])
            else:
                sweep(printer, kernel.n, step, [], finish, part=(panel, self.vectors))
