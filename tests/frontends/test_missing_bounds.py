"""One refusal names every bound, and following it to the letter gives an engine that runs."""

import ast
import json
import re
import shlex

import numpy as np
import onnx
import onnx.parser
import pytest
from click.testing import CliRunner

import tensorkiln as tk
import tensorkiln.trt as trt
from tensorkiln.cli import command
from tests.support import targets
from tests.support.onnx_models import assert_matches, reference
from tests.support.paths import ROOT
from tests.trt import support

pytestmark = pytest.mark.usefixtures("lasting_compilers")

MASK_RCNN = ROOT / "tests" / "data" / "mask-rcnn"
CONSTANTS = "int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {-1}, float low = {1}"


def model_of(signature, nodes):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} <{CONSTANTS}> {{{nodes}}}')


def floats(*numbers):
    return np.array(numbers, np.float32)


def advice(model, **options):
    with pytest.raises(tk.ModelError) as caught:
        targets.build_on("cpu", model, **options)
    assert "problem is left" not in str(caught.value)
    return ast.literal_eval(re.search(r"bounds=(\{.*\})", str(caught.value))[1])


SIGNED = [(-1000,), (1,), (1000,)]
FRAMES = model_of(
    "(float[4] durations) => (int64[t] frames)",
    "total = ReduceSum<keepdims = 0>(durations)  count = Cast<to = 7>(total)  frames = Range(zero, count, one)",
)
CROP = model_of("(float[6] x, float[2] amounts) => (float[n] y)", "pads = Cast<to = 7>(amounts)  y = Pad(x, pads)")
KINDS = {
    "a mask of the longest length": (
        model_of(
            "(int64[n] lengths) => (bool[n, t] mask)",
            """longest = ReduceMax<keepdims = 0>(lengths)  steps = Range(zero, longest, one)
            column = Unsqueeze(lengths, last)  mask = Less(steps, column)""",
        ),
        {"lengths": [(1,), (2,), (3,)]},
        {"longest": 1000},
        {"lengths": np.array([3, 0, 5])},
    ),
    "durations at a speed, as in Kokoro": (
        model_of(
            "(float[n] x, float[1] speed) => (bool[n, t] begun)",
            """scaled = Div(x, speed)  rounded = Round(scaled)  clipped = Clip(rounded, low)
            durations = Cast<to = 7>(clipped)  ends = CumSum(durations, zero)  end = Squeeze(last)
            total = Gather(ends, end)  frames = Range(zero, total, one)
            column = Unsqueeze(ends, last)  begun = Less(frames, column)""",
        ),
        {"x": [(1,), (2,), (3,)]},
        {"total": 1000},
        {"x": floats(2, 0, 7), "speed": floats(0.5)},
    ),
    "one size hidden behind another": (
        model_of(
            "(float[2] x) => (float[b] y)",
            """peak = ReduceMax(x)  a = Cast<to = 7>(peak)  spread = Expand(peak, a)
            total = ReduceSum(spread)  b = Cast<to = 7>(total)  y = Expand(total, b)""",
        ),
        {},
        {"a": 1000, "b": 1000},
        {"x": floats(3, -4)},
    ),
    "a size that follows from another": (
        model_of(
            "(float[1] x) => (float[b] y, float[a] z)",
            "a = Cast<to = 7>(x)  b = Add(a, a)  y = Expand(x, b)  z = Expand(x, a)",
        ),
        {},
        {"a": 1000},
        {"x": floats(900)},
    ),
    "pads that crop": (CROP, {}, {"pads": SIGNED}, {"x": floats(1, 2, 3, 4, 5, 6), "amounts": floats(-2, 3)}),
    "a range from below zero": (
        model_of("(float x) => (int64[n] y)", "start = Cast<to = 7>(x)  y = Range(start, one, one)"),
        {},
        {"start": SIGNED},
        {"x": np.array(-4, np.float32)},
    ),
    "an input that is negated": (
        model_of("(float[1] x, int64[1] k) => (float[n] y)", "size = Neg(k)  y = Expand(x, size)"),
        {},
        {"k": [(-1000,), (-1,), (1000,)]},
        {"x": floats(1), "k": np.array([-3])},
    ),
    "an input with no opt that fits": (
        model_of("(float[6] x, int64[2] shape) => (float[a, b] y)", "[fold] y = Reshape(x, shape)"),
        {},
        {"fold": 1000},
        {"x": floats(1, 2, 3, 4, 5, 6), "shape": np.array([2, 3])},
    ),
    "a size that no tensor holds": (
        model_of("(float end) => (float[n] y)", "[steps] y = Range(low, end, low)"),
        {},
        {"steps": 1000},
        {"end": np.array(4.5, np.float32)},
    ),
    "sizes that multiply": (
        model_of("(float[1] x, int64[4] shape) => (float[a, b, c, d] y)", "y = Expand(x, shape)"),
        {},
        {"shape": 100},
        {"x": floats(2), "shape": np.array([1, 2, 3, 4])},
    ),
    "tokens, which are not sizes": (
        model_of(
            "(int64[3] tokens) => (int64[n] y)",
            """table = Constant<value = int64[2] {2000000000, 4}>()  found = Gather(table, tokens)
            total = ReduceSum<keepdims = 0>(found)  y = Range(zero, total, one)""",
        ),
        {},
        {"total": 1000},
        {"tokens": np.array([1, 1, 1])},
    ),
    "a size that grows with an endless loop": (
        model_of(
            "(float[1] x, bool go) => (float[1] y)",
            """[growing] y = Loop("", go, x) <body = b (int64 i, bool c, float[1] old) => (bool more, float[1] new) {
                steps = Range(zero, i, one)  real = Cast<to = 1>(steps)  total = ReduceSum(real)
                new = Add(old, total)  less = Less(new, low)  more = Squeeze(less) }>""",
        ),
        {},
        {"growing": 1000},
        {"x": floats(-9), "go": np.array(True)},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_second_try_builds_and_runs(kind, caplog):
    model, shapes, wanted, inputs = KINDS[kind]
    assert advice(model, shapes=shapes) == wanted
    engine = targets.build_on("cpu", model, shapes=shapes, bounds=wanted)
    assert "no effect" not in caplog.text
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-6)


def test_mask_rcnn_builds_on_the_second_try():
    """Boxes at the image's edge have negative corners, which no bound may be on."""
    model, shapes = MASK_RCNN / "model.onnx", {"image": (3, 32, 48)}
    bounds = advice(model, shapes=shapes)
    assert len(bounds) == 6
    got = targets.build_on("cpu", model, shapes=shapes, bounds=bounds).run(dict(np.load(MASK_RCNN / "inputs_0.npz")))
    for name, wanted in np.load(MASK_RCNN / "outputs_0.npz").items():
        np.testing.assert_allclose(got[name], wanted, 1e-3, 1e-3, strict=True)


def test_only_the_bounds_that_are_not_given_are_named():
    assert advice(KINDS["one size hidden behind another"][0], bounds={"a": 5}) == {"b": 1000}


def test_the_value_suits_the_inputs_of_every_profile():
    model = KINDS["a mask of the longest length"][0]
    assert advice(model, shapes=[{"lengths": (3,)}, {"lengths": (1333,)}]) == {"longest": 3000}


def test_a_problem_behind_a_bound_is_named_with_it():
    model = model_of("(float[1] x) => (float[n] y)", "a = Cast<to = 7>(x)  b = Expand(x, a)  [odd] y = Add(b, a)")
    with pytest.raises(tk.ModelError, match=r"(?s)bounds=\{'a': 1000\}.*problem is left:\nLayer 'odd'.*one type"):
        targets.build_on("cpu", model)
    assert tk.inspect(model)["build_options"] is None


def test_the_command_line_takes_its_advice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(CROP, "model.onnx")
    line = ["build", "model.onnx", "--device", "cpu", "-O", "0"]
    flags = str(CliRunner().invoke(command, line).exception).rpartition(": ")[2]
    assert flags == "--bound pads=-1000:1:1000"
    assert CliRunner().invoke(command, line + shlex.split(flags)).exit_code == 0
    report = json.loads(CliRunner().invoke(command, ["inspect", "model.onnx", "--json"]).stdout)
    assert report["build_command"] == f"tensorkiln build model.onnx {flags}"


@pytest.mark.parametrize(("model", "flag"), [(FRAMES, "--bound=count=1000"), (CROP, "--bound=pads=-1000:1:1000")])
def test_trtexec_takes_its_advice(model, flag, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", "cpu")
    onnx.save(model, path := tmp_path / "model.onnx")
    line = ["trtexec", f"--onnx={path}", "--builderOptimizationLevel=0", "--duration=0", "--warmUp=0"]
    line += ["--skipInference"] * (model is FRAMES)
    refused = CliRunner().invoke(command, line)
    assert (refused.exit_code, re.findall(r"your data: (.*)", refused.output)) == (1, [flag])
    followed = CliRunner().invoke(command, [*line, flag])
    assert followed.exit_code == 0, followed.output
    assert "--bound can't be 'count'" in CliRunner().invoke(command, [*line, "--bound=count"]).output


def test_tensorrts_api_takes_its_advice(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", "cpu")
    builder, network, config = support.start(trt)
    config.builder_optimization_level = 0
    assert trt.OnnxParser(network, builder.logger).parse(CROP.SerializeToString())
    assert not builder.is_network_supported(network, config)
    assert "--bound" not in builder.logger.errors
    name, *rows = ast.literal_eval(re.search(r"profile.set_shape_input(\(.*?\))", builder.logger.errors)[1])
    profile = builder.create_optimization_profile()
    profile.set_shape_input(name, *rows)
    config.add_optimization_profile(profile)
    builder.logger.records.clear()
    engine = support.reloaded(builder, network, config)
    got = support.execute(engine, {"x": floats(1, 2, 3, 4, 5, 6), "amounts": floats(-4, 1)})
    assert got["y"].tolist() == [5, 6, 0]
    assert "no effect" not in str(builder.logger.records)
