"""Loops, whose bodies are Python functions over values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.errors import ModelError
from tensorkiln.ir import control, sizes
from tensorkiln.ir.fold import sketching
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.ops.tracing import Trace, check_tensors, is_older, parameter
from tensorkiln.ir.sizes import Shape, Size, Symbol

UNLIMITED = 2**30
"""The trip count of a loop that only its condition ends."""

_MOST_FOLLOWED_ITERATIONS = 1024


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


def loop(trips: Size, initial: Sequence[Value], step: Step, *, proceed: Size = 1, may_peel: bool = True) -> list[Value]:
    """Call `step` with 0, 1, 2 and so on, at most `trips` times, while it says to proceed.

    Returns the last carried values, and then the stacks. A carried value may change its shape; and its rank, once.
    """
    check_tensors(initial)
    if trips == 1 and proceed == 1:
        once = step(0, list(initial))
        return [*once.carried, *(views.unsqueeze(value, [0]) for value in once.emitted)]
    name, trips, bound = core.layer_name(), sizes.clamp(trips, 0, UNLIMITED), core.layer_bound()
    most = sizes.high(trips) if bound is None else min(sizes.high(trips), bound)
    first_number = next(core.scope().numbers)
    done, going = core.unknown(name, 0, sizes.typical(trips), most), core.unknown(name, 0, 1, 1)
    counter = core.unknown(name, 0, 0, max(most - 1, 0))
    dimensions = _Dimensions(initial, most)
    while True:
        trace, shapes = Trace(counter), dimensions.shapes()
        with core.within(trace.scope):
            iteration = step(counter, [parameter(at, initial[at].dtype, shape) for at, shape in enumerate(shapes)])
            check_tensors([*iteration.carried, *iteration.emitted])
            is_first_special = may_peel and dimensions.start_by_broadcasting(iteration.carried)
            if is_first_special or dimensions.are_enough_for(iteration.carried):
                break
    if is_first_special:
        return _peeled(trips, initial, step, proceed)
    with core.within(trace.scope):
        if most < sizes.high(trips):
            core.require_at_least(most, done + 1, "the loop goes past its --bound of {left} iterations")
        emitted = [
            _of_steady_shape(value, {counter: 0, **dimensions.starts()}, first_number) for value in iteration.emitted
        ]
    if emitted and most == UNLIMITED and not sketching.get():
        raise EndlessLoopError
    length = sizes.minimum(trips, most) if proceed == 1 and iteration.proceed == 1 else done
    signature = [(value.dtype, shape) for value, shape in zip(initial, shapes, strict=True)]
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
    return core.perform(primitive, [*initial, *captures])


def _peeled(trips: Size, initial: Sequence[Value], step: Step, proceed: Size) -> list[Value]:
    """With the first iteration written out, as for a total that starts as one number and is then broadcast."""
    core.require_at_least(trips * proceed, 1, "the loop must run at least once, as that decides its results' shapes")
    first = step(0, list(initial))
    rest = loop(
        trips - 1,
        first.carried,
        lambda number, carried: step(number + 1, carried),
        proceed=first.proceed,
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
    return rest[: len(initial)] + stacks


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

    def starts(self) -> dict[Symbol, Size]:
        return {symbol: self._initial[place].shape[axis] for (place, axis), symbol in self.varying.items()}

    def start_by_broadcasting(self, carried: Sequence[Value]) -> bool:
        """Whether a value gains dimensions, or the body needs a size that starts as 1 to equal another."""
        ones = {symbol for symbol, start in self.starts().items() if start == 1}
        unmet = (
            guard for guard in core.scope().guards.values() if guard.relation == "==" and not guard.holds_typically
        )
        is_broadcast = any(ones & sizes.symbols(guard.left, guard.right) for guard in unmet)
        return is_broadcast or any(old.rank != new.rank for old, new in zip(self._initial, carried, strict=False))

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
            raise EndlessLoopError
        return size
