"""Models that are too large are refused soon and in little memory; those that are only large are built."""

import inspect
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as tk
from tensorkiln import trt
from tensorkiln.backends.base import Packing
from tensorkiln.constants import packing
from tensorkiln.plan import blob
from tests.support import targets
from tests.support.large_graphs import FORMS
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def with_functions(net, depth, calls):
    """Each function calls the next that many times."""
    model = net.model(net.F0(net.input(2), domain="own"))
    model.opset_import.append(helper.make_opsetid("own", 1))
    for level in range(depth):
        op, domain = (f"F{level + 1}", "own") if level + 1 < depth else ("Neg", "")
        nodes = [helper.make_node(op, [f"t{at}"], [f"t{at + 1}"], domain=domain) for at in range(calls)]
        model.functions.append(
            helper.make_function("own", f"F{level}", ["t0"], [f"t{calls}"], nodes, model.opset_import)
        )
    return model


def nested_branches(net, depth):
    x, flag = net.input(2), net.in_turn(True, False, dtype=bool)

    def branch(left):
        if not left:
            return net.Neg(x)
        return net.If(flag, then_branch=net.body(lambda: [branch(left - 1)]), else_branch=net.body(lambda: [x]))

    return net.model(branch(depth))


def constants_that_double(net):
    x = np.ones(1024, np.float32)
    for _ in range(40):
        x = net.Concat(x, x, axis=0) if isinstance(x, str) else net.Neg(x)
    return net.model(x)


def a_vast_sparse_tensor(net):
    model = net.model(net.Add(net.input(1), "sparse"))
    parts = (onnx.numpy_helper.from_array(np.ones(1, dtype), "sparse") for dtype in (np.float32, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**40]))
    return model


def a_size_that_feeds_on_itself(net):
    size = net.Shape(net.input(("n", 1, 2, 5000)))
    for step in range(60):
        size = net.Add(net.Div(size, [2]), net.Div(size, [3 + step]))
    return net.model(size)


TOO_LARGE = {
    "over 500,000 layers": lambda net: with_functions(net, 40, 2),
    "functions nest deeper": lambda net: with_functions(net, 2000, 1),
    "branches and loops nest deeper": lambda net: nested_branches(net, 17),
    "25 dimensions": lambda net: net.model(net.Reshape(net.input(2), [1] * 24 + [2])),
    "Input 'x0' is too large": lambda net: net.model(net.Relu(net.input(*[1] * 25))),
    "the limit is 2^48": lambda net: net.model(net.Expand(net.input(1), [2**30, 2**30])),
    "written out": lambda net: net.model(net.SequenceLength(net.SplitToSequence(net.input(2**40)))),
    "the constants that the model computes": constants_that_double,
    "its sparse tensors": a_vast_sparse_tensor,
    "the formula of a dynamic size": a_size_that_feeds_on_itself,
}
_UNDER_A_CAP = """
import resource, sys, tensorkiln as tk
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
for path, shapes in eval(sys.argv[1]):
    try:
        tk.build(path, device="cpu", shapes=shapes)
    except tk.ModelError as error:
        print(repr(str(error)))
"""


def test_each_limit_is_a_refusal_under_a_memory_cap(tmp_path):
    jobs = []
    for number, make in enumerate(TOO_LARGE.values()):
        (path := tmp_path / str(number)).write_bytes(make(net := Net()).SerializeToString())
        jobs.append((str(path), net.profile))
    printed = subprocess.check_output([sys.executable, "-c", _UNDER_A_CAP, repr(jobs)], text=True, timeout=120)
    for cause, line in zip(TOO_LARGE, printed.splitlines(), strict=True):
        assert cause in line.replace("\\'", "'")


def test_nesting_too_deep_for_protobuf_is_not_called_damage():
    model = nested_branches(Net(), 1)
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    with pytest.raises(tk.ModelError, match="nest deeper than the limit of 16"):
        tk.build(model.SerializeToString(), device="cpu")


@pytest.mark.parametrize("places", [[0, 1, 2], [0], [0, -1]])
def test_a_sparse_tensor_has_a_position_for_each_value(places):
    net = Net()
    model = net.model(net.Add(net.input(4), "sparse"))
    parts = (onnx.numpy_helper.from_array(own, "sparse") for own in (np.ones(2, np.float32), np.array(places)))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
    with pytest.raises(tk.ModelError, match="one position for each value"):
        tk.build(model, device="cpu")


def test_tensorrts_parser_has_the_same_limits():
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    parser = trt.OnnxParser(trt.Builder(logger).create_network(), logger)
    assert not parser.parse(with_functions(Net(), 40, 2).SerializeToString())
    assert "over 500,000 layers" in parser.get_error(0).desc()


@pytest.mark.parametrize(
    "make",
    [
        lambda net: with_functions(net, 64, 1),
        lambda net: nested_branches(net, 16),
        lambda net: net.model(net.Transpose(net.input(2, 3, 2, *[1] * 20, 2))),
    ],
)
def test_a_model_at_a_limit_is_built(make):
    model = make(net := Net())
    engine = targets.build_on("cpu", model)
    for inputs in net.feeds():
        assert_matches(engine.run(inputs), reference(model)(inputs), 0)


@pytest.mark.parametrize("form", FORMS)
def test_no_pass_goes_deeper_into_the_stack_for_a_longer_graph(form):
    net, limit = Net(), sys.getrecursionlimit()
    model = net.model(*FORMS[form](net, 400))
    sys.setrecursionlimit(len(inspect.stack(0)) + 400)
    try:
        engine = targets.build_on("cpu", model, shapes=net.profile)
    finally:
        sys.setrecursionlimit(limit)
    inputs = net.feeds()[-1]
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-2)


@pytest.mark.parametrize("device", ["cpu", targets.CARD])
def test_a_tensor_of_over_two_billion_elements(device):
    """Its pages are zeros that take no room until they are written, so few are."""
    net, rows, columns = Net(), 2**15 + 3, 2**16 + 1
    x, places = net.input(rows, columns, dtype=np.uint8, name="x"), net.input(2, dtype=np.int64, name="places")
    corner = net.Transpose(net.Slice(x, [-2, -2], [2**62] * 2))
    outputs = [net.ReduceMax(x, [1], keepdims=0), net.Gather(net.Reshape(x, [-1]), places), corner]
    data = np.zeros((rows, columns), np.uint8)
    data[0, 5], data[-2, 0], data[-1, -2:] = 1, 2, (3, 4)
    engine = targets.build_on(device, net.model(*outputs))
    most, picked, corner = engine.run({"x": data, "places": np.array([data.size - 2, -1])}).values()
    assert (most.nonzero()[0].tolist(), most[most > 0].tolist()) == ([0, rows - 2, rows - 1], [1, 2, 4])
    assert (picked.tolist(), corner.tolist()) == ([3, 4], [[0, 3], [0, 4]])


def test_the_error_of_a_limit_is_a_model_error():
    with pytest.raises(tk.ModelError, match=r"Layer 'Reshape0'.*the limit is 24\. Merge some"):
        tk.build(TOO_LARGE["25 dimensions"](Net()), device="cpu")


@pytest.mark.parametrize(("device", "precision"), [("cpu", "fp32"), ("sm_90", "fp32"), ("sm_90", "fp16")])
def test_large_weights_are_packed_in_parts_to_the_same_bytes(device, precision, monkeypatch):
    net = Net()
    product = net.MatMul(net.input(4096, 520), net.weights(520, 1001))
    model = net.model(product, net.conv(net.input(1, 12, 5, 5), 12, 600, 2, 2, group=2))
    options = {"device": device, "precision": precision, "optimization_level": 0}
    whole, sizes, apply = tk.build(model, **options)._bundle.weights, [], Packing.apply
    monkeypatch.setattr(packing, "_STRIP_BYTES", 4096)
    monkeypatch.setattr(Packing, "apply", lambda self, array: (sizes.append(array.size), apply(self, array))[1])
    np.testing.assert_array_equal(tk.build(model, **options)._bundle.weights, whole)
    assert max(sizes) < 520 * 1001 / 3


def test_a_build_holds_few_of_its_weights_at_once(tmp_path, monkeypatch):
    net, count, width = Net(), 16, 1024
    x = net.input(1, width)
    for _ in range(count):
        x = net.MatMul(x, net.Transpose(net.Cast(net.rng.random((width, width), np.float32).astype("f2"), to=1)))
    onnx.save(net.model(x), tmp_path / "m.onnx", save_as_external_data=True)
    monkeypatch.setattr(blob, "_MOST_BYTES_IN_MEMORY", 1 << 20)
    monkeypatch.setattr(blob, "_CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr(packing, "_STRIP_BYTES", 1 << 18)
    mapped, most, memmap = weakref.WeakValueDictionary(), [], np.memmap

    def mapping(*arguments):
        mapped[len(most)] = array = memmap(*arguments)
        most.append(len(mapped))
        return array

    tk.build(tmp_path / "m.onnx", device="cpu", optimization_level=0)
    monkeypatch.setattr(np, "memmap", mapping)
    tracemalloc.start()
    try:
        tk.build(tmp_path / "m.onnx", device="cpu", optimization_level=0).save(tmp_path / "m.engine")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < count * width**2 * 2 / 3
    assert max(most) <= packing.MOST_THREADS


@pytest.mark.parametrize(
    ("longest", "advice"), [(12, None), (40, "length=40, the profile's max. Lower that in `shapes` to 12")]
)
def test_a_max_beyond_the_models_positions_is_warned_of(longest, advice, caplog):
    net = Net()
    tokens = net.input(("length", 2, 5, longest), 4)
    positions = net.Slice(net.weights(12, 4), [0], net.Shape(tokens, end=1), [0])
    targets.build_on("cpu", net.model(net.Add(tokens, positions)), shapes=net.profile)
    assert advice in caplog.text if advice else not caplog.text


def attention_over_frames(net, samples):
    """As in a speech encoder: strided windows make frames, which a Reshape with a -1 splits into heads."""
    frames = net.conv(net.conv(samples, 1, 8, 10, strides=[5]), 8, 8, 3, strides=[2])
    shape = net.Concat(net.Shape(frames, end=1), net.Shape(frames, start=2), [-1, 4], axis=0)
    heads = net.Transpose(net.Reshape(net.Transpose(frames, perm=[0, 2, 1]), shape), perm=[0, 2, 1, 3])
    return net.model(net.MatMul(net.Softmax(net.MatMul(heads, net.Transpose(heads, perm=[0, 1, 3, 2]))), heads))


@pytest.mark.parametrize("longest", [2000, 400_000])
def test_a_min_that_no_window_fits_is_raised(longest, caplog):
    def built(shortest):
        net = Net()
        model = attention_over_frames(net, net.input(("batch", 1, 2, 2), 1, ("samples", shortest, 100, longest)))
        return model, tk.build(model, device="cpu", optimization_level=0, shapes=net.profile)

    _, exact = built(20)
    assert not caplog.text
    model, raised = built(1)
    assert "needs samples to be at least 20, so that is the profile's min" in caplog.text
    assert raised._bundle.plan.programs == exact._bundle.plan.programs
    if longest < 10_000:
        for length in (20, 333):
            feeds = {raised.inputs[0].name: np.random.default_rng(0).standard_normal((2, 1, length), np.float32)}
            assert_matches(raised.run(feeds), reference(model)(feeds), 1e-4)
        with pytest.raises(tk.ShapeError, match="accepts 20 to 2000"):
            raised.run({raised.inputs[0].name: np.zeros((1, 1, 19), np.float32)})


def test_a_min_stays_if_it_broadcasts_to_a_size_that_the_window_fits(caplog):
    net = Net()
    one, other = net.input(1, 2, ("one", 1, 6, 9)), net.input(1, 2, ("other", 1, 6, 9))
    model = net.model(net.conv(net.Add(one, other), 2, 2, 3))
    engine = targets.build_on("cpu", model, shapes=net.profile)
    assert not caplog.text
    for lengths in ((1, 5), (5, 1)):
        feeds = {own.name: np.ones((1, 2, size), np.float32) for own, size in zip(engine.inputs, lengths, strict=True)}
        assert_matches(engine.run(feeds), reference(model)(feeds), 1e-4)
