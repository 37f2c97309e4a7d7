"""Recognising attention: a matmul, any elementwise work on it, a softmax, and a second matmul.

It is found among primitives, so it does not matter how an exporter spelled the softmax, the mask or the heads.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value, binding, ordered
from tensorkiln.ir.ops import arithmetic, packed_sequences, reductions, views
from tensorkiln.ir.ops.packing import packed_source
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.target_info import TargetInfo

MILDEST_FILL = -9000
"""Models mask with -10000 or less, which bfloat16 rounds up."""
_LARGEST_HEAD = 512
_LONGEST_SCORE = 32


def recognise_attention(graph: Graph, target_info: TargetInfo) -> Graph:
    return rewrite(graph, (fuse_attention,), target_info)


def score_values(scores: Value) -> list[Value]:
    """The work from the dot products up to an attention's operand, in order. Nothing else uses it."""
    found: dict[Value, None] = {}
    for value in ordered([scores], stop=lambda value: isinstance(value.primitive, primitives.Anchor)):
        if isinstance(value.primitive, primitives.Scores) or not found.keys().isdisjoint(value.operands):
            found[value] = None
    return list(found)


@dataclasses.dataclass
class _Weights:
    """A softmax along rows, and what has been done to it since."""

    scores: Value
    views: list[Value]
    dropped_rows: list[Value]
    """Conditions with one element a row, where it is replaced by zeros."""
    zeroes_undefined_rows: bool
    layers: list[str]


def fuse_attention(value: Value, context: RewriteContext) -> Value | None:
    """Changes rounding: the weights are rounded for the second matmul before they are normalised, not after."""
    if not isinstance(value.primitive, primitives.MatMul) or value.dtype.computed_as is not DType.FLOAT32:
        return None
    weights, values = _as_weights(value.operands[0], context), value.operands[1]
    if weights is None or sizes.low(weights.scores.shape[-1]) < 1 or 0 in value.shape:
        return None
    scores = weights.scores
    for view in reversed(weights.views):
        scores = dataclasses.replace(view, operands=(scores,), dtype=scores.dtype)
    matmul = _first_matmul(scores)
    if matmul is None or (shared := _shared_arithmetic(matmul, value, context)) is None:
        return None
    if not all(
        isinstance(size, int) and 0 < size <= _LARGEST_HEAD for size in (matmul.operands[0].shape[-1], values.shape[-1])
    ):
        return None
    scores, values = _with_scores(scores, matmul, shared, context), _unwidened(values, shared.operands)
    layers = tuple(dict.fromkeys((*matmul.layers, *weights.layers, *value.layers)))
    mask = scores.operands[0].primitive if _is(scores, Function.WHERE) else None
    sequences = mask.sequences if isinstance(mask, primitives.Reindex) else None
    attention = primitives.Attention(shared, weights.zeroes_undefined_rows, sequences)
    spans = [packed_sequences.spans_of_mask(scores.operands[0], sequences.count)] if sequences else []
    result = Value(attention, (scores, values, *spans), value.dtype, value.shape, layers)
    for condition in weights.dropped_rows:
        result = arithmetic.where(condition, 0, result)
    return result


def _shared_arithmetic(first: Value, second: Value, context: RewriteContext) -> primitives.Arithmetic | None:
    """That of both matmuls; or of one, if the other only has a wider type because its data have been cast to that."""
    assert isinstance(first.primitive, primitives.MatMul)
    assert isinstance(second.primitive, primitives.MatMul)
    one, other = first.primitive.arithmetic, second.primitive.arithmetic
    if one == other:
        return one
    queries_and_keys = [_without_factors(operand, context)[0] for operand in first.operands]
    for own, wider, data in ((one, second, second.operands[1:]), (other, first, queries_and_keys)):
        is_free = own.operands.is_half and context.target_info.chosen_type(wider.layers) is None
        if is_free and all(_unwidened(item, own.operands).dtype is own.operands for item in data):
            return own
    return None


def _is(value: Value, function: Function) -> bool:
    return value.primitive == primitives.Elementwise(function)


def _is_always(value: Value, number: float) -> bool:
    return value.array is not None and value.array.size == 1 and value.array.item() == number


def _reduces_rows(value: Value, function: Function, source: Value) -> bool:
    return value.primitive == primitives.Reduce(function, (source.rank - 1,)) and value.operands[0] is source


def _keeps_matrices(value: Value) -> bool:
    """Whether it is a view that only renumbers the batch."""
    view = value.primitive
    if not isinstance(view, primitives.Reindex) or not _is_plain_view(value) or min(value.rank, len(view.index)) < 2:
        return False
    own = {axis for axis in value.axes[-2:] if isinstance(axis, sizes.Axis)}
    moved = any(own & sizes.variables(position) for position in view.index[:-2])
    return not moved and view.index[-2:] == value.axes[-2:] and value.operands[0].shape[-2:] == value.shape[-2:]


def _as_weights(value: Value, context: RewriteContext) -> _Weights | None:
    found = _Weights(value, [], [], False, [])
    expected_uses = 1
    # Weights that something else uses have to be stored anyway.
    while context.uses(value) <= expected_uses:
        found.layers[:0], expected_uses = value.layers, 1
        if _is(value, Function.DIVIDE):
            scores = _softmax_operand(value)
            return None if scores is None else dataclasses.replace(found, scores=scores)
        if _keeps_matrices(value):
            found.views.append(value)
        elif _is(value, Function.WHERE) and _is_always(value.operands[1], 0) and value.operands[2].shape == value.shape:
            condition = value.operands[0]
            if _tests_for_nan(condition, value.operands[2]) and context.is_exclusive(condition):
                found.zeroes_undefined_rows, expected_uses = True, 2
                found.layers[:0] = condition.layers
            elif condition.shape[-1] == 1 or _masks_scores(condition, value.operands[2]):
                rows = reductions.reduce(Function.MINIMUM, condition, [-1])
                found.dropped_rows.append(functools.reduce(_rows_through, reversed(found.views), rows))
            else:
                return None
        elif not (_is(value, Function.CAST) and value.operands[0].dtype.computed_as is DType.FLOAT32):
            return None
        value = value.operands[-1]
    return None


def _masks_scores(condition: Value, weights: Value) -> bool:
    """Whether they are a softmax whose scores it has masked, so that zeroing them changes only wholly masked rows.

    As for any mask of finite numbers, a row's dot products are taken not to differ by thousands.
    """
    weights = _uncast(weights)
    scores = _softmax_operand(weights) if _is(weights, Function.DIVIDE) else None
    if scores is None or not _is(scores := _uncast(scores), Function.WHERE) or scores.operands[0] is not condition:
        return False
    fill = scores.operands[1].array
    return fill is not None and fill.size == 1 and fill.item() <= MILDEST_FILL


def _uncast(value: Value) -> Value:
    return _uncast(value.operands[0]) if _is(value, Function.CAST) and value.operands[0].dtype.is_float else value


def _rows_through(rows: Value, view: Value) -> Value:
    """One element for each row of a view that keeps matrices, from one for each row of its source."""
    assert isinstance(view.primitive, primitives.Reindex)
    return views.reindex(rows, (*view.shape[:-1], 1), views.broadcast_index(rows.shape, view.primitive.index))


def _tests_for_nan(condition: Value, source: Value) -> bool:
    if not _is(condition, Function.XOR) or not _is_always(condition.operands[1], True):
        return False
    return _is(condition.operands[0], Function.EQUAL) and condition.operands[0].operands == (source, source)


def _softmax_operand(quotient: Value) -> Value | None:
    exponentials, denominator = quotient.operands
    if not _is(exponentials, Function.EXP) or not _reduces_rows(denominator, Function.ADD, exponentials):
        return None
    (shifted,) = exponentials.operands
    if not _is(shifted, Function.SUBTRACT):
        return None
    scores, largest = shifted.operands
    return scores if _reduces_rows(largest, Function.MAXIMUM, scores) else None


def _first_matmul(scores: Value) -> Value | None:
    """The nearest matmul that each score is made from one element of, at its own row and column."""
    indices: dict[Value, set[sizes.Shape]] = {}
    pending = [(scores, scores.axes)]
    for value, index in itertools.islice(pending, 4 * _LONGEST_SCORE):
        if value.shape[-2:] != scores.shape[-2:] or index in indices.setdefault(value, set()):
            continue
        indices[value].add(index)
        if _keeps_matrices(value):
            assert isinstance(value.primitive, primitives.Reindex)
            moved = (sizes.substitute(position, binding(value.axes, index)) for position in value.primitive.index)
            pending.append((value.operands[0], tuple(map(sizes.recombine, moved))))
        elif isinstance(value.primitive, primitives.Elementwise):
            pending += [(operand, views.broadcast_index(operand.shape, index)) for operand in value.operands]
    matmuls = [value for value in indices if isinstance(value.primitive, primitives.MatMul)]
    matmuls = [value for value in matmuls if not packed_source(value.operands[1])]
    for matmul in sorted(matmuls, key=lambda matmul: matmul.operands[1].array is not None):
        between = _between(matmul, scores)
        is_traced = all(value in indices and len(indices[value]) == 1 for value in between)
        is_elementwise = all(
            isinstance(value.primitive, primitives.Elementwise) or _keeps_matrices(value) for value in between[1:]
        )
        if is_traced and is_elementwise and len(between) <= _LONGEST_SCORE:
            return matmul
    return None


def _between(first: Value, last: Value) -> list[Value]:
    """The values on any path from one to the other, in order."""
    found = {first: None}
    for value in ordered([last], stop=lambda value: value.serial <= first.serial):
        if any(operand in found for operand in value.operands):
            found[value] = None
    return list(found)


def _with_scores(scores: Value, matmul: Value, shared: primitives.Arithmetic, context: RewriteContext) -> Value:
    """A copy of the work on the matmul that nothing else uses. Factors of its operands move after it."""
    unscaled, factors = zip(*(_without_factors(operand, context) for operand in matmul.operands), strict=True)
    operands = tuple(_unwidened(operand, shared.operands) for operand in unscaled)
    inner = Value(primitives.Scores(shared), operands, matmul.dtype, matmul.shape, matmul.layers)
    factor = _combined([factor for own in factors for factor in own])
    if factor is not None:
        # With no casts, as the unscaled matmul may be too large for a half-precision model's type.
        scaling = primitives.Elementwise(Function.MULTIPLY)
        inner = Value(scaling, (inner, views.with_rank(factor, inner.rank)), inner.dtype, inner.shape, matmul.layers)
    copies = {matmul: inner}
    for value in _between(matmul, scores)[1:]:
        copy = dataclasses.replace(value, operands=tuple(copies.get(item, item) for item in value.operands))
        copies[value] = _without_division(copy)
    return copies[scores]


def _without_division(value: Value) -> Value:
    """A lone divisor becomes a factor, which kernels can fold into the softmax's exponent."""
    if not _is(value, Function.DIVIDE) or sizes.product(value.operands[1].shape) != 1 or not value.dtype.is_float:
        return value
    operands = value.operands[0], arithmetic.divide(1, arithmetic.widen(value.operands[1]))
    return dataclasses.replace(value, primitive=primitives.Elementwise(Function.MULTIPLY), operands=operands)


def _without_factors(operand: Value, context: RewriteContext) -> tuple[Value, list[Value]]:
    if _is_plain_view(operand) and context.is_exclusive(operand) and context.is_exclusive(operand.operands[0]):
        source, factors = _without_factors(operand.operands[0], context)
        return operand.with_operands([source]), factors
    if _is(operand, Function.MULTIPLY) or _is(operand, Function.DIVIDE):
        pairs = [operand.operands, *[operand.operands[::-1]] * _is(operand, Function.MULTIPLY)]
        for source, factor in pairs:
            if sizes.product(factor.shape) == 1 and source.shape == operand.shape:
                wide = arithmetic.widen(views.reshape(factor, ()))
                return source, [wide if _is(operand, Function.MULTIPLY) else arithmetic.divide(1, wide)]
    return operand, []


def _unwidened(operand: Value, dtype: DType) -> Value:
    """As it was before a cast from that half-precision type, if it comes from one. Exact."""
    if _is_plain_view(operand) and (source := _unwidened(operand.operands[0], dtype)) is not operand.operands[0]:
        return dataclasses.replace(operand, operands=(source,), dtype=dtype)
    is_widened = _is(operand, Function.CAST) and operand.dtype is DType.FLOAT32 and dtype.is_half
    return operand.operands[0] if is_widened and operand.operands[0].dtype is dtype else operand


def _is_plain_view(value: Value) -> bool:
    return isinstance(view := value.primitive, primitives.Reindex) and not view.conditions and not view.lookups


def _combined(factors: Sequence[Value]) -> Value | None:
    return functools.reduce(arithmetic.multiply, factors) if factors else None
