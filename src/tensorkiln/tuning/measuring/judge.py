"""Checking a tactic's result against a float64 reference, at a fixed sample and where two tactics disagree."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorkiln.backends.code import digest
from tensorkiln.dtypes import Array
from tensorkiln.ir import scalars, sizes
from tensorkiln.tuning.measuring import comparison
from tensorkiln.tuning.oracle.evaluator import Oracle
from tensorkiln.tuning.oracle.intervals import Interval
from tensorkiln.tuning.oracle.offsets import Indices, extents_of, unravelled

POISON = 0xFF
"""Fills a result before each run. It is a NaN in every float type."""
_SAMPLED, _DISPUTED = 64, 16
_WORK = 1 << 19
"""In terms. A check takes no more elements once it has evaluated this many."""
_LONGEST_SAMPLED_REDUCTION = 1 << 26
"""A longer one is evaluated only where two tactics disagree."""

Reader = Callable[[int, int], Array]
"""Reads a number of elements of a result from an offset on, which may be in the guard bytes around it."""


@functools.cache
def judge_id() -> str:
    """Differs whenever the same tactic could get another measurement."""
    folder = Path(__file__).parent
    paths = [*(folder / name for name in ("comparison.py", "judge.py", "trial.py")), *folder.parent.glob("oracle/*.py")]
    return digest(*(path.read_bytes() for path in sorted(paths)))


@dataclass(frozen=True)
class _Expected:
    """What may be at some offsets. Those that are not among `written` must still be poison."""

    offsets: Array
    written: Array
    allowed: Interval


class Judge:
    """For one slot that a kernel stores to, of `length` elements."""

    def __init__(self, oracle: Oracle, slot: int, length: int, tolerance: float) -> None:
        self._oracle, self._slot, self._length, self._tolerance = oracle, slot, length, tolerance
        self._formula = oracle.formulas[slot]
        self._dtype = self._formula.store.value.dtype

    def sampled_fault(self, read: Reader) -> str | None:
        return self._fault(self._sample, read)

    def disputed_faults(self, gaps: Array, first: int, one: Reader, other: Reader) -> tuple[str | None, str | None]:
        """The fault of each result. `gaps` are the comparison kernel's, whose first element is at offset `first`."""
        cells = np.flatnonzero(gaps == gaps.max())[: _DISPUTED // 2]
        differing = np.flatnonzero(gaps)
        cells = np.append(cells, differing[:: -max(len(differing) // (_DISPUTED // 2), 1)])
        offsets = np.array([self._worst_in(cell, first, one, other) for cell in dict.fromkeys(cells.tolist())])
        expected = [
            _Expected(offsets[part], *self._oracle.at_offsets(self._slot, offsets[part]))
            for part in self._affordable(len(offsets))
        ]
        return self._fault(expected, one), self._fault(expected, other)

    def _worst_in(self, cell: int, first: int, one: Reader, other: Reader) -> int:
        chunk, column = divmod(cell, comparison.WIDTH)
        start, count = first + chunk * comparison.CHUNK * comparison.WIDTH, comparison.CHUNK * comparison.WIDTH
        left, right = (read(start, count)[column :: comparison.WIDTH] for read in (one, other))
        return start + column + comparison.WIDTH * int(comparison.gaps(left, right).argmax())

    def _affordable(self, count: int) -> Iterator[slice]:
        """Growing parts of that many elements, until evaluating them has taken enough work."""
        start, before = 0, self._oracle.work
        while start < count and (spent := self._oracle.work - before) < _WORK:
            stop = start + max(min((_WORK - spent) * start // max(spent, 1), count), 1)
            yield slice(start, stop)
            start = stop

    @functools.cached_property
    def _sample(self) -> list[_Expected]:
        """The elements just outside the result, its last and first, and others at random."""
        formula, nothing = self._formula, np.empty(0, np.int64)
        sample = [_Expected(np.array([-1, self._length]), nothing, Interval.exactly([], self._dtype))]
        count = math.prod(extents_of(formula.axes))
        if not count or any(
            sizes.typical(own.length) > _LONGEST_SAMPLED_REDUCTION for own in scalars.reductions_of(formula.store)
        ):
            return sample
        drawn = [count - 1, 0, *np.random.default_rng(0).integers(0, count, _SAMPLED - 2).tolist()]
        positions = np.array(list(dict.fromkeys(drawn)))
        is_stored = Indices(unravelled(formula.axes, positions)).all_hold(formula.store.conditions)
        positions = positions[np.broadcast_to(is_stored, positions.shape)]
        for part in self._affordable(len(positions)):
            points, count = unravelled(formula.axes, positions[part]), len(positions[part])
            offsets = np.broadcast_to(Indices(points).size(formula.store.offset), count)
            sample.append(_Expected(offsets, np.arange(count), self._oracle.at_points(self._slot, points, count)))
        return sample

    @functools.cached_property
    def _scale(self) -> float:
        return comparison.least_scale(np.concatenate([own.allowed.high for own in self._sample]), self._dtype)

    def _fault(self, expectations: list[_Expected], read: Reader) -> str | None:
        complaints: list[str] = []
        for expected in expectations:
            found = np.concatenate([read(offset, 1) for offset in expected.offsets.tolist()])
            is_right = (found.view(np.uint8).reshape(len(found), -1) == POISON).all(1)
            is_right[expected.written] = self._is_allowed(found[expected.written], expected.allowed)
            wanted = dict(zip(expected.written.tolist(), expected.allowed.low.tolist(), strict=True))
            complaints += [
                f"{found[place]!s} for {wanted[place]:.6g}" if place in wanted else "one outside its result"
                for place in np.flatnonzero(~is_right).tolist()
            ]
        count = sum(len(expected.offsets) for expected in expectations)
        return (
            f"it gave {len(complaints)} wrong values of {count} checked, such as {complaints[0]}"
            if complaints
            else None
        )

    def _is_allowed(self, found: Array, allowed: Interval) -> Array:
        with np.errstate(all="ignore"):
            values = found.astype(allowed.low.dtype)
            nearest = np.where(np.isnan(values), allowed.low, np.clip(values, allowed.low, allowed.high))
        return np.asarray((comparison.gaps(values, nearest, self._scale) <= self._tolerance) | allowed.is_unknown)
