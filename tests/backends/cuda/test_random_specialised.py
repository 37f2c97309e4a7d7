"""Random layers, each with one of the warp-specialised GEMM's variants, whatever the cost model says of it."""

import dataclasses

import pytest

from tensorkiln.backends.cuda.gemm import specialised_tiles
from tensorkiln.ir.kernels import Contraction
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def matmul(net, size):
    rows, depth, columns = size(17, 200), 8 * size(4, 64), int(net.rng.choice([1, 8, 32])) * size(3, 12) + 16
    rows = ("rows", 1, rows, rows + 70) if net.rng.random() < 0.4 else rows
    product = net.Add(net.MatMul(net.input(rows, depth), net.weights(depth, columns)), net.weights(columns))
    return net.Add(net.Relu(product), net.input(rows, columns))


def convolution(net, size):
    rng = net.rng
    rank, group, stride = (int(rng.choice(own)) for own in ([1, 2, 2, 2, 3], [1, 1, 1, 2], [1, 1, 2]))
    channels, maps = group * 32 * size(1, 4), group * 8 * size(3, 14)
    taps, sides = rng.choice([1, 3, 3], rank).tolist(), [size(5, 12) if rank > 1 else size(30, 90) for _ in range(rank)]
    x = net.input(("batch", 1, 2, 3) if rng.random() < 0.3 else size(1, 2), channels, *sides)
    options = {"group": group, "strides": [stride] * rank, "pads": [own // 2 for own in taps] * 2}
    return net.Relu((net.deconv if rng.random() < 0.2 else net.conv)(x, channels, maps, *taps, **options))


def block(net, size):
    """GEMMs that start beside each other and wait late, with a folded norm and a last one of an odd width."""
    rows, width, hidden = size(17, 100), 64 * size(1, 4), 32 * size(2, 8)
    x = net.input(("rows", 1, rows, rows + 70) if net.rng.random() < 0.4 else rows, width)

    def dense(data, depth, columns):
        return net.MatMul(data, net.weights(columns, depth).T)

    x = net.Add(dense(x, width, width), x)
    normal = net.LayerNormalization(x, net.weights(width), net.weights(width))
    branches = (net.Relu(dense(normal, width, hidden)), net.Tanh(dense(x, width, hidden + 32)))
    return dense(net.Concat(*branches, axis=1), 2 * hidden + 32, 2 * size(10, 60) + 1)


def check(seed, target, monkeypatch, scale, layers=(matmul, convolution), runs=1, tolerance=5e-3):
    net, picked = Net(seed=seed), []

    def pick(tactics):
        if not isinstance(kernel := tactics[0].kernel, Contraction):
            return tactics[0]
        gpu = tactics[0].arch if scale > 1 else dataclasses.replace(tactics[0].arch, sms=6)
        offered = [own for own in specialised_tiles.tactics(kernel, gpu) if own.fits()]
        kinds = sorted({own.group for own in offered})
        kind = kinds[seed // len(layers) % len(kinds)] if kinds else None
        picked.extend(net.rng.permutation([own for own in offered if own.group == kind])[:1])
        return picked[-1] if kinds else tactics[0]

    def size(least, most):
        return int(net.rng.integers(least, scale * most + 1))

    monkeypatch.setattr(specialised_tiles, "_FEWEST_MACS", 1)
    targets.pick_tactics(monkeypatch, pick)
    model = net.model(layers[seed % len(layers)](net, size))
    engine = targets.build_on(target, model, precision="fp16", shapes=net.profile)
    if not picked:
        pytest.skip("TMA can't describe this layer")
    print(*(own.id for own in picked))
    for inputs in net.feeds():
        assert_matches(first := targets.run_guarded(engine, inputs), reference(model)(inputs), tolerance)
        context = engine.context()
        for _ in range(runs - 1):  # What a kernel read too early would be left from the other inputs.
            context.run({name: -own for name, own in inputs.items()})
            assert_matches(context.run(inputs), first, 0)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_small_layers(seed, target, monkeypatch):
    check(seed, target, monkeypatch, scale=1)


@pytest.mark.parametrize("target", [targets.CARD], indirect=True)
@pytest.mark.parametrize("seed", range(60))
def test_larger_layers(seed, target, monkeypatch):
    check(seed, target, monkeypatch, scale=3)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("seed", range(2))
def test_small_blocks(seed, target, monkeypatch):
    check(seed, target, monkeypatch, scale=1, layers=(block,), runs=2 - seed)


@pytest.mark.parametrize("target", [targets.CARD], indirect=True)
@pytest.mark.parametrize("seed", range(16))
def test_overlapping_kernels_give_the_same_bits_in_every_run(seed, target, monkeypatch):
    check(seed, target, monkeypatch, scale=(3, 8)[seed % 3 % 2], layers=(block,), runs=30, tolerance=1e-2)
