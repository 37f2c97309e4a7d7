"""A network as a blueprint: a node for each layer, with loops and conditionals gathered into graph attributes."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.network.names import Names
from tensorkiln.trt.blueprint import BATCH, DOMAIN, Blueprint
from tensorkiln.trt.enums import WeightsRole
from tensorkiln.trt.network import foreign, inference
from tensorkiln.trt.network.enums import LayerType, LoopOutput, TripLimit
from tensorkiln.trt.network.state import Construct, LayerState, NetworkState, TensorState, WeightsSlot, key_of
from tensorkiln.trt.values import DataType, own_type

Unit: TypeAlias = LayerState | Construct

_PRECISIONS = (DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.INT8, DataType.FP8)
_FOREIGN_ROLES = {1: WeightsRole.KERNEL, 2: WeightsRole.BIAS}


def blueprint_of(graph: NetworkState, name: str) -> Blueprint:
    if not graph.outputs:
        raise ModelError("The network has no outputs, so there is nothing to build. Call mark_output on a tensor.")
    counts = collections.Counter(tensor.name for tensor in (*graph.inputs, *graph.outputs))
    for shared, count in counts.items():
        if count > 1 or not shared:
            raise ModelError(f"{count} of the network's inputs and outputs are named {shared!r}. Give each its own.")
    return _Exporter(graph).blueprint(name)


@dataclass
class _Piece:
    """Some nodes, and the tensors that they read from elsewhere."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    needs: list[TensorState] = field(default_factory=list)


class _Exporter:
    def __init__(self, graph: NetworkState) -> None:
        self._graph = graph
        self._tensor_names = Names(["", *(tensor.name for tensor in (*graph.inputs, *graph.outputs))])
        self._layer_names = Names([""])
        self._names: dict[TensorState | Unit, str] = {
            layer: self._layer_names.fresh(layer.name) for layer in graph.layers
        }
        self._inner_names: dict[Unit, str] = {}
        self._pieces: dict[Unit, _Piece] = {}
        self._weights: dict[str, Array] = {}
        self._roles: dict[tuple[str, WeightsRole], str] = {}
        self._named_weights: dict[str, list[str]] = collections.defaultdict(list)
        self._unfinished: set[Unit] = set()

    def blueprint(self, name: str) -> Blueprint:
        graph = self._graph
        assertions = [layer for layer in graph.layers if layer.kind.type is LayerType.ASSERTION and not layer.node]
        entering = [node for tensor in graph.inputs for node in self._enter(tensor)]
        leaving = [self._leave(tensor, assertions if tensor is graph.outputs[0] else []) for tensor in graph.outputs]
        for layer in graph.layers:
            for tensor in filter(None, (*layer.inputs, *layer.outputs)):
                self._name(tensor)
        nodes = self._gather([*graph.outputs, *assertions], None).nodes
        body = onnx.helper.make_graph(
            [*entering, *nodes, *(node for group in leaving for node in group)],
            name or "network",
            [_declaration(tensor) for tensor in graph.inputs],
            [onnx.ValueInfoProto(name=tensor.name) for tensor in graph.outputs],
            [_initializer(*item) for item in self._weights.items()],
        )
        opsets = [onnx.helper.make_opsetid(*item) for item in graph.opsets.items()]
        shape_tensors = inference.shape_tensors(graph)
        tensors = [item for item in self._names if isinstance(item, TensorState)]
        places = {self._names[layer]: place for place, layer in enumerate(graph.layers)}
        return Blueprint(
            onnx.helper.make_model(body, opset_imports=opsets, functions=graph.functions),
            self._weights,
            dict(sorted(self._roles.items(), key=lambda item: places[item[0][0]])),
            dict(self._named_weights),
            [tensor.name for tensor in graph.inputs if tensor in shape_tensors],
            self._precisions(),
            {self._names[tensor]: tensor.dynamic_range for tensor in tensors if tensor.dynamic_range},
            {tensor.name: tensor.formats for tensor in (*graph.inputs, *graph.outputs)},
            {
                self._names[layer]: layer.most_iterations
                for layer in graph.layers
                if layer.most_iterations and layer in self._pieces
            },
            [tensor.name for tensor in graph.outputs if tensor.is_shape_output],
            graph.is_strongly_typed,
            graph.parsed is not None,
        )

    def _precisions(self) -> dict[str, DataType]:
        layers = (layer for layer in self._graph.layers if layer in self._pieces)
        asked = {layer: _precision(layer) for layer in layers}
        return {
            self._names[layer]: dtype for layer, dtype in asked.items() if dtype is not None and dtype in _PRECISIONS
        }

    def _name(self, tensor: TensorState | None) -> str:
        if tensor is not None and tensor not in self._names:
            self._names[tensor] = self._tensor_names.fresh(tensor.name)
        return "" if tensor is None else self._names[tensor]

    def _inner_name(self, unit: Unit) -> str:
        """Of the tensor that a layer needs beside its own: what its construct gives it, or an assertion's result."""
        if unit not in self._inner_names:
            self._inner_names[unit] = self._tensor_names.fresh(f"{unit.name} (inner)")
        return self._inner_names[unit]

    def _enter(self, tensor: TensorState) -> list[onnx.NodeProto]:
        inner = inference.inner_type(tensor)
        if inner is own_type(inference.type_of(tensor)):
            self._names[tensor] = tensor.name
            return []
        self._names[tensor] = self._tensor_names.fresh(f"{tensor.name} (as {inner})")
        name, attributes = self._layer_names.fresh(f"Reformat {tensor.name}"), _conversion(tensor, inner.value)
        return [_node("Reformat", name, [tensor.name], [self._names[tensor]], attributes)]

    def _leave(self, tensor: TensorState, assertions: Sequence[LayerState]) -> list[onnx.NodeProto]:
        """An assertion has no outputs, so one of the network's is made to wait for it."""
        value, outer = inference.value_of(tensor), own_type(inference.type_of(tensor))
        lacks_batch = self._graph.has_implicit_batch and value is not None and value.shape[:1] == (1,)
        batched = [source.name for source in self._graph.inputs[:1] if lacks_batch]
        is_cast = tensor.outer_type is not None if value is None else value.dtype is not outer
        if not (is_cast or batched or assertions):
            self._names[tensor] = tensor.name
            return []
        self._names[tensor] = self._tensor_names.fresh(f"{tensor.name} (inner)")
        inputs = [self._names[tensor], *(batched or [""]), *map(self._inner_name, assertions)]
        attributes = _conversion(tensor, outer.value) if is_cast else {}
        return [
            _node("Reformat", self._layer_names.fresh(f"Reformat {tensor.name}"), inputs, [tensor.name], attributes)
        ]

    def _gather(self, targets: Sequence[TensorState | LayerState], around: Construct | None) -> _Piece:
        """The nodes that the targets need inside a construct, each after those that it reads from."""
        inside = None if around is None else _inside(around)
        result, done = _Piece(), set[Unit]()
        pending: list[TensorState | LayerState | tuple[Unit]] = list(reversed(targets))
        while pending:
            item = pending.pop()
            if isinstance(item, tuple):
                result.nodes += self._pieces[item[0]].nodes
                self._unfinished.remove(item[0])
                done.add(item[0])
            elif isinstance(item, TensorState) and inside is not None and item not in inside:
                result.needs.append(item)
            elif isinstance(item, TensorState) and item.producer is None:
                self._add_constant(item)
            elif (unit := _unit_of(item, around)) in self._unfinished:
                raise ModelError(f"{unit.name!r} needs its own output. Only a recurrence can close a cycle.")
            elif unit not in done:
                self._unfinished.add(unit)
                pending += [(unit,), *reversed(self._piece(unit).needs)]
        return result

    def _piece(self, unit: Unit) -> _Piece:
        if unit not in self._pieces:
            if isinstance(unit, LayerState):
                self._pieces[unit] = self._layer(unit)
            else:
                self._pieces[unit] = self._loop(unit) if unit.is_loop else self._conditional(unit)
        return self._pieces[unit]

    def _add_constant(self, tensor: TensorState) -> None:
        if tensor.weights is not None and self._name(tensor) not in self._weights:
            self._weights[self._name(tensor)] = tensor.weights
            name = self._graph.weights_names.get(key_of(tensor.weights)) or tensor.weights_name
            self._named_weights[name].append(self._name(tensor))

    def _add_weights(self, layer: LayerState, slot: WeightsSlot) -> str:
        name = self._tensor_names.fresh(f"{self._names[layer]} {slot.role.name if slot.role else 'weights'}")
        self._weights[name] = slot.array
        if slot.role is not None:
            self._roles[self._names[layer], slot.role] = name
        if given := self._graph.weights_names.get(key_of(slot.array)):
            self._named_weights[given].append(name)
        return name

    def _layer(self, layer: LayerState) -> _Piece:
        needs = list(filter(None, layer.inputs))
        if layer.node is not None:
            return _Piece([self._foreign(layer, layer.node)], needs)
        if layer.construct is not None and layer.kind.type is LayerType.RECURRENCE:
            return _Piece([self._own(layer, [self._inner_name(layer)])])
        if layer.construct is not None and layer.kind.type is LayerType.ITERATOR:
            return _Piece([self._own(layer, [self._name(needs[0]), self._inner_name(layer.construct)])], needs)
        operands = layer.operands()
        inputs = [
            self._add_weights(layer, item) if isinstance(item, WeightsSlot) else self._name(item) for item in operands
        ]
        return _Piece([self._own(layer, inputs)], needs)

    def _own(self, layer: LayerState, inputs: Sequence[str]) -> onnx.NodeProto:
        outputs = list(map(self._name, layer.outputs)) or [self._inner_name(layer)]
        return _node(layer.kind.op_type, self._names[layer], inputs, outputs, layer.attributes())

    def _foreign(self, layer: LayerState, node: onnx.NodeProto) -> onnx.NodeProto:
        inputs, outputs = (list(map(self._name, side)) for side in (layer.inputs, layer.outputs))
        if layer.kind.type in (LayerType.CONVOLUTION, LayerType.DECONVOLUTION):
            for place, role in _FOREIGN_ROLES.items():
                if (tensor := layer.input(place)) and tensor.weights is not None:
                    self._roles[self._names[layer], role] = inputs[place]
        result = foreign.rewired(node, inputs, outputs, self._tensor_names.taken)
        result.name = self._names[layer]
        return result

    def _body(
        self, construct: Construct, parameters: Sequence[str], results: Sequence[TensorState], whole: _Piece
    ) -> Any:
        """A graph attribute. What it reads from outside is added to the needs of `whole`."""
        piece = self._gather(results, construct)
        whole.needs += piece.needs
        return foreign.body(piece.nodes, construct.name, parameters, map(self._name, results))

    def _loop(self, loop: Construct) -> _Piece:
        limits = {layer.settings["kind"]: _required(layer, 0) for layer in loop.of_type(LayerType.TRIP_LIMIT)}
        if not limits:
            raise ModelError(f"The loop {loop.name!r} would never end. Call add_trip_limit on it.")
        recurrences, exits = loop.of_type(LayerType.RECURRENCE), loop.of_type(LayerType.LOOP_OUTPUT)
        stacking = [layer for layer in exits if layer.settings["kind"] is not LoopOutput.LAST_VALUE]
        bounds = list(filter(None, (limits.get(TripLimit.COUNT), *(layer.input(1) for layer in stacking))))
        if stacking and not bounds:
            raise ModelError(
                f"Nothing bounds the length of {stacking[0].name!r}, an output of a WHILE loop. Give it one with "
                "set_input(1, length)."
            )
        piece = _Piece(needs=[*bounds, *(_required(layer, 0) for layer in recurrences)])
        inputs = list(map(self._name, piece.needs))
        parameters = [self._inner_name(loop), *map(self._inner_name, recurrences)]
        results = [*(_required(layer, 1) for layer in recurrences), *(_required(layer, 0) for layer in stacking)]
        attributes = {"bounds": len(bounds), "body": self._body(loop, parameters, results, piece)}
        if TripLimit.WHILE in limits:
            attributes["test"] = self._body(loop, parameters, [limits[TripLimit.WHILE]], piece)
        outputs = {layer: self._tensor_names.fresh(f"{layer.name} (last)") for layer in (*recurrences, *stacking)}
        attributes["strongly_typed"] = self._graph.is_strongly_typed
        piece.nodes.append(_node("Loop", self._layer_names.fresh(loop.name), inputs, outputs.values(), attributes))
        for layer in exits:
            source = layer if layer in stacking else _required(layer, 0).producer
            if source is None or source not in outputs or (source is not layer and source not in recurrences):
                raise ModelError(f"{layer.name!r} is a LAST_VALUE, so it must read a recurrence of {loop.name!r}.")
            piece.nodes.append(self._own(layer, [outputs[source], self._name(layer.input(1)) * (source is layer)]))
        return piece

    def _conditional(self, conditional: Construct) -> _Piece:
        conditions, exits = conditional.of_type(LayerType.CONDITION), conditional.of_type(LayerType.CONDITIONAL_OUTPUT)
        if not conditions:
            raise ModelError(f"The conditional {conditional.name!r} has no condition. Call set_condition on it.")
        piece = _Piece(needs=[_required(conditions[0], 0)])
        values = [inference.value_of(tensor) for layer in exits for tensor in filter(None, layer.outputs)]
        attributes = {"types": [value.dtype.value if value else "" for value in values]} | {
            name: self._body(conditional, [], [_required(layer, place) for layer in exits], piece)
            for place, name in enumerate(("then_branch", "else_branch"))
        }
        name, outputs = self._layer_names.fresh(conditional.name), list(map(self._inner_name, exits))
        piece.nodes.append(_node("If", name, [self._name(piece.needs[0])], outputs, attributes))
        piece.nodes += (self._own(layer, [output]) for layer, output in zip(exits, outputs, strict=True))
        return piece


def _inside(construct: Construct) -> set[TensorState]:
    """The tensors that depend on its entries, short of its exits. A construct that they reach is inside it, whole."""
    found: set[TensorState] = set()
    pending = [layer for layer in construct.boundaries if layer.is_entry]
    while pending:
        for tensor in filter(None, pending.pop().outputs):
            if tensor not in found:
                found.add(tensor)
                for reader in tensor.readers:
                    if reader.construct is None:
                        pending.append(reader)
                    elif reader.construct is not construct:
                        pending += (layer for layer in reader.construct.boundaries if layer.is_exit)
    return found


def _unit_of(item: TensorState | LayerState, around: Construct | None) -> Unit:
    layer = item.producer if isinstance(item, TensorState) else item
    assert layer is not None
    if layer.construct is None or (layer.is_entry and layer.construct is around):
        return layer
    if layer.is_entry and layer.construct.is_loop:
        raise ModelError(
            f"What comes from {layer.name!r} is used outside its loop, {layer.construct.name!r}. Only the result of "
            "add_loop_output can leave a loop."
        )
    return layer.construct if layer.is_exit else layer


def _precision(layer: LayerState) -> DataType | None:
    """An output type stands for a precision, unless the layer converts to it."""
    converts = layer.node is None and "output_type" in layer.lowering.signature.parameters
    return layer.output_types.get(0) if layer.precision is None and not converts else layer.precision


def _required(layer: LayerState, place: int) -> TensorState:
    if (tensor := layer.input(place)) is None:
        raise ModelError(f"Layer {layer.name!r} has no input {place}. Give it one with set_input({place}, tensor).")
    return tensor


def _conversion(tensor: TensorState, dtype: str) -> dict[str, Any]:
    scale = inference.code_scale(tensor)
    return {"to": dtype} if scale is None else {"to": dtype, "scale": scale}


def _node(
    op_type: str, name: str, inputs: Sequence[str], outputs: Iterable[str], attributes: Mapping[str, Any]
) -> onnx.NodeProto:
    node = onnx.helper.make_node(op_type, inputs, list(outputs), name, domain=DOMAIN)
    for key, item in attributes.items():
        kind = onnx.AttributeProto.INTS if isinstance(item, tuple) and not item else None
        node.attribute.append(onnx.helper.make_attribute(key, item, attr_type=kind))
    return node


def _declaration(tensor: TensorState) -> onnx.ValueInfoProto:
    declared = tensor.declared
    assert declared is not None
    shape = [size if size >= 0 else declared.names.get(axis) for axis, size in enumerate(declared.shape)]
    code = onnx.helper.np_dtype_to_tensor_dtype(own_type(inference.type_of(tensor)).numpy)
    return onnx.helper.make_tensor_value_info(tensor.name, code, [*[BATCH] * tensor.graph.has_implicit_batch, *shape])


def _initializer(name: str, array: Array) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=array.shape, data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
