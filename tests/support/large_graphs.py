"""Graphs of any number of nodes, in the forms that cost a compiler most. Each returns its outputs."""

import numpy as np

FORMS = {}


def form(function):
    FORMS[function.__name__] = function
    return function


@form
def one_elementwise_chain(net, nodes):
    x = net.input(4, 8)
    for _ in range(nodes // 2):
        x = net.Tanh(net.Add(x, net.weights(8)))
    return [x]


@form
def residual_blocks(net, nodes):
    x = net.input(("batch", 1, 2, 4), 8, 6, 6)
    for _ in range(nodes // 4):
        x = net.Tanh(net.Add(net.Relu(net.conv(x, 8, 8, 3, 3, pads=[1] * 4)), x))
    return [x]


@form
def views_of_views(net, nodes):
    x = net.input(4, 6)
    for _ in range(nodes // 2):
        x = net.Reshape(net.Transpose(x), [4, 6])
    return [x]


@form
def branches_that_are_summed(net, nodes):
    x = net.input(4, 8)
    return [net.Sum(*(net.Tanh(net.MatMul(x, net.weights(8, 8))) for _ in range(nodes // 2)))]


@form
def branches_that_are_joined(net, nodes):
    x = net.input(4, 8)
    return [net.Concat(*(net.Add(x, net.weights(8)) for _ in range(nodes)), axis=0)]


@form
def many_outputs(net, nodes):
    x = net.input(4, 8)
    return [x := net.Softmax(x) for _ in range(nodes)]


@form
def long_skips(net, nodes):
    x, kept = net.input(4, 8), []
    for _ in range(nodes // 4):
        kept.append(x := net.Tanh(net.MatMul(x, net.weights(8, 8))))
    for skip in reversed(kept):
        x = net.Add(net.Softmax(x), skip)
    return [x]


@form
def shapes_read_at_each_step(net, nodes):
    x = net.input(("batch", 1, 2, 4), ("length", 1, 3, 5), 8)
    for _ in range(nodes // 6):
        flat = net.Tanh(net.MatMul(net.Reshape(x, [-1, 8]), net.weights(8, 8)))
        x = net.Add(net.Reshape(flat, net.Shape(x)), x)
    return [x]


@form
def conditionals(net, nodes):
    x, flag = net.input(4, 8), net.in_turn(True, False, dtype=np.bool_)
    for _ in range(nodes // 5):
        then, otherwise = (net.body(lambda op=op, x=x: [op(x)]) for op in (net.Tanh, net.Neg))
        x = net.If(flag, then_branch=then, else_branch=otherwise)
    return [x]
