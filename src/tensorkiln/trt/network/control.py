"""Loops and conditionals, and the layers at their boundaries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from tensorkiln.errors import ModelError
from tensorkiln.trt.error_policy import Logged, expect, reported
from tensorkiln.trt.network.enums import LayerType, LoopOutput, TripLimit
from tensorkiln.trt.network.handles import ILayer, ITensor
from tensorkiln.trt.network.layers import add_layer
from tensorkiln.trt.network.settings import Fixed, integer, switch
from tensorkiln.trt.network.state import Construct, Kind, NetworkState

Handle = TypeVar("Handle", bound=ILayer)


class ILoopBoundaryLayer(ILayer):
    @property
    def loop(self) -> ILoop | None:
        """None for a parsed model's loop, which is one layer."""
        return self._layer.construct.handle if self._layer.construct else None


class ITripLimitLayer(ILoopBoundaryLayer):
    _kind = Kind(LayerType.TRIP_LIMIT, "TripLimit", outputs=0)
    kind = Fixed(TripLimit.COUNT)


class IRecurrenceLayer(ILoopBoundaryLayer):
    _kind = Kind(LayerType.RECURRENCE, "Recurrence", 2)


class IIteratorLayer(ILoopBoundaryLayer):
    _kind = Kind(LayerType.ITERATOR, "Iterator")
    axis = integer()
    reverse = switch()


class ILoopOutputLayer(ILoopBoundaryLayer):
    _kind = Kind(LayerType.LOOP_OUTPUT, "LoopOutput", 2, shape_inputs=[1])
    kind = Fixed(LoopOutput.LAST_VALUE)
    axis = integer()


class IIfConditionalBoundaryLayer(ILayer):
    @property
    def conditional(self) -> IIfConditional | None:
        """None for a parsed model's conditional, which is one layer."""
        return self._layer.construct.handle if self._layer.construct else None


class IConditionLayer(IIfConditionalBoundaryLayer):
    _kind = Kind(LayerType.CONDITION, "Condition", outputs=0)


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer):
    _kind = Kind(LayerType.CONDITIONAL_INPUT, "ConditionalInput")


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer):
    _kind = Kind(LayerType.CONDITIONAL_OUTPUT, "ConditionalOutput", 2, label="Output")


class _Boundaries(Logged):
    def __init__(self, graph: NetworkState) -> None:
        super().__init__(graph.logger)
        is_loop = isinstance(self, ILoop)
        word = "Loop" if is_loop else "Conditional"
        if graph.has_implicit_batch:
            raise ModelError(f"A {word.lower()} needs a network with the EXPLICIT_BATCH flag.")
        self._construct = Construct(graph, f"(Unnamed {word}* {len(graph.constructs)})", is_loop, handle=self)
        graph.constructs.append(self._construct)

    @property
    def name(self) -> str:
        return self._construct.name

    @name.setter
    def name(self, name: str) -> None:
        self._construct.name = expect(name, str, "A name")

    def _add(self, handle_class: type[Handle], inputs: Sequence[ITensor], kind: Any = None, **settings: Any) -> Handle:
        handle = add_layer(self._construct.graph, handle_class, inputs, settings, {"kind": kind})
        handle._layer.construct = self._construct
        self._construct.boundaries.append(handle._layer)
        return handle


class ILoop(_Boundaries):
    @reported(None)
    def add_trip_limit(self, tensor: ITensor, kind: TripLimit) -> ITripLimitLayer:
        if any(layer.settings["kind"] is kind for layer in self._construct.boundaries):
            raise ModelError(f"The loop {self.name!r} already has a limit of kind {kind}.")
        return self._add(ITripLimitLayer, [tensor], expect(kind, TripLimit, "The kind"))

    @reported(None)
    def add_recurrence(self, initial_value: ITensor) -> IRecurrenceLayer:
        return self._add(IRecurrenceLayer, [initial_value])

    @reported(None)
    def add_iterator(self, tensor: ITensor, axis: int = 0, reverse: bool = False) -> IIteratorLayer:
        return self._add(IIteratorLayer, [tensor], axis=axis, reverse=reverse)

    @reported(None)
    def add_loop_output(self, tensor: ITensor, kind: LoopOutput, axis: int = 0) -> ILoopOutputLayer:
        return self._add(ILoopOutputLayer, [tensor], expect(kind, LoopOutput, "The kind"), axis=axis)


class IIfConditional(_Boundaries):
    @reported(None)
    def set_condition(self, condition: ITensor) -> IConditionLayer:
        if self._construct.of_type(LayerType.CONDITION):
            raise ModelError(f"{self.name!r} already has a condition. Change it with that layer's set_input.")
        return self._add(IConditionLayer, [condition])

    @reported(None)
    def add_input(self, input: ITensor) -> IIfConditionalInputLayer:
        return self._add(IIfConditionalInputLayer, [input])

    @reported(None)
    def add_output(self, true_subgraph_output: ITensor, false_subgraph_output: ITensor) -> IIfConditionalOutputLayer:
        return self._add(IIfConditionalOutputLayer, [true_subgraph_output, false_subgraph_output])
