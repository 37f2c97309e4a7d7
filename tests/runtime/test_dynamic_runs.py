"""Engines whose runs depend on data, and engines with several profiles: their interface, and their errors."""

import logging

import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorkiln as tk
from tensorkiln.runtime import execution
from tests.suite import control, transformers
from tests.suite.catalogue import CASES
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def build(net, *outputs, target="cpu", **options):
    return targets.build_on(target, net.model(*outputs), **{"shapes": net.profile, "bounds": net.bounds} | options)


def floats(*numbers):
    return np.array(numbers, np.float32)


@targets.on_each_backend
def test_a_mask_that_indexes_several_tensors_is_counted_once(target):
    net, length = Net(), ("length", 1, 9, 40)
    x, y = net.input(2, length), net.input(2, length)

    def picked(source, mask):
        return net.GatherND(source, net.Transpose(net.NonZero(mask)))

    mask = net.Less(x, y)
    product = net.Mul(picked(x, mask), picked(y, net.Expand(net.Less(x, y), net.Shape(y))))
    model = net.model(product, picked(x, net.Less(y, x)), picked(x, net.Less(x, 0.5)), picked(x, net.Less(x, -0.5)))
    engine = targets.build_on(target, model, shapes=net.profile)
    assert len(engine.inspect()["host_waits"]) == 4
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-6)


@targets.on_each_backend
def test_an_output_whose_shape_depends_on_data(target):
    net = Net()
    x = net.input(4)
    context = build(net, net.NonZero(x, name="places"), net.Neg(x, name="minus"), target=target).context()
    assert context.output_shapes({"x0": (4,)}) == {"places:0": (1, -1), "minus:0": (4,)}
    numbers = floats(0, 1, 0, 2)
    assert list(context.bind({"x0": numbers})) == ["minus:0"]
    first = context.enqueue()
    numbers[:] = 3, 0, 0, 0
    second = context.enqueue()
    context.synchronize()
    assert (first["places:0"].tolist(), second["places:0"].tolist()) == ([[1, 3]], [[0]])
    with pytest.raises(tk.ShapeError, match=r"'places:0' depends on data. Leave it out"):
        context.run({"x0": numbers}, {"places:0": np.empty((1, 1), np.int64)})


def test_a_missing_bound_is_asked_for_by_name_and_a_broken_one_is_an_error():
    net = Net()
    length = net.Cast(net.ReduceSum(net.input(2), keepdims=0), to=TensorProto.INT64, name="length")
    zeros = net.ConstantOfShape(net.Concat([2], net.Unsqueeze(length, [0]), axis=0), name="zeros")
    with pytest.raises(tk.ModelError, match=r"Layer 'zeros'.*nothing bounds it.*--bound length:0=1000"):
        build(net, zeros)
    engine = build(net, zeros, bounds={length: 5})
    assert engine.outputs[0].shape == (2, "length:0")
    for numbers, found in ((floats(5, 1), 6), (floats(-3, 1), -2), (floats(1e30, 0), 2**63 - 1)):
        with pytest.raises(tk.ShapeError, match=f"'length:0' gives the size {found}, where .* 0 to 5. .* wider bound"):
            engine.run({"x0": numbers})
    assert engine.run({"x0": floats(2, 3)})[zeros].shape == (2, 5)


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ({"count": 3}, "neither a tensor nor a layer"),
        ({"x0": 3}, "Only an integer tensor"),
        ({"x1": (1, 2, 3)}, "has 3 numbers, but the tensor has 2"),
        ({"x1": [(4, 4), (2, 2), (3, 3)]}, "min, opt, max"),
        ({"x1": "many"}, "Give the most that it can be"),
        ([3], "bounds must be a dict"),
    ],
)
def test_a_wrong_bound(bounds, cause):
    net = Net()
    with pytest.raises(tk.BuildError, match=cause):
        build(net, net.Expand(net.input(1), net.input(2, dtype=np.int64)), bounds=bounds)


def test_an_input_that_holds_sizes_needs_no_waiting():
    net = Net()
    grown = net.Expand(net.input(1), net.input(2, dtype=np.int32, name="size"))
    with pytest.raises(tk.ModelError, match="--bound size=1000"):
        build(net, grown)
    engine = build(net, grown, bounds={"size": (3, 4)})
    assert {step.step for step in engine._program.steps} <= {"launch", "check"}
    assert engine.context().output_shapes({"x0": (1,), "size": (2,)}, {"size": (2, 4)}) == {grown: (2, 4)}
    assert engine.run({"x0": floats(7), "size": np.array([1, 2], np.int32)})[grown].tolist() == [[7, 7]]
    with pytest.raises(tk.ShapeError, match="'size' holds 4, but this engine accepts 0 to 3"):
        engine.run({"x0": floats(7), "size": np.array([4, 2], np.int32)})


def test_a_loop_that_stacks_needs_a_bound_and_keeps_to_it():
    _, model = CASES[control.while_loop.__name__].make()
    with pytest.raises(tk.ModelError, match=r"nothing bounds its iterations.*--bound stacking=1000"):
        targets.build_on("cpu", model)
    engine = targets.build_on("cpu", model, bounds={"stacking": 3})
    with pytest.raises(tk.ShapeError, match="at layer 'stacking', the loop goes past its bound of 3"):
        engine.run({"x0": np.float32(4), "x1": floats(1, 1, 1)})
    assert engine.run({"x0": np.float32(3), "x1": floats(1, 1, 1)})["stacking:1"].shape == (3, 3)


def test_a_counted_loop_is_one_cuda_graph_and_a_read_refuses_capture(fake_driver):
    net, model = CASES["bidirectional_lstm"].make()
    engine, inputs = targets.build_on("interpreter", model, shapes=net.profile), net.feeds()[1]
    for _ in range(3):
        engine.run(inputs)
    assert (fake_driver.calls["cuGraphInstantiateWithFlags"], fake_driver.calls["cuGraphLaunch"]) == (1, 2)
    net = Net()
    context = build(net, net.NonZero(net.input(2)), target="interpreter").context()
    context.bind({"x0": floats(0, 1)})
    fake_driver.captures[7] = []
    with pytest.raises(tk.InputError, match="can't be captured in a CUDA graph"):
        context.enqueue(7)


def test_a_long_loop_goes_in_segments_that_are_forgotten(monkeypatch):
    monkeypatch.setattr(execution, "_LONGEST_SEGMENT", 3)
    monkeypatch.setattr(execution, "_MOST_SEGMENTS", 2)
    net, model = CASES["nested_loops_with_a_branch"].make()
    engine = targets.build_on("cpu", model)
    for inputs in net.feeds() * 2:
        assert_matches(engine.run(inputs), reference(model)(inputs), 1e-5)


def test_a_branch_that_does_not_fit_fails_only_if_it_is_taken(caplog):
    net = Net()
    x, flag = net.input(6), net.input(dtype=bool)
    chosen = control.branch(net, flag, lambda: [net.Reshape(x, [4])], lambda: [net.Neg(x)])
    with caplog.at_level(logging.WARNING):
        engine = build(net, chosen)
    assert "A run will fail if it takes one branch" in caplog.text
    assert engine.run({x: np.ones(6, np.float32), flag: np.array(False)})[chosen].tolist() == [-1] * 6
    with pytest.raises(tk.ShapeError, match=r"the then branch can't be taken.*can't make 4 elements out of 6"):
        engine.run({x: np.ones(6, np.float32), flag: np.array(True)})


def test_branches_of_different_ranks():
    net = Net()
    x = net.input((1, 2, 3), 2)
    branches = lambda: [net.Squeeze(x, [0])], lambda: [net.Neg(x)]
    engine = build(net, control.branch(net, net.Equal(net.Gather(net.Shape(x), 0), 1), *branches))
    assert [array.shape for array in engine.run({x: np.ones((3, 2), np.float32)}).values()] == [(3, 2)]
    with pytest.raises(tk.ShapeError, match="another rank than at the opt shape"):
        engine.run({x: np.ones((1, 2), np.float32)})
    with pytest.raises(tk.ModelError, match=r"data chooses between .* of different ranks"):
        build(net, control.branch(net, net.input(dtype=bool), *branches))


@targets.on_each_backend
def test_several_profiles(target, tmp_path):
    net = Net(11)
    model = net.model(transformers.old_encoder(net, 1))
    profiles = [{"x0": [(1, 2, 32), (1, 4, 32), (2, 20, 32)]}, {"x0": [(1, 8, 32), (1, 33, 32), (1, 40, 32)]}]
    targets.build_on(target, model, shapes=profiles).save(tmp_path / "both")
    engine = tk.load(tmp_path / "both")
    context = engine.context()
    assert engine.inputs[0].shape == ("batch", "tokens", 32)
    for shape, profile in (((2, 9), 0), ((1, 9), 0), ((1, 18), 1), ((1, 40), 1)):
        inputs = {"x0": net.sample((*shape, 32)), "x1": np.ones(shape, np.int64)}
        assert_matches(context.run(inputs), reference(model)(inputs), 2e-5)
        assert [*context._executions.values()][-1].number == profile
    with pytest.raises(tk.ShapeError, match=r"(?s)No profile takes.*Profile 0: .* 2 to 20.*Profile 1: .* only 1"):
        engine.run({"x0": net.sample((2, 30, 32)), "x1": np.ones((2, 30), np.int64)})


def test_profiles_share_their_weights():
    net = Net()
    y = net.MatMul(net.input((1, 2, 3), 64), net.weights(64, 64))
    one, both = (build(net, y, shapes=[{"x0": (size, 64)} for size in sizes]).inspect() for sizes in ([5], [5, 5]))
    assert one["memory"]["weights_bytes"] == both["memory"]["weights_bytes"] > 0
    assert [kernel["profile"] for kernel in both["kernels"]] == [0, 1]


@targets.on_each_backend
def test_random_numbers(target):
    net, shape = Net(), [40, 100]
    chances = np.log(floats(0.1, 0, 0.6, 0.3) + 1e-30)[None]
    body = net.body(lambda _, proceed: [proceed, net.RandomUniform(shape=[9], seed=1.0)], control.COUNTER, control.FLAG)
    outputs = {
        "uniform": net.RandomUniform(shape=shape, low=2.0, high=4.0, seed=1.0),
        "normal": net.RandomNormal(shape=shape, mean=5.0, scale=2.0, seed=2.0),
        "unseeded": net.RandomNormalLike(net.input(*shape)),
        "unseeded too": net.RandomNormalLike("x0"),
        "half": net.RandomUniformLike("x0", dtype=TensorProto.FLOAT16, seed=3.0),
        "coins": net.Bernoulli(np.full(shape, 0.2, np.float32), seed=4.0),
        "dice": net.Multinomial(chances, sample_size=4000, seed=5.0),
        "looped": net.Loop(3, True, body=body),
    }
    engines = [build(net, *outputs.values(), target=target) for _ in range(2)]
    runs = [engine.run(net.feeds()[0]) for engine in (engines[0], engines[0], engines[1])]
    first, second, again = ({key: run[name].astype(np.float64) for key, name in outputs.items()} for run in runs)
    for key, mean, deviation in (
        ("uniform", 3, 3**-0.5),
        ("normal", 5, 2),
        ("half", 0.5, 12**-0.5),
        ("coins", 0.2, 0.4),
    ):
        np.testing.assert_allclose([first[key].mean(), first[key].std()], [mean, deviation], atol=0.06 * deviation)
        assert abs(np.corrcoef(first[key].ravel(), second[key].ravel())[0, 1]) < 0.06, "each run draws anew"
        assert abs(np.corrcoef(first[key].ravel()[1:], first[key].ravel()[:-1])[0, 1]) < 0.06
        np.testing.assert_array_equal(first[key], again[key], "a seed repeats from the start")
    assert 0 <= first["half"].min() <= first["half"].max() < 1
    np.testing.assert_allclose(np.bincount(first["dice"].ravel().astype(int)) / 4000, [0.1, 0, 0.6, 0.3], atol=0.025)
    assert len(np.unique(first["looped"])) == 27
    assert len({array.tobytes() for array in (first["unseeded"], first["unseeded too"], again["unseeded"])}) == 3


def greedy_detections(boxes, scores, most, overlap, across_classes):
    kept = []
    for flat in np.argsort(-scores, axis=None, kind="stable"):
        place, label = divmod(flat, scores.shape[1])
        box = boxes[place, label % boxes.shape[1]]
        if scores[place, label] < 0.5 or len(kept) == most:
            break
        rivals = np.array([row[:4] for row in kept if across_classes or row[5] == label]).reshape(-1, 4)
        shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(1)
        if (shared / ((rivals[:, 2:] - rivals[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared) < overlap).all():
            kept.append([*box, scores[place, label], label])
    return len(kept), np.array(kept + [[0] * 6] * (most - len(kept)))


@targets.on_each_backend
@pytest.mark.parametrize("variant", ["plain", "everything else"])
def test_efficient_nms(variant, target):
    net, special = Net(), variant != "plain"
    centres = np.concatenate([net.rng.uniform(0, 6, (2, 30, 3, 2)), net.rng.uniform(2, 5, (2, 30, 3, 2))], -1)
    corners = np.concatenate([centres[..., :2] - centres[..., 2:] / 2, centres[..., :2] + centres[..., 2:] / 2], -1)
    logits = net.sample((2, 30, 3)) - floats(0, 1)[:, None, None]
    scores = 1 / (1 + np.exp(-logits))
    settings = {"iou_threshold": 0.3, "score_threshold": 0.5, "max_output_boxes": 12, "plugin_version": "1"}
    if special:
        anchors = net.rng.uniform(1, 2, (1, 30, 1, 4))
        coded = np.concatenate(
            [(centres - anchors)[..., :2] / anchors[..., 2:], np.log(centres[..., 2:] / anchors[..., 2:])], -1
        )
        given = [coded, logits, anchors[:, :, 0]]
        settings |= {"box_coding": 1, "score_activation": 1, "class_agnostic": 1, "background_class": 1}
        scores[..., 1] = 0
    else:
        corners = corners[:, :, :1]
        given = [corners[:, :, 0], scores]
    inputs = {net.input(*array.shape): array.astype(np.float32) for array in given}
    model = net.model(*net.EfficientNMS_TRT(*inputs, outputs=4, domain="TRT", **settings))
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    engine = targets.build_on(target, model)
    assert {step.step for step in engine._program.steps} == {"launch"}
    counts, boxes, best, labels = targets.run_guarded(engine, inputs).values()
    assert (counts.dtype, counts.shape, labels.dtype) == (np.int32, (2, 1), np.int32)
    for image in range(2):
        count, rows = greedy_detections(corners[image], scores[image], 12, 0.3, special)
        assert counts[image, 0] == count > 0
        np.testing.assert_allclose(np.column_stack([boxes[image], best[image], labels[image]]), rows, atol=1e-5)


def test_a_count_can_be_bounded_by_its_layer(caplog):
    net = Net()
    places = net.NonZero(net.input(300, 300), name="found")
    pairs = net.MatMul(net.Transpose(places), places)
    engine, x = build(net, pairs, bounds={"found": 3}), np.zeros((300, 300), np.float32)
    x[1, 2:5] = 1
    assert engine.run({"x0": x})[pairs].tolist() == [[5, 7, 9], [7, 10, 13], [9, 13, 17]]
    with pytest.raises(tk.ShapeError, match="'found' gives the size 90000, where this engine accepts 0 to 3"):
        engine.run({"x0": x + 1})
    build(net, net.Size(places, name="size"), bounds={"size:0": 3})
    assert "The bound for 'size:0' has no effect" in caplog.text


def test_a_transform_of_any_long_length():
    net = Net(20)
    engine = build(net, net.DFT(net.input(2, (1, 1000, 3000), 2), name="y"))
    assert engine.inspect()["memory"]["arena_bytes"] < 2e6
    for length in (1, 997, 3000):
        x = net.sample((2, length, 2))
        wanted = np.fft.fft(x[..., 0] + 1j * x[..., 1].astype(np.float64))
        assert_matches(
            engine.run({"x0": x}), {"y:0": np.stack([wanted.real, wanted.imag], -1).astype(np.float32)}, 1e-5
        )
