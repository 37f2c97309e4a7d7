"""What a model file can hold besides nodes: functions, and data in other files."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto

import tensorkiln as tk
from tensorkiln.frontends.onnx import reader
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

HEADER = '<ir_version: 10, opset_import: ["": 19, "mine": 1]>'
FUNCTIONS = """
<domain: "mine", opset_import: ["": 19]>
Leaky <slope: float = 0.5> (x, limit) => (y, unused) {
    leaked = LeakyRelu <alpha: float = @slope> (x)
    y = Clip(leaked, limit)
    unused = Neg(x)
}
<domain: "mine", opset_import: ["": 19, "mine": 1]>
Twice <amount> (x, flag) => (y) {
    once = mine.Leaky <slope: float = @amount> (x)
    y = If(flag) <
        then_branch = yes () => (float[3] a) { a = mine.Leaky <slope: float = @amount> (once) },
        else_branch = no () => (float[3] b) { b = Identity(once) }
    >
}
"""


def test_local_functions():
    graph = """
    main (float[3] x, bool flag) => (float[3] y, float[3] z) <float least = {-0.75}> {
        y = mine.Twice <amount = 0.1> (x, flag)
        z = mine.Leaky(x, least)
    }"""
    engine = targets.build_on("cpu", onnx.parser.parse_model(HEADER + graph + FUNCTIONS))
    for flag, first in ((True, -0.02), (False, -0.2)):
        y, z = engine.run({"x": np.array([-2, -1, 3], np.float32), "flag": np.array(flag)}).values()
        np.testing.assert_allclose([y, z], [[first, first / 2, 3], [-0.75, -0.5, 3]], 1e-6)


def test_unsupported_nodes_are_found_inside_functions_and_branches():
    text = """
    main (float[3] x, bool flag) => (float[3] y, float[3] z) {
        y = mine.Endless(x)
        z = If(flag) <then_branch = a () => (float[3] a) { a = mine.Odd(x) },
                      else_branch = b () => (float[3] b) { b = Neg(x) }>
    }
    <domain: "mine", opset_import: ["": 19, "mine": 1]>
    Endless (x) => (y) { t = mine.Endless(x)  y = Unheard(t) }"""
    with pytest.raises(tk.ModelError) as caught:
        tk.build(onnx.parser.parse_model(HEADER + text), device="cpu")
    for problem in (
        "functions call themselves",
        "Unheard: the operator is not supported ('Endless_0/Unheard_1')",
        "mine::Odd",
    ):
        assert problem in str(caught.value)


def test_a_function_over_a_sequence():
    net = Net()
    body = net.body(lambda part: [net.ReduceSum(part, [0])], (np.float32, 2))
    body.output[0].CopyFrom(onnx.helper.make_tensor_value_info(body.output[0].name, TensorProto.FLOAT, [None] * 2))
    parts = net.SequenceMap(net.SplitToSequence(net.input(5, 2), 2), body=body)
    model, (inputs,) = net.model(net.ConcatFromSequence(parts, axis=0)), net.feeds()
    assert_matches(targets.build_on("cpu", model).run(inputs), reference(model)(inputs), 1e-6)


def external(name, shape, location, offset):
    tensor = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", str(offset))):
        tensor.external_data.add(key=key, value=value)
    return tensor


def test_external_data_of_over_two_gigabytes(tmp_path):
    """One tensor is that large by itself, and another lies beyond it."""
    rows, width = 2**21 + 100, 256
    with (tmp_path / "weights").open("wb") as stream:
        stream.seek((rows - 1) * width * 4)
        stream.write(np.arange(2 * width, dtype=np.float32).tobytes())
    net = Net()
    net.initializers += [
        external("table", (rows, width), "weights", 0),
        external("bias", (width,), "weights", rows * width * 4),
    ]
    onnx.save(net.model(net.Add(net.Gather("table", net.input(2, dtype=np.int64)), "bias")), tmp_path / "model.onnx")
    (got,) = targets.build_on("cpu", tmp_path / "model.onnx").run({"x0": np.array([-1, 5])}).values()
    np.testing.assert_array_equal(got, [width + 2 * np.arange(width), width + np.arange(width)])


@pytest.mark.parametrize(
    ("location", "offset"), [("../secret", 0), ("link", 0), ("short", 4), ("short", -4), ("absent", 0)]
)
def test_external_data_must_be_whole_and_beside_the_model(location, offset, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (tmp_path / "secret", folder / "short"):
        path.write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "secret")
    net = Net()
    net.initializers.append(external("bias", (2,), location, offset))
    onnx.save(net.model(net.Add(net.input(2), "bias")), folder / "model.onnx")
    with pytest.raises(tk.ModelError, match="must be whole, and inside the model's folder"):
        tk.build(folder / "model.onnx", device="cpu")


def test_a_concatenation_of_mixed_floats_promotes_them_as_torch_does():
    text = "main (float16[2] a, float[1] b) => (float[3] c) { c = Concat <axis = 0> (a, b) }"
    engine = tk.build(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'), device="cpu")
    joined = engine.run({"a": np.float16([1, 2]), "b": np.float32([1e6 + 1])})["c"]
    assert (joined.dtype, joined.tolist()) == (np.float32, [1, 2, 1e6 + 1])


def test_a_large_files_weights_are_left_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_FEWEST_SKIMMED_BYTES", 0)
    net, path = Net(), tmp_path / "m.onnx"
    model = net.model(net.Gemm(net.input(2, 200), net.weights(200, 100), net.weights(100)))
    model.graph.initializer[0].data_location = TensorProto.DEFAULT
    onnx.save(model, path)
    assert reader.read_model(path, skim=True)[0].ByteSize() < 1000
    (inputs,) = net.feeds()
    assert_matches(targets.build_on("cpu", path).run(inputs), reference(model)(inputs), 1e-5)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(tk.ModelError, match="cut short"):
        targets.build_on("cpu", path)
