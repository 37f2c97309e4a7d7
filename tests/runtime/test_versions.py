"""Dynamic sizes that are 1 in some runs, and so broadcast or are squeezed."""

import itertools
from unittest import mock

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import builder
from tensorkiln.frontends.onnx import import_model
from tensorkiln.ir import kernels
from tensorkiln.network import versions
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import compile_graph
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.tuning.policies import tactic_file
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

SOME = (1, 3, 4)


def versions_of(net, *outputs):
    network = import_model(net.model(*outputs), None)
    return versions.versions_of(lower(network, input_shapes(network, net.profile)), network, {})


def check(net, outputs, runs, target="cpu", tolerance=2e-5, **options):
    model = net.model(*outputs)
    engine, wanted = targets.build_on(target, model, shapes=net.profile, **options), reference(model)
    for shapes in runs:
        inputs = {name: net.sample(shape) for name, shape in zip(net.inputs, shapes, strict=True)}
        assert_matches(targets.run_guarded(engine, inputs), wanted(inputs), tolerance)
    return engine


def two_towers(net, batch=SOME):
    one, other = (net.Relu(net.MatMul(net.input(batch, 32), net.weights(32, 48))) for _ in range(2))
    return net.MatMul(net.Mul(one, other), net.weights(48, 40))


def test_either_operand_broadcasts_in_any_dimension(target):
    net = Net()
    x, y = net.input(SOME, 2, (0, 5, 6)), net.input(SOME, 1, (1, 5, 6))
    runs = [((n, 2, s), (m, 1, t)) for n, m in [(4, 4), (1, 3), (2, 1)] for s, t in [(5, 5), (1, 6), (3, 1), (0, 1)]]
    check(net, [net.Sub(net.Exp(x), y), net.Neg(y)], runs, target)


@pytest.mark.parametrize(
    "meet",
    [
        lambda net, x, y, z: net.Where(net.Less(x, 0.0), y, z),
        lambda net, x, y, z: net.Add(net.MatMul(x, y), net.Mul(x, z)),
        lambda net, x, y, z: net.Einsum(x, y, z, equation="bij,bjk,bkl->bil"),
        lambda net, x, y, z: net.Add(net.Expand(x, net.Shape(y)), z),
    ],
    ids=["Where", "MatMul", "Einsum", "Expand"],
)
def test_operators_that_broadcast(meet):
    net = Net()
    output = meet(net, *(net.input(SOME, 2, 2) for _ in range(3)))
    runs = [[(batch, 2, 2) for batch in batches] for batches in itertools.product((1, 4), repeat=3)]
    check(net, [output], runs)


def test_a_dynamic_size_broadcasts_against_weights_and_at_the_opt_shape():
    net = Net()
    x, style = net.input(SOME, 5), net.input((1, 1, 3), 5)
    check(net, [net.Add(net.Mul(x, style), net.weights(3, 5))], [((n, 5), (m, 5)) for n in (1, 3) for m in (1, 3)])


def test_other_sizes_are_refused():
    net = Net()
    engine = check(net, [two_towers(net)], [])
    with pytest.raises(tk.ShapeError, match=r"sizes [23] and [23] in dimension 0 don't match"):
        engine.run({"x0": net.sample((2, 32)), "x1": net.sample((3, 32))})


def test_equal_sizes_run_the_kernels_of_an_engine_that_never_broadcasts_and_weights_are_shared():
    def built(batch):
        net = Net()
        engine = check(net, [two_towers(net, batch)], [[(3, 32)] * 2], optimization_level=1)
        return engine.inspect()

    plain, versioned = built((2, 3, 4)), built(SOME)
    assert not plain["notes"]
    assert "second version" in versioned["notes"][0]
    first = versioned["kernels"][: len(plain["kernels"])]
    assert [own["layers"] for own in first] == [own["layers"] for own in plain["kernels"]]
    assert versioned["targets"][0]["weights_bytes"] == plain["targets"][0]["weights_bytes"]


def test_sizes_that_are_only_one_together_need_no_second_version():
    net = Net()
    x = net.input(1, 2, (1, 8, 32))
    halved = net.MaxPool(x, kernel_shape=[1], strides=[2])
    assert not versions_of(net, net.Add(halved, net.Slice(x, [0], [99], [2], [2]))).fallbacks
    net = Net()
    assert not versions_of(net, two_towers(net, ("batch", *SOME))).fallbacks


def test_attention_stays_fused_where_its_mask_broadcasts():
    net = Net()
    x, mask = net.input(SOME, 2, (1, 9, 16), 16), net.input(SOME, 1, 1, (1, 9, 16))
    scores = net.Add(net.Mul(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2])), 0.25), mask)
    output = net.MatMul(net.Softmax(scores), x)
    (fallback,) = versions_of(net, output).fallbacks
    calls = compile_graph(fallback.graph, TargetInfo()).calls
    assert any(isinstance(call.kernel, kernels.AttentionKernel) for call in calls)
    check(net, [output], [((n, 2, 7, 16), (m, 1, 1, t)) for n in (1, 3) for m in (1, 3) for t in (1, 7)])


def test_attention_stays_fused_where_its_values_broadcast_and_its_mask_may_be_longer():
    net = Net()
    queries, keys, values = (net.input(SOME, 2, (1, 9, 16), 16) for _ in range(3))
    mask = net.input(SOME, 1, 1, (1, 9, 32))
    scores = net.Add(net.MatMul(queries, net.Transpose(keys, perm=[0, 1, 3, 2])), mask)
    output = net.MatMul(net.Softmax(scores), values)
    (fallback,) = versions_of(net, output).fallbacks
    calls = compile_graph(fallback.graph, TargetInfo()).calls
    assert any(isinstance(call.kernel, kernels.AttentionKernel) for call in calls)
    runs = [[(n, 2, 7, 16), (n, 2, 7, 16), (m, 2, 7, 16), (1, 1, 1, t)] for n, m, t in [(1, 3, 7), (4, 1, 1)]]
    check(net, [output], runs)


def test_broadcasting_is_given_up_where_every_run_would_pay_for_it_in_memory():
    net = Net()
    x, y = net.input((1, 2, 4), (1, 64, 2048), 64), net.input((1, 2, 2048), (1, 64, 64), 64)
    engine = check(net, [net.Softmax(net.Softmax(net.Add(x, y)), axis=1)], [[(2, 9, 64)] * 2])
    assert engine.inspect()["targets"][0]["arena_bytes"] < 1 << 20
    assert engine.inspect()["notes"] == [versions.TOO_LARGE_NOTE]


def test_many_sizes_that_may_be_empty_broadcast():
    net = Net()
    output = net.Sum(*(net.input((0, 3, 4)) for _ in range(20)))
    check(net, [output], [[(1,)] * 19 + [(4,)], [(1,), (0,)] * 10])


@pytest.mark.parametrize(("start", "other"), [(SOME, SOME), (1, (1, 1, 4))])
def test_a_loop_broadcasts_what_it_carries(start, other):
    net = Net()
    state, x = net.input(start, 5), net.input(other, 5)
    body = net.body(lambda _, go, own: [go, net.Tanh(net.Add(own, x))], (np.int64, 0), (bool, 0), np.float32)
    check(net, [net.Loop(3, True, state, body=body)], [[(1, 5), (1, 5)], [(1, 5), (4, 5)]])


def test_a_tactic_file_from_before_versions_replays_without_a_warning(tmp_path, caplog):
    net, path = Net(), tmp_path / "tactics.json"
    output = two_towers(net)
    with mock.patch.object(builder, "versions_of", lambda main, *_: versions.Versions(main, [])):
        check(net, [output], [], save_tactics=path)
    with mock.patch.object(tactic_file, "read", return_value=(tactic_file.read(path)[0], True)):
        check(net, [output], [[(1, 32), (3, 32)]], load_tactics=path)
    assert "fused this model differently" not in caplog.text


@pytest.mark.parametrize("opt", [1, 3])
def test_squeeze_takes_each_combination_of_ones(opt):
    net = Net()
    x = net.input((1, opt, 4), 1, (1, 5, 6), 8)
    output = net.Reshape(net.Softmax(net.MatMul(net.Squeeze(x), net.weights(8, 3))), [-1, 3])
    engine = check(net, [output], [[(n, 1, t, 8)] for n in (1, 4) for t in (1, 6)])
    assert not engine.inspect()["independent_rows"]


def test_squeeze_that_changes_an_outputs_rank_is_refused_there():
    net = Net()
    engine = check(net, [net.Squeeze(net.input(SOME, 1, 8))], [[(2, 1, 8)]])
    with pytest.raises(tk.ShapeError, match="changes an output's rank"):
        engine.run({"x0": net.sample((1, 1, 8))})


def test_versions_take_frames_and_other_port_types():
    net = Net()
    image, style = net.input(SOME, 3, 4, 4), net.input(SOME, 3, 1, 1)
    output = net.Mul(image, style)
    frames = {image: [(1, 4, 4), (3, 8, 8), (4, 9, 9)]}
    options = {"frames": frames, "preprocess": "scale=1", "io_types": {output: "fp16"}}
    engine = targets.build_on("cpu", net.model(output), shapes={style: net.profile[style]}, **options)
    got = engine.run({image: np.full((1, 9, 7, 3), 5, np.uint8), style: np.full((4, 3, 1, 1), 2, np.float32)})
    np.testing.assert_array_equal(got[output], np.full((4, 3, 4, 4), 10, np.float16), strict=True)


def test_versions_are_calibrated_and_replayed(tmp_path):
    net = Net()
    one, other = (net.conv(net.input(SOME, 32, 8, 8), 32, 32, 3, 3) for _ in range(2))
    output = net.conv(net.Relu(net.Add(one, other)), 32, 32, 3, 3)
    data = [{"x0": net.sample((batch, 32, 8, 8)), "x1": net.sample((3, 32, 8, 8))} for batch in (3, 1)]
    runs = [[(n, 32, 8, 8), (m, 32, 8, 8)] for n, m in [(2, 2), (1, 3), (4, 1)]]
    options = {"precision": "int8", "calibration": data, "tolerance": 0.1}
    saved = check(net, [output], runs, save_tactics=tmp_path / "tactics.json", **options)
    assert set(targets.gemm_precisions(saved)) == {"int8"}
    replayed = check(net, [output], runs, load_tactics=tmp_path / "tactics.json", **options)
    tactics = [[own["tactic"] for own in engine.inspect()["kernels"]] for engine in (saved, replayed)]
    assert tactics[0] == tactics[1]
