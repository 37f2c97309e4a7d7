"""Padded outputs and a count for a detector with NonMaxSuppression, so that no output's size depends on data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from tensorkiln.errors import BuildError
from tensorkiln.frontends.onnx.ops_vision import select_padded
from tensorkiln.interfaces import option
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import data_dependent_sizes, views
from tensorkiln.network.lowering import needed_layers
from tensorkiln.network.names import Names
from tensorkiln.network.network import Layer, Network, Operator, Tensor

_NMS = "NonMaxSuppression"


def suppressions(network: Network) -> list[Layer]:
    """Those outside any branch or loop."""
    return [layer for layer in needed_layers(network) if layer.operator.name == _NMS]


def count_name(network: Network) -> str:
    ports = (*(entry.tensor for entry in network.inputs), *network.outputs)
    return Names(own.name for own in ports).fresh("num_detections")


def with_padded_detections(network: Network, limit: int) -> Network:
    """Suppression keeps each image's `limit` best, and the outputs with a row for each are padded with zeros.

    The layers in between still see the real number of rows. `with_dynamic_padding` then keeps that on the device.
    """
    found = suppressions(network)
    if not found:
        raise BuildError(
            f"{option('max_detections')} needs a {_NMS} outside any branch or loop, but the model has none. "
            "Export it with one, or leave the option out."
        )
    for layer in found:
        if earlier := suppressions(dataclasses.replace(network, outputs=layer.reads)):
            raise BuildError(
                f"{option('max_detections')} would also limit what {earlier[0].name!r} passes on to {layer.name!r}. "
                "It is for models with one stage of suppression, so leave it out."
            )
    changed = {
        layer: dataclasses.replace(
            layer,
            operator=Operator(_NMS, functools.partial(_best, limit)),
            outputs=[layer.outputs[0], Tensor(f"{layer.name} (padded)"), Tensor(f"{layer.name} (count)")],
        )
        for layer in found
    }
    selected, padded, counts = zip(*(layer.outputs for layer in changed.values()), strict=True)
    outputs = [Tensor(own.name) for own in network.outputs]
    added = [
        Layer(f"{old.name} (padding)", Operator("Pad", _zero_padded), [old, *selected, *padded], [new])
        for old, new in zip(network.outputs, outputs, strict=True)
    ]
    count = Tensor(count_name(network))
    added.append(Layer(f"{count.name} (joined)", Operator("Concat", _joined), list(counts), [count]))
    layers = [changed.get(layer, layer) for layer in network.layers]
    return dataclasses.replace(network, layers=layers + added, outputs=[*outputs, count])


def _best(limit: int, layer: Layer, operands: Sequence[Value | None]) -> list[Value]:
    padded, count = select_padded(limit, *operands, **layer.attributes)  # type: ignore[arg-type]
    return [views.resized(padded, 0, data_dependent_sizes.count(count, padded.shape[0])), padded, count]


def _zero_padded(_: Layer, operands: Sequence[Value | None]) -> list[Value]:
    data, *tables = filter(None, operands)
    rows = [table.shape[0] for table in tables]
    most = dict(zip(rows, rows[len(rows) // 2 :], strict=False))
    for axis, extent in enumerate(data.shape):
        data = views.resized(data, axis, most.get(extent, extent))
    return [data]


def _joined(_: Layer, operands: Sequence[Value | None]) -> list[Value]:
    return [views.concat(list(filter(None, operands)), 0)]
