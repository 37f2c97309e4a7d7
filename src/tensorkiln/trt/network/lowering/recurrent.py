"""Version 8's stacked recurrent layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.fold import sketching
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core, views
from tensorkiln.trt.network.lowering.common import in_one_batch, lowers, onnx_op, shaped

GATES = {
    "RELU": ("INPUT",),
    "TANH": ("INPUT",),
    "LSTM": ("INPUT", "OUTPUT", "FORGET", "CELL"),
    "GRU": ("UPDATE", "RESET", "HIDDEN"),
}
"""Of each operation, in ONNX's order."""
FIRST_PARAMETER = 4
"""How many inputs come before the weights."""

_ALL_GATES = (*GATES["LSTM"], *GATES["GRU"])


def parameter_place(row: int, gate: str, *, is_w: bool, is_bias: bool) -> int:
    """Among the weights. There is a row for each direction of each level."""
    return ((row * len(_ALL_GATES) + _ALL_GATES.index(gate)) * 2 + is_bias) * 2 + is_w


@lowers("RNN")
def lower_rnn(
    data: Value,
    hidden: Value | None = None,
    cell: Value | None = None,
    lengths: Value | None = None,
    *parameters: Value | None,
    op: str,
    direction: str,
    input_mode: str,
    num_layers: int,
    hidden_size: int,
    max_seq_length: int,
    implicit_batch: int,
) -> list[Value]:
    if data.rank - implicit_batch < 2 or data.shape[-2] != max_seq_length or min(num_layers, hidden_size) < 1:
        raise ModelError(f"its input must be [..., {max_seq_length}, features], and its counts positive")
    data, *_ = in_one_batch([data, *filter(None, (hidden, cell, lengths))], implicit_batch)
    leading, sides = data.shape[:-2], 2 if direction == "BIDIRECTION" else 1

    def batched(value: Value, *shape: sizes.Size) -> Value:
        return views.reshape(views.broadcast_to(value, (*leading, *shape)), (sizes.product(leading), *shape))

    def parameter(row: int, gate: str, shape: Sequence[sizes.Size], *, is_w: bool, is_bias: bool) -> Value:
        place = parameter_place(row, gate, is_w=is_w, is_bias=is_bias)
        given = parameters[place] if place < len(parameters) else None
        if is_w and not is_bias and row < sides and input_mode == "SKIP":
            return core.constant(np.eye(hidden_size), data.dtype)
        # Shapes may be asked for before the weights are set.
        if given is None and (is_bias or sketching.get()):
            return views.expand(core.constant(0, data.dtype), shape)
        role = f"{'W' if is_w else 'R'} {'bias' if is_bias else 'matrix'} for gate {gate} of layer {row}"
        return arithmetic.cast(shaped(given, shape, role), data.dtype)

    def stacked(rows: range, *depth: sizes.Size, is_w: bool) -> Value:
        part = functools.partial(parameter, shape=(hidden_size, *depth), is_w=is_w, is_bias=not depth)
        return views.stack([views.concat([part(row, gate) for gate in GATES[op]], 0) for row in rows], 0)

    is_simple = len(GATES[op]) == 1
    run = functools.partial(
        onnx_op("RNN" if is_simple else op),
        direction="bidirectional" if sides == 2 else "forward",
        layout=1,
        **({"activations": [op] * sides} if is_simple else {"linear_before_reset": 1} if op == "GRU" else {}),
    )
    starts = [item and batched(item, num_layers * sides, hidden_size) for item in (hidden, cell)[: 1 + (op == "LSTM")]]
    result = batched(data, *data.shape[-2:])
    finals: list[list[Value]] = []
    for first in range(0, num_layers * sides, sides):
        rows = range(first, first + sides)
        matrices = stacked(rows, result.shape[2], is_w=True), stacked(rows, hidden_size, is_w=False)
        biases = views.concat([stacked(rows, is_w=True), stacked(rows, is_w=False)], 1)
        own = [item and views.narrow(item, 1, first, sides) for item in starts]
        steps, *last = run(result, *matrices, biases, lengths and batched(lengths), *own)
        result = views.reshape(steps, (*steps.shape[:2], sides * hidden_size))
        finals.append(last)
    outputs = [result, *(views.concat(states, 1) for states in zip(*finals, strict=True))]
    return [views.reshape(output, (*leading, *output.shape[1:])) for output in outputs]
