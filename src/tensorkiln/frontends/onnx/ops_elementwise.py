"""ONNX's arithmetic, logic, casts and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.dtypes import LARGEST_FLOAT8, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.geometry import Floats
from tensorkiln.frontends.onnx.registry import element_type, lowers, standard
from tensorkiln.ir.fold import fixed_contents, is_fixed
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, linear


def _widely(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda data: op.cast(function(op.widen(data)), data.dtype)


def _asinh(data: Value) -> Value:
    size = op.absolute(data)
    excess = op.divide(size, op.add(op.sqrt(op.add(op.divide(1, op.multiply(size, size)), 1)), op.divide(1, size)))
    huge = op.add(op.log(size), math.log(2))
    return op.with_sign_of(op.where(op.less(size, 1e9), op.log1p(op.add(size, excess)), huge), data)


def _acosh(data: Value) -> Value:
    above = op.subtract(data, 1)
    near = op.log1p(op.add(above, op.multiply(op.sqrt(above), op.sqrt(op.add(data, 1)))))
    return op.where(op.less(1e9, data), op.add(op.log(data), math.log(2)), near)


def _atanh(data: Value) -> Value:
    return op.multiply(op.subtract(op.log1p(data), op.log1p(op.negate(data))), 0.5)


def _cosh(data: Value) -> Value:
    """By the square of exp(x / 2), which does not overflow before the result does."""
    root = op.exp(op.multiply(op.absolute(data), 0.5))
    half = op.multiply(op.multiply(root, 0.5), root)
    return op.add(half, op.divide(0.25, half))


def _asin(data: Value) -> Value:
    return op.atan(op.divide(data, op.sqrt(op.multiply(op.subtract(1, data), op.add(data, 1)))))


def _acos(data: Value) -> Value:
    return op.multiply(op.atan(op.sqrt(op.divide(op.subtract(1, data), op.add(data, 1)))), 2)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": op.absolute,
    "Acos": _widely(_acos),
    "Acosh": _widely(_acosh),
    "Asin": _widely(_asin),
    "Asinh": _widely(_asinh),
    "Atan": op.atan,
    "Atanh": _widely(_atanh),
    "BitwiseNot": op.invert,
    "Ceil": op.ceil,
    "Cos": op.cos,
    "Cosh": _widely(_cosh),
    "Erf": op.erf,
    "Exp": op.exp,
    "Floor": op.floor,
    "Expm1": _widely(op.expm1),
    "IsNaN": op.is_nan,
    "Log": op.log,
    "Log1p": op.log1p,
    "Neg": op.negate,
    "Not": op.invert,
    "Reciprocal": lambda data: op.divide(1, data),
    "Relu": lambda data: op.maximum(data, 0),
    "Round": op.round_even,
    "Sigmoid": op.sigmoid,
    "Sin": op.sin,
    "Sinh": _widely(lambda data: op.multiply(op.tanh(data), _cosh(data))),
    "Softplus": op.softplus,
    "Softsign": lambda data: op.divide(data, op.add(op.absolute(data), 1)),
    "Mish": lambda data: op.multiply(data, op.tanh(op.softplus(data))),
    "Sqrt": op.sqrt,
    "Tan": _widely(lambda data: op.divide(op.sin(data), op.cos(data))),
    "Tanh": op.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": op.add,
    "And": op.both,
    "BitwiseAnd": op.both,
    "BitwiseOr": op.either,
    "BitwiseXor": op.differ,
    "Div": op.divide,
    "Equal": op.equal,
    "Greater": lambda left, right: op.less(right, left),
    "GreaterOrEqual": lambda left, right: op.less_equal(right, left),
    "Less": op.less,
    "LessOrEqual": op.less_equal,
    "Mul": op.multiply,
    "Or": op.either,
    "Pow": op.power,
    "Sub": op.subtract,
    "Xor": op.differ,
}
_VARIADIC: dict[str, Callable[[Value, Value], Value]] = {"Max": op.maximum, "Min": op.minimum, "Sum": op.add}


def _register_unary(op_type: str, function: Callable[[Value], Value]) -> None:
    @lowers(op_type)
    def lower(data: Value) -> Value:
        return function(data)


def _register_binary(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    @lowers(op_type)
    def lower(left: Value, right: Value) -> Value:
        return function(left, right)


def _register_variadic(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    @lowers(op_type)
    def lower(first: Value, *others: Value) -> Value:
        return functools.reduce(function, others, first)


for _op_type, _unary in _UNARY.items():
    _register_unary(_op_type, _unary)
for _op_type, _binary in _BINARY.items():
    _register_binary(_op_type, _binary)
for _op_type, _binary in _VARIADIC.items():
    _register_variadic(_op_type, _binary)


@lowers("Mean")
def lower_mean(first: Value, *others: Value) -> Value:
    return op.divide(functools.reduce(op.add, others, first), 1 + len(others))


@lowers("Mod")
def lower_mod(left: Value, right: Value, *, fmod: int = 0) -> Value:
    return op.remainder(left, right) if fmod else op.modulo(left, right)


@lowers("BitShift")
def lower_bit_shift(data: Value, places: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction {direction!r} is not one of LEFT, RIGHT")
    fits = op.both(op.less_equal(0, places), op.less(places, data.dtype.bits))
    shift = op.shift_left if direction == "LEFT" else op.shift_right
    shifted = shift(data, op.where(fits, places, data.dtype.bits - 1))
    return shifted if direction == "RIGHT" and data.dtype.is_signed else op.where(fits, shifted, 0)


@lowers("BitCast")
def lower_bit_cast(data: Value, *, to: int) -> Value:
    return op.bitcast(data, element_type(to))


@lowers("IsInf")
def lower_is_inf(data: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    negative = op.equal(data, -math.inf if detect_negative else math.nan)
    return op.either(negative, op.equal(data, math.inf if detect_positive else math.nan))


@lowers("Where")
def lower_where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return op.where(condition, chosen, otherwise)


@lowers("Cast")
def lower_cast(data: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    del round_mode  # It only applies to a type that `element_type` refuses.
    return _cast(data, element_type(to, quantised=True), saturate)


@lowers("CastLike")
def lower_cast_like(data: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    del round_mode
    return _cast(data, like.dtype, saturate)


def _cast(data: Value, dtype: DType, saturate: int) -> Value:
    """Exporters write FP8 zero points and weights as casts of constants."""
    if dtype is not DType.FLOAT8 or data.dtype is dtype:
        return op.cast(data, dtype)
    if not is_fixed(data):
        raise ModelError("only a constant can be cast to FLOAT8E4M3FN. Use QuantizeLinear")
    real = fixed_contents(data).astype(np.float32)
    return core.constant(real.clip(-LARGEST_FLOAT8, LARGEST_FLOAT8) if saturate else real, dtype)


@lowers("Clip")
def lower_clip_by_attributes(data: Value, *, min: float = -math.inf, max: float = math.inf) -> Value:
    return op.clip(data, min, max)


@lowers("Clip", since=11)
def lower_clip(data: Value, least: Value | None = None, most: Value | None = None) -> Value:
    raised = data if least is None else op.maximum(data, least)
    return raised if most is None else op.minimum(raised, most)


@lowers("Sign")
def lower_sign(data: Value) -> Value:
    rest = op.where(op.less(data, 0), -1, data) if data.dtype.lowest < 0 else data
    return op.where(op.less(0, data), 1, rest)


@lowers("LeakyRelu")
def lower_leaky_relu(data: Value, *, alpha: float = 0.01) -> Value:
    return op.where(op.less(data, 0), op.multiply(data, alpha), data)


@lowers("PRelu")
def lower_prelu(data: Value, slope: Value) -> Value:
    return op.where(op.less(data, 0), op.multiply(data, slope), data)


@lowers("ThresholdedRelu")
def lower_thresholded_relu(data: Value, *, alpha: float = 1.0) -> Value:
    return op.where(op.less(alpha, data), data, 0)


@lowers("Shrink")
def lower_shrink(data: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """ONNX's function casts both numbers to the data's type, where -lambd wraps around or a fraction is lost."""
    real = op.widen(data) if data.dtype.is_float else op.cast(data, DType.FLOAT64)
    is_exact = data.dtype.is_integer and bias.is_integer()
    wide = op.cast(data, DType.INT64) if is_exact else real
    lowered = op.where(op.less(lambd, real), op.subtract(wide, bias), 0)
    return op.cast(op.where(op.less(real, -lambd), op.add(wide, bias), lowered), data.dtype)


@lowers("Elu")
def lower_elu(data: Value, *, alpha: float = 1.0) -> Value:
    return op.where(op.less(data, 0), op.multiply(op.expm1(data), alpha), data)


@lowers("Selu")
def lower_selu(data: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return op.multiply(lower_elu(data, alpha=alpha), gamma)


@lowers("Celu")
def lower_celu(data: Value, *, alpha: float = 1.0) -> Value:
    return op.add(op.maximum(data, 0), op.minimum(op.multiply(op.expm1(op.divide(data, alpha)), alpha), 0))


@lowers("HardSigmoid")
def lower_hard_sigmoid(data: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return op.cast(op.clip(op.add(op.multiply(op.widen(data), alpha), beta), 0, 1), data.dtype)


@lowers("HardSwish")
def lower_hard_swish(data: Value) -> Value:
    return op.multiply(data, lower_hard_sigmoid(data, alpha=1 / 6))


@lowers("Swish")
def lower_swish(data: Value, *, alpha: float = 1.0) -> Value:
    return op.multiply(data, op.sigmoid(op.multiply(data, alpha)))


@lowers("Gelu")
def lower_gelu(data: Value, *, approximate: str = "none") -> Value:
    wide = op.widen(data)
    if approximate == "none":
        step = op.erf(op.multiply(wide, math.sqrt(0.5)))
    elif approximate == "tanh":
        cubic = op.multiply(wide, op.add(op.multiply(op.multiply(wide, wide), 0.044715), 1))
        step = op.tanh(op.multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        raise ModelError(f"approximate {approximate!r} is not one of none, tanh")
    return op.cast(op.multiply(op.multiply(wide, 0.5), op.add(step, 1)), data.dtype)


# ONNX had the next four as experimental operators until opset 10, and onnxruntime still runs them.


@lowers("Affine")
def lower_affine(data: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return op.add(op.multiply(data, alpha), beta)


@lowers("ScaledTanh")
def lower_scaled_tanh(data: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return op.multiply(op.tanh(op.multiply(data, beta)), alpha)


@lowers("ParametricSoftplus")
def lower_parametric_softplus(data: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return op.multiply(op.softplus(op.multiply(data, beta)), alpha)


@lowers("ImageScaler")
def lower_image_scaler(data: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    return linear.add_bias(op.multiply(data, scale), core.constant(bias, data.dtype) if bias else None)


_ACTIVATIONS = """Affine Clip Elu HardSigmoid HardSwish LeakyRelu ParametricSoftplus Relu ScaledTanh Selu
    Sigmoid Softplus Softsign Tanh ThresholdedRelu"""
_LAST_OPSET_WITH_ONE_INPUT = 10


def activation_named(op_type: str) -> Any:
    """The lowering of an activation that an attribute names. Its parameters are all keywords."""
    if op_type not in _ACTIVATIONS.split():
        raise ModelError(f"activation {op_type!r} is not supported")
    return standard(op_type, _LAST_OPSET_WITH_ONE_INPUT)
