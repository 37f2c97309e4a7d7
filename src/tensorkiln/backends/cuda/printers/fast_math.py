"""Short forms of GELU, SiLU and division by a constant, for kernels whose rounding hides their error."""

from __future__ import annotations

import functools
import math
from typing import Protocol

from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.printers.gelu import Gelu, as_gelu
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars
from tensorkiln.ir.functions import Function
from tensorkiln.ir.scalars import Apply

# log2(erfc(x)) / x, highest power first. The fit keeps erfc within 8e-7, and up to x = 3 within 3e-5 of its own size.
_LOG_ERFC_SLOPE = (0.000256772958, -0.00423464402, 0.0318720411, -0.150382731, -0.917986553, -1.62793595)
_ERFC_VANISHES = 9.0
_ERF_AS_TANH = (1.131593, 0.098149)
_FIRST_WITH_TANH = 75


class FloatPrinter(Protocol):
    """What these need of `TritonPrinter`, which imports this module."""

    arch: Arch

    def scalar(self, node: scalars.Scalar, /) -> Operand: ...
    def literal(self, value: float, dtype: DType, /) -> Operand: ...
    def apply(self, function: Function, /, *operands: Operand) -> Operand: ...
    def emit(self, text: str, dtype: DType, /, *operands: Operand) -> Operand: ...
    def inline_ptx(self, text: str, constraints: str, dtype: DType, /, *operands: Operand) -> Operand: ...


def approximated(printer: FloatPrinter, node: scalars.Scalar, stored_bits: int) -> Operand | None:
    """An FP32 node in its short form, if it has one."""
    has_tanh = printer.arch.capability >= _FIRST_WITH_TANH
    match node:
        case Apply(function=Function.DIVIDE, arguments=(x, scalars.Literal(value=by))) if 1e-30 < abs(by) < 1e30:
            return printer.apply(Function.MULTIPLY, printer.scalar(x), printer.literal(1 / by, node.dtype))
        case Apply(function=Function.MULTIPLY) if gelu := as_gelu(node):
            return _rough_gelu(printer, gelu) if stored_bits == 8 and has_tanh else _gelu(printer, gelu)
        case Apply(function=Function.MULTIPLY, arguments=factors) if has_tanh and stored_bits <= 16:
            for x, gate in (factors, factors[::-1]):
                if gate == _sigmoid(x):
                    return _silu(printer, printer.scalar(x))
        case Apply(
            function=Function.ADD,
            arguments=(Apply(function=Function.TANH, arguments=(x,)), scalars.Literal(value=1))
            | (scalars.Literal(value=1), Apply(function=Function.TANH, arguments=(x,))),
        ):
            return _tanh_gate(printer, printer.scalar(x))
    return None


def _sigmoid(x: scalars.Scalar) -> scalars.Scalar:
    one, power = scalars.literal(1, x.dtype), scalars.apply(Function.EXP, scalars.apply(Function.NEGATE, x))
    return scalars.apply(Function.DIVIDE, one, scalars.apply(Function.ADD, power, one))


def _gelu(printer: FloatPrinter, gelu: Gelu) -> Operand:
    """It is max(x, 0) - |x| * erfc(slope * |x|) / 2: ten instructions, where erf alone takes over twenty."""
    x, terms = printer.scalar(gelu.x), reversed(list(enumerate(reversed(_LOG_ERFC_SLOPE), 1)))
    limit = printer.literal(_ERFC_VANISHES / gelu.slope, x.dtype)
    size = printer.apply(Function.MINIMUM, printer.apply(Function.ABSOLUTE, x), limit)
    coefficients = [*(str(term * gelu.slope**power) for power, term in terms), "-1.0"]
    logarithm = functools.reduce(lambda total, term: f"({total}) * {size} + {term}", coefficients)
    positive = printer.apply(Function.MAXIMUM, x, printer.literal(0, x.dtype))
    result = printer.emit(f"{positive} - {size} * tl.exp2({logarithm})", x.dtype, size)
    return result if gelu.scale == 1 else printer.apply(Function.MULTIPLY, result, printer.literal(gelu.scale, x.dtype))


def _rough_gelu(printer: FloatPrinter, gelu: Gelu) -> Operand:
    """With erf as the tanh of a cubic: six instructions. It is within 3e-4, a small part of a step of 8 bits."""
    x, (linear, cubic) = printer.scalar(gelu.x), _ERF_AS_TANH
    inner = printer.emit(f"({x} * {x} * {cubic * gelu.slope**3} + {linear * gelu.slope}) * {x}", x.dtype, x)
    return _times_tanh_gate(printer, x, inner, gelu.scale / 2)


def _silu(printer: FloatPrinter, x: Operand) -> Operand:
    """x * sigmoid(x) is h + h * tanh(h), where h is half of x: three instructions. It is within |x| / 4096."""
    return _times_tanh_gate(printer, x, printer.apply(Function.MULTIPLY, x, printer.literal(0.5, x.dtype)), 0.5)


def _times_tanh_gate(printer: FloatPrinter, x: Operand, inner: Operand, scale: float) -> Operand:
    """scale * x * (1 + tanh(inner)), by the card's approximate tanh."""
    scaled = printer.apply(Function.MULTIPLY, x, printer.literal(scale, x.dtype))
    bent = printer.inline_ptx("tanh.approx.f32 $0, $1;", "=f,f", x.dtype, inner)
    return printer.apply(Function.ADD, printer.apply(Function.MULTIPLY, scaled, bent), scaled)


def _tanh_gate(printer: FloatPrinter, x: Operand) -> Operand:
    """1 + tanh(x), as in GELU's other form, is 2 / (1 + exp(-2x)): four instructions, with no branch."""
    half = printer.emit(f"tl.exp2({x} * {-2 * math.log2(math.e)}) * 0.5 + 0.5", x.dtype, x)
    return printer.inline_ptx("rcp.approx.ftz.f32 $0, $1;", "=f,f", x.dtype, half)
