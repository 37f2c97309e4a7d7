"""Interval arithmetic on arrays: the values that a scalar function can have in a correct kernel.

Floats are held as float64, and integers and bools in their own types. An interval that is NaN at both ends must be
NaN. One from -inf to inf is unknown: it may be anything, NaN included.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import evaluate
from tensorkiln.ir.functions import COMPARISONS, Function

_APPROXIMATE = 2.0**-20
"""The relative error of a fast division, root or transcendental function."""
_ABSOLUTE_ERRORS = {Function.ERF: 2e-6, Function.TANH: 1e-6, Function.LOG: 1e-6, Function.ATAN: 1e-6}
_SMALLEST_NORMAL = 2.0**-126
_ROUNDED = frozenset({Function.ADD, Function.SUBTRACT, Function.MULTIPLY})
_EXACT = frozenset({Function.MINIMUM, Function.MAXIMUM, Function.NEGATE, Function.FLOOR, Function.CEIL, Function.ROUND})


@dataclass(frozen=True)
class Interval:
    """Where every element has one value, `low` is `high`, which halves the work."""

    low: Array
    high: Array

    @classmethod
    def exactly(cls, values: Any, dtype: DType) -> Interval:
        array = np.asarray(values, np.float64 if dtype.is_float else dtype.numpy)
        return cls(array, array)

    @property
    def ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def is_wide(self) -> Any:
        return np.False_ if self.low is self.high else self.low < self.high

    @property
    def is_unknown(self) -> Any:
        return np.False_ if self.low is self.high else (self.low == -np.inf) & (self.high == np.inf)

    def map(self, function: Callable[[Array], Any]) -> Interval:
        """`function` must never decrease, or must only move elements."""
        ends = [np.asarray(function(end)) for end in self.ends]
        return Interval(ends[0], ends[-1])

    def unknown_where(self, doubted: Any, dtype: DType) -> Interval:
        if not np.any(doubted):
            return self
        least, most = (np.array(bound, self.low.dtype) for bound in (dtype.lowest, dtype.highest))
        return Interval(np.where(doubted, least, self.low), np.where(doubted, most, self.high))

    def widened(self, relative: Any, absolute: Any = 0) -> Interval:
        """An infinity stays as it is."""
        below, above = (np.where(np.isfinite(end), abs(end) * relative + absolute, 0) for end in (self.low, self.high))
        return Interval(self.low - below, self.high + above)


def apply(function: Function, dtype: DType, sources: Sequence[DType], *operands: Interval) -> Interval:
    """`dtype` is the result's type, and `sources` are the operands'."""
    if function is Function.WHERE:
        return _where(dtype, *operands)
    if function in COMPARISONS:
        result = _compare(function, *operands)
    elif function is Function.CAST:
        result = _cast(operands[0], sources[0], dtype)
    elif function is Function.BITCAST:
        result = _bitcast(operands[0], sources[0], dtype)
    elif function is Function.QUANTISE:
        result = _quantise(dtype, *operands)
    else:
        result = (_on_floats if dtype.is_float else _on_integers)(function, dtype, *operands)
    return result.unknown_where(_any(operand.is_unknown for operand in operands), dtype)


def _any(masks: Any) -> Any:
    return functools.reduce(np.logical_or, masks)


def _hull(dtype: DType, values: Sequence[Any]) -> Interval:
    if len(values) == 1:
        return Interval.exactly(values[0], dtype)
    hull = Interval(*(np.asarray(functools.reduce(pick, values)) for pick in (np.minimum, np.maximum)))
    if not dtype.is_float or not (some_nan := np.isnan(hull.low)).any():
        return hull
    return hull.unknown_where(some_nan & ~np.isnan(functools.reduce(np.fmin, values)), dtype)


def _at_corners(function: Function, dtype: DType, *operands: Interval) -> Interval:
    """For a function that is monotonic in each operand."""
    corners = itertools.product(*(operand.ends for operand in operands))
    return _hull(dtype, [evaluate.FUNCTIONS[function](*corner) for corner in corners])


def _where(dtype: DType, test: Interval, chosen: Interval, otherwise: Interval) -> Interval:
    sides = dict.fromkeys([(0, 0), (len(chosen.ends) - 1, len(otherwise.ends) - 1)])
    return _hull(
        dtype, [np.where(own, chosen.ends[one], otherwise.ends[other]) for own in test.ends for one, other in sides]
    )


def _compare(function: Function, left: Interval, right: Interval) -> Interval:
    if function is not Function.EQUAL:
        test = evaluate.FUNCTIONS[function]
        surely, possibly = test(left.high, right.low), test(left.low, right.high)
    elif left is right:
        surely = possibly = left.low == left.low
    else:
        surely = (left.low == right.high) & (left.high == right.low)
        possibly = (left.low <= right.high) & (right.low <= left.high)
    return _hull(DType.BOOL, [surely] if np.array_equal(surely, possibly) else [surely, possibly])


def _cast(operand: Interval, source: DType, dtype: DType) -> Interval:
    if source.is_narrow_float and dtype is DType.FLOAT32:
        return operand
    if dtype is DType.BOOL:
        is_zero = _compare(Function.EQUAL, operand, Interval.exactly(0, source))
        return _at_corners(Function.XOR, dtype, is_zero, Interval.exactly(True, dtype))
    result = _hull(
        dtype,
        [evaluate.cast(evaluate.cast(end, dtype.computed_as), dtype).astype(_held_as(dtype)) for end in operand.ends],
    )
    may_wrap = (
        source.is_integer and dtype.is_integer and (source.lowest < dtype.lowest or source.highest > dtype.highest)
    )
    return result.unknown_where(may_wrap and operand.is_wide, dtype)


def _held_as(dtype: DType) -> Any:
    return np.float64 if dtype.is_float else dtype.numpy


def _bitcast(operand: Interval, source: DType, dtype: DType) -> Interval:
    """The sign of a zero and the bits of a NaN are left open."""
    bits = operand.low.astype(source.numpy).view(dtype.numpy).astype(_held_as(dtype))
    is_open = source.is_float and ~(abs(operand.low) > 0)
    return Interval.exactly(bits, dtype).unknown_where(operand.is_wide | is_open, dtype)


def _quantise(dtype: DType, steps: Interval, zero: Interval) -> Interval:
    low, high = np.floor(np.rint(steps.low) + zero.low), np.ceil(np.rint(steps.high) + zero.high)
    return Interval(low, high).map(lambda end: evaluate.cast(end, dtype)).unknown_where(np.isnan(low), dtype)


def _on_integers(function: Function, dtype: DType, *operands: Interval) -> Interval:
    result = _at_corners(function, dtype, *operands)
    if dtype is DType.BOOL or function in (Function.MINIMUM, Function.MAXIMUM):
        return result
    return result.unknown_where(_any(operand.is_wide for operand in operands), dtype)


def _on_floats(function: Function, dtype: DType, *operands: Interval) -> Interval:
    first, last = operands[0], operands[-1]
    if function is Function.ABSOLUTE:
        return _magnitude(first)
    if function is Function.MULTIPLY and first is last:
        return _rounded((first if first.low is first.high else _magnitude(first)).map(np.square), dtype)
    if function in (Function.SIN, Function.COS):
        reach = first.high - first.low + _APPROXIMATE * (1 + abs(first.low))
        return _at_corners(function, dtype, first).widened(0, reach)
    result = _at_corners(function, dtype, *operands)
    if function in _EXACT:
        return result
    if function in _ROUNDED:
        return _rounded(result, dtype)
    if function is Function.REMAINDER:
        return result.unknown_where(first.is_wide | last.is_wide, dtype)
    relative: Any = _APPROXIMATE
    if function is Function.DIVIDE:
        result = result.unknown_where((last.low <= 0) & (last.high >= 0), dtype)
        relative = np.where(last.is_wide | (abs(np.frexp(last.low)[0]) != 0.5), relative, 0)
    elif function is Function.EXP:
        relative *= 1 + np.minimum(abs(first.low), 1000)
    # Fast code flushes the smallest numbers to zero.
    flushed = _SMALLEST_NORMAL * ((abs(result.low) < _SMALLEST_NORMAL) & (result.low != 0))
    return _rounded(result.widened(relative, _ABSOLUTE_ERRORS.get(function, 0) + flushed), dtype)


def _magnitude(operand: Interval) -> Interval:
    if operand.low is operand.high:
        return operand.map(abs)
    return Interval(np.maximum(np.maximum(operand.low, -operand.high), 0), np.maximum(-operand.low, operand.high))


def _rounded(result: Interval, dtype: DType) -> Interval:
    """With and without its rounding, as a fused multiply-add leaves one out."""
    if dtype is DType.FLOAT64:
        return result.widened(2.0**-52)
    rounded = result.map(lambda end: end.astype(np.float32))
    if result.low is result.high and np.array_equal(rounded.low, result.low):
        return result
    return Interval(np.minimum(result.low, rounded.low), np.maximum(result.high, rounded.high))
