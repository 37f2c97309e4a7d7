"""Results that are stored in another order than they are computed in."""

import numpy as np
import pytest

from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")


def tactics_of(engine):
    return [kernel["tactic"].partition("-")[0] for kernel in engine.inspect()["kernels"]]


@pytest.mark.parametrize("target", targets.CPUS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8, np.bool_])
def test_squares_that_overhang_both_sides(dtype, target, monkeypatch):
    targets.pick_tactics(monkeypatch, lambda tactics: tactics[-1])
    net = Net()
    data = net.integers(0, 2 if dtype is np.bool_ else 100, 2, (1, 19, 300), (3, 32, 37), dtype=dtype)
    model = net.model(net.Transpose(data, perm=[0, 2, 1]))
    engine = targets.build_on(target, model, shapes=net.profile)
    assert tactics_of(engine) == ["loops/transposing"]
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 0)


def convolved(net, data):
    return net.Relu(net.conv(data, 24, 21, 1, 1))


def concatenated(net, data):
    return net.Concat(convolved(net, data), convolved(net, data), axis=2)


def enlarged(net, data):
    return net.Resize(convolved(net, data), "", np.array([1, 1, 2, 2], np.float32), mode="linear")


def added_to_tokens(net, data):
    tokens = net.Transpose(data, perm=[0, 2, 3, 1])
    return net.Transpose(net.Add(tokens, net.MatMul(tokens, net.weights(24, 24))), perm=[0, 3, 1, 2])


@pytest.mark.parametrize("case", [convolved, concatenated, enlarged, added_to_tokens])
def test_large_feature_maps_are_not_scattered_or_gathered(case):
    net = Net()
    model = net.model(case(net, net.input((1, 2, 3), 24, (1, 30, 33), 31)))
    engine = targets.build_on("cpu", model, shapes=net.profile)
    assert tactics_of(engine)[0] == tactics_of(engine)[-1] == "loops/transposing"
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-5)
