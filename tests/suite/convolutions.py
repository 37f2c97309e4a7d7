"""Convolutions and matmuls, and what fuses with them."""

import numpy as np

from tests.suite.catalogue import case

BATCH = ("batch", 1, 2, 3)


@case(halves=True)
def residual_block(net):
    x = net.Relu(net.batch_norm(net.conv(net.input(BATCH, 3, 17, 15), 3, 32, 7, 7, strides=[2, 2], pads=[3] * 4), 32))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.Relu(net.conv(net.Relu(net.conv(x, 32, 16, 1, 1)), 16, 48, 3, 3, pads=[1] * 4))
    y = net.Relu(net.Add(y, net.conv(x, 32, 48, 1, 1)))
    return net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.weights(10, 48), net.weights(10), transB=1)


@case(halves=True)
def inverted_bottleneck_with_squeeze_and_excite(net):
    x = net.conv(net.input(BATCH, 16, (5, 8, 9), (4, 9, 10)), 16, 24, 1, 1)
    y = net.HardSwish(net.conv(net.Clip(x, 0.0, 6.0), 24, 24, 5, 5, group=24, pads=[2] * 4))
    gate = net.HardSigmoid(net.conv(net.Relu(net.conv(net.GlobalAveragePool(y), 24, 6, 1, 1)), 6, 24, 1, 1))
    return net.Add(net.conv(net.Mul(y, gate), 24, 24, 1, 1), x)


@case(halves=True)
def pruned_block(net):
    x = net.conv(net.input(BATCH, 16, 6, 5), 16, 19, 1, 1)
    y = net.conv(net.Sigmoid(net.conv(x, 19, 27, 3, 3, pads=[1] * 4)), 27, 27, 3, 3, group=27, pads=[1] * 4)
    return x, net.conv(net.Concat(x, net.Relu(net.Add(net.conv(y, 27, 19, 1, 1), x)), axis=1), 38, 7, 1, 1)


@case(halves=True)
def u_net(net):
    top = net.LeakyRelu(net.conv(net.input(1, 1, (4, 8, 12), (6, 8, 10)), 1, 16, 3, 3, pads=[1] * 4))
    bottom = net.conv(net.AveragePool(top, kernel_shape=[2, 2], strides=[2, 2]), 16, 32, 3, 3, pads=[1] * 4)
    bottom = net.Mul(bottom, net.Sigmoid(bottom))
    up = net.Relu(net.batch_norm(net.deconv(bottom, 32, 16, 4, 4, strides=[2, 2], pads=[1] * 4), 16))
    joined = net.Concat(top, up, net.Resize(bottom, None, [1.0, 1.0, 2.0, 2.0]), axis=1)
    return net.Softmax(net.conv(joined, 64, 3, 1, 1), axis=1)


@case(halves=True)
def deep_and_narrow(net):
    return net.Tanh(net.conv(net.input(1, 256, 3, 3), 256, 40, 3, 3, pads=[1] * 4))


@case()
def dense_block(net):
    x = net.conv(net.input(2, 3, 5, 6), 3, 16, 1, 1)
    for channels in (16, 20, 24):
        x = net.Concat(x, net.conv(net.Relu(net.batch_norm(x, channels)), channels, 4, 3, 3, pads=[1] * 4), axis=1)
    return x


@case(halves=True)
def growing_concatenations(net):
    first = net.conv(net.input(BATCH, 16, 3, (2, 4, 5)), 16, 24, 1, 1)
    parts = net.Split(first, [8, 16], axis=1, outputs=2)
    for channels, bend in ((24, net.Relu), (32, net.HardSigmoid)):
        parts.append(net.conv(bend(net.batch_norm(net.Concat(*parts, axis=1), channels)), channels, 8, 1, 1))
    heads = [net.Reshape(net.conv(part, 8, 4, 1, 1), [0, 4, -1]) for part in parts[-2:]]
    return [net.conv(net.Concat(*parts, axis=1), 40, 8, 1, 1), net.Sigmoid(net.Concat(*heads, axis=2))]


@case(halves=True)
def pointwise_convolutions_beside_resampling(net):
    top = net.conv(net.input(BATCH, 16, (2, 4, 6), 6), 16, 24, 1, 1)
    low = net.AveragePool(net.Conv(net.Relu(top), net.weights(16, 24, 1, 1)), kernel_shape=[2, 2], strides=[2, 2])
    spread = net.Expand(net.GlobalMaxPool(top), net.Shape(top))
    return net.conv(net.Concat(top, net.Resize(low, None, [1.0, 1.0, 2.0, 2.0]), spread, axis=1), 64, 8, 1, 1)


@case()
def reductions_of_a_concatenated_output(net):
    joined = net.Concat(net.conv(net.input(2, 3, 9), 3, 7, 3), net.input(2, 7, 3), axis=2)
    return [joined, net.ReduceLogSumExp(joined, [1, 2])]


@case()
def conv_1d(net):
    x = net.input(BATCH, 18, (11, 20, 40))
    return [net.conv(x, 18, 7, 5, strides=[2], pads=[3, 1]), net.conv(x, 18, 6, 3, dilations=[4], group=3)]


@case(halves=True)
def conv_3d(net):
    x = net.conv(net.input(2, 2, (3, 4, 5), 5, 6), 2, 16, 3, 2, 3, strides=[1, 2, 1], pads=[1, 0, 2, 0, 1, 1])
    return [net.conv(x, 16, 5, 2, 2, 2, dilations=[1, 2, 2]), net.conv(x, 16, 16, 3, 3, 3, group=16, pads=[1] * 6)]


@case()
def conv_paddings(net):
    x = net.input(1, 17, (4, 7, 10), (3, 8, 9))
    modes = [net.conv(x, 17, 5, 4, 3, strides=[3, 2], auto_pad=mode) for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    return [*modes, net.conv(x, 17, 3, 1, 1, pads=[2, 0, 0, 3])]


@case()
def conv_of_explicit_pads(net):
    x = net.conv(net.input(1, 4, 6, 5), 4, 16, 1, 1)
    pads = [0, 0, 1, 2, 0, 0, 2, 1]
    padded = [net.Pad(x, pads, mode=mode) for mode in ("constant", "reflect", "edge")] + [net.Pad(x, pads, 1.5)]
    return [net.conv(item, 16, 8, 3, 3) for item in padded] + [net.conv(net.Pad(x, [0, 2, 0, 0] * 2), 20, 4, 1, 1)]


@case(halves=True)
def grouped_conv(net):
    x = net.conv(net.input(BATCH, 32, 6, 5), 32, 48, 3, 3, group=2, pads=[1] * 4)
    return [net.conv(x, 48, 12, 3, 2, group=12, dilations=[2, 1]), net.conv(x, 48, 96, 3, 3, group=48, strides=[2, 2])]


@case()
def depthwise_on_an_input(net):
    x = net.input(2, 5, 9, (7, 18, 21))
    return [net.conv(x, 5, 5, 3, 3, group=5, dilations=[2, 2], pads=[2] * 4), net.conv(x, 5, 15, 7, 7, group=5)]


@case()
def few_channels(net):
    x = net.input(BATCH, 3, 12, (8, 12, 13))
    patches = net.conv(x, 3, 8, 4, 4, strides=[4, 4])
    return [
        patches,
        net.conv(x, 3, 24, 3, 7, strides=[3, 7], pads=[0, 1, 0, 1]),
        net.conv(x, 3, 1, 3, 3, dilations=[2, 2]),
        net.conv(x, 3, 9, 2, 5, strides=[1, 3], pads=[0, 1, 1, 0]),
    ]


@case()
def one_channel(net):
    x = net.input(1, 1, 7, 9)
    return [
        net.conv(x, 1, 4, 2, 3, dilations=[2, 2], pads=[1] * 4),
        net.conv(x, 1, 3, 3, 2, dilations=[1, 3]),
        net.conv(x, 1, 2, 1, 1),
    ]


@case()
def weights_as_inputs(net):
    x, weights = net.input(2, 20, 5, 4), net.input(20, 10, 3, 2)
    return [net.Conv(x, weights, net.input(20), group=2), net.ConvTranspose(x, weights, strides=[2, 3])]


@case()
def deconv_1d(net):
    x = net.input(BATCH, 6, (1, 5, 9))
    return [
        net.deconv(x, 6, 4, 3, strides=[5]),
        net.deconv(x, 6, 9, 4, strides=[2], dilations=[3], group=3, pads=[2, 1]),
    ]


@case(halves=True)
def deconv_2d(net):
    x = net.input(BATCH, 16, (2, 3, 5), 4)
    padded = net.deconv(x, 16, 16, 3, 3, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    return [net.Sigmoid(net.deconv(net.Relu(padded), 16, 1, 2, 2, strides=[2, 2])), net.deconv(x, 16, 5, 3, 2)]


@case()
def deconv_3d(net):
    x = net.input(1, 4, 3, 2, (2, 3, 4))
    return net.deconv(x, 4, 6, 3, 2, 4, strides=[2, 1, 3], pads=[1, 0, 3, 0, 1, 2], output_padding=[1, 0, 2], group=2)


@case()
def deconv_paddings(net):
    x = net.input(1, 4, 3, 4)
    modes = [net.deconv(x, 4, 2, 3, 4, strides=[2, 3], auto_pad=mode) for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    shaped = [net.deconv(x, 4, 2, 3, 3, strides=[3, 2], output_shape=shape) for shape in ([8, 6], [10, 10])]
    return [*modes, *shaped, net.deconv(x, 4, 4, 4, 4, strides=[2, 2], pads=[1] * 4, group=4)]


@case()
def pixel_shuffle(net):
    x = net.input(BATCH, 16, 3, (2, 4, 5))
    shuffled = [net.DepthToSpace(net.conv(x, 16, 32, 1, 1), blocksize=2, mode=mode) for mode in ("DCR", "CRD")]
    return [net.Relu(shuffled[0]), net.conv(net.SpaceToDepth(shuffled[1], blocksize=2), 32, 4, 1, 1)]


@case()
def channel_shuffle_and_split(net):
    x = net.conv(net.input(2, 16, 3, 4), 16, 48, 1, 1)
    shuffled = net.Reshape(net.Transpose(net.Reshape(x, [2, 2, 24, 3, 4]), perm=[0, 2, 1, 3, 4]), [2, 48, 3, 4])
    first, second = net.Split(shuffled, [17, 31], axis=1, outputs=2)
    return net.Concat(first, net.conv(second, 31, 9, 3, 3, pads=[1] * 4), axis=1)


@case()
def detection_head(net):
    x = net.input(BATCH, 16, (2, 4, 6), 4)
    levels = [net.Reshape(net.conv(x, 16, 7, 1, 1, strides=[stride] * 2), [0, 7, -1]) for stride in (1, 2)]
    boxes, scores = net.Split(net.Concat(*levels, axis=2), [4, 3], axis=1, outputs=2)
    return net.Transpose(net.Concat(net.Mul(boxes, 32.0), net.Sigmoid(scores), axis=1), perm=[0, 2, 1])


@case()
def shared_results(net):
    x = net.input(1, 16, 4, 4)
    y = net.conv(x, 16, 16, 1, 1)
    z = net.batch_norm(y, 16)
    return [y, net.Identity(y), net.Concat(z, z, x, axis=0), net.conv(z, 16, 2, 3, 3), net.Identity(x)]


@case(halves=True)
def dense_layers(net):
    x = net.Relu(net.Add(net.MatMul(net.input(BATCH, (1, 5, 7), 40), net.weights(70, 40).T), net.weights(70)))
    return net.Mul(net.MatMul(x, net.weights(33, 70).T), net.weights(33))


@case()
def flatten_into_dense(net):
    x = net.Flatten(net.Relu(net.conv(net.input(BATCH, 2, 6, 6), 2, 8, 3, 3)))
    return net.Gemm(x, net.weights(128, 10), net.weights(1, 10), alpha=0.5, beta=2.0)


@case(halves=True)
def gemms_of_inputs(net):
    rows, depth, columns = ("rows", 1, 9, 20), ("depth", 1, 17, 40), ("columns", 1, 18, 35)
    left, right = net.input(2, 1, rows, depth), net.input(3, depth, columns)
    return [net.MatMul(left, right), net.MatMul(left, net.Transpose(left, perm=[0, 1, 3, 2]))]


@case()
def gemm_transposes_and_vectors(net):
    left, right, vector = net.input(7, 5), net.input(6, 7), net.input(7)
    both = net.Gemm(left, right, net.input(5, 1), transA=1, transB=1)
    return [
        both,
        net.MatMul(vector, left),
        net.MatMul(right, vector),
        net.MatMul(vector, vector),
        net.MatMul(net.weights(3, 7), left),
    ]


@case()
def gemms_of_other_types(net):
    whole = net.MatMul(net.input(2, 3, 4, dtype=np.int64), np.arange(20).reshape(4, 5) << 40)
    double = net.MatMul(net.input(3, 9, dtype=np.float64), net.weights(9, 2, dtype=np.float64))
    half = net.Conv(net.input(1, 16, 4, 4, dtype=np.float16), net.weights(8, 16, 3, 3, dtype=np.float16))
    return [whole, double, net.Relu(half)]


@case()
def empty_batch(net):
    x = net.Relu(net.conv(net.input((0, 2, 3), 16, 4, 4), 16, 16, 3, 3))
    return net.Gemm(net.Flatten(x, axis=1), net.weights(64, 3))
