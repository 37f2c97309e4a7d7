"""TensorRT's and mmdeploy's plugins that sample images: deformable attention and convolution, crops and grids."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_linear import lower_deform_conv
from tensorkiln.frontends.onnx.ops_plugins import check_counts, plugin
from tensorkiln.frontends.onnx.ops_vision import check_ranks, lower_grid_sample
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, reductions, views

_MOST_PIXELS = 1 << 24
"""Up to here, float32 holds every place exactly."""
_INTERPOLATIONS, _BORDERS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


def _neighbours(fraction: Value, extent: Value) -> list[tuple[Value, Value, Value]]:
    """The two pixels around a position from 0 to 1 over `extent`: each one's place, weight, and whether it exists."""
    position = op.subtract(op.multiply(fraction, extent), 0.5)
    below = op.floor(position)
    weight = op.subtract(position, below)
    taps = (below, op.subtract(1, weight)), (op.add(below, 1), weight)
    return [(at, share, op.both(op.less_equal(0, at), op.less(at, extent))) for at, share in taps]


@plugin("MultiscaleDeformableAttnPlugin_TRT", versions=("1", "2"))
def lower_deformable_attention(values: Value, shapes: Value, starts: Value, points: Value, weights: Value) -> Value:
    """A weighted sum of bilinear samples, from images that lie end to end in `values` and whose shapes are data.

    Places are floats until they are looked up, so that fusion takes this for a sampler and makes it one kernel.
    """
    core.keep_precision()
    check_ranks(values=(values, 4), shapes=(shapes, 2), starts=(starts, 1), locations=(points, 6), weights=(weights, 5))
    (batch, _, heads, size), (_, queries, _, levels, count) = values.shape, weights.shape
    core.require_at_least(_MOST_PIXELS, values.shape[1], "it takes up to {left} pixels, not {right}")
    spread, shape = (batch, queries, heads, levels, count), (batch, queries, heads, levels, count, size)
    points, shapes = op.widen(views.broadcast_to(points, (*spread, 2))), views.broadcast_to(shapes, (levels, 2))
    height, width, start = (
        views.reshape(op.cast(own, points.dtype), (levels, 1, 1))
        for own in (views.select(shapes, 1, 0), views.select(shapes, 1, 1), starts)
    )
    rows, columns = (
        _neighbours(views.narrow(points, 5, 1, 1), height),
        _neighbours(views.narrow(points, 5, 0, 1), width),
    )
    image, _, head, _, _, channel = axes_of(shape)
    terms = []
    for (row, down, has_row), (column, across, has_column) in itertools.product(rows, columns):
        is_inside = op.both(has_row, has_column)
        place = op.cast(op.where(is_inside, op.add(op.add(op.multiply(row, width), column), start), 0), DType.INT32)
        pixel = op.widen(views.gather(values, shape, (image, place, head, channel)))
        terms.append(op.where(is_inside, op.multiply(pixel, op.multiply(down, across)), 0))
    shares = views.unsqueeze(op.widen(views.broadcast_to(weights, spread)), [5])
    total = reductions.total(op.multiply(functools.reduce(op.add, terms), shares), [3, 4])
    return op.cast(views.squeeze(total, [3, 4]), values.dtype)


@plugin("MMCVMultiScaleDeformableAttention")
def lower_mmcv_deformable_attention(
    values: Value, shapes: Value, starts: Value, points: Value, weights: Value, *, im2col_step: int = 0
) -> Value:
    del im2col_step  # It only sets how many images its kernel takes at a time.
    result = lower_deformable_attention(values, shapes, starts, points, weights)
    return views.reshape(result, (*result.shape[:2], result.shape[2] * result.shape[3]))


@plugin("ModulatedDeformConv2d", versions=("1", "2"))
def lower_modulated_deform_conv(
    data: Value,
    offsets: Value,
    mask: Value | None,
    weights: Value,
    bias: Value | None = None,
    *,
    deformable_group: int = 1,
    dilation: Sequence[int] = (),
    group: int = 1,
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
) -> Value:
    check_counts(group=group, deformable_group=deformable_group)
    return lower_deform_conv(
        *(data, op.cast(weights, data.dtype), offsets, bias and op.cast(bias, data.dtype), mask),
        dilations=dilation,
        group=group,
        offset_group=deformable_group,
        pads=(*padding, *padding),
        strides=stride,
    )


@plugin("MMCVModulatedDeformConv2d")
def lower_mmcv_modulated_deform_conv(
    data: Value,
    offsets: Value,
    mask: Value | None,
    weights: Value,
    bias: Value | None = None,
    *,
    deform_groups: int = 1,
    dilation: Sequence[int] = (),
    groups: int = 1,
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
) -> Value:
    return lower_modulated_deform_conv(
        *(data, offsets, mask, weights, bias),
        deformable_group=deform_groups,
        dilation=dilation,
        group=groups,
        padding=padding[::2] if len(padding) == 4 else padding,  # Its exporter may write each one twice.
        stride=stride,
    )


@plugin("MMCVDeformConv2d")
def lower_mmcv_deform_conv(
    data: Value,
    offsets: Value,
    weights: Value,
    *,
    bias: int = 0,
    deform_groups: int = 1,
    dilation: Sequence[int] = (),
    groups: int = 1,
    im2col_step: int = 0,
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
) -> Value:
    del im2col_step
    if bias:
        raise ModelError("it has no input for a bias, so its attribute bias must be 0")
    return lower_mmcv_modulated_deform_conv(
        *(data, offsets, None, weights),
        deform_groups=deform_groups,
        dilation=dilation,
        groups=groups,
        padding=padding,
        stride=stride,
    )


@plugin("grid_sampler")
def lower_grid_sampler(
    image: Value, grid: Value, *, align_corners: int = 0, interpolation_mode: int = 0, padding_mode: int = 0
) -> Value:
    if not {interpolation_mode, padding_mode} <= {0, 1, 2}:
        raise ModelError("interpolation_mode and padding_mode must each be 0, 1 or 2, as in torch.grid_sampler")
    mode, border = _INTERPOLATIONS[interpolation_mode], _BORDERS[padding_mode]
    return lower_grid_sample(image, grid, align_corners=align_corners, mode=mode, padding_mode=border)


@plugin("CropAndResize")
@plugin("CropAndResizeDynamic", versions=("1", "2"))
def lower_crop_and_resize(image: Value, regions: Value, *, crop_height: int, crop_width: int) -> Value:
    """TensorFlow's: regions are (top, left, bottom, right), from 0 to 1 between the centres of the corner pixels."""
    check_counts(crop_height=crop_height, crop_width=crop_width)
    if image.rank != 4 or regions.rank not in (3, 4):
        raise ModelError("it takes images [N, C, H, W] and regions [N, B, 4, 1]")
    (batch, channels, *_), count = image.shape, regions.shape[1]
    corners, shape = op.widen(views.reshape(regions, (batch, count, 4, 1))), (batch, count, crop_height, crop_width)

    def along(side: int, *extents: int) -> Value:
        steps = np.linspace(0, 1, max(extents)) if max(extents) > 1 else np.array(0.5)
        first, last = (views.narrow(corners, 2, at, 1) for at in (side, side + 2))
        share = core.constant(steps.reshape(extents), corners.dtype)
        return views.broadcast_to(op.add(op.multiply(first, op.subtract(1, share)), op.multiply(last, share)), shape)

    down, across = along(0, crop_height, 1), along(1, 1, crop_width)
    grid = op.subtract(op.multiply(views.stack([across, down], 4), 2), 1)
    tall = views.reshape(grid, (batch, count * crop_height, crop_width, 2))
    crops = lower_grid_sample(image, tall, align_corners=1, padding_mode="border")
    crops = views.move_axis(views.reshape(crops, (batch, channels, *shape[1:])), 1, 2)
    is_inside = op.both(op.less_equal(0, op.minimum(down, across)), op.less_equal(op.maximum(down, across), 1))
    return op.where(views.unsqueeze(is_inside, [2]), crops, 0)
