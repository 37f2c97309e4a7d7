"""From a model that one knows nothing about to an engine: `inspect`, the names in `--shape`, and metadata."""

import json
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.cli import command
from tests.support import targets
from tests.support.onnx_models import Net, small_network

pytestmark = pytest.mark.usefixtures("lasting_compilers")


@pytest.fixture
def tensorkiln(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("WARNING", "tensorkiln")  # So that it is put back after a command sets it.

    def run(line):
        result = CliRunner().invoke(command, shlex.split(line))
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    return run


def named(name):
    return (name, 1, 1, 1)


def decoder():
    net = Net()
    new = net.input(named("batch"), named("sequence"), 4, name="new")
    past = [net.input(named("batch"), named("past_sequence"), 4, name=f"past.{own}") for own in ("key", "value")]
    mask = net.input(named("batch"), named("past_sequence + sequence"), 1, name="the mask")
    scale = net.input(1, name="past.scale")
    return net.model(net.Mul(net.Mul(net.Concat(net.Mul(net.Add(*past), scale), new, axis=1), mask), 2.0))


def grey_digits():
    """It declares none of the sizes that it needs."""
    net = Net()
    features = net.conv(net.input(*[(1, 1, 1)] * 4), 1, 2, 3, 3)
    return net.model(net.MatMul(net.Flatten(features), net.weights(2 * 26 * 26, 3)))


def sized_by_data():
    net = Net()
    return net.model(net.Tile(net.input((1, 1, 1)), net.input(1, dtype=np.int64)))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: small_network()[1], [[1, 3, 12, 12]]),
        (decoder, [[1, 64, 4], [1, 64, 4], [1, 64, 4], [1, 128, 1], [1]]),
        (sized_by_data, [[1], [1]]),
        (grey_digits, [[1, 1, 28, 28]]),
    ],
)
def test_the_command_from_inspect_works_when_pasted(make, shapes, tensorkiln):
    onnx.save(make(), "my model.onnx")
    pasted = tensorkiln("inspect 'my model.onnx'").splitlines()[-1].strip().removeprefix("tensorkiln ")
    tensorkiln(f"{pasted} --device cpu -O0")
    built = tk.load("my model.engine")
    assert [list(own.shape) for own in built.inputs] == shapes
    assert targets.build_on("cpu", make(), **tk.inspect(make())["build_options"]).inputs == built.inputs


def test_inspect_describes_a_model_that_is_not_supported(tensorkiln):
    net = Net()
    x = net.input(named("batch"), (1, 1, 1), 3)
    body = net.body(lambda: [net.Relu(net.Odd(x, domain="com.example"))])
    chosen = net.If(net.input(dtype=bool), then_branch=body, else_branch=net.body(lambda: [net.Relu(x)]))
    onnx.save(net.model(net.Odd(chosen, domain="com.example")), "m.onnx")
    report = json.loads(tensorkiln("inspect m.onnx --json"))
    assert report["operators"] == {"Identity": 2, "Relu": 2, "com.example::Odd": 2, "If": 1}
    assert report["inputs"][0] == {"name": "x0", "dtype": "float32", "shape": ["batch", None, 3]}
    assert report["build_command"] is None
    text = tensorkiln("inspect m.onnx")
    assert "x0  float32[batch, ?, 3]" in text
    assert "2 x com.example::Odd" in report["problem"]
    assert report["problem"] in text


def test_inspect_gives_no_command_where_no_shape_was_found():
    net = Net()
    report = tk.inspect(net.model(net.MatMul(net.input(2, (1, 1, 1)), net.weights(77, 3), name="head")))
    assert report["build_command"] is None
    assert report["problem"].startswith("With --shape x0=2x64: Layer 'head'")


def profiles(engine):
    return {own["name"]: [own[end] for end in ("min", "opt", "max")] for own in engine.inspect()["inputs"]}


def test_a_shape_needs_no_name(tensorkiln):
    onnx.save(small_network()[1], "m.onnx")
    wanted = [[batch, 3, 12, 12] for batch in (1, 2, 4)]
    tensorkiln("build m.onnx --device cpu -O0 --shape 1x3x12x12:2x3x12x12:4x3x12x12")
    assert profiles(tk.load("m.engine")) == {"image": wanted}
    assert profiles(targets.build_on("cpu", "m.onnx", shapes=wanted)) == {"image": wanted}
    assert targets.build_on("cpu", "m.onnx", shapes=(2, 3, 12, 12)).inputs[0].shape == (2, 3, 12, 12)
    for flag in ("3x3x12x12", "batch=3", "'im*=3x3x12x12'"):
        assert "image [3, 3, 12, 12]" in tensorkiln(f"bench m.engine --seconds 0 --shape {flag}")


def test_globs_and_dimensions(tensorkiln):
    onnx.save(decoder(), "m.onnx")
    flags = "--shape 'past.*=1x1x4:2x5x4:3x9x4' --shape sequence=1 --shape 'past_sequence + sequence=2:6:10'"
    tensorkiln(f"build m.onnx --device cpu -O0 {flags}")
    engine = tk.load("m.engine")
    assert profiles(engine) == {
        "new": [[1, 1, 4], [2, 1, 4], [3, 1, 4]],
        "past.key": [[1, 1, 4], [2, 5, 4], [3, 9, 4]],
        "past.value": [[1, 1, 4], [2, 5, 4], [3, 9, 4]],
        "the mask": [[1, 2, 1], [2, 6, 1], [3, 10, 1]],
        "past.scale": [[1]] * 3,
    }
    tensorkiln(f"build m.onnx --device cpu -o again {shlex.join(engine._bundle.plan.build_flags)}")
    assert profiles(tk.load("again")) == profiles(engine)
    sizes = {"batch": (1, 2, 3), "sequence": 1, "past_sequence": (1, 5, 9), "past_sequence + sequence": (2, 6, 10)}
    assert profiles(targets.build_on("cpu", "m.onnx", shapes=sizes)) == profiles(engine)


def test_an_inputs_own_name_wins():
    net = Net()
    model = net.model(*(net.Relu(net.input(named("a"), name=name)) for name in ("a", "b[0]", "b0")))
    engine = targets.build_on("cpu", model, shapes={"a": (2,), "b[0]": (3,), "*": (4,)})
    assert [own.shape for own in engine.inputs] == [(2,), (3,), (4,)]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"size": 1}, "named dimensions: 'batch'"),
        ({"x*": (1, 3, 12, 12)}, "is not an input"),
        ({"batch": (8, 1, 32)}, "order min, opt, max"),
        ({"batch": (1, 3, 12, 12)}, "Give one number"),
        ({"batch": 1.5}, "Give one number"),
        ({"batch": 2, "image": (1, 3, 12, 12)}, "so is the shape of every input"),
    ],
)
def test_wrong_names_and_sizes(shapes, cause):
    with pytest.raises(tk.BuildError, match=cause):
        tk.build(small_network()[1], shapes=shapes)


def test_metadata_stays_with_the_engine(tensorkiln):
    net, metadata = Net(), {"names": "{0: 'person', 1: 'vélo'}", "stride": "32"}
    onnx.helper.set_model_props(model := net.model(net.Relu(net.input(2))), metadata)
    onnx.save(model, "m.onnx")
    tensorkiln("build m.onnx --device cpu:avx2,cpu:neon -O0")
    engine = tk.load("m.engine")
    engine.run({"x0": np.ones(2, np.float32)})
    assert engine.metadata == metadata
    for path in ("m.onnx", "m.engine"):
        assert "names   {0: 'person', 1: 'vélo'}" in tensorkiln(f"inspect {path}")
        assert json.loads(tensorkiln(f"inspect {path} --json"))["metadata"] == metadata
    damaged = model.SerializeToString().replace("é".encode(), b"\xff\xff")
    assert "v\ufffd\ufffdlo" in targets.build_on("cpu", damaged).metadata["names"]


def test_a_size_for_a_model_that_has_none_to_choose_is_explained():
    net = Net()
    with pytest.raises(tk.BuildError, match="Their shapes are fixed, so give none, or build from an export"):
        tk.build(net.model(net.Relu(net.input(1, 4))), shapes={"batch": (1, 8, 32)})
    with pytest.raises(tk.BuildError, match=r"'batch' is \(8, 1, 32\)\. Give one number"):
        tk.build(decoder(), shapes={"batch": [(8,), (1,), (32,)]})
