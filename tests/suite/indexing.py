"""Scans, sorts, scatters, and results whose sizes depend on data, at sizes that take each of their paths."""

import functools

import numpy as np
from onnx import TensorProto

from tests.suite.catalogue import case


@case()
def running_sums(net):
    long, short = net.input(2, (1, 70, 1100)), net.integers(-(2**55), 2**55, (1, 3, 9), 3)
    return [net.CumSum(long, 1), net.CumSum(short, 0, exclusive=1, reverse=1)]


@case()
def places_of_extremes(net):
    x = net.integers(0, 4, (1, 3, 5), 37, dtype=np.float32)
    return [net.ArgMax(x, axis=1), net.ArgMin(x, axis=0, keepdims=0, select_last_index=1), net.Hardmax(x)]


@case()
def place_of_the_extreme_of_one_short_row(net):
    return net.ArgMax(net.Gather(net.input(9, (2, 2, 14)), net.integers(0, 9)), axis=0)


@case()
def top_k_of_few_with_ties(net):
    return net.TopK(net.integers(-3, 4, (1, 2, 3), (5, 9, 40), 2, dtype=np.float32), [4], axis=1, outputs=2)


@case()
def top_k_of_many(net):
    return net.TopK(net.integers(-500, 500, 2, (7, 900, 1500), dtype=np.float32), [7], largest=0, outputs=2)


@case()
def sort_of_wide_integers(net):
    x = net.input((1, 100, 300), dtype=np.int64, sample=lambda shape: net.rng.integers(-3, 3, shape) * (2**32 - 1) * 7)
    return net.TopK(x, net.Shape(x), outputs=2)


@case()
def top_k_with_k_from_data(net):
    return net.TopK(net.input(2, 12, dtype=np.float64), net.in_turn([3], [12], [0]), outputs=2)


@case()
def non_zero_and_what_follows(net):
    x = net.input((1, 3, 4), (1, 30, 50))
    places = net.NonZero(net.Greater(x, net.in_turn(9.0, 0.5, -9.0, dtype=np.float32)))
    chosen = net.GatherND(x, net.Transpose(places))
    return [places, net.Concat(net.Relu(net.ReduceSum(x, [1], keepdims=0)), chosen, axis=0), net.ReduceSum(chosen)]


@case()
def compress_and_unique(net):
    rows, numbers = net.integers(0, 2, (1, 6, 20), 3), net.integers(0, 9, (1, 10, 70), dtype=np.float32)
    kept = net.Compress(net.input(3, 6), net.input(5, dtype=bool), axis=1)
    return [kept, *net.Unique(numbers, sorted=0, outputs=4), *net.Unique(rows, axis=0, outputs=4)]


@case()
def scatters_that_collide(net):
    count = ("count", 1, 9, 70)
    x, places, updates = net.input(5, 19), net.integers(-5, 5, count, 19), net.input(count, 19)
    tuples, whole = net.integers(0, 3, count, 2), net.integers(-9, 9, count, dtype=np.int32)
    return [
        *(net.ScatterElements(x, places, updates, reduction=name) for name in ("add", "mul", "max")),
        net.ScatterND(np.ones((3, 3), np.int32), tuples, whole, reduction="min"),
        net.ScatterND(x, net.Slice(tuples, [0], [1], [1]), updates, reduction="add"),
    ]


def assigned(net, target, update, *ranges):
    """`target[ranges] = update(target[ranges])`, as torch exports it."""
    rank = len(ranges)
    lines = [
        net.Reshape(net.Range(*own), [-1 if at == axis else 1 for at in range(rank)]) for axis, own in enumerate(ranges)
    ]
    grid = net.Shape(functools.reduce(net.Add, lines))
    tuples = net.Concat(*(net.Unsqueeze(net.Expand(line, grid), [-1]) for line in lines), axis=-1)
    return net.ScatterND(target, tuples, update(net.GatherND(target, tuples)))


@case()
def assignments_to_slices(net):
    x = net.input((1, 2, 3), 7, 6)
    rows = 0, net.Gather(net.Shape(x), 0), 1
    x = assigned(net, x, net.Exp, rows, (1, 7, 1), (1, 5, 1))
    return assigned(net, assigned(net, x, net.Neg, rows, (2, 7, 2)), net.Tanh, rows, (4, 5, 1))


@case(halves=True)
def scatter_leaves_its_source_alone(net):
    features = net.conv(net.input((1, 2, 3), 4, 3, 3), 4, 6, 1, 1)
    places = net.input(2, 2, dtype=np.int64, sample=lambda _: [[0, 4], [-1, -5]])
    once = net.ScatterND(features, places, net.input(2, 3, 3))
    twice = net.ScatterND(once, [[0, 0]], net.input(1, 3, 3))
    return [net.Relu(features), net.conv(net.Concat(twice, features, axis=1), 12, 4, 3, 3)]


@case()
def gathers_by_tuples_and_elements(net):
    batch = ("batch", 1, 2, 3)
    x = net.input(batch, 4, 5, 2)
    return [
        net.GatherND(x, net.integers(-4, 4, batch, 3, 2), batch_dims=1),
        net.GatherElements(x, net.integers(-5, 5, batch, 3, 7, 2, dtype=np.int32), axis=2),
        net.OneHot(net.integers(-6, 6, batch, 2), 5, [0.5, 2.0], axis=1),
        net.ReverseSequence(x, net.integers(1, 5, batch), batch_axis=0, time_axis=1),
        net.Trilu(x, net.in_turn(-1, 1)),
    ]


@case()
def slices_by_data(net):
    x = net.input((3, 6, 9), 4)
    starts, ends = net.in_turn([1], [-2], [2**40], [0]), net.in_turn([3], [2**62], [1], [-(2**50)])
    return [net.Slice(x, starts, ends), net.Relu(net.Slice(x, ends, starts, [0], [-2]))]


@case()
def shape_inputs(net):
    size, count = net.in_turn([5, 3], [1, 8], [7, 7]), net.in_turn(4, 0, 9)
    net.bounds = {size: [(1, 1), (4, 4), (8, 8)], count: 9}
    resized = net.Resize(net.input(1, 2, 3, 4), None, None, size, axes=[2, 3], mode="linear")
    return [resized, net.Range(0, count, 1), net.ConstantOfShape(net.Mul(size, [1, 2]))]


@case()
def sizes_from_data(net):
    """The first has the user's bound; the second's follows from the model."""
    durations = net.integers(0, 4, (1, 3, 5), dtype=np.float32)
    length = net.Cast(net.ReduceSum(durations, keepdims=0), to=TensorProto.INT64)
    net.bounds = {length: 15}
    positive = net.ReduceSum(net.Cast(net.Greater(durations, 0.0), to=TensorProto.INT64))
    shape = net.Concat(net.Shape(durations), positive, axis=0)
    return [net.Cast(net.Range(0, length, 1), to=TensorProto.FLOAT), net.Expand(net.Unsqueeze(durations, [1]), shape)]


@case()
def empty_tensors(net):
    x = net.input((0, 2, 3), 4)
    return [
        net.CumSum(x, 0),
        net.NonZero(x),
        *net.TopK(x, [2], outputs=2),
        net.MatMul(net.Transpose(x), x),
        net.Softmax(net.Concat(x, net.Gather(net.input(3, 4), net.integers(0, 3, (0, 0, 2))), axis=0)),
    ]
