"""Interval arithmetic on the integers that a kernel computes, from which each gets a type that it can't overflow."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.ir import sizes


class IndexRangeError(BuildError):
    """An index can't be proved to fit the widest type that it may have."""


class IndexRange(NamedTuple):
    """Inclusive, over every shape in the profile and every lane of every block, masked lanes included."""

    low: int
    high: int

    @classmethod
    def of(cls, size: sizes.Size) -> IndexRange:
        return cls(sizes.low(size), sizes.high(size))

    def fits(self, dtype: DType) -> bool:
        return dtype.lowest <= self.low and self.high <= dtype.highest

    def within(self, other: IndexRange) -> IndexRange:
        """Given that `other` holds the value too."""
        if other.low <= self.low and self.high <= other.high:
            return self
        return IndexRange(max(self.low, other.low), min(self.high, other.high))

    def required_to_fit(self, dtype: DType) -> DType:
        if not self.fits(dtype):
            raise IndexRangeError(
                f"an index may reach {max(self, key=abs):.2e}, which is too much for {dtype}. "
                "Give smaller max shapes or bounds"
            )
        return dtype


@functools.lru_cache(maxsize=1 << 14)
def hull(*ranges: IndexRange) -> IndexRange:
    lows, highs = zip(*ranges, strict=True)
    return IndexRange(min(lows), max(highs))


@functools.lru_cache(maxsize=1 << 14)
def result_range(operation: str, left: IndexRange, right: IndexRange) -> IndexRange:
    """div and mod are only printed for a numerator that is not negative and a positive denominator."""
    match operation:
        case "add":
            return IndexRange(left.low + right.low, left.high + right.high)
        case "mul":
            corners = [one * other for one in left for other in right]
            return IndexRange(min(corners), max(corners))
        case "div":
            return IndexRange(max(left.low, 0) // max(right.high, 1), max(left.high, 0) // max(right.low, 1))
        case "mod":
            return IndexRange(0, max(min(left.high, right.high - 1), 0))
    pick = min if operation == "min" else max
    return IndexRange(pick(left.low, right.low), pick(left.high, right.high))
