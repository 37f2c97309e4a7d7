"""Persistent warp-specialised GEMM for sm_90: TMA producer warps feed ping-pong or cooperative wgmma consumers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.base import Implementation, Packing
from tensorkiln.backends.cuda.arch import VECTOR_BYTES
from tensorkiln.backends.cuda.gemm.multistage import then_adding
from tensorkiln.backends.cuda.printers.gluon_printer import (
    WARPGROUP_THREADS,
)
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.tile import cluster, cost, epilogue, operands, pipeline, scheduler, tma, wgmma
from tensorkiln.backends.cuda.tile.conv_geometry import Tap
from tensorkiln.backends.cuda.tile.pipeline import OrderedBarrier, Pipeline
from tensorkiln.backends.cuda.tile.tma_conv import ConvLoader, TapGroup
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction, LoopKernel
from tensorkiln.ir.scalars import Apply, Load
from tensorkiln.ir.sizes import Axis, Size, ceil_divide

_FEWEST_STAGES, _MOST_STAGES = 3, 12
_FEWEST_SPLIT_STEPS = 12
_PACE = 0.95
"""Of the time that a stage's MMAs take."""
_PEAK_BYTES_PER_CYCLE = 64
"""That an SM takes in."""
_LEAST_STEP_CYCLES, _LOAD_CYCLES = 160, 800
_LAP_CYCLES = 768
"""The MMAs of a loop's body should take about this long, as finding a stage takes 200 cycles."""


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
class WarpSpecialisedGemm(cost.TileTactic[Contraction]):
    """One producer warp loads data and another weights. Each consumer is `warpgroups` warpgroups, one above another."""

    family = "specialised"
    loader: ConvLoader
    block_n: int
    warpgroups: int
    consumers: int
    keeps_weights: bool = False
    """Whether all of a CTA's tiles have the same columns, so that it loads their weights once."""
    side_weights: Load | None = None
    """Those of a second GEMM of the same data, which gets half of `block_n`. Its sums are the `SideAccumulator`."""
    split_k: int = 1
    """How many CTAs share the channels of a tile."""
    reads_rows: bool = False
    """Whether it leaves the weights in rows even at fixed sizes, so that another profile's kernel can share them."""
    in_cluster: bool = False
    """Whether the parts of a tile are a cluster, which adds them up in its shared memory."""
    multicast: tuple[int, int] = (1, 1)
    """The tiles down and across of a cluster, whose CTAs take turns to load what they have in common."""
    ctas_per_sm: int = 1
    """With two, it leaves half of an SM for the next kernel to start in."""

    def splits(self) -> list[int]:
        """The most parts that fit in one wave, where tiles are few and deep."""
        is_plain = not (self.keeps_weights or self.side_weights or self.kernel.has_folded_norm)
        if not is_plain or self._phases > 1 or self.consumers > 1:
            return []
        most = min(self.arch.sms // max(sizes.typical(self._tiles.tiles), 1), self.steps // _FEWEST_SPLIT_STEPS)
        return [parts for parts in range(2, most + 1) if self._k_tiles % parts == 0][-1:]

    @functools.cached_property
    def _stages_of_k(self) -> tuple[Contraction, LoopKernel | None]:
        """What the consumers compute, and what then adds up its parts."""
        return scheduler.split_k(self.kernel, self._part) if self._is_added_later else (self.kernel, None)

    @property
    def _sharing(self) -> int:
        return math.prod(self.multicast)

    @property
    def _is_added_later(self) -> bool:
        return self.split_k > 1 and not self.in_cluster

    @property
    def _exchange(self) -> cluster.ReduceScatter | None:
        area = self.loader.block_m * self.block_n
        return cluster.ReduceScatter(self.split_k, self.warpgroups, area) if self.in_cluster else None

    @property
    def _stored_width(self) -> int:
        """Of the results that one CTA stores."""
        return self._width // self.split_k if self.in_cluster else self._width

    @property
    def _gemm(self) -> Contraction:
        return self._stages_of_k[0]

    @property
    def _part(self) -> Axis:
        return Axis("part", self.split_k)

    @property
    def _weights(self) -> list[Load]:
        return [own for own in (self.kernel.right, self.side_weights) if own]

    @property
    def _width(self) -> int:
        """Of a tile of results."""
        return self.block_n // len(self._weights)

    @property
    def settings(self) -> str:
        own = self.loader
        options = {
            "kept": self.keeps_weights,
            f"split{self.split_k}": self.split_k > 1,
            "cluster": self.in_cluster,
            "multicast{}x{}".format(*self.multicast): self._sharing > 1,
            "half": self.ctas_per_sm > 1,
            "rows": self.reads_rows,
        }
        box = f"-{'halo' if own.has_halo else 'box'}{'x'.join(map(str, own.box))}" * (set(own.window.plane[:-1]) != {1})
        tile = f"{own.block_m}x{self.block_n}x{own.block_k}-g{self.warpgroups}-t{self.consumers}{box}"
        return "-".join((tile, *filter(options.get, options)))

    @property
    def group(self) -> str:
        return f"{self.family}-{self.consumers}-{self.split_k > 1}-{self.multicast}-{self.ctas_per_sm}"

    @property
    def is_speculative(self) -> bool:
        """Only timing the whole engine shows whether it may start beside the kernel before."""
        return self.ctas_per_sm > 1

    @property
    def _accumulators(self) -> int:
        """Of each warpgroup, 64 rows each."""
        return self.loader.block_m // wgmma.M // self.warpgroups

    @property
    def _columns(self) -> tuple[int, int]:
        """The batches, whose tiles lie side by side, and the tiles across each."""
        return sizes.high(self.kernel.batch.extent), ceil_divide(sizes.high(self.kernel.n.extent), self._width)

    @property
    def _n_tiles(self) -> int:
        return math.prod(self._columns)

    @property
    def _phases(self) -> int:
        """Batches that skip different taps are unequal work, so a CTA takes them all in turn. Otherwise this is 1."""
        return self._columns[0] if self.kernel.unmasked_share < 1 else 1

    @property
    def _k_tiles(self) -> int:
        """Of one part."""
        return ceil_divide(sizes.high(self.kernel.k.extent), self.loader.block_k) // self.split_k

    @property
    def steps(self) -> int:
        return self._k_tiles * len(self.loader.window.taps)

    @property
    def _step_cycles(self) -> float:
        return self.mma_cycles(self.loader.block_m * self.block_n * self.loader.block_k)

    @property
    def fills_one_wave(self) -> bool:
        return sizes.typical(self._tiles.tiles) <= self.arch.sms

    @property
    def _row_bytes(self) -> int:
        return self.loader.block_k * self.dtype.itemsize

    @functools.cached_property
    def _band(self) -> int:
        """Its width in tiles."""
        n_tiles = self._n_tiles // self._phases
        return n_tiles if self.keeps_weights else scheduler.band_width(self.kernel, n_tiles, self.block_n)

    @functools.cached_property
    def _tiles(self) -> scheduler.Persistent:
        n_tiles, width = self._n_tiles // self._phases, self._band
        down, across = self.multicast
        counts = n_tiles // width, ceil_divide(self.loader.tile_count, down), width // across, down, across
        if self.in_cluster:  # Each takes one tile.
            return scheduler.Persistent((*counts, self.split_k), self.split_k * sizes.high(sizes.product(counts)))
        ctas = self.arch.sms * self.ctas_per_sm
        grain = n_tiles if self.keeps_weights else self._sharing
        return scheduler.Persistent((self.split_k, *counts), ctas - ctas % grain)

    @functools.cached_property
    def _unrolled(self) -> int:
        """How many stages of data a loop's body takes. The pipeline holds whole bodies, so theirs are neighbours."""
        loader, stages = self.loader, self._deepest_pipelines[0].stages
        if loader.has_halo or self._phases > 1:
            return 1
        most = min(_LAP_CYCLES // self._step_cycles, 4, stages // 2)
        counts = range(2, int(most) + 1)
        return max((own for own in counts if self.steps % own == 0 and stages % own <= stages / 6), default=1)

    @functools.cached_property
    def _pipelines(self) -> tuple[Pipeline, Pipeline]:
        data, weights = self._deepest_pipelines
        whole = dataclasses.replace(data, stages=data.stages - data.stages % self._unrolled)
        if self.keeps_weights or data == weights:
            return whole, weights if self.keeps_weights else whole
        spare = weights.stages % sum(map(len, _repeating(self.loader.groups)))
        return whole, dataclasses.replace(weights, stages=weights.stages - spare * (spare <= weights.stages / 6))

    @functools.cached_property
    def _deepest_pipelines(self) -> tuple[Pipeline, Pipeline]:
        """For data and for weights, as far ahead as shared memory lets both be. Where they keep pace, they are one."""
        scratch_bytes = self.warpgroups * self.consumers * epilogue.scratch_bytes(self._gemm, self._stored_width)
        scratch_bytes += self._exchange.shared_bytes if self._exchange else 0
        scratch_bytes += self.keeps_weights * pipeline.unreserved_bytes(self.steps)
        loader, room = (
            self.loader,
            (pipeline.stage_room(self.arch, self.ctas_per_sm) - scratch_bytes) // self._row_bytes,
        )
        if self.keeps_weights:
            stages = min((room - self.steps * self.block_n) // loader.stage_rows, _MOST_STAGES)
            return Pipeline("data", stages, self._sharing), Pipeline("weights", self.steps)
        if not loader.has_halo:
            both = Pipeline("both", min(room // (loader.block_m + self.block_n), _MOST_STAGES), self._sharing)
            return both, both
        uses = len(loader.window.taps) / len(loader.groups)
        splits = [(stages, (room - stages * loader.stage_rows) // self.block_n) for stages in range(2, _MOST_STAGES)]
        data, weights = max(splits, key=lambda split: min((split[0] - 1) * uses, split[1] - 1))
        return Pipeline("data", data, self._sharing), Pipeline("weights", min(weights, 3 * _MOST_STAGES), self._sharing)

    @property
    def _released(self) -> dict[Pipeline, int]:
        """The pipelines whose stages are handed back, with how many a tile takes."""
        data, weights = self._pipelines
        return {data: self._k_tiles * len(self.loader.groups)} | ({} if self.keeps_weights else {weights: self.steps})

    @property
    def _spare_registers(self) -> int:
        warpgroups, columns = self.warpgroups * self.consumers, self._accumulators * self.block_n
        return max(pipeline.spare_registers(warpgroups, columns, ctas_per_sm=self.ctas_per_sm), 0)

    @property
    def _has_registers(self) -> bool:
        warpgroups, columns = self.warpgroups * self.consumers, self._accumulators * self.block_n
        spare = pipeline.spare_registers(warpgroups, columns, pipeline.LEAST_WORKING_REGISTERS, self.ctas_per_sm)
        return spare >= 0 and pipeline.can_start(warpgroups, self.block_n, self.ctas_per_sm)

    def fits(self) -> bool:
        """Kept weights must be used again, and leave no more than a tenth of the SMs idle."""
        if self.keeps_weights and not 0.9 * self.arch.sms < self._tiles.ctas < sizes.typical(self._tiles.tiles):
            return False
        if self._phases > 1 and (self.in_cluster or self._sharing > 1):
            return False
        if any(tiles % self.multicast[1] for tiles in (self._band, self._columns[1])):
            return False
        if not epilogue.has_whole_runs(self.kernel, self._stored_width):
            return False
        if not self._has_registers or not wgmma.has_width(self.block_n, self.dtype):
            return False
        if self._phases > 1 and (self.keeps_weights or 0 in map(self._tap_count, range(self._phases))):
            return False
        return all(own.stages >= _FEWEST_STAGES for own in self._released)

    def estimate_us(self) -> float:
        """A row costs L2 the same however short it is, and less if other CTAs read it at the same time."""
        kernel, loader, area = self._gemm, self.loader, self.loader.block_m * self.block_n
        tiles = max(sizes.typical(self._tiles.tiles), 1)
        sms = cluster.usable_sms(self.arch, self.split_k) if self.in_cluster else min(self._tiles.ctas, self.arch.sms)
        turns, k_tiles = ceil_divide(tiles, sms) * self._phases, self._k_tiles * kernel.unmasked_share
        data_rows, steps = k_tiles * sum(map(loader.copied_rows, loader.groups)), k_tiles * len(loader.window.taps)
        weight_rows = steps * self.block_n / (turns if self.keeps_weights else 1)
        loading = data_rows * (2.3 + 0.8 / self._columns[1]) * 0.92 ** (self.multicast[1] > 1)
        loading += weight_rows * 2.75 * 0.83 ** (self.multicast[0] > 1)
        # Narrow tiles wait for shared memory, which moves 128 bytes a cycle.
        shared_bytes = (steps * (loader.block_m + area / wgmma.M) + data_rows) * self._row_bytes
        mainloop = 0.91 * max(self.mma_cycles(steps * area * loader.block_k), shared_bytes / 128)
        loaded_bytes = sum(load.dtype.itemsize for load in epilogue.tile_loads(kernel))
        moved_bytes = loaded_bytes + sum(own.value.dtype.itemsize for own in kernel.stores)
        itemsize = kernel.store.value.dtype.itemsize
        is_short = wgmma.vector_width(kernel, self._stored_width) * itemsize < VECTOR_BYTES
        run_bytes = self._stored_width * itemsize
        for_each = set(kernel.nodes).difference(epilogue.row_statistics([kernel.store.value], kernel.n))
        work = 2.7 * sum(isinstance(node, Apply) for node in for_each) + 2.4 * moved_bytes * (1 + is_short / 2)
        results = loader.block_m * self._stored_width
        ending = work * results / WARPGROUP_THREADS
        exposed = ending * (0.6 if self.consumers > 1 else 1.1) + 0.15 * cost.activation_cycles(kernel) * results
        wanted_registers = loaded_bytes * self._accumulators * self._stored_width / 8
        late_share = max(1 - self._spare_registers / wanted_registers, 0) if loaded_bytes else 0
        return self.roofline_us(
            turns * max(mainloop, _LEAST_STEP_CYCLES * steps) + (turns - 1) * exposed,
            turns * min(tiles / self.arch.sms, 1) * loading,
            turns * k_tiles * len(loader.groups) * 1050 / (self._pipelines[0].stages - 1),
            turns * ending,
            setup=self._fixed_cycles + ending * (0.58 + 0.05 / self.warpgroups),
            memory_factor=0.84 + 0.15 * late_share + 0.08 * is_short + 16 / run_bytes * (self._columns[1] > 1),
            sharpness=6,
        )

    @property
    def _fixed_cycles(self) -> float:
        """It starts sooner than other kernels. In half of an SM, all of that is hidden behind the kernel before."""
        start = 150 * (self.ctas_per_sm == 1) + self._step_cycles / 2 - 600
        adding = 440 + 0.095 * self._exchange.remote_bytes if self._exchange else self.adding_cycles(self.split_k)
        return start + adding + 440 * (self._sharing > 1)

    def implement(self) -> Implementation:
        loader, tiles, (data, weights) = self.loader, self._tiles, self._pipelines
        printer = RolePrinter(self._gemm, self.arch)
        printer.allocate_operand("data", self.dtype, data.stages * loader.stage_rows, loader.block_k)
        printer.allocate_operand("weights", self.dtype, weights.stages * self.block_n, loader.block_k)
        for own in dict.fromkeys(self._pipelines):
            own.allocate(printer, producers=self._pipelines.count(own), consumers=self.warpgroups)
        OrderedBarrier(self.consumers).allocate(printer, self.warpgroups)
        fit_in_l2 = len(self._weights) * self._packing.length * self.dtype.itemsize <= scheduler.L2_BAND_BYTES
        for right in self._weights if fit_in_l2 else ():
            operands.prefetch_weights(printer, right, self._packing, tiles.cta(printer), tiles.grid)
        if self._exchange:
            self._exchange.start(printer)
        elif self._sharing > 1:
            cluster.start(printer, self._sharing)
        with printer.consumers(self.warpgroups * self.consumers, self.ctas_per_sm) as number:
            self._consume(printer, *sizes.split_index(number, (self.consumers, self.warpgroups)))
        with self._producer(printer, "data", data), self._turns(printer) as work:
            self._load_data(printer, work)
        with self._producer(printer, "weights", weights), self._turns(printer, once=self.keeps_weights) as work:
            self._load_weights(printer, work)
        launch = printer.finish(tiles.grid, packings=self.packings)
        return launch if (adding := self._stages_of_k[1]) is None else then_adding(launch, adding, self.arch)

    @property
    def packings(self) -> dict[int, Packing]:
        return {right.buffer: self._packing for right in self._weights}

    @functools.cached_property
    def _packing(self) -> Packing:
        """With dynamic sizes it is the multistage GEMM's, which the tactics of other shape buckets can share.

        TMA then puts the columns in order, which is a little slower.
        """
        kernel, block_k, taps = self._gemm, self.loader.block_k, len(self.loader.window.taps)
        if self.reads_rows or not has_one_shape(kernel):
            return operands.padded_weights(kernel, self._width, block_k)
        vector = wgmma.vector_width(kernel, self._stored_width)
        packing = wgmma.packing(self._n_tiles, self._width, vector, taps, self._k_tiles * self.split_k, block_k, None)
        batches, across = self._columns
        return dataclasses.replace(packing, padded=(batches, across * self._width, *packing.padded[2:]))

    @contextlib.contextmanager
    def _turns(self, printer: RolePrinter, first: Size = 0, stride: int = 1, once: bool = False) -> Iterator[_Work]:
        """A loop over a CTA's tiles."""
        with self._tiles.loop(printer, first, stride, once=once, repeats=self._phases) as (turn, place):
            part, band, down, across, *inside = (self._rank(printer), *place[:-1]) if self.in_cluster else place
            down, across = map(sizes.total, zip(inside, map(operator.mul, (down, across), self.multicast), strict=True))
            column = band * self._band + across
            batch, across = (
                (turn % self._phases, column) if self._phases > 1 else sizes.split_index(column, self._columns)
            )
            yield _Work(turn, batch, down, across, part)

    def _rank(self, printer: RolePrinter) -> Size:
        """The CTA's, in its cluster."""
        return self._tiles.cta(printer) % (self.split_k if self.in_cluster else self._sharing)

    def _tap_count(self, batch: Size) -> Size:
        return sizes.total(self.kernel.has_tap(batch, tap.number) for tap in self.loader.window.taps)

    def _stages_before(self, turn: Size, most: int) -> Size:
        """How many a CTA has gone through, if a tile with all its taps takes `most`."""
        if self._phases == 1:
            return turn * most
        counts = map(self._tap_count, range(self._phases))
        rounds = (sizes.ceil_divide(turn - phase, self._phases) for phase in range(self._phases))
        return self._k_tiles * sizes.total(map(operator.mul, counts, rounds))

    def _stages(self, printer: RolePrinter, work: _Work, taps: Sequence[Tap]) -> Iterator[tuple[int, Size, Size]]:
        """A producer's loop over k and the batch's taps. Gives the tap's place, k's tile and the stage's position."""
        present = [self.kernel.has_tap(work.batch, tap.number) if self._phases > 1 else 1 for tap in taps]
        first, unrolled = (
            self._stages_before(work.turn, self._k_tiles * len(taps)),
            self._unrolled if len(taps) == 1 else 1,
        )
        with printer.loop(self._k_tiles // unrolled) as lap:
            for inside, number in itertools.product(range(unrolled), range(len(taps))):
                k_tile = lap * unrolled + inside
                position = first + k_tile * sizes.total(present) + sizes.total(present[:number])
                with printer.loop(present[number]):
                    yield number, work.part * self._k_tiles + k_tile, position

    @contextlib.contextmanager
    def _producer(self, printer: RolePrinter, name: str, ring: Pipeline) -> Iterator[None]:
        with printer.producer(name):
            if ring.ctas > 1:
                cluster.await_peers(printer)
            yield
            if ring.ctas > 1:
                ring.producer_tail(printer, self._stages_before(self._tiles.own_turns(printer), self._released[ring]))

    def _acquire(self, printer: RolePrinter, ring: Pipeline, position: Size, rows: int, steps: int) -> str:
        """A stage of that many rows, for that many steps."""
        loading = rows * self._row_bytes / _PEAK_BYTES_PER_CYCLE
        ring.pace(printer, position, int(max(_PACE * steps * self._step_cycles, loading)))
        return ring.producer_acquire(printer, position, rows * self._row_bytes)

    def _load_data(self, printer: RolePrinter, work: _Work) -> None:
        loader, ring = self.loader, self._pipelines[0]
        for number, k_tile, position in self._stages(printer, work, [group[0] for group in loader.groups]):
            group = loader.groups[number]
            barrier = self._acquire(printer, ring, position, loader.copied_rows(group), len(group))
            with cluster.in_turn(printer, self._rank(printer), self.multicast[1], 1, position):
                loader.load(printer, group, work.batch, work.m_tile, k_tile, position % ring.stages, barrier)

    def _load_weights(self, printer: RolePrinter, work: _Work) -> None:
        ring, taps = self._pipelines[1], [tap for group in self.loader.groups for tap in group.values()]
        n_tile = sizes.flatten_index((work.batch, work.n_tile), self._columns)
        for number, k_tile, position in self._stages(printer, work, taps):
            barrier = self._acquire(printer, ring, position, self.block_n, 1)
            step = taps[number].number * self._k_tiles * self.split_k + k_tile
            with cluster.in_turn(printer, self._rank(printer), *self.multicast, position):
                for place, right in enumerate(self._weights):
                    weights, corner, box = self._box(right, n_tile, step)
                    row = position % ring.stages * self.block_n + place * self._width
                    weights.load(printer, corner, box, "weights", row, barrier)

    def _box(self, right: Load, n_tile: Size, step: Size) -> tuple[tma.TmaTensor, list[Size], list[int]]:
        """The packed weights as a tensor, and the corner and shape of one step's tile in it."""
        width, block_k, steps = self._width, self.loader.block_k, self.steps * self.split_k
        if self._packing.split != self._packing.padded:
            tiles = tma.packed_tiles(right, self._packing.length // block_k, block_k)
            return tiles, [(n_tile * steps + step) * width, 0], [width, block_k]
        vector, all_k = wgmma.vector_width(self._gemm, self._stored_width), steps * block_k
        box = [width // (wgmma.QUAD * vector), vector // 2, wgmma.QUAD, 2, block_k]
        extents = (self._n_tiles * box[0], *box[1:-1], all_k)
        strides = tuple(columns * all_k for columns in (wgmma.QUAD * vector, 2, vector, 1))
        tensor = tma.TmaTensor(Load(right.dtype, right.buffer, 0), extents, strides)
        return tensor, [n_tile * box[0], 0, 0, 0, step * block_k], box

    def _consume(self, printer: RolePrinter, consumer: Size, warpgroup: Size) -> None:
        kernel, order, width = self._gemm, OrderedBarrier(self.consumers), self._stored_width
        epilogue.use_layout(printer, kernel, width)
        if self._sharing > 1:
            cluster.await_peers(printer)
        parts = [warpgroup * self._accumulators + own for own in range(self._accumulators)]
        with self._turns(printer, consumer, self.consumers) as (turn, batch, m_tile, n_tile, share):
            down, first_n = printer.lanes(wgmma.M, down=True), n_tile * self._width + share * width * self.in_cluster
            fixed = {kernel.batch: batch, self._part: share}
            rows = [self.loader.row(m_tile, part, down) for part in parts]
            stores = epilogue.VectorEpilogue(printer, kernel, down, rows, first_n, width, self._spare_registers, fixed)
            laps = self._laps if self._phases == 1 else self._k_tiles * self._tap_count(batch)
            if not (early := self._early_laps if stores.has_statistics else 0):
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
            for own, count in self._released.items():
                own.consumer_release(printer, self._stages_before(turn + 1, count) - 1)
            slices = stores.cut(totals, self.block_n // width)
            stores.finish(*([self._exchange.run(printer, warpgroup, slices)] if self._exchange else slices))

    @property
    def _pattern(self) -> list[TapGroup]:
        """What a lap of the mainloop takes."""
        return [*_repeating(self.loader.groups)] * self._unrolled

    @property
    def _laps(self) -> int:
        return self._k_tiles * len(self.loader.groups) // len(self._pattern)

    @property
    def _early_laps(self) -> int:
        """Those that run while a folded norm's sums arrive. Ping-pong consumers mostly have that time to spare."""
        if self._phases > 1 or (self.consumers > 1 and sizes.typical(self._tiles.turns) > self.consumers):
            return 0
        lap_cycles = self.steps // self._laps * max(self._step_cycles, _LEAST_STEP_CYCLES)
        return min(math.ceil(_LOAD_CYCLES / lap_cycles), self._laps)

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
        loader, (data, weights), pattern = self.loader, self._pipelines, self._pattern
        taps, b_shape = sum(map(len, pattern)), (self.block_n, loader.block_k)
        first = self._stages_before(turn, self._laps)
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


def _repeating(groups: Sequence[TapGroup]) -> Sequence[TapGroup]:
    """The fewest first groups that the others repeat, as far as the consumers can tell."""
    drops, whole = list(map(list, groups)), len(groups)
    return next(groups[:count] for count in range(1, whole + 1) if drops[:count] * (whole // count) == drops)
