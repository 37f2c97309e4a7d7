"""ONNX's convolutions, products, pooling and resizing."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import choice, lowers
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, products, resize, views, windows
from tensorkiln.ir.ops.windows import Slide

Integers = Sequence[int]


class AutoPad(enum.Enum):
    NOTSET = "NOTSET"
    VALID = "VALID"
    SAME_UPPER = "SAME_UPPER"
    SAME_LOWER = "SAME_LOWER"


class AspectPolicy(enum.Enum):
    STRETCH = "stretch"
    NOT_LARGER = "not_larger"
    NOT_SMALLER = "not_smaller"


def _listed(name: str, given: Integers, count: int, default: int) -> Integers:
    if given and len(given) != count:
        raise ModelError(f"{name} has {len(given)} entries, but this input needs {count}")
    return given or [default] * count


def _explicit_slides(
    data: Value, taps: Integers, strides: Integers, dilations: Integers, pads: Integers
) -> list[Slide]:
    count = data.rank - 2
    if count < 1 or len(taps) != count:
        raise ModelError(f"a window of {list(taps)} does not fit an input of {data.rank} dimensions")
    pads = _listed("pads", pads, 2 * count, 0)
    columns = (taps, _listed("strides", strides, count, 1), _listed("dilations", dilations, count, 1))
    return [Slide(*row) for row in zip(*columns, pads[:count], pads[count:], strict=True)]


def _auto_padded(data: Value, slides: list[Slide], auto_pad: str) -> list[Slide]:
    mode = choice(AutoPad, "auto_pad", auto_pad or "NOTSET")
    if mode is AutoPad.NOTSET:
        return slides
    if mode is AutoPad.VALID:
        return [slide.padded_by(0, extra_after=True) for slide in slides]
    pairs = zip(slides, data.shape[2:], strict=True)
    return [slide.same(extent, extra_after=mode is AutoPad.SAME_UPPER) for slide, extent in pairs]


def _rounded(data: Value, slides: list[Slide], ceil_mode: int) -> list[Slide]:
    pairs = zip(slides, data.shape[2:], strict=True)
    return [slide.rounded_up(extent) if ceil_mode else slide for slide, extent in pairs]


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
    slides = _auto_padded(data, _explicit_slides(data, taps, strides, dilations, pads), auto_pad)
    return products.add_bias(products.convolve(data, weights, slides, group), bias)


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
    given = _explicit_slides(data, taps, strides, dilations, pads if mode is AutoPad.NOTSET else ())
    extras = _listed("output_padding", output_padding, len(given), 0)
    # Some exporters put the batch and channels in front.
    wanted = _listed("output_shape", output_shape[-len(given) :], len(given), 0)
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
    return products.add_bias(products.convolve_transposed(data, weights, slides, group), bias)


@lowers("MatMul")
def lower_matmul(left: Value, right: Value) -> Value:
    return products.matmul(left, right)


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
    if left.rank != 2 or right.rank != 2:
        raise ModelError("both operands must be matrices")
    left = views.transpose(left, (1, 0)) if transA else left
    right = views.transpose(right, (1, 0)) if transB else right
    result = _scaled(products.matmul(left, right), alpha)
    if addend is None or beta == 0:
        return result
    total = op.add(result, _scaled(addend, beta))
    if total.rank != 2 or any(old == 1 != new for old, new in zip(result.shape, total.shape, strict=True)):
        raise ModelError(f"the addend is larger than the product, {result}")
    return total


def _scaled(data: Value, factor: float) -> Value:
    if not data.dtype.is_float and not factor.is_integer():
        raise ModelError(f"integers can't be scaled by {factor}")
    return data if factor == 1 else op.multiply(data, factor)


@lowers("MaxPool")
def lower_max_pool(
    data: Value,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    pads: Integers = (),
    storage_order: int = 0,
    strides: Integers = (),
) -> Value:
    del storage_order  # It only affects the second output, which is refused if it is used.
    slides = _auto_padded(data, _explicit_slides(data, kernel_shape, strides, dilations, pads), auto_pad)
    return windows.max_pool(data, _rounded(data, slides, ceil_mode))


@lowers("AveragePool")
def lower_average_pool(
    data: Value,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    slides = _auto_padded(data, _explicit_slides(data, kernel_shape, strides, dilations, pads), auto_pad)
    counted = [(slide.before, slide.after) if count_include_pad else (0, 0) for slide in slides]
    return windows.average_pool(data, _rounded(data, slides, ceil_mode), counted)


@lowers("Upsample")
@lowers("Resize", since=10)
def lower_upsample(
    data: Value, given_scales: Value | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Value:
    factors = scales if given_scales is None else core.known_floats(given_scales, "the scales")
    interpolation = choice(resize.Interpolation, "mode", mode.replace("bilinear", "linear"))
    for stretch in _scale_stretches(data, range(data.rank), factors):
        rounding = resize.Rounding.CEIL if (stretch.scale or 1) < 1 else resize.Rounding.FLOOR
        data = resize.resize(data, [stretch], resize.Sampling(interpolation, resize.Coordinates.ASYMMETRIC, rounding))
    return data


@lowers("Resize", since=11)
def lower_resize(
    data: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    extents: Value | None = None,
    *,
    antialias: int = 0,
    axes: Integers = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    sampling = resize.Sampling(
        choice(resize.Interpolation, "mode", mode),
        choice(resize.Coordinates, "coordinate_transformation_mode", coordinate_transformation_mode),
        choice(resize.Rounding, "nearest_mode", nearest_mode),
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    chosen = core.normalise_axes(axes or range(data.rank), data.rank)
    if extents is not None and extents.shape != (0,):
        policy = choice(AspectPolicy, "keep_aspect_ratio_policy", keep_aspect_ratio_policy)
        stretches = _size_stretches(data, chosen, core.known_sizes(extents, "the sizes"), policy)
    elif scales is not None:
        stretches = _scale_stretches(data, chosen, core.known_floats(scales, "the scales"))
    else:
        raise ModelError("either scales or sizes must be given")
    if sampling.coordinates is resize.Coordinates.TF_CROP_AND_RESIZE and roi is not None:
        corners = core.known_floats(roi, "the region of interest")
        if len(corners) != 2 * len(chosen):
            raise ModelError(f"the region of interest needs {2 * len(chosen)} numbers, not {len(corners)}")
        regions = zip(stretches, corners, corners[len(chosen) :], strict=False)
        stretches = [dataclasses.replace(stretch, region=(start, end)) for stretch, start, end in regions]
    return resize.resize(data, stretches, sampling)


def _scale_stretches(data: Value, axes: Integers, scales: Sequence[float]) -> list[resize.Stretch]:
    if len(scales) != len(axes):
        raise ModelError(f"{len(scales)} scales are given for {len(axes)} dimensions")
    pairs = zip(axes, scales, strict=True)
    return [resize.Stretch(axis, resize.scaled_extent(data.shape[axis], scale), scale) for axis, scale in pairs]


def _size_stretches(data: Value, axes: Integers, extents: sizes.Shape, policy: AspectPolicy) -> list[resize.Stretch]:
    if len(extents) != len(axes):
        raise ModelError(f"{len(extents)} sizes are given for {len(axes)} dimensions")
    for extent in extents:
        core.require_at_least(extent, 0, "a size of {left} is asked for")
    if policy is AspectPolicy.STRETCH:
        return [resize.Stretch(axis, extent) for axis, extent in zip(axes, extents, strict=True)]
    role = "with keep_aspect_ratio_policy, a resized shape"
    before = core.static([data.shape[axis] for axis in axes], role)
    ratios = [new / max(old, 1) for new, old in zip(core.static(extents, role), before, strict=True)]
    scale = min(ratios) if policy is AspectPolicy.NOT_LARGER else max(ratios)
    return [resize.Stretch(axis, math.floor(scale * old + 0.5), scale) for axis, old in zip(axes, before, strict=True)]
