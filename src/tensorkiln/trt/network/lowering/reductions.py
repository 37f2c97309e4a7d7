"""Reductions, softmax and normalisation."""

from __future__ import annotations

import math

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_indexing import lower_top_k
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core, reductions, views
from tensorkiln.trt.network.lowering.common import (
    as_indices,
    axes_in,
    axis_in,
    check_equal_ranks,
    check_floats,
    lowers,
    onnx_op,
    own_axis,
    typed_like,
)


@lowers("Reduce")
def lower_reduce(data: Value, *, op: str, axes: int, keep_dims: int, implicit_batch: int) -> Value:
    if op == "NONE":
        raise ModelError("ReduceOperation.NONE is only for collectives")
    reduce = onnx_op("ReduceMean" if op == "AVG" else f"Reduce{op.title()}")
    result: Value = reduce(data, axes=axes_in(axes, data, implicit_batch), keepdims=keep_dims, noop_with_empty_axes=1)
    return result


@lowers("Cumulative")
def lower_cumulative(data: Value, axis: Value, *, op: str, exclusive: int, reverse: int) -> Value:
    result: Value = onnx_op(f"Cum{op.title()}")(data, axis, exclusive=exclusive, reverse=reverse)
    return result


@lowers("Softmax")
def lower_softmax(data: Value, *, implicit_batch: int, axes: int | None = None) -> Value:
    axis = own_axis(None, data, implicit_batch) if axes is None else axis_in(axes, data, implicit_batch)
    return reductions.softmax(data, [axis])


@lowers("Ragged Softmax")
def lower_ragged_softmax(data: Value, bounds: Value) -> Value:
    check_equal_ranks(data, bounds)
    check_floats(data)
    if data.rank < 2 or not bounds.dtype.is_integer:
        raise ModelError("for data [..., rows, length], the bounds must be integers [..., rows, 1]")
    bounds = views.broadcast_to(bounds, (*bounds.shape[:-1], 1))
    counted = arithmetic.less(arithmetic.cast(core.positions(data.shape, -1), bounds.dtype), bounds)
    return arithmetic.where(counted, reductions.softmax(arithmetic.where(counted, data, -math.inf), [-1]), 0)


@lowers("Normalization")
def lower_normalization(
    data: Value,
    scale: Value,
    bias: Value,
    *,
    axes: int,
    epsilon: float,
    num_groups: int,
    compute_precision: str,
    strongly_typed: int,
) -> Value:
    del compute_precision  # The statistics are always in float32.
    check_equal_ranks(data, scale, bias)
    scale, bias = (typed_like(item, data, strongly_typed) for item in (scale, bias))
    chosen = axes_in(axes, data)
    if num_groups == 1:
        standard, *_ = reductions.standardise(data, chosen, epsilon)
        return arithmetic.add(arithmetic.multiply(standard, scale), bias)
    if data.rank < 2 or num_groups < 1:
        raise ModelError("groups need an input of at least 2 dimensions, and num_groups must be positive")
    channels = data.shape[1]
    core.require_equal(channels % num_groups, 0, f"{channels} channels can't be split into {num_groups} groups")

    def grouped(value: Value) -> Value:
        """A parameter may have a number for each group, or for each channel."""
        groups = 1 if value.shape[1] == 1 else num_groups
        return views.reshape(
            value, (value.shape[0], groups, sizes.floor_divide(value.shape[1], groups), *value.shape[2:])
        )

    standard, *_ = reductions.standardise(grouped(data), [2, *(axis + 1 for axis in chosen if axis > 1)], epsilon)
    return views.reshape(arithmetic.add(arithmetic.multiply(standard, grouped(scale)), grouped(bias)), data.shape)


@lowers("TopK")
def lower_topk(
    data: Value,
    given_k: Value | None = None,
    *,
    op: str,
    k: int,
    axes: int,
    implicit_batch: int,
    indices_type: str = "INT32",
) -> list[Value]:
    axis = axis_in(axes, data, implicit_batch)
    values, places = lower_top_k(data, given_k or core.constant(k), axis=axis, largest=op == "MAX")
    return [values, as_indices(places, indices_type)]
