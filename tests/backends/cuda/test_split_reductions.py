"""Rows that several CTAs share, and group norms with channels last."""

import numpy as np
import pytest

from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.loops.split_reductions import SplitRows
from tests.support import real_sizes, targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")
GPUS = pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)


def group_norm(net, channels=40, groups=4, plane=((9, 12, 13), (7, 8, 11)), offset=300):
    """Its data are far from zero, where a sum of squares would cancel."""
    image = net.input(2, *plane, channels, sample=lambda shape: net.sample(shape) + offset)
    x = net.Transpose(image, perm=[0, 3, 1, 2])
    y = net.InstanceNormalization(net.Reshape(x, [2, groups, -1]), net.weights(groups), net.weights(groups))
    return net.Transpose(net.Mul(net.Reshape(y, net.Shape(x)), net.weights(channels, 1, 1)), perm=[0, 2, 3, 1])


def long_layer_norm(net):
    return net.LayerNormalization(net.input(2, 5000, sample=lambda shape: net.sample(shape) + 300), net.weights(5000))


def masked_softmax(net):
    """Whole parts are masked."""
    masked = lambda shape: np.where(np.arange(shape[1]) < 2100, -np.inf, 30 * net.sample(shape))  # noqa: E731
    return net.Softmax(net.input(2, (2500, 4500, 4500), sample=masked))


def arg_max_with_ties(net):
    return net.ArgMax(net.input(3, 5000, sample=lambda shape: net.rng.integers(0, 900, shape)), axis=1)


def mean_absolute_deviation(net):
    x = net.input(700, 32)
    return net.ReduceMean(net.Abs(net.Sub(x, net.ReduceMean(x, [0]))), [0])


@GPUS
@pytest.mark.parametrize(
    ("make", "settings", "launches"),
    [
        (group_norm, "groups-40x64-w4", 1),
        (group_norm, "groups-40x32-w4-split", 3),
        (lambda net: group_norm(net, 32, 2, plane=(18, 17)), "groups-32x128-w4-split", 3),
        (long_layer_norm, "rows-1x2048-w4-split", 2),
        (masked_softmax, "rows-1x2048-w4-split", 2),
        (arg_max_with_ties, "rows-1x2048-w4-split", 2),
    ],
)
def test_statistics_take_one_pass(make, settings, launches, target, monkeypatch):
    def pick(tactics):
        picked.append(next(own for own in tactics if own.settings == settings))
        return picked[-1]

    picked, net = [], Net()
    targets.pick_tactics(monkeypatch, pick)
    model = net.model(make(net))
    engine = targets.build_on(target, model, shapes=net.profile)
    assert len(picked[-1].implement().invocations) == launches
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 3e-4)


def test_a_convolution_stores_halves_with_channels_last_for_its_group_norm():
    def make(net):
        x = net.Conv(net.input(2, 64, (8, 64, 96), (8, 64, 96), dtype=np.float16), np.ones((64, 64, 1, 1), np.float16))
        y = net.InstanceNormalization(net.Reshape(x, [0, 8, -1]), *[net.weights(8).astype(np.float16)] * 2)
        return net.Reshape(y, net.Shape(x))

    *_, conv, _ = real_sizes.kernels_of(make, CudaBackend(ARCHITECTURES[90]))
    assert (conv.store.value.dtype.bits, conv.store.offset) == (16, 64 * conv.m + conv.n)


@GPUS
def test_a_reduction_that_cannot_be_merged_waits_for_the_one_before(target, monkeypatch):
    targets.pick_tactics(monkeypatch, lambda tactics: [own for own in tactics if isinstance(own, SplitRows)][-1])
    net = Net()
    model, (inputs,) = net.model(mean_absolute_deviation(net)), net.feeds()
    assert_matches(targets.run_guarded(targets.build_on(target, model), inputs), reference(model)(inputs), 1e-5)


@pytest.mark.parametrize(("channels", "plane"), [(320, (64, 64)), (128, ((64, 512, 1024), (64, 512, 1024)))])
def test_the_cost_model_spreads_a_large_group_norm_over_the_gpu(channels, plane):
    backend = CudaBackend(ARCHITECTURES[90])
    (kernel,) = real_sizes.kernels_of(lambda net: group_norm(net, channels, 32, plane), backend)
    best = min(backend.tactics(kernel).others, key=lambda tactic: tactic.estimate_us())
    assert best.settings.startswith("groups-")
    assert isinstance(best, SplitRows)
