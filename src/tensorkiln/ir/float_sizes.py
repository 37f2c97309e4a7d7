"""Floats that follow from shapes alone, such as `sqrt(tokens)` or `height / 7`, and the sizes that they round to.

They stay values of the graph, for kernels that read them. Where one is rounded or compared, the host repeats its
arithmetic, with the same roundings, so the result is a size. It becomes plain integer division where that agrees over
the whole profile, as the size algebra can then prove things about it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tensorkiln import float_ordinals
from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.evaluate import evaluate_on_grid, source_elements
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.sizes import Size, float_step
from tensorkiln.ir.subdivision import tightened

_MOST_ELEMENTS = 16
_DEEPEST = 24
_LARGEST_DENOMINATOR = 1000
_MOST_COMPARED_SHAPES = 1 << 20
_LARGEST_WHOLE = 2.0**62
_ROUNDING_MAGNITUDE = 1.5 * 2**52
"""Doubles this large have no fraction, so adding it rounds to even."""


@dataclass(frozen=True)
class Float:
    ordinal: Size
    ratio: tuple[Size, Size] | None = None
    """A numerator and a positive denominator, for what it would be with no rounding."""

    @classmethod
    def of(cls, number: float) -> Float:
        meant = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
        return cls(int(float_ordinals.ordinal(number)), (meant.numerator, meant.denominator))

    @classmethod
    def of_size(cls, size: Size, denominator: int = 1) -> Float:
        return cls(float_step("float", size, denominator), (size, denominator))

    @property
    def number(self) -> float | None:
        """If it is the same in every run."""
        return float(float_ordinals.double(self.ordinal)) if isinstance(self.ordinal, int) else None

    def __neg__(self) -> Float:
        return Float(-self.ordinal, self.ratio and (-self.ratio[0], self.ratio[1]))

    def __add__(self, other: Float) -> Float:
        one, two = self.ratio, other.ratio
        ratio = one and two and (one[0] * two[1] + two[0] * one[1], one[1] * two[1])
        return Float(float_step("fadd", self.ordinal, other.ordinal), ratio)

    def __mul__(self, other: Float) -> Float:
        one, two = self.ratio, other.ratio
        ratio = one and two and (one[0] * two[0], one[1] * two[1])
        return Float(float_step("fmul", self.ordinal, other.ordinal), ratio)

    def divided_by(self, other: Float) -> Float | None:
        if sizes.low(other.ordinal) <= 0:
            return (-self).divided_by(-other) if sizes.high(other.ordinal) < 0 else None
        if self.ordinal == other.ordinal:
            return Float.of(1)
        one, two = self.ratio, other.ratio
        ratio = (one[0] * two[1], one[1] * two[0]) if one and two and sizes.low(two[0]) > 0 else None
        return Float(float_step("fdiv", self.ordinal, other.ordinal), ratio)

    def rounded_to(self, dtype: DType) -> Float:
        """Rounding a double's result gives what float32's own arithmetic would."""
        is_single = isinstance(self.ordinal, sizes.FloatStep) and self.ordinal.operation == "single"
        return (
            self if is_single or dtype is not DType.FLOAT32 else Float(float_step("single", self.ordinal), self.ratio)
        )

    def floor(self) -> Size:
        exact = float_step("floor", self.ordinal)
        if isinstance(exact, int):
            return exact
        if self.ratio is None or not all(map(sizes.fits_64_bits, self.ratio)):
            return tightened(exact)
        above, below = self.ratio
        plain = -sizes.ceil_divide(-above, below) if sizes.high(above) <= 0 else above // below
        result = plain if _agree(plain, exact) else exact
        return result if isinstance(below, int) or isinstance(result, int) else tightened(result)

    @property
    def fits_a_size(self) -> bool:
        """Whether its whole part always fits a size."""
        return bool(max(-sizes.low(self.ordinal), sizes.high(self.ordinal)) <= float_ordinals.ordinal(_LARGEST_WHOLE))

    def ceil(self) -> Size:
        return -(-self).floor()


@sizes.memoised
def _agree(one: Size, other: Size) -> bool:
    """Whether they were tried at every shape of the profile, and were equal."""
    symbols = list(sizes.symbols(one, other))
    if math.prod(own.high - own.low + 1 for own in symbols) > _MOST_COMPARED_SHAPES:
        return False
    ours, theirs = evaluate_on_grid((one, other), {own: np.arange(own.low, own.high + 1) for own in symbols})
    return bool(np.all(ours == theirs))


def elements(value: Value) -> list[Float] | None:
    """In row-major order, if it is a small tensor of floats that follow from shapes."""

    @functools.cache
    def visit(value: Value, depth: int) -> list[Float] | None:
        count = sizes.product(value.shape)
        if not isinstance(count, int) or count > _MOST_ELEMENTS or depth > _DEEPEST:
            return None
        if value.dtype.is_float and value.dtype.bits < DType.FLOAT32.bits:
            return None
        match value.primitive:
            case primitives.Constant(array):
                return [Float.of(float(own)) for own in array.flat] if np.isfinite(array).all() else None
            case primitives.SizeTensor(own, denominator):
                is_held = all(max(-sizes.low(size), sizes.high(size)) < 2**63 for size in own)
                return [Float.of_size(size, denominator) for size in own] if is_held else None
        rows = source_elements(value, functools.partial(visit, depth=depth + 1)) if value.dtype.is_float else None
        results = [_result(value.primitive, row) for row in rows or ()]
        return [own.rounded_to(value.dtype) for own in results if own] if rows and all(results) else None

    return visit(value, 0)


def _result(primitive: primitives.Primitive, row: Sequence[Float]) -> Float | None:
    """A sum is left out, as its order of rounding is open."""
    match primitive:
        case primitives.Elementwise(function):
            return _apply(function, row)
        case primitives.Reduce(Function.MINIMUM | Function.MAXIMUM as function):
            return _apply(function, row)
        case primitives.Reduce():
            return None
    return row[0]


def _apply(function: Function, operands: Sequence[Float]) -> Float | None:
    first, last = operands[0], operands[-1]
    match function:
        case Function.CAST:
            return first
        case Function.NEGATE:
            return -first
        case Function.ADD:
            return first + last
        case Function.SUBTRACT:
            return first + -last
        case Function.MULTIPLY:
            return first * last
        case Function.DIVIDE:
            return first.divided_by(last)
        case Function.SQRT if sizes.low(first.ordinal) >= 0:
            return Float(float_step("fsqrt", first.ordinal))
        case Function.ABSOLUTE:
            return Float(sizes.absolute(first.ordinal))
        case Function.MINIMUM:
            return Float(functools.reduce(sizes.minimum, (own.ordinal for own in operands)))
        case Function.MAXIMUM:
            return Float(functools.reduce(sizes.maximum, (own.ordinal for own in operands)))
    whole = _whole(function, operands)
    return None if whole is None else Float.of_size(whole)


def _whole(function: Function, operands: Sequence[Float]) -> Size | None:
    first, last = operands[0], operands[-1]
    match function:
        case Function.FLOOR | Function.CEIL | Function.CAST if not first.fits_a_size:
            return None
        case Function.FLOOR:
            return first.floor()
        case Function.CEIL:
            return first.ceil()
        case Function.ROUND if max(-sizes.low(first.floor()), sizes.high(first.floor())) < 2**50:
            shifted = Float(first.ordinal) + Float.of(_ROUNDING_MAGNITUDE)
            return (shifted + Float.of(-_ROUNDING_MAGNITUDE)).floor()
        case Function.CAST if sizes.low(first.ordinal) >= 0:
            return first.floor()
        case Function.CAST:
            return sizes.maximum(first.floor(), 0) + sizes.minimum(first.ceil(), 0)
        case Function.LESS:
            return _is_less(first, last)
        case Function.LESS_EQUAL:
            return 1 - _is_less(last, first)
        case Function.EQUAL:
            return 1 - sizes.maximum(_is_less(first, last), _is_less(last, first))
    return None


def _is_less(one: Float, other: Float) -> Size:
    return sizes.clamp((other + -one).ordinal, 0, 1)


def as_sizes(value: Value) -> list[Size] | None:
    """The elements, if it rounds or compares floats that follow from shapes."""
    if not isinstance(value.primitive, primitives.Elementwise) or not value.operands[0].dtype.is_float:
        return None
    function = value.primitive.function
    is_whole = function in (Function.FLOOR, Function.CEIL, Function.ROUND) or not value.dtype.is_float
    if not is_whole or (function is Function.CAST and not value.dtype.is_integer):
        return None
    rows = source_elements(value, elements)
    results = [whole for row in rows or () if (whole := _whole(function, row)) is not None]
    return results if rows and len(results) == len(rows) else None
