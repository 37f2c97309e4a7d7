"""Commuting a 1x1 convolution with upsampling or an average pool, so that it runs on the smaller tensor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value, axes_of
from tensorkiln.ir.ops import arithmetic, core, views
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.graph.upsampled_conv import convolve_before_repeating
from tensorkiln.passes.target_info import TargetInfo

_LEAST_GROWTH = 4


def convolve_where_small(graph: Graph, target_info: TargetInfo) -> Graph:
    return rewrite(
        graph, (convolve_before_enlarging, average_before_convolving, convolve_before_repeating), target_info
    )


def convolve_before_enlarging(value: Value, context: RewriteContext) -> Value | None:
    """An enlarged part of a concatenation is convolved as it was, and added to the rest's result. Changes rounding."""
    if not _is_pointwise(value):
        return None
    joined, weights = value.operands
    if joined.primitive != primitives.Concat(1) or not context.is_exclusive(joined) or weights.array is None:
        return None
    parts = joined.operands
    for place, part in enumerate(parts):
        small, steps = _under_spatial_views(part, context)
        gains = _count(part) >= max(_LEAST_GROWTH * _count(small), _count(small, value.shape[1]), 1)
        if gains and small.rank == part.rank and small.array is None:
            edges = np.cumsum(core.static([own.shape[1] for own in parts[:-1]], "channels"))
            shares = np.split(weights.array, edges, 1)
            enlarged = _applied(steps, _convolved(value, small, core.constant(shares.pop(place))))
            rest = views.concat([*parts[:place], *parts[place + 1 :]], 1)
            return arithmetic.add(_convolved(value, rest, core.constant(np.concatenate(shares, 1))), enlarged)
    return None


def average_before_convolving(value: Value, context: RewriteContext) -> Value | None:
    """The mean of a window of convolved pixels is the convolution of their mean. Changes rounding."""
    if value.primitive != primitives.Elementwise(Function.DIVIDE):
        return None
    pooled, count = value.operands
    reduction, after = _under_spatial_views(pooled, context)
    reduce = reduction.primitive
    if not isinstance(reduce, primitives.Reduce) or reduce.function is not Function.ADD or min(reduce.axes) < 2:
        return None
    convolution, before = _under_spatial_views(reduction.operands[0], context)
    if not _is_pointwise(convolution) or not (context.is_exclusive(reduction) and context.is_exclusive(convolution)):
        return None
    data, weights = convolution.operands
    # The quotient is stored in the data's type, which only a mean is sure to fit.
    terms = sizes.product(reduction.operands[0].shape[axis] for axis in reduce.axes)
    if count.array is None or count.array.size != 1 or count.array.item() != terms:
        return None
    chosen = {context.target_info.chosen_type(own.layers) for own in (convolution, reduction, value)}
    if pooled.rank != data.rank or len(chosen) > 1:
        return None
    # The pool must not move more memory than it did.
    if 2 * _count(pooled, data.shape[1]) > _count(convolution):
        return None
    mean = arithmetic.divide(_applied([*before, reduction, *after], data), count)
    return _convolved(convolution, mean, weights)


def _is_pointwise(value: Value) -> bool:
    convolution = value.primitive
    if not isinstance(convolution, primitives.Convolution) or convolution.groups > 1 or not value.dtype.is_float:
        return False
    data, weights = value.operands
    is_static = data.primitive != primitives.Concat(1) or all(isinstance(part.shape[1], int) for part in data.operands)
    return is_static and data.dtype is value.dtype and {*weights.shape[2:], *convolution.strides} == {1}


def _under_spatial_views(value: Value, context: RewriteContext) -> tuple[Value, list[Value]]:
    """What is under a chain of views that treat all channels alike and have no other use, and those, first to last."""
    steps: list[Value] = []
    while isinstance(view := value.primitive, primitives.Reindex) and context.is_exclusive(value):
        source = value.operands[0]
        if view.conditions or view.lookups or min(value.rank, source.rank) < 3 or value.shape[:2] != source.shape[:2]:
            break
        if view.index[:2] != value.axes[:2] or any(value.axes[1] in sizes.variables(own) for own in view.index[2:]):
            break
        steps.insert(0, value)
        value = source
    return value, steps


def _applied(steps: Sequence[Value], source: Value) -> Value:
    """Those views and reductions, of a tensor with another number of channels."""
    for step in steps:
        primitive, shape = step.primitive, views.replaced(step.shape, 1, source.shape[1])
        if isinstance(primitive, primitives.Reindex):
            index = views.replaced(primitive.index, 1, axes_of(shape)[1])
            inverse = primitive.inverse and views.replaced(primitive.inverse, 1, source.axes[1])
            primitive = dataclasses.replace(primitive, index=index, inverse=inverse)
        source = dataclasses.replace(step, primitive=primitive, operands=(source,), shape=shape)
    return source


def _convolved(convolution: Value, data: Value, weights: Value) -> Value:
    shape = views.replaced(data.shape, 1, convolution.shape[1])
    return dataclasses.replace(convolution, operands=(data, weights), shape=shape)


def _count(value: Value, channels: sizes.Size | None = None) -> int:
    return math.prod(map(sizes.typical, views.replaced(value.shape, 1, channels or value.shape[1])))
