"""exp, log, tanh and erf in float32, as vector arithmetic. Each is within a few units in the last place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir.functions import Function

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.llvm import LlvmPrinter

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_ROUNDING_SHIFT = 1.5 * 2**_MANTISSA_BITS
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def _real(printer: LlvmPrinter, value: Operand | float) -> Operand:
    return value if isinstance(value, Operand) else printer.literal(value, DType.FLOAT32)


def _apply(printer: LlvmPrinter, function: Function, *operands: Operand | float) -> Operand:
    return printer.apply(function, *(_real(printer, operand) for operand in operands))


def _fma(printer: LlvmPrinter, *operands: Operand | float) -> Operand:
    return printer.intrinsic("fma", *(_real(printer, operand) for operand in operands))


def _integer(printer: LlvmPrinter, name: str, operand: Operand, amount: int) -> Operand:
    return printer.instruction(name, operand, printer.literal(amount, DType.INT32))


def _polynomial(printer: LlvmPrinter, x: Operand, coefficients: Sequence[float]) -> Operand:
    """The coefficients start with the constant one."""
    result = _real(printer, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(printer, result, x, coefficient)
    return result


def _fitted(function: Callable[[float], float], start: float, stop: float, degree: int) -> list[float]:
    """A polynomial that meets `function` at the Chebyshev points of the interval."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (start, stop))
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef]


def exp(printer: LlvmPrinter, x: Operand) -> Operand:
    """2^n * exp(r), with r within ln(2) / 2 of zero. Results below 2e-38 become zero."""
    op = functools.partial(_apply, printer)
    x = op(Function.MINIMUM, op(Function.MAXIMUM, x, -87.3), 89.0)
    shifted = _fma(printer, x, 1 / math.log(2), _ROUNDING_SHIFT)
    n = op(Function.SUBTRACT, shifted, _ROUNDING_SHIFT)
    r = _fma(printer, n, -_LN2_LOW, _fma(printer, n, -_LN2_HIGH, x))
    # The series is doubled and the power halved, so that n = 128 still has an exponent.
    doubled = _polynomial(printer, r, [2 / math.factorial(power) for power in range(8)])
    biased = _integer(printer, "add", printer.convert("bitcast", shifted, DType.INT32), _EXPONENT_BIAS - 1)
    power = printer.convert("bitcast", _integer(printer, "shl", biased, _MANTISSA_BITS), DType.FLOAT32)
    return op(Function.MULTIPLY, doubled, power)


def log(printer: LlvmPrinter, x: Operand) -> Operand:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n * m and m is between sqrt(1/2) and sqrt(2)."""
    op = functools.partial(_apply, printer)
    subnormal = op(Function.LESS, x, 2.0**-126)
    bits = printer.convert("bitcast", op(Function.WHERE, subnormal, op(Function.MULTIPLY, x, 2.0**32), x), DType.INT32)
    root_half = int(np.float32(math.sqrt(0.5)).view(np.int32))
    exponent = _integer(printer, "ashr", _integer(printer, "sub", bits, root_half), _MANTISSA_BITS)
    mantissa_bits = printer.instruction("sub", bits, _integer(printer, "shl", exponent, _MANTISSA_BITS))
    m = printer.convert("bitcast", mantissa_bits, DType.FLOAT32)
    n = op(Function.SUBTRACT, printer.cast(exponent, DType.FLOAT32), op(Function.WHERE, subnormal, 32.0, 0.0))
    s = op(Function.DIVIDE, op(Function.SUBTRACT, m, 1.0), op(Function.ADD, m, 1.0))
    series = _polynomial(printer, op(Function.MULTIPLY, s, s), [2 / odd for odd in range(1, 11, 2)])
    result = _fma(printer, n, _LN2_HIGH, _fma(printer, s, series, op(Function.MULTIPLY, n, _LN2_LOW)))
    result = op(Function.WHERE, op(Function.LESS, x, math.inf), result, x)
    result = op(Function.WHERE, op(Function.EQUAL, x, 0.0), -math.inf, result)
    return op(Function.WHERE, op(Function.LESS, x, 0.0), math.nan, result)


def _odd(printer: LlvmPrinter, x: Operand, function: Callable[[float], float], reach: float, far: Operand) -> Operand:
    """An odd function: a polynomial up to `reach` from zero, and beyond that `far` with the sign of x."""
    op = functools.partial(_apply, printer)
    ratio = _fitted(lambda square: function(math.sqrt(square)) / math.sqrt(square), 0, reach**2, 5)
    near = op(Function.MULTIPLY, x, _polynomial(printer, op(Function.MULTIPLY, x, x), ratio))
    is_near = op(Function.LESS, op(Function.ABSOLUTE, x), reach)
    return op(Function.WHERE, is_near, near, printer.intrinsic("copysign", far, x))


def tanh(printer: LlvmPrinter, x: Operand) -> Operand:
    op = functools.partial(_apply, printer)
    grown = exp(printer, op(Function.MULTIPLY, op(Function.ABSOLUTE, x), 2.0))
    far = op(Function.SUBTRACT, 1.0, op(Function.DIVIDE, 2.0, op(Function.ADD, grown, 1.0)))
    return _odd(printer, x, math.tanh, 0.55, far)


def erf(printer: LlvmPrinter, x: Operand) -> Operand:
    """Away from zero it is 1 - erfc, whose logarithm is close to a polynomial; from 4 on it rounds to 1."""
    op = functools.partial(_apply, printer)
    beyond = op(Function.SUBTRACT, op(Function.MINIMUM, op(Function.ABSOLUTE, x), 4.0), 0.9)
    logarithm = _polynomial(printer, beyond, _fitted(lambda t: math.log(math.erfc(t + 0.9)), 0, 3.1, 8))
    return _odd(printer, x, math.erf, 0.9, op(Function.SUBTRACT, 1.0, exp(printer, logarithm)))


FUNCTIONS = {Function.EXP: exp, Function.LOG: log, Function.TANH: tanh, Function.ERF: erf}
