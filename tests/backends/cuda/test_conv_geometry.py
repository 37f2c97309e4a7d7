"""A window's views read just what the kernel's own indices do."""

import itertools
import math
import random

import pytest

from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.tile.conv_geometry import window_of
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction
from tests.support.real_sizes import SAME, kernels_of

BACKEND = CudaBackend(ARCHITECTURES[90])
HALVING = {"strides": [2, 2]}


def gemms(make):
    return [kernel for kernel in kernels_of(make, BACKEND) if isinstance(kernel, Contraction)]


def random_layer(net, own):
    rank, channels = own.choice([1, 2, 2, 2, 3]), own.choice([3, 16, 32])
    x = net.Relu(net.input(own.randint(1, 3), channels, *(own.randint(7, 10) for _ in range(rank))))
    taps, strides, dilations = (
        [own.choice(choices) for _ in range(rank)] for choices in ([1, 2, 3, 3], [1, 2], [1, 1, 2])
    )
    pads, group = [own.randint(0, count - 1) for count in taps * 2], own.choice([1, 1, 2]) if channels > 3 else 1
    layer = own.choice([net.conv, net.conv, net.deconv])
    return layer(x, channels, 16, *taps, strides=strides, dilations=dilations, pads=pads, group=group)


def check_reads(kernel, window, pick=sizes.typical):
    """At the edges of the first and last groups, with each dynamic size as `pick` has it."""

    def number(size, **places):
        return sizes.rebuilt(size, lambda atom: places[atom.name] if atom.variables else pick(atom))

    plane, strides = (list(map(number, own)) for own in (window.plane, window.strides))

    def address(view, pixel, batch):
        """None for padding."""
        inside = all(0 <= index < number(extent) for index, extent in zip(pixel, view.extents, strict=True))
        start = number(view.origin + window.group_offset, batch=batch)
        return start + sum(map(math.prod, zip(pixel, strides, strict=True))) if inside else None

    edges = itertools.product(*({0, (extent - 2) % extent, extent - 1} for extent in plane))
    for pixel, tap, batch in itertools.product(edges, window.taps, {0, kernel.batch.extent - 1}):
        places = {"batch": batch, "m": sizes.flatten_index(pixel, plane), "tap": tap.number, "k": 0}
        offset, *conditions = (number(index, **places) for index in kernel.left.indices)
        moved = [number(sum(own), batch=batch) for own in zip(pixel, tap.shift, tap.view.drift, strict=True)]
        got = address(tap.view, moved, batch) if kernel.has_tap(batch, tap.number) else None
        assert got == (offset if min(conditions, default=0) >= 0 else None)
    for view in {tap.view for tap in window.taps}:
        last = address(view, [number(extent) - 1 for extent in view.extents], kernel.batch.extent - 1) + kernel.k.extent
        assert 0 <= number(view.origin) < last <= number(math.prod(kernel.slots[kernel.left.buffer].shape))


@pytest.mark.parametrize("first", [0, 20])
def test_views_of_random_convolutions(first):
    kernels = [
        kernel
        for own in map(random.Random, range(first, first + 20))
        for kernel in gemms(lambda net, own=own: random_layer(net, own))
    ]
    found = [(kernel, window) for kernel in kernels if (window := window_of(kernel))]
    assert len(found) > len(kernels) / 2
    for kernel, window in found:
        check_reads(kernel, window)


DYNAMIC = {
    "strided": lambda net, x: net.conv(x, 16, 16, 3, 3, **HALVING, **SAME),
    "unpadded": lambda net, x: net.conv(net.conv(x, 16, 16, 3, 3), 16, 16, 3, 3, **HALVING),
    "padded at the end": lambda net, x: net.conv(x, 16, 16, 3, 3, **HALVING, pads=[0, 0, 1, 1]),
    "padded by parity": lambda net, x: net.conv(x, 16, 16, 3, 3, **HALVING, auto_pad="SAME_UPPER"),
    "upsampled": lambda net, x: net.conv(net.Resize(x, None, [1.0, 1, 2, 2]), 16, 16, 3, 3, **SAME),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_tma_can_load_images_of_any_size(name):
    for kernel in gemms(lambda net: DYNAMIC[name](net, net.Relu(net.input((1, 2, 4), 16, (9, 12, 64), (8, 13, 63))))):
        for pick in (sizes.low, sizes.typical):
            check_reads(kernel, window_of(kernel), pick)
