"""Induction variables and trip counts: what a loop's counters hold, and when a condition on them ends the loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.ir import sizes
from tensorkiln.ir.fold import size_elements, size_tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.sizes import Shape, Size, Symbol

UNLIMITED = 2**30
"""The trip count of a loop that only its condition ends."""

_LARGEST_COUNTER = 2**31 - 1
_MOST_ELEMENTS = 64


def sizes_in(value: Value) -> Shape:
    """The elements of a small integer tensor that are known without data. It is empty for any other tensor."""
    is_small = value.dtype.is_integer and sizes.high(sizes.product(value.shape)) <= _MOST_ELEMENTS
    return size_elements(value) if is_small else ()


def counter_range(value: Value) -> tuple[int, int]:
    return max(int(value.dtype.lowest), -_LARGEST_COUNTER), min(int(value.dtype.highest), _LARGEST_COUNTER)


@dataclass(frozen=True)
class Counter:
    """An induction variable: a carried value that starts as sizes, and that each iteration adds the same sizes to."""

    initial: Value
    strides: Shape

    def elements(self, done: Size) -> Shape:
        return tuple(start + done * stride for start, stride in zip(sizes_in(self.initial), self.strides, strict=True))

    def after(self, done: Size) -> Value:
        return size_tensor(self.elements(done), self.initial.shape, self.initial.dtype)

    def fits(self, most_iterations: int) -> bool:
        least, most = counter_range(self.initial)
        ends = (*self.elements(0), *self.elements(most_iterations))
        return all(least <= sizes.low(end) and sizes.high(end) <= most for end in ends)


def find_counters(
    initial: Sequence[Value], symbols: Mapping[int, Sequence[Symbol]], following: Sequence[Value], first_number: int
) -> dict[int, Counter]:
    """By place, given what an iteration makes of carried values that hold `symbols`."""
    changes = {
        at: [new - old for new, old in zip(sizes_in(following[at]), own, strict=True)]
        for at, own in symbols.items()
        if sizes_in(following[at])
        and (following[at].dtype, following[at].shape) == (initial[at].dtype, initial[at].shape)
    }
    invariants = {
        symbol: start
        for at, own in changes.items()
        for symbol, start, change in zip(symbols[at], sizes_in(initial[at]), own, strict=True)
        if change == 0
    }
    strides = {at: tuple(sizes.with_symbols(change, invariants) for change in own) for at, own in changes.items()}
    return {at: Counter(initial[at], own) for at, own in strides.items() if _are_invariant(own, first_number)}


def _are_invariant(given: Sequence[Size], first_number: int) -> bool:
    return all(symbol.number < first_number for symbol in sizes.symbols(*given))


class Stop(NamedTuple):
    iteration: Size
    """From this one on, the condition is false."""
    is_exact: bool
    """Whether it is true in all the earlier ones."""


def first_stop(condition: Size, counter: Symbol, first_number: int) -> Stop:
    """Solve `condition <= 0` for the counter. Symbols from `first_number` on may change in any way."""
    if _are_invariant([condition], first_number):
        return Stop(sizes.clamp(condition, 0, 1) * UNLIMITED, True)
    changing = {own: factor for own, factor in sizes.terms(condition).items() if not _are_invariant(own, first_number)}
    rest = condition - sizes.from_terms(changing)
    match list(changing.items()):
        case [((sizes.Minimum() | sizes.Maximum() as atom,), factor)]:
            one, other = (first_stop(rest + factor * side, counter, first_number) for side in (atom.left, atom.right))
            join = sizes.minimum if isinstance(atom, sizes.Minimum) == (factor > 0) else sizes.maximum
            return Stop(join(one.iteration, other.iteration), one.is_exact and other.is_exact)
    slope = sizes.divide_exactly(rest - condition, counter)
    if slope is None or sizes.low(slope) < 1 or not _are_invariant([slope], first_number):
        return Stop(UNLIMITED, False)
    return Stop(sizes.maximum(sizes.ceil_divide(rest, slope), 0), True)
