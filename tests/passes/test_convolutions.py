"""The rewrites of convolutions that a GPU's tiles need: which are made, and that values hold."""

import numpy as np
import pytest

from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.dtypes import DType
from tensorkiln.frontends.onnx import import_model
from tensorkiln.ir import primitives
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import GRAPH_PASSES
from tests.support.graph_interpreter import evaluate_graph
from tests.support.onnx_models import Net, assert_matches, reference


def optimised(net, results, capability=90):
    """The values are checked with a NaN among the data."""
    network = import_model(model := net.model(*results), None)
    graph = lower(network, input_shapes(network, net.profile))
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph, CudaBackend(ARCHITECTURES[capability]).target_info(DType.FLOAT16, tf32=False))
    for inputs in net.feeds():
        inputs["x0"].flat[0] = np.nan
        assert_matches(evaluate_graph(graph, inputs), reference(model)(inputs), 2e-5)
    return graph


def first_weights(net, result, capability=90):
    """The shape of the first convolution's, after the passes."""
    graph = optimised(net, [result], capability)
    return next(own.operands[1].shape for own in graph.values() if isinstance(own.primitive, primitives.Convolution))


@pytest.mark.parametrize(
    ("groups", "channels", "maps", "capability", "merged"),
    [
        (32, 4, 4, 90, (128, 64)),
        (32, 4, 4, 86, (128, 16)),
        (13, 8, 8, 90, (128, 64)),
        (5, 3, 16, 90, (128, 12)),
        (4, 24, 24, 90, (96, 24)),
    ],
)
def test_narrow_groups_are_merged(groups, channels, maps, capability, merged):
    net = Net()
    x = net.conv(net.input((1, 2, 2), groups * channels, 5, 4), groups * channels, groups * maps, 3, 3, group=groups)
    gated = net.Mul(x, net.conv(net.GlobalAveragePool(x), groups * maps, groups * maps, 1, 1)) if groups == 13 else x
    assert first_weights(net, net.conv(gated, groups * maps, 3, 1, 1), capability)[:2] == merged


@pytest.mark.parametrize("is_sliced", [False, True])
def test_groups_stay_apart_where_a_nan_would_be_seen_to_cross(is_sliced):
    net = Net()
    x = net.conv(net.input(1, 32, 5, 4), 32, 32, 3, 3, group=8)
    assert first_weights(net, net.conv(net.Slice(x, [16], [32], [1]), 16, 3, 1, 1) if is_sliced else x)[1] == 4


@pytest.mark.parametrize(
    ("factors", "taps", "attributes", "weights"),
    [
        ([2, 2], (3, 3), {"pads": [1] * 4}, (20, 16, 2, 2)),
        ([2, 3], (5, 1), {"pads": [1, 0, 3, 0]}, (30, 16, 3, 1)),
        ([1, 2, 2], (3, 3, 3), {"pads": [2, 1, 1, 0, 1, 1]}, (20, 16, 3, 2, 2)),
        ([2], (3,), {}, (10, 16, 2)),
        ([3, 3], (3, 3), {"pads": [1] * 4}, (5, 16, 3, 3)),
        ([2, 2], (3, 3), {"pads": [1, 1, 0, 0]}, (5, 16, 3, 3)),
        ([2, 2], (3, 3), {"pads": [2] * 4, "dilations": [2, 2]}, (5, 16, 3, 3)),
    ],
)
def test_a_convolution_of_repeated_pixels_reads_each_once(factors, taps, attributes, weights):
    net = Net()
    x = net.Resize(net.input(2, 16, *[4] * (len(taps) - 1), (2, 3, 5)), None, [1.0, 1.0, *factors])
    assert first_weights(net, net.conv(x, 16, 5, *taps, **attributes)) == weights


def test_padding_that_is_not_zeros_is_convolved_as_it_is():
    net = Net()
    x = net.Pad(net.Resize(net.input(1, 16, 3, 4), None, [1.0, 1, 2, 2]), [0, 0, 1, 1] * 2, 1.5)
    assert first_weights(net, net.conv(x, 16, 5, 3, 3)) == (5, 16, 3, 3)


def odd_bottleneck(net, x):
    """Its logarithm is infinite in the spare channels, and its shortcut is an output too."""
    x = net.conv(x, 16, 19, 1, 1)
    y = net.conv(net.Log(net.Abs(net.conv(x, 19, 27, 3, 3, pads=[1] * 4))), 27, 27, 3, 3, group=27, pads=[1] * 4)
    gate = net.Sigmoid(net.conv(net.conv(net.GlobalAveragePool(y), 27, 17, 1, 1), 17, 27, 1, 1))
    y = net.Add(net.conv(net.MaxPool(net.Mul(y, gate), kernel_shape=[3, 3], pads=[1] * 4), 27, 19, 1, 1), x)
    return x, net.MatMul(net.Transpose(y, perm=[0, 2, 3, 1]), net.weights(19, 5))


def odd_concatenation(net, x):
    y = net.Relu(net.conv(x, 16, 11, 1, 1))
    return [net.conv(net.Concat(y, x, y, axis=1), 38, 8, 1, 1)]


def mixed_channels(net, x):
    """A softmax can't carry spare channels, so only the GEMM with many maps is worth a copy."""
    y = net.Softmax(net.conv(x, 16, 21, 1, 1), axis=1)
    return net.conv(y, 21, 8, 1, 1), net.conv(y, 21, 32, 3, 3)


@pytest.mark.parametrize(
    ("make", "depths"),
    [(odd_bottleneck, [16, 24, 32, 24, 32, 24]), (odd_concatenation, [16, 40]), (mixed_channels, [16, 21, 24])],
)
def test_odd_channels_are_padded_to_whole_vectors(make, depths):
    net = Net()
    graph = optimised(net, make(net, net.input((1, 2, 2), 16, 5, 4)))
    gemms = (own for own in graph.values() if isinstance(own.primitive, primitives.Anchor))
    assert [
        own.operands[0].shape[1 if isinstance(own.primitive, primitives.Convolution) else -1] for own in gemms
    ] == depths
