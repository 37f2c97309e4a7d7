"""Each weight is stored once: across profiles, and between an embedding and its head."""

import numpy as np
import pytest

from tensorkiln.tuning import tied_tables
from tests.runtime.test_refit import change
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

SOME = ["cpu", "interpreter", targets.CARD]


def stored_bytes(engine):
    return engine.inspect()["memory"]["weights_bytes"]


def gated_mlp(net, width, hidden):
    x = net.input(("rows", 1, 1, 1), width)
    gate, up = (net.MatMul(x, net.weights(width, hidden) * (hidden / width) ** 0.5) for _ in range(2))
    return net.model(net.MatMul(net.Mul(net.Sigmoid(gate), up), net.weights(hidden, width)))


@pytest.mark.parametrize(("target", "level"), [("cpu", 0), ("cpu", 1), ("interpreter", 0)], indirect=["target"])
def test_prefill_and_decode_share_each_weight(target, level):
    net = Net()
    model = gated_mlp(net, 128, 384)
    shapes = [{"rows": (2, 96, 128)}, {"rows": 1}]
    engine = targets.build_on(target, model, shapes=shapes, optimization_level=level)
    assert stored_bytes(engine) < 1.1 * 3 * 128 * 384 * 4
    for rows in (1, 5):
        inputs = {"x0": net.sample((rows, 128))}
        assert_matches(engine.run(inputs), reference(model)(inputs), 2e-5)


@pytest.mark.parametrize("prefill", [512, (2, 512, 1024)])
@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_warp_specialised_gemms_share_with_gemvs(target, prefill):
    net = Net()
    model = gated_mlp(net, 1024, 2048)
    engine = targets.build_on(target, model, shapes=[{"rows": prefill}, {"rows": 1}], precision="fp16")
    assert stored_bytes(engine) < 1.1 * 3 * 1024 * 2048 * 2
    many, one = ([note.tactic for note in own.kernels] for own in engine._bundle.plan.programs)
    assert any(tactic.startswith("specialised") for tactic in many)
    assert any("gemv" in tactic for tactic in one)
    for rows in (1, 512) if target == "cuda" else ():
        inputs = {"x0": net.sample((rows, 1024))}
        assert_matches(engine.run(inputs), reference(model)(inputs), 1e-2)


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_gemvs_read_rows_that_were_padded_for_a_gemm(target):
    net = Net()
    model = gated_mlp(net, 136, 200)
    shapes = [{"rows": (3, 512, 512)}, {"rows": 2}]
    engine = targets.build_on(target, model, shapes=shapes, precision="fp16", tactic_sources="-chains")
    many, few = ({own for own in program.regions if own.space == "weights"} for program in engine._bundle.plan.programs)
    assert many == few
    assert any("-pitch" in note.tactic for note in engine._bundle.plan.programs[1].kernels)
    inputs = {"x0": net.sample((2, 136))}
    assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-2)


def tied(net, *, is_duplicated):
    table = net.weights(301, 128)
    name = net.Identity(table)
    rows = net.Gather(name, net.integers(-301, 301, ("rows", 1, 3, 20)))
    normal = net.Div(rows, net.Sqrt(net.ReduceMean(net.Mul(rows, rows), [-1])))
    return net.model(net.MatMul(normal, table.T.copy() if is_duplicated else net.Transpose(name)))


@pytest.mark.parametrize(("is_duplicated", "precision"), [(False, "fp16"), (True, "fp32")])
@pytest.mark.parametrize("target", SOME, indirect=True)
def test_a_tied_embedding_is_read_from_the_heads_matrix(target, is_duplicated, precision):
    net = Net()
    model = tied(net, is_duplicated=is_duplicated)
    engine = targets.build_on(target, model, shapes=[{"rows": (2, 20, 20)}, {"rows": 1}], precision=precision)
    is_half = precision == "fp16" and target != "cpu"
    assert stored_bytes(engine) < 1.3 * 301 * 128 * (2 if is_half else 4)
    for _ in range(2):
        for inputs in net.feeds():
            assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-2 if is_half else 2e-5)
        if not is_duplicated:
            engine.refit(change(model, "w0"))


@pytest.mark.parametrize(
    "options",
    [
        {"tf32": True},
        {"layer_precisions": {"head": "fp16"}},
        {"precision": "fp16", "layer_precisions": {"rows": "fp32"}},
    ],
)
@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_a_codebooks_rows_lack_the_rounding_of_its_head(target, options):
    net = Net()
    table, x = net.weights(64, 64), net.input(20, 64)
    nearest = net.ArgMax(net.MatMul(x, table.T.copy(), name="head"), axis=1, keepdims=0)
    engine = targets.build_on(target, net.model(net.Gather(table, nearest, name="rows")), **options)
    (rows,) = engine.run({"x0": table[:20]}).values()
    np.testing.assert_array_equal(rows, table[:20])


def test_a_large_embedding_is_stored_once_with_tf32(monkeypatch):
    monkeypatch.setattr(tied_tables, "_LEAST_ROUNDED_BYTES", 301 * 128 * 4)
    engine = targets.build_on("sm_90", tied(Net(), is_duplicated=False), shapes={"rows": 20}, tf32=True)
    assert stored_bytes(engine) < 1.3 * 301 * 128 * 4


def test_matrices_that_differ_in_one_element_are_not_tied():
    net = Net()
    table = net.weights(300, 300)
    other = table.T.copy()
    other[299, 7] += 1
    model = net.model(net.MatMul(net.Gather(table, net.integers(0, 300, 4)), other))
    (inputs,) = net.feeds()
    assert_matches(targets.build_on("cpu", model).run(inputs), reference(model)(inputs), 2e-5)


def test_blank_matrices_stay_apart_so_that_a_lora_can_be_loaded():
    net = Net()
    x = net.input(2, 128)
    model = net.model(net.MatMul(net.Add(x, net.MatMul(x, np.zeros((128, 128), "f"))), np.zeros((128, 128), "f")))
    engine, (inputs,) = targets.build_on("cpu", model), net.feeds()
    engine.refit(change(model, "w1"))
    assert_matches(engine.run(inputs), reference(model)(inputs), 2e-5)
