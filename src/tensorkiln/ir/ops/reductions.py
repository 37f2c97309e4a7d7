"""Reductions and scans, and the normalisations built on them."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core, views


def reduce(function: Function, source: Value, axes: Sequence[int]) -> Value:
    """Combine the elements along `axes`, which stay with size 1."""
    if source.dtype is DType.BOOL and function is Function.ADD:
        raise ModelError("bools can't be added; convert them to numbers first")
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


def norm(source: Value, axes: Sequence[int], order: int) -> Value:
    if order < 1:
        raise ModelError(f"a norm's order must be at least 1, not {order}")
    wide = arithmetic.widen(source)
    sums = total(arithmetic.power(arithmetic.absolute(wide), core.constant(order)), axes)
    return arithmetic.cast(arithmetic.power(sums, core.constant(1 / order)), source.dtype)


def softmax(source: Value, axes: Sequence[int]) -> Value:
    exponentials = arithmetic.exp(arithmetic.subtract(source, largest(source, axes)))
    return arithmetic.divide(exponentials, total(exponentials, axes))


def log_softmax(source: Value, axes: Sequence[int]) -> Value:
    shifted = arithmetic.subtract(source, largest(source, axes))
    return arithmetic.subtract(shifted, arithmetic.log(total(arithmetic.exp(shifted), axes)))


def standardise(source: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """`source` with zero mean and unit variance along `axes`; the mean; and one over the standard deviation."""
    wide = arithmetic.widen(source)
    centre = mean(wide, axes)
    centred = arithmetic.subtract(wide, centre)
    variance = mean(arithmetic.multiply(centred, centred), axes)
    scale = arithmetic.divide(1, arithmetic.sqrt(arithmetic.add(variance, epsilon)))
    return arithmetic.cast(arithmetic.multiply(centred, scale), source.dtype), centre, scale


def place_of(function: Function, source: Value, axis: int, *, last: bool = False) -> Value:
    """Where the maximum or minimum is along `axis`, which stays with size 1. A NaN beats any number."""
    hit = arithmetic.equal(source, reduce(function, source, [axis]))
    if source.dtype.is_float:
        hit = arithmetic.either(hit, arithmetic.is_nan(source))
    places = core.positions(source.shape, core.normalise_axis(axis, source.rank))
    if sizes.high(source.shape[axis]) < 2**31:
        places = arithmetic.cast(places, DType.INT32)
    missed = 0 if last else arithmetic.size_like(source.shape[axis] - 1, places)
    found = reduce(Function.MAXIMUM if last else Function.MINIMUM, arithmetic.where(hit, places, missed), [axis])
    return arithmetic.cast(found, DType.INT64)


def scan(function: Function, source: Value, axis: int, *, exclusive: bool = False) -> Value:
    """Each element combined with those before it along `axis`; if `exclusive`, only those before it."""
    axis = core.normalise_axis(axis, source.rank)
    if exclusive:
        index = views.replaced(source.axes, axis, source.axes[axis] - 1)
        source = views.reindex(
            source, source.shape, index, conditions=[index[axis]], fill=function.identity(source.dtype)
        )
    if source.shape[axis] == 1 or 0 in source.shape:
        return source
    return core.make(primitives.Scan(axis, function), [source], source.dtype, source.shape)
