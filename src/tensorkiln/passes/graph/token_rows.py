"""The tables of a packed batch, which the device works out from the padding mask in each run."""

from __future__ import annotations

import functools

from tensorkiln.dtypes import DType
from tensorkiln.ir import control, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import ModelGraph, Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, packed_sequences, reductions, views
from tensorkiln.ir.row_independence import next_symbol_number
from tensorkiln.ir.sizes import Size
from tensorkiln.ir.tokens import Role, Tokens
from tensorkiln.passes.graph.attention_masks import Band
from tensorkiln.passes.target_info import TargetInfo

WHOLE: Band = (None, None)


def row_count(graph: ModelGraph, mask: Value, target_info: TargetInfo) -> sizes.Symbol:
    """Tactics are chosen for one sequence that is full, and others that are half full."""
    number, most = next_symbol_number(graph), sizes.product(mask.shape)
    count = sizes.DeviceSize(number, "tokens", (most + mask.shape[1]) // 2, most)
    return count if target_info.has_device_sizes else sizes.Unknown(number, count.label, 1, count.typical, count.high)


class Rows:
    """The tokens that are kept, in order: the real ones, and those at the `ends` of each sequence.

    There is always a row, so that no kernel has an empty grid.
    """

    def __init__(self, tokens: Tokens, ends: set[Size], count: sizes.Symbol) -> None:
        self._mask, self._ends, self._layers = tokens.mask, ends, core.layers()
        self.count, self.is_real = count, tokens.is_real()
        positions, most = core.positions(self._mask.shape, 1), sizes.product(self._mask.shape)
        at_ends = (op.equal(positions, core.size_scalar(end)) for end in sorted(ends, key=sizes.high))
        self.is_kept = functools.reduce(op.either, at_ends, self.is_real)
        flags = views.pad(views.flatten(op.cast(self.is_kept, DType.INT32)), [1], [0])
        self._totals = reductions.scan(Function.ADD, flags, 0)
        total = op.maximum(views.narrow(self._totals, 0, most, 1), 1)
        core.perform(control.Read((), (count,), ""), [op.cast(total, DType.INT64)])
        wanted = op.cast(core.iota(axes_of([count])[0] + 1, (count,)), DType.INT32)
        self.sources = core.stored(indexing.search(views.narrow(self._totals, 0, 1, most), wanted))
        """For each row, its token's place in the flattened mask."""
        length = core.size_scalar(self._mask.shape[1], DType.INT32)
        digits = op.divide(self.sources, length), op.remainder(self.sources, length)
        self.roles = dict(zip(Role, map(core.stored, digits), strict=True))
        """For each row, its token's sequence and position."""
        self.places = self._kept_before(self._mask.axes[1])
        """For each token that is kept, its row."""
        self._ranges: dict[Band, list[Value]] = {}
        self._spans: dict[bool, Value] = {}

    def key_range(self, band: Band) -> list[Value]:
        """For each row, the start and stop of the real tokens that it sees."""
        if band not in self._ranges:
            with core.building(*self._layers):
                flat = map(views.flatten, self._seen(band))
                self._ranges[band] = [core.stored(views.take(own, self.sources, 0)) for own in flat]
        return self._ranges[band]

    def spans(self, band: Band) -> Value:
        """For each sequence, the start and stop of its rows, and of those that they may see."""
        if (is_whole := band == WHOLE) not in self._spans:
            with core.building(*self._layers):
                rows = [self._kept_before(0), self._kept_before(self._mask.shape[1])]
                ends = [views.select(own, 1, 0) for own in (*rows, *(self._seen(band) if is_whole else rows))]
                self._spans[is_whole] = packed_sequences.spans(ends, self.count)
        return self._spans[is_whole]

    def or_empty(self, flags: Value) -> Value:
        """True also throughout the sequences that have no real token."""
        return op.either(flags, op.equal(reductions.largest(op.cast(self.is_real, DType.INT32), [1]), 0))

    def _kept_before(self, position: Size) -> Value:
        """For each token, the number of rows before a position of its sequence."""
        return views.reindex(self._totals, self._mask.shape, [self._mask.axes[0] * self._mask.shape[1] + position])

    def _seen(self, band: Band) -> list[Value]:
        """A token that sees no real one sees itself, or with no band all the rows of its sequence."""
        (first, last), length, position = band, self._mask.shape[1], self._mask.axes[1]
        start = self._kept_before(0 if first is None else sizes.clamp(position + first, 0, length))
        stop = self._kept_before(length if last is None else sizes.clamp(position + last + 1, 0, length))
        instead = (start, stop) if band == WHOLE else (self.places, op.add(self.places, 1))
        if 0 in self._ends:
            start = op.where(views.narrow(self.is_real, 1, 0, 1), start, op.maximum(start, self._kept_before(1)))
        if length - 1 in self._ends:
            is_real = views.narrow(self.is_real, 1, length - 1, 1)
            stop = op.where(is_real, stop, op.minimum(stop, self._kept_before(length - 1)))
        sees_any = op.less(start, stop)
        return [op.where(sees_any, start, instead[0]), op.where(sees_any, stop, instead[1])]
