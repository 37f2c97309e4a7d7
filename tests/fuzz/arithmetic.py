"""Random elementwise work, reductions and control flow. All of it stays finite."""

import numpy as np
from onnx import helper

from tests.fuzz.growing import ONE, Tensor, fixed, is_fixed, layer, with_dimension

_EXACT = ("Relu", "Neg", "Abs")
_SMOOTH = ("Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "LeakyRelu", "HardSwish", "Elu", "Sin", "Softsign", "Mish")
_STEPPED = ("Floor", "Ceil", "Round", "Sign")
_TYPES = (np.float32, np.int32, np.int64, np.float16, np.float64, np.int8, np.bool_)


def is_filled(dimension):
    return min(dimension) > 0


def _spreads_to(small, shape):
    return len(small) <= len(shape) and all(
        own in (ONE, size) for own, size in zip(small[::-1], shape[::-1], strict=False)
    )


def partner(grower, tensor, *, exact=False):
    """Something that broadcasts to `tensor`: a tensor that is there, a constant or a new input."""
    source = grower.integer(0, 4)
    if source > 1:
        return (
            grower.pick(
                lambda own: _spreads_to(own.shape, tensor.shape) and (own.exact or not exact) and own != tensor,
                dtype=tensor.dtype,
            )
            or tensor
        )
    shape = tuple(
        ONE if grower.chance(2) or not (source or is_fixed(own)) else own
        for own in tensor.shape[grower.integer(0, tensor.rank) :]
    )
    if source:
        return grower.new_input(shape, tensor.dtype)
    return Tensor(grower.quarters([own[0] for own in shape]).astype(tensor.dtype), shape, tensor.dtype, exact=True)


@layer(4)
def unary(grower):
    if x := grower.pick():
        op = grower.choice(_EXACT + _SMOOTH + _STEPPED * x.exact)
        return x.but(getattr(grower.net, op)(x.name), exact=x.exact and op not in _SMOOTH)
    return None


@layer()
def of_positive_numbers(grower):
    if x := grower.pick():
        net = grower.net
        positive = net.Add(net.Abs(x.name), 0.5)
        op = grower.choice((net.Sqrt, net.Log, net.Reciprocal, lambda own: net.Exp(net.Neg(own))))
        return x.but(net.Div(x.name, positive) if grower.chance(3) else op(positive), exact=False)
    return None


@layer(5)
def binary(grower):
    if x := grower.pick(lambda own: own.dtype in (np.float32, np.float64, np.int32, np.int64), dtype=None):
        y, op = partner(grower, x), grower.choice(("Add", "Mul", "Sub", "Max", "Min"))
        operands = (y.name, x.name) if grower.chance(2) else (x.name, y.name)
        is_exact = x.exact and y.exact and (op != "Mul" or np.issubdtype(x.dtype, np.integer))
        return x.but(getattr(grower.net, op)(*operands), exact=is_exact)
    return None


@layer()
def integer_division(grower):
    if x := grower.pick(dtype=grower.choice((np.int32, np.int64))):
        op = grower.choice((grower.net.Div, grower.net.Mod))
        return x.but(op(x.name, x.dtype(grower.choice((2, 3, -2, 7)))))
    return None


@layer(2)
def select(grower):
    x = grower.pick()
    test = x and grower.pick(lambda own: own.exact and _spreads_to(own.shape, x.shape))
    if not test:
        return None
    compare = getattr(grower.net, grower.choice(("Less", "GreaterOrEqual", "Equal")))
    mask, other = compare(test.name, partner(grower, test, exact=True).name), partner(grower, x)
    chosen = x.but(grower.net.Where(mask, x.name, other.name), exact=x.exact and other.exact)
    return [test.but(mask, dtype=np.bool_), chosen] if grower.chance(3) else chosen


@layer(2)
def cast(grower):
    if x := grower.pick(lambda own: own.exact, dtype=None):
        dtype = grower.choice(_TYPES)
        name = grower.net.Clip(x.name, *np.array([-99, 99], x.dtype)) if x.dtype is not np.bool_ else x.name
        return x.but(grower.net.Cast(name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))), dtype=dtype)
    return None


@layer(3, large=8)
def reduce(grower):
    op = grower.choice(("Sum", "Mean", "Max", "Min", "L2", "LogSumExp"))
    if not (x := grower.pick(ranks=range(1, 7))):
        return None
    axes = {grower.axis(x, lambda own: op == "Sum" or is_filled(own)) for _ in range(grower.integer(1, 3))}
    if None in axes:
        return None
    keep = not grower.chance(3)
    shape = tuple(ONE if axis in axes else own for axis, own in enumerate(x.shape) if keep or axis not in axes)
    name = getattr(grower.net, f"Reduce{op}")(x.name, sorted(axes), keepdims=int(keep))
    return Tensor(name, shape, exact=x.exact and op in ("Max", "Min"))


@layer(3, large=6)
def along_a_row(grower):
    net, x = grower.net, grower.pick()
    if not x or (axis := grower.axis(x, is_filled)) is None:
        return None
    op = grower.choice(("Softmax", "LayerNormalization", "LogSoftmax", "CumSum"))
    if op == "CumSum":
        name = net.CumSum(x.name, np.int64(axis), exclusive=grower.integer(0, 1), reverse=grower.integer(0, 1))
    elif op != "LayerNormalization":
        name = getattr(net, op)(x.name, axis=axis)
    elif all(is_fixed(own) and is_filled(own) for own in x.shape[axis:]):
        row = [own[0] for own in x.shape[axis:]]
        name = net.LayerNormalization(x.name, grower.quarters(row), grower.quarters(row), axis=axis, epsilon=0.1)
    else:
        return None
    return x.but(name, exact=False)


@layer(large=0)  # The evaluator searches an element at a time.
def order(grower):
    x = grower.pick(lambda own: own.exact and all(map(is_filled, own.shape)), ranks=range(1, 7))
    if not x:
        return None
    axis = grower.axis(x)
    if grower.chance(2):
        name = grower.net.ArgMax(x.name, axis=axis, select_last_index=grower.integer(0, 1))
        return Tensor(name, with_dimension(x.shape, axis, ONE), np.int64, exact=True)
    count = grower.integer(1, min(x.shape[axis]))
    values, places = grower.net.TopK(x.name, [count], axis=axis, largest=grower.integer(0, 1), outputs=2)
    shape = with_dimension(x.shape, axis, fixed(count))
    return [x.but(values, shape=shape), x.but(places, shape=shape, dtype=np.int64)]


@layer()
def sum_of_chosen_slices(grower):
    """Its sizes on the way come from the data."""
    net, x = grower.net, grower.pick(lambda own: all(map(is_filled, own.shape)), ranks=range(1, 7))
    if not x:
        return None
    axis = grower.axis(x)
    wanted = net.Greater(grower.new_input((x.shape[axis],)).name, 0.0)
    chosen = net.Tanh(net.Compress(x.name, wanted, axis=axis))
    return Tensor(net.ReduceSum(chosen, [axis]), with_dimension(x.shape, axis, ONE))


@layer()
def branch(grower):
    if x := grower.pick():
        net, y = grower.net, partner(grower, x)
        then = net.body(lambda: [net.Add(net.Tanh(x.name), y.name)])
        otherwise = net.body(lambda: [x.name if grower.chance(2) else net.Neg(x.name)])
        return x.but(net.If(net.in_turn(True, False, dtype=bool), then_branch=then, else_branch=otherwise), exact=False)
    return None


@layer()
def loop(grower):
    if not (x := grower.pick(ranks=range(5))):
        return None
    net, y, turns = grower.net, partner(grower, x), grower.integer(1, 3)
    axis = grower.axis(x) if grower.chance(2) else None

    def step(_, going, state):
        moved = state if axis is None else net.Slice(state, [-1], [-(2**62)], [axis], [-1])
        return [going, net.Add(net.Tanh(moved), y.name), state]

    body = net.body(step, (np.int64, 0), (bool, 0), (np.float32, x.rank))
    last, every = net.Loop(np.int64(turns), np.bool_(True), x.name, body=body, outputs=2)
    return [Tensor(every, (fixed(turns), *x.shape)), Tensor(last, x.shape)]
