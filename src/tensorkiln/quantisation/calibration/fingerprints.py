"""Digests of a model and of calibration data, which a calibration cache is validated against."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tensorkiln.constants.tracing import peek
from tensorkiln.network.lowering import needed_layers
from tensorkiln.network.network import Layer, Network, Tensor
from tensorkiln.quantisation.calibration.ranges import spelled
from tensorkiln.quantisation.data.batches import Batch

_SAMPLED_WEIGHTS = 256
_DIGITS = 16
_TRANSPARENT = ("Identity", "Reformat")
_LOCAL_ATTRIBUTES = ("handle",)
"""A plugin's handle differs from process to process."""


def of_weights(network: Network) -> str:
    """Of samples of the weights as the model gives them, so it depends on no pass, name or order."""
    arrays = (peek(tensor.weights) for tensor in dict.fromkeys(network.reads) if tensor.weights is not None)
    samples = (
        array.flat[:: max(array.size // _SAMPLED_WEIGHTS, 1)].astype("<f4").tobytes()
        for array in arrays
        if array.size and (array.dtype.kind not in "biu" or (array.ndim > 1 and array.itemsize == 1))
    )
    return hashlib.sha256(b"".join(sorted(set(samples)))).hexdigest()[:_DIGITS]


def of_tensors(network: Network) -> dict[str, str]:
    """By `spelled` name, of every operator, attribute and weight that a tensor is computed from.

    It is taken before lowering, so it depends on no shape or pass, and on no name but the inputs'.
    """
    digests = {entry.tensor: digest(("input", entry.tensor.name)) for entry in network.inputs}
    _follow(network, digests)
    return {spelled(tensor.name): own for tensor, own in digests.items()}


def _follow(network: Network, digests: dict[Tensor, str], depth: int = 0) -> list[str | None]:
    """Add its tensors to `digests`, and return its outputs'."""

    def of(tensor: Tensor | None) -> str | None:
        if tensor is not None and tensor not in digests:
            digests[tensor] = digest(None if tensor.weights is None else peek(tensor.weights))
        return None if tensor is None else digests[tensor]

    def of_body(body: Network) -> list[str | None]:
        parameters = {tensor: digest((depth, place)) for place, tensor in enumerate(body.parameters)}
        return _follow(body, digests | parameters, depth + 1)

    for layer in needed_layers(network):
        inputs = list(map(of, layer.inputs))
        attributes = [(key, of_body(item) if isinstance(item, Network) else item) for key, item in _attributes(layer)]
        own = digest((layer.operator.name, inputs, attributes))
        is_transparent = layer.operator.name in _TRANSPARENT and "scale" not in layer.attributes
        for place, tensor in enumerate(layer.outputs):
            if tensor is not None:
                digests[tensor] = (is_transparent and inputs[0]) or digest((own, place))
    return list(map(of, network.outputs))


def _attributes(layer: Layer) -> list[tuple[str, object]]:
    # An operator that is lowered from ONNX's definition has its node bound to its lowering.
    nodes = (item.node for item in getattr(layer.operator.lower, "args", ()) if hasattr(item, "node"))
    found = {item.name: item.SerializeToString() for node in nodes for item in node.attribute} | layer.attributes
    return [(key, found[key]) for key in sorted(found) if key not in _LOCAL_ATTRIBUTES]


def digest(item: object) -> str:
    """Of numbers, text and arrays, in nested lists, tuples and dicts."""
    state = hashlib.sha256()
    pending = [item]
    while pending:
        match pending.pop():
            case np.ndarray() | np.generic() as array:
                state.update(f"{array.dtype.name}{array.shape}".encode())
                flat = np.ravel(array)
                state.update(repr(flat.tolist()).encode() if flat.dtype.hasobject else flat.view(np.uint8).data)
            case list() | tuple() as items:
                state.update(f"[{len(items)}".encode())
                pending += items
            case Mapping() as mapping:
                pending.append(sorted(mapping.items()))
            case other:
                state.update(f"{other!a},".encode())
    return state.hexdigest()[:_DIGITS]


class DataDigest:
    """Of the batches that have passed through it."""

    def __init__(self) -> None:
        self.text = digest(())

    def passing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self.text = digest((self.text, batch.inputs))
            yield batch


def of_data(batches: Iterable[Batch]) -> str:
    data = DataDigest()
    collections.deque(data.passing(batches), maxlen=0)
    return data.text
