"""Running a whole graph with the evaluator: the oracle in tests. Never a back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.constants.tracing import peek
from tensorkiln.dtypes import Array
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.evaluate import evaluate, evaluate_size
from tensorkiln.ir.graph import Graph, ModelGraph, Value
from tensorkiln.ir.sizes import Atom, Size


def evaluate_graph(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    known: dict[Atom, int] = {}
    for name, value in graph.inputs.items():
        extents = zip(value.shape, inputs[name].shape, strict=True)
        known.update({size: extent for size, extent in extents if isinstance(size, sizes.Symbol)})
    for name, symbols in graph.input_sizes.items() if isinstance(graph, ModelGraph) else ():
        known.update(zip(symbols, inputs[name].ravel().tolist(), strict=True))
    return _run(graph, inputs, known)


def _run(graph: Graph, inputs: Mapping[str, Array], known: dict[Atom, int]) -> dict[str, Array]:
    results: dict[Value, Any] = {}
    for value in graph.values():
        operands = [results[operand] for operand in value.operands]
        match value.primitive:
            case primitives.Input(name):
                results[value] = inputs[name]
            case control.Result(place):
                results[value] = operands[0][place]
            case control.Read(symbols=symbols):
                known.update(zip(symbols, operands[0].ravel().tolist(), strict=True))
                results[value] = []
            case control.Keep():
                results[value] = []
            case control.Conditional(test=test, branches=branches, symbols=symbols):
                results[value] = _call(branches[int(evaluate_size(test, known) <= 0)], operands, symbols, known)
            case control.Loop() as loop:
                results[value] = _iterate(loop, operands, known)
            case _:
                results[value] = peek(evaluate(value, operands, known))
    return {name: results[value] for name, value in graph.outputs.items()}


def _assign(symbols: Sequence[Atom], values: Sequence[Size], known: dict[Atom, int]) -> None:
    known.update({symbol: int(evaluate_size(size, known)) for symbol, size in zip(symbols, values, strict=True)})


def _call(
    body: control.Body, operands: Sequence[Array], symbols: Sequence[Atom], known: dict[Atom, int]
) -> list[Array]:
    outputs = _run(body.graph, {str(place): operand for place, operand in enumerate(operands)}, known)
    _assign(symbols, body.sizes, known)
    return list(outputs.values())


def _iterate(loop: control.Loop, operands: list[Array], known: dict[Atom, int]) -> list[Array]:
    _assign(loop.symbols, loop.initial, known)
    emitted: list[list[Array]] = []
    while evaluate_size(loop.test, known) > 0:
        known[loop.counter] = len(emitted)
        outputs = _call(loop.body, operands, loop.symbols, known)
        operands[: loop.carried] = outputs[: loop.carried]
        emitted.append(outputs[loop.carried :])
    return operands[: loop.carried] + [
        np.array([row[place] for row in emitted], dtype.numpy).reshape([evaluate_size(size, known) for size in shape])
        for place, (dtype, shape) in enumerate(loop.results[loop.carried :])
    ]
