"""Attention, norms and GELU, in the forms that exporters write."""

import math

import numpy as np
from onnx import TensorProto

from tests.suite.catalogue import case

BATCH, TOKENS = ("batch", 1, 2, 2), ("tokens", 2, 19, 40)


def heads(net, x, width, count, order=(0, 2, 1, 3), size=16):
    projected = net.Add(net.weights(count * size), net.MatMul(x, net.weights(width, count * size)))
    return net.Transpose(net.Reshape(projected, [0, 0, count, size]), perm=order)


def joined(net, x):
    return net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def spelled_out_layer_norm(net, x, width):
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[-1]), 1e-5))
    return net.Add(net.Mul(net.Div(centred, deviation), net.weights(width)), net.weights(width))


def spelled_out_gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, math.sqrt(2))), 1.0)), 0.5)


def encoder_layer(net, x, attend, norm, width=32):
    q, k, v = (heads(net, x, width, 2, order) for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)))
    x = norm(net.Add(net.Add(net.MatMul(joined(net, attend(q, k, v)), net.weights(32, width)), net.weights(width)), x))
    inner = spelled_out_gelu(net, net.Add(net.MatMul(x, net.weights(width, 48)), net.weights(48)))
    return norm(net.Add(net.Add(net.MatMul(inner, net.weights(48, width)), net.weights(width)), x))


def old_encoder(net, layers):
    """With an additive mask, a division after the matmul, and no LayerNormalization."""
    x, mask = net.input(BATCH, TOKENS, 32), net.integers(0, 2, BATCH, TOKENS)
    bias = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze(mask, axes=[1, 2]), to=TensorProto.FLOAT)), -100.0)

    def attend(q, k, v):
        return net.MatMul(net.Softmax(net.Add(net.Div(net.MatMul(q, k), 4.0), bias), axis=3), v)

    for _ in range(layers):
        x = encoder_layer(net, x, attend, lambda y: spelled_out_layer_norm(net, y, 32))
    return x


def new_encoder(net, layers):
    """As scaled_dot_product_attention is exported: scaled operands, a boolean mask, and zeros for a masked row."""
    x = net.input(BATCH, TOKENS, 32)
    mask = net.input(BATCH, TOKENS, dtype=bool, sample=lambda shape: np.arange(math.prod(shape)) < shape[1] - 1)
    square = net.Expand(net.Unsqueeze(mask, [1, 2]), net.Concat([1, 1], net.Shape(mask, start=1), [1], axis=0))

    def attend(q, k, v):
        weights = net.Softmax(net.Add(net.MatMul(net.Mul(q, 0.5), net.Mul(k, 0.5)), net.Where(square, 0.0, -np.inf)))
        return net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), v)

    for _ in range(layers):
        x = encoder_layer(net, x, attend, lambda y: net.LayerNormalization(y, net.weights(32), net.weights(32)))
    return x


def embedded_patches(net):
    patches = net.conv(net.input(BATCH, 3, 8, 8), 3, 16, 4, 4, strides=[4, 4])
    tokens = net.Transpose(net.Reshape(patches, [0, 16, 4]), perm=[0, 2, 1])
    first = net.Expand(net.weights(1, 1, 16), net.Concat(net.Shape(tokens, end=1), [1, 1], axis=0))
    return net.Add(net.Concat(first, tokens, axis=1), net.weights(1, 5, 16))


def rotated(net, x):
    low, high = net.Split(x, axis=-1, num_outputs=2, outputs=2)
    return net.Add(net.Mul(x, net.weights(16)), net.Mul(net.Concat(net.Neg(high), low, axis=-1), net.weights(16)))


@case(halves=True)
def embeddings_of_patches_and_rotations(net):
    return rotated(net, net.MatMul(net.LayerNormalization(embedded_patches(net), net.weights(16)), net.weights(16, 16)))


@case(halves=True)
def norms_of_rows_in_three_runs(net):
    return [net.LayerNormalization(net.input(BATCH, 5, width), net.weights(width)) for width in (96, 768)]


@case(opset=11, halves=True)
def encoder_in_an_old_opset(net):
    return old_encoder(net, 1)


@case(halves=True)
def encoder_with_fully_masked_rows(net):
    return new_encoder(net, 1)


@case()
def fully_masked_rows_are_nan_if_the_model_says_so(net):
    q, k, v = net.input(2, 5, 3), net.input(2, 3, 7), net.input(2, 7, 4)
    mask = net.input(5, 7, dtype=bool, sample=lambda shape: np.tri(*shape, -1))
    return [net.MatMul(net.Softmax(net.Where(mask, net.MatMul(q, k), fill)), v) for fill in (-np.inf, -3.4e38)]


@case(opset=23, halves=True)
def grouped_causal_attention_with_a_cache(net):
    new, past = ("new", 1, 3, 20), ("past", 0, 70, 130)
    q, k, v = net.input(1, 4, new, 24), net.input(1, 2, new, 24), net.input(1, 2, new, 40)
    return net.Attention(
        q, k, v, None, net.input(1, 2, past, 24), net.input(1, 2, past, 40), is_causal=1, softcap=3.0, outputs=3
    )


@case()
def attention_with_heads_in_the_batch(net):
    """The mask is added in four dimensions, and the matmuls are done in three."""
    q, k, v = net.input(6, 9, 8), net.input(6, 8, 100), net.input(6, 100, 8)
    relative = net.MatMul(net.Reshape(q, [2, 3, 9, 8]), net.weights(8, 100))
    scores = net.Add(net.Add(net.Reshape(net.MatMul(q, k), [2, 3, 9, 100]), net.input(2, 1, 1, 100)), relative)
    return net.Relu(net.MatMul(net.Reshape(net.Softmax(scores), [6, 9, 100]), v))


@case()
def attention_of_one_query_over_learned_keys(net):
    weights = net.Softmax(net.MatMul(net.input((1, 2, 3), 1, 8), net.weights(8, 5)))
    return [
        net.MatMul(weights, net.weights(5, 1)),
        net.MatMul(net.Softmax(net.MatMul(net.input(4, 1), net.input(1, 3))), net.input(3, 2)),
    ]


@case(opset=23, halves=True)
def rms_norms_and_gelus(net):
    x = net.MatMul(net.input(BATCH, 5, 16), net.weights(16, 40))
    mean_square = net.ReduceMean(net.Pow(x, 2.0), [-1])
    spelled_out = net.Mul(net.weights(40), net.Mul(x, net.Reciprocal(net.Sqrt(net.Add(mean_square, 1e-6)))))
    cubic = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return [
        spelled_out,
        net.RMSNormalization(x, net.weights(40)),
        net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(cubic), 1.0)),
    ]


@case(opset=23)
def interleaved_rotation(net):
    x = net.RMSNormalization(net.input(BATCH, 3, 5, 24), net.weights(24))
    return net.RotaryEmbedding(x, *(net.input(BATCH, 5, 12) for _ in range(2)), interleaved=1)
