"""Padded outputs and a count for a detector with NonMaxSuppression."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.cli import command
from tests.support import targets
from tests.support.onnx_models import Net, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def detector(*, count=30, most=4, threshold=0.6, tail=None):
    """Its outputs are the selected rows, each one's box and score, and the scores along another axis."""
    net, batch = Net(), ("batch", 1, 2, 3)
    boxes = net.input(batch, count, 4, sample=net.rng.random)
    scores = net.input(batch, 3, count, sample=net.rng.random)
    most = net.in_turn([2], [0], [50]) if most is None else [most]
    rows = net.NonMaxSuppression(boxes, scores, most, [0.3], None if threshold is None else [threshold], name="nms")
    picked = net.GatherND(boxes, net.Gather(rows, [0, 2], axis=1))
    merits = net.Unsqueeze(net.GatherND(scores, rows), [1])
    found = net.Concat(net.Add(picked, 1.0), merits, axis=1, name="found")
    results = [rows, found, net.Transpose(merits, name="turned"), net.Neg(scores, name="other")]
    return net, net.model(*(results if tail is None else [tail(net, found)]))


def assert_the_best_are_kept(engine, model, inputs, limit):
    rows, found, _, other = reference(model)(inputs).values()
    ranked = np.argsort(-found[:, 4], kind="stable")
    kept = np.sort(np.concatenate([ranked[rows[ranked, 0] == image][:limit] for image in range(len(other))]))
    shapes = engine.context().output_shapes({name: own.shape for name, own in inputs.items()})
    got = {own.name: np.full(shapes[own.name], 9, own.dtype) for own in engine.outputs}
    engine.context().run(inputs, got)
    padding = [(0, limit * len(other) - len(kept)), (0, 0)]
    assert got["num_detections"].tolist() == [len(kept)]
    assert np.array_equal(got["nms:0"], np.pad(rows[kept], padding))
    assert np.array_equal(got["found:0"], np.pad(found[kept], padding))
    assert np.array_equal(got["turned:0"], got["found:0"][:, 4:].T)
    assert np.array_equal(got["other:0"], other)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 20),
        ({"most": 2**63 - 1, "threshold": None}, 5),
        ({"most": None, "count": ("count", 1, 9, 40), "threshold": 0.8}, 7),
    ],
)
def test_each_images_best_are_kept_with_no_wait_for_the_host(options, limit):
    net, model = detector(**options)
    engine = targets.build_on("cpu", model, shapes=net.profile, max_detections=limit)
    assert not engine.inspect()["host_waits"]
    for inputs in net.feeds():
        assert_the_best_are_kept(engine, model, inputs, limit)
    assert_the_best_are_kept(engine, model, inputs | {"x1": -inputs["x1"]}, limit)


@pytest.mark.usefixtures("fake_driver")
@pytest.mark.parametrize("device", ["interpreter", targets.CARD])
def test_on_a_gpu_from_the_command_line(device, tmp_path, caplog):
    caplog.set_level("WARNING", "tensorkiln")
    net, model = detector(count=6, most=1)
    onnx.save(model, tmp_path / "m.onnx")
    flags = ["--device", device.replace("interpreter", "sm_90"), "-O0", "--shape", "batch=2", "--max-detections", "2"]
    CliRunner().invoke(command, ["build", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "e"), *flags])
    engine = tk.load(tmp_path / "e")
    assert not engine.inspect()["host_waits"]
    assert_the_best_are_kept(engine, model, net.feeds()[1], 2)


@pytest.mark.parametrize(
    "tail",
    [
        lambda net, found: net.ReduceMax(found, [0], name="culprit"),
        lambda net, found: net.Softmax(found, axis=0, name="culprit"),
        lambda net, found: net.Slice(found, [-1], [-(2**31)], [0], [-1], name="culprit"),
        lambda net, found: net.Mul(found, net.Cast(net.Size(found), to=1)),
        lambda net, found: net.NonZero(found),
    ],
)
def test_a_model_that_would_see_the_padding_is_refused(tail):
    net, model = detector(tail=tail)
    with pytest.raises(tk.BuildError, match="must treat each row alone"):
        tk.build(model, device="cpu", shapes=net.profile, max_detections=5)


def test_a_model_that_keeps_its_first_rows():
    _, model = detector(tail=lambda net, found: net.Slice(found, [0], [6], [0]))
    engine = targets.build_on("cpu", model, shapes={"batch": 1}, max_detections=6)
    assert [own.shape for own in engine.outputs] == [(6, 5), (1,)]
    with pytest.raises(tk.BuildError, match="ask for no more than those"):
        tk.build(model, device="cpu", shapes={"batch": 1}, max_detections=7)


def test_a_model_that_may_have_no_box_to_pad_with_is_refused():
    net, model = detector(count=("count", 0, 9, 9))
    with pytest.raises(tk.BuildError, match="'nms' may get none"):
        tk.build(model, device="cpu", shapes=net.profile, max_detections=5)


def test_a_model_with_no_suppression_is_refused():
    net = Net()
    with pytest.raises(tk.BuildError, match=r"needs one NonMaxSuppression .* has 0"):
        tk.build(net.model(net.Relu(net.input(2))), device="cpu", max_detections=5)
