"""Samplers, suppression of boxes, transforms, and other operators of detection and speech."""

import numpy as np

from tests.suite.catalogue import case


def boxes(net, *shape, side=10, size=4):
    def sample(whole):
        corner = net.rng.uniform(-1, side, (*whole[:-1], 2))
        return np.concatenate([corner, corner + net.rng.uniform(0.2, size, corner.shape)], -1)

    return net.input(*shape, 4, sample=sample)


@case()
def suppression_by_class(net):
    batch, count = ("batch", 1, 2, 2), ("count", 1, 30, 60)
    threshold = net.in_turn([9.0], [0.0], [-0.5], dtype=np.float32)
    return net.NonMaxSuppression(boxes(net, batch, count), net.input(batch, 3, count), [5], [0.2], threshold)


@case()
def suppression_without_a_limit(net):
    return net.NonMaxSuppression(boxes(net, 1, 200, side=25), net.input(1, 1, 200), [2**63 - 1], [0.3])


@case()
def regions_of_interest(net):
    count = ("count", 1, 3, 4)
    image, regions, owners = net.input(2, 3, (4, 7, 9), 8), boxes(net, count, side=6, size=9), net.integers(0, 2, count)
    settings = {"output_height": 2, "output_width": 3}
    huge = net.Mul(net.Sub(regions, [4.0, 4.0, 0.0, 0.0]), 9.0)
    return [
        net.RoiAlign(image, regions, owners, spatial_scale=0.8, **settings),
        net.RoiAlign(image, huge, owners, **settings),
        net.RoiAlign(image, huge, owners, mode="max", **settings),
        net.RoiAlign(image, regions, owners, sampling_ratio=2, mode="max", **settings),
        net.MaxRoiPool(image, net.Pad(regions, [0, 1, 0, 0], 1.0), pooled_shape=[2, 3]),
    ]


@case(opset=20, halves=True)
def grid_samples(net):
    batch = ("batch", 1, 2, 2)
    image, grid = net.conv(net.input(batch, 2, (2, 5, 6), 7), 2, 3, 1, 1), net.input(batch, 4, 3, 2)
    return [
        net.GridSample(image, grid),
        net.GridSample(image, grid, mode="nearest", padding_mode="border", align_corners=1),
        net.GridSample(image, grid, mode="cubic", padding_mode="reflection"),
    ]


@case(opset=26)
def deformed_windows(net):
    x, offsets, mask = net.input(2, 4, 5, 6), net.input(2, 16, 3, 5), net.input(2, 8, 3, 5)
    settings = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0], "kernel_shape": [2, 2]}
    return net.DeformConv(x, net.weights(6, 2, 2, 2), offsets, net.weights(6), mask, **settings)


@case()
def pools_and_their_inverses(net):
    x = net.input((1, 2, 3), 2, 6, 8)
    pooled, places = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    columns = net.Col2Im(net.input(1, 12, 12), [5, 6], [2, 3], strides=[2, 1], pads=[1, 1, 0, 1], dilations=[1, 2])
    return [
        net.MaxUnpool(pooled, places, kernel_shape=[2, 2], strides=[2, 2]),
        *net.MaxPool(x, kernel_shape=[3, 2], pads=[1, 1, 1, 1], storage_order=1, outputs=2),
        net.LpPool(x, kernel_shape=[2, 3], p=3),
        net.GlobalLpPool(x),
        columns,
    ]


@case(opset=26)
def fourier_transforms(net):
    real, whole = net.input(2, (3, 10, 13), 1), net.input(1, 360, 2)
    return [
        net.DFT(real, onesided=1),
        net.DFT(whole, inverse=1),
        net.DFT(net.input(2, 5, 2), 9, inverse=1, onesided=1),
        net.STFT(net.input(1, 40, 1), 6, net.HannWindow(16)),
    ]


@case()
def einstein_sums(net):
    batch = ("batch", 1, 2, 3)
    x, y = net.input(batch, 3, 4, 5), net.input(batch, 1, 5, 6)
    return [
        net.Einsum(x, y, equation="...ij,...jk->...ki"),
        net.Einsum(x, net.weights(4, 3), net.input(5), equation="bhij,ih,j->b"),
        net.Einsum(net.input(3, 3, 2), net.input(4), equation="iij,k"),
        net.Det(net.input(batch, 5, 5)),
    ]


@case(opset=21)
def quantised_layers(net):
    x, integers = net.input((1, 2, 3), 4, 5, 5), net.integers(0, 256, 2, 4, 5, 5, dtype=np.uint8)
    weights = net.rng.integers(-60, 60, (6, 4, 3, 3)).astype(np.int8)
    scales, zeros = np.array([0.5, 0.25, 0.125, 1], np.float32) / 8, np.array([3, -7, 0, 100], np.int8)
    zero = np.uint8(120)
    return [
        net.DequantizeLinear(net.QuantizeLinear(x, scales, zeros), scales, zeros),
        net.ConvInteger(integers, weights.view(np.uint8), zero, pads=[1] * 4),
        net.QLinearConv(integers, 0.5, zero, weights, 2.0**-6, np.int8(0), 4.0, zero, np.arange(6, dtype=np.int32)),
        net.MatMulInteger(integers, weights.reshape(-1)[:15].reshape(5, 3), zero),
        *net.DynamicQuantizeLinear(x, outputs=3),
    ]
