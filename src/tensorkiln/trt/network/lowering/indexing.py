"""Gathers, scatters, and the layers whose results have sizes that depend on data."""

from __future__ import annotations

import functools
import math

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import ops_indexing
from tensorkiln.frontends.onnx.ops_vision import lower_non_max_suppression
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic, core, indexing, sorting, views
from tensorkiln.ir.sizes import Size
from tensorkiln.trt.network.lowering.common import alike, as_indices, check_floats, in_one_batch, lowers, own_axis


@lowers("Gather")
def lower_gather(
    data: Value, indices: Value, *, mode: str, axis: int, num_elementwise_dims: int, implicit_batch: int
) -> Value:
    shared = num_elementwise_dims + implicit_batch
    is_inside: list[Value] = []

    def resolve(positions: Value, extent: Size) -> Value:
        """An index that is out of range gives zeros."""
        wrapped = indexing.from_end(positions, extent)
        if positions.array is None and not indexing.is_proved_within(wrapped, extent):
            wide = arithmetic.cast(wrapped, DType.INT64)
            is_inside.extend((arithmetic.less_equal(0, wide), arithmetic.less(wide, core.size_scalar(extent))))
        return wrapped

    if mode == "ND":
        data, indices = in_one_batch([data, indices], implicit_batch)
        result = ops_indexing.gather_nd(data, indices, shared, resolve)
    elif mode == "ELEMENT":
        axis = own_axis(axis, data, implicit_batch)
        data, indices = in_one_batch([data, indices], implicit_batch)
        result = views.gather(data, indices.shape, ops_indexing.element_index(data, indices, axis, resolve))
    else:
        axis = own_axis(axis, data, implicit_batch)
        if not 0 <= shared <= min(axis, indices.rank):
            raise ModelError(
                f"num_elementwise_dims is {num_elementwise_dims}, which is past its axis or its indices' rank"
            )
        if not shared and isinstance(indices.primitive, primitives.Constant | primitives.SizeTensor):
            return ops_indexing.lower_gather(data, indices, axis=axis)
        data, indices = in_one_batch([data, indices], shared)
        result = _gather_along(data, indices, axis, shared, resolve)
    return functools.reduce(lambda value, holds: arithmetic.where(holds, value, 0), is_inside, result)


def _gather_along(data: Value, indices: Value, axis: int, shared: int, resolve: ops_indexing.Resolver) -> Value:
    picked, rest = indices.shape[shared:], data.shape[axis + 1 :]
    spread = views.reshape(indices, (*indices.shape[:shared], *[1] * (axis - shared), *picked, *[1] * len(rest)))
    shape = (*data.shape[:axis], *picked, *rest)
    axes, positions = axes_of(shape), resolve(spread, data.shape[axis])
    return views.gather(data, shape, (*axes[:axis], positions, *axes[axis + len(picked) :]))


@lowers("Scatter")
def lower_scatter(data: Value, indices: Value, updates: Value, *, mode: str, axis: int, strongly_typed: int) -> Value:
    data, updates = alike([data, updates], strongly_typed)
    if mode == "ND":
        return ops_indexing.lower_scatter_nd(data, indices, updates)
    return ops_indexing.lower_scatter_elements(data, indices, updates, axis=axis)


@lowers("OneHot")
def lower_one_hot(indices: Value, values: Value, depth: Value, *, axis: int) -> Value:
    return ops_indexing.lower_one_hot(indices, depth, values, axis=axis)


@lowers("ReverseSequence")
def lower_reverse_sequence(data: Value, lengths: Value, *, batch_axis: int, sequence_axis: int) -> Value:
    return ops_indexing.lower_reverse_sequence(data, lengths, batch_axis=batch_axis, time_axis=sequence_axis)


@lowers("NonZero")
def lower_non_zero(data: Value, *, indices_type: str = "INT32") -> Value:
    return as_indices(ops_indexing.lower_non_zero(data), indices_type)


@lowers("NMS")
def lower_nms(
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    bounding_box_format: str,
    topk_box_limit: int,
    indices_type: str = "INT32",
) -> list[Value]:
    """ONNX's operator, with its rows then put in order of image and score."""
    if scores.rank != 3 or boxes.rank not in (3, 4) or topk_box_limit < 1:
        raise ModelError("it needs boxes [B, N, 4] or [B, N, C, 4], scores [B, N, C], and a positive topk_box_limit")
    check_floats(scores)
    images, count, classes = scores.shape
    scores = arithmetic.widen(scores)
    by_class = views.move_axis(_best(scores, topk_box_limit), 2, 1)
    if boxes.rank == 4:
        # Each class has its own boxes, so it is treated as an image.
        boxes = views.move_axis(views.broadcast_to(boxes, (images, count, classes, 4)), 2, 1)
        boxes, by_class = (
            views.reshape(boxes, (images * classes, count, 4)),
            views.reshape(by_class, (images * classes, 1, count)),
        )
    overlap, least_score = (arithmetic.cast(item or core.constant(0), scores.dtype) for item in (overlap, least_score))
    is_centred = bounding_box_format == "CENTER_SIZES"
    rows = lower_non_max_suppression(boxes, by_class, most, overlap, least_score, center_point_box=is_centred)
    image, label, box = (arithmetic.cast(views.select(rows, 1, column), DType.INT32) for column in range(3))
    if by_class.shape[0] != images:
        image, label = indexing.unravel(image, (images, classes))
    kept = rows.shape[0]
    order = sorting.sorted_places(views.gather(scores, (kept,), (image, box, label)), 0, kept, descending=True)
    if images != 1:
        order = views.take(order, sorting.sorted_places(views.take(image, order, 0), 0, kept, descending=False), 0)
    rows = views.take(views.stack([image, label, box], 1), order, 0)
    return [as_indices(rows, indices_type), core.size_scalar(kept, DType.INT32)]


def _best(scores: Value, limit: int) -> Value:
    """With -inf for those that are worse than an image's `limit` best."""
    flat = views.reshape(scores, (scores.shape[0], sizes.product(scores.shape[1:])))
    if sizes.high(flat.shape[1]) <= limit:
        return scores
    count = sizes.minimum(flat.shape[1], limit)
    last = views.narrow(sorting.sorted_places(flat, 1, count, descending=True), 1, count - 1, 1)
    is_worse = arithmetic.less(scores, views.unsqueeze(views.take_along(flat, last, 1), [2]))
    return arithmetic.where(is_worse, -math.inf, scores)
