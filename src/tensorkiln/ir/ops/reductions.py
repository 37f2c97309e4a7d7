"""Reductions, and the normalisations built on them."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core


def reduce(function: Function, source: Value, axes: Sequence[int]) -> Value:
    """Combine the elements along `axes`, which stay with size 1."""
    reduced = tuple(sorted(axis for axis in core.normalise_axes(axes, source.rank) if source.shape[axis] != 1))
    if not reduced:
        return source
    if source.dtype is DType.BOOL:
        return arithmetic.cast(reduce(function, arithmetic.cast(source, DType.UINT8), reduced), DType.BOOL)
    shape = [1 if axis in reduced else extent for axis, extent in enumerate(source.shape)]
    return core.make(primitives.Reduce(function, reduced), [source], source.dtype, shape)


def total(source: Value, axes: Sequence[int]) -> Value:
    return reduce(Function.ADD, source, axes)


def largest(source: Value, axes: Sequence[int]) -> Value:
    return reduce(Function.MAXIMUM, source, axes)


def mean(source: Value, axes: Sequence[int]) -> Value:
    count = sizes.product(source.shape[axis] for axis in core.normalise_axes(axes, source.rank))
    narrow_integers = source.dtype.is_integer and source.dtype.bits < 64
    wide = arithmetic.cast(source, DType.INT64) if narrow_integers else arithmetic.widen(source)
    return arithmetic.cast(arithmetic.divide(total(wide, axes), core.size_scalar(count, wide.dtype)), source.dtype)


def softmax(source: Value, axes: Sequence[int]) -> Value:
    exponentials = arithmetic.exp(arithmetic.subtract(source, largest(source, axes)))
    return arithmetic.divide(exponentials, total(exponentials, axes))


def log_softmax(source: Value, axes: Sequence[int]) -> Value:
    shifted = arithmetic.subtract(source, largest(source, axes))
    return arithmetic.subtract(shifted, arithmetic.log(total(arithmetic.exp(shifted), axes)))


def standardise(source: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Zero mean and unit variance along `axes`."""
    wide = arithmetic.widen(source)
    centred = arithmetic.subtract(wide, mean(wide, axes))
    variance = mean(arithmetic.multiply(centred, centred), axes)
    scale = arithmetic.divide(1, arithmetic.sqrt(arithmetic.add(variance, epsilon)))
    return arithmetic.cast(arithmetic.multiply(centred, scale), source.dtype)
