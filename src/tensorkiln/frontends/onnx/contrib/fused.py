"""onnxruntime's GELUs, and its convolutions and matmuls with an activation or a transpose."""
# ruff: noqa: N803

from __future__ import annotations

from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.contrib.channels_last import in_layout
from tensorkiln.frontends.onnx.geometry import Floats
from tensorkiln.frontends.onnx.ops_elementwise import activation_named, lower_gelu, lower_swish
from tensorkiln.frontends.onnx.ops_linear import lower_conv, lower_gemm, scaled
from tensorkiln.frontends.onnx.registry import MICROSOFT, lowers, with_attributes_of
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, linear, views


def plus(data: Value, addend: Value | None) -> Value:
    return data if addend is None else op.add(data, addend)


@lowers("Gelu", domain=MICROSOFT)
def lower_plain_gelu(data: Value) -> Value:
    return lower_gelu(data)


@lowers("BiasGelu", domain=MICROSOFT)
def lower_bias_gelu(data: Value, bias: Value) -> Value:
    return lower_gelu(op.add(data, bias))


@lowers("FastGelu", domain=MICROSOFT)
def lower_fast_gelu(data: Value, bias: Value | None = None) -> Value:
    return lower_gelu(plus(data, bias), approximate="tanh")


@lowers("GemmFastGelu", domain=MICROSOFT)
def lower_gemm_fast_gelu(data: Value, weights: Value, bias: Value | None = None) -> Value:
    return lower_fast_gelu(linear.matmul(data, weights), bias)


@lowers("QuickGelu", domain=MICROSOFT)
def lower_quick_gelu(data: Value, *, alpha: float = 1.702) -> Value:
    return lower_swish(data, alpha=alpha)


@lowers("BiasSplitGelu", domain=MICROSOFT)
def lower_bias_split_gelu(data: Value, bias: Value) -> Value:
    both = op.add(data, bias)
    last = core.normalise_axis(-1, both.rank)
    half = both.shape[last] // 2
    core.require_equal(2 * half, both.shape[last], "{right} columns can't be halved")
    return op.multiply(views.narrow(both, last, 0, half), lower_gelu(views.narrow(both, last, half, half)))


@lowers("BiasAdd", domain=MICROSOFT)
def lower_bias_add(data: Value, bias: Value, skip: Value) -> Value:
    return op.add(op.add(data, bias), skip)


@lowers("FusedMatMul", domain=MICROSOFT)
@lowers("TransposeMatMul", domain=MICROSOFT)
def lower_fused_matmul(
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(operand: Value, is_transposed: int, has_rows_first: int) -> Value:
        operand = views.move_axis(operand, 0, -2) if has_rows_first else operand
        return views.move_axis(operand, -1, -2) if is_transposed and operand.rank > 1 else operand

    return scaled(linear.matmul(arranged(left, transA, transBatchA), arranged(right, transB, transBatchB)), alpha)


@lowers("FusedGemm", domain=MICROSOFT)
@with_attributes_of(lower_gemm)
def lower_fused_gemm(
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **others: Any,
) -> Value:
    named = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: number for name, number in named.items() if number is not None}
    return _activated(lower_gemm(left, right, addend, **others), activation, parameters)


@lowers("FusedConv", domain=MICROSOFT)
@with_attributes_of(lower_conv)
def lower_fused_conv(
    data: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **window: Any,
) -> Value:
    names = _parameters_of(activation)
    if len(activation_params) != len(names):
        raise ModelError(f"activation {activation!r} takes {len(names)} parameters, not {len(activation_params)}")
    result = plus(lower_conv(data, weights, bias, **window), residual)
    return _activated(result, activation, dict(zip(names, activation_params, strict=True)))


def _parameters_of(activation: str) -> list[str]:
    return list(activation_named(activation).__kwdefaults__ or ()) if activation else []


def _activated(data: Value, activation: str, parameters: dict[str, float]) -> Value:
    if unknown := parameters.keys() - _parameters_of(activation):
        raise ModelError(f"activation {activation!r} has no {min(unknown)}")
    return activation_named(activation)(data, **parameters) if activation else data


@lowers("NhwcConv", domain=MICROSOFT)
@with_attributes_of(lower_conv)
def lower_nhwc_conv(data: Value, weights: Value, bias: Value | None = None, **window: Any) -> Value:
    return in_layout(1, lambda image: lower_conv(image, views.move_axis(weights, -1, 1), bias, **window), data)
