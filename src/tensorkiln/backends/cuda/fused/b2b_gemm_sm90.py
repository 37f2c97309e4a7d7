"""Persistent warp-specialised back-to-back GEMMs for sm_90.

Producer warps load weights by TMA. Each consumer takes 64 rows through the chain, and loads its own data by cp.async.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.base import Implementation, Packing
from tensorkiln.backends.cuda.arch import VECTOR_BYTES, Arch
from tensorkiln.backends.cuda.gemm.specialised_tiles import block_k_of
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.tile import cost, epilogue, mma, operands, pipeline, scheduler, tma, wgmma
from tensorkiln.backends.cuda.tile.pipeline import Pipeline
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import Chain, Contraction
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Axis, Size, ceil_divide

_WIDEST_TAIL = 256
_MOST_STAGES, _MOST_AHEAD = 6, 4


def tactics(kernel: Chain, arch: Arch) -> Iterator[WarpSpecialisedChain]:
    body, tail, dtype = kernel.body, kernel.tail, kernel.arithmetic.operands
    is_plain = not kernel.head and all(own.tap.extent == 1 and own.left.dtype is dtype for own in kernel.gemms)
    is_plain &= body.store.value.dtype is dtype and all(_suits_cp_async(own.left, own.k) for own in kernel.middle)
    if is_plain and wgmma.suits(kernel, arch) and not (tail and sizes.high(tail.n.extent) > _WIDEST_TAIL):
        for consumers, block_n in itertools.product((2, 3, 4), (32, 64, 128)):
            is_large = sizes.typical(body.m.extent) > arch.sms * wgmma.M * (consumers - 1)
            if is_large and wgmma.QUAD * VECTOR_BYTES // dtype.itemsize <= block_n <= sizes.high(body.n.extent):
                yield WarpSpecialisedChain(kernel, arch, consumers, block_n)


def _suits_cp_async(load: Load, column: Axis) -> bool:
    is_plain = not load.is_gather and load.dtype is not DType.BOOL
    return is_plain and operands.is_vectorised(load, column, VECTOR_BYTES // load.dtype.itemsize)


class _Stages(NamedTuple):
    weights: int
    """Each holds a chunk's. With one for every chunk, they are loaded once."""
    streams: int
    """How many chunks ahead the epilogue's data are loaded."""
    rows: int
    """Of A operands. With two, the next tile's are loaded during all of this one."""


_NO_ROOM = _Stages(0, 0, 0)


class _Weights(NamedTuple):
    """A member's, for one chunk."""

    tiles: int
    n: int
    k: int


@dataclass(frozen=True)
class WarpSpecialisedChain(pipeline.WarpgroupRows[Chain]):
    """The consumers share the weights for each chunk of `block_n` of the body's columns."""

    @property
    def _vector(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def _width(self) -> int:
        """Of a subtile of a chunk, in which each thread has one vector."""
        return wgmma.QUAD * self._vector

    @property
    def _chunks(self) -> int:
        return ceil_divide(sizes.high(self.kernel.body.n.extent), self.block_n)

    @property
    def _tiles(self) -> scheduler.Persistent:
        return scheduler.Persistent((ceil_divide(self.kernel.body.m.extent, self._block_m),), self.arch.sms)

    @functools.cached_property
    def _middle_loads(self) -> list[Load]:
        """What the epilogues of the side and the body read from memory."""
        loads = scalars.loads(*(own.store.value for own in self.kernel.middle))
        return [load for load in loads if load.buffer < len(self.kernel.slots)]

    @functools.cached_property
    def _streams(self) -> list[Load]:
        """Those that cp.async fetches ahead, such as a residual."""
        body = self.kernel.body
        return [load for load in self._middle_loads if body.m in load.variables and _suits_cp_async(load, body.n)]

    @functools.cached_property
    def _tables(self) -> dict[Load, tuple[int, int]]:
        """The scales and biases, each with the shape that holds a subtile's in each row."""
        kernel, tables = self.kernel, dict[Load, tuple[int, int]]()
        for member in kernel.gemms:
            n, is_tail = self._weights(member).n, member is kernel.tail
            width = wgmma.QUAD * wgmma.vector_width(member, n) if is_tail else self._width
            for load in scalars.loads(member.store.value):
                is_alone = sum(other.buffer == load.buffer for own in kernel.gemms for other in own.loads) == 1
                is_vector = load.indices == (member.n,) and load.dtype is DType.FLOAT32
                if is_vector and is_alone and member.slots[load.buffer].constant:
                    tables[load] = sizes.next_power_of_two(n * (1 if is_tail else self._chunks) // width), width
        return tables

    def _weights(self, member: Contraction) -> _Weights:
        if member is self.kernel.tail:
            return _Weights(self.block_n // self._width, mma.padded(member.n.extent), self._width)
        return _Weights(ceil_divide(sizes.high(member.k.extent), block_k_of(member)), self.block_n, block_k_of(member))

    @property
    def _stage_bytes(self) -> int:
        return sum(math.prod(self._weights(own)) for own in self.kernel.gemms) * self.dtype.itemsize

    @functools.cached_property
    def _stages(self) -> _Stages:
        block_m, chunks = self._block_m, self._chunks
        all_k = sum(own.tiles * own.k for own in map(self._weights, self.kernel.middle))
        stream_bytes = block_m * self.block_n * sum(load.dtype.itemsize for load in self._streams)
        room = pipeline.stage_room(self.arch) - sum(4 * math.prod(shape) for shape in self._tables.values())
        if tail := self.kernel.tail:
            room -= self.consumers * epilogue.scratch_bytes(tail, self._weights(tail).n)
        weights = chunks, *range(min(chunks - 1, _MOST_STAGES), 1, -1)
        streams = range(min(chunks, _MOST_AHEAD), 0, -1) if self._streams else [1]
        each = self._stage_bytes, stream_bytes, block_m * all_k * self.dtype.itemsize
        choices = itertools.starmap(_Stages, itertools.product(weights, streams, (2, 1)))

        def merit(own: _Stages) -> tuple[int, ...]:
            return min(own.streams, 2), own.weights == chunks, min(own.weights, 3), own.rows, own.streams

        return max((own for own in choices if sum(map(operator.mul, own, each)) <= room), key=merit, default=_NO_ROOM)

    @property
    def _spare_registers(self) -> int:
        return pipeline.spare_registers(self.consumers, sum(self._weights(own).n for own in self.kernel.gemms))

    def fits(self) -> bool:
        return self._spare_registers >= 0 and self._stages != _NO_ROOM

    def estimate_us(self) -> float:
        """A chunk takes as long as one consumer alone, or as all of them at their busiest unit."""
        multiplying = self.mma_cycles(wgmma.M * self._stage_bytes / self.dtype.itemsize)
        ending = self.block_n * sum(len(list(scalars.walk(own.store.value))) for own in self.kernel.middle) / 2
        ending += 0.2 * wgmma.M * self.block_n * cost.activation_cycles(self.kernel.body)
        reads = 1.5 + (self._stages.weights < self._chunks) / self.consumers
        moving = self._stage_bytes / 90 * reads + 3 * self.block_n
        chunk = max(multiplying + 1.6 * ending + 700, self.consumers * max(multiplying, ending, moving))
        turns = max(sizes.typical(self._tiles.turns), 1)
        return self.roofline_us(turns * (self._chunks * chunk + 3000 / self._stages.rows), setup=1600)

    def _pipeline(self, member: Contraction) -> Pipeline:
        return Pipeline(f"weights{[own is member for own in self.kernel.gemms].index(True)}", self._stages.weights)

    def implement(self) -> Implementation:
        kernel, stages, printer = self.kernel, self._stages, RolePrinter(self.kernel, self.arch)
        for member in kernel.gemms:
            ring, (tiles, n, k) = self._pipeline(member), self._weights(member)
            printer.allocate_operand(ring.name, self.dtype, ring.stages * tiles * n, k)
            ring.allocate(printer, producers=1, consumers=self.consumers)
            if member is not kernel.tail:
                printer.allocate_operand(f"{ring.name}_a", self.dtype, stages.rows * tiles * self._block_m, k)
        for place, load in enumerate(self._streams):
            count = self.consumers * stages.streams * self.block_n // self._width
            printer.allocate(f"stream{place}", load.dtype, (count, wgmma.M, self._width))
        for load, shape in self._tables.items():
            printer.keep_table(load.buffer, load.dtype, sizes.high(load.offset) + 1, shape)
        with printer.consumers(self.consumers) as consumer:
            self._consume(printer, consumer)
        for member in kernel.gemms:
            self._produce(printer, member)
        return printer.finish(self._tiles.grid, packings={own.right.buffer: self._packing(own) for own in kernel.gemms})

    def _packing(self, member: Contraction) -> Packing:
        tiles, n, k = self._weights(member)
        if member is self.kernel.tail:
            return wgmma.packing(1, n, wgmma.vector_width(member, n), 1, self._chunks * tiles, k, self.dtype)
        return wgmma.packing(self._chunks, n, self._vector, 1, tiles, k, None)

    def _produce(self, printer: RolePrinter, member: Contraction) -> None:
        ring, (tiles, n, k) = self._pipeline(member), self._weights(member)
        weights = tma.packed_tiles(member.right, self._chunks * tiles * n, k)
        turns = self._tiles.loop(printer, once=ring.stages == self._chunks)
        with printer.producer(ring.name), turns as (turn, _), printer.loop(self._chunks) as chunk:
            position = turn * self._chunks + chunk
            barrier = ring.producer_acquire(printer, position, tiles * n * k * self.dtype.itemsize)
            for tile in range(tiles):
                row = (position % ring.stages * tiles + tile) * n
                weights.load(printer, ((chunk * tiles + tile) * n, 0), (n, k), ring.name, row, barrier)

    def _consume(self, printer: RolePrinter, consumer: Size) -> None:
        """Its cp.async groups are one for each chunk, and land in order."""
        tail, stages = self.kernel.tail, self._stages
        self._load_rows(printer, consumer, 0)
        for chunk in range(stages.streams):
            self._load_streams(printer, consumer, 0, chunk)
        with self._tiles.loop(printer) as (turn, _):
            printer.cp_async_wait(stages.streams - 1 if stages.rows > 1 else 0)
            wgmma.publish_shared(printer)
            if stages.rows > 1:
                self._load_rows(printer, consumer, turn + 1)
            if totals := [wgmma.accumulator(printer, own.arithmetic, self._weights(own).n) for own in [tail] if own]:
                wgmma.wait(printer, totals)
            with printer.loop(self._chunks) as step:
                self._chunk(printer, consumer, turn, step, totals)
            if stages.rows == 1:
                printer.synchronise()
                self._load_rows(printer, consumer, turn + 1)
                printer.cp_async_commit()
            if tail:
                epilogue.use_layout(printer, tail, n := totals[0].shape[1])
                down = printer.lanes(wgmma.M, down=True)
                rows = [self._rows(printer, consumer, turn, down)]
                stores = epilogue.VectorEpilogue(printer, tail, down, rows, 0, n, self._spare_registers + 32)
                stores.take_statistics()
                stores.finish(stores.cut(totals)[0])
        printer.cp_async_wait(0)

    def _rows(self, printer: RolePrinter, consumer: Size, turn: Size, down: Axis | None = None) -> tuple[Size, Size]:
        """Its `m` in some turn, and a margin that is negative if there is no such row."""
        tile, margin = self._tiles.tile_in(printer, turn)
        m = (tile * self.consumers + consumer) * wgmma.M + (down or printer.lanes(wgmma.M, down=True))
        return m, operands.joint_margin(margin, self.kernel.body.m.extent - 1 - m)

    def _a_tiles(self, printer: RolePrinter, member: Contraction, consumer: Size, turn: Size) -> list[str]:
        (tiles, _, k), stages, name = self._weights(member), self._stages.rows, f"{self._pipeline(member).name}_a"
        first = (consumer * stages + turn % stages) * tiles
        return [printer.shared_tile(name, (first + tile) * wgmma.M, (wgmma.M, k)) for tile in range(tiles)]

    def _load_rows(self, printer: RolePrinter, consumer: Size, turn: Size) -> None:
        for member in self.kernel.middle:
            printer.use_coalesced_layout(self.dtype, k := self._weights(member).k)
            (m, margin), lanes = self._rows(printer, consumer, turn), printer.lanes(k, down=False)
            for tile, target in enumerate(self._a_tiles(printer, member, consumer, turn)):
                here = operands.tile_at({member.m: m, member.k: tile * k + lanes}, margins={member.m: margin})
                printer.cp_async(here.load(member.left), target, (wgmma.M, k))

    def _subtiles(
        self, printer: RolePrinter, consumer: Size, turn: Size, chunk: Size
    ) -> Iterator[tuple[Size, dict[Load, str]]]:
        """Of a chunk, which may be one of the next turn's: each one's `n`, and where its streams are staged."""
        count, stages = self.block_n // self._width, self._stages.streams
        first = (consumer * stages + (turn * self._chunks + chunk) % stages) * count
        lanes = printer.lanes(self._width, down=False)
        for own in range(count):
            staged = {load: printer.at(f"stream{place}", first + own) for place, load in enumerate(self._streams)}
            yield chunk % self._chunks * self.block_n + own * self._width + lanes, staged

    def _load_streams(self, printer: RolePrinter, consumer: Size, turn: Size, chunk: Size) -> None:
        wgmma.use_vector_layout(printer, self._vector)
        body, (m, margin) = self.kernel.body, self._rows(printer, consumer, turn + chunk // self._chunks)
        for n, staged in self._subtiles(printer, consumer, turn, chunk):
            for load, target in staged.items():
                here = operands.tile_at({body.m: m, body.n: n}, margins={body.m: margin})
                printer.cp_async(here.load(load), target, (wgmma.M, self._width))
        printer.cp_async_commit()

    def _chunk(self, printer: RolePrinter, consumer: Size, turn: Size, chunk: Size, tails: Sequence[Operand]) -> None:
        kernel, is_kept = self.kernel, self._stages.weights == self._chunks
        position = chunk if is_kept else turn * self._chunks + chunk

        def issue(member: Contraction, a_tiles: Sequence[str], total: Operand) -> None:
            ring, (tiles, n, k) = self._pipeline(member), self._weights(member)
            ring.consumer_wait(printer, position)
            for tile, a in enumerate(a_tiles):
                b = printer.shared_tile(ring.name, (position % ring.stages * tiles + tile) * n, (n, k))
                wgmma.issue(printer, a, b, total, adds=tile > 0 or member is kernel.tail)

        def finish(members: Sequence[Contraction], totals: Sequence[Operand]) -> None:
            wgmma.wait(printer, totals)
            for member in () if is_kept else members:
                self._pipeline(member).consumer_release(printer, position)

        totals = [wgmma.accumulator(printer, kernel.arithmetic, self.block_n) for _ in kernel.middle]
        for member, total in zip(kernel.middle, totals, strict=True):
            issue(member, self._a_tiles(printer, member, consumer, turn), total)
        wgmma.use_vector_layout(printer, self._vector)
        (m, _), shape = self._rows(printer, consumer, turn), (wgmma.M, self._width)
        printer.cp_async_wait(self._stages.streams - 1)
        subtiles = [
            (n, {load: printer.load_shared(source, load.dtype, shape) for load, source in staged.items()})
            for n, staged in self._subtiles(printer, consumer, turn, chunk)
        ]
        # As many of the first subtile's scales and biases as there are registers for are loaded during the wgmmas.
        per_column = [load for load in self._middle_loads if kernel.body.m not in load.variables]
        for load in per_column[: (self._spare_registers + 16) // self._vector]:
            printer.scalar(operands.tile_at({kernel.body.n: subtiles[0][0]}).load(load))
        finish(kernel.middle, totals)
        results, split = [], (printer.split_columns(own, len(subtiles)) for own in totals)
        for (n, loaded), *parts in zip(subtiles, *split, strict=True):
            vectors = [wgmma.in_vectors(printer, part, self._vector) for part in parts]
            results.append(epilogue.run_middle(printer, kernel, m, n, vectors, loaded))
        if kernel.tail:
            issue(kernel.tail, [wgmma.as_a(own, tails[0].shape[1]) for own in results], tails[0])
        self._load_streams(printer, consumer, turn, chunk + self._stages.streams)
        if kernel.tail:
            finish([kernel.tail], tails)
