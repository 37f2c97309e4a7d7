"""Neighbouring products as one kernel."""

import json

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.backends.cuda.chains import Apart, RowBlock
from tensorkiln.tuning import chaining
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference, relative_error

pytestmark = pytest.mark.usefixtures("lasting_compilers")
on_gpus = pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)

SAME = {"pads": [1] * 4}


def start(net, channels, batch=2):
    """Its result has the channels last, and no product makes it."""
    return net.MaxPool(net.conv(net.input(batch, 4, 7, 6), 4, channels, 1, 1), kernel_shape=[2, 2])


def end(net, x, channels):
    return net.conv(x, channels, 3, 2, 2)


def bottleneck(net, x, skip, given, narrow, wide, **attributes):
    x = net.Relu(net.conv(x, given, narrow, 3, 3, name="head", **SAME, **attributes))
    return net.Relu(net.Add(net.conv(x, narrow, wide, 1, 1, name="body"), skip))


def residual_block_into_the_next(net):
    x = start(net, 64, (0, 2, 3))
    wide = bottleneck(net, x, x, 64, 32, 64)
    return [end(net, net.Relu(net.conv(wide, 64, 32, 1, 1, name="tail")), 32), end(net, wide, 64)], "head body tail"


def strided_shortcut_of_odd_widths(net):
    x = start(net, 40)
    skip = net.conv(x, 40, 72, 1, 1, name="side", strides=[2, 2])
    wide = bottleneck(net, x, skip, 40, 48, 72, strides=[2, 2])
    return [end(net, net.conv(wide, 72, 88, 1, 1, name="tail"), 88)], "head side body tail"


def shortcut_with_a_window(net):
    x = start(net, 32)
    both = net.Add(net.conv(x, 32, 40, 3, 3, name="side", **SAME), net.conv(x, 32, 40, 1, 1, name="body"))
    return [end(net, both, 40)], "side body"


def perceptron_whose_padding_would_be_infinite(net):
    x = net.Relu(net.input(3, 11, 24))
    inner = net.Div(net.Sigmoid(net.MatMul(x, net.weights(24, 100), name="body")), np.linspace(1, 2, 100, dtype="f4"))
    return [net.Add(net.MatMul(inner, net.weights(100, 24), name="tail"), x)], "body tail"


CASES = [
    residual_block_into_the_next,
    strided_shortcut_of_odd_widths,
    shortcut_with_a_window,
    perceptron_whose_padding_would_be_infinite,
]


def model_of(case):
    net = Net()
    outputs, members = case(net)
    return net, net.model(*outputs), set(members.split())


def chains_of(engine):
    return [kernel for kernel in engine.inspect()["kernels"] if kernel["kind"] == "chain"]


@pytest.fixture
def longest_chains(monkeypatch):
    monkeypatch.setattr(chaining, "_estimate_us", lambda *_: 1)


@on_gpus
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.usefixtures("longest_chains")
def test_values(case, precision, target):
    net, model, members = model_of(case)
    options = {"shapes": net.profile, "precision": precision}
    if precision == "int8":
        options |= {"calibration": net.feeds()[-1:], "layer_precisions": {"*": "int8"}}
    engine = targets.build_on(target, model, **options)
    (chain,) = chains_of(engine)
    assert members <= set(chain["layers"])
    assert chain["precision"] == precision
    apart = targets.build_on(target, model, tactic_sources="-chains", **options)
    assert not chains_of(apart)
    for inputs in net.feeds():
        got = targets.run_guarded(engine, inputs)
        assert_matches(got, apart.run(inputs), 2e-3)
        for name, wanted in reference(model)(inputs).items():
            assert relative_error(got[name], wanted) < (3e-3 if precision == "fp16" else 0.15)
