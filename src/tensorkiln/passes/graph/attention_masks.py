"""Finding the band of diagonals that a causal or sliding-window mask leaves, so that kernels skip the other keys."""

from __future__ import annotations

import functools
import math

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, reductions, views
from tensorkiln.ir.ranges import value_range
from tensorkiln.ir.sizes import Size
from tensorkiln.passes.graph.attention import score_values
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.graph.score_regions import Region, number_in
from tensorkiln.passes.graph.simplify import share_equal_values
from tensorkiln.passes.target_info import TargetInfo

_MILDEST_FILL = -9000
"""Models mask with -10000 or less, which bfloat16 rounds up."""
_NEGLIGIBLE_BY = 5000
_FEWEST_KEYS_TO_TEST = 256
"""With fewer, skipping some saves less than it costs to find out whether they may be."""


def simplify_masks(graph: Graph, target_info: TargetInfo) -> Graph:
    return share_equal_values(rewrite(graph, (restrict_to_band,), target_info))


def restrict_to_band(attention: Value, _: RewriteContext) -> Value | None:
    """The scores become `where(band, inside, -inf)`, with no test of the band left inside.

    A key that is masked by a finite number has no weight either, unless its whole row is masked, or the row's dot
    products differ by thousands. The second is taken not to happen. If the first may, it is tested for in each run,
    and a batch entry that has such a row keeps all its scores.
    """
    if not isinstance(attention.primitive, primitives.Attention):
        return None
    scores, values = attention.operands
    whole = Region(scores)
    edges = sorted(whole.edges, key=sizes.typical) if scores.shape[-1] != 1 else []
    last = next((edge for edge in edges if _is_masked(Region(scores, edge + 1, None).scores)), None)
    first = next((edge + 1 for edge in reversed(edges) if _is_masked(Region(scores, None, edge).scores)), None)
    result = whole.scores if first is None and last is None else _banded(scores, whole.scores, first, last)
    return attention.with_operands([views.expand(result, scores.shape), values]) if score_values(result) else None


def _is_masked(scores: Value) -> bool:
    if (number := number_in(scores)) is not None:
        return number <= _MILDEST_FILL
    match scores.primitive:
        case primitives.Elementwise(Function.ADD | Function.CAST):
            return any(map(_is_masked, scores.operands))
        case primitives.Elementwise(Function.WHERE | Function.MAXIMUM):
            return all(map(_is_masked, scores.operands[-2:]))
    return False


def _banded(scores: Value, whole: Value, first: Size | None, last: Size | None) -> Value:
    inside, band = Region(scores, first, last).scores, _band(scores, first, last)
    if not score_values(inside):
        return whole
    sides: list[tuple[Size | None, Size | None]] = [] if first is None else [(None, first - 1)]
    sides += [] if last is None else [(last + 1, None)]
    beside = [Region(scores, *side).scores for side in sides]
    outside = op.where(_band(scores, None, last), *beside) if len(beside) > 1 else beside[0]
    if all(number_in(own) == -math.inf for own in beside):
        return op.where(band, inside, -math.inf)
    if any(value.dtype is DType.BOOL for value in score_values(whole)):
        return whole
    bias, *fills = (Region(scores, *own, with_dots=False).scores for own in ((first, last), *sides))
    fill = functools.reduce(op.maximum, fills)
    if _meets_every_row(scores, first, last) and _bounds(bias)[0] - _bounds(fill)[1] > _NEGLIGIBLE_BY:
        return op.where(band, inside, -math.inf)
    if sizes.typical(scores.shape[-1]) >= _FEWEST_KEYS_TO_TEST:
        seen, hidden = (op.widen(reductions.largest(own, [-1])) for own in (op.where(band, bias, -math.inf), fill))
        has_masked_row = reductions.largest(op.invert(op.less(_NEGLIGIBLE_BY, op.subtract(seen, hidden))), [-2])
        outside = op.where(has_masked_row, outside, -math.inf)
    return op.where(band, inside, outside)


def _band(scores: Value, first: Size | None, last: Size | None) -> Value:
    """It is not folded, so that it becomes conditions on a kernel's indices."""
    query, key = scores.axes[-2:]
    after = [] if first is None else [key - query - first]
    conditions = scalars.unproved(after if last is None else [*after, query + last - key])
    shape = (*[1] * (scores.rank - 2), *scores.shape[-2:])
    return Value(primitives.Reindex((), conditions), (core.constant(True),), DType.BOOL, shape)


def _meets_every_row(scores: Value, first: Size | None, last: Size | None) -> bool:
    queries, keys = scores.shape[-2:]
    margins = [] if first is None else [keys - queries - first]
    margins += [] if last is None else [last, last - (last if first is None else first)]
    return all(map(sizes.is_nonnegative, margins))


def _bounds(value: Value) -> tuple[float, float]:
    return value_range(value) if value.array is None else (float(value.array.min()), float(value.array.max()))
