"""Small models at the sizes that users run, and their kernels. Nothing here allocates an activation."""

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.frontends.onnx import import_model
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import compile_graph
from tensorkiln.passes.lowering.chaining import fusion_candidates
from tests.support.onnx_models import Net

SAME = {"pads": [1] * 4}


def vocoder(net):
    x = net.LeakyRelu(net.deconv(net.input(1, 256, 4096), 256, 128, 16, strides=[8], pads=[4, 4]))
    return net.conv(x, 128, 128, 11, pads=[25, 25], dilations=[5])


def upscaler(net):
    return net.DepthToSpace(net.conv(net.input(1, 64, 540, 960), 64, 48, 3, 3, **SAME), blocksize=4, mode="CRD")


def interleave(net):
    return net.Reshape(net.Transpose(net.Reshape(net.input(1 << 22), [2, -1])), [-1])


def attention_with_a_factored_bias(net):
    """As in SAM: a bias for each key's row, and another for its column."""
    queries, keys, values = (net.input(12, 4096, 64) for _ in range(3))
    scores = net.Mul(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1])), 0.125)
    bias = net.Add(net.Transpose(net.input(64, 12, 4096, 1), perm=[1, 2, 0, 3]), net.input(12, 4096, 1, 64))
    weights = net.Softmax(net.Add(scores, net.Reshape(bias, [12, 4096, 4096])))
    return net.Reshape(net.Transpose(net.MatMul(weights, values), perm=[1, 0, 2]), [64, 64, 768])


def residual_network_on_a_wide_profile(net):
    x = net.conv(net.input((1, 32, 1024), 3, 224, 224), 3, 64, 7, 7, pads=[3] * 4, strides=[2, 2])
    x = net.MaxPool(net.Relu(x), kernel_shape=[3, 3], strides=[2, 2], **SAME)
    wide = net.Add(net.conv(net.Relu(net.conv(x, 64, 64, 3, 3, **SAME)), 64, 256, 1, 1), net.conv(x, 64, 256, 1, 1))
    return net.conv(net.conv(net.Relu(wide), 256, 64, 1, 1), 64, 64, 3, 3, group=64, **SAME)


def image_of_any_size_past_2_to_the_31(net):
    x = net.conv(net.input((1, 2, 16), 32, (16, 512, 2160), (16, 512, 3840)), 32, 64, 3, 3, **SAME)
    x = net.InstanceNormalization(x, net.weights(64), net.weights(64))
    return net.deconv(net.conv(x, 64, 32, 3, 3, strides=[2, 2], **SAME), 32, 16, 4, 4, strides=[2, 2], **SAME)


def logits_past_2_to_the_31(net):
    x = net.Gather(net.weights(1000, 256), net.integers(0, 1000, (1, 4, 32), (1, 2048, 8192)))
    return net.Softmax(net.MatMul(net.Relu(net.MatMul(x, net.weights(256, 1024))), net.weights(1024, 16_400)))


def quantised_gemm(net):
    x = net.DequantizeLinear(net.QuantizeLinear(net.input(64, 4096, 512), 0.1, np.int8(0)), 0.1, np.int8(0))
    return net.Transpose(net.MatMul(x, net.DequantizeLinear(net.sample((512, 512), np.int8), 0.1)), perm=[2, 1, 0])


MODELS = [
    vocoder,
    upscaler,
    interleave,
    attention_with_a_factored_bias,
    residual_network_on_a_wide_profile,
    image_of_any_size_past_2_to_the_31,
    logits_past_2_to_the_31,
    quantised_gemm,
]


def kernels_of(make, backend, opset=19):
    """The distinct ones of an FP16 build, with every chain that it could form."""
    net = Net(opset)
    network = import_model(net.model(make(net)), None)
    graph = lower(network, input_shapes(network, net.profile))
    routine = compile_graph(graph, backend.target_info(DType.FLOAT16, tf32=True))
    chains = [own.call for own in fusion_candidates(routine)] if backend.fuses_chains else []
    return list(dict.fromkeys(call.kernel for call in (*routine.calls, *chains)))
