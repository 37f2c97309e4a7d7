"""Persistent warp-specialised attention for sm_90, after FlashAttention-3: TMA producers feed wgmma consumers."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.base import Implementation
from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.tile import epilogue, mma, operands, pipeline, scheduler, tma, wgmma
from tensorkiln.backends.cuda.tile.lazy_softmax import FRAGMENT_COLUMNS, LazySoftmax
from tensorkiln.backends.cuda.tile.online_softmax import Run, Tiles, head_sizes, score_loads
from tensorkiln.backends.cuda.tile.pipeline import OrderedBarrier, Pipeline
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.ir.scalars import Lookup
from tensorkiln.ir.sizes import Shape, Size, ceil_divide

_MOST_STAGES, _FEWEST_JOINT_STAGES = 6, 4
_WIDEST_HEAD = 256
_LONGEST_CONVERTED_ROW_BYTES = 128
_LONG_KEYS = 384
"""From here on, a tile takes enough steps to overlap them."""
# Consumer warpgroups, and keys in a step.
_SHAPES = ((2, 128), (3, 128), (4, 64), (2, 256), (2, 64), (3, 64), (1, 128), (1, 256), (1, 64))
_SMALL_CTAS = ((128, 2), (64, 3), (64, 2))
"""For few keys and a single consumer: keys in a step, and CTAs on an SM."""
_Pieces = Sequence[tuple[int, int]]


def tensors_of(kernel: AttentionKernel) -> dict[str, tma.TmaTensor]:
    """Those of the queries, keys and values that TMA can load."""
    found = {
        "queries": tma.tensor_of(kernel.queries, kernel.m, kernel.depth, kernel.batch),
        "keys": tma.tensor_of(kernel.keys, kernel.key, kernel.depth, kernel.batch),
        "values": tma.tensor_of(kernel.values, kernel.key, kernel.n, kernel.batch),
    }
    return {name: own for name, own in found.items() if own and own.start.dtype is kernel.arithmetic.operands}


def outer(tensor: tma.TmaTensor, batch: Size) -> Shape:
    """The coordinates of one of its matrices."""
    return sizes.split_index(batch, tensor.extents[:-2])


def tactics(
    kernel: AttentionKernel, arch: Arch, kind: type[WarpSpecialisedAttention]
) -> Iterator[WarpSpecialisedAttention]:
    """For half precision, where queries fill most of a tile."""
    _, m, keys, depth, n = kernel.typical_extents
    is_plain = kernel.arithmetic.operands.is_half and max(depth, n) <= _WIDEST_HEAD and sizes.low(kernel.key.extent) > 0
    if m > wgmma.M / 2 and is_plain and wgmma.suits(kernel, arch) and len(tensors_of(kernel)) == 3:
        for consumers, block_n in (shape for shape in _SHAPES if shape[1] < 2 * max(keys, 64)):
            yield kind(kernel, arch, consumers, block_n)
            if keys >= _LONG_KEYS:
                yield kind(kernel, arch, consumers, block_n, overlaps=True)
        for block_n, ctas_per_sm in _SMALL_CTAS if keys < _LONG_KEYS and not kernel.sequences else ():
            if block_n < 2 * max(keys, 64):
                yield kind(kernel, arch, 1, block_n, ctas_per_sm=ctas_per_sm)


class Work(NamedTuple):
    """A tile of queries, and the blocks of keys that they see."""

    turn: Size
    """The tile's position in the queries' pipeline."""
    batch: Size
    first_query: Size
    first_key: Size
    steps: Size
    position: Size
    """Of its first block of keys, in their pipeline."""


@dataclass(frozen=True)
class WarpSpecialisedAttention(pipeline.WarpgroupRows[AttentionKernel]):
    """Each consumer has 64 of a tile's queries. They share the keys and values, and ping-pong at the first GEMM.

    The producers run ahead into the next tiles, so memory stays busy even where a tile has a single step.
    """

    overlaps: bool = False
    """Whether a step's softmax runs while the step before is still being multiplied by its values."""
    ctas_per_sm: int = 1

    @property
    def settings(self) -> str:
        return super().settings + "-overlap" * self.overlaps + f"-c{self.ctas_per_sm}" * (self.ctas_per_sm > 1)

    @property
    def _joins(self) -> bool:
        """Whether a step's keys and values share a stage, which halves its barriers."""
        room, query_bytes, step_bytes = self._stage_bytes
        return not self.overlaps and room - 2 * query_bytes >= _FEWEST_JOINT_STAGES * step_bytes

    @property
    def _m_tiles(self) -> Size:
        return ceil_divide(self.kernel.m.extent, self._block_m)

    @functools.cached_property
    def _pairs_tiles(self) -> bool:
        """Under a causal mask, a tile from each end of the queries make an even share of the work."""
        is_many = sizes.typical(self.kernel.batch.extent * self._m_tiles) > self.arch.sms
        return self.kernel.key_range is not None and is_many

    @property
    def _tiles(self) -> scheduler.Persistent:
        counts = self.kernel.batch.extent, ceil_divide(self._m_tiles, 1 + self._pairs_tiles)
        # The middle tile has no partner. Those must not all fall to the same CTAs.
        period = sizes.typical(counts[1]) if self._pairs_tiles and self._m_tiles % 2 != 0 else 1
        ctas = range(self.arch.sms * self.ctas_per_sm, 0, -1)
        return scheduler.Persistent(counts, next(own for own in ctas if math.gcd(own, period) == 1))

    @property
    def _most_steps(self) -> Size:
        return ceil_divide(self.kernel.key.extent, self.block_n)

    @functools.cached_property
    def _last_pieces(self) -> list[tuple[int, int]]:
        """The start and width of the subtiles that cover a last step which is known to be short."""
        rest = 0 if self.overlaps else scheduler.short_last_block(self.kernel, self.block_n)
        return mma.binary_pieces(sizes.round_up(rest, mma.MIN_TILE))

    @property
    def _stage_bytes(self) -> tuple[int, int, int]:
        """For all stages, for a tile of queries, and for a step. The epilogue needs room to change its layout."""
        (depth, columns), size = head_sizes(self.kernel), self.dtype.itemsize
        result_bytes = min(columns * self.kernel.store.value.dtype.itemsize, _LONGEST_CONVERTED_ROW_BYTES)
        room = pipeline.stage_room(self.arch, self.ctas_per_sm) - self._block_m * result_bytes
        return room, self._block_m * depth * size, self.block_n * (depth + columns) * size

    @functools.cached_property
    def _pipelines(self) -> dict[str, Pipeline]:
        room, query_bytes, step_bytes = self._stage_bytes
        tiles = min(max(room // (query_bytes + step_bytes * sizes.typical(self._most_steps)), 2), _MOST_STAGES)
        tiles = tiles if tiles * query_bytes + 2 * step_bytes <= room else 1
        steps = min((room - tiles * query_bytes) // step_bytes, _MOST_STAGES)
        return {"queries": Pipeline("queries", tiles)} | self._step_pipelines(steps)

    def _step_pipelines(self, stages: int) -> dict[str, Pipeline]:
        return {name: Pipeline("both" if self._joins else name, stages) for name in ("keys", "values")}

    def _spare_registers(self, *, speculates: bool) -> int:
        """A bias takes half as many as the scores, and so do the weights of the step before.

        Without overlap it fits in the working registers, unless its loads are masked in every step. A gather
        with an index for each score takes as many again as the scores. A lazy softmax keeps the scores beside their
        weights, which with overlap wait unrounded.
        """
        keys, has_bias = self.kernel.key.extent, bool(score_loads(self.kernel))
        halves = self.overlaps + has_bias * (self.overlaps if isinstance(keys, int) else 1.5)
        halves += speculates * (1 + self.overlaps + has_bias * isinstance(keys, int) / 2)
        lookups = (own for load in score_loads(self.kernel) for own in load.variables if isinstance(own, Lookup))
        halves += 2 * sum({self.kernel.m, self.kernel.key} <= own.variables for own in lookups)
        columns = int(self._widest_step * (1 + halves / 2)) + head_sizes(self.kernel)[1]
        return pipeline.spare_registers(
            self.consumers, columns, working=pipeline.LEAST_WORKING_REGISTERS, ctas_per_sm=self.ctas_per_sm
        )

    @property
    def _widest_step(self) -> int:
        return min(self.block_n, sizes.round_up(sizes.high(self.kernel.key.extent), mma.MIN_TILE))

    @functools.cached_property
    def _speculates(self) -> bool:
        return self._spare_registers(speculates=True) >= 0

    def fits(self) -> bool:
        spare, scores = self._spare_registers(speculates=False), self._widest_step
        widest = max(width for _, width in self._last_pieces) if self._most_steps == 1 and self._last_pieces else scores
        starts = pipeline.can_start(self.consumers, max(widest, head_sizes(self.kernel)[1]), self.ctas_per_sm)
        return spare >= 0 and starts and self._pipelines["keys"].stages > (self.ctas_per_sm == 1)

    @property
    def _typical_work(self) -> tuple[float, float]:
        """The tiles of the busiest CTA, and a consumer's steps in each."""
        tiles = sizes.typical(self._tiles.turns) * (1 + self._pairs_tiles)
        return tiles, scheduler.mean_key_blocks(self.kernel, self._block_m, self.block_n)

    def estimate_us(self) -> float:
        """A consumer's own steps bound it, or else all consumers' share of the tensor cores and of the exponentials."""
        kernel, loads, (tiles, steps) = self.kernel, score_loads(self.kernel), self._typical_work
        keys = (steps - 1) * self.block_n + (sum(width for _, width in self._last_pieces) or self.block_n)
        products = self.mma_cycles(wgmma.M * keys * sum(kernel.typical_extents[3:]))
        dense = sum(kernel.m in own.variables and sizes.stride_along(own.offset, kernel.key) == 1 for own in loads)
        eager = not self._speculates and self._most_steps != 1
        alone = keys * (8.5 + eager + 10 * dense + 2 * len(loads)) + steps * 220
        if self.overlaps:
            alone = 0.92 * alone + 0.75 * products + 2000 + 500 * bool(loads)
        else:
            alone += products + steps * 700 * bool(loads) + 700
        shared = (
            max(
                (1.16 - 0.08 * self.overlaps) * products,
                0.6 * products + keys * (3.4 + 2.3 * dense + 0.5 * len(loads)) + steps * 40,
            )
            + 600
        )
        shared += eager * keys * 1.3
        per_sm = ceil_divide(sizes.typical(self._tiles.tiles), self.arch.sms) * (1 + self._pairs_tiles)
        busy = shared * (per_sm if self.ctas_per_sm > 1 else tiles * self.consumers)
        staggered = 0.6 * (self.consumers - 1) * min(shared, 2500)
        return self.roofline_us(tiles * alone, busy, setup=400 + staggered)

    def implement(self) -> Implementation:
        printer, rings = RolePrinter(self.kernel, self.arch), self._pipelines
        depth, queries, tensors = head_sizes(self.kernel)[0], rings["queries"], tensors_of(self.kernel)
        printer.allocate_operand("queries", self.dtype, queries.stages * self._block_m, depth)
        queries.allocate(printer, 1, consumers=self.consumers)
        self._allocate_steps(printer)
        self._order.allocate(printer, 1)
        with printer.consumers(self.consumers, self.ctas_per_sm) as consumer, self._each_tile(printer) as work:
            own = work._replace(first_query=work.first_query + consumer * wgmma.M)
            Consumer(
                self, self.kernel, printer, consumer, own, work.turn % queries.stages * self.consumers + consumer
            ).run()
        with printer.producer("queries"), self._each_tile(printer) as work:
            barrier = queries.producer_acquire(printer, work.turn, self._block_m * depth * self.dtype.itemsize)
            for first in range(0, self._block_m, wgmma.M):
                corner = (*outer(tensors["queries"], work.batch), work.first_query + first, 0)
                row = work.turn % queries.stages * self._block_m + first
                tensors["queries"].load(printer, corner, (wgmma.M, depth), "queries", row, barrier)
        for name in ("keys", "values"):
            with printer.producer(name), self._each_tile(printer) as work:
                self._load_steps(printer, name, tensors[name], outer(tensors[name], work.batch), work)
        return printer.finish(self._tiles.grid)

    def _allocate_steps(self, printer: RolePrinter) -> None:
        rings = [self._pipelines[name] for name in ("keys", "values")]
        for name, ring, width in zip(("keys", "values"), rings, head_sizes(self.kernel), strict=True):
            printer.allocate_operand(name, self.dtype, ring.stages * self.block_n, width)
        for ring, producers in collections.Counter(rings).items():
            ring.allocate(printer, producers, consumers=self.consumers)

    def _load_steps(self, printer: RolePrinter, name: str, tensor: tma.TmaTensor, matrix: Shape, work: Work) -> None:
        ring, box = self._pipelines[name], (self.block_n, head_sizes(self.kernel)[name == "values"])
        with printer.loop(work.steps) as step:
            barrier = ring.producer_acquire(printer, work.position + step, math.prod(box) * self.dtype.itemsize)
            corner, stage = (*matrix, work.first_key + step * self.block_n, 0), (work.position + step) % ring.stages
            tensor.load(printer, corner, box, name, stage * self.block_n, barrier)

    @property
    def _order(self) -> OrderedBarrier:
        """Consumers that overlap their own steps gain nothing by taking turns."""
        return OrderedBarrier(1 if self.overlaps else self.consumers)

    @contextlib.contextmanager
    def _each_tile(self, printer: RolePrinter) -> Iterator[Work]:
        """With a key range, tiles differ in their steps, so each role counts the tiles and steps that it has taken."""
        kernel, most_tiles = self.kernel, 2 * self._tiles.turns
        if kernel.key_range is None:
            with self._tiles.loop(printer) as (turn, (batch, m_tile)):
                yield Work(turn, batch, m_tile * self._block_m, 0, self._most_steps, turn * self._most_steps)
            return
        tiles_taken, steps_taken = (printer.variable(0, DType.INT32, ()) for _ in range(2))
        with self._tiles.loop(printer) as (_, (batch, near)):
            far = self._m_tiles - 1 - near
            with printer.loop(1 + self._pairs_tiles * sizes.clamp(far - near, 0, 1)) as second:
                m_tile = printer.index(printer.size32(far + second * (near - far)), self._m_tiles, "tile")
                first, steps = scheduler.key_blocks(kernel, batch, m_tile, self._block_m, self.block_n)
                position = printer.index(steps_taken, most_tiles * self._most_steps + 1)
                turn = printer.index(tiles_taken, most_tiles + 1)
                yield Work(turn, batch, m_tile * self._block_m, first, steps, position)
                printer.write(f"{tiles_taken} += 1", f"{steps_taken} += {printer.size32(steps)}")


class Consumer:
    """What one warpgroup does for its 64 queries, which are that `slot` of their buffer."""

    def __init__(
        self,
        tactic: WarpSpecialisedAttention,
        kernel: AttentionKernel,
        printer: RolePrinter,
        number: Size,
        work: Work,
        slot: Size,
    ) -> None:
        self._tactic, self._printer, self._number, self._work = tactic, printer, number, work
        self._kernel, self._rings = kernel, tactic._pipelines
        self._depth, self._columns = head_sizes(kernel)
        # Accumulators of every width have this layout, under names of their own.
        printer.use_layout(wgmma.accumulator_layout(FRAGMENT_COLUMNS, tactic.dtype))
        self._rows = Run.of(printer, work.first_query, wgmma.M, down=True)
        self._softmax = LazySoftmax(
            printer, kernel, work.batch, self._rows, self._columns, speculates=tactic._speculates
        )
        self._queries = printer.shared_tile("queries", slot * wgmma.M, (wgmma.M, self._depth))
        self._whole = [(0, tactic.block_n)]

    def run(self) -> None:
        self._rings["queries"].consumer_wait(self._printer, self._work.turn)
        if self._tactic.overlaps:
            self._overlapped_steps()
        else:
            self._steps()
        self._store()

    def _steps(self) -> None:
        """No step has two forms to choose from: ptxas 12.8 can leave the queries' descriptor unset in one of them."""
        printer, work, last = self._printer, self._work, self._tactic._last_pieces
        whole_steps = work.steps - bool(last)
        if whole_steps != 0:
            self._step(0, self._whole, is_first=True)
        if whole_steps not in (0, 1):
            with printer.loop(whole_steps - 1) as step:
                self._step(step + 1, self._whole)
        if last:
            self._step(whole_steps, last, is_first=whole_steps == 0)
        self._rings["queries"].consumer_release(printer, work.turn)

    def _step(self, step: Size, pieces: _Pieces, *, is_first: bool = False) -> None:
        tiles = self._finish_scores(step, self._start_scores(step, pieces))
        weights = self._softmax.weigh_first(tiles) if is_first else self._softmax.weigh_next(tiles)
        if not self._tactic._joins:
            self._await("values", step)
        self._finish_values(step, self._start_values(step, pieces, weights, adds=not is_first))

    def _overlapped_steps(self) -> None:
        printer, softmax, last = self._printer, self._softmax, self._work.steps - 1
        weights = printer.current(*softmax.weigh_first(self._finish_scores(0, self._start_scores(0, self._whole))))
        self._await("values", 0)
        with printer.loop(last) as step:
            scores = self._start_scores(step + 1, self._whole)
            total = self._start_values(step, self._whole, [weights])

            def finish() -> None:
                # This wait is a branch, which keeps ptxas from moving the wait for the wgmma above the softmax.
                self._await("values", step + 1)
                self._finish_values(step, total)

            (following,) = softmax.weigh_next(self._finish_scores(step + 1, scores, running=1), finish)
            printer.write(f"{weights} = {following}")
        self._rings["queries"].consumer_release(printer, self._work.turn)
        self._finish_values(last, self._start_values(last, self._whole, [weights]))

    def _await(self, name: str, step: Size) -> None:
        self._rings[name].consumer_wait(self._printer, self._work.position + step)

    def _stage(self, name: str, step: Size, width: int) -> str:
        stage, block_n = (self._work.position + step) % self._rings[name].stages, self._tactic.block_n
        return self._printer.shared_tile(name, stage * block_n, (block_n, width))

    def _start_scores(self, step: Size, pieces: _Pieces) -> list[tuple[Operand, Run]]:
        printer, tactic, first = self._printer, self._tactic, self._work.first_key + step * self._tactic.block_n
        keys = [Run.of(printer, first + start, count, down=False) for start, count in pieces]
        for own in keys:
            self._softmax.start_loads(own)
        self._await("keys", step)
        stage = self._stage("keys", step, self._depth)
        tactic._order.wait(printer, (self._work.position + step) * tactic.consumers + self._number, self._number)
        dots = [wgmma.accumulator(printer, self._kernel.arithmetic, count) for _, count in pieces]
        for total, piece in zip(dots, pieces, strict=True):
            wgmma.narrow_next(printer, tactic.dtype, piece[1], sizes.high(self._kernel.depth.extent))
            wgmma.issue(printer, self._queries, f"{stage}.slice{piece}", total, adds=False)
        return list(zip(dots, keys, strict=True))

    def _finish_scores(self, step: Size, scores: Tiles, running: int = 0) -> Tiles:
        printer = self._printer
        wgmma.wait(printer, [dots for dots, _ in scores], running=running)
        if self._tactic._order.consumers > 1:
            printer.instruction("no_barrier;")  # A wgmma has just ended in all four warps.
        self._tactic._order.arrive(printer, self._number)
        if not self._tactic._joins:
            self._rings["keys"].consumer_release(printer, self._work.position + step)
        return [(printer.laid_out(dots), keys) for dots, keys in scores]

    def _start_values(self, step: Size, pieces: _Pieces, weights: Sequence[Operand], *, adds: bool = True) -> Operand:
        printer, dtype, stage = self._printer, self._tactic.dtype, self._stage("values", step, self._columns)
        halves = [printer.unpaired(printer.current(own), dtype) for own in weights]
        total = wgmma.accumulator(printer, self._kernel.arithmetic, self._columns, self._softmax.accumulator)
        for tile, piece in zip(halves, pieces, strict=True):
            a = wgmma.as_a(tile, self._columns, from_vectors=False)
            wgmma.narrow_next(printer, dtype, sizes.high(self._kernel.n.extent), piece[1])
            wgmma.issue(printer, a, f"{stage}.slice{piece}", total, adds=adds or piece != pieces[0], b_is_kn=True)
        return total

    def _finish_values(self, step: Size, total: Operand) -> None:
        wgmma.wait(self._printer, [total])
        self._rings["values"].consumer_release(self._printer, self._work.position + step)
        self._printer.write(f"{self._softmax.accumulator} = {self._printer.laid_out(total)}")

    def _store(self) -> None:
        printer, kernel, columns, fixed = (
            self._printer,
            self._kernel,
            self._columns,
            {self._kernel.batch: self._work.batch},
        )
        n = printer.lanes(columns, down=False)
        value = epilogue.store_at(printer, kernel, self._rows.places, n, self._softmax.normalised(), fixed).value
        computed = printer.spread(printer.scalar(value), (wgmma.M, columns))
        width = min(columns, _LONGEST_CONVERTED_ROW_BYTES // value.dtype.itemsize)
        wgmma.use_vector_layout(printer, wgmma.vector_width(kernel, width), width)
        m, n = self._rows.first + printer.lanes(wgmma.M, down=True), printer.lanes(width, down=False)
        for place, part in enumerate(printer.split_columns(computed, columns // width)):
            store = dataclasses.replace(kernel.store, value=printer.held(printer.laid_out(part, moves=True)))
            printer.run(operands.tile_at({kernel.m: m, kernel.n: place * width + n}, fixed).store(store))
