"""Version 8's networks: the implicit batch, the old names, and the layers that were dropped."""

import numpy as np
import pytest

import tensorkiln.trt8 as trt
from tests.trt.sheet import Sheet, configured, reference, wired

EXPLICIT_BATCH = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)


@pytest.fixture
def sheet():
    return Sheet(trt)


def test_image_layers_by_their_old_names(sheet):
    x, kernel, dense, bias = sheet.random(3, 2, 6, 6), sheet.random(2, 2, 3, 3), sheet.random(4, 72), sheet.random(4)
    image, network = sheet.input(x), sheet.network
    assert (network.has_implicit_batch_dimension, image.shape) == (True, (2, 6, 6))
    convolution = configured(network.add_convolution(image, 2, (3, 3), kernel), stride=(2, 1), padding=(1, 0))
    sheet.expect(convolution, reference("Conv", x, kernel, strides=[2, 1], pads=[1, 0, 1, 0]))
    assert (convolution.stride.h, convolution.stride_nd, convolution.post_padding) == (2, (2, 1), (1, 0))
    assert isinstance(convolution, trt.IConvolutionLayer)
    assert convolution.padding_mode is trt.PaddingMode.EXPLICIT_ROUND_DOWN
    deconvolution = configured(network.add_deconvolution(image, 2, (3, 3), kernel), stride=(2, 2))
    sheet.expect(deconvolution, reference("ConvTranspose", x, kernel, strides=[2, 2]))
    pool = configured(network.add_pooling(image, trt.PoolingType.MAX, (3, 3)), stride=(2, 2), padding=(1, 1))
    pool.padding_mode = trt.PaddingMode.CAFFE_ROUND_UP
    sheet.expect(pool, reference("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1))
    padding = configured(network.add_padding(image, (0, 0), (0, 1)), pre_padding=(2, 0))
    sheet.expect(padding, np.pad(x, [(0, 0), (0, 0), (2, 0), (0, 1)]))
    connected = network.add_fully_connected(image, 4, dense, bias)
    sheet.expect(connected, (x.reshape(3, -1) @ dense.T + bias)[..., None, None])
    assert (connected.type, int(connected.type), int(network[0].type)) == (trt.LayerType.FULLY_CONNECTED, 1, 0)
    resize = configured(
        network.add_resize(image), shape=(2, 4, 9), resize_mode=trt.ResizeMode.LINEAR, align_corners=True
    )
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    sheet.expect(resize, reference("Resize", x, None, None, np.int64([3, 2, 4, 9]), **options))
    sheet.expect(configured(network.add_resize(image), scales=[1, 2, 1]), x.repeat(2, 2))
    sheet.expect(network.add_scale(image, trt.ScaleMode.CHANNEL, bias[:2]), x + bias[:2, None, None])
    sheet.expect(network.add_softmax(image), reference("Softmax", x, axis=1))
    sheet.check()


def test_caffe_pools_drop_a_window_of_padding(sheet):
    pool = sheet.network.add_pooling(sheet.input(sheet.random(1, 1, 6, 6)), trt.PoolingType.MAX, (3, 3))
    configured(pool, stride=(2, 2), padding=(3, 3))
    modes = trt.PaddingMode.EXPLICIT_ROUND_UP, trt.PaddingMode.CAFFE_ROUND_UP, trt.PaddingMode.CAFFE_ROUND_DOWN
    assert [configured(pool, padding_mode=mode).get_output(0).shape[1] for mode in modes] == [6, 5, 5]


def test_axes_omit_the_batch_and_constants_span_it(sheet):
    x, table, picks = sheet.random(3, 2, 4), sheet.random(4, 4), np.int32([[0, 3], [1, 1], [2, 0]])
    data, constant, network = sheet.input(x), sheet.constant(table), sheet.network
    tables = np.stack([table] * 3)
    assert (constant.broadcast_across_batch, data.broadcast_across_batch) == (True, False)
    sheet.expect(network.add_identity(constant), tables)
    sheet.expect(network.add_concatenation([constant, data]), np.concatenate([tables, x], 1))
    sheet.expect(sheet.combined("PROD", data, sheet.constant(table[:1])), x * table[:1])
    none, transpose, _ = trt.MatrixOperation
    sheet.expect(network.add_matrix_multiply(data, none, constant, transpose), x @ table.T)
    shuffle = configured(
        network.add_shuffle(data), first_transpose=(1, 0), reshape_dims=(0, -1, 1), second_transpose=(2, 0, 1)
    )
    sheet.expect(shuffle, x.swapaxes(1, 2)[:, None])
    sheet.expect(
        configured(network.add_slice(data, (1, 1), (1, 2), (1, 2)), mode=trt.SliceMode.DEFAULT), x[:, 1:, 1::2]
    )
    sheet.expect(network.add_reduce(data, trt.ReduceOperation.SUM, 1, False), x.sum(1))
    sheet.expect(network.add_topk(data, trt.TopKOperation.MAX, 1, 2), x.max(2, keepdims=True))
    sheet.expect(configured(network.add_softmax(data), axes=2), reference("Softmax", x))
    sheet.expect(network.add_gather(constant, sheet.input(picks), 0), table[picks])
    sheet.expect(network.add_gather(data, sheet.integers([3, 0]), 1), x[..., [3, 0]])
    sheet.check()


def test_what_needs_an_explicit_batch_says_so(sheet):
    network, data = sheet.network, sheet.input(sheet.random(1, 2))
    assert network.add_shape(data) is network.add_loop() is network.add_input("dynamic", trt.float32, (-1,)) is None
    assert wired(network.add_shuffle(data), {1: sheet.integers([2])}).num_inputs == 1
    assert sheet.log.errors.count("EXPLICIT_BATCH") == 4


def test_explicit_batch_has_narrow_shapes():
    sheet = Sheet(trt, EXPLICIT_BATCH)
    x, dense = sheet.random(2, 3, 1, 2), sheet.random(5, 6)
    data = sheet.input(x, [0])
    shape = sheet.network.add_shape(data)
    sheet.expect(shape, np.int32(x.shape))
    assert sheet.network.get_layer(0).type is trt.LayerType.SHAPE
    assert not any(hasattr(sheet.network, name) for name in ("get_flag", "add_squeeze"))
    expected = (x.reshape(2, 6) @ dense.T)[..., None, None]
    sheet.expect(sheet.network.add_fully_connected(data, 5, dense), expected, (-1, 5, 1, 1))
    sheet.check()


@pytest.mark.parametrize(
    ("op", "gates", "sides", "skips"),
    [
        ("LSTM", "INPUT OUTPUT FORGET CELL", 2, False),
        ("GRU", "UPDATE RESET HIDDEN", 1, False),
        ("RELU", "INPUT", 1, True),
    ],
)
def test_recurrent_layers(sheet, op, gates, sides, skips):
    levels, width, gates = 2, 3, [trt.RNNGateType[name] for name in gates.split()]
    x, lengths = sheet.random(2, 4, width if skips else 5), np.int32([4, 2])
    states = list(sheet.random(1 + (op == "LSTM"), 2, levels * sides, width))
    layer = configured(
        sheet.network.add_rnn_v2(sheet.input(x), levels, width, 4, trt.RNNOperation[op]),
        direction=trt.RNNDirection(sides - 1),
        input_mode=trt.RNNInputMode(int(skips)),
        seq_lengths=sheet.input(lengths),
        **dict(zip(("hidden_state", "cell_state"), map(sheet.input, states), strict=False)),
    )
    assert (layer.get_output(0).shape, layer.data_length) == ((4, sides * width), x.shape[2])
    options = {"GRU": {"linear_before_reset": 1}, "RELU": {"activations": ["Relu"]}}.get(op, {})
    options |= {"hidden_size": width, "direction": ["forward", "bidirectional"][sides - 1]}
    steps, finals = x.swapaxes(0, 1), []
    for level in range(levels):
        inputs, recurrent = (sheet.random(sides, len(gates), width, depth) for depth in (steps.shape[2], width))
        biases = sheet.random(sides, 2, len(gates), width)
        if skips and level == 0:
            inputs[:] = np.eye(width)
        for side, place in np.ndindex(sides, len(gates)):
            for is_w, matrices in ((True, inputs), (False, recurrent)):
                where = level * sides + side, gates[place], is_w
                if not (skips and level == 0 and is_w):
                    layer.set_weights_for_gate(*where, matrices[side, place])
                layer.set_bias_for_gate(*where, biases[side, int(not is_w), place])
                np.testing.assert_array_equal(layer.get_bias_for_gate(*where), biases[side, int(not is_w), place])
        operands = [item.reshape(sides, -1, item.shape[-1]) for item in (inputs, recurrent)]
        starts = [state[:, level * sides : (level + 1) * sides].swapaxes(0, 1) for state in states]
        operands += [biases.reshape(sides, -1), lengths, *starts]
        steps, *last = reference("RNN" if op == "RELU" else op, steps, *operands, outputs=1 + len(states), **options)
        steps = steps.swapaxes(1, 2).reshape(4, 2, -1)
        finals.append(last)
    expected = [steps, *map(np.concatenate, zip(*finals, strict=True))]
    assert layer.num_outputs == len(expected)
    for place, array in enumerate(expected):
        sheet.expect(layer.get_output(place), array.swapaxes(0, 1), tolerance=1e-4)
    sheet.check()
    layer.set_weights_for_gate(9, gates[0], True, x)
    assert "not " + gates[0].name + " in 9" in sheet.log.errors
