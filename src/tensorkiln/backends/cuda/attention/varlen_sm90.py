"""Variable-length attention for sm_90: a sequence's tiles of queries are assigned to consumers that share its keys.

Tiles and blocks are aligned with a sequence's end. Only the first block is then masked, and TMA fills its empty places
with zeros, where they would hold the values of the sequence before.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends import varlen
from tensorkiln.backends.base import Implementation
from tensorkiln.backends.cuda.attention.flash_sm90 import Consumer, WarpSpecialisedAttention, Work, outer, tensors_of
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.tile import scheduler, tma, wgmma
from tensorkiln.backends.cuda.tile.online_softmax import head_sizes
from tensorkiln.backends.cuda.tile.pipeline import OrderedBarrier, Pipeline
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.sizes import Size, ceil_divide

_MOST_STAGES = 12
_FEWEST_TURNS = 4
"""With fewer for each CTA, the sequences are shared out as finely as they can be."""


class _WorkTile(NamedTuple):
    """What a CTA works on at once: up to a tile of one sequence's queries for each consumer."""

    sequence: varlen.OneSequence
    work: Work
    """Its `turn` is the first tile's."""
    tiles: Size


def _ragged(tensor: tma.TmaTensor) -> tma.TmaTensor:
    """With its rows counted from an origin that is a coordinate too. Those before the origin are out of bounds."""
    *matrices, rows, columns = tensor.extents
    rows = sizes.on_host(rows)
    return tma.TmaTensor(tensor.start, (*matrices, rows, rows, columns), (*tensor.strides, tensor.strides[-1]))


@dataclass(frozen=True)
class VarlenAttention(WarpSpecialisedAttention):
    """Tiles are assigned round-robin across sequences, so no consumer idles because a sequence is short."""

    @property
    def _order(self) -> OrderedBarrier:
        return OrderedBarrier(1)

    @property
    def _last_pieces(self) -> list[tuple[int, int]]:
        return []

    @property
    def _tiles(self) -> scheduler.Persistent:
        """Of sequences, shares of their work tiles, and heads. A sequence's shares run together, and find it in L2."""
        count, heads = varlen.sequence_count(self.kernel), self.kernel.batch.extent
        is_many = sizes.typical(count * heads) >= _FEWEST_TURNS * self.arch.sms
        shares = varlen.expected_tiles(self.kernel, self._block_m * (1 + is_many))
        return scheduler.Persistent((count, shares, heads), self.arch.sms)

    @functools.cached_property
    def _pipelines(self) -> dict[str, Pipeline]:
        """Each stage of the queries belongs to one consumer."""
        room, query_bytes, step_bytes = self._stage_bytes
        stages_each = 2 if 2 * query_bytes + 3 * step_bytes <= room else 1
        steps = min((room - stages_each * query_bytes) // step_bytes, _MOST_STAGES)
        return {"queries": Pipeline("queries", stages_each * self.consumers)} | self._step_pipelines(steps)

    def fits(self) -> bool:
        """Wider blocks hold more empty places, and were slower on an H200."""
        return self.block_n <= wgmma.M and super().fits()

    @property
    def _typical_work(self) -> tuple[float, float]:
        tiles = sizes.typical(self.kernel.batch.extent) * varlen.typical_tiles(self.kernel, wgmma.M)
        busy = min(sizes.typical(self._tiles.tiles), self.arch.sms) * self.consumers
        return math.ceil(tiles / busy), scheduler.mean_key_blocks(self.kernel, wgmma.M, self.block_n)

    def implement(self) -> Implementation:
        printer, ring = RolePrinter(self.kernel, self.arch), self._pipelines["queries"]
        tensors = tensors_of(self.kernel)
        box = wgmma.M, head_sizes(self.kernel)[0]
        printer.allocate_operand("queries", self.dtype, ring.stages * box[0], box[1])
        ring.allocate(printer, 1, consumers=1)
        self._allocate_steps(printer)
        with printer.consumers(self.consumers) as consumer, self._each_work_tile(printer) as work_tile:
            self._consume(printer, consumer, work_tile)
        with (
            printer.producer("queries"),
            self._each_work_tile(printer) as (own, work, tiles),
            printer.loop(tiles) as tile,
        ):
            barrier = ring.producer_acquire(printer, work.turn + tile, math.prod(box) * self.dtype.itemsize)
            row = work.first_query + tile * wgmma.M - own.queries.lead
            corner = (*outer(tensors["queries"], work.batch), own.queries.start, row, 0)
            stage = (work.turn + tile) % ring.stages
            _ragged(tensors["queries"]).load(printer, corner, box, "queries", stage * wgmma.M, barrier)
        for name in ("keys", "values"):
            with printer.producer(name), self._each_work_tile(printer) as (own, work, _):
                matrix, first = (*outer(tensors[name], work.batch), own.keys.start), work.first_key - own.keys.lead
                self._load_steps(printer, name, _ragged(tensors[name]), matrix, work._replace(first_key=first))
        return printer.finish(self._tiles.grid)

    def _consume(self, printer: RolePrinter, consumer: Size, work_tile: _WorkTile) -> None:
        """It passes over the blocks of keys that only the others' queries see: all, if it is assigned no tile."""
        kernel, work = work_tile.sequence.kernel, work_tile.work

        def pass_over(first: Size, stop: Size) -> None:
            rings = dict.fromkeys(self._pipelines[name] for name in ("keys", "values"))
            with printer.loop(stop - first) as step:
                for ring in rings:
                    ring.consumer_wait(printer, work.position + first + step)
                printer.synchronise()  # A warp that lags must see this phase before the stage is filled again.
                for ring in rings:
                    ring.consumer_release(printer, work.position + first + step)

        tile = _known(printer, (consumer - work.turn) % self.consumers)
        own = work._replace(turn=work.turn + tile, first_query=work.first_query + tile * wgmma.M)
        with printer.if_negative(work_tile.tiles - 1 - tile):
            pass_over(0, work.steps)
        with printer.if_negative(tile - work_tile.tiles):
            if is_banded := kernel.key_range is not None and self.consumers > 1:
                seen = kernel.keys_for(work.batch, own.first_query, wgmma.M)
                start, stop = (sizes.maximum(end - work.first_key, 0) for end in seen)
                before = _known(printer, sizes.minimum(start // self.block_n, work.steps - 1))
                through = sizes.clamp(ceil_divide(stop, self.block_n), 0, work.steps)
                steps = 1 + _known(printer, through - before - 1)
                pass_over(0, before)
                own = own._replace(
                    first_key=work.first_key + before * self.block_n, steps=steps, position=work.position + before
                )
            slot = own.turn % self._pipelines["queries"].stages
            Consumer(self, kernel, printer, consumer, own, slot).run()
            if is_banded:
                pass_over(before + steps, work.steps)

    @contextlib.contextmanager
    def _each_work_tile(self, printer: RolePrinter) -> Iterator[_WorkTile]:
        """Each role counts the tiles and the steps that have been taken, as far as two laps of their pipelines."""
        laps = [2 * self._pipelines[name].stages for name in ("queries", "keys")]
        counters, shares = [printer.variable(0, DType.INT32, ()) for _ in laps], self._tiles.counts[-2]
        with self._each_share(printer) as (number, share, batch):
            own = varlen.one_sequence(self.kernel, number, (wgmma.M, self.block_n))
            with printer.loop(varlen.turns(own.kernel, self._block_m, share, shares)) as turn:
                # It is looked up again, or LLVM would hoist a mask's predicates out of a loop that seldom repeats.
                again = printer.index(printer.size32(number), self._tiles.counts[0])
                own = varlen.one_sequence(self.kernel, again, (wgmma.M, self.block_n))
                m_block = _known(printer, sizes.minimum(share + turn * shares, sizes.high(self._m_tiles)))
                first, steps = scheduler.key_blocks(own.kernel, batch, m_block, self._block_m, self.block_n)
                steps = 1 + _known(printer, steps - 1)
                left = own.kernel.m.extent // wgmma.M - m_block * self.consumers
                tiles = 1 + _known(printer, sizes.minimum(left, self.consumers) - 1)
                assigned, position = (printer.index(*pair) for pair in zip(counters, laps, strict=True))
                yield _WorkTile(own, Work(assigned, batch, m_block * self._block_m, first, steps, position), tiles)
                for counter, taken, lap in zip(counters, (assigned + tiles, position + steps), laps, strict=True):
                    printer.write(f"{counter} = {printer.size32(taken % lap)}")

    @contextlib.contextmanager
    def _each_share(self, printer: RolePrinter) -> Iterator[sizes.Shape]:
        """The longest sequences come first, so the CTAs take them to and fro."""
        tiles, cta = self._tiles, self._tiles.cta(printer)
        with printer.loop(tiles.turns) as turn:
            place = cta + turn % 2 * (tiles.ctas - 1 - 2 * cta)
            number = turn * tiles.ctas + _known(printer, place)
            with printer.if_negative(number - tiles.tiles):
                yield sizes.split_index(printer.index(printer.size32(number), tiles.tiles, "tile"), tiles.counts)


def _known(printer: RolePrinter, size: Size) -> Size:
    """Computed here, once, and no less than 0."""
    size = sizes.maximum(size, 0)
    return size if isinstance(size, int) else printer.index(printer.size32(size), sizes.high(size) + 1)
