"""Persistent warp-specialised GEMM for sm_90: TMA producer warps feed ping-pong or cooperative wgmma consumers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.base import Implementation, Packing
from tensorkiln.backends.cuda.gemm import specialised_cost
from tensorkiln.backends.cuda.gemm.multistage import then_adding
from tensorkiln.backends.cuda.gemm.specialised_traits import GemmTraits
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.tile import cluster, epilogue, operands, scheduler, tma, wgmma
from tensorkiln.backends.cuda.tile.conv_geometry import Tap
from tensorkiln.backends.cuda.tile.pipeline import OrderedBarrier, Pipeline
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Size

_PACE = 0.95
"""Of the time that a stage's MMAs take."""
_PEAK_BYTES_PER_CYCLE = 64
"""That an SM takes in."""


def has_one_shape(kernel: Contraction) -> bool:
    """As far as the host can tell, so that it has no shape buckets."""
    return isinstance(sizes.on_host(kernel.m.extent), int)


class _Work(NamedTuple):
    turn: Size
    batch: Size
    m_tile: Size
    n_tile: Size
    part: Size


@dataclass(frozen=True)
class WarpSpecialisedGemm(GemmTraits):
    """Prints the kernel that its traits describe: the producers' loads, and the consumers' mainloop and epilogue."""

    def estimate_us(self) -> float:
        return specialised_cost.estimate_us(self)

    def implement(self) -> Implementation:
        loader, tiles, (data, weights) = self.loader, self.tiles, self.pipelines
        printer = RolePrinter(self.gemm, self.arch)
        printer.allocate_operand("data", self.dtype, data.stages * loader.stage_rows, loader.block_k)
        printer.allocate_operand("weights", self.dtype, weights.stages * self.block_n, loader.block_k)
        for own in dict.fromkeys(self.pipelines):
            own.allocate(printer, producers=self.pipelines.count(own), consumers=self.warpgroups)
        OrderedBarrier(self.consumers).allocate(printer, self.warpgroups)
        fit_in_l2 = len(self.weights) * self._packing.length * self.dtype.itemsize <= scheduler.L2_BAND_BYTES
        for right in self.weights if fit_in_l2 else ():
            operands.prefetch_weights(printer, right, self._packing, tiles.cta(printer), tiles.grid)
        if self.exchange:
            self.exchange.start(printer)
        elif self.multicast_ctas > 1:
            cluster.start(printer, self.multicast_ctas)
        with printer.consumers(self.warpgroups * self.consumers, self.ctas_per_sm) as number:
            self._consume(printer, *sizes.split_index(number, (self.consumers, self.warpgroups)))
        with self._producer(printer, "data", data), self._turns(printer) as work:
            self._load_data(printer, work)
        with self._producer(printer, "weights", weights), self._turns(printer, once=self.keeps_weights) as work:
            self._load_weights(printer, work)
        launch = printer.finish(tiles.grid, packings=self.packings)
        return launch if (adding := self.stages_of_k[1]) is None else then_adding(launch, adding, self.arch)

    @property
    def packings(self) -> dict[int, Packing]:
        return {right.buffer: self._packing for right in self.weights}

    @functools.cached_property
    def _packing(self) -> Packing:
        """With dynamic sizes it is the multistage GEMM's, which the tactics of other shape buckets can share.

        TMA then puts the columns in order, which is a little slower.
        """
        kernel, block_k, taps = self.gemm, self.loader.block_k, len(self.loader.window.taps)
        if self.reads_rows or not has_one_shape(kernel):
            return operands.padded_weights(kernel, self.width, block_k)
        vector = wgmma.vector_width(kernel, self.stored_width)
        packing = wgmma.packing(self.n_tiles, self.width, vector, taps, self.k_tiles * self.split_k, block_k, None)
        batches, across = self.columns
        return dataclasses.replace(packing, padded=(batches, across * self.width, *packing.padded[2:]))

    @contextlib.contextmanager
    def _turns(self, printer: RolePrinter, first: Size = 0, stride: int = 1, once: bool = False) -> Iterator[_Work]:
        """A loop over a CTA's tiles."""
        with self.tiles.loop(printer, first, stride, once=once, repeats=self.phases) as (turn, place):
            part, band, down, across, *inside = (self._rank(printer), *place[:-1]) if self.in_cluster else place
            down, across = map(sizes.total, zip(inside, map(operator.mul, (down, across), self.multicast), strict=True))
            column = band * self.band + across
            batch, across = (turn % self.phases, column) if self.phases > 1 else sizes.split_index(column, self.columns)
            yield _Work(turn, batch, down, across, part)

    def _rank(self, printer: RolePrinter) -> Size:
        """The CTA's, in its cluster."""
        return self.tiles.cta(printer) % (self.split_k if self.in_cluster else self.multicast_ctas)

    def _stages_before(self, turn: Size, most: int) -> Size:
        """How many a CTA has gone through, if a tile with all its taps takes `most`."""
        if self.phases == 1:
            return turn * most
        counts = map(self.tap_count, range(self.phases))
        rounds = (sizes.ceil_divide(turn - phase, self.phases) for phase in range(self.phases))
        return self.k_tiles * sizes.total(map(operator.mul, counts, rounds))

    def _stages(self, printer: RolePrinter, work: _Work, taps: Sequence[Tap]) -> Iterator[tuple[int, Size, Size]]:
        """A producer's loop over k and the batch's taps. Gives the tap's place, k's tile and the stage's position."""
        present = [self.kernel.has_tap(work.batch, tap.number) if self.phases > 1 else 1 for tap in taps]
        first, unrolled = (
            self._stages_before(work.turn, self.k_tiles * len(taps)),
            self.unrolled if len(taps) == 1 else 1,
        )
        with printer.loop(self.k_tiles // unrolled) as lap:
            for inside, number in itertools.product(range(unrolled), range(len(taps))):
                k_tile = lap * unrolled + inside
                position = first + k_tile * sizes.total(present) + sizes.total(present[:number])
                with printer.loop(present[number]):
                    yield number, work.part * self.k_tiles + k_tile, position

    @contextlib.contextmanager
    def _producer(self, printer: RolePrinter, name: str, ring: Pipeline) -> Iterator[None]:
        with printer.producer(name):
            if ring.ctas > 1:
                cluster.await_peers(printer)
            yield
            if ring.ctas > 1:
                ring.producer_tail(printer, self._stages_before(self.tiles.own_turns(printer), self.released[ring]))

    def _acquire(self, printer: RolePrinter, ring: Pipeline, position: Size, rows: int, steps: int) -> str:
        """A stage of that many rows, for that many steps."""
        loading = rows * self.row_bytes / _PEAK_BYTES_PER_CYCLE
        ring.pace(printer, position, int(max(_PACE * steps * self.step_cycles, loading)))
        return ring.producer_acquire(printer, position, rows * self.row_bytes)

    def _load_data(self, printer: RolePrinter, work: _Work) -> None:
        loader, ring = self.loader, self.pipelines[0]
        for number, k_tile, position in self._stages(printer, work, [group[0] for group in loader.groups]):
            group = loader.groups[number]
            barrier = self._acquire(printer, ring, position, loader.copied_rows(group), len(group))
            with cluster.in_turn(printer, self._rank(printer), self.multicast[1], 1, position):
                loader.load(printer, group, work.batch, work.m_tile, k_tile, position % ring.stages, barrier)

    def _load_weights(self, printer: RolePrinter, work: _Work) -> None:
        ring, taps = self.pipelines[1], [tap for group in self.loader.groups for tap in group.values()]
        n_tile = sizes.flatten_index((work.batch, work.n_tile), self.columns)
        for number, k_tile, position in self._stages(printer, work, taps):
            barrier = self._acquire(printer, ring, position, self.block_n, 1)
            step = taps[number].number * self.k_tiles * self.split_k + k_tile
            with cluster.in_turn(printer, self._rank(printer), *self.multicast, position):
                for place, right in enumerate(self.weights):
                    weights, corner, box = self._box(right, n_tile, step)
                    row = position % ring.stages * self.block_n + place * self.width
                    weights.load(printer, corner, box, "weights", row, barrier)

    def _box(self, right: Load, n_tile: Size, step: Size) -> tuple[tma.TmaTensor, list[Size], list[int]]:
        """The packed weights as a tensor, and the corner and shape of one step's tile in it."""
        width, block_k, steps = self.width, self.loader.block_k, self.steps * self.split_k
        if self._packing.split != self._packing.padded:
            tiles = tma.packed_tiles(right, self._packing.length // block_k, block_k)
            return tiles, [(n_tile * steps + step) * width, 0], [width, block_k]
        vector, all_k = wgmma.vector_width(self.gemm, self.stored_width), steps * block_k
        box = [width // (wgmma.QUAD * vector), vector // 2, wgmma.QUAD, 2, block_k]
        extents = (self.n_tiles * box[0], *box[1:-1], all_k)
        strides = tuple(columns * all_k for columns in (wgmma.QUAD * vector, 2, vector, 1))
        tensor = tma.TmaTensor(Load(right.dtype, right.buffer, 0), extents, strides)
        return tensor, [n_tile * box[0], 0, 0, 0, step * block_k], box

    def _consume(self, printer: RolePrinter, consumer: Size, warpgroup: Size) -> None:
        kernel, order, width = self.gemm, OrderedBarrier(self.consumers), self.stored_width
        epilogue.use_layout(printer, kernel, width)
        if self.multicast_ctas > 1:
            cluster.await_peers(printer)
        parts = [warpgroup * self.accumulators + own for own in range(self.accumulators)]
        with self._turns(printer, consumer, self.consumers) as (turn, batch, m_tile, n_tile, share):
            down, first_n = printer.lanes(wgmma.M, down=True), n_tile * self.width + share * width * self.in_cluster
            fixed = {kernel.batch: batch, self.part: share}
            rows = [self.loader.row(m_tile, part, down) for part in parts]
            stores = epilogue.VectorEpilogue(printer, kernel, down, rows, first_n, width, self.spare_registers, fixed)
            laps = self.laps if self.phases == 1 else self.k_tiles * self.tap_count(batch)
            if not (early := self.early_laps if stores.has_statistics else 0):
                stores.take_statistics()
            columns = sizes.next_power_of_two(self.block_n)
            totals = [wgmma.accumulator(printer, kernel.arithmetic, columns) for _ in parts]
            order.wait(printer, turn, consumer)
            if early:
                self._mainloop(printer, turn, 0, early, parts, totals)
                stores.take_statistics()
            if laps != early:
                self._mainloop(printer, turn, early, laps, parts, totals)
            order.arrive(printer, consumer)
            wgmma.wait(printer, totals)
            for own, count in self.released.items():
                own.consumer_release(printer, self._stages_before(turn + 1, count) - 1)
            slices = stores.cut(totals, self.block_n // width)
            stores.finish(*([self.exchange.run(printer, warpgroup, slices)] if self.exchange else slices))

    def _mainloop(
        self,
        printer: RolePrinter,
        turn: Size,
        start: int,
        stop: Size,
        parts: Sequence[Size],
        totals: Sequence[Operand],
    ) -> None:
        """Some of a tile's laps. One tap's wgmmas are issued before the stages of the tap before are released."""
        loader, (data, weights), pattern = self.loader, self.pipelines, self.pattern
        taps, b_shape = sum(map(len, pattern)), (self.block_n, loader.block_k)
        first = self._stages_before(turn, self.laps)
        with printer.loop(stop - start) as count:
            lap = start + count
            step, in_flight = (lap if self.keeps_weights else first + lap) * taps, lap
            for number, group in enumerate(pattern):
                position = (first + lap) * len(pattern) + number
                data.consumer_wait(printer, position)
                for drop in group:
                    if weights != data:
                        weights.consumer_wait(printer, step)
                    b = printer.shared_tile("weights", step % weights.stages * self.block_n, b_shape)
                    for part, total in zip(parts, totals, strict=True):
                        a = loader.operand(printer, group, position % data.stages, part, drop)
                        wgmma.narrow_next(printer, self.dtype, *b_shape)
                        wgmma.issue(printer, a, b, total)
                    done = ({} if self.keeps_weights else {weights: step - 1}) | ({} if drop else {data: position - 1})
                    if done:
                        wgmma.wait(printer, totals, but_last=True)
                    for own, before in done.items():
                        own.consumer_release(printer, before, if_positive=in_flight)
                    step, in_flight = step + 1, 1
