"""Elementwise operations, with broadcasting. A Python number takes the type of the tensor beside it."""

from __future__ import annotations

import functools
import math
from typing import TypeAlias

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import size_elements, size_tensor
from tensorkiln.ir.functions import TRANSCENDENTAL, Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.ops.broadcasting import broadcast_shape

Operand: TypeAlias = Value | float

_FLOAT_ONLY = TRANSCENDENTAL | {Function.SQRT, Function.FLOOR, Function.CEIL, Function.ROUND, Function.REMAINDER}
_BITWISE = frozenset({Function.AND, Function.OR, Function.XOR, Function.SHIFT_LEFT, Function.SHIFT_RIGHT})
_MOST_UNROLLED_POWER = 16


def apply(function: Function, *operands: Operand) -> Value:
    data = operands[1:] if function is Function.WHERE else operands
    types = list(dict.fromkeys(operand.dtype for operand in data if isinstance(operand, Value)))
    if len(types) != 1:
        raise ModelError(f"operands must have one type, but are {' and '.join(map(str, types))}")
    _check_type(function, types[0])
    values = [item if isinstance(item, Value) else core.constant(item, types[0]) for item in operands]
    shape = broadcast_shape(*(value.shape for value in values))
    aligned = [views.align(value, shape) for value in values]
    return core.make(primitives.Elementwise(function), aligned, function.result_type(types), shape)


def _check_type(function: Function, dtype: DType) -> None:
    if dtype is DType.FLOAT8:
        allowed = False
    elif function in _BITWISE:
        allowed = not dtype.is_float
    elif function in _FLOAT_ONLY:
        allowed = dtype.is_float
    else:
        allowed = dtype is not DType.BOOL or function in (Function.EQUAL, Function.WHERE)
    if not allowed:
        raise ModelError(f"{function!r} is not supported for {dtype}")


def cast(source: Value, dtype: DType) -> Value:
    if source.dtype is dtype:
        return source
    return core.make(primitives.Elementwise(Function.CAST), [source], dtype, source.shape)


def bitcast(source: Value, dtype: DType) -> Value:
    if source.dtype.bits != dtype.bits:
        raise ModelError(f"the bits of {source.dtype} can't be read as {dtype}")
    if DType.BOOL in (source.dtype, dtype) or not (source.dtype.is_float or dtype.is_float):
        return cast(source, dtype)
    return core.make(primitives.Elementwise(Function.BITCAST), [source], dtype, source.shape)


def size_like(size: sizes.Size, like: Value) -> Value:
    return core.size_scalar(size, like.dtype)


def widen(source: Value) -> Value:
    """A half-precision tensor as float32, for a formula whose constants or steps need the range."""
    return cast(source, source.dtype.computed_as)


add = functools.partial(apply, Function.ADD)
subtract = functools.partial(apply, Function.SUBTRACT)
multiply = functools.partial(apply, Function.MULTIPLY)
divide = functools.partial(apply, Function.DIVIDE)
minimum = functools.partial(apply, Function.MINIMUM)
maximum = functools.partial(apply, Function.MAXIMUM)
negate = functools.partial(apply, Function.NEGATE)
absolute = functools.partial(apply, Function.ABSOLUTE)
floor = functools.partial(apply, Function.FLOOR)
ceil = functools.partial(apply, Function.CEIL)
round_even = functools.partial(apply, Function.ROUND)
sqrt = functools.partial(apply, Function.SQRT)
exp = functools.partial(apply, Function.EXP)
log = functools.partial(apply, Function.LOG)
tanh = functools.partial(apply, Function.TANH)
erf = functools.partial(apply, Function.ERF)
sin = functools.partial(apply, Function.SIN)
cos = functools.partial(apply, Function.COS)
atan = functools.partial(apply, Function.ATAN)
equal = functools.partial(apply, Function.EQUAL)
less = functools.partial(apply, Function.LESS)
less_equal = functools.partial(apply, Function.LESS_EQUAL)
both = functools.partial(apply, Function.AND)
either = functools.partial(apply, Function.OR)
differ = functools.partial(apply, Function.XOR)
shift_left = functools.partial(apply, Function.SHIFT_LEFT)
shift_right = functools.partial(apply, Function.SHIFT_RIGHT)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    if condition.dtype is not DType.BOOL:
        raise ModelError(f"a condition must be bool, not {condition.dtype}")
    return apply(Function.WHERE, condition, chosen, otherwise)


def invert(source: Value) -> Value:
    """Every bit flipped."""
    return differ(source, -1 if source.dtype.is_signed else source.dtype.highest)


def is_nan(source: Value) -> Value:
    return invert(equal(source, source))


def is_negative(source: Value) -> Value:
    """For a float, whether its sign bit is set."""
    return either(less(source, 0), less(divide(1, source), 0)) if source.dtype.is_float else less(source, 0)


def with_sign_of(magnitude: Value, source: Value) -> Value:
    return where(is_negative(source), negate(magnitude), magnitude)


def remainder(left: Value, right: Value) -> Value:
    """With the sign of `left`."""
    if left.dtype.is_float:
        return apply(Function.REMAINDER, left, right)
    if found := _modulo_of_sizes(left, right, least=0):
        return found
    return where(equal(right, 0), 0, subtract(left, multiply(divide(left, right), right)))


def modulo(left: Value, right: Value) -> Value:
    """With the sign of `right`."""
    if found := _modulo_of_sizes(left, right, least=-math.inf):
        return found
    rest = remainder(left, right)
    moved = where(differ(less(rest, 0), less(right, 0)), add(rest, right), rest)
    zero = with_sign_of(absolute(rest), right) if left.dtype.is_float else 0
    return where(equal(rest, 0), zero, moved)


def _modulo_of_sizes(left: Value, right: Value, least: float) -> Value | None:
    """As sizes with tight bounds, if both are integers that follow from shapes, and `left` is at least `least`."""
    leaves = {type(left.primitive), type(right.primitive)}
    are_sizes = leaves - {primitives.Constant} == {primitives.SizeTensor}
    if not are_sizes or left.dtype is not right.dtype or not left.dtype.is_integer:
        return None
    shape = broadcast_shape(left.shape, right.shape)
    dividends, divisors = (size_elements(views.expand(own, shape)) for own in (left, right))
    if not dividends or not divisors or min(map(sizes.low, dividends)) < least or min(map(sizes.low, divisors)) <= 0:
        return None
    return size_tensor(list(map(sizes.remainder, dividends, divisors)), shape, left.dtype)


def clip(source: Value, least: Operand, most: Operand) -> Value:
    return minimum(maximum(source, least), most)


def sigmoid(source: Value) -> Value:
    return divide(1, add(exp(negate(source)), 1))


def expm1(source: Value) -> Value:
    """exp(x) - 1. Near zero, where that would cancel, it is 2t / (1 - t) with t = tanh(x / 2)."""
    half = tanh(multiply(source, 0.5))
    near_zero = where(less(absolute(source), 1e-18), source, divide(multiply(half, 2), subtract(1, half)))
    return where(less(absolute(source), 0.5), near_zero, subtract(exp(source), 1))


def log1p(source: Value) -> Value:
    """log(1 + x), corrected for the rounding of the sum."""
    wide = widen(source)
    rounded = add(wide, 1)
    corrected = multiply(log(rounded), divide(wide, subtract(rounded, 1)))
    return cast(where(either(equal(rounded, 1), equal(rounded, math.inf)), wide, corrected), source.dtype)


def softplus(source: Value) -> Value:
    return add(maximum(source, 0), log1p(exp(negate(absolute(source)))))


def power(base: Value, exponent: Value) -> Value:
    """`base` to the power `exponent`, in the type of `base`."""
    if exponent.array is not None and exponent.array.size == 1:
        known = float(exponent.array.item())
        base = views.with_rank(base, max(base.rank, exponent.rank))
        if known.is_integer() and 0 < known <= _MOST_UNROLLED_POWER:
            return _whole_power(base, int(known))
        if base.dtype.is_float and known == 0.5:
            return sqrt(base)
    if not base.dtype.is_float:
        if exponent.dtype.is_float:
            # The nudge keeps a power that is exactly whole from being truncated to one less.
            return cast(multiply(power(cast(base, DType.FLOAT64), exponent), 1 + 2.0**-46), base.dtype)
        return _integer_power(base, cast(exponent, DType.INT64))
    wide, exponent = widen(base), cast(exponent, base.dtype.computed_as)
    size = absolute(wide)
    magnitude = where(either(equal(exponent, 0), equal(size, 1)), 1, exp(multiply(exponent, log(size))))
    half = multiply(exponent, 0.5)
    signed = where(equal(floor(half), half), magnitude, negate(magnitude))
    root = where(either(equal(size, 0), equal(size, math.inf)), magnitude, math.nan)
    of_negative = where(equal(floor(exponent), exponent), signed, root)
    return cast(where(is_negative(wide), of_negative, magnitude), base.dtype)


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. From the 64th power on, only 0, 1 and -1 don't overflow, and for them only the parity counts."""
    size = absolute(exponent)
    size = where(less(size, 64), size, add(both(size, 1), 62))
    result, square = where(equal(both(size, 1), 0), 1, base), base
    for bit in (2, 4, 8, 16, 32):
        square = multiply(square, square)
        result = where(equal(both(size, bit), 0), result, multiply(result, square))
    return where(both(less(exponent, 0), invert(equal(absolute(base), 1))), 0, result)


def _whole_power(base: Value, exponent: int) -> Value:
    if exponent == 1:
        return base
    root = _whole_power(base, exponent // 2)
    square = multiply(root, root)
    return multiply(square, base) if exponent % 2 else square
