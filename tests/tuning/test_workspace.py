"""A workspace limit is kept, and costs only the tactics that don't fit in it."""

import pytest

import tensorkiln as tk
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.tuning.candidates import Candidate
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def gemm(depth, width):
    net = Net()
    return net.model(net.Relu(net.MatMul(net.input(("rows", 1, 2, 3), depth, name="x"), net.weights(depth, width))))


def gemms_of(depth, width, *ranges, **options):
    """One for each range of rows."""
    shapes = [{"x": [(rows, depth) for rows in own]} for own in ranges]
    engine = tk.build(gemm(depth, width), device="sm_90", precision="fp16", shapes=shapes, **options)
    return [program.kernels[-1] for program in engine._bundle.plan.programs]


def test_where_the_favourites_are_all_too_large_the_best_that_fits_is_taken():
    (free,), (limited,) = (gemms_of(16384, 64, (16, 16, 16), workspace=limit) for limit in (None, 0))
    (reference,) = gemms_of(16384, 64, (16, 16, 16), tactic_sources="loops")
    assert free.workspace_bytes > limited.workspace_bytes == 0
    assert limited.tactic != reference.tactic


def test_a_limit_that_the_usual_tactic_just_meets_adds_no_ends():
    (free,) = gemms_of(4096, 64, (1, 8, 32))
    assert free.workspace_bytes > 0
    assert gemms_of(4096, 64, (1, 8, 32), workspace=free.workspace_bytes) == [free]


@pytest.mark.parametrize(("other", "limit"), [((1, 1, 32768), 16 << 20), ((1, 2048, 32768), 1 << 20)])
def test_another_profile_takes_no_end_away(other, limit):
    (alone,) = gemms_of(2048, 256, (1, 4096, 32768), workspace=limit)
    assert alone.at_min
    assert gemms_of(2048, 256, other, (1, 4096, 32768), workspace=limit)[1] == alone


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_the_usual_tactic_gets_no_room_for_the_sizes_that_the_max_end_runs(target, monkeypatch):
    monkeypatch.setattr(CudaBackend, "device_id", None)
    model, options = gemm(2048, 64), {"shapes": {"x": [(1, 2048), (32, 2048), (8192, 2048)]}, "precision": "fp16"}
    engine, whole = (targets.build_on(target, model, optimization_level=level, **options) for level in (3, 2))
    note, whole_note = (own.inspect()["kernels"][-1] for own in (engine, whole))
    assert note["at_max"]
    assert 0 < note["workspace_bytes"] == whole_note["workspace_bytes"] * 512 // 8192
    for rows in (1, 511, 512, 513):
        inputs = {"x": Net().sample((rows, 2048))}
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-2)


def test_a_chain_is_weighed_against_members_that_fit(monkeypatch):
    monkeypatch.setattr(Candidate, "workspace_bytes", lambda own: int(own.tactic.family == "specialised"))
    net = Net()
    x = net.conv(net.input(128, 8, 56, 56), 8, 256, 1, 1)
    for _ in range(2):
        inner = net.Relu(net.conv(net.Relu(net.conv(x, 256, 64, 1, 1)), 64, 64, 3, 3, pads=[1] * 4))
        x = net.Relu(net.Add(net.conv(inner, 64, 256, 1, 1), x))
    model = net.model(net.GlobalAveragePool(x))
    limited, without = (
        tk.build(model, device="sm_90", precision="fp16", workspace=0, tactic_sources=sources).inspect()["kernels"]
        for sources in ("+specialised", "-specialised")
    )
    assert any(own["kind"] == "chain" for own in limited)
    assert [own["layers"] for own in limited] == [own["layers"] for own in without]


def test_a_reference_tactic_does_not_break_the_limit():
    class Plain(tk.Selector):
        def select(self, kernel, tactics):
            return [place for place, tactic in enumerate(tactics) if tactic.is_plain]

    net = Net()
    x = net.Relu(net.input(4096, 64))
    model = net.model(net.MatMul(net.Relu(net.MatMul(x, net.weights(64, 128))), net.weights(128, 64)))
    with pytest.raises(tk.BuildError, match=r"1,048,576 bytes of workspace, over the limit of 0\. Raise `workspace`"):
        tk.build(model, device="sm_90", precision="fp16", workspace=0, selector=Plain())
