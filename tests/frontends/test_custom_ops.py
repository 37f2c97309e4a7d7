"""Operators of the user's own: formulas and run-time plugins."""

import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.frontends.onnx import custom
from tensorkiln.runtime import plugins
from tests.support import targets
from tests.support.onnx_models import Net
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("lasting_compilers")
X = np.random.default_rng(0).uniform(0.5, 2, (3, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(custom, "formulas", {})
    monkeypatch.setattr(plugins, "registrations", {})


def build(target="cpu", outputs=1, **attributes):
    net = Net()
    results = net.Mine(net.Abs(net.input((1, 2, 3), 4)), domain="my", name="mine", outputs=outputs, **attributes)
    last = [net.Neg(result) for result in ([results] if outputs == 1 else results)]
    return targets.build_on(target, net.model(*last), shapes=net.profile)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("custom_formula", "kernels: [['MatMul_0', 'Snake_1']]\ny: [[5.65 6.04]]\n"),
        ("custom_plugin", "y: [[2. 3. 3.]]\n"),
    ],
)
def test_the_examples(name, printed):
    path = ROOT / "examples" / f"{name}.py"
    assert subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout == printed


FORMULAS = {
    "arithmetic": lambda m, x: (2 - x) * x / 3 + 1 / x - abs(-x) ** 2 + 2**x,
    "functions": lambda m, x: m.maximum(m.exp(x), 3) + m.minimum(m.log(x), m.sqrt(x)) * m.tanh(x),
    "conditions": lambda m, x: (
        m.where((x > 1) & ~(x >= 1.5) | (x == 7) | (x <= 0.6), x, 0) + (x != 1).astype("float32")
    ),
    "reductions": lambda m, x: (x - x.mean(1, keepdims=True)).max(0) + x.sum((0, 1)) / x.shape[0],
    "sizes first": lambda m, x: x.shape[0] * x + (x.shape[0] - x) + m.where(x.shape[0] == x, 1, x.shape[0] + x),
    "masks first": lambda m, x: m.where(True & (np.array([True, False] * 2) | (x > 1)), x, 0),
    "a size as a tensor": lambda m, x: x * (np.array if m is np else m.constant)(x.shape[0], "float32") ** 0.5,
    "views and products": lambda m, x: (x.reshape((-1, 2)) @ X[:2]).reshape((x.shape[0], 2, 4)).transpose((2, 0, 1)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_means_what_it_does_in_numpy(name):
    tk.register_op("my::Mine")(lambda x: FORMULAS[name](ops, x))
    (got,) = build().run({"x0": X}).values()
    np.testing.assert_allclose(got, -FORMULAS[name](np, X), 1e-5, strict=True)


@targets.on_each_backend
def test_a_formula_is_fused_and_not_needed_to_run(target, tmp_path):
    @tk.register_op("my::Mine")
    def mine(x, absent=None, *, count, scale=1.0):
        assert absent is None
        return ops.node("TopK", x, [count], outputs=2)[0] * scale, ops.node("Shrink", ops.sigmoid(x), lambd=0.7)

    build(target, outputs=2, count=2, scale=3.0).save(tmp_path / "engine")
    custom.formulas.clear()
    engine = tk.load(tmp_path / "engine")
    best, shrunk = engine.run({"x0": X}).values()
    np.testing.assert_allclose(best, -3 * np.sort(X)[:, :1:-1], 1e-6)
    np.testing.assert_allclose(shrunk, -np.where(np.log(7 / 3) < X, 1 / (1 + np.exp(-X)), 0), 1e-5)
    assert len(engine.inspect()["kernels"][-1]["layers"]) > 1


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        (lambda x: 1 / 0, r"Layer 'mine'.*its function raised ZeroDivisionError"),
        (lambda x: 3, "must return tensors, not 3"),
        (lambda x: x if x.sum(0) else -x, "Python can't branch on it; use ops.where"),
        (lambda x: x + x.astype("int32"), "operands must have one type"),
        (lambda x: x.astype("int32") * 0.5, "convert the tensor with astype"),
        (lambda x: (x > 0).sum(0), "bools can't be added"),
        (lambda x: ops.node("Unheard", x), "Unheard: the operator is not supported"),
        (lambda x, *, needed: x, "attribute 'needed' is missing"),
    ],
)
def test_a_wrong_formula(formula, cause):
    tk.register_op("my::Mine")(formula)
    with pytest.raises(tk.ModelError, match=cause):
        build()


@targets.on_each_backend
def test_a_plugin_is_called_between_kernels_and_needed_to_load(target, tmp_path):
    @tk.register_plugin("my::Mine", shapes=lambda x, **_: [(x.dtype, (2 * x.shape[0], 4)), ("int64", ())])
    def mine(x, *, offsets, label):
        assert label == "text"
        return np.tile(x + np.float32(offsets), (2, 1))[::-1], np.int64(len(x))

    engine = build(target, outputs=2, offsets=[1.0, 2, 3, 4], label="text")
    for rows in (3, 1, 3):
        tiled, count = targets.run_guarded(engine, {"x0": -X[:rows]}).values()
        np.testing.assert_allclose(tiled, -np.tile(X[:rows] + np.arange(1, 5), (2, 1))[::-1], 1e-6)
        assert count == -rows
    engine.save(tmp_path / "engine")
    plugins.registrations.clear()
    assert engine.inspect()["plugins"] == ["my::Mine"]
    with pytest.raises(tk.PluginError, match=r"Layer 'mine' .* needs the plugin 'my::Mine'.*--plugins"):
        tk.load(tmp_path / "engine")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: 1 / 0, "at layer 'mine', raised ZeroDivisionError"),
        (lambda x: x[:1], r"returned float32\[1, 4\], but its shape rule gave float32\[3, 4\]"),
        (lambda x: x.astype(np.float64), "returned float64"),
        (lambda x: (x, x), "returned 2 tensors"),
        (lambda x: None, "returned .* NoneType"),
    ],
)
def test_a_plugin_that_fails(function, cause):
    tk.register_plugin("my::Mine", shapes=lambda x: [x])(function)
    with pytest.raises(tk.Error, match=cause):
        build().run({"x0": X})


def test_a_wrong_registration():
    with pytest.raises(tk.PluginError, match=r"named like 'com.example::MyOp'"):
        tk.register_op(abs)
    tk.register_plugin("my::Mine", shapes=lambda x: x.shape)(abs)
    with pytest.raises(tk.ModelError, match=r"must return a list of \(dtype, shape\) pairs"):
        build()


@pytest.mark.gpu
def test_a_plugin_on_the_gpu():
    torch = pytest.importorskip("torch")

    @tk.register_plugin("my::Mine", shapes=lambda x: [x], on_gpu=True)
    def mine(x):
        torch.cuda._sleep(20_000_000)
        return torch.from_dlpack(x).flip(1) * 2

    (got,) = build("cuda").run({"x0": torch.from_numpy(X).cuda()}).values()
    np.testing.assert_array_equal(got.numpy(), -2 * X[:, ::-1])


def test_each_draw_in_a_formula_is_new():
    tk.register_op("my::Mine")(lambda x: ops.node("RandomNormalLike", x) - ops.node("RandomNormalLike", x))
    (got,) = build().run({"x0": X}).values()
    assert got.all()
