"""ONNX's reductions, softmax and normalisations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import lowers
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, products, reductions, views, windows

Reducer = Callable[[Value, Sequence[int]], Value]


def _sum_of_squares(data: Value, axes: Sequence[int]) -> Value:
    return reductions.total(op.multiply(data, data), axes)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda data, axes: reductions.total(op.absolute(data), axes),
    "ReduceL2": lambda data, axes: op.cast(op.sqrt(_sum_of_squares(op.widen(data), axes)), data.dtype),
    "ReduceMax": reductions.largest,
    "ReduceMean": reductions.mean,
    "ReduceMin": functools.partial(reductions.reduce, Function.MINIMUM),
    "ReduceProd": functools.partial(reductions.reduce, Function.MULTIPLY),
    "ReduceSum": reductions.total,
    "ReduceSumSquare": _sum_of_squares,
}


def _register_reducer(op_type: str, reducer: Reducer) -> None:
    @lowers(op_type)
    def lower(
        data: Value,
        given_axes: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        if given_axes is not None:
            axes = core.known_integers(given_axes, "the axes")
        if not axes and not noop_with_empty_axes:
            axes = range(data.rank)
        result = reducer(data, axes)
        return result if keepdims else views.squeeze(result, axes)


def _register_softmax(op_type: str, normalise: Reducer) -> None:
    @lowers(op_type)
    def lower_over_trailing_axes(data: Value, *, axis: int = 1) -> Value:
        return normalise(data, range(core.normalise_axis(axis, data.rank), data.rank))

    @lowers(op_type, since=13)
    def lower(data: Value, *, axis: int = -1) -> Value:
        return normalise(data, [axis])


for _op_type, _reducer in _REDUCERS.items():
    _register_reducer(_op_type, _reducer)
_register_softmax("Softmax", reductions.softmax)
_register_softmax("LogSoftmax", reductions.log_softmax)


@lowers("GlobalAveragePool")
def lower_global_average_pool(data: Value) -> Value:
    return reductions.mean(data, range(2, data.rank))


@lowers("GlobalMaxPool")
def lower_global_max_pool(data: Value) -> Value:
    return reductions.largest(data, range(2, data.rank))


@lowers("BatchNormalization")
def lower_batch_normalization(
    data: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    del momentum  # It only updates the statistics in training.
    if training_mode:
        raise ModelError("training mode is not supported; export the model in evaluation mode")
    scale, shift, mean, variance = (op.cast(item, data.dtype.computed_as) for item in (scale, shift, mean, variance))
    factor = op.divide(scale, op.sqrt(op.add(variance, epsilon)))
    offset = op.subtract(shift, op.multiply(mean, factor))
    if spatial and data.rank > 1:
        factor, offset = products.per_channel(factor, data), products.per_channel(offset, data)
    return op.cast(op.add(op.multiply(op.widen(data), factor), offset), data.dtype)


@lowers("InstanceNormalization")
def lower_instance_normalization(data: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    standard = reductions.standardise(data, range(2, data.rank), epsilon)
    return products.add_bias(op.multiply(standard, products.per_channel(scale, data)), shift)


@lowers("LayerNormalization")
def lower_layer_normalization(
    data: Value, scale: Value, shift: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    del stash_type  # The statistics are never kept in less than float32.
    axes = range(core.normalise_axis(axis, data.rank), data.rank)
    scaled = op.multiply(reductions.standardise(data, axes, epsilon), scale)
    return scaled if shift is None else op.add(scaled, shift)


@lowers("LRN")
def lower_lrn(data: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    wide = op.widen(data)
    squares = views.unsqueeze(op.multiply(wide, wide), [1])
    across_channels = windows.Slide(size).padded_by(size - 1, extra_after=True)
    sums = views.squeeze(windows.sum_pool(squares, [across_channels, *[windows.Slide(1)] * (data.rank - 2)]), [1])
    factor = op.exp(op.multiply(op.log(op.add(op.multiply(sums, alpha / size), bias)), -beta))
    return op.cast(op.multiply(wide, factor), data.dtype)
