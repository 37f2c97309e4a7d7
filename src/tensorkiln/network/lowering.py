"""Lowering a network to a graph of primitives. It reads the network and changes nothing."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives
from tensorkiln.ir.graph import Graph, Guard, Value
from tensorkiln.ir.ops import core
from tensorkiln.ir.sizes import Shape
from tensorkiln.network.network import Layer, Network, Tensor


def lower(network: Network, shapes: Mapping[str, Shape]) -> Graph:
    """The graph for inputs of these shapes. Raises ModelError, naming each layer that can't be lowered."""
    values: dict[Tensor, Value] = {
        entry.tensor: Value(primitives.Input(entry.tensor.name), (), entry.dtype, shapes[entry.tensor.name])
        for entry in network.inputs
    }
    inputs = {tensor.name: value for tensor, value in values.items()}

    def value_of(tensor: Tensor, reader: str) -> Value:
        if tensor not in values:
            if tensor.weights is None:
                raise ModelError(f"The tensor {tensor.name!r}, {reader}, is not produced by anything in the model.")
            values[tensor] = core.constant(tensor.weights)
        return values[tensor]

    guards: dict[object, Guard] = {}
    layers = needed_layers(network)
    read = {tensor for layer in layers for tensor in layer.inputs} | set(network.outputs)
    problems: list[str] = []
    unknown: set[Tensor | None] = set()
    for layer in layers:
        if unknown.intersection(filter(None, layer.inputs)):
            unknown.update(layer.outputs)
            continue
        operands = [
            value_of(tensor, f"an input of layer {layer.name!r}") if tensor else None for tensor in layer.inputs
        ]
        results: Sequence[Value] = ()
        with core.building(layer.name) as origin:
            try:
                results = layer.operator.lower(layer, operands)
                for place, tensor in enumerate(layer.outputs[len(results) :], len(results)):
                    if tensor is not None and tensor in read:
                        raise ModelError(f"output {place} ({tensor.name!r}) is not supported")
            except ModelError as error:
                given = ", ".join(str(operand) for operand in operands if operand is not None)
                problems.append(f"Layer {layer.name!r} ({layer.operator.name} of {given}): {error}.")
                unknown.update(layer.outputs[len(results) :])
        values.update((tensor, result) for tensor, result in zip(layer.outputs, results, strict=False) if tensor)
        for guard in origin.guards:
            guards.setdefault((guard.relation, guard.left - guard.right), guard)
    if problems:
        raise ModelError("\n".join(problems))
    outputs = {tensor.name: value_of(tensor, "an output") for tensor in network.outputs}
    return Graph(inputs, outputs, tuple(guards.values()))


def needed_layers(network: Network) -> list[Layer]:
    """The layers that the outputs depend on, each after those that it reads from."""
    producers = {tensor: layer for layer in network.layers for tensor in layer.outputs if tensor is not None}
    sources: dict[Layer, list[Layer]] = {}
    pending = [producers[tensor] for tensor in network.outputs if tensor in producers]
    while pending:
        layer = pending.pop()
        if layer not in sources:
            sources[layer] = [producers[tensor] for tensor in layer.inputs if tensor in producers]
            pending += sources[layer]
    places = {layer: place for place, layer in enumerate(network.layers) if layer in sources}
    if all(places[source] < place for layer, place in places.items() for source in sources[layer]):
        return list(places)
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        names = ", ".join(repr(layer.name) for layer in error.args[1][1:])
        raise ModelError(f"The model has a cycle: layers {names} each need the result of another.") from None
