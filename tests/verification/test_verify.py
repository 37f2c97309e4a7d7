"""`verify` passes a right engine, and for a wrong one names the first layer and the way out."""

import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln import verification
from tests.support import targets
from tests.support.calibrating import batches, build_int8, mobile_network
from tests.support.onnx_models import Net, small_network

pytestmark = pytest.mark.usefixtures("lasting_compilers")
on_gpus = pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
NET, MODEL = small_network()


def layers(scale=1.0, fault=0.0):
    net = Net()
    x = net.Tanh(net.MatMul(net.input(4, 16), net.weights(16, 16), name="first"))
    x = net.Relu(net.MatMul(x, (net.weights(16, 16) + fault) * scale, name="second"), name="second_relu")
    x = net.MatMul(net.Reshape(x, [4, 1, 16]), net.weights(16, 16) / np.float32(scale) ** 0.5, name="third")
    return net.model(net.MatMul(net.Softsign(x), net.weights(16, 16), name="fourth"))


def test_a_right_engine_passes_with_either_reference(monkeypatch):
    result = tk.verify(MODEL, inputs={"image": NET.sample((3, 3, 12, 12))}, device="cpu", optimization_level=0)
    assert (result.passed, result.finding, result.tolerance) == (True, None, 1e-4)
    assert 0 < result.errors["scores:0"] < 1e-5
    assert str(result).startswith("Compared with onnxruntime")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = tk.verify(MODEL, targets.build_on("cpu", MODEL, shapes=NET.profile))
    assert result.passed
    assert result.reference.startswith("onnx.reference")


def test_random_inputs_outside_the_calibrated_range_are_not_taken_for_proof():
    net = Net()
    model = net.model(net.MatMul(net.input(64, 128, name="x"), net.weights(128, 128)))
    quiet = {"x": net.sample((64, 128)) / 100}
    engine = build_int8(net, model, calibration=[quiet])
    assert tk.verify(model, engine, quiet).passed
    random = tk.verify(model, engine)
    assert (random.passed, random.needs_real_inputs) == (False, True)
    assert "Give real ones with `inputs`" in str(random)
    given = tk.verify(model, engine, {"x": quiet["x"] * 100})
    assert (given.passed, given.needs_real_inputs) == (False, False)
    assert not tk.verify(layers(), targets.build_on("cpu", layers(fault=0.01))).needs_real_inputs


def test_the_first_wrong_layer_is_named():
    result = tk.verify(layers(), targets.build_on("cpu", layers(fault=0.01)))
    assert not result.passed
    finding = result.finding
    assert (finding.cause, finding.layers[:2], finding.layer_precisions) == ("mismatch", ("second", "second_relu"), {})
    assert "The first layer that goes wrong is 'second'" in str(result)


@on_gpus
def test_an_overflow_is_named_with_the_flags_that_cure_it(target):
    model = layers(scale=5e4)
    result = tk.verify(model, targets.build_on(target, model, precision="fp16"))
    assert (result.passed, result.finding.cause, result.finding.layers[0]) == (False, "overflow", "second")
    assert "overflows FP16.\nTo keep it in FP32, build with:\n  layer_precisions={'second': 'fp32'," in str(result)
    cured = targets.build_on(target, model, precision="fp16", layer_precisions=result.finding.layer_precisions)
    gemms = [kernel["precision"] for kernel in cured.inspect()["kernels"] if kernel["kind"] == "matmul"]
    assert gemms == ["fp16", "fp32", "fp32", "fp16"]
    assert (tk.verify(model, cured).passed, tk.verify(model, cured).finding) == (True, None)


@on_gpus
def test_cancellation_in_fp16_is_cured_by_the_layers_that_feed_it(target):
    net = Net()
    x, weights = net.input(4, 16), net.weights(16, 16)
    near = [net.Tanh(net.MatMul(x, weights * np.float32(scale))) for scale in (1, 1.001)]
    model = net.model(net.MatMul(net.Sub(*near), net.weights(16, 16)))
    result = tk.verify(model, targets.build_on(target, model, precision="fp16"))
    assert (result.passed, result.finding.cause) == (False, "mismatch")
    cured = targets.build_on(target, model, precision="fp16", layer_precisions=result.finding.layer_precisions)
    assert tk.verify(model, cured, tolerance=result.tolerance).passed


def test_a_nan_that_the_model_makes_is_told_from_ours():
    net = Net()
    result = tk.verify(net.model(net.Log(net.input(50), name="logarithm")), device="cpu", optimization_level=0)
    assert (result.passed, result.finding.cause, result.finding.layers) == (True, "nan", ("logarithm",))
    assert "in the reference too" in str(result)


def test_external_data_and_data_dependent_sizes(tmp_path):
    net = Net()
    model = net.model(net.NonZero(net.Relu(net.MatMul(net.input(2, 40), net.weights(40, 40)))))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    result = tk.verify(tmp_path / "model.onnx", device="cpu", optimization_level=0)
    assert (result.passed, result.reference[:11]) == (True, "onnxruntime")


@pytest.fixture(params=["onnxruntime", "onnx.reference"])
def runtime(request, monkeypatch):
    if request.param != "onnxruntime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    return request.param


def test_a_model_in_the_hubs_cache(tmp_path, runtime):
    snapshot = tmp_path / "snapshots/abc/onnx"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    onnx.save(layers(), snapshot / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for blob, name in enumerate(["model.onnx", "model.onnx_data"]):
        (snapshot / name).rename(tmp_path / f"blobs/{blob}")
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    result = tk.verify(snapshot / "model.onnx", device="cpu", optimization_level=0)
    assert (result.passed, result.reference.split()[0]) == (True, runtime)


def with_plugins(overlap=0.3):
    net = Net()
    boxes, scores = net.Sigmoid(net.input(2, 30, 4)), net.input(2, 30, 3)
    efficient = {
        "iou_threshold": overlap,
        "max_output_boxes": 24,
        "score_threshold": 0.6,
        "outputs": 4,
        "domain": "TRT",
    }
    coded = {"box_coding": 1, "score_activation": 1, "class_agnostic": 1, "background_class": 1}
    batched = {"numClasses": 3, "topK": 9, "keepTopK": 20, "scoreThreshold": 0.1, "iouThreshold": 0.2, "outputs": 4}
    count, *found = net.EfficientNMS_TRT(boxes, scores, name="suppress", **efficient)
    found += net.EfficientNMS_TRT(boxes, scores, np.abs(net.weights(1, 30, 4)), **efficient, **coded)
    found += net.BatchedNMS_TRT(net.Unsqueeze(boxes, [2]), scores, backgroundLabelId=0, **batched)
    pixels = net.Mul(net.input(2, 30, 3, 4), 5.0)
    found += net.BatchedNMSDynamic_TRT(pixels, scores, shareLocation=0, isNormalized=0, clipBoxes=0, **batched)
    image = net.InstanceNormalization_TRT(net.input(2, 2, 6, 6), scales=[1.0, -2.0], bias=[0.5, 0.0], relu=1, alpha=0.1)
    regions, owners = np.float32([[1, 2, 9, 10], [0, 0, 7, 5]]), np.int32([1, 0])
    pooled = net.ROIAlign_TRT(net.Neg(image), regions, owners, output_height=2, output_width=3, spatial_scale=0.5)
    return net.model(net.Add(count, count), *found, pooled)


def test_a_model_with_tensorrts_plugins(runtime):
    engine = targets.build_on("cpu", with_plugins())
    result = tk.verify(with_plugins(), engine)
    assert (result.passed, result.reference.split()[0]) == (True, runtime)
    result = tk.verify(with_plugins(overlap=0.05), engine)
    assert not result.passed
    assert "suppress" in result.finding.layers


def test_the_lack_of_a_reference_is_found_before_the_build(monkeypatch):
    monkeypatch.setattr(verification, "build", lambda *_, **__: pytest.fail("it built"))
    net = Net()
    model = net.model(net.Gather(net.weights(1), net.Add(net.input(9, dtype=np.int64), [5])))
    with pytest.raises(tk.ModelError, match="No reference can run the model"):
        tk.verify(model)
    with pytest.raises(tk.InputError, match="'x0' is int32, but the model takes int64"):
        tk.verify(model, inputs={"x0": np.zeros(9, np.int32)})
    with pytest.raises(tk.ModelError, match=r"Layer 'MatMul.*inner sizes"):
        tk.verify(net.model(net.MatMul(net.input(2, 3), net.weights(4, 2))))


def test_wrong_arguments():
    engine = targets.build_on("cpu", layers())
    with pytest.raises(tk.EngineError, match="not of this model"):
        tk.verify(MODEL, engine)
    with pytest.raises(tk.BuildError, match="'precision' is for a new build"):
        tk.verify(layers(), engine, precision="fp16")
    with pytest.raises(tk.InputError, match="dict of NumPy arrays"):
        tk.verify(layers(), engine, [1])
    with pytest.raises(tk.BuildError, match=r"'fifth\*', which matches no layer"):
        tk.build(layers(), layer_precisions={"fifth*": "fp32"})


def test_a_nan_that_the_model_makes_does_not_hide_a_later_fault():
    def model(factor):
        net = Net()
        x = net.input(50)
        return net.model(net.Log(x), net.Mul(x, factor, name="faulty"))

    assert tk.verify(model(2.0), targets.build_on("cpu", model(3.0))).finding.layers == ("faulty",)


def test_int8_has_its_own_tolerance_and_advice():
    net, model = mobile_network()
    engine = build_int8(net, model, calibration=batches(net))
    assert tk.verify(model, engine).passed
    assert "`max_error`" in str(tk.verify(model, engine, tolerance=1e-4).finding)
