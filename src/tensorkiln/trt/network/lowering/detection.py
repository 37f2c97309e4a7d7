"""The last stages of Caffe's detectors, with the fixed-size outputs that TensorRT's plugins give them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_plugins import next_above
from tensorkiln.frontends.onnx.ops_vision import check_ranks, lower_max_roi_pool
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import boxes, core, views
from tensorkiln.trt.network.lowering.common import Integers, lowers


def _moved(centres: Sequence[Value], extents: Sequence[Value], offsets: Sequence[Value]) -> list[Value]:
    """The corners of anchors that are shifted by a share of their size, and scaled by an exponential."""
    middles = map(op.add, centres, map(op.multiply, offsets[:2], extents))
    return boxes.corners([*middles, *map(op.multiply, map(op.exp, offsets[2:]), extents)], centred=True)


@lowers("DetectionOutput")
def lower_detection_output(
    offsets: Value,
    scores: Value,
    priors: Value,
    *,
    background: int,
    classes: int,
    clips_first: int,
    coding: str,
    has_variances: int,
    keep_top_k: int,
    least_score: float,
    overlap: float,
    shares_boxes: int,
    top_k: int,
) -> list[Value]:
    """Rows of image, label, score and corners, best first, and their count. The rest have the label -1."""
    core.keep_precision()
    images, own = offsets.shape[0], 1 if shares_boxes else classes
    count = core.static([sizes.product(priors.shape[1:])], "the number of priors")[0] // 8
    if not (classes and top_k and keep_top_k):
        raise ModelError("num_classes, top_k and keep_top_k can't be 0")
    core.require_equal(sizes.product(offsets.shape[1:]), count * own * 4, "it has {left} offsets, not {right}")
    core.require_equal(sizes.product(scores.shape[1:]), count * classes, "it has {left} scores, not {right}")
    priors = views.reshape(views.select(priors, 0, 0), (2, count, 1, 4))
    anchors, variances = (boxes.coordinates(views.select(priors, 0, place)) for place in range(2))
    moves = boxes.coordinates(views.reshape(offsets, (images, count, own, 4)))
    moves = list(map(op.multiply, moves, variances)) if has_variances else moves
    extents = list(map(op.subtract, anchors[2:], anchors[:2]))
    if coding == "CENTER_SIZE":
        corners = _moved([op.multiply(total, 0.5) for total in map(op.add, anchors[:2], anchors[2:])], extents, moves)
    else:
        corners = list(map(op.add, anchors, moves if coding == "CORNER" else map(op.multiply, moves, extents * 2)))
    real = op.widen(views.reshape(scores, (images, count, classes)))
    corners = [views.broadcast_to(op.clip(side, 0, 1) if clips_first else side, real.shape) for side in corners]
    passing = op.both(op.less(least_score, real), op.invert(op.equal(core.positions(real.shape, 2), background)))
    top_k = top_k if top_k > 0 else count
    most = keep_top_k if keep_top_k > 0 else min(top_k, count) * classes
    found = boxes.detect_by_class(corners, real, passing, most, next_above(overlap), top_k, (0, 0))
    shape = found.classes.shape
    labels = op.where(found.are_real, found.classes, -1)
    columns = [op.cast(views.broadcast_to(own, shape), real.dtype) for own in (core.positions(shape, 0), labels)]
    rows = views.concat([views.stack([*columns, found.scores], 2), op.clip(found.boxes, 0, 1)], 2)
    return [op.cast(views.unsqueeze(rows, [1]), scores.dtype), views.reshape(found.count, (images, 1, 1, 1))]


@lowers("RPROI")
def lower_region_proposals(
    scores: Value,
    offsets: Value,
    maps: Value,
    info: Value,
    *,
    heights: Sequence[float],
    least_size: float,
    most: int,
    overlap: float,
    pooled_shape: Integers,
    spatial_scale: float,
    stride: int,
    top_k: int,
    widths: Sequence[float],
) -> list[Value]:
    """Each image's best regions, padded with zeros, and `maps` pooled in them. `info` is height, width and scale."""
    core.keep_precision()
    check_ranks(scores=(scores, 4), offsets=(offsets, 4), features=(maps, 4))
    images, anchors, space = scores.shape[0], len(widths), scores.shape[2:]
    core.require_equal(scores.shape[1], 2 * anchors, "its scores have {left} channels, but its anchors need {right}")
    real = op.widen(views.narrow(scores, 1, anchors, anchors))
    moves = boxes.coordinates(views.move_axis(views.reshape(offsets, (images, anchors, 4, *space)), 2, -1))
    cells = (op.cast(core.positions(real.shape, axis), real.dtype) for axis in (3, 2))
    centres = [op.add(op.multiply(cell, stride), (stride - 1) / 2) for cell in cells]
    extents = [core.constant(np.reshape(own, (-1, 1, 1)), real.dtype) for own in (widths, heights)]
    info = op.widen(views.reshape(info, (images, 1, 1, 1, 3)))
    height, width, scale = (views.select(info, -1, place) for place in range(3))
    limits = [op.subtract(width, 1), op.subtract(height, 1)] * 2
    corners = list(map(op.minimum, (op.maximum(side, 0) for side in _moved(centres, extents, moves)), limits))
    narrowest = op.add(op.minimum(*map(op.subtract, corners[2:], corners[:2])), 1)
    passing = op.less_equal(op.multiply(scale, least_size), narrowest)
    *corners, real, passing = (
        views.reshape(own, (images, sizes.product(own.shape[1:]), 1)) for own in (*corners, real, passing)
    )
    found = boxes.detect_by_class(corners, real, passing, most, next_above(overlap), top_k, (1, 1)).boxes
    owners = views.broadcast_to(op.cast(core.positions((images, most, 1), 0), found.dtype), (images, most, 1))
    regions = views.reshape(views.concat([owners, found], 2), (images * most, 5))
    pooled = lower_max_roi_pool(maps, regions, pooled_shape=pooled_shape, spatial_scale=spatial_scale)
    return [op.cast(views.unsqueeze(found, [1]), maps.dtype), views.reshape(pooled, (images, most, *pooled.shape[1:]))]
