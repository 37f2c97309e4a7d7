"""`max_error` promotes the layers that do the harm, and no others."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import targets
from tests.support.calibrating import batches, build_int8, error_of, notes, precisions
from tests.support.onnx_models import Net

pytestmark = pytest.mark.usefixtures("lasting_compilers")

WIDTH = 128


def promoted(engine):
    return re.findall(r"'([^']+)'", "".join(line for line in notes(engine).splitlines() if line.startswith("Promoted")))


def orthogonal(net):
    return np.linalg.qr(net.weights(WIDTH, WIDTH))[0]


def chain(offset):
    """Four GEMMs. The third is given a small signal on a large offset, which is then taken off again."""
    net = Net()
    x = net.input(32, WIDTH)
    for name in ("first", "second", "fragile", "last"):
        weights = orthogonal(net)
        if name == "fragile":
            shift = net.Mul(net.Sign(net.input(32, 1)), np.full(WIDTH, offset, np.float32))
            x = net.Add(x, shift)
            weights -= weights.mean(0)
        x = net.Tanh(net.MatMul(x, weights, name=name))
    return net, net.model(x)


def test_a_loose_budget_promotes_nothing():
    net, model = chain(0)
    data = batches(net)
    engine = build_int8(net, model, calibration=iter(data), max_error=0.1)
    assert targets.gemm_precisions(engine) == ["int8"] * 4
    (reported,) = re.findall(r"calibration data is ([0-9.]+), within the budget of 0.1", notes(engine))
    assert float(reported) == pytest.approx(error_of(engine, model, data), rel=0.05)


@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_the_most_harmful_layer_goes_first(target):
    net, model = chain(10)
    data = batches(net)
    assert error_of(build_int8(net, model, target, calibration=data), model, data) > 0.04
    engine = build_int8(net, model, target, calibration=data, max_error=0.04)
    assert promoted(engine) == ["fragile"]
    assert [precisions(engine)[name] for name in ("first", "second", "last")] == ["int8"] * 3
    assert error_of(engine, model, data) <= 0.04


def test_a_tight_budget_promotes_everything():
    net, model = chain(10)
    engine = build_int8(net, model, calibration=batches(net), max_error=1e-4)
    assert promoted(engine)[0] == "fragile"
    assert targets.gemm_precisions(engine) == ["fp32"] * 4


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_fp16_takes_the_same_budget(target):
    net, model = chain(300)
    data = batches(net, 2)
    assert error_of(build_int8(net, model, target, precision="fp16"), model, data) > 0.01
    engine = build_int8(net, model, target, precision="fp16", calibration=data, max_error=0.005)
    assert "fragile" in promoted(engine)
    assert (precisions(engine)["first"], precisions(engine)["last"]) == ("fp16", "fp16")
    assert error_of(engine, model, data) <= 0.005


@pytest.mark.parametrize("last", ["Transpose", "Neg"])
def test_large_boxes_cannot_hide_wrong_scores(last):
    net = Net()
    x = net.input(32, WIDTH)
    boxes = net.Mul(net.MatMul(x, orthogonal(net), name="boxes"), 640.0)
    shifted, weights = net.Add(x, net.Mul(net.Sign(net.input(32, 1)), 10.0)), orthogonal(net)
    scores = net.MatMul(shifted, weights - weights.mean(0), name="scores")
    model, data = net.model(getattr(net, last)(net.Concat(boxes, scores, axis=1))), batches(net)
    assert error_of(build_int8(net, model, calibration=data), model, data) < 0.02
    engine = build_int8(net, model, calibration=data, max_error=0.02)
    assert promoted(engine) == ["scores"]
    assert len(engine.outputs) == 1


def test_a_metric_takes_the_place_of_the_relative_error():
    net, model = chain(10)
    (name,) = (output.name for output in model.graph.output)

    def flipped(outputs, reference):
        return np.mean((outputs[name] > 0) != (reference[name] > 0))

    assert promoted(build_int8(net, model, calibration=batches(net), max_error=0.012, error_metric=flipped)) == [
        "fragile"
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_error": -1}, "not negative"),
        ({"max_error": 0.1, "calibration": None}, "needs data"),
        ({"error_metric": max}, "needs a max_error"),
        ({"max_error": 0.1, "error_metric": lambda *_: 1 / 0}, "ZeroDivisionError"),
        ({"max_error": 0.1, "error_metric": lambda *_: None}, "must return a number"),
        ({"max_error": 0.1, "error_metric": lambda *_: 1}, "The error is 1 with every layer promoted"),
        (
            {"max_error": 0.04, "layer_precisions": {"fragile": "int8"}, "precision_constraints": "obey"},
            "over the budget of 0.04.*precision_constraints='prefer'",
        ),
    ],
)
def test_bad_budgets(options, cause):
    net, model = chain(10)
    with pytest.raises(tk.BuildError, match=cause):
        build_int8(net, model, **{"calibration": batches(net, 1)} | options)
