"""Sequences that are laid end to end, with cumulative lengths [batch + 1] that say where each starts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, reductions, sorting, views
from tensorkiln.ir.sizes import Axis, Size

_FEWEST_SORTED_TOKENS, _SHORTEST_SORTED_SEQUENCES = 8192, 64


class Tokens(NamedTuple):
    """For each token: its sequence, its place there, and that one's length."""

    owners: Value
    places: Value
    lengths: Value


def boundaries(lengths: Value | None) -> Value:
    if lengths is None or lengths.rank != 1 or not lengths.dtype.is_integer:
        raise ModelError("packed sequences need cumulative lengths, as integers [batch + 1]")
    return op.cast(lengths, DType.INT32)


def tokens(count: Size, lengths: Value | None) -> Tokens:
    """Those after the last sequence have a length of 0 or less."""
    ends, numbers = boundaries(lengths), op.cast(core.positions((count,), 0), DType.INT32)
    owners = op.subtract(indexing.search(ends, op.add(numbers, 1)), 1)
    first, stop = views.take(ends, owners, 0), views.take(ends, op.add(owners, 1), 0)
    return Tokens(owners, op.subtract(numbers, first), op.subtract(stop, first))


def masked(scores: Value, starts: Value, stops: Value, sequences: primitives.Sequences) -> tuple[Value, Value]:
    """The scores and their softmax, where each query sees only a run of keys. Neither end of the runs may fall.

    A sequence is a run of queries that have the same start.
    Kernels skip the other keys, so the cost is that of each sequence by itself.
    """
    key, (start, stop) = scores.axes[-1], (Axis(f"lookup{place}", scores.shape[-1] + 1) for place in range(2))
    column = (*[1] * (scores.rank - 2), scores.shape[-2], 1)
    starts, stops = (
        core.make(primitives.Copy(), [views.reshape(own, column)], own.dtype, column) for own in (starts, stops)
    )
    visible = views.where_all_hold(scores, [key - start, stop - 1 - key], {start: starts, stop: stops})
    assert isinstance(visible.primitive, primitives.Reindex)
    visible = dataclasses.replace(visible, primitive=dataclasses.replace(visible.primitive, sequences=sequences))
    scores = op.where(visible, scores, -math.inf)
    return scores, op.where(op.less_equal(stops, starts), 0, reductions.softmax(scores, [scores.rank - 1]))


def weighed(weights: Value, values: Value, starts: Value, stops: Value) -> Value:
    """Their product, where each row has weights only for a run of the values. A NaN or an infinity spoils no other."""
    is_finite, axis = op.equal(op.subtract(values, values), 0), values.rank - 2
    flags = views.pad(op.cast(op.invert(is_finite), DType.INT32), [*[0] * axis, 1, 0], [0] * values.rank)
    before, through = (views.take(reductions.scan(Function.ADD, flags, axis), own, axis) for own in (starts, stops))
    return op.where(op.less(before, through), math.nan, linear.matmul(weights, op.where(is_finite, values, 0)))


def spans(ends: Sequence[Value], queries: Size) -> Value:
    """Attention's table of sequences, from the starts and stops of their queries and of their keys.

    Where there is much work, the longest come first, so that processors which take them in turn get even shares.
    """
    table = op.cast(views.stack(ends, 1), DType.INT32)
    if (
        sizes.typical(queries) >= max(_FEWEST_SORTED_TOKENS, _SHORTEST_SORTED_SEQUENCES * sizes.typical(table.shape[0]))
        and table.shape[0] != 1
    ):
        order = sorting.sorted_places(op.subtract(ends[3], ends[2]), 0, table.shape[0], descending=True)
        table = views.take(table, order, 0)
    return core.stored(table)


def spans_of_mask(visible: Value, count: Size) -> Value:
    """For the selection that `masked` makes. Any tokens before that many sequences, or after them, make two more."""
    starts, stops = map(views.flatten, visible.operands[1:])
    queries, (row,), count = starts.shape[0], starts.axes, count + 2
    before = views.reindex(starts, starts.shape, [sizes.maximum(row - 1, 0)])
    owners = reductions.scan(Function.ADD, op.cast(op.less(before, starts), DType.INT32), 0)
    borders = core.stored(indexing.search(owners, op.cast(core.positions((count + 1,), 0), DType.INT32)))
    first, stop = (views.narrow(borders, 0, at, count) for at in (0, 1))
    return spans([first, stop, views.take(starts, first, 0), views.take(stops, op.subtract(stop, 1), 0)], queries)
