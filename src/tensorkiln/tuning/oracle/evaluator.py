"""Evaluating a kernel at a few points of its result, on inputs that each repeat a pattern."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import evaluate, scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.scalars import Load, Reduction, Scalar
from tensorkiln.ir.sizes import Axis
from tensorkiln.tuning.oracle import intervals
from tensorkiln.tuning.oracle.formulas import Inexact, Ranked, approximation_error, formulas_of
from tensorkiln.tuning.oracle.intervals import Interval
from tensorkiln.tuning.oracle.offsets import Indices, Points, StoreInverse, extents_of, unravelled

_CHUNK = 1 << 15
"""How many terms are evaluated at once."""
_LONG_REDUCTION = 1 << 12
"""The results of longer ones are kept."""
_SUM_ERROR = 4e-6
"""Of a float sum, relative to the sum of its terms' magnitudes."""


class Oracle:
    """`patterns` has the elements that each input slot repeats."""

    def __init__(self, kernel: Kernel, patterns: Mapping[int, Array]) -> None:
        self.formulas = formulas_of(kernel)
        self.work = 0
        """Roughly how many terms it has evaluated."""
        self.patterns = {slot: Interval.exactly(own, kernel.slots[slot].dtype).low for slot, own in patterns.items()}
        self._inverses: dict[int, StoreInverse] = {}
        self._kept: dict[tuple[Reduction, int], Interval] = {}

    def at_points(self, slot: int, points: Points, count: int) -> Interval:
        value = self.formulas[slot].store.value
        with np.errstate(all="ignore"):
            return _Frame(self, points, value.dtype).scalar(value).map(lambda end: np.broadcast_to(end, count))

    def at_offsets(self, slot: int, offsets: Array) -> tuple[Array, Interval]:
        """The places in `offsets` of those that the kernel writes, and what it may write there."""
        formula = self.formulas[slot]
        if 0 in extents_of(formula.axes):
            return np.empty(0, np.int64), Interval.exactly([], formula.store.value.dtype)
        if slot not in self._inverses:
            self._inverses[slot] = StoreInverse(formula)
        self.work += len(offsets) * self._inverses[slot].searches
        places, points = self._inverses[slot].points(offsets)
        return places, self.at_points(slot, points, len(places))

    def reduce(self, reduction: Reduction, points: Points, stored: DType) -> Interval:
        """It is evaluated once for each distinct row among the points."""
        axes = sorted((own for own in reduction.variables if isinstance(own, Axis)), key=lambda axis: axis.key)
        places = np.ravel_multi_index([points[axis] for axis in axes], extents_of(axes)) if axes else np.int64(0)
        rows, back = np.unique(places, return_inverse=True)
        length = math.prod(extents_of(reduction.axes))
        if length > _LONG_REDUCTION:
            for row in (row for row in rows.tolist() if (reduction, row) not in self._kept):
                self._kept[reduction, row] = self._reduce_rows(reduction, unravelled(axes, np.array([row])), 1, stored)
            parts = [self._kept[reduction, row] for row in rows.tolist()]
        else:
            batches = np.split(rows, range(step := _CHUNK // max(length, 1), len(rows), step))
            parts = [self._reduce_rows(reduction, unravelled(axes, own), len(own), stored) for own in batches]
        return _joined(parts, reduction.dtype).map(lambda end: end[back].reshape(np.shape(places)))

    def _reduce_rows(self, reduction: Reduction, rows: Points, count: int, stored: DType) -> Interval:
        if isinstance(reduction, Ranked):
            return self._ranked(reduction, rows, count, stored)
        dtype, function = reduction.dtype, reduction.function
        total = Interval.exactly(np.full(count, function.identity(dtype)), dtype)
        doubted, magnitude = np.zeros(count, np.bool_), np.zeros(count)
        for terms, shape in _chunks(reduction.axes):
            self.work += count * math.prod(shape)
            points = terms | {axis: values.reshape(count, *[1] * len(shape)) for axis, values in rows.items()}
            term = (
                _Frame(self, points, stored)
                .scalar(reduction.body)
                .map(functools.partial(_in_rows, shape=(count, *shape)))
            )
            if term.low is not term.high:
                # Only sums of floats, and extremes, are monotonic in every term.
                is_monotonic = function is not Function.MULTIPLY and (dtype.is_float or function is not Function.ADD)
                doubted |= (term.is_unknown if is_monotonic else term.is_wide).any(1)
            total = _combined(function, total, term)
            if dtype.is_float and function is Function.ADD:
                magnitude += abs(term.high).sum(1)
        if dtype.is_float and function is Function.ADD:
            total = total.widened(0, _SUM_ERROR * magnitude)
        elif dtype.is_float and function is Function.MULTIPLY:
            total = total.widened(2.0**-23 * math.prod(extents_of(reduction.axes)), 2.0**-126)
        return total.unknown_where(doubted | ((total.low != total.low) != (total.high != total.high)), dtype)

    def _ranked(self, ranked: Ranked, rows: Points, count: int, stored: DType) -> Interval:
        """The term of a rank is monotonic in every term."""
        (length,) = extents_of(ranked.axes)
        self.work += count * length
        points = {axis: values[:, None] for axis, values in rows.items()} | {ranked.axes[0]: np.arange(length)}
        terms = _Frame(self, points, stored).scalar(ranked.body)
        return terms.map(lambda end: np.sort(_in_rows(end, (count, length)))[np.arange(count), rows[ranked.rank]])


def _in_rows(end: Array, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(end, shape).reshape(shape[0], math.prod(shape[1:]))


def _combined(function: Function, total: Interval, terms: Interval) -> Interval:
    combine = evaluate.FUNCTIONS[function]
    reduced = terms.map(lambda end: combine.reduce(end, 1, end.dtype))
    low = combine(total.low, reduced.low)
    return Interval(low, low if len(total.ends) == len(reduced.ends) == 1 else combine(total.high, reduced.high))


def _joined(parts: Sequence[Interval], dtype: DType) -> Interval:
    low = np.concatenate([Interval.exactly([], dtype).low, *(part.low for part in parts)])
    return Interval(
        low, low if all(len(part.ends) == 1 for part in parts) else np.concatenate([own.high for own in parts])
    )


def _chunks(axes: Sequence[Axis]) -> Iterator[tuple[dict[Axis, Array], tuple[int, ...]]]:
    """A reduction's terms, with their shape. The last axes keep their own dimensions, so they need no division."""
    extents = extents_of(axes)
    if 0 in extents:
        return
    split = next(place for place in range(len(axes) + 1) if math.prod(extents[place:]) <= _CHUNK)
    inner = dict(zip(axes[split:], np.indices(extents[split:], np.int64, sparse=True), strict=True))
    count, step = math.prod(extents[:split]), _CHUNK // math.prod(extents[split:])
    for start in range(0, count, step):
        positions = np.arange(start, min(start + step, count)).reshape(-1, *[1] * len(inner))
        yield unravelled(axes[:split], positions) | inner, (len(positions), *extents[split:])


class _Frame:
    """The values of scalars at one set of points, in a kernel that stores the type `stored`."""

    def __init__(self, oracle: Oracle, points: Points, stored: DType) -> None:
        self._oracle, self._points, self._stored = oracle, points, stored
        self._indices = Indices(points, self._look_up)
        self._done: dict[Scalar, Interval] = {}

    def scalar(self, node: Scalar) -> Interval:
        if node not in self._done:
            result = self._compute(node)
            lookups = (own for index in node.indices for own in sizes.atoms(index) if isinstance(own, scalars.Lookup))
            for lookup in lookups:
                result = result.unknown_where(self.scalar(lookup.position).is_wide, node.dtype)
            self._done[node] = result
        return self._done[node]

    def _compute(self, node: Scalar) -> Interval:
        match node:
            case scalars.Literal():
                return Interval.exactly(np.array(node.value, node.dtype.numpy), node.dtype)
            case scalars.Index():
                return Interval.exactly(np.asarray(self._indices.size(node.size)).astype(node.dtype.numpy), node.dtype)
            case scalars.Within():
                return Interval.exactly(self._indices.all_hold(node.conditions), DType.BOOL)
            case Load():
                return self._load(node)
            case Reduction():
                return self._oracle.reduce(node, self._points, self._stored)
            case scalars.Checked() | scalars.AlsoStoring():
                return self.scalar(node.value)
            case Inexact():
                return self.scalar(node.value).widened(node.relative, node.absolute)
        assert isinstance(node, scalars.Apply)
        sources = [argument.dtype for argument in node.arguments]
        result = intervals.apply(node.function, node.dtype, sources, *map(self.scalar, node.arguments))
        return result.widened(0, error) if (error := approximation_error(node, self._stored)) else result

    def _look_up(self, lookup: scalars.Lookup) -> Array:
        positions = self.scalar(lookup.position).low.astype(np.int64)
        return np.asarray(np.maximum(np.minimum(positions, self._indices.size(lookup.extent) - 1), 0))

    def _load(self, load: Load) -> Interval:
        offsets, holds = np.asarray(self._indices.size(load.offset)), self._indices.all_hold(load.conditions)
        if load.buffer in self._oracle.formulas:
            loaded = self._computed(load, np.where(holds, offsets, -1))
        else:
            pattern = self._oracle.patterns[load.buffer]
            loaded = Interval.exactly(pattern[offsets - offsets // len(pattern) * len(pattern)], load.dtype)
        return loaded.map(lambda end: np.where(holds, end, end.dtype.type(0))) if load.conditions else loaded

    def _computed(self, load: Load, offsets: Array) -> Interval:
        """What another member of a fused kernel stores there."""
        distinct, back = np.unique(offsets, return_inverse=True)
        places, stored = self._oracle.at_offsets(load.buffer, distinct)

        def spread(end: Array) -> Any:
            whole = np.zeros(len(distinct), end.dtype)
            whole[places] = end
            return whole[back].reshape(offsets.shape)

        return stored.map(spread)
