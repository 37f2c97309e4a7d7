"""onnxruntime's quantised operators: its QOperator format, and what dynamic quantisation writes."""
# ruff: noqa: N803

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import ops_pools, ops_quantised, ops_recurrent, ops_reductions
from tensorkiln.frontends.onnx.contrib import normalisations
from tensorkiln.frontends.onnx.contrib.attention import attend_to_self
from tensorkiln.frontends.onnx.contrib.channels_last import in_layout
from tensorkiln.frontends.onnx.contrib.fused import plus
from tensorkiln.frontends.onnx.geometry import Integers
from tensorkiln.frontends.onnx.ops_elementwise import lower_leaky_relu
from tensorkiln.frontends.onnx.ops_linear import scaled
from tensorkiln.frontends.onnx.registry import MICROSOFT, lowers, standard, with_attributes_of
from tensorkiln.ir.fold import fixed_contents, is_fixed
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, quantising, views


def _real(data: Value, scale: Value, zero: Value | None) -> Value:
    """Of a tensor with one scale and zero point."""
    return ops_quantised.lower_dequantize_linear(data, views.reshape(scale, ()), zero and views.reshape(zero, ()))


def _quantised(real: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantising.quantise(real, views.reshape(scale, ()), zero and views.reshape(zero, ()), (zero or like).dtype)


def _register_unary(op_type: str, function: Callable[..., Value]) -> None:
    """As `function` between DequantizeLinear and QuantizeLinear."""

    @lowers(op_type, domain=MICROSOFT)
    @with_attributes_of(function)
    def lower(
        data: Value, data_scale: Value, data_zero: Value | None, scale: Value, zero: Value | None = None, **others: Any
    ) -> Value:
        return _quantised(function(_real(data, data_scale, data_zero), **others), scale, zero, data)


def _register_binary(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    @lowers(op_type, domain=MICROSOFT)
    def lower(
        left: Value,
        left_scale: Value,
        left_zero: Value | None,
        right: Value,
        right_scale: Value,
        right_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        result = function(_real(left, left_scale, left_zero), _real(right, right_scale, right_zero))
        return _quantised(result, scale, zero, left)


def _in_either_layout(function: Callable[..., Value]) -> Callable[..., Value]:
    @with_attributes_of(function)
    def lower(data: Value, *, channels_last: int = 0, **others: Any) -> Value:
        return in_layout(channels_last, functools.partial(function, **others), data)

    return lower


def _softmax(data: Value, *, opset: int, axis: int = -1) -> Value:
    """`opset` is that of the Softmax that it stands for."""
    result: Value = standard("Softmax", max(opset, 1))(data, axis=axis)
    return result


def _mean(data: Value, *, axes: Integers, keepdims: int) -> Value:
    result: Value = standard("ReduceMean", 1)(data, axes=axes, keepdims=keepdims)
    return result


_register_unary("QLinearAveragePool", _in_either_layout(ops_pools.lower_average_pool))
_register_unary("QLinearGlobalAveragePool", _in_either_layout(ops_reductions.lower_global_average_pool))
_register_unary("QLinearLeakyRelu", lower_leaky_relu)
_register_unary("QLinearReduceMean", _mean)
_register_unary("QLinearSigmoid", op.sigmoid)
_register_unary("QLinearSoftmax", _softmax)
_register_binary("QLinearAdd", op.add)
_register_binary("QLinearMul", op.multiply)


@lowers("QLinearConcat", domain=MICROSOFT)
def lower_qlinear_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ModelError("each part must be a tensor, its scale and its zero point")
    parts = [_real(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _quantised(views.concat(parts, axis), scale, zero, zero)


@lowers("QLinearWhere", domain=MICROSOFT)
def lower_qlinear_where(
    condition: Value,
    chosen: Value,
    chosen_scale: Value,
    chosen_zero: Value,
    other: Value,
    other_scale: Value,
    other_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    result = op.where(condition, _real(chosen, chosen_scale, chosen_zero), _real(other, other_scale, other_zero))
    return _quantised(result, scale, zero, chosen)


@lowers("QLinearConv", domain=MICROSOFT)
@with_attributes_of(ops_quantised.lower_qlinear_conv)
def lower_qlinear_conv(data: Value, *operands: Value, channels_last: int = 0, **window: Any) -> Value:
    if len(operands) not in (7, 8):
        raise ModelError(f"it has {len(operands) + 1} inputs, but takes 8 or 9")
    return in_layout(channels_last, lambda image: ops_quantised.lower_qlinear_conv(image, *operands, **window), data)


@lowers("NhwcMaxPool", domain=MICROSOFT)
@with_attributes_of(ops_pools.lower_max_pool)
def lower_nhwc_max_pool(data: Value, **window: Any) -> Value:
    return in_layout(1, lambda image: ops_pools.lower_max_pool(image, **window)[0], data)


@lowers("QGemm", domain=MICROSOFT)
def lower_qgemm(
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The bias is in the accumulator's units. With no scale, the result is float32."""
    if left.rank != 2 or right.rank != 2 or (scale is None) != (zero is None):
        raise ModelError("it takes matrices, and the result's scale only with its zero point")
    left, right = (views.transpose(own, (1, 0)) if flag else own for own, flag in ((left, transA), (right, transB)))
    accumulator = plus(ops_quantised.lower_matmul_integer(left, right, left_zero, right_zero), bias)
    if scale and zero:
        return ops_quantised.requantised(accumulator, (scaled(left_scale, alpha), right_scale, scale), zero)
    return op.multiply(op.cast(accumulator, DType.FLOAT32), op.multiply(scaled(left_scale, alpha), right_scale))


@lowers("MatMulIntegerToFloat", domain=MICROSOFT)
def lower_matmul_integer_to_float(
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Value | None = None,
    right_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    accumulator = op.cast(ops_quantised.lower_matmul_integer(left, right, left_zero, right_zero), DType.FLOAT32)
    real = op.multiply(accumulator, op.multiply(op.widen(left_scale), op.widen(right_scale)))
    return plus(op.cast(real, left_scale.dtype), bias)


@lowers("DynamicQuantizeMatMul", domain=MICROSOFT)
def lower_dynamic_quantize_matmul(
    data: Value, weights: Value, weights_scale: Value, weights_zero: Value | None = None, bias: Value | None = None
) -> Value:
    quantised, scale, zero = ops_quantised.lower_dynamic_quantize_linear(data)
    return lower_matmul_integer_to_float(quantised, weights, scale, weights_scale, zero, weights_zero, bias)


@lowers("QAttention", domain=MICROSOFT)
@with_attributes_of(attend_to_self)
def lower_qattention(
    data: Value,
    weights: Value,
    bias: Value,
    data_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    data_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **others: Any,
) -> list[Value]:
    projected = lower_matmul_integer_to_float(data, weights, data_scale, weights_scale, data_zero, weights_zero, bias)
    return attend_to_self(projected, mask, past, None, **others)


@lowers("QEmbedLayerNormalization", domain=MICROSOFT)
def lower_qembed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> list[Value]:
    """`parameters` are the scales of the three tables, the scale and the shift, and then their zero points."""
    if len(parameters) != 10:
        raise ModelError(f"it has {8 + len(parameters)} inputs, but takes 18")

    def real(data: Value, place: int) -> Value:
        if (own := parameters[place]) is None:
            raise ModelError(f"input {8 + place} is missing")
        return _real(data, own, parameters[5 + place])

    rows = normalisations.embedding_rows(tokens, token_table, None, position_table, segments, segment_table)
    total = functools.reduce(op.add, map(real, rows, range(3)))
    result, *_ = ops_reductions.lower_layer_normalization(total, real(scale, 3), real(shift, 4), epsilon=epsilon)
    return [result, normalisations.mask_lengths(mask, tokens)]


@lowers("DynamicQuantizeLSTM", domain=MICROSOFT)
@with_attributes_of(ops_recurrent.lower_lstm)
def lower_dynamic_quantize_lstm(
    data: Value,
    inputs: Value,
    states: Value,
    biases: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    memory: Value | None,
    peepholes: Value | None,
    inputs_scale: Value,
    inputs_zero: Value,
    states_scale: Value,
    states_zero: Value,
    **others: Any,
) -> list[Value]:
    """An LSTM of the dequantised weights. onnxruntime also rounds the data and each step's state to 8 bits.

    That would take a reduction over the whole state between steps, which are otherwise one kernel each.
    """

    def real(matrices: Value, *parameters: Value) -> Value:
        scale, zero = (views.unsqueeze(own, range(1, 4 - own.rank)) for own in parameters)
        weights = views.move_axis(op.cast(quantising.dequantise(matrices, scale, zero), data.dtype), 1, 2)
        return core.constant(fixed_contents(weights)) if is_fixed(weights) else weights

    matrices = real(inputs, inputs_scale, inputs_zero), real(states, states_scale, states_zero)
    return ops_recurrent.lower_lstm(data, *matrices, biases, lengths, hidden, memory, peepholes, **others)
