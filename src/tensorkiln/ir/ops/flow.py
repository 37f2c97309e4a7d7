"""Branches and loops. Their bodies are Python functions over values, which are traced into graphs."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.graph import Graph, Value, next_serial, ordered
from tensorkiln.ir.ops import arithmetic, core, views
from tensorkiln.ir.sizes import Shape, Size, Symbol

log = logging.getLogger(__name__)

UNLIMITED = 2**30
"""The trip count of a loop that only its condition ends."""

_LEAVES = (primitives.Constant, primitives.SizeTensor, primitives.State)


class EndlessLoopError(ModelError):
    def __init__(self) -> None:
        super().__init__("its results grow, and nothing bounds its iterations")


@dataclass(frozen=True)
class Iteration:
    """What one pass through a loop's body gives."""

    carried: Sequence[Value]
    emitted: Sequence[Value] = ()
    """These are stacked along a new first dimension."""
    proceed: Size = 1


Step: TypeAlias = Callable[[Size, list[Value]], Iteration]


class _Trace:
    """The making of one body, which is everything that is built inside `with core.within(trace.scope)`."""

    def __init__(self, *counters: Size) -> None:
        outer = core.scope()
        self.scope = dataclasses.replace(
            outer,
            counters=outer.counters + counters,
            may_be_skipped=outer.may_be_skipped or not counters,
            guards={},
            effects=[],
            reads=dict(outer.reads),
        )
        self._start = next_serial()

    def body(
        self, captures: list[Value], outputs: Sequence[Value], assigned: Sequence[Size], carried: int = 0
    ) -> control.Body:
        """Whatever it uses from outside is added to `captures`, the operands that follow the carried ones."""
        inputs: dict[str, Value] = {}
        inner: dict[Value, Value] = {}

        def is_captured(value: Value) -> bool:
            return value.serial < self._start and not isinstance(value.primitive, _LEAVES)

        def inside(value: Value) -> Value:
            if value not in inner:
                if value not in captures:
                    captures.append(value)
                place = carried + captures.index(value)
                inner[value] = inputs[str(place)] = _parameter(place, value.dtype, value.shape)
            return inner[value]

        for value in ordered([*self.scope.effects, *outputs], stop=is_captured):
            inner[value] = value.with_operands([inside(operand) for operand in value.operands])
            if isinstance(value.primitive, primitives.Parameter):
                inputs[value.primitive.name] = value
        results = {str(place): inside(value) for place, value in enumerate(outputs)}
        effects = tuple(map(inside, self.scope.effects))
        return control.Body(Graph(inputs, results, tuple(self.scope.guards.values()), effects), tuple(assigned))


def _parameter(place: int, dtype: DType, shape: Sequence[Size]) -> Value:
    return Value(primitives.Parameter(str(place)), (), dtype, tuple(shape))


def _is_older(size: Size, number: int) -> bool:
    """Whether all its symbols were made before the one of that number."""
    return all(symbol.number < number for symbol in sizes.symbols(size))


def _check_tensors(values: Sequence[Value]) -> None:
    if any(isinstance(value.primitive, primitives.Bundle) for value in values):
        raise ModelError("a sequence or an optional can't pass through a loop, or a branch that is chosen at run time")


def conditional(test: Size, *branches: Callable[[], Sequence[Value]]) -> Sequence[Value]:
    """The first branch's results if `test`, which is 0 or 1, is 1; else the second's."""
    if isinstance(test, int):
        return branches[1 - test]()

    def only(place: int, reason: str) -> Sequence[Value]:
        core.require_equal(test, 1 - place, f"the {('else', 'then')[place]} branch can't be taken, as {reason}")
        return branches[place]()

    first_number, usual = next(core.scope().numbers), 1 - sizes.typical(test)
    traces: list[_Trace] = []
    outputs: list[Sequence[Value]] = []
    for place, branch in enumerate(branches):
        traces.append(_Trace())
        try:
            with core.within(traces[-1].scope):
                outputs.append(branch())
        except core.MismatchError as error:
            reason = f"it does not fit the shapes that were built for. {str(error).removesuffix('.')}"
            results = only(1 - place, reason)
            log.warning("A run will fail if it takes one branch of layer %r, as %s.", core.layer_name(), reason)
            return results
        _check_tensors(outputs[-1])
    pairs = list(zip(*outputs, strict=False))
    if len(outputs[0]) != len(outputs[1]) or any(one.dtype != other.dtype for one, other in pairs):
        raise ModelError(f"one branch gives {list(outputs[0])}, but the other {list(outputs[1])}")
    if any(one.rank != other.rank for one, other in pairs):
        if sizes.unknowns(test):
            raise ModelError(f"data chooses between {list(outputs[0])} and {list(outputs[1])}, of different ranks")
        return only(usual, "its results have another rank than at the opt shape; build an engine for such shapes alone")

    assigned: dict[Symbol, Shape] = {}

    def merged(*options: Size) -> Size:
        if options[0] == options[1] and _is_older(options[0], first_number):
            return options[0]
        low, high = max(min(map(sizes.low, options)), 0), max(0, *map(sizes.high, options))
        symbol = core.unknown(core.layer_name(), low, sizes.typical(options[usual]), high)
        assigned[symbol] = options
        return symbol

    signature = tuple((one.dtype, tuple(map(merged, one.shape, other.shape))) for one, other in pairs)
    operands: list[Value] = []
    then, otherwise = (
        traces[place].body(operands, outputs[place], [options[place] for options in assigned.values()])
        for place in range(2)
    )
    results = core.perform(control.Conditional(signature, test, (then, otherwise), tuple(assigned)), operands)
    return [
        _chosen_sizes(test, pair[0], pair[1], first_number) or result
        for pair, result in zip(pairs, results, strict=True)
    ]


def _chosen_sizes(test: Size, one: Value, other: Value, first_number: int) -> Value | None:
    """A choice between two shapes stays a shape."""
    for value in (one, other):
        elements = value.primitive.elements if isinstance(value.primitive, primitives.SizeTensor) else ()
        if (value.array is None and not elements) or not all(_is_older(size, first_number) for size in elements):
            return None
    return arithmetic.where(core.size_scalar(test, DType.BOOL), one, other) if one.shape == other.shape else None


def loop(trips: Size, initial: Sequence[Value], step: Step, *, proceed: Size = 1) -> list[Value]:
    """Call `step` with 0, 1, 2 and so on, at most `trips` times, while it says to proceed.

    Returns the last carried values, and then the stacks. A carried value may change its shape, but not its rank.
    """
    _check_tensors(initial)
    if trips == 1 and proceed == 1:
        once = step(0, list(initial))
        return [*once.carried, *(views.unsqueeze(value, [0]) for value in once.emitted)]
    name, trips = core.layer_name(), sizes.clamp(trips, 0, UNLIMITED)
    most = min(sizes.high(trips), core.scope().most_iterations.get(name, UNLIMITED))
    first_number = next(core.scope().numbers)
    done, going = core.unknown(name, 0, sizes.typical(trips), most), core.unknown(name, 0, 1, 1)
    counter = core.unknown(name, 0, 0, max(most - 1, 0))
    dimensions = _Dimensions(initial, most)
    while True:
        trace, shapes = _Trace(counter), dimensions.shapes()
        with core.within(trace.scope):
            iteration = step(counter, [_parameter(at, initial[at].dtype, shape) for at, shape in enumerate(shapes)])
            _check_tensors([*iteration.carried, *iteration.emitted])
            if dimensions.are_enough_for(iteration.carried):
                if most < sizes.high(trips):
                    core.require_at_least(most, done + 1, "the loop goes past its --bound of {left} iterations")
                break
    if iteration.emitted and most == UNLIMITED:
        raise EndlessLoopError
    if not all(_is_older(size, first_number) for value in iteration.emitted for size in value.shape):
        raise ModelError("the results that it stacks must have the same shape in every iteration")
    is_counted = proceed == 1 and iteration.proceed == 1
    length = sizes.minimum(trips, most) if is_counted else done
    signature = [(value.dtype, shape) for value, shape in zip(initial, shapes, strict=True)]
    signature += [(value.dtype, (length, *value.shape)) for value in iteration.emitted]
    captures: list[Value] = []
    following = [done + 1, iteration.proceed, *(iteration.carried[at].shape[axis] for at, axis in dimensions.varying)]
    primitive = control.Loop(
        tuple(signature),
        test=(trips - done) * going,
        body=trace.body(captures, [*iteration.carried, *iteration.emitted], following, len(initial)),
        symbols=(done, going, *dimensions.varying.values()),
        initial=(0, proceed, *(initial[at].shape[axis] for at, axis in dimensions.varying)),
        counter=counter,
        carried=len(initial),
    )
    return core.perform(primitive, [*initial, *captures])


class _Dimensions:
    """The shapes of a loop's carried values, which widen until they cover every iteration's."""

    def __init__(self, initial: Sequence[Value], most_iterations: int) -> None:
        self._initial = initial
        self._most_iterations = most_iterations
        self._grown: set[tuple[int, int]] = set()
        self.varying: dict[tuple[int, int], Symbol] = {}

    def shapes(self) -> list[Shape]:
        return [
            tuple(self.varying.get((place, axis), size) for axis, size in enumerate(value.shape))
            for place, value in enumerate(self._initial)
        ]

    def are_enough_for(self, carried: Sequence[Value]) -> bool:
        """If not, they are widened, and the body has to be traced again."""
        kinds = [[(value.dtype, value.rank) for value in values] for values in (self._initial, carried)]
        if kinds[0] != kinds[1]:
            raise ModelError(f"its body turns {list(self._initial)} into {list(carried)}")
        before = dict(self.varying)
        for place, (shape, value) in enumerate(zip(self.shapes(), carried, strict=True)):
            for axis, (old, new) in enumerate(zip(shape, value.shape, strict=True)):
                if old != new:
                    self._cover((place, axis), old, new)
        return before == self.varying

    def _cover(self, key: tuple[int, int], old: Size, new: Size) -> None:
        start = self._initial[key[0]].shape[key[1]]
        if key not in self.varying:
            high = max(sizes.high(start), sizes.high(new))
        elif key in self._grown or sizes.high(new) <= sizes.high(old):
            core.require_at_least(sizes.high(old), new, "a carried size grows to {right}, past its room of {left}")
            return
        elif self._most_iterations == UNLIMITED:
            raise EndlessLoopError
        else:
            self._grown.add(key)
            high = sizes.high(start) + self._most_iterations * sizes.high(new - old)
        self.varying[key] = core.unknown(core.layer_name(), 0, sizes.typical(start), high)
