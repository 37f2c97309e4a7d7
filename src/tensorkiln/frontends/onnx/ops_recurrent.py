"""ONNX's RNN, GRU and LSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.geometry import Floats
from tensorkiln.frontends.onnx.ops_elementwise import activation_named
from tensorkiln.frontends.onnx.registry import lowers, with_attributes_of
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, recurrent, views
from tensorkiln.ir.ops.recurrent import Activation, Cell, Weights

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_OPERATORS = "Affine Elu HardSigmoid LeakyRelu Relu ScaledTanh Sigmoid Softplus Softsign Tanh ThresholdedRelu"


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[functools.partial[Value]]:
    """Each takes the next alpha and beta, if it has such a parameter."""
    known = {name.lower(): activation_named(name) for name in _OPERATORS.split()}
    supplies = {"alpha": list(alphas), "beta": list(betas)}
    result: list[functools.partial[Value]] = []
    for name in names:
        if name.lower() not in known:
            raise ModelError(f"activation {name!r} is not supported")
        function = known[name.lower()]
        taken = {key: supplies[key].pop(0) for key in function.__kwdefaults__ or () if supplies[key]}
        result.append(functools.partial(function, **taken))
    return result


@dataclass(frozen=True)
class _Kind:
    gates: int
    activations: tuple[str, ...]
    cell: Callable[[Weights, Sequence[Activation]], Cell]


def _lower(
    kind: _Kind,
    data: Value,
    matrices: tuple[Value, Value],
    biases: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    if direction not in _DIRECTIONS:
        raise ModelError(f"direction {direction!r} is not one of {', '.join(_DIRECTIONS)}")
    if any(value.rank != 3 for value in (data, *matrices)):
        raise ModelError("the input and the weights must have 3 dimensions")
    count, each = _DIRECTIONS[direction], len(kind.activations)
    named = _activations(activations or kind.activations * count, activation_alpha, activation_beta)
    if len(named) < count * each:
        raise ModelError(f"it needs {count * each} activations, not {len(named)}")
    functions = [_by_direction(named[at], named[at + (count - 1) * each]) for at in range(each)]
    if clip is not None:
        # The activation of an LSTM's memory, the third, is not clipped.
        functions = [item if at == 2 else _clipped(item, clip) for at, item in enumerate(functions)]

    def time_first(value: Value) -> Value:
        return views.move_axis(value, 1, 0) if layout else value

    data, width = time_first(data), hidden_size or matrices[1].shape[2]
    zero, columns = core.constant(0, data.dtype), kind.gates * width
    inputs, states = (
        views.move_axis(views.broadcast_to(matrix, (count, columns, depth)), 1, 2)
        for matrix, depth in zip(matrices, (data.shape[2], width), strict=True)
    )
    biases = views.reshape(views.broadcast_to(biases or zero, (count, 2 * columns)), (count, 2, 1, columns))
    starts = [views.broadcast_to(time_first(item) if item else zero, (count, data.shape[1], width)) for item in initial]
    weights = Weights(inputs, states, views.select(biases, 1, 0), views.select(biases, 1, 1))
    cell = kind.cell(weights, functions)
    *last, outputs = recurrent.unroll(cell, weights, data, starts, lengths, backward=direction == "reverse")
    return [views.move_axis(outputs, 2, 0) if layout else outputs, *map(time_first, last)]


def _by_direction(first: functools.partial[Value], second: functools.partial[Value]) -> Activation:
    if (first.func, first.keywords) == (second.func, second.keywords):
        return first
    return lambda data: op.where(op.equal(core.positions(data.shape, 0), 0), first(data), second(data))


def _clipped(activation: Activation, limit: float) -> Activation:
    return lambda data: activation(op.clip(data, -limit, limit))


@lowers("RNN")
@with_attributes_of(_lower)
def lower_rnn(
    data: Value,
    inputs: Value,
    states: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **shared: Any,
) -> list[Value]:
    kind = _Kind(1, ("Tanh",), recurrent.simple_cell)
    return _lower(kind, data, (inputs, states), biases, lengths, [hidden], **shared)


@lowers("GRU")
@with_attributes_of(_lower)
def lower_gru(
    data: Value,
    inputs: Value,
    states: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> list[Value]:
    cell = functools.partial(recurrent.gated_cell, linear_before_reset=bool(linear_before_reset))
    return _lower(_Kind(3, ("Sigmoid", "Tanh"), cell), data, (inputs, states), biases, lengths, [hidden], **shared)


@lowers("LSTM")
@with_attributes_of(_lower)
def lower_lstm(
    data: Value,
    inputs: Value,
    states: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> list[Value]:
    def cell(weights: Weights, functions: Sequence[Activation]) -> Cell:
        directions, width, _ = weights.state.shape
        own = peepholes and views.unsqueeze(views.broadcast_to(peepholes, (directions, 3 * width)), [1])
        return recurrent.memory_cell(weights, functions, own, coupled=bool(input_forget))

    kind = _Kind(4, ("Sigmoid", "Tanh", "Tanh"), cell)
    return _lower(kind, data, (inputs, states), biases, lengths, [hidden, memory], **shared)
