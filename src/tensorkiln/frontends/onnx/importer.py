"""Turning an ONNX model into a Network, or listing everything in it that is not supported."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from tensorkiln import interfaces
from tensorkiln.constants import tracing
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import composites, custom, registry
from tensorkiln.frontends.onnx.prescan import check_model
from tensorkiln.frontends.onnx.tensors import DataFileError, read_array, reader
from tensorkiln.ir.graph import Value
from tensorkiln.network.lowering import inline
from tensorkiln.network.names import Names
from tensorkiln.network.network import Layer, Network, NetworkInput, Operator, Tensor
from tensorkiln.network.ties import tie_duplicates
from tensorkiln.runtime.plugins import full_name
from tensorkiln.text import first_few


def import_model(model: onnx.ModelProto, path: Path | None, weights: Mapping[str, Array] | None = None) -> Network:
    """The model's network. `path` is its file, if it came from one; `weights` take the place of initializers' data."""
    graph = model.graph
    if not graph.output:
        raise ModelError("The model has no outputs, so there is nothing to build.")
    check_model(model)
    importer = _Importer(model.functions, path, takes_custom=True, weights=weights or {})
    network = importer.graph(graph, _Frame(model_opsets(model)), is_body=False)
    if importer.file_errors:
        raise ModelError(f"Can't read the model's weights: {importer.file_errors[0]}.")
    if importer.problems:
        commonest = sorted(importer.problems.items(), key=lambda item: -len(item[1]))
        lines = [f"  {len(names)} x {problem} ({first_few(names)})" for problem, names in commonest]
        where = " in a file for --plugins" * (interfaces.current() is interfaces.Interface.COMMAND_LINE)
        raise ModelError(
            "The model can't be built because of these:\n" + "\n".join(lines) + "\n"
            "Export it without them, cut the model before them (onnx.utils.extract_model), or register your own "
            f"operator (tensorkiln.register_op{where})."
        )
    network.metadata = metadata_of(model)
    network.weight_aliases = dict.fromkeys(sorted(initializers(graph).keys() - {own.name for own in network.weights}))
    tie_duplicates(network)
    return network


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    def text(item: str | bytes) -> str:
        """Protobuf gives bytes for a string that is not UTF-8."""
        return item if isinstance(item, str) else item.decode(errors="replace")

    return {text(entry.key): text(entry.value) for entry in model.metadata_props}


def objections(node: onnx.NodeProto, opsets: Mapping[str, int], functions: Iterable[onnx.FunctionProto]) -> list[str]:
    """What is not supported in a node, its bodies and the functions that it calls, whatever its inputs are."""
    importer = _Importer(functions, None, takes_custom=True)
    importer.graph(
        onnx.helper.make_graph([node], "node", [], [onnx.ValueInfoProto(name=name) for name in node.output if name]),
        _Frame(opsets),
        is_body=True,
    )
    return list(importer.problems)


@dataclass(frozen=True)
class _Frame:
    """What the nodes of one graph, or of one call of a function, are read in."""

    opsets: Mapping[str, int]
    tensors: collections.ChainMap[str, Tensor | None] = field(default_factory=collections.ChainMap)
    """None stands for a function's input that the call leaves out."""
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    calls: tuple[tuple[str, str, str], ...] = ()

    def tensor(self, name: str) -> Tensor | None:
        return self.tensors.setdefault(name, Tensor(self.prefix + name)) if name else None

    def output(self, name: str) -> Tensor:
        return self.tensor(name) or Tensor(name)


class _Importer:
    def __init__(
        self,
        functions: Iterable[onnx.FunctionProto],
        path: Path | None,
        *,
        takes_custom: bool,
        weights: Mapping[str, Array] | None = None,
    ) -> None:
        self._weights = weights
        """None for a part of a layer, whose initializers are not among the model's weights."""
        self._weight_names = Names()
        self._takes_custom = takes_custom
        self._functions = {(item.domain, item.name, item.overload): item for item in functions}
        self._path = path
        self._layer_names = Names()
        self.problems: dict[str, list[str]] = {}
        self.file_errors: list[DataFileError] = []

    def _note(self, kind: str, name: str, error: ModelError) -> None:
        self.problems.setdefault(f"{kind}: {error}", []).append(name)
        if isinstance(error, DataFileError):
            self.file_errors.append(error)

    def graph(self, graph: onnx.GraphProto, outer: _Frame, *, is_body: bool) -> Network:
        stored = initializers(graph)
        own = [*stored, *(item.name for item in graph.input), *(name for node in graph.node for name in node.output)]
        frame = dataclasses.replace(
            outer, tensors=outer.tensors.new_child({name: Tensor(outer.prefix + name) for name in own})
        )
        network = Network(outputs=[frame.output(output.name) for output in graph.output])
        nodes, needed = needed_nodes(graph.node, [output.name for output in graph.output])
        for name in filter(needed.__contains__, stored):
            try:
                frame.output(name).weights = self._initializer(name, stored[name])
            except ModelError as error:
                self._note("Weights", name, error)
        # Before IR version 4, every initializer is also listed as an input.
        for declared in (item for item in graph.input if item.name not in stored):
            try:
                if is_body:
                    network.parameters.append(frame.output(declared.name))
                else:
                    network.inputs.append(NetworkInput(frame.output(declared.name), *declaration_of(declared)))
            except ModelError as error:
                self._note("Input", declared.name, error)
        network.layers = list(self._layers(nodes, frame))
        return network

    def _initializer(self, name: str, tensor: Any) -> Array:
        if self._weights is None:
            return read_array(tensor, self._path)
        if (given := self._weights.get(name)) is None:
            return tracing.named(self._weight_names.fresh(name), reader(tensor, self._path))
        return given if tracing.node_of(given) else tracing.named(self._weight_names.fresh(name), lambda: given)

    def _layers(self, nodes: Iterable[tuple[int, onnx.NodeProto]], frame: _Frame) -> Iterator[Layer]:
        for place, node in nodes:
            name = self._layer_names.fresh(frame.prefix + (node.name or f"{node.op_type}_{place}"))
            domain = registry.domain_name(node.domain)
            try:
                node = _with_attributes(node, frame.attributes)
                inputs, outputs = ([frame.tensor(item) for item in items] for items in (node.input, node.output))
                while inputs and inputs[-1] is None:
                    inputs.pop()
                function = self._functions.get((node.domain, node.op_type, node.overload))
                lowering = custom.find(domain, node.op_type) if self._takes_custom else None
                lowering = lowering or registry.find(domain, node.op_type, frame.opsets.get(domain, 1))
                if self._takes_custom and not (lowering or function or onnx.defs.has(node.op_type, domain)):
                    lowering = custom.from_creator(node)
                if lowering is not None:
                    operator = Operator(node.op_type, lowering, _has_effects(node))
                    yield self._layer(Layer(name, operator, inputs, outputs), node, frame)
                elif function is not None:
                    yield from self.call(
                        function, node, inputs, outputs, dataclasses.replace(frame, prefix=name + "/"), {}
                    )
                else:
                    composite = composites.find(
                        node, frame.opsets.get(domain, 1), [item is not None for item in inputs]
                    )
                    captured = [item for item in dict.fromkeys(_body_reads(node)) if frame.tensors.get(item)]
                    lower = functools.partial(_lower_composite, composite, frame.opsets, captured)
                    yield Layer(name, Operator(node.op_type, lower), [*inputs, *map(frame.tensor, captured)], outputs)
            except ModelError as error:
                kind = repr(full_name(domain, node.op_type))[1:-1]
                self._note(kind, name, error)

    def call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | None],
        caller: _Frame,
        outside: Mapping[str, Tensor | None],
    ) -> Iterator[Layer]:
        """The function's nodes, as layers between the call's own tensors."""
        key = (function.domain, function.name, function.overload)
        if key in caller.calls:
            raise ModelError("functions call themselves")
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ModelError("it has more inputs or outputs than its function")
        wanted = {name: tensor for name, tensor in zip(function.output, outputs, strict=False) if tensor is not None}
        given = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        frame = _Frame(
            {**caller.opsets, **_opsets(function.opset_import)},
            collections.ChainMap({**outside, **wanted, **given}),
            {attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)},
            caller.prefix,
            (*caller.calls, key),
        )
        return self._layers(needed_nodes(function.node, wanted)[0], frame)

    def _layer(self, layer: Layer, node: onnx.NodeProto, frame: _Frame) -> Layer:
        domain = registry.domain_name(node.domain)
        schema = composites.schema_of(node, frame.opsets.get(domain, 1))
        for attribute in node.attribute:
            composites.check_attribute(schema, attribute)
            layer.attributes[attribute.name] = self._attribute(onnx.helper.get_attribute_value(attribute), frame)
        assert isinstance(layer.operator.lower, registry.Lowering)
        if objection := layer.operator.lower.objection(layer.inputs, layer.attributes):
            raise ModelError(objection)
        return layer

    def _attribute(self, value: Any, frame: _Frame) -> Any:
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return read_array(value, self._path)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, frame, is_body=True)
        if isinstance(value, list):
            return tuple(self._attribute(item, frame) for item in value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _lower_composite(
    composite: composites.Composite,
    opsets: Mapping[str, int],
    captured: Sequence[str],
    layer: Layer,
    operands: Sequence[Value | None],
) -> list[Value]:
    """By the function that ONNX defines the operator as, which may depend on the operands' types.

    The last operands are the tensors, named in `captured`, that the node's graph attributes read from outside.
    """
    inputs, count = [Tensor("") if operand else None for operand in operands], len(operands) - len(captured)
    outputs = [tensor and Tensor("") for tensor in layer.outputs]
    importer, function = _Importer((), None, takes_custom=False), composite.function(operands[:count])
    outside = dict(zip(captured, inputs[count:], strict=True))
    layers = list(importer.call(function, composite.node, inputs[:count], outputs, _Frame(opsets), outside))
    if importer.problems:
        raise ModelError(f"its definition uses what is not supported ({'; '.join(importer.problems)})")
    body = Network(layers=layers, outputs=list(filter(None, outputs)), parameters=list(filter(None, inputs)))
    results = inline(body, *filter(None, operands))
    return [results[body.outputs.index(tensor) if tensor else 0] for tensor in outputs]


def lower_node(node: onnx.NodeProto, opset: int, operands: Sequence[Value]) -> list[Value]:
    """One of ONNX's own nodes, as a part of the layer that is being lowered. It has an operand for each named input."""
    declared = [onnx.helper.make_empty_tensor_value_info(name) for name in (*filter(None, node.input), *node.output)]
    graph = onnx.helper.make_graph([node], "node", declared[: len(operands)], declared[len(operands) :])
    return lower_graph(graph, {"": opset}, operands, takes_custom=False)


def lower_graph(
    graph: onnx.GraphProto,
    opsets: Mapping[str, int],
    operands: Sequence[Value],
    functions: Iterable[onnx.FunctionProto] = (),
    *,
    takes_custom: bool = True,
) -> list[Value]:
    """A graph's outputs, as a part of the layer that is being lowered. It has an operand for each input."""
    importer = _Importer(functions, None, takes_custom=takes_custom)
    body = importer.graph(graph, _Frame(opsets), is_body=True)
    if importer.problems:
        raise ModelError("; ".join(importer.problems))
    return inline(body, *operands)


def _with_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """The node with the calling node's attributes in the place of its references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    result = onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain, overload=node.overload)
    for attribute in node.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            result.attribute.append(source)
            result.attribute[-1].name = attribute.name
    return result


def initializers(graph: onnx.GraphProto) -> dict[str, Any]:
    """By name, the dense ones and the sparse ones."""
    dense: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {tensor.values.name: tensor for tensor in graph.sparse_initializer}


def declaration_of(declared: onnx.ValueInfoProto) -> tuple[DType, tuple[int | str | None, ...] | None]:
    """An input's type and dimensions."""
    if not declared.type.HasField("tensor_type"):
        raise ModelError("only tensors are supported, not sequences, maps or optionals")
    tensor_type = declared.type.tensor_type
    dimensions = tuple(map(_dimension, tensor_type.shape.dim)) if tensor_type.HasField("shape") else None
    return registry.element_type(tensor_type.elem_type), dimensions


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {registry.domain_name(entry.domain): entry.version for entry in imports}


def model_opsets(model: onnx.ModelProto) -> dict[str, int]:
    newest = onnx.defs.onnx_opset_version()
    opsets = {"": newest} | _opsets(model.opset_import)
    if not 1 <= opsets[""] <= newest:
        raise ModelError(
            f"The model uses opset {opsets['']}, but opsets 1 to {newest} are supported. "
            "Export it again with one of those, or convert it with onnx.version_converter."
        )
    return opsets


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Exporters also write a nameless dynamic dimension as -1 or as the name "?"."""
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?") else dimension.dim_param


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[tuple[int, onnx.NodeProto]], set[str]]:
    """The nodes that the outputs and assertions depend on, with their places, and the tensors that those read."""
    producers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, place) != place:
                raise ModelError(f"The model is not valid: two nodes write the tensor {name!r}.")
    places: set[int] = set()
    needed: set[str] = set()
    pending = [*outputs, *(name for node in nodes if _has_effects(node) for name in node.output)]
    while pending:
        name = pending.pop()
        needed.add(name)
        if name in producers and producers[name] not in places:
            places.add(producers[name])
            pending += _reads(nodes[producers[name]])
    return [(place, nodes[place]) for place in sorted(places)], needed


def _has_effects(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == ("tensorkiln", "Assert")


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    yield from _body_reads(node)


def _body_reads(node: onnx.NodeProto) -> Iterator[str]:
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (output.name for output in graph.output)
        yield from (name for inner in graph.node for name in _reads(inner))
