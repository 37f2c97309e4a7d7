"""With data, an 8-bit build measures its own error and promotes layers until it is sane, with no option given."""

import logging
import math
import re

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.quantisation import pipeline
from tensorkiln.quantisation.probe_engines import ProbeRunner
from tests.support import targets
from tests.support.calibrating import batches, build_int8, error_of, mobile_network, notes, precisions, saved
from tests.support.onnx_models import Net

pytestmark = pytest.mark.usefixtures("lasting_compilers")

WIDTH = 128


def build(net, model, target="cpu", **options):
    return build_int8(net, model, target, **{"max_error": None} | options)


def dense(net, x, name):
    return net.MatMul(x, net.weights(WIDTH, WIDTH), name=name)


def loud_tokens(tail=lambda _, x: x):
    """One token in 128 is 300 times the others, which a norm then makes as important."""
    net = Net()
    x = net.LayerNormalization(dense(net, net.input(256, WIDTH, name="x"), "fragile"), np.ones(WIDTH, np.float32))
    model, data = net.model(tail(net, dense(net, x, "sound"))), batches(net, 1)
    data[0]["x"][::128] *= 300
    return net, model, data


def large_offset():
    """Features of 1013 +- 3, whose mean is folded into the bias."""
    net = Net()
    weights = net.weights(WIDTH, WIDTH) / 3
    x = net.Gemm(net.input(256, WIDTH, name="x"), weights, -1013 * weights.sum(0), name="fragile")
    return net, net.model(dense(net, net.Relu(x), "sound")), [{"x": 1013 + 3 * net.sample((256, WIDTH))}]


def reported(engine):
    return float(re.search(r"The error over .* is (\S+), ", notes(engine))[1])


@pytest.mark.parametrize("make", [loud_tokens, large_offset])
@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_the_harmful_layer_is_promoted(make, target, caplog):
    net, model, data = make()
    assert error_of(build(net, model, target, calibration=data, max_error=math.inf), model, data) > 0.3
    engine = build(net, model, target, calibration=iter(data))
    assert precisions(engine)["fragile"] != precisions(engine)["sound"] == "int8"
    assert reported(engine) == pytest.approx(error_of(engine, model, data), rel=0.05)
    assert reported(engine) < 0.1
    assert "the most harmful first: 'fragile'" in caplog.text


def test_several_harmful_layers_are_all_found():
    net = Net()
    gains = np.where(np.arange(256) % 128, 1, 300).astype(np.float32)[:, None]
    x = net.input(256, WIDTH)
    for number in range(2):
        x = dense(net, net.Mul(dense(net, x, f"sound{number}"), gains), f"fragile{number}")
        x = net.LayerNormalization(x, np.ones(WIDTH, np.float32))
    model, data = net.model(x), batches(net, 1)
    engine = build(net, model, calibration=data)
    assert targets.gemm_precisions(engine) == ["int8", "fp32"] * 2
    assert error_of(engine, model, data) < 0.1


def test_a_sound_build_takes_one_trial_and_is_unchanged(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tensorkiln")
    (net, model), built, make = mobile_network(), [], ProbeRunner._build
    data = batches(net)
    (unchecked,) = build(net, model, calibration=data, max_error=math.inf).run(data[0]).values()
    monkeypatch.setattr(ProbeRunner, "_build", lambda *given, **more: built.append(1) or make(*given, **more))
    engine = build(net, model, calibration=data)
    assert len(built) == 2, "the calibration engine, which gives the reference too, and one trial"
    np.testing.assert_allclose(*engine.run(data[0]).values(), unchecked, atol=1e-5)
    assert reported(engine) == pytest.approx(error_of(engine, model, data), rel=0.05)
    assert re.search(r"The error over the calibration data is \S+ within the budget of 0.1", caplog.text)


def test_a_looser_budget_takes_its_place():
    net, model, data = loud_tokens()
    assert targets.gemm_precisions(build(net, model, calibration=data, max_error=2)) == ["int8"] * 2


def test_the_cache_keeps_what_was_promoted(tmp_path):
    (net, model, data), cache = loud_tokens(), {"calibration_cache": tmp_path / "cache"}
    first = saved(build(net, model, calibration=data, **cache), tmp_path)
    for again in (None, data):
        assert saved(build(net, model, calibration=again, **cache), tmp_path) == first
    other = build(net, model, layer_precisions={"sound": "int8"}, **cache)
    assert targets.gemm_precisions(other) == ["fp32", "int8"]
    assert "The error" not in notes(other)
    model.graph.node[0].name = "renamed"
    with pytest.raises(tk.BuildError, match="keeps the layer 'fragile' in floating point"):
        build(net, model, **cache)


def test_a_cache_that_was_never_checked_is_checked_once_there_are_data(tmp_path):
    (net, model, data), cache = loud_tokens(), {"calibration_cache": tmp_path / "cache"}
    build(net, model, calibration=data, max_error=math.inf, **cache)
    for again in (data, None):
        assert targets.gemm_precisions(build(net, model, calibration=again, **cache)) == ["fp32", "int8"]


@pytest.mark.parametrize("options", [{"layer_precisions": {"fragile": "int8"}}, {"ranges": {"x": 1000}}])
def test_what_is_set_by_hand_stays_and_is_warned_of(options, caplog):
    net, model, data = loud_tokens()
    assert targets.gemm_precisions(build(net, model, calibration=data, **options)) == ["int8"] * 2
    assert "over the budget of 0.1" in caplog.text


def picked(net, x):
    """The 64 rows whose first elements are the largest, in order."""
    _, places = net.TopK(net.Gather(x, np.int64(0), axis=1), [64], outputs=2)
    return net.Gather(x, places)


@pytest.mark.parametrize(
    "tail", [picked, lambda net, x: net.NonZero(net.Greater(x, 0.0)), lambda net, x: net.ArgMax(x, axis=1)]
)
def test_a_decision_is_judged_by_the_floats_before_it(tail):
    net, model, data = loud_tokens(tail)
    engine = build(net, model, calibration=data)
    assert targets.gemm_precisions(engine) == ["fp32", "int8"]
    assert 1e-3 < reported(engine) < 0.05


def test_random_numbers_are_no_reason_to_promote():
    net = Net()
    x = dense(net, net.input(256, WIDTH), "sound")
    engine = build(net, net.model(net.Add(x, net.RandomNormalLike(x))), calibration=batches(net, 3))
    assert targets.gemm_precisions(engine) == ["int8"]
    assert reported(engine) < 0.05


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_an_overflow_in_the_half_precision_beside_it_is_mended(target):
    net = Net()
    x = net.Mul(dense(net, net.input(32, WIDTH), "sound"), 300.0)
    model, data = net.model(net.Div(net.MatMul(net.MatMul(x, net.Transpose(x)), x), 1e6)), batches(net, 1)
    assert not error_of(build(net, model, target, calibration=data, max_error=math.inf), model, data) < 0.1
    assert error_of(build(net, model, target, calibration=data), model, data) < 0.1


def test_much_data_are_thinned_evenly(monkeypatch):
    monkeypatch.setattr(pipeline, "_MOST_KEPT_BYTES", 5 * 2 * 256 * WIDTH * 4)
    net, model, loud = loud_tokens()
    engine = build(net, model, calibration=batches(net, 12) + loud * 4)
    assert "The error over 4 of the 16 calibration batches" in notes(engine)
    assert precisions(engine)["fragile"] == "fp32"


def test_a_search_for_layers_to_promote_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr(pipeline, "_TRIALS_A_LINE", 2)
    net, model, data = loud_tokens()
    build(net, model, calibration=data, max_error=10, progress=True)
    assert "promote" not in capsys.readouterr().err
    build(net, model, calibration=data, max_error=1e-3, progress=True)
    said = capsys.readouterr().err
    assert said.count("It is over the budget") == said.count("Finding the layers to promote: trial 2\n") == 1
