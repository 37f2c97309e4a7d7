"""The layers of SSD and Faster R-CNN, which TensorRT has as plugins. Here they are generated code."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx

from tensorkiln.errors import ModelError
from tensorkiln.trt.blueprint import DOMAIN
from tensorkiln.trt.network import ITensor, LayerType
from tensorkiln.trt8.caffe import standard
from tensorkiln.trt8.caffe.schema import member
from tensorkiln.trt8.caffe.site import Blob, Site, translates


def _plugin(site: Site, op_type: str, **attributes: Any) -> list[ITensor]:
    """Both have two outputs."""
    tensors = {str(place): blob.tensor for place, blob in enumerate(site.bottoms)}
    name, outputs = site.network._graph.next_names("PluginV2", 2)
    node = onnx.helper.make_node(op_type, list(tensors), outputs, name, domain=DOMAIN, **attributes)
    return site.outputs(site.network._add_node(node, LayerType.PLUGIN_V2, tensors))


@translates("Normalize", "norm_param")
def _normalize(site: Site, given: Any, data: Blob) -> Blob:
    axes = range(1, len(data.shape) if given.across_spatial else 2)
    norms = standard.reduce(site, "SUM", standard.elementwise(site, "PROD", data, data), axes)
    unit = standard.elementwise(site, "DIV", data, standard.power(site, norms, shift=given.eps, exponent=0.5))
    shape = [] if given.channel_shared else [data.shape[data.axis(1)]]
    return standard.affine(site, unit, 1, shape, site.take(*shape), None)


@translates("PriorBox", "prior_box_param")
def _prior_box(site: Site, given: Any, features: Blob, image: Blob) -> Blob:
    """A constant: each cell's boxes as corners in [0, 1], and then their variances."""
    if len(features.shape) != 4 or len(image.shape) != 4:
        raise ModelError("both of its bottoms must have 4 axes")
    numbers = [*given.min_size, *given.max_size, *given.aspect_ratio]
    if not given.min_size or min(numbers) <= 0 or len(given.max_size) not in (0, len(given.min_size)):
        raise ModelError("it needs a min_size, a max_size for each or for none, and positive sizes and ratios")
    if len(given.variance) not in (0, 1, 4):
        raise ModelError(f"it needs 1 variance or 4, not {len(given.variance)}")
    ratios = [1.0]
    for ratio in given.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if given.flip else [ratio]
    sizes = []
    for least, most in itertools.zip_longest(given.min_size, given.max_size):
        sizes += [(side, side) for side in ([least, math.sqrt(least * most)] if most else [least])]
        sizes += [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios[1:]]
    width, height = given.img_w or given.img_size or image.shape[3], given.img_h or given.img_size or image.shape[2]
    rows, columns = features.shape[2:]
    across = (np.arange(columns) + given.offset) * (given.step_w or given.step or width / columns)
    down = (np.arange(rows) + given.offset) * (given.step_h or given.step or height / rows)
    centres, halves = np.stack(np.meshgrid(across, down), -1)[:, :, None], np.array(sizes) / 2
    boxes = np.concatenate([centres - halves, centres + halves], -1) / [width, height, width, height]
    both = np.stack(np.broadcast_arrays(boxes.clip(0, 1) if given.clip else boxes, list(given.variance) or 0.1))
    return Blob(site.constant(features, 1, (2, boxes.size), both).tensor, 3, features.start)


@translates("DetectionOutput", "detection_output_param")
def _detection_output(site: Site, given: Any, offsets: Blob, _scores: Blob, _priors: Blob) -> list[Blob]:
    """The second top, which only TensorRT has, counts each image's detections."""
    if given.nms_param.eta != 1:
        raise ModelError("the eta of its nms_param must be 1")
    outputs = _plugin(
        site,
        "DetectionOutput",
        background=given.background_label_id,
        classes=given.num_classes,
        clips_first=given.clip,
        coding=member(given, "code_type"),
        has_variances=not given.variance_encoded_in_target,
        keep_top_k=given.keep_top_k,
        least_score=given.confidence_threshold,
        overlap=given.nms_param.nms_threshold,
        shares_boxes=given.share_location,
        top_k=given.nms_param.top_k,
    )
    return [Blob(tensor, 4, offsets.start) for tensor in outputs[: site.top_count]]


@translates("RPROI", "region_proposal_param", "roi_pooling_param")
def _proposals(
    site: Site, given: Any, pooling: Any, scores: Blob, _offsets: Blob, _maps: Blob, _info: Blob
) -> list[Blob]:
    """The layers after it take each region for an image."""
    stride, ratios, scales = given.feature_stride, list(given.anchor_ratio), list(given.anchor_scale)
    counts = (stride, given.prenms_top, given.nms_max_out, pooling.pooled_h, pooling.pooled_w, len(ratios), len(scales))
    if min(*counts, *ratios, *scales) <= 0:
        raise ModelError("its counts, feature_stride, anchor_ratio and anchor_scale must be given, and positive")
    widths = [math.floor(stride / math.sqrt(ratio) + 0.5) for ratio in ratios]
    heights = [math.floor(width * ratio + 0.5) for width, ratio in zip(widths, ratios, strict=True)]
    regions, pooled = _plugin(
        site,
        "RPROI",
        heights=[height * scale for height in heights for scale in scales],
        least_size=given.min_box_size,
        most=given.nms_max_out,
        overlap=given.iou_threshold,
        pooled_shape=[pooling.pooled_h, pooling.pooled_w],
        spatial_scale=pooling.spatial_scale,
        stride=stride,
        top_k=given.prenms_top,
        widths=[width * scale for width in widths for scale in scales],
    )
    return [Blob(regions, 4, scores.start), Blob(pooled, 4, scores.start + 1)]
