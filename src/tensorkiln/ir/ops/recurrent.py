"""Recurrent layers: a cell, stepped through time in a loop. Both directions take each step together, as a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, loops, views
from tensorkiln.ir.sizes import Size

Activation: TypeAlias = Callable[[Value], Value]
Cell: TypeAlias = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From one step's projected input and the states, to the next states. The first of those is the output."""


@dataclass(frozen=True)
class Weights:
    """Each is [directions, rows, columns]. The matrices multiply from the right, and columns run over the gates."""

    input: Value
    state: Value
    input_bias: Value
    state_bias: Value


def gates(joined: Value, count: int) -> list[Value]:
    width = sizes.floor_divide(joined.shape[-1], count)
    return [views.narrow(joined, -1, place * width, width) for place in range(count)]


def _both_parts(projected: Value, hidden: Value, weights: Weights) -> Value:
    return op.add(op.add(linear.matmul(hidden, weights.state), weights.state_bias), projected)


def simple_cell(weights: Weights, activations: Sequence[Activation]) -> Cell:
    return lambda projected, states: [activations[0](_both_parts(projected, states[0], weights))]


def gated_cell(weights: Weights, activations: Sequence[Activation], *, linear_before_reset: bool) -> Cell:
    """A GRU, with its gates in the order update, reset, candidate."""
    gate, squash = activations
    width = weights.state.shape[1]
    shared = 3 * width if linear_before_reset else 2 * width
    matrix, bias = (views.narrow(item, -1, 0, shared) for item in (weights.state, weights.state_bias))
    last_matrix, last_bias = (gates(item, 3)[2] for item in (weights.state, weights.state_bias))

    def step(projected: Value, states: Sequence[Value]) -> list[Value]:
        (hidden,), given = states, gates(projected, 3)
        own = gates(op.add(linear.matmul(hidden, matrix), bias), 3 if linear_before_reset else 2)
        update, reset = (gate(op.add(given[place], own[place])) for place in range(2))
        if linear_before_reset:
            remembered = op.multiply(reset, own[2])
        else:
            remembered = op.add(linear.matmul(op.multiply(reset, hidden), last_matrix), last_bias)
        candidate = squash(op.add(given[2], remembered))
        return [op.add(op.multiply(op.subtract(1, update), candidate), op.multiply(update, hidden))]

    return step


def memory_cell(weights: Weights, activations: Sequence[Activation], peepholes: Value | None, *, coupled: bool) -> Cell:
    """An LSTM, with its gates in the order input, output, forget, candidate. If `coupled`, forget is 1 - input."""
    gate, squash, emit = activations

    def step(projected: Value, states: Sequence[Value]) -> list[Value]:
        hidden, memory = states
        preactivations = gates(_both_parts(projected, hidden, weights), 4)

        def opened(place: int, seen: Value) -> Value:
            if peepholes is None:
                return gate(preactivations[place])
            return gate(op.add(preactivations[place], op.multiply(gates(peepholes, 3)[place], seen)))

        admit = opened(0, memory)
        retain = op.subtract(1, admit) if coupled else opened(2, memory)
        memory = op.add(op.multiply(retain, memory), op.multiply(admit, squash(preactivations[3])))
        return [op.multiply(opened(1, memory), emit(memory)), memory]

    return step


def unroll(
    cell: Cell, weights: Weights, inputs: Value, initial: Sequence[Value], lengths: Value | None, *, backward: bool
) -> list[Value]:
    """For inputs [time, batch, features]: the last states [directions, batch, width], and then every step's output.

    `backward` says which way the first direction goes; a second goes the other way. Beyond its length, a sequence
    keeps its states and gives zeros. The last states of an empty one are zeros too.
    """
    (count, batch, features), (directions, _, columns) = inputs.shape, weights.input.shape
    matrix, bias = (
        views.reshape(views.move_axis(item, 0, 1), (rows, directions * columns))
        for item, rows in ((weights.input, features), (weights.input_bias, 1))
    )
    projected = views.reshape(op.add(linear.matmul(inputs, matrix), bias), (count, batch, directions, columns))
    lengths = lengths and views.unsqueeze(indexing.checked(lengths, count + 1, "a sequence's length"), [1])

    def time_of(number: Size, direction: Size) -> Size:
        return number + (1 - direction if backward else direction) * (count - 1 - 2 * number)

    def step(number: Size, states: list[Value]) -> loops.Iteration:
        direction, row, column = axes_of(shape := (directions, batch, columns))
        following = cell(views.reindex(projected, shape, (time_of(number, direction), row, direction, column)), states)
        if lengths is None:
            return loops.Iteration(following, following[:1])
        running = op.less(op.cast(core.iota(time_of(number, direction), (directions, 1, 1)), lengths.dtype), lengths)
        kept = [op.where(running, new, old) for new, old in zip(following, states, strict=True)]
        return loops.Iteration(kept, [op.where(running, kept[0], 0)])

    *last, outputs = loops.loop(count, initial, step)
    if lengths is not None:
        last = [op.where(op.less(0, lengths), state, 0) for state in last]
    outputs = views.relabel(outputs, (count, *outputs.shape[1:]))
    number, direction, *others = outputs.axes
    index = (time_of(number, direction), direction, *others)
    return [*last, views.reindex(outputs, outputs.shape, index, inverse=index)]
