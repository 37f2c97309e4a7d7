"""Kernels that take other tactics towards the ends of a wide profile."""

import json

import pytest

import tensorkiln as tk
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.gemm.multistage import MultistageGemm
from tensorkiln.frontends.onnx import import_model
from tensorkiln.ir import sizes
from tensorkiln.ir.renaming import renamed
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import compile_graph
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.plan.sizes import RunSizes
from tensorkiln.ports.state import with_state, with_state_inputs
from tensorkiln.tuning import chaining, shape_buckets
from tests.cpp.support import check_identical
from tests.suite import indexing, transformers, windows  # noqa: F401
from tests.suite.catalogue import CASES
from tests.support import targets
from tests.support.calibrating import saved
from tests.support.onnx_models import Net, assert_matches, reference
from tests.support.stateful import STATE, hub_decoder

pytestmark = pytest.mark.usefixtures("lasting_compilers")

NET = Net()
MODEL = NET.model(NET.Relu(NET.MatMul(NET.input(("rows", 1, 512, 32768), 2048, name="x"), NET.weights(2048, 256))))
WIDE = {"device": "sm_90", "precision": "fp16", "shapes": {"x": [(32, 2048), (4096, 2048), (32768, 2048)]}}


def tactics_of(engine):
    return [
        [own["tactic"], *(own[end] and own[end]["tactic"] for end in ("at_min", "at_max"))]
        for own in engine.inspect()["kernels"]
    ]


def launched(context, rows):
    execution = context._execution(RunSizes(((rows, 2048),), ((),)))
    return {launch.entry for launch in execution._first.launches}


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_each_size_runs_one_tactic_and_is_right(target, monkeypatch):
    monkeypatch.setattr(CudaBackend, "device_id", None)
    net = Net()
    model = net.model(net.Relu(net.MatMul(net.input(("rows", 1, 128, 1100), 2048, name="x"), net.weights(2048, 64))))
    engine = targets.build_on(target, model, shapes=net.profile, optimization_level=3, precision="fp16")
    assert any(tactic for own in tactics_of(engine) for tactic in own[1:])
    entries = [launched(engine.context(), rows) for rows in (1, 11, 12, 128, 375, 376, 1100)]
    assert entries == [entries[0]] * 2 + [entries[2]] * 3 + [entries[5]] * 2
    assert entries[0] != entries[2] or entries[2] != entries[5]
    for rows in (1, 11, 12, 376):
        inputs = {"x": net.sample((rows, 2048))}
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-2)


def test_a_cache_is_also_tuned_for_its_shortest_and_for_the_longest_that_leaves_room():
    net, model = hub_decoder(capacity=100, batch=1, new=("new", 1, 2, 8))
    network, pairs = with_state_inputs(import_model(model, None), STATE)
    (graph,) = with_state([lower(network, input_shapes(network, net.profile))], pairs, TargetInfo())
    ends = shape_buckets._movable(compile_graph(graph, TargetInfo()))
    assert [{own.label: own.typical for own in end.values()} for end in ends] == [
        {"new": 1, "past": 1},
        {"new": 8, "past": 92},
    ]


def test_a_tactic_file_gives_the_same_bytes_and_split_k_gets_room_for_its_own_sizes(tmp_path):
    engine = tk.build(MODEL, save_tactics=tmp_path / "tactics", **WIDE)
    (gemm,) = (own for own in engine.inspect()["kernels"] if own["kind"] == "matmul")
    assert "split" in gemm["at_min"]["tactic"]
    assert 0 < gemm["workspace_bytes"] < 4 << 20  # For the most rows, it would be 512 MiB.
    assert saved(tk.build(MODEL, load_tactics=tmp_path / "tactics", **WIDE), tmp_path) == saved(engine, tmp_path)


def test_a_lone_row_takes_a_gemv_that_needs_no_room(tmp_path):
    options = WIDE | {"shapes": {"x": [(1, 2048), *WIDE["shapes"]["x"][1:]]}, "workspace": 0}
    engine = tk.build(MODEL, save_tactics=tmp_path / "tactics", **options)
    assert "gemv" in tactics_of(engine)[-1][1]
    assert saved(tk.build(MODEL, load_tactics=tmp_path / "tactics", **options), tmp_path) == saved(engine, tmp_path)


def most_workspace(engine):
    return max(own["workspace_bytes"] for own in engine.inspect()["kernels"])


def test_a_workspace_limit_takes_away_only_what_does_not_fit(tmp_path, caplog):
    free = tk.build(MODEL, save_tactics=(path := tmp_path / "tactics"), **WIDE)
    needed = most_workspace(free)
    for replay in (None, path):
        assert tactics_of(tk.build(MODEL, workspace=needed, load_tactics=replay, **WIDE)) == tactics_of(free)
    for limit in (needed - 1, 0):
        assert most_workspace(tk.build(MODEL, workspace=limit, **WIDE)) <= limit
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("hindrance", "end"), [({"workspace": 4096}, "at_min"), ({"tactic_sources": "-specialised"}, "at_max")]
)
def test_a_replay_says_when_it_drops_an_end(hindrance, end, tmp_path, caplog):
    tk.build(MODEL, save_tactics=(path := tmp_path / "tactics"), **WIDE)
    data = json.loads(path.read_text())
    gemm = data["profiles"][0]["kernels"][-1]
    gemm["tactic"] = tactics_of(tk.build(MODEL, workspace=0, tactic_sources="-specialised", **WIDE))[-1][0]
    path.write_text(json.dumps(data))
    assert tk.build(MODEL, load_tactics=path, **hindrance, **WIDE).inspect()["kernels"][-1][end] is None
    assert any(f"{gemm[end]['tactic']!r} {end}" in line for line in caplog.messages)


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_a_chain_comes_apart_at_an_end(target, monkeypatch, tmp_path):
    """Both of its members split their sums there, so each needs room beside what passes between them."""
    monkeypatch.setattr(CudaBackend, "device_id", None)
    monkeypatch.setattr(chaining, "_estimate_us", lambda *_: 1)
    monkeypatch.setattr(MultistageGemm, "estimate_us", lambda self: 0.1 if "split" in self.id else 1)
    net = Net()
    x = net.Relu(net.input(("rows", 1, 64, 70), 1024, name="x"))
    wide = net.Relu(net.MatMul(x, net.weights(1024, 48)))
    model = net.model(net.Add(wide, net.MatMul(net.Neg(x), net.weights(1024, 48))))
    options = {"shapes": net.profile, "optimization_level": 3, "precision": "fp16"}
    engine = targets.build_on(target, model, save_tactics=tmp_path / "tactics", **options)
    (chain,) = (own for own in engine.inspect()["kernels"] if own["kind"] == "chain")
    assert chain["at_min"]["tactic"].startswith("chains/apart:")
    assert chain["at_min"]["tactic"].count("split") == 2
    for rows in (1, 8, 9, 70):
        inputs = {"x": net.sample((rows, 1024))}
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-2)
    again = targets.build_on(target, model, load_tactics=tmp_path / "tactics", **options)
    assert saved(again, tmp_path) == saved(engine, tmp_path)
    assert tactics_of(targets.build_on(target, model, workspace=most_workspace(engine), **options)) == tactics_of(
        engine
    )
    assert most_workspace(targets.build_on(target, model, workspace=0, **options)) == 0


def test_they_are_timed_and_both_runtimes_agree(monkeypatch, tmp_path, caplog):
    """On the CPU, where a test can time them."""
    monkeypatch.setattr(CpuBackend, "tunes_shape_buckets", True)
    net = Net()
    model = net.model(net.Softmax(net.MatMul(net.input(("rows", 1, 48, 192), 128), net.weights(128, 256))))
    caplog.set_level("DEBUG", "tensorkiln")
    tk.build(model, device="cpu", shapes=net.profile, save_tactics=(path := tmp_path / "tactics"))
    assert sum("matmul" in line and "(chosen)" in line for line in caplog.messages) == 3
    data = json.loads(path.read_text())
    gemm = data["profiles"][0]["kernels"][0]
    usual = gemm["tactic"].removesuffix("-rows-outside")
    gemm |= {"tactic": usual, "at_min": None, "at_max": {"tactic": f"{usual}-rows-outside", "time_us": 1}}
    path.write_text(json.dumps(data))
    engine = tk.build(model, device="cpu", shapes=net.profile, load_tactics=path)
    assert tactics_of(engine)[0] == [usual, None, f"{usual}-rows-outside"]
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-4)
    check_identical(engine, net.feeds(), tmp_path)


def test_an_end_that_the_model_cannot_take_is_not_tuned():
    net = Net()
    rows = net.Reshape(net.input(("count", 1, 4096 * 2048, 4096 * 2048)), [-1, 2048])
    engine = tk.build(net.model(net.MatMul(rows, net.weights(2048, 256))), device="sm_90", shapes=net.profile)
    assert all(own[1:] == [None, None] for own in tactics_of(engine))


def test_renaming_symbols_changes_nothing_else_in_a_kernel():
    changed = 0
    for net, model in (case.make() for case in CASES.values()):
        if net.bounds or all(low == high for low, _, high in net.profile.values()):
            continue
        network = import_model(model, None)
        shapes = input_shapes(network, net.profile)
        symbols = sizes.symbols(*(size for shape in shapes.values() for size in shape))
        moved = {own: sizes.Symbol(own.number, own.label, own.low, -7, own.high) for own in symbols}
        for call in compile_graph(lower(network, shapes), TargetInfo()).calls:
            kernel = renamed(call.kernel, moved)
            assert not any(own.key in kernel.fingerprint for own in symbols)
            assert renamed(kernel, {new: old for old, new in moved.items()}) == call.kernel
            changed += kernel != call.kernel
    assert changed > 50
