"""ONNX's gathers, scatters and sorts, and the operators whose results have sizes that depend on data."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import choice, lowers
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, data_dependent_sizes, indexing, sorting, views
from tensorkiln.ir.sizes import Size

Resolver = Callable[[Value, Size], Value]
"""Makes the positions to look up from a model's indices and the size that they are for."""


class ScatterReduction(enum.Enum):
    NONE = "none"
    ADD = "add"
    MUL = "mul"
    MAX = "max"
    MIN = "min"
    MEAN = "mean"


_COMBINERS = {
    ScatterReduction.ADD: Function.ADD,
    ScatterReduction.MUL: Function.MULTIPLY,
    ScatterReduction.MAX: Function.MAXIMUM,
    ScatterReduction.MIN: Function.MINIMUM,
}


@lowers("Gather")
def lower_gather(data: Value, positions: Value, *, axis: int = 0) -> Value:
    axis = core.normalise_axis(axis, data.rank)
    extent = data.shape[axis]
    wrapped = indexing.within(positions, extent)
    if positions.rank == 0 and isinstance(positions.primitive, primitives.Constant | primitives.SizeTensor):
        position = views.from_end(data_dependent_sizes.one_size(positions, "an index"), extent)
        return views.select(
            data, axis, position if positions.array is not None else sizes.clamp(position, 0, extent - 1)
        )
    return views.take(data, wrapped, axis)


def element_index(data: Value, positions: Value, axis: int, resolve: Resolver = indexing.within) -> list[Size | Value]:
    if data.rank != positions.rank:
        raise ModelError("the indices must have as many dimensions as the data")
    index: list[Size | Value] = list(positions.axes)
    for other in set(range(data.rank)) - {axis}:
        message = f"in dimension {other}, the data has {{left}} elements for {{right}} indices"
        core.require_at_least(data.shape[other], positions.shape[other], message)
    index[axis] = resolve(positions, data.shape[axis])
    return index


def _tuple_index(
    extents: Sequence[Size], tuples: Value, trailing: int, resolve: Resolver = indexing.within
) -> list[Value]:
    """The columns of `tuples`, with `trailing` more dimensions of size 1."""
    count = _tuple_length(tuples, len(extents))
    shape = (*tuples.shape[:-1], *[1] * trailing)
    return [resolve(views.reshape(views.select(tuples, -1, at), shape), extents[at]) for at in range(count)]


def _tuple_length(tuples: Value, most: int) -> int:
    (count,) = core.static(tuples.shape[-1:] or (most + 1,), "the length of an index")
    if count > most:
        raise ModelError("the last dimension of the indices is larger than the number of dimensions to index")
    return count


@lowers("GatherElements")
def lower_gather_elements(data: Value, positions: Value, *, axis: int = 0) -> Value:
    return views.gather(data, positions.shape, element_index(data, positions, core.normalise_axis(axis, data.rank)))


@lowers("GatherND")
def lower_gather_nd(data: Value, tuples: Value, *, batch_dims: int = 0) -> Value:
    return gather_nd(data, tuples, batch_dims, indexing.within)


def gather_nd(data: Value, tuples: Value, batch_dims: int, resolve: Resolver) -> Value:
    if not 0 <= batch_dims < min(data.rank, tuples.rank):
        raise ModelError(f"batch_dims {batch_dims} is out of range")
    for one, other in zip(data.shape[:batch_dims], tuples.shape, strict=False):
        core.require_equal(one, other, "the batch sizes {left} and {right} don't match")
    rest = data.shape[batch_dims + _tuple_length(tuples, data.rank - batch_dims) :]
    shape = (*tuples.shape[:-1], *rest)
    axes, columns = axes_of(shape), _tuple_index(data.shape[batch_dims:], tuples, len(rest), resolve)
    return views.gather(data, shape, (*axes[:batch_dims], *columns, *axes[tuples.rank - 1 :]))


def _scatter(data: Value, index: Sequence[Size | Value], updates: Value, name: str, colliding: Sequence[int]) -> Value:
    reduction = choice(ScatterReduction, "reduction", name)
    if reduction is ScatterReduction.NONE:
        return indexing.scatter(data, index, updates)
    if reduction is not ScatterReduction.MEAN:
        combined = indexing.scatter(op.widen(data), index, op.widen(updates), _COMBINERS[reduction], colliding)
        return op.cast(combined, data.dtype)
    wide = DType.FLOAT64 if data.dtype.is_float else DType.UINT64 if data.dtype is DType.UINT64 else DType.INT64
    sums = indexing.scatter(op.cast(data, wide), index, op.cast(updates, wide), Function.ADD, colliding)
    start, ones = (views.expand(core.constant(1, wide), item.shape) for item in (data, updates))
    counts = indexing.scatter(start, index, ones, Function.ADD, colliding)
    return op.cast(op.divide(sums if wide.is_float else op.subtract(sums, op.modulo(sums, counts)), counts), data.dtype)


@lowers("Scatter")
@lowers("ScatterElements")
def lower_scatter_elements(
    data: Value, positions: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = core.normalise_axis(axis, data.rank)
    index = element_index(data, positions, axis)
    return _scatter(data, index, views.broadcast_to(updates, positions.shape), reduction, [axis])


@lowers("ScatterND")
def lower_scatter_nd(data: Value, tuples: Value, updates: Value, *, reduction: str = "none") -> Value:
    rest = data.shape[_tuple_length(tuples, data.rank) :]
    updates = views.broadcast_to(updates, (*tuples.shape[:-1], *rest))
    index = (*_tuple_index(data.shape, tuples, len(rest)), *updates.axes[tuples.rank - 1 :])
    return _scatter(data, index, updates, reduction, range(tuples.rank - 1))


@lowers("TensorScatter")
def lower_tensor_scatter(
    cache: Value, updates: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = core.normalise_axis(axis, cache.rank)
    if mode not in ("linear", "circular") or axis == 0 or updates.rank != cache.rank:
        raise ModelError("mode must be linear or circular, the axis not the batch, and the ranks equal")
    core.require_at_least(cache.shape[axis], updates.shape[axis], "the cache has room for {left}, not {right}")
    updates = views.broadcast_to(updates, views.replaced(cache.shape, axis, updates.shape[axis]))
    places = core.positions(updates.shape, axis)
    if starts is not None:
        places = op.add(places, views.reshape(starts, views.replaced([1] * cache.rank, 0, cache.shape[0])))
    if mode == "circular":
        places = op.modulo(places, core.size_scalar(cache.shape[axis]))
    elif starts is not None:
        places = indexing.checked(places, cache.shape[axis], "a position in the cache")
        return indexing.scatter_inside(cache, axis, places, updates)
    return indexing.scatter(cache, (*updates.axes[:axis], places, *updates.axes[axis + 1 :]), updates)


@lowers("Assert", domain="tensorkiln")
def lower_assert(condition: Value, *, message: str = "an assertion failed") -> Value:
    holds = op.cast(condition, DType.BOOL)
    tests = holds.primitive.elements if isinstance(holds.primitive, primitives.SizeTensor) else ()
    if tests and all(map(sizes.typical, tests)):  # The host checks shapes, before anything runs.
        for test in tests:
            core.require_at_least(test, 1, message)
    else:
        indexing.require(holds, message)
    return condition


@lowers("OneHot")
def lower_one_hot(positions: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (extent,) = data_dependent_sizes.extents(views.reshape(op.cast(depth, DType.INT64), (1,)), "the depth")
    axis = core.normalise_axis(axis, positions.rank + 1)
    whole = views.unsqueeze(op.cast(positions, DType.INT64), [axis])
    wrapped = op.where(op.less(whole, 0), op.add(whole, core.size_scalar(extent)), whole)
    hit = op.equal(wrapped, core.positions(views.replaced(whole.shape, axis, extent), axis))
    values = views.reshape(values, (2,))
    return op.where(hit, views.select(values, 0, 1), views.select(values, 0, 0))


@lowers("ReverseSequence")
def lower_reverse_sequence(data: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    batch, time = core.normalise_axes([batch_axis, time_axis], data.rank)
    place = core.positions(data.shape, time)
    lengths = indexing.checked(op.cast(lengths, DType.INT64), data.shape[time] + 1, "a length")
    length = views.reshape(lengths, views.replaced([1] * data.rank, batch, data.shape[batch]))
    mirrored = op.where(op.less(place, length), op.subtract(op.subtract(length, 1), place), place)
    return views.gather(data, data.shape, (*data.axes[:time], mirrored, *data.axes[time + 1 :]))


@lowers("TopK")
def lower_top_k_by_attribute(data: Value, *, k: int, axis: int = -1) -> list[Value]:
    return lower_top_k(data, core.constant([k]), axis=axis)


@lowers("TopK", since=10)
def lower_top_k(data: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    del sorted  # They always are.
    axis = core.normalise_axis(axis, data.rank)
    extent = data.shape[axis]
    limits = (-1, sizes.typical(extent), sizes.high(extent) + 1)
    (count,) = data_dependent_sizes.clamped_sizes(views.reshape(k, (1,)), "K", [limits])
    core.require_at_least(count, 0, "K is negative")
    core.require_at_least(extent, count, "K is more than the {left} elements that there are")
    count = sizes.clamp(count, 0, sizes.high(extent))
    places = sorting.sorted_places(data, axis, count, descending=bool(largest))
    return [views.take_along(data, places, axis), places]


@lowers("NonZero")
def lower_non_zero(data: Value) -> Value:
    places = op.cast(indexing.flat_true_places(op.cast(data, DType.BOOL)), DType.INT64)
    if data.rank == 0:
        return views.expand(core.constant(0), (0, *places.shape))
    return views.stack(indexing.unravel(places, data.shape), 0)


@lowers("Compress")
def lower_compress(data: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        data, axis = views.flatten(data), 0
    axis, condition = core.normalise_axis(axis, data.rank), views.flatten(condition)
    counted = views.narrow(condition, 0, 0, sizes.minimum(condition.shape[0], data.shape[axis]))
    return views.take(data, indexing.flat_true_places(counted), axis)


@lowers("Unique")
def lower_unique(data: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is None:
        data, axis = views.flatten(data), 0
    axis = core.normalise_axis(axis, data.rank)
    moved = views.move_axis(data, axis, 0)
    rows = views.reshape(moved, (moved.shape[0], sizes.product(moved.shape[1:])))
    firsts, inverse, counts = sorting.unique(rows, in_order_of_appearance=not sorted)
    return [views.take(data, firsts, axis), firsts, inverse, counts]
