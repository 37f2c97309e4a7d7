"""ONNX's reductions, softmax and normalisations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tensorkiln.constants.tracing import assume
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import element_type, lowers
from tensorkiln.ir import sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, linear, reductions, views, windows

Reducer = Callable[[Value, Sequence[int]], Value]


def _sum_of_squares(data: Value, axes: Sequence[int]) -> Value:
    return reductions.total(op.multiply(data, data), axes)


def _log_sum_exp(data: Value, axes: Sequence[int]) -> Value:
    largest = reductions.largest(data, axes)
    shift = op.where(op.less(op.absolute(largest), math.inf), largest, 0)
    return op.add(op.log(reductions.total(op.exp(op.subtract(data, shift)), axes)), shift)


def _in_floats(reducer: Reducer) -> Reducer:
    def reduce(data: Value, axes: Sequence[int]) -> Value:
        real = op.widen(data) if data.dtype.is_float else op.cast(data, DType.FLOAT64)
        return op.cast(reducer(real, axes), data.dtype)

    return reduce


def _hardmax(data: Value, axes: Sequence[int]) -> Value:
    first, *others = core.normalise_axes(axes, data.rank)
    shape = (*data.shape[:first], sizes.product(data.shape[first:])) if others else data.shape
    best = reductions.place_of(Function.MAXIMUM, views.reshape(data, shape), first)
    return views.reshape(op.cast(op.equal(core.positions(shape, first), best), data.dtype), data.shape)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda data, axes: reductions.total(op.absolute(data), axes),
    "ReduceL2": _in_floats(lambda data, axes: op.sqrt(_sum_of_squares(data, axes))),
    "ReduceLogSum": _in_floats(lambda data, axes: op.log(reductions.total(data, axes))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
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


def _register_arg(op_type: str, function: Function) -> None:
    @lowers(op_type)
    def lower(data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = core.normalise_axis(axis, data.rank)
        core.require_at_least(data.shape[axis], 1, "it can't choose among no elements")
        place = reductions.place_of(function, data, axis, last=bool(select_last_index))
        return place if keepdims else views.squeeze(place, [axis])


def _register_scan(op_type: str, function: Function) -> None:
    @lowers(op_type)
    def lower(data: Value, given_axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        core.keep_precision()
        axis = core.normalise_axis(core.known_integer(given_axis, "the axis"), data.rank)
        wide = op.widen(views.flip(data, axis) if reverse else data)
        result = op.cast(reductions.scan(function, wide, axis, exclusive=bool(exclusive)), data.dtype)
        return views.flip(result, axis) if reverse else result


for _op_type, _reducer in _REDUCERS.items():
    _register_reducer(_op_type, _reducer)
_register_softmax("Softmax", reductions.softmax)
_register_softmax("LogSoftmax", reductions.log_softmax)
_register_softmax("Hardmax", _hardmax)
_register_arg("ArgMax", Function.MAXIMUM)
_register_arg("ArgMin", Function.MINIMUM)
_register_scan("CumSum", Function.ADD)
_register_scan("CumProd", Function.MULTIPLY)


@lowers("GlobalLpPool")
def lower_global_lp_pool(data: Value, *, p: int = 2) -> Value:
    return reductions.norm(data, range(2, data.rank), p)


@lowers("LpNormalization")
def lower_lp_normalization(data: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = op.widen(data)
    norm = reductions.norm(wide, [axis], p)
    return op.cast(op.where(op.equal(norm, 0), 0, op.divide(wide, norm)), data.dtype)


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
    output_count: int,
) -> list[Value]:
    if output_count > 1 and not training_mode:
        raise ModelError("before opset 14, training mode is not supported; export the model in evaluation mode")
    stored = (mean, variance)
    scale, shift, mean, variance = (op.cast(item, data.dtype.computed_as) for item in (scale, shift, mean, variance))
    if training_mode:
        axes = [0, *range(2, data.rank)]
        centre = reductions.mean(op.widen(data), axes)
        centred = op.subtract(op.widen(data), centre)
        mean, variance = views.flatten(centre), views.flatten(reductions.mean(op.multiply(centred, centred), axes))
    running = [
        op.add(op.multiply(old, momentum), op.cast(op.multiply(new, 1 - momentum), old.dtype))
        for old, new in zip(stored, (mean, variance), strict=True)
        if training_mode
    ]
    factor = op.divide(scale, op.sqrt(op.add(variance, epsilon)))
    offset = op.subtract(shift, op.multiply(mean, factor))
    if spatial and data.rank > 1:
        factor, offset = linear.per_channel(factor, data), linear.per_channel(offset, data)
    return [op.cast(op.add(op.multiply(op.widen(data), factor), offset), data.dtype), *running]


@lowers("InstanceNormalization")
def lower_instance_normalization(data: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    """A group norm comes as this, of a view that flattens channels and pixels. Taken apart, they keep their layout."""
    apart = views.unflatten(data, data.rank - 1) if data.rank > 2 else data
    standard, *_ = reductions.standardise(apart, range(2, apart.rank), epsilon)
    scaled = op.multiply(standard, linear.per_channel(scale, apart))
    is_zero = shift.array is not None and shift.shape == scale.shape and assume(~shift.array.any(), "are zero")
    return views.reshape(scaled if is_zero else linear.add_bias(scaled, shift), data.shape)


@lowers("LayerNormalization")
def lower_layer_normalization(
    data: Value, scale: Value, shift: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axes = range(core.normalise_axis(axis, data.rank), data.rank)
    standard, *statistics = reductions.standardise(data, axes, epsilon)
    if data.dtype is DType.FLOAT32:  # After masked attention, torch's older exporter leaves a half model in float32.
        scale, shift = op.widen(scale), shift and op.widen(shift)
    scaled = op.multiply(standard, scale)
    stashed = (op.cast(item, element_type(stash_type)) for item in statistics)
    return [scaled if shift is None else op.add(scaled, shift), *stashed]


@lowers("MeanVarianceNormalization")
def lower_experimental_mean_variance_normalization(
    data: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    axes = [axis for axis in range(data.rank) if across_channels or axis != 1]
    if normalize_variance:
        return lower_mean_variance_normalization(data, axes=axes)
    return op.subtract(data, reductions.mean(data, axes))


@lowers("MeanVarianceNormalization", since=9)
def lower_mean_variance_normalization(data: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """ONNX's function only takes float32. `epsilon` is added to the deviation, not to the variance."""
    wide, axes = op.widen(data), axes or range(data.rank)
    centred = op.subtract(wide, reductions.mean(wide, axes))
    deviation = op.sqrt(reductions.mean(op.multiply(centred, centred), axes))
    return op.cast(op.divide(centred, op.add(deviation, epsilon)), data.dtype)


@lowers("LRN")
def lower_lrn(data: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    wide = op.widen(data)
    squares = views.unsqueeze(op.multiply(wide, wide), [1])
    across_channels = windows.Slide(size).padded_by(size - 1, extra_after=True)
    sums = views.squeeze(windows.sum_pool(squares, [across_channels, *[windows.Slide(1)] * (data.rank - 2)]), [1])
    factor = op.exp(op.multiply(op.log(op.add(op.multiply(sums, alpha / size), bias)), -beta))
    return op.cast(op.multiply(wide, factor), data.dtype)
