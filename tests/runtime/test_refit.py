"""`Engine.refit`: a refitted engine has the bytes of one that was built with the new weights."""

import json
import pickle
import subprocess
import sys
import zipfile
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import tensorkiln as tk
from tensorkiln.backends.cpu.gemm.winograd import Winograd
from tensorkiln.plan import blob
from tensorkiln.quantisation.weight_only import rounding
from tensorkiln.tuning.compiling import Compiler
from tests.quantisation.test_packed_weights import codes, contrib_model, nbits, scales
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference
from tests.support.paths import FORMATS

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def arrays_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def change(model, *names):
    """Gives those initializers, or all that hold weights, new values in the model, and returns them."""
    rng, new = np.random.default_rng(len(names)), {}
    for tensor in model.graph.initializer:
        old = numpy_helper.to_array(tensor)
        if tensor.name in names or (not names and old.size > 1 and old.dtype != np.int64):
            array = rng.permuted(old) if old.itemsize == 1 else old * rng.uniform(0.5, 1.5, old.shape) + (old == 0)
            new[tensor.name] = array.astype(old.dtype)
            tensor.CopyFrom(numpy_helper.from_array(new[tensor.name], tensor.name))
    return new


def assert_as_if_built(engine, fresh):
    assert engine._bundle.plan.programs[0].regions == fresh._bundle.plan.programs[0].regions
    np.testing.assert_array_equal(engine._bundle.weights, fresh._bundle.weights)


def conv_and_norm(net, channels=8):
    return net.Relu(net.batch_norm(net.conv(net.input(1, channels, 12, 12), channels, 32, 3, 3, pads=[1] * 4), 32))


def attention(net, dtype=np.float32):
    x = net.input(2, 8, 128)

    def heads():
        weights = net.Transpose(net.Cast(net.weights(128, 128, dtype=dtype), to=1))
        return net.Reshape(net.Add(net.MatMul(x, weights), net.weights(128)), [2, 8, 4, 32])

    q, k, v = (net.Transpose(heads(), perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    return net.MatMul(net.Softmax(net.MatMul(q, k)), v)


def narrow_groups(net):
    return net.conv(net.input(1, 20, 6, 6), 20, 20, 3, 3, group=5)


def transposed_convolution(net):
    return net.deconv(net.input(1, 8, 5, 5), 8, 6, 3, 3, strides=[2, 2])


def gated_halves(net):
    gate, up = net.Split(net.MatMul(net.input(4, 32), net.weights(32, 64)), axis=1, num_outputs=2, outputs=2)
    return net.Mul(net.Sigmoid(gate), up)


def lora_of_constants(net):
    delta = net.Mul(net.MatMul(net.weights(32, 2), net.weights(2, 24)), 0.5)
    return net.MatMul(net.input(4, 32), net.Add(net.weights(32, 24), delta))


def quantised_convolution(net):
    x = net.DequantizeLinear(net.QuantizeLinear(net.input(1, 16, 5, 5), 0.05, np.int8(3)), 0.05, np.int8(3))
    codes, scales = net.rng.integers(-127, 128, (8, 16, 3, 3), np.int8), net.rng.uniform(1, 2, 8).astype("f") / 512
    return net.Conv(x, net.DequantizeLinear(codes, scales, axis=0), net.weights(8))


def quantised_weights(net):
    codes, scales = net.rng.integers(-8, 8, (64, 16)).astype(ml_dtypes.int4), abs(net.weights(2, 16))
    return net.MatMul(net.input(1, 64), net.DequantizeLinear(codes, scales, axis=0, block_size=32))


def expanded_weights(net):
    weights = net.DequantizeLinear(codes(net, ml_dtypes.int4, 6, 3, 8), scales(net, 6, 3, 2), axis=2, block_size=4)
    return net.Conv(net.input(1, 3, 9), weights)


FOLDS = [
    conv_and_norm,
    attention,
    narrow_groups,
    transposed_convolution,
    gated_halves,
    lora_of_constants,
    quantised_convolution,
    quantised_weights,
    expanded_weights,
]


@pytest.mark.parametrize("make", FOLDS)
@pytest.mark.parametrize("target", ["cpu", "interpreter"], indirect=True)
def test_it_goes_through_every_fold(make, target):
    net = Net(21)
    model = net.model(make(net))
    engine = targets.build_on(target, model, precision="fp16")
    before = engine._bundle.weights.copy()
    engine.refit(change(model))
    assert (before != engine._bundle.weights).any()
    assert_as_if_built(engine, targets.build_on(target, model, precision="fp16"))


@pytest.mark.parametrize("options", [{}, {"weights": "int4"}, {"weights": "fp8"}])
@pytest.mark.parametrize("target", ["cpu", "interpreter"], indirect=True)
def test_q_and_v_change_alone_in_a_merged_matmul(target, options):
    net = Net()
    model = net.model(attention(net, ml_dtypes.bfloat16))
    engine = targets.build_on(target, model, precision="fp16", **options)
    assert len(targets.gemm_precisions(engine)) == 1
    for names in (["w0", "w6"], ["w4"], ["w3"]):
        engine.refit(change(model, *names))
        assert_as_if_built(engine, targets.build_on(target, model, precision="fp16", **options))


def test_each_matrix_is_quantised_once():
    net = Net()
    model = net.model(net.MatMul(net.input(2, 64), net.weights(64, 64)))
    engine = targets.build_on("cpu", model, weights="int4")
    with mock.patch.object(rounding, "_searched_ranges", wraps=rounding._searched_ranges) as search:
        engine.refit(change(model))
    assert search.call_count == 1


def test_onnxruntimes_low_bit_weights():
    net = Net(21)
    x, groups = net.input(2, 64), net.rng.permutation(np.arange(64, dtype=np.int32) // 32)
    table = codes(net, np.uint8, 9, 32), net.integers(0, 9, 3), scales(net, 9, 2), codes(net, np.uint8, 9, 1)
    model = contrib_model(
        net,
        nbits(net, x, 64, 20, zeros=np.uint8),
        nbits(net, x, 64, 20, bits=2),
        nbits(net, x, 64, 20, bits=8),
        nbits(net, x, 64, 20, groups=groups),
        nbits(net, x, 64, 20, zeros=np.float32),
        net.GatherBlockQuantized(*table, block_size=32, domain="com.microsoft"),
    )
    engine, (inputs,) = targets.build_on("cpu", model), net.feeds()
    engine.refit(change(model, *(name for name, own in arrays_of(model).items() if own.dtype != np.int32)))
    assert_matches(engine.run(inputs), reference(model)(inputs), 2e-5)


@pytest.mark.parametrize("target", ["cpu", "interpreter"], indirect=True)
def test_onnxruntimes_int4_changes_in_a_merged_matmul(target):
    net = Net(21)
    x, sizes = net.input(1, 128), {"K": 128, "N": 320, "bits": 4, "block_size": 32, "domain": "com.microsoft"}

    def product():
        codes, zeros = (net.rng.integers(0, 256, shape, np.uint8) for shape in ((320, 4, 16), 640))
        return net.Reshape(net.MatMulNBits(x, codes, abs(net.weights(1280)) / 9, zeros, **sizes), [2, 160])

    model = contrib_model(net, net.Mul(product(), product()))
    engine = targets.build_on(target, model, precision="fp16")
    for names in (["w0"], ["w1", "w6"]):
        engine.refit(change(model, *names))
        assert_as_if_built(engine, targets.build_on(target, model, precision="fp16"))


def test_winograds_weights_are_transformed_again(monkeypatch):
    targets.pick_tactics(monkeypatch, lambda own: next((one for one in own if isinstance(one, Winograd)), own[0]))
    net = Net()
    model = net.model(conv_and_norm(net, 32))
    engine, (inputs,) = targets.build_on("cpu", model), net.feeds()
    assert any(kernel["tactic"].startswith("winograd") for kernel in engine.inspect()["kernels"])
    engine.refit(change(model, "w0"))
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-4)


def test_calibrated_int8_keeps_its_ranges_and_quantises_the_new_weights():
    net = Net()
    model = net.model(net.conv(conv_and_norm(net, 32), 32, 32, 3, 3))
    (inputs,) = net.feeds()
    engine = targets.build_on("cpu", model, precision="int8", calibration=[inputs])
    assert "int8" in targets.gemm_precisions(engine)
    engine.refit(change(model, "w6", "w7"))
    assert_matches(engine.run(inputs), reference(model)(inputs), 5e-2)


@pytest.mark.parametrize("target", ["cpu", "interpreter", targets.CARD], indirect=True)
def test_contexts_see_the_new_weights_and_so_does_the_file(target, tmp_path, monkeypatch):
    net = Net()
    hidden = net.Add(net.MatMul(net.input(4, 16), net.weights(16, 16)), np.zeros(16, "f"))
    hidden = net.Add(net.Mul(net.Relu(hidden), np.ones(16, "f")), np.zeros(16, "f"))
    model = net.model(net.Gemm(hidden, net.weights(1, 16), net.weights(1), transB=1))
    engine, (inputs,) = targets.build_on(target, model), net.feeds()
    context = engine.context()
    monkeypatch.setattr(Compiler, "start", None)
    for name in arrays_of(model):
        context.run(inputs)
        engine.refit(change(model, name))
        assert_matches(context.run(inputs), reference(model)(inputs), 1e-5)
    engine.save(tmp_path / "m.engine")
    for again in (tk.load(tmp_path / "m.engine"), pickle.loads(pickle.dumps(engine))):
        assert_matches(again.run(inputs), reference(model)(inputs), 1e-5)


def test_it_imports_no_compiler(tmp_path):
    net = Net()
    model = net.model(conv_and_norm(net), attention(net))
    targets.build_on("cpu", model, tactic_sources="-winograd").save(tmp_path / "m.engine")
    np.savez(tmp_path / "new.npz", **change(model))
    script = (
        "import sys, numpy, tensorkiln as tk; engine = tk.load('m.engine'); engine.refit(dict(numpy.load('new.npz')));"
        "engine.save('m.engine'); print(*sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not {"tensorkiln.ir", "onnx", "llvmlite", "triton"} & set(run.stdout.split())
    assert_as_if_built(tk.load(tmp_path / "m.engine"), targets.build_on("cpu", model, tactic_sources="-winograd"))


def test_every_target_is_refitted_even_in_a_temporary_file(fake_driver, monkeypatch):
    monkeypatch.setattr(blob, "_MOST_BYTES_IN_MEMORY", 0)
    net = Net()
    shifted = net.Add(net.MatMul(net.input(4, 16), net.weights(16, 16)), np.zeros(16, "f"))
    model = net.model(net.Add(net.Relu(shifted), np.zeros(16, "f")))
    engine, (inputs,) = targets.build_on("cpu,sm_90", model), net.feeds()
    engine.run(inputs)
    engine.refit(change(model, "w0", "w1"))
    assert engine.device == "sm_90"
    for own in (engine, tk.Engine(engine._bundle, device="cpu")):
        assert_matches(own.run(inputs), reference(model)(inputs), 1e-5)


def test_a_refusal_names_the_weight_and_changes_nothing():
    net = Net()
    x, twice = net.input(2, 96), net.weights(96, 96)
    model = net.model(conv_and_norm(net, 32), net.MatMul(net.Relu(net.MatMul(x, twice)), twice), net.Pow(x, 2.0))
    engine, old = targets.build_on("cpu", model), arrays_of(model)
    before = pickle.dumps(engine)
    assert [(own.name, own.shape) for own in engine.weights if own.name == "w0"] == [("w0", (32, 32, 3, 3))]
    for bad, message in [
        ({"w00": old["w0"]}, "no weight named 'w00'. Did you mean 'w0'"),
        ({"w0": old["w0"][1:]}, r"'w0' is float32\[32, 32, 3, 3\], but float32\[31, 32, 3, 3\] is given"),
        ({"w0": old["w0"].astype(np.int32)}, "but int32"),
        ({"w0": [1.0]}, "'w0' is a list"),
        ({"w2": 2 * old["w2"]}, "also needs 'w0'.*Give those too"),
        ({"w6": 2 * old["w6"]}, "also needs 'w7'"),
        ({"w6": 2 * old["w6"], "w7": old["w7"]}, "'w6', 'w7' can't.*are equal, and so stored once. Build it again"),
        ({"w8": np.float32(3)}, "'w8' can't be refitted.*Build it again"),
    ]:
        with pytest.raises(tk.InputError, match=message):
            engine.refit({"w1": old["w1"] + 1} | bad)
        assert pickle.dumps(engine) == before
    engine.refit(old)
    assert pickle.dumps(engine) == before


def test_weights_past_the_range_of_fp16_are_refused(fake_driver):
    net = Net()
    model = net.model(net.MatMul(net.input(4, 16), net.weights(16, 16)))
    engine = targets.build_on("interpreter", model, precision="fp16")
    for factor in (1e6, 1e-7):
        with pytest.raises(tk.InputError, match="within FP16's range"):
            engine.refit({"w0": arrays_of(model)["w0"] * factor})


def test_an_engine_of_an_earlier_release_says_to_build_again():
    engine = tk.load(FORMATS / "version-1-avx2.zip", lazy=True)
    assert engine.weights == ()
    with pytest.raises(tk.InputError, match="Build it again"):
        engine.refit({"w": np.zeros(1)})


def test_recipes_can_name_only_known_operations(tmp_path):
    net = Net()
    model = net.model(conv_and_norm(net))
    targets.build_on("cpu", model).save(tmp_path / "m.engine")
    with zipfile.ZipFile(tmp_path / "m.engine") as archive:
        index = archive.read("extras/recipes/index.json")
    assert "multiply" in {node["apply"][0] for node in json.loads(index)["nodes"] if "apply" in node}
    for name in (b'"save"', b'"os:getcwd"', b'"tensorkiln.files:cache_folder"', b"null"):
        engine = tk.load(tmp_path / "m.engine")
        engine._bundle.extras["recipes/index.json"] = index.replace(b'"multiply"', name)
        with pytest.raises(tk.EngineError, match="damaged"):
            engine.refit(change(model))
