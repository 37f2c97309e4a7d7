"""Whatever follows from shapes alone is a size: it needs no bound, and the host waits for nothing."""

import numpy as np
import pytest
from onnx import TensorProto

import tensorkiln as tk
from tensorkiln.frontends.onnx import import_model
from tensorkiln.ir import sizes
from tensorkiln.linker.size_table import SizeTableWriter
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.plan.sizes import RunSizes, SizeTable
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def real(net, size, to=TensorProto.FLOAT):
    return net.Cast(size, to=to)


FORMULAS = {
    "remainder": lambda net, h, w: net.Mod(net.Sub(7, net.Mod(h, 7)), 7),
    "remainder of a negative": lambda net, h, w: net.Mod(net.Sub(w, h), 8),
    "truncated remainder": lambda net, h, w: net.Add(net.Mod(net.Sub(w, h), 8, fmod=1), 8),
    "remainder by a size": lambda net, h, w: net.Mod(h, w),
    "remainder of floats": lambda net, h, w: net.Mod(real(net, h), 2.5, fmod=1),
    "square root": lambda net, h, w: net.Sqrt(real(net, net.Mul(h, w))),
    "power of a half": lambda net, h, w: net.Ceil(net.Pow(real(net, h), 0.5)),
    "windows": lambda net, h, w: net.Mul(net.Ceil(net.Div(real(net, h), 7.0)), 7.0),
    "a rounded constant": lambda net, h, w: net.Mul(real(net, h), 0.7),
    "two roundings": lambda net, h, w: net.Mul(net.Div(real(net, h), real(net, w)), real(net, w)),
    "doubles": lambda net, h, w: net.Mul(real(net, h, TensorProto.DOUBLE), np.float64(0.29)),
    "round to even": lambda net, h, w: net.Round(net.Div(real(net, h), real(net, w))),
    "toward zero": lambda net, h, w: net.Add(net.Cast(net.Div(real(net, net.Sub(w, h)), 3.0), to=7), 200),
    "comparison": lambda net, h, w: net.Less(net.Div(real(net, h), real(net, w)), 4 / 3),
    "shorter side to 80": lambda net, h, w: net.Mul(
        real(net, h), net.Min(net.Div(80.0, net.Min(real(net, h), real(net, w))), net.Div(133.0, real(net, h)))
    ),
    "float range": lambda net, h, w: net.Size(net.Range(0.1, net.Div(real(net, h), 3.0), 0.3)),
    "range by a reciprocal": lambda net, h, w: net.Size(net.Range(0.0, 1.0, net.Div(1.0, real(net, h)))),
    "falling range": lambda net, h, w: net.Size(net.Range(real(net, h), 0.0, -0.3)),
    "equal inside the range": lambda net, h, w: net.Equal(h, 7),
    "either but not both": lambda net, h, w: net.Xor(net.Less(h, w), net.Cast(net.Sub(w, 7), to=TensorProto.BOOL)),
    "root of a distance": lambda net, h, w: net.Sqrt(net.Abs(net.Div(real(net, net.Sub(w, h)), 3.0))),
}


def lowered(net, *outputs):
    network = import_model(net.model(*outputs), None)
    return lower(network, input_shapes(network, net.profile))


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_of_sizes_is_onnxruntimes_at_every_shape(name):
    net = Net()
    x = net.input((1, 20, 120), (1, 9, 24))
    found = FORMULAS[name](net, net.Gather(net.Shape(x), 0), net.Gather(net.Shape(x), 1))
    output = net.ConstantOfShape(net.Reshape(net.Cast(found, to=TensorProto.INT64), [1]))
    graph = lowered(net, output)
    assert not graph.effects
    writer, (size,), wanted = SizeTableWriter(graph), graph.outputs[output].shape, reference(net.model(output))
    place = writer.refer(size)
    table = SizeTable(list(writer.nodes))
    for shape in ((h, w) for h in range(1, 121) for w in (1, 2, 7, 11, 24)):
        right = len(wanted({x: np.zeros(shape, np.float32)})[output])
        assert table.evaluate(RunSizes((shape,), ((),)))[place] == right, shape
        assert sizes.low(size) <= right <= sizes.high(size)


@pytest.mark.parametrize("by", ["scales", "sizes"])
def test_a_size_in_which_a_dimension_recurs_has_close_bounds(by):
    net = Net()
    x = net.input(1, 3, (32, 480, 4096), (32, 640, 4096))
    if by == "scales":
        scale = net.Div(640.0, net.ReduceMax(real(net, net.Shape(x, start=2))))
        output = net.Resize(x, None, net.Concat([1.0, 1.0], scale, scale, axis=0))
    else:
        output = net.Resize(x, None, None, [640, 640], axes=[2, 3], keep_aspect_ratio_policy="not_larger")
    assert all(640 <= sizes.high(size) < 700 for size in lowered(net, output).outputs[output].shape[2:])


def test_a_float_too_large_for_a_size_is_left_to_a_kernel():
    net = Net()
    x = net.input((1, 9, 300))
    model = net.model(net.Floor(net.Mul(real(net, net.Shape(x)), 1e20)))
    engine = targets.build_on("cpu", model, shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(engine.run(inputs), reference(model)(inputs), 1e-6)


@pytest.mark.parametrize(("branches", "is_known"), [(1, True), (12, False)])
def test_a_branch_on_shapes_gives_a_shape_until_its_formula_is_long(branches, is_known):
    net = Net()
    output = net.input((1, 5, 9))
    for _ in range(branches):
        then, otherwise = net.body(lambda x=output: [net.Pad(x, [1, 0])]), net.body(lambda x=output: [net.Neg(x)])
        output = net.If(net.Equal(net.Mod(net.Size(output), 3), 1), then_branch=then, else_branch=otherwise)
    model = net.model(output)
    engine = targets.build_on("cpu", model, shapes=net.profile)
    assert bool(sizes.unknowns(*lowered(net, output).outputs[output].shape)) is not is_known
    for inputs in net.feeds():
        assert_matches(engine.run(inputs), reference(model)(inputs), 0)


@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_shape_from_data_may_have_a_minus_one(allowzero):
    net = Net()
    x, shape = net.input(3, 4), net.in_turn([3, 4], [-1, 2], [2, -1], [-1, 1], [1 if allowzero else 0, -1])
    model = net.model(net.Softmax(net.Reshape(x, shape, allowzero=allowzero)))
    engine = targets.build_on("cpu", model, bounds={shape: [(-1, -1), (3, 4), (12, 12)]})
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-5)
    for wrong, complaint in [([-1, -1], "more than one -1"), ([-1, 5], "10 elements out of 12")]:
        with pytest.raises(tk.ShapeError, match=complaint):
            engine.run(inputs | {shape: np.array(wrong)})


def test_padding_to_whole_windows_is_proved_however_it_is_spelled():
    net = Net()
    x = net.input((8, 20, 300))
    length = net.Shape(x)
    amounts = [
        net.Mod(net.Sub(7, net.Mod(length, 7)), 7),
        net.Mod(net.Neg(length), 7),
        net.Sub(net.Mul(net.Cast(net.Ceil(net.Div(real(net, length), 7.0)), to=TensorProto.INT64), 7), length),
    ]
    graph = lowered(net, *(net.Reshape(net.Pad(x, net.Concat([0], own, axis=0)), [-1, 7]) for own in amounts))
    assert len({value.shape for value in graph.outputs.values()}) == 1
    assert not graph.guards


@pytest.mark.parametrize(("opset", "mode"), [(10, "nearest"), (10, "linear"), (19, "nearest"), (19, "linear")])
def test_resize_by_a_ratio_of_shapes_grows_and_shrinks(opset, mode, target):
    net = Net(opset)
    x, like = net.input(("n", 1, 2, 2), 2, (3, 6, 12), (3, 6, 12)), net.input(("n", 1, 2, 2), 2, (2, 9, 20), (2, 9, 20))
    scales = net.Div(real(net, net.Shape(like)), real(net, net.Shape(x)))
    model = net.model(net.Resize(x, *[None] * (opset > 10), scales, mode=mode))
    engine, wanted = targets.build_on(target, model, shapes=net.profile), reference(model)
    for old, new in [((3, 12), (7, 5)), ((11, 7), (13, 19)), ((6, 6), (6, 2))]:
        inputs = {x: net.sample((2, 2, *old)), like: net.sample((2, 2, *new))}
        assert_matches(targets.run_guarded(engine, inputs), wanted(inputs), 2e-5)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_a_dynamic_aspect_ratio(policy):
    net = Net()
    x = net.input(1, 1, (3, 6, 12), (3, 6, 12))
    model = net.model(net.Resize(x, None, None, [8, 10], axes=[2, 3], keep_aspect_ratio_policy=policy, mode="linear"))
    engine = targets.build_on("cpu", model, shapes=net.profile)
    for shape in [(3, 12), (11, 7), (6, 6)]:
        inputs = {x: net.sample((1, 1, *shape))}
        assert_matches(engine.run(inputs), reference(model)(inputs), 2e-5)
