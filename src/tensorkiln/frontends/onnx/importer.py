"""Turning an ONNX model into a Network, or listing everything in it that is not supported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import registry
from tensorkiln.network.network import Layer, Network, NetworkInput, Operator, Tensor

_DEFAULT_DOMAINS = ("", "ai.onnx")


def import_model(model: onnx.ModelProto, folder: Path | None) -> Network:
    """The model's network. `folder` is where its external data is, if it came from a file."""
    return _Importer(model, folder).network()


class _Importer:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self._graph = model.graph
        self._folder = folder
        self._opset = _opset(model)
        self._tensors: dict[str, Tensor] = {}
        self._layer_names: set[str] = set()
        self._problems: dict[str, list[str]] = {}

    def network(self) -> Network:
        graph = self._graph
        if not graph.output:
            raise ModelError("The model has no outputs, so there is nothing to build.")
        names = [item.name for item in (*graph.input, *graph.output, *graph.node)]
        names += [size.dim_param for item in graph.input for size in item.type.tensor_type.shape.dim]
        names += [text for node in graph.node for text in (node.op_type, node.domain)]
        if not all(isinstance(name, str) for name in names):
            raise ModelError("The model is damaged: it has a name that is not UTF-8. Export or download it again.")
        network = Network(outputs=[self._tensor(output.name) for output in graph.output])
        nodes, needed = _needed(graph)
        stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
        stored += [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
        for name, tensor in stored:
            if name in needed:
                try:
                    self._tensor(name).weights = self._array(tensor)
                except ModelError as error:
                    self._problems.setdefault(f"Weights: {error}", []).append(name)
        # Before IR version 4, every initializer is also listed as an input.
        initialised = {name for name, _ in stored}
        for declared in graph.input:
            if declared.name not in initialised:
                try:
                    network.inputs.append(self._input(declared))
                except ModelError as error:
                    self._problems.setdefault(f"Input: {error}", []).append(declared.name)
        for place, node in nodes:
            name = self._unique_name(node.name or f"{node.op_type}_{place}")
            try:
                network.layers.append(self._layer(node, name))
            except ModelError as error:
                domain = "" if node.domain in _DEFAULT_DOMAINS else f"{node.domain}::"
                self._problems.setdefault(f"{repr(domain + node.op_type)[1:-1]}: {error}", []).append(name)
        if self._problems:
            lines = [f"  {problem} ({', '.join(map(repr, names))})" for problem, names in self._problems.items()]
            raise ModelError(
                "The model can't be built because of these:\n" + "\n".join(lines) + "\n"
                "Export it without them, or cut the model before them (onnx.utils.extract_model)."
            )
        return network

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.setdefault(name, Tensor(name))

    def _unique_name(self, wanted: str) -> str:
        name = wanted
        while name in self._layer_names:
            name = f"{wanted}#{len(self._layer_names)}" if name == wanted else name + "#"
        self._layer_names.add(name)
        return name

    def _input(self, declared: onnx.ValueInfoProto) -> NetworkInput:
        if not declared.type.HasField("tensor_type"):
            raise ModelError("only tensors are supported, not sequences, maps or optionals")
        tensor_type = declared.type.tensor_type
        dimensions = tuple(map(_dimension, tensor_type.shape.dim)) if tensor_type.HasField("shape") else None
        return NetworkInput(self._tensor(declared.name), registry.element_type(tensor_type.elem_type), dimensions)

    def _layer(self, node: onnx.NodeProto, name: str) -> Layer:
        lowering = registry.find(node.op_type, self._opset) if node.domain in _DEFAULT_DOMAINS else None
        if lowering is None:
            raise ModelError("the operator is not supported")
        inputs = [self._tensor(tensor) if tensor else None for tensor in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {attribute.name: self._attribute(node, attribute) for attribute in node.attribute}
        if objection := lowering.objection(inputs, attributes):
            raise ModelError(objection)
        outputs = [self._tensor(tensor) if tensor else None for tensor in node.output]
        return Layer(name, Operator(node.op_type, lowering), inputs, outputs, attributes)

    def _attribute(self, node: onnx.NodeProto, attribute: onnx.AttributeProto) -> Any:
        try:
            expected: Any = onnx.defs.get_schema(node.op_type, self._opset).attributes.get(attribute.name)
        except onnx.defs.SchemaError:
            expected = None
        if expected is not None and int(expected.type) != attribute.type:
            raise ModelError(f"attribute {attribute.name!r} must be of type {expected.type.name}")
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._array(value)
        if isinstance(value, list):
            return tuple(item.decode(errors="replace") if isinstance(item, bytes) else item for item in value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self._array(tensor.values), self._array(tensor.indices)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            try:
                dense.put(places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape), values)
            except (ValueError, IndexError, TypeError):
                raise ModelError("a sparse tensor has positions outside its shape") from None
            return dense
        registry.element_type(tensor.data_type)
        external = external_data_helper.uses_external_data(tensor)
        if external and self._folder is None:
            raise ModelError("the data is in a file beside the model, so give the model's path, not its bytes")
        try:
            return numpy_helper.to_array(tensor, str(self._folder or ""))
        except (OSError, ValueError, onnx.checker.ValidationError):
            if not external:
                raise ModelError("the data does not fit the declared shape") from None
            location = {entry.key: entry.value for entry in tensor.external_data}.get("location")
            raise ModelError(f"the data file {location!r} must be whole, and inside the model's folder") from None


def _opset(model: onnx.ModelProto) -> int:
    newest = onnx.defs.onnx_opset_version()
    version = next((entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS), newest)
    if not registry.OLDEST_OPSET <= version <= newest:
        raise ModelError(
            f"The model uses opset {version}, but opsets {registry.OLDEST_OPSET} to {newest} are supported. "
            "Export it again with one of those, or convert it with onnx.version_converter."
        )
    return int(version)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Exporters also write a nameless dynamic dimension as -1 or as the name "?"."""
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?") else dimension.dim_param


def _needed(graph: onnx.GraphProto) -> tuple[list[tuple[int, onnx.NodeProto]], set[str]]:
    """The nodes that the outputs depend on, with their places, and the tensors that those read."""
    producers: dict[str, int] = {}
    for place, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if producers.setdefault(name, place) != place:
                raise ModelError(f"The model is not valid: two nodes write the tensor {name!r}.")
    places: set[int] = set()
    needed: set[str] = set()
    pending = [output.name for output in graph.output]
    while pending:
        name = pending.pop()
        needed.add(name)
        if name in producers and producers[name] not in places:
            places.add(producers[name])
            pending += graph.node[producers[name]].input
    return [(place, graph.node[place]) for place in sorted(places)], needed
