"""Adding an ONNX model to a network: a layer for each node, and an error for each that is not supported."""

from __future__ import annotations

import contextlib
import dataclasses
import graphlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx
from onnx import external_data_helper, numpy_helper

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import composites, custom, importer, prescan, registry
from tensorkiln.frontends.onnx.tensors import read_array
from tensorkiln.interfaces import option
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.ops import core, loops
from tensorkiln.trt.network import foreign, inference
from tensorkiln.trt.network.core import NetworkCore
from tensorkiln.trt.network.enums import LayerType
from tensorkiln.trt.network.handles import ILayer, ITensor
from tensorkiln.trt.network.layers import IShuffleLayer, class_of
from tensorkiln.trt.network.plugin_layers import layer_type_of
from tensorkiln.trt.network.state import LayerState, key_of
from tensorkiln.trt.parser import equivalents, plugin_nodes
from tensorkiln.trt.parser.equivalents import Equivalent, ParsedNode
from tensorkiln.trt.parser.errors import ErrorCode, ParserError
from tensorkiln.trt.plugins.built_in import FIELDS
from tensorkiln.trt.values import Dims, data_type_of

Message = TypeVar("Message", onnx.NodeProto, onnx.FunctionProto)

_MOST_ITERATIONS = 1024
_NO_PLUGIN = "; register a plugin creator of that name, or an operator with tensorkiln.register_op"


class Translation:
    """`outer_types` has what stands at inputs and outputs for each type that the API lacks."""

    def __init__(
        self, model: onnx.ModelProto, path: Path | None, network: NetworkCore, outer_types: Mapping[DType, DType]
    ) -> None:
        self._model, self._graph, self._path, self._network = model, model.graph, path, network
        self._outer_types = outer_types
        self._stored = importer.initializers(model.graph)
        self._functions = {(item.domain, item.name, item.overload) for item in model.functions}
        self._tensors: dict[str, ITensor] = {}
        self._constants: dict[str, Array] = {}
        self._lost: set[str] = set()
        """The tensors that an error has kept out of the network."""
        self.errors: list[ParserError] = []
        self.warnings: list[str] = []
        self.layers: dict[str, ILayer] = {}

    def run(self) -> None:
        """Raises ModelError for what is wrong with the model as a whole."""
        graph = self._graph
        prescan.check_model(self._model)
        self._opsets = importer.model_opsets(self._model)
        for node in (node for function in self._model.functions for node in _nested(function.node)):
            self._prepare(node)
        self._network._use_operators(self._opsets, [_detached(function) for function in self._model.functions])
        # Before IR version 4, every initializer is also listed as an input.
        for declared in (item for item in graph.input if item.name not in self._stored):
            with self._noting(ErrorCode.UNSUPPORTED_GRAPH, f"The input {declared.name!r}", [declared.name]):
                self._add_input(declared)
        needed = {place for place, _ in importer.needed_nodes(graph.node, [item.name for item in graph.output])[0]}
        for place in (place for place in _in_order(graph.node) if any(graph.node[place].output)):
            errors = list(self._add_node(place, graph.node[place]))
            self.errors += errors if place in needed else ()
        for name in (output.name for output in graph.output if output.name not in self._lost):
            with self._noting(ErrorCode.INVALID_GRAPH, f"The output {name!r}", ()):
                self._mark_output(name)

    @contextlib.contextmanager
    def _noting(self, code: ErrorCode, subject: str, lost: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.errors.append(ParserError(code, f"{subject}: {error}"))
            self._lost.update(lost)

    def _add_input(self, declared: onnx.ValueInfoProto) -> None:
        name, (dtype, dimensions) = declared.name, importer.declaration_of(declared)
        if dimensions is None or len(dimensions) > Dims.MAX_DIMS:
            raise ModelError(
                f"it needs a declared shape of at most {Dims.MAX_DIMS} dimensions, even if all are dynamic"
            )
        outer = self._outer_type("input", name, dtype)
        is_output = any(output.name == name for output in self._graph.output)
        shape = [size if isinstance(size, int) else -1 for size in dimensions]
        tensor = self._network.add_input("__" * is_output + name, data_type_of(outer), shape)
        if tensor is None:
            raise ModelError("another input has its name")
        for axis, label in enumerate(dimensions):
            if isinstance(label, str):
                tensor.set_dimension_name(axis, label)
        self._tensors[name] = tensor
        if outer is not dtype or is_output:
            code, inner = declared.type.tensor_type.elem_type, name if is_output else f"{name} (as {dtype})"
            node = onnx.helper.make_node("Cast", [name], [inner], f"Cast {name}", to=code)
            self._keep([name], self._network._add_node(node, LayerType.CAST, self._tensors))

    def _mark_output(self, name: str) -> None:
        tensor = self._tensor(name)
        value = inference.value_of(tensor._tensor)
        if value is not None and isinstance(value.primitive, primitives.Aggregate):
            raise ModelError("it is a sequence or an optional, but only tensors can be outputs")
        self._network.mark_output(tensor)
        if value is not None and (outer := self._outer_type("output", name, value.dtype)) is not value.dtype:
            tensor._tensor.outer_type = data_type_of(outer)

    def _outer_type(self, role: str, name: str, dtype: DType) -> DType:
        if dtype in self._outer_types:
            self.warnings.append(
                f"The {role} {name!r} is {dtype} in the model, but will be {self._outer_types[dtype]} in the engine."
            )
        return self._outer_types.get(dtype, dtype)

    def _tensor(self, name: str) -> ITensor:
        if name not in self._tensors:
            if name not in self._stored:
                raise ModelError(f"nothing in the model produces the tensor {name!r}")
            try:
                self._tensors[name] = self._network._add_weights(name, read_array(self._stored[name], self._path))
            except ModelError as error:
                raise ModelError(f"in the weights {name!r}, {error}") from None
        return self._tensors[name]

    def _add_node(self, place: int, original: onnx.NodeProto) -> Iterator[ParserError]:
        def error(code: ErrorCode, description: object) -> ParserError:
            return ParserError(code, str(description), place, original.name, original.op_type)

        node = _detached(original)
        node.name = node.name or f"{node.op_type}_{place}"
        while node.input and not node.input[-1]:
            node.input.pop()
        try:
            made = self._prepare(node)
            for inner in list(_nested([node]))[1:]:
                self._prepare(inner)
            objections = importer.objections(node, self._opsets, self._model.functions)
            for objection in objections:
                yield error(
                    ErrorCode.UNSUPPORTED_NODE, objection + _NO_PLUGIN * objection.endswith("operator is not supported")
                )
            reads = [name for name in (*node.input, *foreign.captures(node)) if name]
            if objections or not self._lost.isdisjoint(reads):
                self._lost.update(node.output)
                return
            tensors = {name: self._tensor(name) for name in reads}
            if made is None:
                layer = self._add_operator(node, tensors)
            else:
                layer = self._network._add_node(
                    node,
                    layer_type_of(made.plugin),
                    tensors,
                    shown={"plugin": made.plugin},
                    shape_inputs=made.shape_inputs,
                )
            self.layers[layer.name] = layer
            self._keep(node.output, layer)
            self._check(layer)
            if node.op_type == "Loop" and not registry.domain_name(node.domain):
                self._bound(layer._layer)
        except ModelError as problem:
            self._lost.update(node.output)
            yield error(ErrorCode.INVALID_NODE, problem)

    def _keep(self, names: Sequence[str], layer: ILayer) -> None:
        self._tensors |= {name: tensor for place, name in enumerate(names) if (tensor := layer.get_output(place))}

    def _check(self, layer: ILayer) -> None:
        """Raise the layer's problem, unless a profile could still settle it."""
        problem = layer._problem()
        if problem is None or isinstance(problem.__cause__, core.NotKnownError | loops.EndlessLoopError):
            return
        inputs = map(self._network.get_input, range(self._network.num_inputs))
        if isinstance(problem.__cause__, core.MismatchError) or not any(-1 in tensor.shape for tensor in inputs):
            raise problem

    def _bound(self, loop: LayerState) -> None:
        """Memory is planned at the build, so a loop whose results grow needs a bound on its iterations."""
        results = filter(None, (inference.value_of(tensor) for tensor in filter(None, loop.outputs)))
        if all(size.high < loops.UNLIMITED for value in results for size in sizes.unknowns(*value.shape)):
            return
        trips = inference.value_of(count) if (count := loop.input(0)) else None
        constant = None if trips is None else trips.array
        if trips is not None and constant is None:
            loop.kind = dataclasses.replace(loop.kind, shape_inputs=[0])
            loop.graph.changed(())
        elif constant is None or constant.max() >= loops.UNLIMITED:
            loop.most_iterations = _MOST_ITERATIONS
            self.warnings.append(
                f"The results of the loop {loop.name!r} grow, so a run fails after {_MOST_ITERATIONS} iterations. "
                f"To allow more, give the loop a trip count, or bound it with {option('bounds')}."
            )

    def _prepare(self, node: onnx.NodeProto) -> plugin_nodes.Made | None:
        """Make a node independent of the model's files and of the registry."""
        for tensor in _held_tensors(node):
            if external_data_helper.uses_external_data(tensor):
                tensor.CopyFrom(numpy_helper.from_array(read_array(tensor, self._path), tensor.name))
        creator = plugin_nodes.creator_of(node)
        return (
            None if creator is None or self._is_known(node) else plugin_nodes.make_plugin(node, creator, self._network)
        )

    def _is_known(self, node: onnx.NodeProto) -> bool:
        """Whether it has a meaning that comes before a plugin's. The operators that only onnxruntime has do not."""
        domain = registry.domain_name(node.domain)
        is_standard = onnx.defs.has(node.op_type, domain) or node.op_type in FIELDS
        opset = self._opsets.get(domain, 1)
        return (
            bool(custom.find(domain, node.op_type) or (is_standard and registry.find(domain, node.op_type, opset)))
            or (node.domain, node.op_type, node.overload) in self._functions
            or composites.is_composite(composites.schema_of(node, opset))
        )

    def _add_operator(self, node: onnx.NodeProto, tensors: Mapping[str, ITensor]) -> ILayer:
        domain = registry.domain_name(node.domain)
        is_custom = custom.find(domain, node.op_type) is not None
        is_built_in = not is_custom and (not domain or registry.find(domain, node.op_type, 1) is not None)
        layer_type = equivalents.layer_type_of(node.op_type) if is_built_in else LayerType.PLUGIN
        is_current = node.op_type in FIELDS or not (domain or registry.is_superseded(node.op_type, self._opsets[""]))
        given = [tensors.get(name) for name in node.input]
        site = self._site(node, given) if is_built_in and is_current and equivalents.has_rule(node.op_type) else None
        equivalent = equivalents.equivalent_of(site) if site else Equivalent(is_exact=False)
        inputs = site and equivalent.is_exact and len(node.output) == 1 and self._inputs(site, equivalent, given)
        if not isinstance(inputs, list):
            return self._network._add_node(node, layer_type, tensors, shown=equivalent.attributes)
        layer = self._network._add(class_of(self._network._graph, layer_type), inputs, **equivalent.attributes)
        output = _only_output(layer)
        layer.name, output.name = node.name, node.output[0]
        held = {name: handle._tensor.weights for name, handle in tensors.items() if handle not in inputs}
        if layer_type is LayerType.CONSTANT:
            held[output.name] = self._constants[output.name] = equivalent.attributes["weights"]
        names = {key_of(array): name for name, array in held.items() if array is not None and array.size}
        self._network._graph.weights_names |= names
        return layer

    def _site(self, node: onnx.NodeProto, given: Sequence[ITensor | None]) -> ParsedNode | None:
        values = [inference.value_of(tensor._tensor) if tensor else None for tensor in given]
        for value in (value for tensor, value in zip(given, values, strict=True) if tensor):
            if value is None or isinstance(value.primitive, primitives.Aggregate) or value.rank > Dims.MAX_DIMS:
                return None
        attributes = {item.name: _plain(onnx.helper.get_attribute_value(item)) for item in node.attribute}
        weights = [tensor._tensor.weights if tensor else None for tensor in given]
        constants = [self._constants.get(name, array) for name, array in zip(node.input, weights, strict=True)]
        return ParsedNode(node.op_type, self._opsets[""], attributes, values, weights, constants)

    def _inputs(
        self, site: ParsedNode, equivalent: Equivalent, given: Sequence[ITensor | None]
    ) -> list[ITensor] | None:
        """The layer's, if it can have them. Constants can be given the rank that it needs."""
        ranks = [value.rank if value else 0 for value in site.inputs]
        lacking = [equivalent.broadcasts * (max(ranks) - rank) for rank in ranks]
        rows = list(zip(given, lacking, site.constants, strict=True))[: equivalent.inputs]
        if any(tensor is None or (count and contents is None) for tensor, count, contents in rows):
            return None
        return [self._raised(tensor, count) for tensor, count, _ in rows if tensor]

    def _raised(self, constant: ITensor, count: int) -> ITensor:
        """With that many more dimensions in front."""
        if not count:
            return constant
        shape, weights = (*[1] * count, *constant.shape), constant._tensor.weights
        if weights is not None:
            return self._network._add_weights(constant.name, weights.reshape(shape))
        shuffle = self._network._add(IShuffleLayer, [constant], reshape_dims=shape, zero_is_placeholder=False)
        return _only_output(shuffle)


def _only_output(layer: ILayer) -> ITensor:
    output = layer.get_output(0)
    assert output is not None
    return output


def _detached(message: Message) -> Message:
    """A copy, as any part of a model keeps the whole of it in memory."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, onnx.TensorProto | onnx.SparseTensorProto):
        return read_array(attribute, None)
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else attribute


def _nested(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each, followed by those in its bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nested(attribute.g.node)


def _held_tensors(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attribute in node.attribute:
        yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[int]:
    """Their places, each after those of the nodes that it reads from."""
    producers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    sources = {
        place: [producers[name] for name in (*node.input, *foreign.captures(node)) if name in producers]
        for place, node in enumerate(nodes)
    }
    if all(source < place for place, own in sources.items() for source in own):
        return range(len(nodes))
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"The model has a cycle: nodes {error.args[1][1:]} each need the result of another.") from None
