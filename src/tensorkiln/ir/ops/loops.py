"""Loops, whose bodies are Python functions over values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.errors import ModelError
from tensorkiln.ir import control, induction, sizes
from tensorkiln.ir.fold import size_tensor, sketching
from tensorkiln.ir.graph import Guard, Value
from tensorkiln.ir.induction import UNLIMITED as UNLIMITED
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.ops.broadcasting import stretches
from tensorkiln.ir.ops.tracing import Trace, check_tensors, is_older, parameter
from tensorkiln.ir.sizes import Shape, Size, Symbol

_LARGEST_STEADY = 2**24
_MOST_FOLLOWED_ITERATIONS = 1024


class EndlessLoopError(ModelError):
    def __init__(self, loop: str) -> None:
        subject = "its results grow" if loop == core.layer_name() else f"its result grows in the loop {loop!r}"
        super().__init__(f"{subject}, and nothing bounds its iterations")
        self.loop = loop


@dataclass(frozen=True)
class Iteration:
    """What one pass through a loop's body gives."""

    carried: Sequence[Value]
    emitted: Sequence[Value] = ()
    """These are stacked along a new first dimension."""
    proceed: Size = 1


Step: TypeAlias = Callable[[Size, list[Value]], Iteration]


def loop(trips: Size, initial: Sequence[Value], step: Step, *, proceed: Size = 1) -> list[Value]:
    """Call `step` with 0, 1, 2 and so on, at most `trips` times, while it says to proceed.

    Returns the last carried values, and then the stacks. A carried value may change its shape; and its rank, once.
    """
    check_tensors(initial)
    if trips == 1 and proceed == 1:
        return _run(trips, initial, step, proceed, 1)[0]
    trips, bound = sizes.clamp(trips, 0, UNLIMITED), core.layer_bound()
    most = sizes.high(trips) if bound is None else min(sizes.high(trips), bound[2])
    counters, fewer = _induction_variables(initial, step, most)

    def counting_step(number: Size, carried: list[Value]) -> Iteration:
        iteration = step(number, _merged(carried, {at: own.after(number) for at, own in counters.items()}))
        if any(induction.sizes_in(iteration.carried[at]) != own.elements(number + 1) for at, own in counters.items()):
            raise _MiscountedError
        return dataclasses.replace(iteration, carried=_without(iteration.carried, counters))

    try:
        results, done = _run(trips, _without(initial, counters), counting_step, proceed, fewer)
    except _MiscountedError:
        return _run(trips, initial, step, proceed, most)[0]
    return _merged(results, {at: own.after(done) for at, own in counters.items()})


class _MiscountedError(Exception):
    """A counter passes through a type that may not hold it, which a sketch overlooks."""


def _without(values: Sequence[Value], places: Container[int]) -> list[Value]:
    return [value for at, value in enumerate(values) if at not in places]


def _merged(others: Sequence[Value], placed: Mapping[int, Value]) -> list[Value]:
    rest = iter(others)
    return [placed[at] if at in placed else next(rest) for at in range(len(others) + len(placed))]


def _induction_variables(initial: Sequence[Value], step: Step, most: int) -> tuple[dict[int, induction.Counter], int]:
    """The carried values that count, and the most iterations that the condition on them allows.

    Those of a loop with no end stay data, so that a size made from one is given a bound.
    """
    places = {at for at, value in enumerate(initial) if induction.sizes_in(value)}
    is_in_sketch = sketching.get() and core.scope().counters  # Nested loops would take exponential time.
    while (places or most == UNLIMITED) and not is_in_sketch:
        try:
            counters, fewer = _sketch(initial, step, most, sorted(places))
        except ModelError:
            break  # Tracing it in earnest says what is wrong.
        fitting = {at for at, own in counters.items() if fewer < UNLIMITED and own.fits(fewer)}
        if fitting == places:
            return counters, fewer
        if fewer == UNLIMITED:
            break
        places = fitting
    return {}, most


def _sketch(
    initial: Sequence[Value], step: Step, most: int, places: Sequence[int]
) -> tuple[dict[int, induction.Counter], int]:
    """Trace the body with symbols for the carried values at `places`, and keep nothing but what it does to them."""
    first_number, name = next(core.scope().numbers), core.layer_name()
    counter = core.unknown(name, 0, 0, max(most - 1, 0))
    symbols: dict[int, list[Symbol]] = {}
    for at in places:
        least, largest = induction.counter_range(initial[at])
        symbols[at] = [
            core.unknown(name, least, sizes.typical(own), largest) for own in induction.sizes_in(initial[at])
        ]
    held = {at: size_tensor(own, initial[at].shape, initial[at].dtype) for at, own in symbols.items()}
    iterations: list[Iteration] = []

    def symbolic_step(number: Size, carried: list[Value]) -> Iteration:
        iterations.append(step(number, _merged(carried, held)))
        if len(iterations[-1].carried) != len(initial):
            raise ModelError("its body gives another number of values")
        return dataclasses.replace(iterations[-1], carried=_without(iterations[-1].carried, held))

    scope = dataclasses.replace(core.scope(), used_bounds=set(), draws=core.scope().draws.copy())
    with core.within(scope), core.sketched():
        _traced(counter, _Dimensions(_without(initial, held), most), symbolic_step, may_peel=False)
    counters = induction.find_counters(initial, symbols, iterations[-1].carried, first_number)
    values = {
        symbol: size
        for at, own in counters.items()
        for symbol, size in zip(symbols[at], own.elements(counter), strict=True)
    }
    stop = induction.first_stop(sizes.with_symbols(iterations[-1].proceed, values), counter, first_number)
    return counters, min(most, sizes.high(stop.iteration) + 1)


def _traced(counter: Symbol, dimensions: _Dimensions, step: Step, *, may_peel: bool) -> tuple[Trace, Iteration | None]:
    """The body, for shapes that cover every iteration's. There is no iteration if the first has to be written out."""
    while True:
        trace = Trace(counter)
        with core.within(trace.scope):
            iteration = step(counter, dimensions.parameters())
            check_tensors([*iteration.carried, *iteration.emitted])
            if may_peel and dimensions.start_by_broadcasting(iteration.carried):
                return trace, None
            if dimensions.are_enough_for(iteration.carried):
                return trace, iteration


def _run(
    trips: Size, initial: Sequence[Value], step: Step, proceed: Size, most: int, *, may_peel: bool = True
) -> tuple[list[Value], Size]:
    """The results, and how many iterations there were. A run that would take more than `most` fails."""
    if trips == 1 and proceed == 1:
        once = step(0, list(initial))
        return [*once.carried, *(views.unsqueeze(value, [0]) for value in once.emitted)], 1
    name, first_number = core.layer_name(), next(core.scope().numbers)
    done, going = core.unknown(name, 0, sizes.typical(trips), most), core.unknown(name, 0, 1, 1)
    counter = core.unknown(name, 0, 0, max(most - 1, 0))
    dimensions = _Dimensions(initial, most)
    trace, iteration = _traced(counter, dimensions, step, may_peel=may_peel)
    if iteration is None:
        return _peeled(trips, initial, step, proceed, most)
    with core.within(trace.scope):
        if most < sizes.high(trips):
            core.require_at_least(most, done + 1, "the loop goes past its bound of {left} iterations")
        emitted = [
            _of_steady_shape(value, {counter: 0, **dimensions.starts()}, first_number) for value in iteration.emitted
        ]
    if emitted and most == UNLIMITED and not sketching.get():
        raise EndlessLoopError(name)
    stop = induction.first_stop(iteration.proceed, counter, first_number)
    length = proceed * sizes.minimum(sizes.minimum(trips, most), stop.iteration + 1) if stop.is_exact else done
    signature = [(value.dtype, value.shape) for value in dimensions.parameters()]
    signature += [(value.dtype, (length, *value.shape)) for value in emitted]
    captures: list[Value] = []
    following = [done + 1, iteration.proceed, *(iteration.carried[at].shape[axis] for at, axis in dimensions.varying)]
    primitive = control.Loop(
        tuple(signature),
        test=(trips - done) * going,
        body=trace.body(captures, [*iteration.carried, *emitted], following, len(initial)),
        symbols=(done, going, *dimensions.starts()),
        initial=(0, proceed, *dimensions.starts().values()),
        counter=counter,
        carried=len(initial),
    )
    return core.perform(primitive, [*initial, *captures]), length


def check_growth(shape: Shape) -> None:
    """Raise EndlessLoopError if a size follows the iteration number of a loop that nothing bounds."""
    for counter in sizes.symbols(*core.scope().counters):
        if counter.high == UNLIMITED - 1 and any(
            counter in sizes.symbols(size) and sizes.high(size) > _LARGEST_STEADY for size in shape
        ):
            raise EndlessLoopError(counter.label)


def _peeled(trips: Size, initial: Sequence[Value], step: Step, proceed: Size, most: int) -> tuple[list[Value], Size]:
    """With the first iteration written out, as for a total that starts as one number and is then broadcast."""
    core.require_at_least(trips * proceed, 1, "the loop must run at least once, as that decides its results' shapes")
    first = step(0, list(initial))
    rest, done = _run(
        sizes.maximum(trips - 1, 0),
        first.carried,
        lambda number, carried: step(number + 1, carried),
        first.proceed,
        most if most == UNLIMITED else max(most - 1, 1),
        may_peel=False,
    )
    stacks: list[Value] = []
    for one, others in zip(first.emitted, rest[len(initial) :], strict=True):
        count, *shape = others.shape
        if one.rank != len(shape):
            raise ModelError(f"it stacks both {one} and {sizes.show(shape)}")
        for own, later in zip(one.shape, shape, strict=True):
            core.require_equal(count * own, count * later, "a result that the loop stacks changes its size")
        stacks.append(views.concat([views.unsqueeze(one, [0]), views.relabel(others, (count, *one.shape))], 0))
    return rest[: len(initial)] + stacks, done + 1


def _of_steady_shape(value: Value, starts: Mapping[Symbol, Size], first_number: int) -> Value:
    """Held to the shape that it has in the first iteration."""
    shape = [sizes.with_symbols(size, starts) for size in value.shape]
    if not all(is_older(size, first_number) for size in shape):
        raise ModelError("the shape of a result that it stacks depends on data")
    for own, first in zip(value.shape, shape, strict=True):
        core.require_equal(own, first, "a result that the loop stacks changes its size from {right} to {left}")
    return views.relabel(value, shape)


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

    def parameters(self) -> list[Value]:
        return [parameter(at, self._initial[at].dtype, shape) for at, shape in enumerate(self.shapes())]

    def starts(self) -> dict[Symbol, Size]:
        return {symbol: self._initial[place].shape[axis] for (place, axis), symbol in self.varying.items()}

    def start_by_broadcasting(self, carried: Sequence[Value]) -> bool:
        """Whether a value gains dimensions or stretches, or the body needs a size that starts as 1 to equal another."""
        ones = {symbol for symbol, start in self.starts().items() if start == 1}

        def may_fail_at_first(guard: Guard) -> bool:
            excess = sizes.with_symbols(guard.left - guard.right, self.starts())
            return not guard.holds_typically or (excess != 0 and not sizes.unknowns(excess))

        unmet = (guard for guard in core.scope().guards.values() if guard.relation == "==" and may_fail_at_first(guard))
        is_broadcast = any(ones & sizes.symbols(guard.left, guard.right) for guard in unmet)
        return is_broadcast or any(
            old.rank != new.rank or any(map(stretches, old.shape, new.shape))
            for old, new in zip(self._initial, carried, strict=False)
        )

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
        else:
            self._grown.add(key)
            high = self._last_size(sizes.high(start), self.varying[key], new)
        self.varying[key] = core.unknown(core.layer_name(), 0, sizes.typical(start), high)

    def _last_size(self, size: int, old: Symbol, new: Size) -> int:
        """The most that a size can come to, if each iteration turns `old` into `new`."""
        if old not in sizes.symbols(new - old):
            size += self._most_iterations * sizes.high(new - old)
        else:
            for _ in range(min(self._most_iterations, _MOST_FOLLOWED_ITERATIONS)):
                so_far = core.unknown(old.label, 0, 0, size)
                size = min(max(size, sizes.high(sizes.with_symbols(new, {old: so_far}))), UNLIMITED)
        if size >= UNLIMITED and not sketching.get():
            raise EndlessLoopError(core.layer_name())
        return size
