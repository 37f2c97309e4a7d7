"""The manual's code runs, its commands parse, its links lead somewhere, and its API page is current."""

import contextlib
import functools
import importlib
import re
import shlex
import shutil
from unittest import mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.cli import command
from tensorkiln.frontends.onnx import custom, ops_elementwise
from tensorkiln.ir.ops import core
from tensorkiln.passes.graph import simplify
from tensorkiln.runtime import plugins
from tests.runtime.test_refit import change
from tests.support.api_page import api_page
from tests.support.onnx_models import Net, assert_matches, reference
from tests.support.paths import ROOT
from tests.support.stateful import hub_decoder

pytestmark = pytest.mark.usefixtures("lasting_compilers")

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
WITH_THEIR_OWN_TESTS = ("caffe.md", "language-models.md", "pytorch.md", "ray.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tensorkiln ")]


@pytest.fixture
def given(tmp_path, monkeypatch, caplog):
    """The files and variables that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level("WARNING", "tensorkiln")  # So that it is put back after a command sets it.
    net = Net()
    corner = net.Slice(net.input(("batch", 1, 1, 1), 3, 224, 224, name="x"), [0, 0], [2, 2], [2, 3])
    product = net.MatMul(net.Flatten(corner), net.weights(12, 8), name="head")
    net.nodes.append(onnx.helper.make_node("Identity", [product], ["y"]))
    onnx.save(net.model("y"), "model.onnx")
    (inputs,) = net.feeds()
    for name in ("in", "samples"):
        np.savez(name, **inputs)
    return {"tk": tk, "np": np, "array": inputs["x"], "loader": [inputs["x"]], "batches": [inputs]}


def fix_the_batch():
    model = onnx.load("model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, "model.onnx")


@pytest.mark.parametrize("page", ["README.md", "usage.md"])
def test_building_and_running(page, given):
    for block in blocks(page, "python"):
        if "torch" not in block:
            exec(block, given)
    assert_matches(given["outputs"], reference("model.onnx")({"x": given["array"]}), 1e-2)


@pytest.mark.gpu
def test_a_context_on_the_gpu(given):
    given["torch"] = importlib.import_module("torch")
    for block in blocks("usage.md", "python"):
        exec(block, given)
    assert given["y"].shape == (8, 8)


@pytest.mark.parametrize("page", ["precision.md", "tuning.md", "verify.md"])
def test_options_and_checks(page, given):
    fix_the_batch()
    given["engine"] = tk.build("model.onnx", optimization_level=0)
    for block in blocks(page, "python"):
        exec(block, given)
        assert_matches(given["engine"].run(given["batches"][0]), reference("model.onnx")(given["batches"][0]), 0.1)


def test_state(given):
    net, model = hub_decoder()
    onnx.save(model, "decoder.onnx")
    given["prompt"] = net.sample((1, 3, 64))
    with mock.patch.object(tk, "build", functools.partial(tk.build, optimization_level=0)):
        exec(*blocks("state.md", "python"), given)
    assert given["outputs"]["y"].shape == (1, 1, 64)


def test_refitting(given):
    fix_the_batch()
    model = onnx.load("model.onnx")
    tk.build(model, optimization_level=0).save("model.engine")
    np.savez("finetuned.npz", **change(model))
    exec(*blocks("weights.md", "python"), given)
    (inputs,) = given["batches"]
    assert_matches(tk.load("refitted.engine").run(inputs), reference(model)(inputs), 1e-2)


def test_custom_operators(given):
    with contextlib.ExitStack() as stack:
        for registry in (custom.formulas, plugins.registrations):
            stack.enter_context(mock.patch.dict(registry))
        for block in blocks("custom-ops.md", "python"):
            exec(block, given)
        net, x = Net(), np.arange(5, dtype=np.float32)
        model = net.model(
            net.MedianFilter(net.Snake(net.input(5), domain="com.example"), width=3, domain="com.example")
        )
        model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
        (got,) = tk.build(model, optimization_level=0).run({"x0": x}).values()
    np.testing.assert_allclose(got, (x + np.sin(x) ** 2)[1:4], 1e-5)


def test_the_rest_of_the_python_defines_what_it_shows():
    names = vars(simplify) | vars(ops_elementwise) | {"lowers": lambda _: lambda function: function}
    for block in (*blocks("architecture.md", "python"), *blocks("tensorrt.md", "python")):
        exec(block, names)
    x = names["Value"](simplify.primitives.Input("x"), (), names["DType"].FLOAT32, (2,))
    with core.within(core.Scope()):
        assert names["lower_leaky_relu"](x).shape == (2,)
        assert names["drop_double_negation"](names["op"].negate(names["op"].negate(x)), None) is x
    assert names["trt"].Builder
    covered = ["README", "usage", "precision", "tuning", "verify", "custom-ops", "architecture", "tensorrt"]
    assert {page for page in PAGES if blocks(page, "python")} <= {
        *(f"{name}.md" for name in covered),
        *WITH_THEIR_OWN_TESTS,
        "state.md",
        "weights.md",
    }


def test_the_readmes_commands_run(given):
    shutil.copytree(ROOT / "examples", "examples")
    for arguments in commands("README.md"):
        if arguments[0] in ("build", "run", "inspect", "verify", "bench"):
            result = CliRunner().invoke(command, arguments + ["--seconds", "0"] * (arguments[0] == "bench"))
            assert result.exit_code == 0, (arguments, result.output, result.exception)
    assert_matches(dict(np.load("out.npz")), reference("model.onnx")({"x": given["array"]}), 1e-2)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_is_spelled_right(page):
    for name, *arguments in commands(page):
        with contextlib.suppress(tk.PluginError):
            assert command.commands[name].make_context(name, arguments).params


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), (target, anchor)
    assert page == "README.md" or f"(docs/{page})" in PAGES["README.md"].read_text()


def test_the_api_page_is_current():
    assert PAGES["api.md"].read_text() == api_page(), "run `make docs`"
