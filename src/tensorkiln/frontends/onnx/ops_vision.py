"""ONNX's samplers and suppression of boxes, and TensorRT's EfficientNMS_TRT."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import ANY_DOMAIN, choice, lowers
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import boxes, core, reading, sampling, views
from tensorkiln.ir.ops.resize import Interpolation


def _check_ranks(**wanted: tuple[Value, int]) -> None:
    for role, (value, rank) in wanted.items():
        if value.rank != rank:
            raise ModelError(f"the {role} must have {rank} dimensions")


@lowers("GridSample")
def lower_grid_sample(
    image: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    interpolation = choice(Interpolation, "mode", mode.removeprefix("bi"))
    outside = choice(sampling.Outside, "padding_mode", padding_mode)
    return sampling.sample_grid(image, grid, interpolation, outside, corners=bool(align_corners))


def _register_roi_align(since: int, usual_mode: str) -> None:
    @lowers("RoiAlign", since)
    def lower(
        image: Value,
        regions: Value,
        owners: Value,
        *,
        coordinate_transformation_mode: str = usual_mode,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Value:
        _check_ranks(input=(image, 4), regions=(regions, 2), indices=(owners, 1))
        if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
            raise ModelError("mode must be avg or max, and the transformation half_pixel or output_half_pixel")
        is_centred = coordinate_transformation_mode == "half_pixel"
        left, top, right, bottom = (
            op.subtract(op.multiply(side, spatial_scale), 0.5 * is_centred) for side in boxes.coordinates(regions)
        )
        bins = [
            sampling.Bins(
                start, op.subtract(end, start) if is_centred else op.maximum(op.subtract(end, start), 1), count
            )
            for start, end, count in ((top, bottom, output_height), (left, right, output_width))
        ]
        return sampling.align_regions(image, owners, bins, max(sampling_ratio, 0), largest=mode == "max")


_register_roi_align(10, "output_half_pixel")
_register_roi_align(16, "half_pixel")


@lowers("MaxRoiPool")
def lower_max_roi_pool(
    image: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    _check_ranks(input=(image, 4), regions=(regions, 2))
    if len(pooled_shape) != 2:
        raise ModelError("pooled_shape must have 2 entries")
    regions = views.broadcast_to(regions, (regions.shape[0], 5))
    scaled = (op.multiply(side, spatial_scale) for side in boxes.coordinates(views.narrow(regions, 1, 1, 4)))
    left, top, right, bottom = (op.with_sign_of(op.floor(op.add(op.absolute(side), 0.5)), side) for side in scaled)
    bins = [
        sampling.Bins(start, op.maximum(op.add(op.subtract(end, start), 1), 1), count)
        for start, end, count in zip((top, left), (bottom, right), pooled_shape, strict=True)
    ]
    return sampling.pool_regions(image, op.cast(views.select(regions, 1, 0), DType.INT32), bins)


@lowers("NonMaxSuppression")
def lower_non_max_suppression(
    given: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    _check_ranks(boxes=(given, 3), scores=(scores, 3))
    images, _, count = scores.shape
    corners = boxes.corners(
        boxes.coordinates(views.broadcast_to(given, (images, count, 4))), centred=bool(center_point_box)
    )
    limits = (0, sizes.typical(count), sizes.high(count))
    (kept,) = (0,) if most is None else reading.clamped_sizes(views.reshape(most, ()), "the most boxes", [limits])
    overlap = core.constant(0, DType.FLOAT32) if overlap is None else views.reshape(overlap, ())
    return boxes.select_by_class(corners, scores, kept, overlap, least_score and views.reshape(least_score, ()))


@lowers("EfficientNMS_TRT", domain=ANY_DOMAIN)
def lower_efficient_nms(
    given: Value,
    scores: Value,
    anchors: Value | None = None,
    *,
    iou_threshold: float,
    max_output_boxes: int,
    score_threshold: float,
    background_class: int | Sequence[int] = -1,
    box_coding: int = 0,
    class_agnostic: int = 0,
    plugin_namespace: str = "",
    plugin_version: str = "1",
    score_activation: int = 0,
) -> list[Value]:
    del plugin_namespace
    if str(plugin_version) != "1" or not isinstance(max_output_boxes, int) or max_output_boxes < 1:
        raise ModelError("plugin_version must be 1, and max_output_boxes a positive number")
    given = views.unsqueeze(given, [2]) if given.rank == 3 else given
    _check_ranks(boxes=(given, 4), scores=(scores, 3))
    numbers = boxes.coordinates(given)
    if anchors is not None:
        numbers = _decoded(numbers, boxes.coordinates(views.unsqueeze(anchors, [-2])), centred=bool(box_coding))
    corners = [views.broadcast_to(side, scores.shape) for side in boxes.corners(numbers, centred=bool(box_coding))]
    real = op.sigmoid(op.widen(scores)) if score_activation else op.widen(scores)
    passing = op.less_equal(score_threshold, real)
    for background in background_class if isinstance(background_class, Sequence) else [background_class]:
        passing = op.both(passing, op.invert(op.equal(core.positions(scores.shape, 2), background)))
    found = boxes.detect(corners, real, passing, max_output_boxes, iou_threshold, across_classes=bool(class_agnostic))
    return [found.count, op.cast(found.boxes, given.dtype), op.cast(found.scores, scores.dtype), found.classes]


def _decoded(numbers: Sequence[Value], anchors: Sequence[Value], *, centred: bool) -> list[Value]:
    if not centred:
        return list(map(op.add, numbers, anchors))
    centres = [op.add(op.multiply(numbers[side], anchors[side + 2]), anchors[side]) for side in range(2)]
    return centres + [op.multiply(op.exp(numbers[side]), anchors[side]) for side in (2, 3)]
