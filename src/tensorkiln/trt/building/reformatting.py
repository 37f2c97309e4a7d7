"""Reformat layers, which give inputs and outputs their tensor formats, and shape outputs their form."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core, data_dependent_sizes, views
from tensorkiln.network.network import Layer, Network, Operator, Tensor
from tensorkiln.trt.formats import LAYOUTS


def with_formats(network: Network, formats: Mapping[str, str]) -> Network:
    """A port keeps its name and shape, but its elements are in the format's order."""
    layers = list(network.layers)

    def port(tensor: Tensor, *, is_input: bool) -> Tensor:
        if tensor.name not in formats:
            return tensor
        outer = Tensor(tensor.name)
        operator = Operator("Reformat", functools.partial(_reformat, formats[tensor.name], is_input))
        source, result = (outer, tensor) if is_input else (tensor, outer)
        layers.append(Layer(f"Reformatting {tensor.name}", operator, [source], [result]))
        return outer

    inputs = [dataclasses.replace(entry, tensor=port(entry.tensor, is_input=True)) for entry in network.inputs]
    return dataclasses.replace(
        network, inputs=inputs, layers=layers, outputs=[port(own, is_input=False) for own in network.outputs]
    )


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


def _reformat(name: str, is_input: bool, _: Layer, operands: Sequence[Value | None]) -> list[Value]:
    (data,), layout = operands, LAYOUTS[name]
    assert data is not None
    axis = layout.channel_axis(data.rank)
    if axis < 0 or data.shape[axis] % layout.components != 0:
        raise ModelError(
            f"TensorFormat.{name} needs {layout.spatial_rank + 1} dimensions or more, and channels in whole vectors of "
            f"{layout.components}. Allow TensorFormat.LINEAR too"
        )
    parts, order = layout.split(data.shape)
    if is_input:
        parts, order = [parts[place] for place in order], sorted(order, key=order.__getitem__)
    return [views.reshape(views.transpose(views.reshape(data, parts), order), data.shape)]
