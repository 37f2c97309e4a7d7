"""ONNX's quantisation, and its integer convolutions and matmuls."""

from __future__ import annotations

from typing import Any

import onnx

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_linear import lower_conv
from tensorkiln.frontends.onnx.registry import ANY_DOMAIN, MICROSOFT, element_type, lowers, with_attributes_of
from tensorkiln.ir.fold import fixed_contents
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import block_scaling, core, linear, quantising, reductions, views


@lowers("QuantizeLinear")
@lowers("QuantizeLinear", domain=MICROSOFT)
def lower_quantize_linear(
    data: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else element_type(output_dtype, quantised=True) if output_dtype else DType.UINT8
    if dtype is DType.FLOAT8 and not saturate:
        raise ModelError("8-bit floats must saturate")
    dividing = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else DType.FLOAT32
    divisor = op.cast(quantising.spread(scale, data, axis, block_size), dividing)
    offset = zero and quantising.spread(quantising.in_bytes(zero), data, axis, block_size)
    if dividing is DType.FLOAT32:
        quantised = quantising.quantise(data, divisor, offset, dtype)
    else:
        steps = op.cast(op.divide(op.widen(op.cast(data, dividing)), op.widen(divisor)), dividing)
        quantised = quantising.quantise(steps, 1, offset, dtype)
    # Folding leaves scales that are spread over long blocks.
    is_constant = all(own.array is not None for own in (data, scale, zero or scale))
    return core.constant(fixed_contents(quantised)) if is_constant else quantised


@lowers("DequantizeLinear")
@lowers("DequantizeLinear", domain=MICROSOFT)
def lower_dequantize_linear(
    data: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    if not data.dtype.is_integer and data.dtype not in (DType.FLOAT8, DType.FLOAT4):
        raise ModelError(f"a quantised tensor can't be {data.dtype}")
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    return quantising.dequantise_along(data, scale, zero, axis, block_size, dtype)


@lowers("TRT_FP8QuantizeLinear", domain=ANY_DOMAIN)
def lower_fp8_quantize_linear(data: Value, scale: Value, *, axis: int = 1) -> Value:
    return lower_quantize_linear(data, scale, axis=axis, output_dtype=onnx.TensorProto.FLOAT8E4M3FN)


@lowers("TRT_FP8DequantizeLinear", domain=ANY_DOMAIN)
def lower_fp8_dequantize_linear(data: Value, scale: Value, *, axis: int = 1) -> Value:
    if data.dtype is not DType.FLOAT8:
        raise ModelError(f"it takes {DType.FLOAT8}, not {data.dtype}")
    return lower_dequantize_linear(data, scale, axis=axis)


@lowers("TRT_FP4DynamicQuantize", domain=ANY_DOMAIN)
def lower_fp4_dynamic_quantize(
    data: Value, scale: Value, *, axis: int = -1, block_size: int = 16, scale_type: int = onnx.TensorProto.FLOAT8E4M3FN
) -> list[Value]:
    blocks, scales = block_scaling.blocks_along(data, axis, block_size), element_type(scale_type, quantised=True)
    return block_scaling.quantise_dynamically(data, scale, blocks, DType.FLOAT4, scales)


@lowers("TRT_MXFP8DynamicQuantize", domain=ANY_DOMAIN)
def lower_mxfp8_dynamic_quantize(
    data: Value, *, axis: int = -1, block_size: int = 32, output_dtype: int = onnx.TensorProto.FLOAT8E4M3FN
) -> list[Value]:
    blocks, dtype = block_scaling.blocks_along(data, axis, block_size), element_type(output_dtype, quantised=True)
    return block_scaling.quantise_dynamically(data, None, blocks, dtype, None)


@lowers("TRT_MXFP8DequantizeLinear", domain=ANY_DOMAIN)
def lower_mxfp8_dequantize_linear(
    data: Value, scale: Value, *, axis: int = -1, block_size: int = 32, output_dtype: int = onnx.TensorProto.FLOAT
) -> Value:
    """Stored scales are the bytes of E8M0."""
    scale = block_scaling.from_exponents(scale) if scale.dtype is DType.UINT8 else scale
    return lower_dequantize_linear(data, scale, axis=axis, block_size=block_size, output_dtype=output_dtype)


@lowers("DynamicQuantizeLinear")
def lower_dynamic_quantize_linear(data: Value) -> tuple[Value, Value, Value]:
    """One reduction finds both ends of the range, as the maxima of the data and of their negation."""
    core.keep_precision()
    signs = views.reshape(core.constant([-1, 1], data.dtype), (2, *[1] * data.rank))
    maxima = reductions.reduce(Function.MAXIMUM, op.multiply(signs, data), range(1, signs.rank))
    ends = views.flatten(op.maximum(maxima, 0))
    below, above = (views.select(ends, 0, end) for end in range(2))
    span = op.add(above, below)
    scale = op.where(op.equal(span, 0), 1, op.divide(span, DType.UINT8.highest))
    zero = quantising.quantise(below, scale, None, DType.UINT8)
    return quantising.quantise(data, scale, zero, DType.UINT8), scale, zero


def _by_rows(parameter: Value) -> Value:
    """A vector has a number for each row of the left operand."""
    return views.unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.shape != (1,) else parameter


@lowers("MatMulInteger")
def lower_matmul_integer(
    left: Value, right: Value, left_zero: Value | None = None, right_zero: Value | None = None
) -> Value:
    return linear.matmul(
        quantising.centred(left, left_zero and _by_rows(left_zero)), quantising.centred(right, right_zero)
    )


@lowers("ConvInteger")
@with_attributes_of(lower_conv)
def lower_conv_integer(
    data: Value,
    weights: Value,
    data_zero: Value | None = None,
    weights_zero: Value | None = None,
    **window: Any,
) -> Value:
    return lower_conv(
        quantising.centred(data, data_zero and quantising.spread(data_zero, data, 1)),
        quantising.centred(weights, weights_zero and quantising.spread(weights_zero, weights, 0)),
        **window,
    )


def requantised(accumulator: Value, scales: tuple[Value, Value, Value], zero: Value) -> Value:
    one, other, result = (op.cast(scale, DType.FLOAT32) for scale in scales)
    steps = op.multiply(op.cast(accumulator, DType.FLOAT32), op.divide(op.multiply(one, other), result))
    return quantising.quantise(steps, 1, zero, zero.dtype)


@lowers("QLinearMatMul")
def lower_qlinear_matmul(
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    accumulator = lower_matmul_integer(left, right, left_zero, right_zero)
    return requantised(accumulator, (_by_rows(left_scale), right_scale, _by_rows(scale)), _by_rows(zero))


@lowers("QLinearConv")
@with_attributes_of(lower_conv)
def lower_qlinear_conv(
    data: Value,
    data_scale: Value,
    data_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    accumulator = lower_conv_integer(data, weights, data_zero, weights_zero, **window)
    scales = (views.reshape(data_scale, ()), quantising.spread(weights_scale, accumulator, 1), views.reshape(scale, ()))
    return requantised(linear.add_bias(accumulator, bias), scales, views.reshape(zero, ()))
