"""Floating-point arithmetic among sizes, which are 64-bit integers.

A double is held as its ordinal: the bits of its magnitude, negated if it is negative. Ordinals are in the order of
their doubles, so negation, min and max are those of integers. Every operation takes two integers or arrays, and none
fails: a NaN becomes 0, and an infinity the largest double.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

_MOST_FLOOR = 2.0**62


def ordinal(number: Any) -> Any:
    finite = np.nan_to_num(np.asarray(number, np.float64))
    bits = np.abs(finite).view(np.int64)
    return np.where(finite < 0, -bits, bits)


def double(given: Any) -> Any:
    return np.copysign(np.abs(np.asarray(given, np.int64)).view(np.float64), given)


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "float": lambda left, right: ordinal(np.float64(left) / np.float64(right)),
    "fadd": lambda left, right: ordinal(double(left) + double(right)),
    "fmul": lambda left, right: ordinal(double(left) * double(right)),
    "fdiv": lambda left, right: ordinal(double(left) / double(right)),
    "fsqrt": lambda left, _: ordinal(np.sqrt(double(left))),
    "single": lambda left, _: ordinal(np.float32(double(left))),
    "floor": lambda left, _: np.floor(np.fmin(np.fmax(double(left), -_MOST_FLOOR), _MOST_FLOOR)).astype(np.int64),
}
OPERATIONS = tuple(_OPERATIONS)


def compute(operation: str, left: Any, right: Any) -> Any:
    """An `int`, unless an operand is an array."""
    with np.errstate(all="ignore"):
        result = _OPERATIONS[operation](left, right)
    return result if result.ndim else int(result)
