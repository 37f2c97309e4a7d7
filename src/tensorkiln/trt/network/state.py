"""The state behind a network's ITensor and ILayer handles, kept apart so that a handle's class can be changed."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import registry
from tensorkiln.ir.graph import Value
from tensorkiln.ir.sizes import Symbol
from tensorkiln.trt.blueprint import DOMAIN
from tensorkiln.trt.enums import Enum, Severity, TensorLocation, WeightsRole
from tensorkiln.trt.logger import ILogger, tell
from tensorkiln.trt.network.enums import LayerType
from tensorkiln.trt.values import DataType

T = TypeVar("T")
WeightsKey: TypeAlias = tuple[int, int, str]


def key_of(weights: Array) -> WeightsKey:
    """Weights are the same if they are the same memory."""
    return weights.ctypes.data, weights.size, weights.dtype.name


class WeightsSlot(NamedTuple):
    """Weights that a layer holds."""

    array: Array
    role: WeightsRole | None


@dataclass(frozen=True)
class Kind:
    """What all the layers of one class share."""

    type: Enum
    op_type: str
    """Of its nodes."""
    most_inputs: int = 1
    outputs: int = 1
    shape_inputs: Sequence[int] = ()
    """The places of the inputs whose elements are sizes."""
    takes_implicit_batch: bool = True
    label: str = ""
    """What default names have in the place of `op_type`."""
    second_output: str = ""
    """How that one's default name ends, where outputs are not simply numbered."""


@dataclass(eq=False, repr=False)
class TensorState:
    graph: NetworkState
    name: str
    producer: LayerState | None = None
    readers: list[LayerState] = field(default_factory=list)
    declared: Declaration | None = None
    """For an input of the network."""
    weights: Array | None = None
    """For a parsed model's constant, which has no layer."""
    weights_name: str = ""
    outer_type: DataType | None = None
    """The type that the user has set for it as an input or output."""
    is_output: bool = False
    is_shape_output: bool = False
    is_debug: bool = False
    dynamic_range: tuple[float, float] | None = None
    formats: int = 1
    location: TensorLocation | None = None
    value: Value | None = None
    """What inference has found."""
    handle: Any = None

    @property
    def code_scale(self) -> float | None:
        """The step between the INT8 values that cover its dynamic range."""
        return None if self.dynamic_range is None else max(map(abs, self.dynamic_range)) / 127


@dataclass
class Declaration:
    dtype: DataType
    """As the layers see it."""
    shape: tuple[int, ...]
    names: dict[int, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class LayerState:
    graph: NetworkState
    kind: Kind
    name: str
    inputs: list[TensorState | None] = field(default_factory=list)
    outputs: list[TensorState | None] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    weights: dict[int, WeightsSlot] = field(default_factory=dict)
    """By their place among its node's inputs. A tensor in the same place comes first."""
    node: onnx.NodeProto | None = None
    """What it stands for, if it is not one of TensorRT's own layers. Its settings are then only for show."""
    construct: Construct | None = None
    """The loop or conditional that it is a boundary of."""
    metadata: str = ""
    precision: DataType | None = None
    output_types: dict[int, DataType] = field(default_factory=dict)
    most_iterations: int | None = None
    """For a parsed loop that needs a bound."""
    is_stale: bool = True
    problem: ModelError | None = None
    """Why its outputs have no values."""
    attention: Any = None
    """The IAttention that it is a boundary of."""

    @property
    def is_entry(self) -> bool:
        """Whether its output is where the inside of a loop or conditional starts."""
        return self.kind.type in (LayerType.RECURRENCE, LayerType.ITERATOR, LayerType.CONDITIONAL_INPUT)

    @property
    def is_exit(self) -> bool:
        return self.kind.type in (LayerType.LOOP_OUTPUT, LayerType.CONDITIONAL_OUTPUT)

    @property
    def lowering(self) -> registry.Lowering:
        found = registry.find(DOMAIN, self.kind.op_type, 1)
        assert found is not None, self.kind
        return found

    @property
    def code_scale(self) -> float | None:
        """Under weak typing, a cast to INT8 quantises by its output's dynamic range."""
        is_cast = self.kind.type is LayerType.CAST and self.node is None
        if not is_cast or self.settings.get("to_type") is not DataType.INT8 or self.graph.is_strongly_typed:
            return None
        return next(filter(None, self.outputs)).code_scale or None

    def quantised_type(self, output: TensorState) -> DataType | None:
        """What a quantising layer is asked to make. The graph holds INT4, FP4 and E8M0 in wider types."""
        if self.node is not None or self.kind.type not in (LayerType.QUANTIZE, LayerType.DYNAMIC_QUANTIZE):
            return None
        return self.settings.get(("to_type", "scale_type")[self.outputs.index(output)])

    def input(self, place: int) -> TensorState | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def operands(self) -> list[TensorState | WeightsSlot | None]:
        """Its node's inputs."""
        filled = {place: slot for place, slot in self.weights.items() if slot.array.size or place == 0}
        count = max(len(self.inputs), max(filled, default=-1) + 1)
        return [self.input(place) or filled.get(place) for place in range(count)]

    def attributes(self) -> dict[str, Any]:
        """Its node's: its settings, and the facts about it and its network that its lowering asks for."""
        output = next(iter(self.outputs), None)
        facts = {
            "implicit_batch": self.graph.has_implicit_batch,
            "strongly_typed": self.graph.is_strongly_typed,
            "code_scale": self.code_scale,
            "output_type": self.output_types.get(0, output and output.outer_type),
        }
        wanted: Mapping[str, inspect.Parameter] = self.lowering.signature.parameters
        given = {name: fact for name, fact in facts.items() if name in wanted} | self.settings
        return {name: item.name if isinstance(item, Enum) else item for name, item in given.items() if item is not None}

    def connect(self, place: int, tensor: TensorState | None) -> None:
        self.inputs += [None] * (place + 1 - len(self.inputs))
        if old := self.inputs[place]:
            old.readers.remove(self)
        if tensor:
            tensor.readers.append(self)
        self.inputs[place] = tensor
        self.graph.changed([self])


@dataclass(eq=False, repr=False)
class Construct:
    """A loop or a conditional. What is inside it follows from what depends on its boundaries."""

    graph: NetworkState
    name: str
    is_loop: bool
    boundaries: list[LayerState] = field(default_factory=list)
    handle: Any = None

    def of_type(self, layer_type: LayerType) -> list[LayerState]:
        return [layer for layer in self.boundaries if layer.kind.type is layer_type]


@dataclass(eq=False, repr=False)
class NetworkState:
    logger: ILogger
    has_implicit_batch: bool
    is_strongly_typed: bool
    classes: Mapping[str, type]
    """By name, the classes and enumerations that its version of the API has in the place of version 10's."""
    numbers_outputs: bool = False
    """Whether default names end in 1, 2 and so on for every layer that has several outputs, as in version 8."""
    layers: list[LayerState] = field(default_factory=list)
    constructs: list[Construct] = field(default_factory=list)
    attentions: list[object] = field(default_factory=list)
    """Each takes a number among the layers' default names."""
    inputs: list[TensorState] = field(default_factory=list)
    outputs: list[TensorState] = field(default_factory=list)
    opsets: dict[str, int] = field(default_factory=lambda: {"": onnx.defs.onnx_opset_version(), DOMAIN: 1})
    functions: list[onnx.FunctionProto] = field(default_factory=list)
    plugins: list[object] = field(default_factory=list)
    """The handles by which its nodes find their plugins, which it keeps alive."""
    weights_names: dict[WeightsKey, str | None] = field(default_factory=dict)
    """It has every array that a layer has been given."""
    symbols: dict[object, Symbol] = field(default_factory=dict)
    numbers: itertools.count[int] = field(default_factory=itertools.count)
    reads: dict[Value, Value] = field(default_factory=dict)
    parsed: tuple[str | bytes, Path | None] | None = None
    """The path or the bytes of the ONNX model that was parsed into it, and the path that its weights are beside."""
    logged_problems: set[ModelError] = field(default_factory=set)
    shape_tensors: set[TensorState] | None = None
    """None until they are asked for, and again after a change."""

    def next_names(self, op_type: str, outputs: int) -> tuple[str, list[str]]:
        """What the next layer and its outputs are called until the user names them."""
        name = f"(Unnamed Layer* {len(self.layers) + len(self.attentions)}) [{op_type}]"
        return name, [f"{name}_output" + f"_{place + 1}" * (outputs > 1) for place in range(outputs)]

    def add_layer(self, kind: Kind, inputs: Sequence[TensorState | None], settings: Mapping[str, Any]) -> LayerState:
        name, output_names = self.next_names(kind.label or kind.op_type, kind.outputs)
        if kind.second_output and not self.numbers_outputs:
            output_names = [f"{name}_output", f"{name}_output{kind.second_output}"]
        layer = LayerState(self, kind, name, settings=dict(settings))
        for place, tensor in enumerate(inputs):
            layer.connect(place, tensor)
        layer.outputs = [TensorState(self, own, layer) for own in output_names]
        self.layers.append(layer)
        return layer

    def changed(self, layers: Iterable[LayerState]) -> None:
        """Forget what has been inferred for these and for all that depends on them."""
        self.shape_tensors = None
        pending = list(layers)
        while pending:
            layer = pending.pop()
            if not layer.is_stale:
                layer.is_stale = True
                pending += (reader for tensor in filter(None, layer.outputs) for reader in tensor.readers)

    def own(self, item: T) -> T:
        """A member of an enumeration as its version of the API has it; anything else as it is."""
        members: Any = self.classes.get(type(item).__name__)
        return members.__members__.get(item.name, item) if members and isinstance(item, Enum) else item

    def complain(self, call: str, problem: object) -> None:
        tell(self.logger, Severity.ERROR, f"{call}: {problem}")

    def warn(self, message: str) -> None:
        tell(self.logger, Severity.WARNING, message)
