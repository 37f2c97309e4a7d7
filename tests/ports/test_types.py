"""Inputs and outputs of other types than the model's."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.cli import command
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

NET = Net()
_ROWS = NET.Gather(NET.weights(6, 4), NET.integers(0, 6, 3))
_SCORES = NET.Where(NET.input(3, 4, dtype=bool), NET.Add(_ROWS, NET.input(3, 4)), 0.0, name="scores")
MODEL = NET.model(_SCORES, NET.ArgMax(NET.input(3, 4), axis=1, name="best"))


def types(engine):
    return [own.dtype for own in engine.inputs + engine.outputs]


def test_a_glob_keeps_to_its_kind_and_casts_cost_no_kernel(tmp_path, caplog):
    caplog.set_level("WARNING", "tensorkiln")
    onnx.save(MODEL, tmp_path / "m.onnx")
    flags = ["--device", "cpu", "-O0", "--io-type", "*=FP16", "--io-type", "*=int32"]
    CliRunner().invoke(command, ["build", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "e"), *flags])
    engine = tk.load(tmp_path / "e")
    assert types(engine) == ["int32", "bool", "float16", "float16", "float16", "int32"]
    assert len(engine.inspect()["kernels"]) == len(targets.build_on("cpu", MODEL).inspect()["kernels"])
    (inputs,) = NET.feeds()
    narrow = {own.name: inputs[own.name].astype(own.dtype) for own in engine.inputs}
    wanted = reference(MODEL)({name: own.astype(inputs[name].dtype) for name, own in narrow.items()})
    assert_matches(engine.run(narrow), {own.name: wanted[own.name].astype(own.dtype) for own in engine.outputs}, 1e-3)


def test_an_input_may_be_an_integer_or_hold_sizes():
    net = Net()
    model = net.model(net.Tile(net.Div(net.input(2), 2.0), net.input(1, dtype=np.int64)))
    engine = targets.build_on("cpu", model, bounds={"x1": 3}, io_types={"x0": "uint8", "x1": "int32"})
    (got,) = engine.run({"x0": np.array([1, 255], np.uint8), "x1": np.array([2], np.int32)}).values()
    assert got.tolist() == [0.5, 127.5] * 2


@pytest.mark.parametrize(
    ("io_types", "cause"),
    [
        ({"scores:0": "uint8"}, "Give a float type"),
        ({"x0": "fp16"}, "Give an integer type"),
        ({"best*": "fp16"}, "matches no input or output of that kind"),
        ({"x2": "fp8"}, "Choose fp32, fp16"),
        ("fp16", "must be a dict"),
    ],
)
def test_wrong_types(io_types, cause):
    with pytest.raises(tk.BuildError, match=cause):
        tk.build(MODEL, device="cpu", io_types=io_types)
