"""Branches, loops, recurrent layers and sequences."""

import numpy as np
from onnx import TensorProto, helper

from tests.suite.catalogue import case

COUNTER, FLAG = (np.int64, 0), (bool, 0)


def branch(net, condition, then, otherwise, outputs=1):
    return net.If(condition, then_branch=net.body(then), else_branch=net.body(otherwise), outputs=outputs)


@case(halves=True)
def branches_on_data(net):
    x = net.conv(net.input((1, 2, 3), 4, 6, 6), 4, 8, 1, 1)
    outer, inner = net.in_turn(True, True, False, dtype=bool), net.in_turn(True, False, False, dtype=bool)

    def nested():
        return [branch(net, inner, lambda: [net.conv(x, 8, 8, 3, 3)], lambda: [net.Relu(x)]), x]

    one, other = branch(net, outer, nested, lambda: [net.MaxPool(x, kernel_shape=[2, 2]), net.Neg(x)], outputs=2)
    return [net.conv(one, 8, 3, 1, 1), net.Add(other, x)]


@case()
def branches_on_shapes(net):
    """Each branch only fits the sizes that it is taken for."""
    x = net.input((2, 3, 6))
    is_even = net.Equal(net.Mod(net.Size(x), 2), 0)
    pairs = branch(net, is_even, lambda: [net.Reshape(x, [-1, 2])], lambda: [net.Reshape(x, [-1, 3])])
    shape = branch(net, is_even, lambda: [np.array([1, 2])], lambda: [np.array([2, 1])])
    return [net.ReduceSum(pairs, [1]), net.Tile(pairs, shape)]


@case()
def sizes_from_float_arithmetic(net):
    x, like = net.input(1, 2, (3, 10, 23)), net.input(1, 2, (2, 7, 30))
    old, new = (net.Cast(net.Shape(own), to=TensorProto.FLOAT) for own in (x, like))
    resized = net.Resize(x, None, net.Div(new, old), mode="linear")
    sides = net.Ceil(net.Sqrt(net.Add(net.Mul(old, new), -0.3)))
    return [resized, net.Tile(x, net.Cast(sides, to=TensorProto.INT64))]


@case()
def counted_loop_that_swaps_its_state(net):
    x = net.input((1, 4, 7), 5)

    def step(number, proceed, one, other):
        row = net.Gather(x, number)
        return [proceed, other, net.Tanh(net.Add(net.MatMul(one, net.weights(5, 5)), row)), net.Mul(one, row), number]

    body = net.body(step, COUNTER, FLAG, np.float32, np.float32)
    start = net.Relu(net.input(5))
    return [*net.Loop(net.Gather(net.Shape(x), 0), True, start, start, body=body, outputs=4), net.Neg(start)]


@case()
def while_loop(net):
    limit = net.in_turn(3.0, 0.0, 70.0, dtype=np.float32)

    def step(_number, _proceed, x):
        grown = net.Mul(x, 1.5)
        return [net.Less(net.ReduceMax(grown, keepdims=0), limit), grown]

    start = net.input(3, sample=lambda shape: net.rng.uniform(0.5, 1, shape))
    last = net.Loop(None, net.Less(0.5, limit), start, body=net.body(step, COUNTER, FLAG, np.float32))

    def emit(number, proceed, x):
        return [*step(number, proceed, x), net.Neg(x)]

    net.bounds = {"stacking": 20}
    return [
        last,
        *net.Loop(None, True, start, body=net.body(emit, COUNTER, FLAG, np.float32), outputs=2, name="stacking"),
    ]


@case()
def loop_whose_state_grows(net):
    def step(_number, proceed, tokens):
        following = net.Mod(net.ReduceSum(tokens, [1]), 7)
        return [proceed, net.Concat(tokens, following, axis=1)]

    trips = net.in_turn(0, 2, 6)
    net.bounds = {trips: 6}
    return net.Loop(trips, True, net.integers(0, 7, 2, (1, 2, 3)), body=net.body(step, COUNTER, FLAG, np.int64))


@case()
def loop_whose_state_starts_empty_and_is_dropped(net):
    def step(_number, proceed, x, seen):
        new = net.Softmax(net.MatMul(net.Softmax(x), net.weights(16, 16)))
        return [proceed, net.Add(new, net.ReduceSum(seen, [0])), net.Concat(seen, new, axis=0)]

    body = net.body(step, COUNTER, FLAG, np.float32, np.float32)
    return net.Loop(3, True, net.input(4, 16), np.zeros((0, 16), np.float32), body=body, outputs=2)[0]


@case()
def nested_loops_with_a_branch(net):
    x = net.Exp(net.input(4))

    def inner(number, proceed, total):
        odd = net.Equal(net.Mod(number, 2), 1)
        return [proceed, branch(net, odd, lambda: [net.Add(total, x)], lambda: [net.Mul(total, 0.5)])]

    def outer(number, proceed, total):
        after = net.Loop(net.Add(number, 1), True, total, body=net.body(inner, COUNTER, FLAG, np.float32))
        return [proceed, after, net.Sub(after, total)]

    return net.Loop(4, True, x, body=net.body(outer, COUNTER, FLAG, np.float32), outputs=2)


@case()
def scan_in_both_directions(net):
    length = ("length", 1, 3, 6)
    body = net.body(lambda total, one, other: [net.Add(total, net.Mul(one, other)), total], *[(np.float32, 1)] * 3)
    settings = {
        "scan_input_axes": [1, 0],
        "scan_input_directions": [0, 1],
        "scan_output_axes": [1],
        "scan_output_directions": [1],
    }
    return net.Scan(
        net.input(3), net.input(3, length), net.input(length, 3), body=body, num_scan_inputs=2, outputs=2, **settings
    )


def recurrent_operands(net, gates, directions):
    batch = ("batch", 1, 2, 3)
    x, lengths = (
        net.input((2, 3, 5), batch, 6),
        net.input(batch, dtype=np.int32, sample=lambda shape: [2, 0, 1][: shape[0]]),
    )
    weights = [
        net.weights(directions, gates * 4, 6),
        net.weights(directions, gates * 4, 4),
        net.weights(directions, gates * 8),
    ]
    return x, *weights, lengths, net.input(directions, batch, 4)


@case(halves=True)
def bidirectional_lstm(net):
    operands = recurrent_operands(net, 4, 2)
    return net.LSTM(
        *operands, operands[-1], net.weights(2, 12), hidden_size=4, direction="bidirectional", clip=1.5, outputs=3
    )


@case()
def grus_and_rnns(net):
    x, *weights, lengths, start = recurrent_operands(net, 3, 1)
    simple = net.weights(1, 4, 6), net.weights(1, 4, 4)
    return [
        *net.GRU(x, *weights, lengths, start, hidden_size=4, direction="reverse", outputs=2),
        net.GRU(x, *weights, hidden_size=4, linear_before_reset=1),
        net.RNN(x, *simple, hidden_size=4, activations=["LeakyRelu"], activation_alpha=[0.3]),
    ]


@case()
def sequences_and_optionals(net):
    x = net.input(5, (1, 2, 3))
    parts = net.SequenceErase(net.SequenceInsert(net.SplitToSequence(x, 2), net.Neg(x), 1), 0)
    grown = net.SequenceInsert(net.SequenceEmpty(), net.OptionalGetElement(net.Optional(x)))
    picked = net.SequenceAt(net.SequenceConstruct(x, net.Abs(x)), net.in_turn(1, 0, -1))
    return [
        net.ConcatFromSequence(parts, axis=0),
        net.SequenceLength(parts),
        net.ConcatFromSequence(grown, axis=1, new_axis=1),
        net.Cast(net.OptionalHasElement(net.Optional(x)), to=TensorProto.INT32),
        picked,
    ]


@case()
def loops_whose_totals_start_as_one_number(net):
    x = net.input((1, 3, 5), 4)

    def step(number, proceed, scalar, single):
        row = net.Slice(x, net.Unsqueeze(number, [0]), net.Unsqueeze(net.Add(number, 1), [0]))
        return [proceed, net.Add(scalar, net.Gather(x, number)), net.Add(single, net.Gather(x, number)), row]

    def step_of_one(_number, proceed, single):
        return [proceed, net.Add(single, net.ReduceSum(x, [0], keepdims=0))]

    trips, one = net.Gather(net.Shape(x), 0), np.zeros(1, np.float32)
    both = net.Loop(trips, True, 0.5, one, body=net.body(step, COUNTER, FLAG, np.float32, np.float32), outputs=3)
    return [*both, net.Loop(trips, True, one, body=net.body(step_of_one, COUNTER, FLAG, np.float32))]


@case()
def loop_whose_state_doubles(net):
    body = net.body(lambda _, proceed, x: [proceed, net.Concat(x, net.Neg(x), axis=0)], COUNTER, FLAG, np.float32)
    trips = net.Cast(net.Mul(net.Clip(net.in_turn(9.0, 2.0, dtype=np.float32), 0.0, 7.0), 5 / 7), to=TensorProto.INT64)
    return net.Loop(trips, True, net.input(2), body=body)


@case()
def loop_that_appends_to_a_sequence(net):
    x = net.input((1, 3, 5), 2, 3)

    def step(number, proceed, parts, total):
        total = net.Add(total, net.Gather(x, number))
        return [proceed, net.SequenceInsert(net.SequenceInsert(parts, total), net.Neg(total)), total]

    body, start = net.body(step, COUNTER, FLAG, np.float32, np.float32), net.input(2, 3)
    body.input[2].type.CopyFrom(helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None)))
    parts, _ = net.Loop(net.Gather(net.Shape(x), 0), True, net.SequenceConstruct(start), start, body=body, outputs=2)
    joined = [net.ConcatFromSequence(parts, axis=-1, new_axis=new) for new in (0, 1)]
    return [*joined, net.SequenceLength(parts), net.SequenceAt(parts, -2)]


@case()
def slice_to_an_end_that_a_shape_chooses(net):
    x = net.input((2, 3, 4))
    return net.Slice(x, [0], net.Where(net.Equal(net.Shape(x), 3), [2**63 - 1], [-1]))
