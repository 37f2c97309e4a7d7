"""Finding the keys that causal, sliding-window and padding masks hide, so that attention kernels can skip them."""

from __future__ import annotations

import functools
import math
from typing import TypeAlias

from tensorkiln.constants.nodes import unguarded
from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import reductions, views
from tensorkiln.ir.ranges import constant_range, value_range
from tensorkiln.ir.sizes import Axis, Size
from tensorkiln.passes.graph.attention import MILDEST_FILL, score_values
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.graph.score_regions import Region, number_in
from tensorkiln.passes.graph.simplify import share_equal_values
from tensorkiln.passes.target_info import TargetInfo

_NEGLIGIBLE_BY = 5000
_FEWEST_MEASURED_KEYS = 256
"""With fewer, skipping some saves less than it costs to find out which."""
_FEWEST_SHARING_HEADS = 2

Band: TypeAlias = "tuple[Size | None, Size | None]"
"""Its first and last diagonals, as for a `Region`."""


def simplify_masks(graph: Graph, target_info: TargetInfo) -> Graph:
    return share_equal_values(rewrite(graph, (bound_keys,), target_info))


def bound_keys(attention: Value, _: RewriteContext) -> Value | None:
    """The scores become `where(bounds, inside, -inf)`, where the bounds are linear in the query and the key.

    A key that is masked by a finite number has no weight either, unless its whole row is masked, or the row's dot
    products differ by thousands. The second is taken not to happen. Where data decide the first, or which keys are
    masked at all, the bounds are measured in each run, for each entry of the batch.
    """
    if not isinstance(attention.primitive, primitives.Attention) or attention.primitive.sequences:
        return None
    scores, values = attention.operands
    if _is_bounded(scores):
        return None
    whole = Region(scores)
    first, last = band_of(scores, whole)
    if any(value.dtype is DType.BOOL for value in score_values(scores)):
        result = whole.scores  # The dot products themselves may decide what is masked.
    elif first is None and last is None:
        result = _with_measured_bounds(scores, whole.scores)
    else:
        result = _with_band(scores, (first, last))
    return attention.with_operands([views.expand(result, scores.shape), values]) if score_values(result) else None


def band_of(scores: Value, whole: Region) -> Band:
    """Outside it, every score is masked."""
    edges = sorted(whole.edges, key=sizes.typical) if scores.shape[-1] != 1 else []
    last = next((edge for edge in edges if is_masked(Region(scores, edge + 1, None).scores)), None)
    first = next((edge + 1 for edge in reversed(edges) if is_masked(Region(scores, None, edge).scores)), None)
    return first, last


def _is_bounded(scores: Value) -> bool:
    """Whether it has that form already, as where a model gives the lengths of its keys."""
    mask = scores.operands[0].primitive if scores.primitive == primitives.Elementwise(Function.WHERE) else None
    return isinstance(mask, primitives.Reindex) and bool(mask.lookups) and not mask.index


def is_masked(scores: Value) -> bool:
    if (number := number_in(scores)) is not None:
        return number <= MILDEST_FILL
    match scores.primitive:
        case primitives.Elementwise(Function.ADD | Function.CAST):
            return any(map(is_masked, scores.operands))
        case primitives.Elementwise(Function.WHERE | Function.MAXIMUM):
            return all(map(is_masked, scores.operands[-2:]))
    return False


def _with_band(scores: Value, band: Band) -> Value:
    """For a causal mask or a sliding window. A row that may be wholly masked by a finite number widens the band."""
    (first, last), (queries, keys) = band, scores.shape[-2:]
    sides: list[Band] = [] if first is None else [(None, first - 1)]
    sides += [] if last is None else [(last + 1, None)]
    (inside, *beside), (bias, *fills) = (
        [Region(scores, *own, with_dots=with_dots).scores for own in (band, *sides)] for with_dots in (True, False)
    )
    margins = _margins(scores, band)
    if all(map(sizes.is_nonnegative, margins)):  # As for the one query of a decoding step.
        return inside
    within, fill = views.where_all_hold(scores, margins), functools.reduce(op.maximum, fills)
    overlaps = [] if first is None else [keys - queries - first]
    overlaps += [] if last is None else [last, last - (last if first is None else first)]
    always_leads = all(map(sizes.is_nonnegative, overlaps)) and _bounds(bias)[0] - _bounds(fill)[1] > _NEGLIGIBLE_BY
    if always_leads or all(number_in(own) == -math.inf for own in beside):
        return op.where(within, inside, -math.inf)
    if len(sides) > 1:
        is_before = views.where_all_hold(scores, _margins(scores, (None, last)))
        beside, fill = [op.where(is_before, *beside)], op.where(is_before, *fills)
    result = op.where(within, inside, beside[0])
    if sizes.typical(keys) < _FEWEST_MEASURED_KEYS:
        return result
    overhang = Axis("lookup0", queries + keys)
    beyond = _positions(scores, -functools.reduce(sizes.minimum, margins))
    furthest = reductions.largest(op.where(_needed(op.where(within, bias, fill)), beyond, 0), [-1])
    widened = views.where_all_hold(
        scores, [own + overhang for own in margins], {overhang: reductions.largest(furthest, [-2])}
    )
    return op.where(widened, result, -math.inf)


def _with_measured_bounds(scores: Value, result: Value) -> Value:
    """For padding, the unused end of a cache, or a mask that is an input, if heads share it."""
    bias, (queries, keys) = Region(scores, with_dots=False).scores, scores.shape[-2:]
    heads = sizes.typical(sizes.product(scores.shape[:-2])) // max(sizes.typical(sizes.product(bias.shape[:-2])), 1)
    with unguarded():
        may_mask = bias.shape[-1] != 1 and bias.array is None and _bounds(bias)[0] <= MILDEST_FILL
    if not may_mask or heads < _FEWEST_SHARING_HEADS or sizes.typical(keys) < _FEWEST_MEASURED_KEYS:
        return result
    query, key = scores.axes[-2:]
    unused = _least(op.where(_needed(bias), _positions(scores, keys - 1 - key), sizes.high(keys)), -1)
    at_the_end, above_the_diagonal = (Axis(f"lookup{place}", queries + keys) for place in range(2))
    margins, lookups = [keys - 1 - key - at_the_end], {at_the_end: _least(unused, -2)}
    if bias.shape[-2] != 1:
        margins.append(keys - 1 - key + query - above_the_diagonal)
        lookups[above_the_diagonal] = _least(op.add(unused, _positions(scores, query)), -2)
    return op.where(views.where_all_hold(scores, margins, lookups), result, -math.inf)


def _needed(bias: Value) -> Value:
    """Where a score's weight may be more than zero."""
    return op.less(-_NEGLIGIBLE_BY, op.subtract(bias, reductions.largest(bias, [-1])))


def _least(source: Value, axis: int) -> Value:
    return reductions.reduce(Function.MINIMUM, source, [axis])


def _positions(scores: Value, size: Size) -> Value:
    """The tensor of an expression of the query and the key."""
    shape = tuple(
        axis.extent if isinstance(axis, Axis) and axis in sizes.variables(size) else 1 for axis in scores.axes
    )
    return Value(primitives.Iota(size), (), DType.INT32, shape)


def _margins(scores: Value, band: Band) -> list[Size]:
    (first, last), (query, key) = band, scores.axes[-2:]
    after = [] if first is None else [key - query - first]
    return after if last is None else [*after, query + last - key]


def _bounds(value: Value) -> tuple[float, float]:
    return value_range(value) if value.array is None else constant_range(value.array)
