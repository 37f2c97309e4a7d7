"""ONNX's arithmetic, logic, casts and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import element_type, lowers
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op

_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": op.absolute,
    "Ceil": op.ceil,
    "Erf": op.erf,
    "Exp": op.exp,
    "Floor": op.floor,
    "Identity": lambda data: data,
    "IsNaN": lambda data: op.invert(op.equal(data, data)),
    "Log": op.log,
    "Neg": op.negate,
    "Not": op.invert,
    "Reciprocal": lambda data: op.divide(1, data),
    "Relu": lambda data: op.maximum(data, 0),
    "Round": op.round_even,
    "Sigmoid": op.sigmoid,
    "Softplus": op.softplus,
    "Softsign": lambda data: op.divide(data, op.add(op.absolute(data), 1)),
    "Mish": lambda data: op.multiply(data, op.tanh(op.softplus(data))),
    "Sqrt": op.sqrt,
    "Tanh": op.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": op.add,
    "And": op.both,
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


@lowers("Where")
def lower_where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return op.where(condition, chosen, otherwise)


@lowers("Cast")
def lower_cast(data: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    del saturate, round_mode  # They only apply to 8-bit floats, which `element_type` refuses.
    return op.cast(data, element_type(to))


@lowers("CastLike")
def lower_cast_like(data: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    del saturate, round_mode
    return op.cast(data, like.dtype)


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
    return op.clip(op.add(op.multiply(data, alpha), beta), 0, 1)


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
