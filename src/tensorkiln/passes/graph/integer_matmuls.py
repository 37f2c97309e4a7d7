"""Reading a dynamically quantised model's integer matmuls as Q/DQ, which the other passes know."""

from __future__ import annotations

import dataclasses

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import is_fixed
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.ops import views
from tensorkiln.ir.ops.quantising import dequantise
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.graph.weights import is_retyping
from tensorkiln.passes.target_info import TargetInfo

_MULTIPLY, _CAST = primitives.Elementwise(Function.MULTIPLY), primitives.Elementwise(Function.CAST)


def dequantise_integer_matmuls(graph: Graph, target_info: TargetInfo) -> Graph:
    return rewrite(graph, (scale_the_operands,), target_info)


def scale_the_operands(value: Value, context: RewriteContext) -> Value | None:
    """float(a @ b) * (a's scale * b's scales) is the product of the real numbers. Changes rounding.

    Q/DQ fusion makes it an integer matmul again, once Q, K and V have been joined.
    """
    if value.primitive != _MULTIPLY or value.dtype is not DType.FLOAT32 or value.operands[0].primitive != _CAST:
        return None
    real, scales = value.operands
    (matmul,) = real.operands
    if not isinstance(matmul.primitive, primitives.MatMul) or matmul.dtype is not DType.INT32:
        return None
    if real.shape != value.shape or not (context.is_exclusive(real) and context.is_exclusive(matmul)):
        return None
    data, weights, scales = map(_before_ranking, (*matmul.operands, scales))
    if scales.primitive != _MULTIPLY or scales.rank > 1 or not (is_retyping(data) and is_retyping(weights)):
        return None
    scale, columns = sorted(scales.operands, key=lambda own: own.array is not None)
    (left, _, left_zero), (right, _, right_zero) = data.operands[0].operands, weights.operands[0].operands
    if sizes.product(scale.shape + left_zero.shape) != 1 or columns.array is None or not is_fixed(weights):
        return None
    parts = dequantise(left, scale, left_zero), dequantise(right, columns, right_zero)
    primitive = dataclasses.replace(matmul.primitive, arithmetic=primitives.Arithmetic(value.dtype))
    operands = tuple(views.with_rank(part, value.rank) for part in parts)
    return Value(primitive, operands, value.dtype, value.shape, matmul.layers + real.layers + value.layers)


def _before_ranking(value: Value) -> Value:
    """Without the leading dimensions of size 1 that broadcasting has given it."""
    if isinstance(value.primitive, primitives.Reindex):
        ranked = views.with_rank(source := value.operands[0], max(value.rank, source.rank))
        if (ranked.primitive, ranked.shape) == (value.primitive, value.shape):
            return source
    return value
