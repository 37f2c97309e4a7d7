"""Removing work: repeated values, and the scales and shifts that belong in an anchor's weights and bias."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.ops import arithmetic, core, views
from tensorkiln.passes.rewriting import Context, rewrite
from tensorkiln.passes.traits import Traits

_MOST_COMPARED_ELEMENTS = 64


def simplify(graph: Graph, traits: Traits) -> Graph:
    return rewrite(share_equal_values(graph), (fold_scale, merge_biases), traits)


def share_equal_values(graph: Graph) -> Graph:
    """Compute each distinct value once. Exact."""
    seen: dict[Hashable, Value] = {}

    def change(value: Value, _: Value) -> Value:
        small = value.array is not None and value.array.size <= _MOST_COMPARED_ELEMENTS
        identity = value.array.tobytes() if value.array is not None and small else value.primitive
        # 0.0 equals -0.0, but they are different fills.
        fill = repr(value.primitive.fill) if isinstance(value.primitive, primitives.Reindex) else None
        return seen.setdefault((identity, fill, value.operands, value.dtype, value.shape), value)

    return graph.transform(change)


def fold_scale(value: Value, context: Context) -> Value | None:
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
    if scaled.array is None or not np.isfinite(scaled.array).all():
        return None
    result = dataclasses.replace(anchor, operands=(data, scaled), layers=anchor.layers + value.layers)
    if bias is None:
        return result
    with core.building(*source.layers):
        return arithmetic.add(result, arithmetic.multiply(bias, scale))


def merge_biases(value: Value, context: Context) -> Value | None:
    """(anchor + a) + b adds one constant. Changes rounding."""
    outer = _with_constant(value, Function.ADD, context)
    inner = outer and _with_constant(outer[0], Function.ADD, context)
    if not outer or not inner or not isinstance(inner[0].primitive, primitives.Anchor):
        return None
    with core.building(*outer[0].layers, *value.layers):
        bias = arithmetic.add(inner[1], outer[1])
        return None if bias.array is None else arithmetic.add(inner[0], bias)


def _with_constant(value: Value, function: Function, context: Context) -> tuple[Value, Value] | None:
    """The operands of a float32 `function`: one that only it uses and that has its shape, and a constant."""
    if value.primitive == primitives.Elementwise(function) and value.dtype is DType.FLOAT32:
        for source, constant in (value.operands, value.operands[::-1]):
            if constant.array is not None and source.shape == value.shape and context.is_exclusive(source):
                return source, constant
    return None
