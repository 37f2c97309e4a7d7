"""Reformat layers, which give inputs and outputs their tensor formats, and shape outputs their form."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core, data_dependent_sizes, views
from tensorkiln.network.network import Layer, Network, NetworkInput, Operator, Tensor
from tensorkiln.trt.formats import LAYOUTS


def with_formats(network: Network, formats: Mapping[str, str]) -> Network:
    """A port keeps its name and its shape, padded to whole vectors, but its elements are in the format's order."""
    layers = list(network.layers)

    def with_input(entry: NetworkInput) -> NetworkInput:
        if (name := formats.get(entry.tensor.name)) is None:
            return entry
        outer, shape = Tensor(entry.tensor.name), entry.dimensions
        add(functools.partial(_from_format, name, LAYOUTS[name].channels_to_pad(shape or ())), outer, entry.tensor)
        return dataclasses.replace(entry, tensor=outer, dimensions=shape and LAYOUTS[name].padded(shape))

    def with_output(tensor: Tensor) -> Tensor:
        if tensor.name not in formats:
            return tensor
        add(functools.partial(_to_format, formats[tensor.name]), tensor, outer := Tensor(tensor.name))
        return outer

    def add(reformat: Callable[[Value], Value], source: Tensor, result: Tensor) -> None:
        operator = Operator("Reformat", lambda _, operands: [reformat(data) for data in operands if data is not None])
        layers.append(Layer(f"Reformatting {source.name}", operator, [source], [result]))

    inputs, outputs = list(map(with_input, network.inputs)), list(map(with_output, network.outputs))
    return dataclasses.replace(network, inputs=inputs, layers=layers, outputs=outputs)


def with_sizes_as_shapes(network: Network, names: Collection[str]) -> Network:
    """Each of those outputs becomes an empty one of shape (0, *its elements), which the host knows without a run."""
    outputs = [Tensor(tensor.name) if tensor.name in names else tensor for tensor in network.outputs]
    layers = [
        Layer(f"The sizes in {old.name}", Operator("ShapeOutput", _as_shape), [old], [new])
        for old, new in zip(network.outputs, outputs, strict=True)
        if new is not old
    ]
    return dataclasses.replace(network, layers=network.layers + layers, outputs=outputs)


def _as_shape(_: Layer, operands: Sequence[Value | None]) -> list[Value]:
    (data,) = operands
    assert data is not None
    return [views.expand(core.constant(0, data.dtype), (0, *data_dependent_sizes.extents(data, "a shape output")))]


def _from_format(name: str, channels: int | None, data: Value) -> Value:
    parts, order = _split(name, data)
    stored = views.reshape(data, [parts[place] for place in order])
    linear = views.reshape(views.transpose(stored, sorted(order, key=order.__getitem__)), data.shape)
    return linear if channels is None else views.narrow(linear, LAYOUTS[name].channel_axis(data.rank), 0, channels)


def _to_format(name: str, data: Value) -> Value:
    padding = [whole - size for whole, size in zip(LAYOUTS[name].padded(data.shape), data.shape, strict=True)]
    data = views.pad(data, [0] * data.rank, padding)
    parts, order = _split(name, data)
    return views.reshape(views.transpose(views.reshape(data, parts), order), data.shape)


def _split(name: str, data: Value) -> tuple[list[Any], list[int]]:
    layout = LAYOUTS[name]
    axis = layout.channel_axis(data.rank)
    if axis < 0 or data.shape[axis] % layout.components != 0:
        raise ModelError(
            f"TensorFormat.{name} needs {layout.spatial_rank + 1} dimensions or more, and channels that are fixed or "
            f"in whole vectors of {layout.components}. Allow TensorFormat.LINEAR too"
        )
    return layout.split(data.shape)
