"""Algebraic simplification: common subexpressions, and folding scales and shifts into weights and biases."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import numpy as np

from tensorkiln.constants.tracing import FINITE, assume, magnitude, node_of, peek, same_bits
from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import is_weight
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import AnyGraph, Value
from tensorkiln.ir.index_formulas import Formulas, known_lookups
from tensorkiln.ir.ops import arithmetic, core, reductions, views
from tensorkiln.ir.ops.broadcasting import broadcast_shape
from tensorkiln.ir.ops.quantising import is_always
from tensorkiln.ir.ranges import value_range
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.graph.slice_assignments import scatter_as_selection
from tensorkiln.passes.target_info import TargetInfo

_MOST_COMPARED_ELEMENTS = 64
_DEQUANTISE = primitives.Elementwise(Function.DEQUANTISE)


def simplify(graph: AnyGraph, target_info: TargetInfo) -> AnyGraph:
    rules = decide_comparison, count_of_nothing, drop_identity, shrink_broadcast, gather_as_view, scatter_as_selection
    graph = rewrite(graph, rules, target_info)
    return rewrite(
        share_equal_values(graph), (join_reshapes, fold_scale, merge_biases, log_of_sum_near_one), target_info
    )


def share_equal_values(graph: AnyGraph) -> AnyGraph:
    """Compute each distinct value once. Exact."""
    seen: dict[Hashable, Value] = {}

    def change(value: Value, _: Value) -> Value:
        array = value.array
        is_compared = array is not None and array.size <= _MOST_COMPARED_ELEMENTS and not is_weight(value)
        key = primitives.value_number_key(value.primitive)
        identity = peek(array).tobytes() if array is not None and is_compared else node_of(array) or key
        first = seen.setdefault((identity, value.operands, value.dtype, value.shape), value)
        if array is not None and first.array is not None and node_of(array) is not node_of(first.array):
            assume(same_bits(array, first.array), "are equal, and so stored once")
        return first

    return graph.transform(change)


def decide_comparison(value: Value, _: RewriteContext) -> Value | None:
    """Integers whose ranges don't meet always compare the same way, as when exporters test a position >= 0. Exact."""
    strict = value.primitive == primitives.Elementwise(Function.LESS)
    if not (strict or value.primitive == primitives.Elementwise(Function.LESS_EQUAL)):
        return None
    if not all(operand.dtype.is_integer and _is_position(operand) for operand in value.operands):
        return None
    (left_least, left_most), (right_least, right_most) = map(value_range, value.operands)
    if left_most + strict <= right_least or left_least + strict > right_most:
        return views.expand(core.constant(left_most + strict <= right_least), value.shape)
    return None


def count_of_nothing(value: Value, _: RewriteContext) -> Value | None:
    """A running count of what never happens is zero. So transformers' search for packed sequences, which counts the
    breaks in an `arange`, leaves no mask. The first element is proved apart, as a difference prepends one. Exact.
    """
    if not (isinstance(scan := value.primitive, primitives.Scan) and scan.function is Function.ADD):
        return None
    formulas, (terms,) = Formulas(), value.operands
    places = 0, 1 + sizes.Axis("later", value.shape[scan.axis] - 1)
    if all(formulas.of(terms, views.replaced(terms.axes, scan.axis, place)).size == 0 for place in places):
        return views.expand(core.constant(0, value.dtype), value.shape)
    return None


def _is_position(value: Value) -> bool:
    """Whether it is a view of constants, positions or sizes, whose range holds for certain."""
    while isinstance(value.primitive, primitives.Reindex):
        value = value.operands[0]
    return isinstance(value.primitive, primitives.Constant | primitives.Iota | primitives.SizeTensor)


def join_reshapes(value: Value, context: RewriteContext) -> Value | None:
    """Two reshapes are one, so the shape between them can't hide the order that its source has in memory. Exact."""
    if not (
        views.is_reshape(value) and views.is_reshape(between := value.operands[0]) and context.is_exclusive(between)
    ):
        return None
    with core.building(*dict.fromkeys((*between.layers, *value.layers))):
        return views.reshape(between.operands[0], value.shape)


def drop_identity(value: Value, _: RewriteContext) -> Value | None:
    """x * 1, x and true, and for integers x + 0, are x. Exact."""
    if not isinstance(value.primitive, primitives.Elementwise):
        return None
    function = value.primitive.function
    if function is Function.MULTIPLY or (function is Function.AND and value.dtype is DType.BOOL):
        identity = 1
    elif function is Function.ADD and value.dtype.is_integer:
        identity = 0
    else:
        return None
    for source, other in (value.operands, value.operands[::-1]):
        factor = _before_broadcast(other)
        if factor.array is not None and factor.array.size and not is_weight(factor) and is_always(factor, identity):
            return views.expand(source, value.shape)
    return None


def shrink_broadcast(value: Value, _: RewriteContext) -> Value | None:
    """Elementwise work on broadcast tensors is done once, before they are broadcast; so a mask stays small. Exact."""
    if not isinstance(value.primitive, primitives.Elementwise):
        return None
    operands = [_before_broadcast(operand) for operand in value.operands]
    shape = broadcast_shape(*(operand.shape for operand in operands))
    if shape == value.shape:
        return None
    return views.expand(core.make(value.primitive, operands, value.dtype, shape), value.shape)


def _before_broadcast(value: Value) -> Value:
    """The smallest tensor of the same rank that `value` repeats."""
    while isinstance(view := value.primitive, primitives.Reindex) and not view.conditions and not view.lookups:
        source = value.operands[0]
        if source.array is not None and source.array.size == 1:
            return views.reshape(source, [1] * value.rank)
        if source.rank != value.rank or view.index != source.axes or source.shape == value.shape:
            break
        if any(own not in (1, extent) for own, extent in zip(source.shape, value.shape, strict=True)):
            break
        value = source
    if value.array is not None and 0 in value.array.strides and value.array.size:
        return core.constant(value.array[tuple(slice(None if stride else 1) for stride in value.array.strides)])
    return value


def gather_as_view(value: Value, _: RewriteContext) -> Value | None:
    """A gather at evenly spaced positions, all in range, is a view, as when a mask is indexed by ranges. Exact."""
    gather = value.primitive
    if not isinstance(gather, primitives.Reindex) or not gather.lookups or gather.conditions:
        return None
    if (known := known_lookups(gather.lookups, value.operands[1:], value.axes)) is None:
        return None
    return views.reindex(value.operands[0], value.shape, [sizes.substitute(own, known) for own in gather.index])


def fold_scale(value: Value, context: RewriteContext) -> Value | None:
    """(anchor + bias) * scale scales the weights and the bias instead; so batch norm folds. Changes rounding."""
    if not (found := _with_constant(value, Function.MULTIPLY, context)):
        return None
    source, scale = found
    anchor, bias = _with_constant(source, Function.ADD, context) or (source, None)
    if not isinstance(anchor.primitive, primitives.Anchor) or anchor.operands[1].array is None:
        return None
    data, weights = anchor.operands
    convolution = isinstance(anchor.primitive, primitives.Convolution)
    maps = 1 if convolution else anchor.rank - 1
    if any(extent != 1 for axis, extent in enumerate(scale.shape) if axis != maps):
        return None
    scaled = arithmetic.multiply(weights, views.move_axis(scale, 1, 0) if convolution else scale)
    if scaled.array is None or not assume(np.isfinite(magnitude(scaled.array)), FINITE):
        return None
    result = dataclasses.replace(anchor, operands=(data, scaled), layers=anchor.layers + value.layers)
    if bias is None:
        return result
    with core.building(*source.layers):
        return arithmetic.add(result, arithmetic.multiply(bias, scale))


def merge_biases(value: Value, context: RewriteContext) -> Value | None:
    """(anchor + a) + b adds one constant, and so it does with a dequantised accumulator. Changes rounding."""
    outer = _with_constant(value, Function.ADD, context)
    inner = outer and _with_constant(outer[0], Function.ADD, context)
    if not outer or not inner:
        return None
    if not isinstance(inner[0].primitive, primitives.Anchor) and inner[0].primitive != _DEQUANTISE:
        return None
    with core.building(*outer[0].layers, *value.layers):
        bias = arithmetic.add(inner[1], outer[1])
        return None if bias.array is None else arithmetic.add(inner[0], bias)


def log_of_sum_near_one(value: Value, _context: RewriteContext) -> Value | None:
    """In log(sum(exp(x - max(x)))) one term is 1, so log1p of the others keeps them however small. More exact."""
    chain = [value]
    for function in (Function.LOG, Function.ADD, Function.EXP):
        step = chain[-1].primitive
        is_sum = isinstance(step, primitives.Reduce)
        if not isinstance(step, primitives.Elementwise | primitives.Reduce) or step.function is not function:
            return None
        if is_sum != (function is Function.ADD):
            return None
        chain.append(chain[-1].operands[0])
    _, total, terms, shifted = chain
    assert isinstance(total.primitive, primitives.Reduce)
    axes = total.primitive.axes
    if shifted.primitive != primitives.Elementwise(Function.SUBTRACT):
        return None
    source, largest = shifted.operands
    if largest.primitive != primitives.Reduce(Function.MAXIMUM, axes) or largest.operands[0] is not source:
        return None
    is_largest = arithmetic.equal(shifted, 0)
    others = reductions.total(arithmetic.where(is_largest, 0, terms), axes)
    ties = arithmetic.subtract(reductions.total(arithmetic.cast(is_largest, value.dtype), axes), 1)
    return arithmetic.log1p(arithmetic.add(others, ties))


def _with_constant(value: Value, function: Function, context: RewriteContext) -> tuple[Value, Value] | None:
    """The operands of a float32 `function`: one that only it uses and that has its shape, and a constant."""
    if value.primitive == primitives.Elementwise(function) and value.dtype is DType.FLOAT32:
        for source, constant in (value.operands, value.operands[::-1]):
            if constant.array is not None and source.shape == value.shape and context.is_exclusive(source):
                return source, constant
    return None
