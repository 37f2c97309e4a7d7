"""Activations, arithmetic, and changes of type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core, quantising, views
from tensorkiln.trt.network.lowering.common import (
    alike,
    check_equal_ranks,
    check_floats,
    in_one_batch,
    lowers,
    named_type,
    onnx_op,
    own_axis,
    shaped,
    typed_like,
)

USUAL_PARAMETERS: Mapping[str, Mapping[str, float]] = {
    "LEAKY_RELU": {"alpha": 0.01},
    "ELU": {"alpha": 1.0},
    "SELU": {"alpha": 1.6732631921768188, "beta": 1.0507010221481323},
    "SOFTPLUS": {"alpha": 1.0, "beta": 1.0},
    "CLIP": {"alpha": -math.inf, "beta": math.inf},
    "HARD_SIGMOID": {"alpha": 0.2, "beta": 0.5},
    "SCALED_TANH": {"alpha": 1.0, "beta": 1.0},
    "THRESHOLDED_RELU": {"alpha": 1.0},
}
"""The parameters that each activation has, with ONNX's defaults."""


def _stretched(function: Callable[[Value], Value], data: Value, *, alpha: float, beta: float) -> Value:
    result = function(data if beta == 1 else arithmetic.multiply(data, beta))
    return result if alpha == 1 else arithmetic.multiply(result, alpha)


def _clip(data: Value, *, alpha: float, beta: float) -> Value:
    return arithmetic.clip(data, max(alpha, data.dtype.lowest), min(beta, data.dtype.highest))


def _floor_divide(left: Value, right: Value) -> Value:
    quotient = arithmetic.divide(left, right)
    if left.dtype.is_float:
        return arithmetic.floor(quotient)
    # Spelled with the operations that sizes fold through.
    rest = arithmetic.subtract(left, arithmetic.multiply(quotient, right))
    is_above = arithmetic.where(arithmetic.less(right, 0), arithmetic.less(0, rest), arithmetic.less(rest, 0))
    return arithmetic.subtract(quotient, arithmetic.cast(is_above, left.dtype))


def _onnx_ops(**renamed: str) -> Callable[[str], Callable[..., Value]]:
    """Most operations are named as ONNX's operators are, but for case and underscores."""
    return lambda name: onnx_op(renamed.get(name) or name.title().replace("_", ""))


_activation = _onnx_ops()
_unary = _onnx_ops(RECIP="Reciprocal", ISINF="IsInf", ISNAN="IsNaN")
_binary = _onnx_ops(SUM="Add", PROD="Mul")
_OTHER_ACTIVATIONS: Mapping[str, Callable[..., Value]] = {
    "SELU": lambda data, alpha, beta: onnx_op("Selu")(data, alpha=alpha, gamma=beta),
    "SOFTPLUS": functools.partial(_stretched, arithmetic.softplus),
    "SCALED_TANH": functools.partial(_stretched, arithmetic.tanh),
    "CLIP": _clip,
    "GELU_ERF": onnx_op("Gelu"),
    "GELU_TANH": functools.partial(onnx_op("Gelu"), approximate="tanh"),
}


@lowers("Activation")
def lower_activation(data: Value, *, type: str, alpha: float | None = None, beta: float | None = None) -> Value:
    given = {name: number for name, number in (("alpha", alpha), ("beta", beta)) if number is not None}
    parameters = {name: given.get(name, usual) for name, usual in USUAL_PARAMETERS.get(type, {}).items()}
    return (_OTHER_ACTIVATIONS.get(type) or _activation(type))(data, **parameters)


@lowers("Parametric ReLU")
def lower_parametric_relu(data: Value, slopes: Value, *, strongly_typed: int) -> Value:
    check_equal_ranks(data, slopes)
    result: Value = onnx_op("PRelu")(data, typed_like(slopes, data, strongly_typed))
    return result


@lowers("Unary")
def lower_unary(data: Value, *, op: str) -> Value:
    if op == "ISINF":
        check_floats(data)
    return _unary(op)(data)


@lowers("ElementWise")
def lower_elementwise(left: Value, right: Value, *, op: str, strongly_typed: int) -> Value:
    check_equal_ranks(left, right)
    is_whole_power = op == "POW" and left.dtype.is_float and right.dtype.is_integer
    operands = [left, right] if is_whole_power else alike([left, right], strongly_typed)
    return (_floor_divide if op == "FLOOR_DIV" else _binary(op))(*operands)


@lowers("Select")
def lower_select(condition: Value, chosen: Value, otherwise: Value, *, strongly_typed: int) -> Value:
    check_equal_ranks(condition, chosen, otherwise)
    return arithmetic.where(condition, *alike([chosen, otherwise], strongly_typed))


@lowers("Scale")
def lower_scale(
    data: Value,
    shift: Value | None = None,
    scale: Value | None = None,
    power: Value | None = None,
    *,
    mode: str,
    implicit_batch: int,
    channel_axis: int | None = None,
) -> Value:
    check_floats(data)
    spanned = () if mode == "UNIFORM" else data.shape[own_axis(channel_axis, data, implicit_batch) :]
    shape = spanned[:1] if mode == "CHANNEL" else spanned

    def spread(weights: Value, role: str) -> Value:
        numbers = arithmetic.cast(shaped(weights, shape, role), data.dtype.computed_as)
        return views.reshape(numbers, (*shape, *[1] * (len(spanned) - len(shape))))

    result = arithmetic.widen(data)
    if scale is not None:
        result = arithmetic.multiply(result, spread(scale, "scale"))
    if shift is not None:
        result = arithmetic.add(result, spread(shift, "shift"))
    if power is not None:
        # A batch norm is usually given a power of 1 for each channel, which must not keep it from folding.
        exponents = spread(power, "power")
        if exponents.array is not None and (exponents.array == exponents.array.flat[0]).all():
            exponents = core.constant(exponents.array.flat[0])
        result = arithmetic.power(result, exponents)
    return arithmetic.cast(result, data.dtype)


@lowers("Identity")
def lower_identity(data: Value, *, output_type: str = "") -> Value:
    """A float that is given the type INT8 keeps its meaning, as that only asks for it to be quantised."""
    is_kept = not output_type or (output_type == "INT8" and data.dtype.is_float)
    return data if is_kept else arithmetic.cast(data, named_type(output_type))


@lowers("Cast")
def lower_cast(data: Value, *, to_type: str, code_scale: float | None = None) -> Value:
    """With a `code_scale`, the layers see the real numbers that the INT8 values stand for, as with an INT8 input."""
    if to_type == "FP8":
        raise ModelError("only add_quantize can make FP8")
    if code_scale is not None and data.dtype.is_float:
        scale = core.constant(code_scale, DType.FLOAT32)
        return quantising.dequantise(quantising.quantise(data, scale, None, DType.INT8), scale, None)
    if to_type == "UINT8" and data.dtype.is_float:
        data = arithmetic.cast(data, DType.UINT32)  # What is too large wraps around, as in TensorRT.
    return arithmetic.cast(data, named_type(to_type))


@lowers("Reformat")
def lower_reformat(
    data: Value, batched: Value | None = None, *assertions: Value, to: str = "", scale: float | None = None
) -> Value:
    """Between an input or output and the layers. With a `scale`, the outer side holds INT8 values."""
    del assertions  # They are inputs so that they are lowered.
    dtype = DType(to) if to else data.dtype
    if batched is not None:
        data, _ = in_one_batch([data, batched], 1)
    if data.dtype is DType.FLOAT8 and dtype is not DType.FLOAT8:
        data = quantising.dequantise(data, 1)
    if scale is not None and data.dtype is DType.INT8 and dtype.is_float:
        data = quantising.dequantise(data, core.constant(scale, DType.FLOAT32), None)
    elif scale is not None and data.dtype.is_float:
        data = quantising.quantise(data, core.constant(scale, DType.FLOAT32), None, dtype)
    return arithmetic.cast(data, dtype)
