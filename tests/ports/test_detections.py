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
    return net, net.model(*(results if tail is None else tail(net, found)))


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
        ({"most": 9, "count": ("count", 0, 9, 40)}, 9),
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
    verification = tk.verify(model, engine, inputs)
    assert verification.passed
    assert "num_detections" in verification.errors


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


def mixing_rows(net, found):
    """Results of fixed shapes, which padding would change."""
    count, scores = net.Shape(found, end=1), net.Gather(found, 4, axis=1)
    spare = net.Concat([0, 0], net.Sub([40], count), [0], axis=0)
    numbers = net.Range(0, net.Squeeze(count), 1)
    backwards, places = net.Gather(found, net.Sub(-1, numbers)), net.Unsqueeze(numbers, [1])
    twice = net.Reshape(net.Concat(net.Transpose(found), net.Transpose(backwards), axis=1), [-1])
    best, _ = net.TopK(net.Concat(scores, [-1.0, -2.0], axis=0), [2], outputs=2)
    return [
        net.ReduceSum(found, [0]),
        net.ReduceSum(net.Cast(net.NonZero(net.Greater(found, 1.5)), to=1), [1]),
        net.Pad(net.Softmax(found, axis=0), spare),
        net.Pad(net.CumSum(backwards, 0), spare, 7.0),
        net.Pad(twice, net.Concat([0], net.Sub([400], net.Shape(twice)), axis=0)),
        net.MatMul(net.Transpose(found), found),
        net.ScatterND(np.full((40, 5), 3, np.float32), places, backwards),
        net.Cast(net.Size(found), to=1),
        best,
    ]


def test_the_layers_after_suppression_never_see_the_padding():
    net, model = detector(tail=mixing_rows)
    engine = targets.build_on("cpu", model, shapes=net.profile, max_detections=12)
    assert not engine.inspect()["host_waits"]
    for inputs in [*net.feeds(), net.feeds()[0] | {"x1": -net.feeds()[0]["x1"]}]:
        got = engine.run(inputs)
        for name, wanted in reference(model)(inputs).items():
            np.testing.assert_allclose(got[name], wanted, rtol=1e-5, err_msg=name)


def filtering_detector(images, count):
    """As Ultralytics exports one: each image's boxes are filtered, suppressed, and padded to 5 by the model itself."""
    net = Net()
    rows, found = net.input(images, count, 5, sample=net.rng.random), []
    for image in range(images):
        own = net.Gather(rows, image, axis=0)
        scores = net.Gather(own, 4, axis=1)
        boxes, scores = (
            net.GatherND(source, net.Transpose(net.NonZero(net.Greater(scores, 0.5))))
            for source in (net.Slice(own, [0], [4], [1]), scores)
        )
        kept = net.NonMaxSuppression(net.Unsqueeze(boxes, [0]), net.Unsqueeze(scores, [0, 1]), [2**63 - 1], [0.3])
        kept = net.Slice(net.Gather(kept, 2, axis=1), [0], [5])
        flat = net.Reshape(
            net.Concat(net.Gather(boxes, kept), net.Unsqueeze(net.Gather(scores, kept), [1]), axis=1), [-1]
        )
        found.append(net.Reshape(net.Pad(flat, net.Concat([0], net.Sub([25], net.Shape(flat)), axis=0)), [1, 5, 5]))
    return net, net.model(net.Concat(*found, axis=0, name="found"))


@pytest.mark.usefixtures("fake_driver")
@pytest.mark.parametrize(("device", "images"), [("cpu", 2), ("interpreter", 1)])
def test_a_model_that_filters_its_boxes_and_pads_its_own_output(device, images):
    net, model = filtering_detector(images, 20)
    engine = targets.build_on(device, model, max_detections=5)
    assert not engine.inspect()["host_waits"]
    for scale in (1, 0.6, 0.4):
        inputs = {"x0": net.feeds()[0]["x0"] * np.float32(scale)}
        got, (wanted,) = engine.run(inputs), reference(model)(inputs).values()
        assert np.array_equal(got["found:0"], wanted)
        assert np.array_equal(got["num_detections"], wanted.any(2).sum(1))


def test_a_run_that_the_model_would_fail_still_fails():
    net, model = detector(tail=lambda net, found: [net.Gather(found, 2, name="third")])
    engine = targets.build_on("cpu", model, shapes={"batch": 2}, max_detections=12)
    inputs = net.feeds()[1]
    assert np.array_equal(engine.run(inputs)["third:0"], reference(model)(inputs)["third:0"])
    with pytest.raises(tk.Error, match="'third'"):
        engine.run(inputs | {"x1": -inputs["x1"]})


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (lambda net, found: [net.NonZero(found)], "is not the number of detections"),
        (
            lambda net, found: [net.NonMaxSuppression(net.Reshape(found, [1, -1, 4]), net.Reshape(found, [1, 1, -1]))],
            "would also limit what 'nms' passes on",
        ),
    ],
)
def test_a_model_that_padding_does_not_suit_is_refused(tail, message):
    net, model = detector(tail=tail)
    with pytest.raises(tk.BuildError, match=message):
        tk.build(model, device="cpu", shapes=net.profile, max_detections=5)


def test_a_model_that_keeps_its_first_rows():
    _, model = detector(tail=lambda net, found: [net.Slice(found, [0], [6], [0])])
    engine = targets.build_on("cpu", model, shapes={"batch": 1}, max_detections=6)
    assert [own.shape for own in engine.outputs] == [(6, 5), (1,)]
    with pytest.raises(tk.BuildError, match="ask for no more than those"):
        tk.build(model, device="cpu", shapes={"batch": 1}, max_detections=7)


def test_a_model_with_no_suppression_is_refused():
    net = Net()
    with pytest.raises(tk.BuildError, match=r"needs a NonMaxSuppression .* has none"):
        tk.build(net.model(net.Relu(net.input(2))), device="cpu", max_detections=5)


@pytest.mark.usefixtures("fake_driver")
@pytest.mark.parametrize("device", ["interpreter", targets.CARD])
@pytest.mark.parametrize(("count", "most", "overlap"), [(1, 3, 0.5), (600, 40, 0.05), (300, 2**63 - 1, 0.4)])
def test_on_a_gpu_boxes_are_suppressed_across_blocks(device, count, most, overlap):
    net = Net()
    boxes, scores = net.input(1, count, 4, sample=net.rng.random), net.input(1, 1, count, sample=net.rng.random)
    model = net.model(net.NonMaxSuppression(boxes, scores, [most], [overlap], [0.05]))
    engine, inputs = targets.build_on(device, model), net.feeds()[0]
    assert any("suppression" in own["tactic"] for own in engine.inspect()["kernels"])
    assert np.array_equal(*engine.run(inputs).values(), *reference(model)(inputs).values())


def test_only_the_best_scores_of_all_classes_take_part():
    net = Net()
    boxes, scores = net.input(1, 800, 4, sample=net.rng.random), net.input(1, 20, 800, sample=net.rng.random)
    model = net.model(net.NonMaxSuppression(boxes, scores, [100], [0.3], [0.1]))
    engine = targets.build_on("cpu", model, max_detections=50)
    assert [own["result"] for own in engine.inspect()["kernels"] if own["kind"] == "suppress"] == ["int32[1, 5000]"]
    assert tk.verify(model, engine, net.feeds()[0]).passed
