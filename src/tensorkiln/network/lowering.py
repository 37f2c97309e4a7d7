"""Lowering a network to a graph of primitives. It reads the network and changes nothing."""

from __future__ import annotations

import dataclasses
import functools
import graphlib
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import induction, limits, primitives, sizes
from tensorkiln.ir.assumptions import Assumptions
from tensorkiln.ir.fold import size_tensor, sketching
from tensorkiln.ir.graph import Guard, ModelGraph, Value, ordered
from tensorkiln.ir.ops import core, data_dependent_sizes, loops, views
from tensorkiln.ir.sizes import Shape
from tensorkiln.network import equal_dimensions
from tensorkiln.network.bounds import Bound, MissingBound, is_input, missing_bound
from tensorkiln.network.network import Layer, Network, Tensor
from tensorkiln.network.reach import with_reachable_mins

log = logging.getLogger(__name__)


class LoweringError(ModelError):
    """`deciding_inputs` are those whose contents a build would have to know, to get past the problems."""

    def __init__(
        self, message: str, deciding_inputs: frozenset[str] = frozenset(), missing: Sequence[MissingBound] = ()
    ) -> None:
        super().__init__(message)
        self.missing = missing
        self.deciding_inputs = deciding_inputs


def lower(network: Network, shapes: Mapping[str, Shape], bounds: Mapping[str, Bound] | None = None) -> ModelGraph:
    """The graph for inputs of these shapes. Raises ModelError, naming each layer that can't be lowered."""
    graph, used = lower_with_bounds(network, shapes, bounds or {})
    _warn_of_unused((bounds or {}).keys() - used)
    return graph


def lower_reachable(network: Network, shapes: Mapping[str, Shape], bounds: Mapping[str, Bound]) -> ModelGraph:
    """As `lower`, but without the smallest sizes of the profile where the model refuses those.

    Bounds on sizes don't know of guards. Left in, a length that no window fits would make later sizes seem to reach 0,
    so they would not cancel in a Reshape, and would be planned for far more memory than any run needs.
    """
    minimums: list[Guard] = []
    try:
        graph, used = lower_with_bounds(network, shapes, bounds, minimums=minimums)
    except ModelError:
        if (raised := with_reachable_mins(network, shapes, minimums)) == shapes:
            raise
        return lower_reachable(network, raised, bounds)
    if (raised := with_reachable_mins(network, shapes, minimums)) != shapes:
        return lower_reachable(network, raised, bounds)
    _warn_of_unused(bounds.keys() - used)
    return _with_equal_dimensions(graph, network, shapes, bounds)


def _with_equal_dimensions(
    graph: ModelGraph, network: Network, shapes: Mapping[str, Shape], bounds: Mapping[str, Bound]
) -> ModelGraph:
    """For the same runs, but with one symbol for dimensions that it takes to be equal, if that helps."""
    guards = equal_dimensions.equalities(graph)
    same = equal_dimensions.representatives(guards)
    if not same or not equal_dimensions.would_gain(graph, same):
        return graph
    try:
        simpler, _ = lower_with_bounds(network, shapes, bounds, same=same)
    except ModelError:
        return graph
    return dataclasses.replace(simpler, guards=(*guards, *simpler.guards), assumptions=graph.assumptions)


def _warn_of_unused(bounds: Iterable[str]) -> None:
    for name in bounds:
        log.warning("The bound for %r has no effect. To bound a count, such as NonZero's, name that layer.", name)


def lower_with_bounds(
    network: Network,
    shapes: Mapping[str, Shape],
    bounds: Mapping[str, Bound],
    assumptions: Assumptions | None = None,
    *,
    minimums: list[Guard] | None = None,
    same: Mapping[sizes.Symbol, sizes.Symbol] | None = None,
) -> tuple[ModelGraph, set[str]]:
    """With the names of those that had an effect. `minimums` gets the scope's, also if the lowering fails.

    Layers see the inputs' symbols as `same` replaces them. The caller guards that they are equal.
    """
    taken = [symbol.number for shape in shapes.values() for symbol in sizes.symbols(*shape)]
    layer_bounds = {name: bound.extent for name, bound in bounds.items()}
    numbers, assumptions = itertools.count(max(taken, default=-1) + 1), assumptions or Assumptions()
    scope = core.Scope(numbers, layer_bounds, assumptions=assumptions, may_be_skipped=bool(assumptions.forced))
    scope.minimums = [] if minimums is None else minimums
    lowering = _Lowering(bounds)
    inputs: dict[str, Value] = {}
    input_sizes: dict[str, tuple[sizes.Symbol, ...]] = {}
    values: dict[Tensor, Value] = {}
    for entry in network.inputs:
        name = entry.tensor.name
        _check_input(name, shapes[name])
        source = primitives.StateInput(name) if entry.is_state else primitives.Input(name)
        value = inputs[name] = values[entry.tensor] = Value(source, (), entry.dtype, shapes[name])
        lowering.names[value] = name
        if same:
            values[entry.tensor] = views.relabel(value, equal_dimensions.respelled(value.shape, same))
        if name in bounds:
            ranges = enumerate(bounds[name].limits(name, value))
            symbols = [sizes.Symbol(next(scope.numbers), f"{name}({place})", *limit) for place, limit in ranges]
            input_sizes[name] = tuple(symbols)
            elements = [symbol.low if symbol.low == symbol.high else symbol for symbol in symbols]
            values[entry.tensor] = size_tensor(elements, value.shape, value.dtype)
    with core.within(scope), limits.counting():
        for tensor in _switches(network, shapes):
            input_sizes[tensor.name] = (flag := sizes.Symbol(next(scope.numbers), tensor.name, 0, 1, 1),)
            outcome = core.decide(flag, f"the branch for that value of {tensor.name!r} can't be built")
            values[tensor] = size_tensor([int(outcome)], values[tensor].shape, DType.BOOL)
        try:
            results = lowering.run(network, values)
        except ModelError as error:
            raise LoweringError(str(error), frozenset(lowering.deciding_inputs), lowering.missing) from None
    outputs = {tensor.name: value for tensor, value in zip(network.outputs, results, strict=True)}
    for name, value in outputs.items():
        if isinstance(value.primitive, primitives.Aggregate):
            raise ModelError(f"The output {name!r} is a sequence or an optional, but only tensors can be outputs.")
        if value.dtype is DType.FLOAT8 or value.dtype.bits == 4:
            kind = f"{value.dtype.bits}-bit {'floats' if value.dtype.is_float else 'integers'}"
            raise ModelError(f"The output {name!r} holds {kind}, which is not supported. Dequantise it.")
    guards, effects = tuple(scope.guards.values()), tuple(scope.effects)
    graph = ModelGraph(
        inputs,
        outputs,
        guards,
        effects,
        lowering.names,
        input_sizes,
        frozenset(scope.wide_layers),
        lowering.aliases,
        assumptions,
    )
    return graph, scope.used_bounds | input_sizes.keys()


def _switches(network: Network, shapes: Mapping[str, Shape]) -> list[Tensor]:
    """The flags that choose a branch which reads the state, as in a merged decoder.

    Each value gets a version of the graph. That has no branch, so it can change the state in place.
    """
    state = {own.tensor for own in network.inputs if own.is_state}
    tests = {own.inputs[0] for own in network.layers if len(own.bodies) == 2 and not state.isdisjoint(own.reads)}
    flags = (own.tensor for own in network.inputs if own.dtype is DType.BOOL and not own.is_state)
    return [own for own in flags if own in tests and sizes.product(shapes[own.name]) == 1]


def _check_input(name: str, shape: Shape) -> None:
    try:
        limits.check_shape(shape)
    except limits.LimitError as error:
        raise limits.LimitError(f"Input {name!r} is too large: {error}.") from None


def inline(network: Network, *arguments: Value) -> list[Value]:
    """Lower a network as a part of the layer that is being lowered."""
    return _Lowering({}, is_inline=True).call(network, {}, *arguments)


class _Lowering:
    def __init__(self, bounds: Mapping[str, Bound], *, is_inline: bool = False) -> None:
        self._bounds = bounds
        self._is_inline = is_inline
        self.names: dict[Value, str] = {}
        self.aliases: dict[str, str] = {}
        self.deciding_inputs: set[str] = set()
        self.missing: list[MissingBound] = []

    def call(self, body: Network, outer: Mapping[Tensor, Value], *arguments: Value) -> list[Value]:
        if len(arguments) != len(body.parameters):
            raise ModelError(f"its body takes {len(body.parameters)} inputs, but is given {len(arguments)}")
        return self.run(body, {**outer, **dict(zip(body.parameters, arguments, strict=True))})

    def run(self, network: Network, values: dict[Tensor, Value]) -> list[Value]:
        layers = needed_layers(network)
        read = set(network.reads)
        problems: list[ModelError] = []
        unknown: set[Tensor | None] = set()
        for layer in layers:
            if not unknown.intersection(layer.reads):
                try:
                    self._lower(layer, values, read)
                except ModelError as error:
                    if self._is_inline or isinstance(error, limits.LimitError):
                        raise
                    problems.append(error)
            unknown.update(tensor for tensor in layer.outputs if tensor not in values)
        if problems:
            mismatched = all(isinstance(problem, core.MismatchError) for problem in problems)
            raise (core.MismatchError if mismatched else ModelError)("\n".join(map(str, problems)))
        return [_value_of(tensor, values, "an output") for tensor in network.outputs]

    def _lower(self, layer: Layer, values: dict[Tensor, Value], read: set[Tensor]) -> None:
        operands = [
            _value_of(tensor, values, f"an input of layer {layer.name!r}") if tensor else None
            for tensor in layer.inputs
        ]
        attributes = {
            name: functools.partial(self.call, item, values) if isinstance(item, Network) else item
            for name, item in layer.attributes.items()
        }
        try:
            with core.building(core.layer_name() if self._is_inline else layer.name):
                limits.count_layers()
                results = layer.operator.lower(dataclasses.replace(layer, attributes=attributes), operands)
                for tensor, result in zip(layer.outputs, results, strict=False):
                    if tensor is not None:
                        if not sketching.get():
                            loops.check_growth(result.shape)
                            limits.check_shape(result.shape)
                        values[tensor] = self._bounded(tensor.name, result)
                        if (first := self.names.setdefault(result, tensor.name)) != tensor.name:
                            self.aliases[tensor.name] = first
            for place, tensor in enumerate(layer.outputs[len(results) :], len(results)):
                if tensor is not None and tensor in read:
                    raise ModelError(f"output {place} ({tensor.name!r}) is not supported")
        except ModelError as error:
            if self._is_inline:
                raise
            given = ", ".join(str(operand) for operand in operands if operand is not None)
            complaint = str(error).removesuffix(".")
            self._note_needs(error, f"Layer {layer.name!r} ({layer.operator.name}): {complaint}", layer, operands)
            kind = type(error) if isinstance(error, core.MismatchError | limits.LimitError) else ModelError
            raise kind(f"Layer {layer.name!r} ({layer.operator.name} of {given}): {complaint}.") from None

    def _bounded(self, name: str, value: Value) -> Value:
        used = core.scope().used_bounds
        # Some exporters give a layer and its result the same name.
        if name not in self._bounds or (name == core.layer_name() and name in used):
            return value
        # What follows from shapes needs no bound, but one may be tighter than a loop's on its counter.
        counts = sizes.symbols(*core.scope().counters) & sizes.symbols(*induction.sizes_in(value))
        if isinstance(value.primitive, primitives.Constant | primitives.SizeTensor) and not counts:
            return value
        used.add(name)
        return data_dependent_sizes.read(
            value, self._bounds[name].limits(name, value), name, data_dependent_sizes.WIDER_BOUND
        )

    def _note_needs(self, error: ModelError, reason: str, layer: Layer, operands: Sequence[Value | None]) -> None:
        deciding: Sequence[Value | None] = ()
        if isinstance(error, loops.EndlessLoopError):
            deciding = operands[: error.loop == layer.name]
            self.missing.append(MissingBound(reason, error.loop))
        elif isinstance(error, core.NotKnownError):
            deciding = [error.value]
            if isinstance(error, core.UnboundedError):
                self.missing.append(missing_bound(reason, error, self.names, layer.name))
        sources = ordered(filter(None, deciding))
        self.deciding_inputs.update(self.names[value] for value in sources if is_input(value))


def _value_of(tensor: Tensor, values: dict[Tensor, Value], reader: str) -> Value:
    if tensor not in values:
        if tensor.weights is None:
            raise ModelError(f"The tensor {tensor.name!r}, {reader}, is not produced by anything in the model.")
        limits.count_stored(tensor.weights.nbytes)
        values[tensor] = core.constant(
            tensor.weights if _may_be_weights(tensor.weights) else np.asarray(tensor.weights)
        )
    return values[tensor]


def _may_be_weights(array: Array) -> bool:
    """Rather than sizes, positions or a mask, which decide what the kernels are."""
    dtype = DType.of(array.dtype)
    return array.size > 0 and (dtype.is_float or (dtype.is_integer and dtype.bits <= 32 and array.size > 1))


def needed_layers(network: Network) -> list[Layer]:
    """The layers that the outputs depend on, each after those that it reads from."""
    producers = {tensor: layer for layer in network.layers for tensor in layer.outputs if tensor is not None}
    sources: dict[Layer, list[Layer]] = {}
    pending = [producers[tensor] for tensor in network.outputs if tensor in producers]
    pending += [layer for layer in network.layers if layer.operator.has_effects]
    while pending:
        layer = pending.pop()
        if layer not in sources:
            sources[layer] = [producers[tensor] for tensor in layer.reads if tensor in producers]
            pending += sources[layer]
    places = {layer: place for place, layer in enumerate(network.layers) if layer in sources}
    if all(places[source] < place for layer, place in places.items() for source in sources[layer]):
        return list(places)
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        names = ", ".join(repr(layer.name) for layer in error.args[1][1:])
        raise ModelError(f"The model has a cycle: layers {names} each need the result of another.") from None
