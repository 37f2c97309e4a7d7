"""Elementwise work, reductions, views and shape arithmetic."""

import numpy as np
from onnx import TensorProto

from tests.suite.catalogue import case

LENGTH = ("length", 1, 37, 70)


@case(opset=20)
def activations(net):
    x = net.Mul(net.input(3, LENGTH), 3.0)
    names = "Relu Sigmoid Tanh Softplus Softsign Mish Elu Selu Celu HardSigmoid HardSwish Gelu LeakyRelu"
    extra = [
        net.ThresholdedRelu(x),
        net.Gelu(x, approximate="tanh"),
        net.PRelu(x, net.weights(3, 1)),
        net.Clip(x, None, 1.0),
    ]
    return [net.Concat(*(getattr(net, name)(x) for name in names.split()), *extra, axis=0)]


@case()
def arithmetic(net):
    x, y = net.input(2, 1, LENGTH), net.input(3, 1)
    unary = [
        getattr(net, name)(net.Mul(x, y)) for name in ("Abs", "Neg", "Floor", "Ceil", "Round", "Exp", "Erf", "Sign")
    ]
    positive = net.Add(net.Abs(net.Sub(x, y)), 0.1)
    others = [
        net.Log(positive),
        net.Sqrt(positive),
        net.Reciprocal(positive),
        net.Div(x, positive),
        net.Pow(positive, y),
    ]
    many = [getattr(net, name)(x, y, 0.25) for name in ("Min", "Max", "Sum", "Mean")]
    return [net.Concat(*unary, axis=0), net.Concat(*others, *many, axis=0), net.Pow(x, 3.0), net.Pow(x, -2.0)]


@case()
def comparisons_and_logic(net):
    x, y, mask = (net.input(4, LENGTH, dtype=np.int32), net.input(LENGTH, dtype=np.int32), net.input(4, 1, dtype=bool))
    tests = [getattr(net, name)(x, y) for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")]
    logic = [net.And(tests[1], mask), net.Or(tests[0], mask), net.Not(net.Xor(tests[3], mask))]
    return [net.Concat(*tests, *logic, axis=0), net.Where(mask, x, y), net.IsNaN(net.Sqrt(net.Cast(x, to=1)))]


@case()
def integers(net):
    x, small = net.input(LENGTH, dtype=np.int64), net.input(LENGTH, dtype=np.uint8)
    large = net.Add(net.Mul(x, 2**55 + 1), 3)
    return [
        large,
        net.Div(large, -7),
        net.Abs(x),
        net.Sign(x),
        net.Max(x, 1),
        net.Mul(small, np.uint8(100)),
        net.ReduceSum(x),
    ]


@case()
def casts(net):
    x = net.Mul(net.input(LENGTH), 20.0)
    kinds = (TensorProto.INT8, TensorProto.INT64, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BOOL)
    through = [
        net.Cast(net.Cast(x, to=kind), to=TensorProto.FLOAT) for kind in (TensorProto.BFLOAT16, TensorProto.INT16)
    ]
    widened = net.CastLike(net.input(5, dtype=np.uint8), x)
    return [*(net.Cast(x, to=kind) for kind in kinds), *through, widened, net.Cast(net.input(3, dtype=bool), to=6)]


@case()
def reductions(net):
    x = net.input(3, (1, 5, 6), LENGTH)
    axes = {"Sum": [2], "Mean": [0, 2], "Max": [1], "Min": [-1], "Prod": [0], "L1": [1, 2], "L2": [2], "SumSquare": [0]}
    results = [getattr(net, f"Reduce{name}")(x, along, keepdims=len(name) % 2) for name, along in axes.items()]
    return [*results, net.ReduceMax(x, keepdims=0), net.ReduceSum(x, noop_with_empty_axes=1)]


@case(halves=True)
def softmaxes_and_norms(net):
    x = net.conv(net.input(2, 16, 3, LENGTH), 16, 24, 1, 1)
    last = net.Transpose(x, perm=[0, 2, 3, 1])
    norms = [
        net.InstanceNormalization(x, net.weights(24), net.weights(24)),
        net.LayerNormalization(last, net.weights(24), net.weights(24)),
    ]
    return [net.Softmax(x, axis=1), net.Softmax(x), net.LogSoftmax(x, axis=2), *norms]


@case()
def long_rows(net):
    x = net.input(2, (3000, 5000, 20000))
    return [net.Softmax(x), net.ReduceMean(x, [1])]


@case(opset=7)
def attributes_of_opset_7(net):
    x = net.input(2, 3, 1, LENGTH)
    return [
        net.Softmax(x),
        net.Clip(x, min=-0.5, max=0.25),
        net.Pad(x, pads=[0, 1, 0, 2, 0, 0, 1, 0], value=2.0),
        net.Slice(x, starts=[1], ends=[100], axes=[1]),
        net.Unsqueeze(net.Squeeze(x, axes=[2]), axes=[0, 3]),
        net.ReduceMean(x, axes=[1, 3]),
        *net.Split(net.Dropout(x), axis=1, split=[1, 2], outputs=2),
        net.Upsample(x, scales=[1.0, 1.0, 2.0, 2.0]),
    ]


@case()
def slices(net):
    x = net.input(5, LENGTH)
    return [
        net.Slice(x, [1, -3], [4, 2**63 - 1]),
        net.Slice(x, [-1], [-(2**63)], [1], [-2]),
        net.Slice(x, [2], [30], [1], [3]),
        net.Slice(x, [3], [1], [0]),
        net.Sub(net.Slice(x, [1], [2**62], [1]), net.Slice(x, [0], [-1], [1])),
        *net.Split(x, num_outputs=2, outputs=2),
    ]


@case()
def pads(net):
    x = net.input(4, (3, 6, 20))
    modes = [net.Pad(x, [1, 2, 3, 1], mode=mode) for mode in ("constant", "edge", "reflect", "wrap")]
    return [*modes, net.Pad(net.Exp(x), [-1, 3, 2, -2], -1.0), net.Pad(x, [2, 1], net.input(), [1])]


@case()
def gathers(net):
    x, places = net.input(6, (6, 7, 9), 20), net.input(2, (1, 3, 5), dtype=np.int64)
    constant = [net.Gather(x, -1, axis=1), net.Gather(x, [[3, -20], [0, 0]], axis=2)]
    return [net.Gather(x, places, axis=axis) for axis in range(3)] + [*constant, net.Gather(net.weights(9, 17), places)]


@case()
def reshapes_and_transposes(net):
    x = net.input((1, 2, 3), 6, LENGTH)
    folded = net.Reshape(net.Transpose(x, perm=[2, 0, 1]), [-1, 3, 2])
    return [
        folded,
        net.Reshape(net.Relu(folded), [2, -1]),
        net.Flatten(x, axis=2),
        net.Tile(x, [2, 1, 3]),
        net.Transpose(x),
    ]


@case()
def shape_arithmetic(net):
    x = net.input((1, 2, 3), 4, LENGTH)
    shape = net.Shape(x)
    length = net.Gather(shape, 2)
    merged = net.Concat(net.Unsqueeze(net.Mul(net.Gather(shape, 0), 2), [0]), [2], net.Unsqueeze(length, [0]), axis=0)
    wanted = net.Concat([-1, 1], net.Unsqueeze(length, [0]), axis=0)
    broadcast = net.Where(net.Equal(wanted, -1), [1, 1, 1], wanted)
    ramp = net.Cast(net.Range(length, 0, -1), to=1)
    return [
        shape,
        net.Size(x),
        net.Reshape(x, merged),
        net.Add(net.Expand(ramp, broadcast), net.ConstantOfShape(shape)),
        net.Div(x, net.Sqrt(net.Cast(net.ReduceProd(shape), to=1))),
        net.Identity(net.Constant(value_floats=[1.0, 2.0])),
    ]


@case()
def single_numbers(net):
    x = net.input()
    return [net.Exp(x), net.Add(x, net.input(1, 1)), net.ReduceSum(net.input(1), keepdims=0)]


@case()
def long_chain(net):
    x = net.input(LENGTH)
    for _ in range(150):
        x = net.Add(net.Mul(net.Abs(x), -0.5), 0.3)
    return x


@case(opset=24)
def swish(net):
    return net.Swish(net.input(LENGTH), alpha=1.5)
