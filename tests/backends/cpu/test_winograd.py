"""3x3 convolutions by Winograd's minimal filtering."""

import itertools

import numpy as np
import pytest

from tensorkiln.backends.cpu.gemm import winograd
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

SAME = {"pads": [1] * 4}


def stem(net, *shape, channels=32):
    """Its result has the channels last."""
    return net.conv(net.input(shape[0], 4, *shape[1:]), 4, channels, 1, 1)


def residual_of_odd_sizes(net):
    x = stem(net, 2, 13, 10)
    return net.conv(net.Relu(net.Add(net.conv(x, 32, 32, 3, 3, **SAME), x)), 32, 3, 1, 1)


def dynamic_down_to_nothing(net):
    return net.conv(stem(net, (0, 2, 3), (1, 12, 15), (1, 16, 18)), 32, 37, 3, 3, **SAME)


def no_padding_so_that_taps_join(net):
    return net.Sigmoid(net.conv(stem(net, 1, 19, 16, channels=48), 48, 32, 3, 3))


def one_column_of_results(net):
    return net.conv(stem(net, 3, 21, 3), 32, 32, 3, 3)


def uneven_padding_into_a_concatenation(net):
    x = stem(net, 1, 14, 14, channels=64)
    part = net.conv(net.Slice(x, [32], [64], [1]), 32, 40, 3, 3, pads=[2, 0, 0, 2])
    return net.conv(net.Concat(x, part, axis=1), 104, 2, 1, 1)


def tactics_of(engine):
    return [kernel["tactic"] for kernel in engine.inspect()["kernels"]]


@pytest.mark.parametrize(
    "case",
    [
        residual_of_odd_sizes,
        dynamic_down_to_nothing,
        no_padding_so_that_taps_join,
        one_column_of_results,
        uneven_padding_into_a_concatenation,
    ],
)
@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("target", targets.CPUS)
def test_values(case, side, target, monkeypatch):
    net, wanted = Net(), f"winograd/{side}-"
    model = net.model(case(net))
    targets.pick_tactics(monkeypatch, lambda tactics: max(tactics, key=lambda own: own.id.startswith(wanted)))
    engine = targets.build_on(target, model, shapes=net.profile)
    assert sum(tactic.startswith(wanted) for tactic in tactics_of(engine)) == 1
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-5)


@pytest.mark.parametrize("near_miss", [{"strides": [2, 1]}, {"dilations": [1, 2]}, {"group": 2}])
def test_other_convolutions_are_left_alone(near_miss):
    net = Net()
    model = net.model(net.conv(stem(net, 1, 56, 56, channels=64), 64, 64, 3, 3, **near_miss))
    assert "winograd" not in str(tactics_of(targets.build_on("cpu", model)))


@pytest.mark.usefixtures("no_tactic_is_skipped")
def test_the_tuner_finds_it_right_and_it_can_be_switched_off():
    net = Net()
    model = net.model(net.conv(net.conv(stem(net, 1, 14, 14, channels=256), 256, 256, 3, 3, **SAME), 256, 2, 1, 1))
    assert "winograd" in str(tactics_of(targets.build_on("cpu", model)))
    engine = targets.build_on("cpu", model, optimization_level=1, tactic_sources="winograd")
    assert "winograd" in str(tactics_of(engine))
    assert "winograd" not in str(tactics_of(targets.build_on("cpu", model, tactic_sources="-winograd")))


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("target", targets.CPUS)
def test_an_outlier_reaches_only_its_own_windows(side, target, monkeypatch):
    net, wanted = Net(), f"winograd/{side}-"
    model = net.model(net.conv(net.input(2, 32, 13, 14), 32, 37, 3, 3, **SAME))
    targets.pick_tactics(monkeypatch, lambda tactics: max(tactics, key=lambda own: own.id.startswith(wanted)))
    engine, expected = targets.build_on(target, model), reference(model)
    assert wanted in str(tactics_of(engine))
    for outlier, (y, x) in itertools.product((np.nan, -np.inf, 1e4, 1e9, -1e20), ((0, 0), (6, 6), (7, 4), (12, 13))):
        (inputs,) = net.feeds()
        inputs["x0"][1, 19, y, x] = outlier
        (got,), (right,) = targets.run_guarded(engine, inputs).values(), expected(inputs).values()
        np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-4, err_msg=f"{outlier} at {y}, {x}")


@pytest.mark.parametrize("case", [residual_of_odd_sizes, dynamic_down_to_nothing])
@pytest.mark.parametrize("side", [2, 4])
def test_values_in_bands_that_end_within_rows_and_images(case, side, monkeypatch):
    monkeypatch.setattr(winograd, "_BAND_BYTES", 0)
    monkeypatch.setattr(winograd, "_SHORTEST_BAND", 12)
    test_values(case, side, "cpu", monkeypatch)


def test_a_large_image_needs_little_more_memory_than_its_tensors():
    net, side = Net(), (1, 96, 1024)
    model = net.model(net.conv(net.conv(stem(net, 1, side, side), 32, 32, 3, 3, **SAME), 32, 1, 1, 1))
    engine = targets.build_on("cpu", model, shapes=net.profile)
    assert "winograd" in str(tactics_of(engine))
    assert engine.inspect()["memory"]["arena_bytes"] < 2.1 * 32 * 1024 * 1024 * 4
    inputs = {"x0": net.sample((1, 4, 150, 131))}
    assert_matches(engine.run(inputs), reference(model)(inputs), 2e-5)
