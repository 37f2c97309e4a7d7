"""ONNX's convolutions and matmuls."""

from __future__ import annotations

import dataclasses

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.geometry import AutoPad, Integers, auto_padded, explicit_slides, listed
from tensorkiln.frontends.onnx.registry import choice, lowers
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import algebra, core, linear, sampling, views
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops.windows import Slide


@lowers("Conv")
def lower_conv(
    data: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    taps = kernel_shape or core.static(weights.shape[2:], "the weights' shape")
    slides = auto_padded(data, explicit_slides(data, taps, strides, dilations, pads), auto_pad)
    return linear.add_bias(linear.convolve(data, weights, slides, group), bias)


@lowers("ConvTranspose")
def lower_conv_transpose(
    data: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    output_padding: Integers = (),
    output_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    mode = choice(AutoPad, "auto_pad", auto_pad or "NOTSET")
    taps = kernel_shape or core.static(weights.shape[2:], "the weights' shape")
    given = explicit_slides(data, taps, strides, dilations, pads if mode is AutoPad.NOTSET else ())
    extras = listed("output_padding", output_padding, len(given), 0)
    # Some exporters put the batch and channels in front.
    wanted = listed("output_shape", output_shape[-len(given) :], len(given), 0)
    slides: list[Slide] = []
    for slide, extent, extra, size in zip(given, data.shape[2:], extras, wanted, strict=True):
        full = (extent - 1) * slide.stride + slide.span + extra
        cropped = slide
        if output_shape:
            cropped = slide.padded_by(sizes.maximum(full - size, 0), extra_after=mode is AutoPad.SAME_UPPER)
            cropped = dataclasses.replace(cropped, after=full - size - cropped.before)
        elif mode in (AutoPad.SAME_UPPER, AutoPad.SAME_LOWER):
            excess = sizes.maximum(full - extent * slide.stride, 0)
            cropped = slide.padded_by(excess, extra_after=mode is AutoPad.SAME_UPPER)
        slides.append(dataclasses.replace(cropped, after=cropped.after - extra))
    return linear.add_bias(linear.convolve_transposed(data, weights, slides, group), bias)


@lowers("MatMul")
def lower_matmul(left: Value, right: Value) -> Value:
    return linear.matmul(left, right)


@lowers("Gemm")
def lower_gemm(
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    if right.rank != 2:
        raise ModelError("the second operand must be a matrix")
    left = views.move_axis(left, -1, -2) if transA and left.rank > 1 else left
    right = views.transpose(right, (1, 0)) if transB else right
    result = scaled(linear.matmul(left, right), alpha)
    if addend is None or beta == 0:
        return result
    total = op.add(result, scaled(addend, beta))
    if total.rank != result.rank or any(old == 1 != new for old, new in zip(result.shape, total.shape, strict=True)):
        raise ModelError(f"the addend is larger than the product, {result}")
    return total


def scaled(data: Value, factor: float) -> Value:
    if not data.dtype.is_float and not factor.is_integer():
        raise ModelError(f"integers can't be scaled by {factor}")
    return data if factor == 1 else op.multiply(data, factor)


@lowers("DeformConv")
def lower_deform_conv(
    data: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    offset_group: int = 1,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    taps = kernel_shape or core.static(weights.shape[2:], "the weights' shape")
    slides = explicit_slides(data, taps, strides, dilations, pads)
    return linear.add_bias(sampling.convolve_deformed(data, weights, offsets, mask, slides, group, offset_group), bias)


@lowers("Einsum")
def lower_einsum(*operands: Value, equation: str) -> Value:
    return algebra.einsum(equation, operands)


@lowers("Det")
def lower_det(matrices: Value) -> Value:
    return algebra.determinant(matrices)
