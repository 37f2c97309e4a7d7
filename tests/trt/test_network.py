"""The network definition: inference, typing, handles, errors and the blueprint."""

import numpy as np
import onnx
import pytest

import tensorkiln.trt as trt
from tensorkiln.backends.selection import select_backend
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import import_model
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import compile_graph
from tensorkiln.trt.network import inference
from tensorkiln.trt.network.layers import class_of
from tests.trt import support
from tests.trt.sheet import Sheet, configured, reference, wired

RELU = trt.ActivationType.RELU
STRONGLY_TYPED = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)


@pytest.fixture
def sheet():
    return Sheet()


def test_shape_tensors_carry_their_values(sheet):
    x, network = sheet.random(2, 6, 3, 4), sheet.network
    data = sheet.input(x, [0, 2, 3])
    shape = network.add_cast(network.add_shape(data).get_output(0), trt.int32).get_output(0)
    leading = network.add_gather(shape, sheet.integers([0, 1]), 0).get_output(0)
    area = network.add_reduce(network.add_slice(shape, [2], [2], [1]).get_output(0), trt.ReduceOperation.PROD, 1, True)
    halved = sheet.combined("FLOOR_DIV", leading, sheet.integers([1, 2]))
    wanted = network.add_concatenation([halved, sheet.integers([2]), area.get_output(0)]).get_output(0)
    sheet.expect(wired(network.add_shuffle(data), {1: wanted}), x.reshape(2, 3, 2, 12), (-1, 3, 2, -1))
    doubled = wired(network.add_resize(data), {1: sheet.combined("PROD", shape, sheet.integers([1, 1, 2, 2]))})
    sheet.expect(doubled, x.repeat(2, 2).repeat(2, 3), (-1, 6, -1, -1))
    assert [(tensor.is_shape_tensor, tensor.is_execution_tensor) for tensor in (shape, data)] == [
        (True, False),
        (False, True),
    ]
    assert network.mark_output_for_shapes(wanted)
    assert not network.mark_output_for_shapes(doubled.get_output(0))
    sheet.log.records.clear()
    context, sizes = sheet.check().create_execution_context(), np.zeros(4, trt.nptype(wanted.dtype))
    context.set_tensor_address(wanted.name, sizes.ctypes.data)
    support.execute(context.engine, sheet.feeds, context)
    assert sizes.tolist() == [2, 3, 2, 12]


def test_an_input_that_decides_a_shape_is_a_shape_input(sheet):
    x, network = sheet.random(12), sheet.network
    rows = sheet.shape_input(np.int32([4]), [1], [2], [6])
    assert not rows.is_shape_tensor
    shape = network.add_concatenation([rows, sheet.integers([1, -1])]).get_output(0)
    sheet.expect(wired(network.add_shuffle(sheet.input(x)), {1: shape}), x.reshape(4, 1, 3), (-1, 1, -1))
    assert (rows.is_shape_tensor, rows.location) == (True, trt.TensorLocation.HOST)
    assert network._blueprint().shape_inputs == [rows.name]
    sheet.check()


def test_changes_reach_later_shapes(sheet):
    network = sheet.network
    data = network.add_input("data", trt.float32, (1, 2, 8, 8))
    pool = network.add_pooling_nd(data, trt.PoolingType.MAX, (2, 2))
    last = network.add_activation(pool.get_output(0), RELU)
    result = last.get_output(0)
    assert (result.shape, pool.stride_nd, pool.padding_nd) == ((1, 2, 7, 7), (1, 1), (0, 0))
    pool.stride_nd = trt.DimsHW(2, 2)
    assert result.shape == (1, 2, 4, 4)
    data.shape = (-1, 2, 6, 4)
    assert result.shape == (-1, 2, 3, 2)
    last.set_input(0, data)
    assert result.shape == (-1, 2, 6, 4)
    last.set_input(0, result)
    assert result.shape == ()
    assert "needs its own output" in sheet.log.errors


def test_named_dimensions_are_equal(sheet):
    one, other = (sheet.network.add_input(name, trt.float32, (-1, 3)) for name in "ab")
    lengths = [sheet.network.add_shape(tensor) for tensor in (one, other)]
    ratio = sheet.network.add_fill((), trt.FillOperation.RANDOM_UNIFORM, trt.float32)
    sheet.network.mark_output(wired(ratio, {0: sheet.combined("SUB", *lengths)}).get_output(0))
    assert ratio.get_output(0).shape == (-1, 0)
    for tensor in (one, other):
        tensor.set_dimension_name(0, "rows")
    assert (ratio.get_output(0).shape, one.get_dimension_name(0), one.get_dimension_name(1)) == ((0, 0), "rows", None)
    assert sheet.network._blueprint().model.graph.input[1].type.tensor_type.shape.dim[0].dim_param == "rows"


def test_deep_networks_infer_each_layer_once(sheet, monkeypatch):
    updated, update = [], inference._update
    monkeypatch.setattr(inference, "_update", lambda layer, problem: (updated.append(layer), update(layer, problem)))
    tensor = first = sheet.network.add_input("x", trt.float32, (-1, 4))
    for _ in range(1500):
        tensor = sheet.combined("SUM", tensor, tensor)
        assert tensor.shape == (-1, 4)
    first.shape = (2, 5)
    sheet.network.mark_output(tensor)
    assert tensor.shape == (2, 5)
    assert len(sheet.network._blueprint().model.graph.node) == 1500
    assert len(updated) == 3000


def test_weak_typing_and_casts_at_the_edges(sheet):
    x, kernel, network = np.float32([[[[1, 2.5], [3, 4]]]]), np.float16([2]), sheet.network
    data, half = sheet.input(x), sheet.input(x.astype(np.float16))
    doubled = network.add_convolution_nd(data, 1, (1, 1), kernel).get_output(0)
    data.dtype = trt.float16
    sheet.feeds[data.name] = x.astype(np.float16)
    sheet.expect(sheet.combined("SUM", doubled, half), 3 * x)
    thirds = sheet.combined("DIV", doubled, sheet.constant([[[[3]]]], np.float32))
    network.mark_output(thirds)
    thirds.dtype = trt.int32
    sheet.expect(thirds, (2 * x / 3).astype(np.int32))
    sheet.expect(network.add_identity(thirds), 2 * x / 3)
    identity = network.add_identity(half)
    identity.set_output_type(0, trt.int32)
    sheet.expect(sheet.combined("SUM", identity, identity), 2 * x.astype(np.int32))
    assert (identity.output_type_is_set(0), identity.get_output_type(0)) == (True, trt.int32)
    sheet.check()


def test_int8_inputs_and_outputs_are_scaled_by_their_ranges(sheet):
    quantised = np.int8([-100, 3, 120])
    data = sheet.input(quantised)
    data.dynamic_range = (-12.7, 12.7)
    sheet.expect(sheet.network.add_identity(data), quantised * np.float32(0.1))
    result = sheet.network.add_activation(data, RELU).get_output(0)
    sheet.network.mark_output(result)
    result.dtype = trt.int8
    assert result.set_dynamic_range(-6.35, 6.35)
    sheet.expect(result, np.int8([0, 6, 127]))
    sheet.check()


def test_strong_typing():
    sheet = Sheet(flags=STRONGLY_TYPED)
    x = sheet.random(3)
    full, half = sheet.input(x), sheet.input(x.astype(np.float16))
    cast = sheet.network.add_cast(half, trt.float32)
    sheet.expect(sheet.combined("SUB", full, cast), x - x.astype(np.float16))
    sheet.check()
    assert sheet.network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    assert sheet.combined("SUM", full, half).shape == ()
    assert "must have one type, but are float32 and float16" in sheet.log.errors
    cast.precision = cast.get_output(0).dtype = trt.float16
    assert (cast.precision_is_set, cast.get_output(0).dtype) == (False, trt.float32)
    assert sheet.log.errors.count("strongly typed") == 2


def test_handles_share_one_layer(sheet):
    network = sheet.network
    data = network.add_input("data", trt.float32, (1, 2, 4, 4))
    added = network.add_activation(data, RELU)
    plain = network.get_layer(0)
    assert (type(plain), plain.type, added.type) == (trt.ILayer, trt.LayerType.ACTIVATION, RELU)
    assert (plain.name, plain.get_output(0).name) == ("(Unnamed Layer* 0) [Activation]", f"{plain.name}_output")
    plain.__class__ = trt.IActivationLayer
    plain.type = trt.ActivationType.TANH
    assert (added.type, network[-1].type) == (trt.ActivationType.TANH, trt.LayerType.ACTIVATION)
    assert list(network) == [added]
    assert {added.get_input(0), network.get_input(0)} == {data}
    pool = network.add_pooling_nd(data, trt.PoolingType.MAX, (2, 2))
    with pytest.raises(AttributeError, match="'stride'"):
        pool.stride = (2, 2)
    assert not any(hasattr(network, name) for name in ("add_convolution", "add_fully_connected", "add_rnn_v2"))
    assert network.add_padding(data, (1, 1), (0, 0)).get_output(0).shape == (1, 2, 5, 5)


@pytest.mark.parametrize("layer_type", trt.LayerType, ids=str)
def test_every_attribute_of_a_parsed_layer_can_be_read(sheet, layer_type):
    data = sheet.input(sheet.random(2, 3))
    layer = sheet.network._add_node(onnx.helper.make_node("Relu", ["x"], ["y"]), layer_type, {"x": data})
    assert type(layer) is class_of(sheet.network._graph, layer_type)
    added = {name: getattr(layer, name) for name in dir(layer) if not hasattr(trt.ILayer, name)}
    assert not [name for name in added if name.startswith("_") and not name.endswith("__")]
    assert not sheet.log.records


def test_mistakes_are_logged_or_raised(sheet):
    network, foreign = sheet.network, Sheet().input(np.float32([1]))
    data = network.add_input("data", trt.float32, (2, 3))
    layer = network.add_shuffle(data)
    for call, complaint in [
        (lambda: network.add_input("data", trt.float32, (1,)), "another input has it"),
        (lambda: network.add_input("other", trt.int4, (1,)), "DataType.INT4 is only for weights"),
        (lambda: network.add_identity(foreign), "belongs to another network"),
        (lambda: network.add_concatenation([]), "needs at least one input"),
        (lambda: network.add_constant((2, 3), np.float32([1] * 5)), "has 5 weights, but its shape (2, 3) needs 6"),
        (lambda: network.mark_output(data), "is an input, so it can't be an output"),
        (lambda: network.remove_tensor(data), "is in use"),
        (lambda: layer.set_input(2, data), "has no input 2"),
        (lambda: setattr(layer.get_output(0), "shape", (6,)), "is not an input of the network"),
    ]:
        assert call() is None
        assert complaint in sheet.log.records.pop()[1]
    for call, kind in [
        (lambda: network.add_activation(data, 0), TypeError),
        (lambda: network.add_identity(layer), TypeError),
        (lambda: network.add_constant((2, 2), np.eye(4, dtype=np.float32)[:2, :2]), ValueError),
        (lambda: setattr(layer, "reshape_dims", [1] * 9), ValueError),
        (lambda: setattr(data, "dynamic_range", (1, -1)), ValueError),
        (lambda: network[1], IndexError),
    ]:
        with pytest.raises(kind):
            call()
    assert (network.num_layers, network.num_inputs, network.num_outputs) == (1, 1, 0)


@pytest.mark.parametrize(
    ("add", "complaint"),
    [
        (
            lambda network, x: network.add_convolution_nd(x, 4, (3, 3), np.ones(100, np.float32)),
            "the count of weights is wrong: 100 are given, but its kernel needs 108 (4 x 3 x 3 x 3)",
        ),
        (
            lambda network, x: network.add_deconvolution_nd(x, 2, (1, 1), *np.ones((2, 6), np.float32)),
            "6 are given, but its bias needs 2",
        ),
        (
            lambda network, x: network.add_scale(x, trt.ScaleMode.CHANNEL, np.ones(2, np.float32)),
            "2 are given, but its shift needs 3",
        ),
        (
            lambda network, x: network.add_slice(x, [0] * 4, (1, 4, 5, 5), [1] * 4),
            "element 4 of dimension 1, which has 3",
        ),
        (lambda network, x: configured(network.add_softmax(x), axes=3), "must have one bit set"),
        (lambda network, x: configured(network.add_shuffle(x), first_transpose=(1, 0)), "not an order of 4 dimensions"),
        (
            lambda network, x: network.add_elementwise(
                x, network.add_shape(x).get_output(0), trt.ElementWiseOperation.SUM
            ),
            "equally many dimensions",
        ),
    ],
)
def test_a_wrong_layer_is_named_once_and_fails_the_build(add, complaint):
    builder, network, config = support.start()
    layer = configured(add(network, network.add_input("x", trt.float32, (1, 3, 5, 5))), name="wrong")
    result = network.add_activation(layer.get_output(0), RELU).get_output(0)
    network.mark_output(result)
    assert result.shape == layer.get_output(0).shape == ()
    assert len(builder.logger.records) == 1
    assert builder.build_serialized_network(network, config) is None
    messages = [message for severity, message in builder.logger.records if severity == trt.Logger.ERROR]
    assert [("Layer 'wrong'" in message, complaint in message) for message in messages] == [(True, True)] * 2


def test_an_unset_parameter_is_warned_of(sheet):
    leaky = sheet.network.add_activation(sheet.input(np.float32([-1])), trt.ActivationType.LEAKY_RELU)
    sheet.expect(leaky, np.float32([-0.01]))
    sheet.check()
    assert "has no alpha set, so it is 0.01" in sheet.log.warnings


def test_blueprint(sheet):
    network, kernel, bias = sheet.network, sheet.random(2, 2, 1, 1), sheet.random(2)
    data = network.add_input("same", trt.float32, (1, 2, 3, 3))
    one = configured(network.add_convolution_nd(data, 2, (1, 1), kernel, bias), name="conv", precision=trt.float16)
    two = configured(network.add_convolution_nd(one.get_output(0), 2, (1, 1), kernel), name="conv")
    network.add_identity(data)
    one.get_output(0).name, two.get_output(0).name = "same", "result"
    one.get_output(0).dynamic_range = (-2, 3)
    data.allowed_formats = 5
    assert network.set_weights_name(trt.Weights(kernel), "shared")
    assert not network.set_weights_name(bias, "shared")
    assert not network.set_weights_name(kernel.copy(), "copy")
    assert network.mark_debug(data)
    assert network.is_debug_tensor(data)
    with pytest.raises(ModelError, match="no outputs"):
        network._blueprint()
    network.mark_output(two.get_output(0))
    blueprint = network._blueprint()
    first, second = blueprint.model.graph.node
    assert (first.name, first.input[0], second.output) == ("conv", "same", ["result"])
    assert (second.name != "conv", first.output[0] != "same") == (True, True)
    assert blueprint.roles == {
        ("conv", trt.WeightsRole.KERNEL): first.input[1],
        ("conv", trt.WeightsRole.BIAS): first.input[2],
        (second.name, trt.WeightsRole.KERNEL): second.input[1],
    }
    assert sorted(blueprint.named_weights["shared"]) == [first.input[1], second.input[1]]
    assert np.shares_memory(blueprint.weights[second.input[1]], kernel)
    assert (blueprint.precisions, blueprint.ranges) == ({"conv": trt.float16}, {first.output[0]: (-2, 3)})
    assert "Marking 'same' for debugging has no effect" in sheet.log.warnings
    assert blueprint.formats == {"same": 5, "result": 1}
    network.mark_output(one.get_output(0))
    with pytest.raises(ModelError, match="are named 'same'"):
        network._blueprint()


def test_nodes_of_a_model_follow_their_renamed_tensors(sheet):
    x, network = sheet.random(2, 3), sheet.network
    graph = onnx.parser.parse_graph(
        """nodes (float[2, 3] x, bool flag) => (y) {
            y = If (flag) <
                then_branch = a () => (own) { own = Add (x, w) },
                else_branch = b () => (other) { other = Neg (x) }
            >
            z, "", deviation = LayerNormalization (y, w)
        }"""
    )
    weights = sheet.random(3)
    network._use_operators({"": 17})
    tensors = {"x": sheet.input(x, [0]), "flag": sheet.input(np.array(True)), "w": network._add_weights("w", weights)}
    tensors["y"] = network._add_node(graph.node[0], trt.LayerType.CONDITIONAL_OUTPUT, tensors).get_output(0)
    norm = network._add_node(graph.node[1], trt.LayerType.NORMALIZATION, tensors)
    tensors["w"].name = "own"
    assert (norm.num_outputs, norm.get_output(1), norm.get_output(2).shape) == (3, None, (-1, 1))
    sheet.expect(norm, reference("LayerNormalization", x + weights, weights), (-1, 3))
    assert network._blueprint().named_weights == {"w": ["own"]}
    sheet.check()
    norm.epsilon = 1
    assert "comes from a parsed model" in sheet.log.errors
    with pytest.raises(ModelError, match="layers of opset 17"):
        network._use_operators({"": 13})


def test_layers_fuse_to_the_kernels_that_onnx_does(sheet):
    network, make = sheet.network, onnx.helper.make_node
    shapes = {"k1": (8, 3, 3, 3), "k2": (8, 8, 3, 3), "scale": (8,), "shift": (8,), "dense": (8, 5), "bias": (1, 5)}
    w = {name: sheet.random(*shape) for name, shape in shapes.items()}
    w |= {"mean": np.zeros(8, np.float32), "ones": np.ones(8, np.float32)}
    x = sheet.random(2, 3, 12, 12)

    def convolved(tensor, kernel):
        return configured(network.add_convolution_nd(tensor, 8, (3, 3), w[kernel]), padding_nd=(1, 1)).get_output(0)

    scaled = network.add_scale(
        convolved(sheet.input(x), "k1"), trt.ScaleMode.CHANNEL, w["shift"], w["scale"], w["ones"]
    )
    pool = network.add_pooling_nd(
        network.add_activation(scaled.get_output(0), RELU).get_output(0), trt.PoolingType.MAX, (2, 2)
    )
    pooled = configured(pool, stride_nd=(2, 2)).get_output(0)
    mean = network.add_reduce(
        sheet.combined("SUM", convolved(pooled, "k2"), pooled), trt.ReduceOperation.AVG, 12, False
    )
    plain = trt.MatrixOperation.NONE
    product = network.add_matrix_multiply(mean.get_output(0), plain, sheet.constant(w["dense"]), plain)
    result = configured(network.add_softmax(sheet.combined("SUM", product, sheet.constant(w["bias"]))), axes=2)
    nodes = [
        make("Conv", ["x", "k1"], ["a"], pads=[1] * 4),
        make("BatchNormalization", ["a", "scale", "shift", "mean", "ones"], ["b"], epsilon=0.0),
        make("Relu", ["b"], ["c"]),
        make("MaxPool", ["c"], ["d"], kernel_shape=[2, 2], strides=[2, 2]),
        make("Conv", ["d", "k2"], ["e"], pads=[1] * 4),
        make("Add", ["e", "d"], ["f"]),
        make("ReduceMean", ["f"], ["g"], axes=[2, 3], keepdims=0),
        make("Gemm", ["g", "dense", "bias"], ["h"]),
        make("Softmax", ["h"], ["y"]),
    ]
    assert_same_kernels(network, result, nodes, x, w)


def test_explicit_quantisation_fuses_as_onnx_does(sheet):
    network, make, x = sheet.network, onnx.helper.make_node, sheet.random(1, 16, 6, 6)
    w = {"kernel": sheet.random(16, 16, 3, 3), "step": np.array(0.1, np.float32), "steps": abs(sheet.random(16))}

    def rounded(tensor, scale):
        quantised = configured(network.add_quantize(tensor, sheet.constant(w[scale])), axis=0).get_output(0)
        return configured(network.add_dequantize(quantised, sheet.constant(w[scale])), axis=0).get_output(0)

    def rounding(name, scale):
        return [
            make("QuantizeLinear", [name, scale], [f"{name} quantised"], axis=0, output_dtype=onnx.TensorProto.INT8),
            make("DequantizeLinear", [f"{name} quantised", scale], [f"{name} rounded"], axis=0),
        ]

    layer = network.add_convolution_nd(rounded(sheet.input(x), "step"), 16, (3, 3), trt.Weights())
    wired(layer, {1: rounded(sheet.constant(w["kernel"]), "steps")})
    nodes = [*rounding("x", "step"), *rounding("kernel", "steps"), make("Conv", ["x rounded", "kernel rounded"], ["y"])]
    assert_same_kernels(network, layer, nodes, x, w, opset=21)


def assert_same_kernels(network, last, nodes, x, weights, opset=17):
    """The nodes lead from "x" to "y"."""
    declared = [onnx.helper.make_tensor_value_info("x", 1, x.shape)], [onnx.ValueInfoProto(name="y")]
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = onnx.helper.make_graph(nodes, "twin", *declared, stored)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    network.mark_output(last.get_output(0))
    blueprint, target_info = network._blueprint(), select_backend("cpu").target_info(DType.FLOAT32, tf32=False)

    def kernels(imported):
        return [call.kernel for call in compile_graph(lower(imported, input_shapes(imported, {})), target_info).calls]

    assert kernels(import_model(blueprint.model, None, blueprint.weights)) == kernels(import_model(model, None))
