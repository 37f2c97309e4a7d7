"""ITensor and ILayer."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from tensorkiln.errors import ModelError
from tensorkiln.trt.enums import TensorLocation
from tensorkiln.trt.error_policy import expect, pick
from tensorkiln.trt.network import inference
from tensorkiln.trt.network.enums import LayerType
from tensorkiln.trt.network.state import Declaration, Kind, LayerState, NetworkState, TensorState
from tensorkiln.trt.values import DataType, Dims, own_type

_STRONGLY_TYPED = "the network is strongly typed, so types follow from its inputs. Use add_cast instead."


class ITensor:
    __slots__ = ("__weakref__", "_tensor")

    def __init__(self, tensor: TensorState) -> None:
        self._tensor = tensor

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"

    @property
    def name(self) -> str:
        return self._tensor.name

    @name.setter
    def name(self, name: str) -> None:
        self._tensor.name = expect(name, str, "A name")

    @property
    def shape(self) -> Dims:
        """With -1 for a size that is not known yet. If a layer before it is wrong, that is logged, and it is empty."""
        tensor, shape = self._tensor, inference.shape_of(self._tensor)
        problem = tensor.producer and tensor.producer.problem
        if problem and problem not in tensor.graph.logged_problems:
            tensor.graph.logged_problems.add(problem)
            self._complain("shape", problem)
        return Dims(shape or ())

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        sizes = tuple(Dims(shape))
        if declared := self._declaration("shape"):
            if objection := shape_objection(self._tensor.graph, sizes):
                self._complain("shape", objection)
            else:
                declared.shape = sizes
                self._redeclare()

    @property
    def dtype(self) -> DataType:
        """Setting it for an input or output of the network adds a cast there."""
        return inference.type_of(self._tensor)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        tensor = self._tensor
        try:
            own_type(dtype)
            if tensor.graph.is_strongly_typed and dtype is not self.dtype and not tensor.declared:
                raise ModelError(_STRONGLY_TYPED)
        except ModelError as error:
            self._complain("dtype", error)
            return
        tensor.outer_type = dtype
        if tensor.declared and (tensor.graph.is_strongly_typed or not tensor.readers):
            tensor.declared.dtype = dtype
        self._redeclare()

    @property
    def location(self) -> TensorLocation:
        if self._tensor.location is not None:
            return self._tensor.location
        return TensorLocation.HOST if self.is_shape_tensor else TensorLocation.DEVICE

    @location.setter
    def location(self, location: TensorLocation) -> None:
        self._tensor.location = expect(location, TensorLocation, "A location")

    @property
    def allowed_formats(self) -> int:
        return self._tensor.formats

    @allowed_formats.setter
    def allowed_formats(self, formats: int) -> None:
        self._tensor.formats = operator.index(formats)

    @property
    def broadcast_across_batch(self) -> bool:
        value = inference.value_of(self._tensor) if self._tensor.graph.has_implicit_batch else None
        return value is not None and value.shape[0] == 1

    @broadcast_across_batch.setter
    def broadcast_across_batch(self, is_shared: bool) -> None:
        if is_shared != self.broadcast_across_batch:
            self._complain("broadcast_across_batch", "only constants are shared by a batch. Repeat the data instead.")

    @property
    def is_network_input(self) -> bool:
        return self._tensor.declared is not None

    @property
    def is_network_output(self) -> bool:
        return self._tensor.is_output

    @property
    def is_shape_tensor(self) -> bool:
        return self._tensor in inference.shape_tensors(self._tensor.graph)

    @property
    def is_execution_tensor(self) -> bool:
        """Whether its elements are needed for anything but shapes."""
        shapes = inference.shape_tensors(self._tensor.graph)
        pending, seen = [self._tensor], set[TensorState]()
        while pending:
            tensor = pending.pop()
            if tensor not in shapes or (tensor.is_output and not tensor.is_shape_output):
                return True
            for reader in tensor.readers if tensor not in seen else ():
                if any(item is tensor and at not in reader.kind.shape_inputs for at, item in enumerate(reader.inputs)):
                    pending += filter(None, reader.outputs)
            seen.add(tensor)
        return False

    @property
    def dynamic_range(self) -> tuple[float, float] | None:
        return self._tensor.dynamic_range

    @dynamic_range.setter
    def dynamic_range(self, limits: Sequence[float]) -> None:
        if len(limits) != 2 or not self.set_dynamic_range(*limits):
            raise ValueError(f"A dynamic range is two finite numbers, the least first, not {limits!r}.")

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if not -math.inf < min <= max < math.inf:
            self._complain("set_dynamic_range", f"{min} to {max} is not a range. Give finite numbers, the least first.")
            return False
        self._tensor.dynamic_range = float(min), float(max)
        self._rescale()
        return True

    def reset_dynamic_range(self) -> None:
        self._tensor.dynamic_range = None
        self._rescale()

    def _rescale(self) -> None:
        """A dynamic range decides what the layers see of an INT8 input, and of a cast to INT8."""
        producer = self._tensor.producer
        if self._tensor.declared or (producer is not None and producer.kind.type is LayerType.CAST):
            self._redeclare()

    def set_dimension_name(self, index: int, name: str) -> None:
        """Dimensions of the inputs that have the same name have the same size."""
        pick(list(self.shape), index, "dimension")
        if declared := self._declaration("set_dimension_name"):
            declared.names[index] = expect(name, str, "A name")
            self._redeclare()

    def get_dimension_name(self, index: int) -> str | None:
        return self._tensor.declared.names.get(index) if self._tensor.declared else None

    def _declaration(self, call: str) -> Declaration | None:
        if self._tensor.declared is None:
            self._complain(call, f"{self.name!r} is not an input of the network, so its shape follows from its layer.")
        return self._tensor.declared

    def _redeclare(self) -> None:
        tensor = self._tensor
        if tensor.producer is None:
            tensor.value = None
        tensor.graph.changed([tensor.producer] if tensor.producer else tensor.readers)

    def _complain(self, call: str, problem: object) -> None:
        self._tensor.graph.complain(f"ITensor.{call}", problem)


def handle_of(tensor: TensorState) -> ITensor:
    """Always the same object, so that it can be a key."""
    handle: ITensor = tensor.handle or ITensor(tensor)
    tensor.handle = handle
    return handle


def tensor_in(graph: NetworkState, handle: ITensor) -> TensorState:
    tensor = expect(handle, ITensor, "A tensor")._tensor
    if tensor.graph is not graph:
        raise ModelError(f"The tensor {tensor.name!r} belongs to another network.")
    return tensor


def shape_objection(graph: NetworkState, shape: Sequence[int]) -> str | None:
    """Why an input can't have this shape, if it can't."""
    if graph.has_implicit_batch and min(shape, default=0) < 0:
        return f"The shape {shape} is dynamic, which needs a network that is created with the EXPLICIT_BATCH flag."
    if min(shape, default=0) < -1:
        return f"The shape {shape} has a size below -1, which is what stands for a dynamic one."
    return None


class ILayer:
    """A handle to a layer. It holds nothing else, so any subclass can be assigned to its `__class__`.

    Polygraphy shows each name that a subclass adds, private or not, so subclasses have attributes and no helpers.
    """

    __slots__ = ("__dict__", "__weakref__", "_layer")
    _kind: ClassVar[Kind | None] = None

    def __init__(self, layer: LayerState) -> None:
        self._layer = layer

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}", name=name, obj=self)
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ILayer) and other._layer is self._layer

    def __hash__(self) -> int:
        return hash(self._layer)

    def __repr__(self) -> str:
        return f"<{self.__class__.__name__} {self.name!r}>"

    @property
    def name(self) -> str:
        return self._layer.name

    @name.setter
    def name(self, name: str) -> None:
        self._layer.name = expect(name, str, "A name")

    @property
    def metadata(self) -> str:
        return self._layer.metadata

    @metadata.setter
    def metadata(self, metadata: str) -> None:
        self._layer.metadata = expect(metadata, str, "Metadata")

    @property
    def num_ranks(self) -> int:
        return 1

    @num_ranks.setter
    def num_ranks(self, count: int) -> None:
        if count != 1:
            self._complain("num_ranks", f"An engine runs on one device, so it must be 1, not {count}.")

    @property
    def type(self) -> Any:
        """A LayerType, except in the subclasses that have a `type` of their own."""
        return self._layer.graph.own(self._layer.kind.type)

    @property
    def num_inputs(self) -> int:
        return len(self._layer.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._layer.outputs)

    def get_input(self, index: int) -> ITensor | None:
        tensor = self._layer.input(index) if index >= 0 else None
        return handle_of(tensor) if tensor else None

    def get_output(self, index: int) -> ITensor | None:
        tensor = pick(self._layer.outputs, index, "output")
        return handle_of(tensor) if tensor else None

    def set_input(self, index: int, tensor: ITensor) -> None:
        layer = self._layer
        try:
            source = tensor_in(layer.graph, tensor)
            if not 0 <= operator.index(index) < (most := max(layer.kind.most_inputs, len(layer.inputs))):
                raise ModelError(f"Layer {layer.name!r} has no input {index}: it takes {most}, numbered from 0.")
            if layer.graph.has_implicit_batch and index >= len(layer.inputs):
                raise ModelError(f"Input {index} of {layer.name!r} needs a network with the EXPLICIT_BATCH flag.")
        except ModelError as error:
            self._complain("set_input", error)
        else:
            layer.connect(index, source)

    @property
    def precision(self) -> DataType:
        return DataType.FLOAT if self._layer.precision is None else self._layer.precision

    @precision.setter
    def precision(self, precision: DataType) -> None:
        if self._may_be_typed("precision", precision):
            self._layer.precision = precision

    @property
    def precision_is_set(self) -> bool:
        return self._layer.precision is not None

    def reset_precision(self) -> None:
        self._layer.precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        pick(self._layer.outputs, index, "output")
        if self._may_be_typed("set_output_type", dtype):
            self._layer.output_types[index] = dtype
            self._layer.graph.changed([self._layer])

    def get_output_type(self, index: int) -> DataType:
        tensor = pick(self._layer.outputs, index, "output")
        if index in self._layer.output_types:
            return self._layer.output_types[index]
        return inference.type_of(tensor) if tensor else DataType.FLOAT

    def output_type_is_set(self, index: int) -> bool:
        return index in self._layer.output_types

    def reset_output_type(self, index: int) -> None:
        self._layer.output_types.pop(index, None)
        self._layer.graph.changed([self._layer])

    def _problem(self) -> ModelError | None:
        """Why the shapes of its outputs can't be found: the error of this layer, or of one before it."""
        return inference.infer(self._layer)

    def _may_be_typed(self, call: str, dtype: DataType) -> bool:
        expect(dtype, DataType, "A type")
        if self._layer.graph.is_strongly_typed:
            self._complain(call, _STRONGLY_TYPED)
        return not self._layer.graph.is_strongly_typed

    def _complain(self, call: str, problem: object) -> None:
        self._layer.graph.complain(f"{self.__class__.__name__}.{call}", problem)
