"""The part of INetworkDefinition that is not about any one kind of layer."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import onnx

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import domain_name
from tensorkiln.trt.blueprint import Blueprint
from tensorkiln.trt.enums import Enum, NetworkDefinitionCreationFlag, TensorLocation
from tensorkiln.trt.error_policy import Logged, Scoped, expect, pick, reported
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.network import export, foreign, inference
from tensorkiln.trt.network.enums import LayerType
from tensorkiln.trt.network.handles import ILayer, ITensor, handle_of, shape_objection, tensor_in
from tensorkiln.trt.network.layers import add_layer, class_of, warn_of_guesses
from tensorkiln.trt.network.state import Declaration, Kind, NetworkState, TensorState, key_of
from tensorkiln.trt.values import DataType, Dims, Weights, flat_weights, own_type

Handle = TypeVar("Handle", bound=ILayer)

_network_numbers = itertools.count()


class NetworkCore(Logged, Scoped):
    """The methods with an underscore are for the builder, the ONNX parser and plugins. They raise ModelError."""

    _classes: ClassVar[Mapping[str, type]] = {}
    """By name, what this version of the API has in the place of version 10's classes and enumerations."""

    _NUMBERS_OUTPUTS: ClassVar[bool] = False

    def __init__(self, logger: ILogger, flags: int = 0, builder: Any = None) -> None:
        super().__init__(logger)
        self._flags = operator.index(flags)
        self._graph = NetworkState(logger, *self._modes(), self._classes, self._NUMBERS_OUTPUTS)
        self._refittable: set[str] = set()
        self._builder = builder
        self.name = f"Unnamed Network {next(_network_numbers)}"

    def _log_to(self, logger: ILogger) -> None:
        self._logger = self._graph.logger = logger

    def _modes(self) -> tuple[bool, bool]:
        """Whether the flags ask for an implicit batch, and for strong typing."""
        return False, self.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED)

    @property
    def builder(self) -> Any:
        return self._builder

    @property
    def flags(self) -> int:
        return self._flags

    def get_flag(self, flag: Enum) -> bool:
        return bool(self._flags >> int(flag) & 1)

    @property
    def has_implicit_batch_dimension(self) -> bool:
        return self._graph.has_implicit_batch

    @property
    def num_layers(self) -> int:
        return len(self._graph.layers)

    @property
    def num_inputs(self) -> int:
        return len(self._graph.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._graph.outputs)

    def get_layer(self, index: int) -> ILayer:
        return ILayer(pick(self._graph.layers, index, "layer"))

    def get_input(self, index: int) -> ITensor:
        return handle_of(pick(self._graph.inputs, index, "input"))

    def get_output(self, index: int) -> ITensor:
        return handle_of(pick(self._graph.outputs, index, "output"))

    def __len__(self) -> int:
        return self.num_layers

    def __getitem__(self, index: int) -> ILayer:
        return self.get_layer(index + len(self) if -len(self) <= index < 0 else index)

    def __iter__(self) -> Iterator[ILayer]:
        return map(ILayer, self._graph.layers)

    @reported(None)
    def add_input(self, name: str, dtype: DataType, shape: Iterable[int]) -> ITensor:
        graph, sizes = self._graph, tuple(Dims(shape))
        own_type(dtype)
        if any(tensor.name == name for tensor in graph.inputs) or not expect(name, str, "A name"):
            raise ModelError(f"The name {name!r} is empty, or another input has it. Give each input its own.")
        if objection := shape_objection(graph, sizes):
            raise ModelError(objection)
        graph.inputs.append(TensorState(graph, name, declared=Declaration(dtype, sizes), outer_type=dtype))
        return handle_of(graph.inputs[-1])

    @reported(None)
    def mark_output(self, tensor: ITensor) -> None:
        self._mark(tensor, for_shapes=False)

    @reported(None)
    def unmark_output(self, tensor: ITensor) -> None:
        self._unmark(tensor)

    @reported(False)
    def mark_output_for_shapes(self, tensor: ITensor) -> bool:
        if expect(tensor, ITensor, "A tensor").dtype not in (DataType.INT32, DataType.INT64):
            raise ModelError(f"{tensor.name!r} is of type {tensor.dtype}, but a shape is INT32 or INT64.")
        return self._mark(tensor, for_shapes=True)

    @reported(False)
    def unmark_output_for_shapes(self, tensor: ITensor) -> bool:
        return tensor_in(self._graph, tensor).is_shape_output and self._unmark(tensor)

    def _mark(self, handle: ITensor, *, for_shapes: bool) -> bool:
        tensor = tensor_in(self._graph, handle)
        if tensor.declared:
            raise ModelError(f"{tensor.name!r} is an input, so it can't be an output. Pass it through add_identity.")
        if tensor.is_output:
            return False
        tensor.is_output, tensor.is_shape_output = True, for_shapes
        self._graph.outputs.append(tensor)
        self._graph.changed(())
        return True

    def _unmark(self, handle: ITensor) -> bool:
        tensor = tensor_in(self._graph, handle)
        if not tensor.is_output:
            return False
        tensor.is_output = tensor.is_shape_output = False
        self._graph.outputs.remove(tensor)
        self._graph.changed(())
        return True

    @reported(None)
    def remove_tensor(self, tensor: ITensor) -> None:
        removed = tensor_in(self._graph, tensor)
        if removed.readers or removed.producer or removed.is_output:
            raise ModelError(f"{removed.name!r} is in use. Only an input that no layer reads can be removed.")
        self._graph.inputs[:] = [item for item in self._graph.inputs if item is not removed]

    @reported(False)
    def set_weights_name(self, weights: Weights | Array, name: str) -> bool:
        key, names = key_of(flat_weights(weights)), self._graph.weights_names
        if key not in names or not key[1]:
            raise ModelError(
                f"No layer has the weights that are to be named {name!r}. Pass the same array, not a copy."
            )
        if names[key] != expect(name, str, "A name") and name in names.values():
            raise ModelError(f"Other weights are already named {name!r}.")
        names[key] = name
        return True

    @reported(False)
    def mark_weights_refittable(self, name: str) -> bool:
        parsed = (tensor.weights_name for layer in self._graph.layers for tensor in filter(None, layer.inputs))
        if name not in self._graph.weights_names.values() and not (name and name in parsed):
            raise ModelError(f"No weights are named {name!r}. Name them first, with set_weights_name.")
        self._refittable.add(name)
        return True

    def unmark_weights_refittable(self, name: str) -> bool:
        was_marked = name in self._refittable
        self._refittable.discard(name)
        return was_marked

    def are_weights_marked_refittable(self, name: str) -> bool:
        return name in self._refittable

    @reported(False)
    def mark_debug(self, tensor: ITensor) -> bool:
        tensor_in(self._graph, tensor).is_debug = True
        return True

    @reported(False)
    def unmark_debug(self, tensor: ITensor) -> bool:
        tensor_in(self._graph, tensor).is_debug = False
        return True

    @reported(False)
    def is_debug_tensor(self, tensor: ITensor) -> bool:
        return tensor_in(self._graph, tensor).is_debug

    def _aliases(self) -> dict[str, str]:
        """By output, the input that is the cache which it updates."""
        updates = {own.name: own.producer for own in self._graph.outputs if own.producer and own.producer.node is None}
        caches = {name: own.input(0) for name, own in updates.items() if own.kind.type is LayerType.KV_CACHE_UPDATE}
        return {name: cache.name for name, cache in caches.items() if cache and cache.declared}

    def _blueprint(self) -> Blueprint:
        graph = self._graph
        warn_of_guesses(graph)
        for tensor in (*graph.inputs, *(item for layer in graph.layers for item in filter(None, layer.outputs))):
            if tensor.is_debug:
                self._warn(f"Marking {tensor.name!r} for debugging has no effect. Mark it as an output to see it.")
            if tensor.location is TensorLocation.HOST and tensor not in inference.shape_tensors(graph):
                self._warn(f"The location of {tensor.name!r} has no effect: only shape tensors are on the host.")
        return export.blueprint_of(graph, self.name)

    def _add(self, handle_class: type[Handle], inputs: Sequence[ITensor], /, **attributes: Any) -> Handle:
        return add_layer(self._graph, handle_class, inputs, attributes)

    def _use_operators(self, opsets: Mapping[str, int], functions: Iterable[onnx.FunctionProto] = ()) -> None:
        """Say, by domain, which opsets the nodes given to `_add_node` are of, and which functions they may call."""
        graph = self._graph
        used = {domain_name(layer.node.domain) for layer in graph.layers if layer.node is not None}
        wanted = {domain_name(domain): version for domain, version in opsets.items()}
        for domain in used & wanted.keys():
            if graph.opsets.get(domain, wanted[domain]) != wanted[domain]:
                raise ModelError(
                    f"The network has layers of opset {graph.opsets[domain]}, so it can't take those of opset "
                    f"{wanted[domain]}. Convert one of the models with onnx.version_converter."
                )
        graph.opsets.update(wanted)
        graph.functions += functions

    def _add_weights(self, name: str, weights: Array) -> ITensor:
        """A constant of any type and shape that has no layer. A refit knows it by this name."""
        self._graph.weights_names.setdefault(key_of(weights), None)
        return handle_of(TensorState(self._graph, name, weights=weights, weights_name=name))

    def _add_node(
        self,
        node: onnx.NodeProto,
        layer_type: LayerType,
        tensors: Mapping[str, ITensor],
        *,
        shown: Mapping[str, Any] | None = None,
        shape_inputs: Sequence[int] | None = None,
    ) -> ILayer:
        """A layer that is lowered as the node is, of the class that goes with `layer_type`.

        `tensors` has, by name, the node's inputs and what its graph attributes read from outside; the latter become
        further inputs of the layer. The layer and its outputs take the node's names, if it has any, and an absent
        input or output is None. `shown` are the values that its attributes read as, such as `plugin` or
        `kernel_size_nd`. `shape_inputs` are the places of the inputs that hold sizes, which are known for ONNX's
        own operators. Nothing is inferred yet: `layer._problem()` does that, and says what is wrong with it.
        """
        names = [*node.input, *foreign.captures(node)]
        if absent := [name for name in names if name and name not in tensors]:
            raise ModelError(f"Its input {absent[0]!r} is not produced by anything before it.")
        inputs = [tensor_in(self._graph, tensors[name]) if name else None for name in names]
        places = foreign.shape_inputs(node) if shape_inputs is None else shape_inputs
        kind = Kind(layer_type, node.op_type, len(inputs), len(node.output), places)
        layer = self._graph.add_layer(kind, inputs, shown or {})
        layer.node, layer.name = node, node.name or layer.name
        layer.outputs = [TensorState(self._graph, name, layer) if name else None for name in node.output]
        return class_of(self._graph, layer_type)(layer)
