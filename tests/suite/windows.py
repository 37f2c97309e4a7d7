"""Pooling and resizing."""

import numpy as np

from tests.suite.catalogue import case

HEIGHT, WIDTH = (3, 7, 10), (4, 8, 13)


def _features(net):
    """A tensor with its channels last."""
    return net.conv(net.input(2, 16, HEIGHT, WIDTH), 16, 20, 1, 1)


@case(halves=True)
def max_pools(net):
    x = _features(net)
    return [
        net.MaxPool(x, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 2, 1]),
        net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
        net.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 3]),
        net.MaxPool(x, kernel_shape=[5, 5], auto_pad="SAME_LOWER", strides=[2, 1]),
        net.GlobalMaxPool(x),
    ]


@case()
def average_pools(net):
    x = net.input(2, 3, HEIGHT, WIDTH)
    options = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 1]}
    pools = [net.AveragePool(x, ceil_mode=up, count_include_pad=pad, **options) for up in (0, 1) for pad in (0, 1)]
    dilated = net.AveragePool(x, kernel_shape=[2, 3], dilations=[2, 2], pads=[1, 2, 1, 2])
    return [*pools, dilated, net.AveragePool(x, kernel_shape=[2, 4], auto_pad="SAME_UPPER"), net.GlobalAveragePool(x)]


@case()
def pools_in_1d_and_3d(net):
    line, volume = net.input(2, 3, (5, 30, 37)), net.input(1, 2, 4, 5, 6)
    return [
        net.MaxPool(line, kernel_shape=[5], strides=[3], ceil_mode=1),
        net.AveragePool(line, kernel_shape=[4], pads=[2, 3]),
        net.MaxPool(volume, kernel_shape=[2, 3, 2], strides=[2, 1, 2], pads=[1, 1, 0, 0, 1, 1]),
        net.AveragePool(volume, kernel_shape=[3, 3, 3], pads=[1] * 6),
        net.MaxPool(net.input(1, 2, 9, dtype=np.int8), kernel_shape=[3], pads=[1, 1]),
    ]


@case()
def nearest_resizes(net):
    x = net.input(1, 2, HEIGHT, WIDTH)
    return [
        net.Resize(x, None, [1.0, 1.0, *scales], coordinate_transformation_mode=coordinates, nearest_mode=rounding)
        for scales, coordinates, rounding in (
            ((2.0, 3.0), "asymmetric", "floor"),
            ((2.0, 3.0), "asymmetric", "round_prefer_ceil"),
            ((3.0, 2.0), "half_pixel", "round_prefer_floor"),
            ((2.0, 2.0), "half_pixel", "ceil"),
            ((0.5, 1.5), "pytorch_half_pixel", "round_prefer_floor"),
            ((0.7, 2.0), "align_corners", "floor"),
        )
    ]


@case(halves=True)
def linear_resizes(net):
    x = _features(net)
    modes = ("half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    return [
        net.Resize(x, None, [1.0, 1.0, 1.7, 0.6], mode="linear", coordinate_transformation_mode=mode) for mode in modes
    ]


@case()
def cubic_and_antialiased_resizes(net):
    x = net.input(1, 2, 12, (6, 9, 14))
    return [
        net.Resize(x, None, None, [1, 2, 17, 5], mode="cubic"),
        net.Resize(x, None, [1.0, 1.0, 0.5, 2.0], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
        net.Resize(x, None, None, [1, 2, 3, 4], mode="linear", antialias=1),
        net.Resize(x, None, [1.0, 1.0, 0.5, 0.5], mode="cubic", antialias=1),
    ]


@case()
def resize_options(net):
    x = net.input(1, 2, 6, 8)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": "linear"}
    return [
        net.Resize(x, [0.0, 0.0, 0.3, -0.2, 1.0, 1.0, 1.2, 0.7], None, [1, 2, 4, 5], **crop),
        net.Resize(x, None, None, [9, 9], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        net.Resize(x, None, None, [1, 2, 1, 1], mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
        net.Resize(net.input(1, 1, 3, 3, 4), None, [1.0, 1.0, 2.0, 2.0, 1.5], mode="linear"),
    ]


@case()
def resize_to_computed_sizes(net):
    """As PyTorch exports `interpolate`: to another tensor's size, and by a factor applied in float."""
    x, other = net.input(1, 2, HEIGHT, WIDTH), net.input(1, 1, (5, 9, 20), (2, 16, 17))
    front, space = net.Slice(net.Shape(x), [0], [2]), net.Shape(x, start=2)
    scaled = net.Cast(net.Floor(net.Mul(net.Cast(space, to=1), 1.5)), to=7)
    sizes = (net.Concat(front, back, axis=0) for back in (net.Shape(other, start=2), scaled))
    return [net.Resize(x, None, None, size, mode="linear") for size in sizes]


@case(opset=9)
def upsample(net):
    x = net.input(1, 2, HEIGHT, 4)
    return [net.Upsample(x, [1.0, 1.0, 2.0, 1.5], mode=mode) for mode in ("nearest", "linear")]


@case(opset=10)
def resize_of_opset_10(net):
    x = net.input(1, 2, HEIGHT, 8)
    return [net.Resize(x, [1.0, 1.0, 2.0, 0.5], mode=mode) for mode in ("nearest", "linear")]


@case()
def local_response_norm(net):
    return net.LRN(net.input(2, 7, 3, 4), size=5, alpha=0.5, bias=2.0)
