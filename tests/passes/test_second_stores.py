"""A GEMM that also stores a map of its result."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference


def residual_blocks(net, activate, batch=2):
    x = net.conv(net.input(batch, 32, 6, 10), 32, 32, 3, 3, pads=[1] * 4)
    for _ in range(2):
        x = net.Add(net.conv(activate(net, x), 32, 32, 3, 3, pads=[1] * 4), x)
    return net.model(net.ReduceMean(x, [1]))


def kinds(engine):
    return [own["kind"] for own in engine.inspect()["kernels"]]


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
@pytest.mark.parametrize(("batch", "precision"), [(2, "fp32"), (("batch", 1, 2, 9), "fp16")])
@pytest.mark.parametrize(
    "activate",
    [lambda net, x: net.LeakyRelu(x, alpha=0.1), lambda net, x: net.Relu(net.batch_norm(net.Add(x, x), 32))],
    ids=["leaky", "normalised"],
)
def test_a_pre_activation_is_stored_by_the_convolution_before(activate, batch, precision, target):
    model = residual_blocks(net := Net(), activate, batch)
    engine = targets.build_on(target, model, precision=precision, shapes=net.profile)
    assert kinds(engine) == ["map", *["convolution"] * 3, "reduce"]
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


@pytest.mark.parametrize(
    "activate",
    [
        lambda net, x: net.Sin(x),
        lambda net, x: net.Relu(net.Add(x, net.weights(6, 10))),
        lambda net, x: net.Relu(net.Slice(x, *np.array([[-1], [-99], [3], [-1]]))),
    ],
    ids=["long", "by position", "reversed"],
)
def test_other_maps_stay_kernels(activate):
    engine = tk.build(residual_blocks(Net(), activate), device="sm_90", precision="fp16")
    assert kinds(engine).count("map") == 3
