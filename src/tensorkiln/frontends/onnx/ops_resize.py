"""ONNX's resizing."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import choice, lowers
from tensorkiln.ir import float_sizes, sizes
from tensorkiln.ir.float_sizes import Float
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core, data_dependent_sizes, resize

Integers = Sequence[int]


class AspectPolicy(enum.Enum):
    STRETCH = "stretch"
    NOT_LARGER = "not_larger"
    NOT_SMALLER = "not_smaller"


@lowers("Upsample")
@lowers("Resize", since=10)
def lower_upsample(
    data: Value, given_scales: Value | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Value:
    factors = resize.scales_of(scales) if given_scales is None else _scales(given_scales)
    interpolation = choice(resize.Interpolation, "mode", mode.replace("bilinear", "linear"))
    sampling = resize.Sampling(interpolation, resize.Coordinates.ASYMMETRIC, rounding=None)
    return resize.resize(data, _scale_stretches(data, range(data.rank), factors), sampling)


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
        stretches = _size_stretches(data, chosen, data_dependent_sizes.known_sizes(extents, "the sizes"), policy)
    elif scales is not None:
        stretches = _scale_stretches(data, chosen, _scales(scales))
    else:
        raise ModelError("either scales or sizes must be given")
    if sampling.coordinates is resize.Coordinates.TF_CROP_AND_RESIZE and roi is not None:
        corners = core.known_floats(roi, "the region of interest")
        if len(corners) != 2 * len(chosen):
            raise ModelError(f"the region of interest needs {2 * len(chosen)} numbers, not {len(corners)}")
        regions = zip(stretches, corners, corners[len(chosen) :], strict=False)
        stretches = [dataclasses.replace(stretch, region=(start, end)) for stretch, start, end in regions]
    return resize.resize(data, stretches, sampling)


def _scales(given: Value) -> list[Float]:
    return float_sizes.elements(given) or resize.scales_of(
        core.known_floats(given, "unless they follow from shapes, the scales")
    )


def _scale_stretches(data: Value, axes: Integers, scales: Sequence[Float]) -> list[resize.Stretch]:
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
    before = [Float.of_size(sizes.maximum(data.shape[axis], 1)) for axis in axes]
    ratios = [
        sizes.float_step("fdiv", Float.of_size(new).ordinal, old.ordinal)
        for new, old in zip(extents, before, strict=True)
    ]
    scale = Float(functools.reduce(sizes.minimum if policy is AspectPolicy.NOT_LARGER else sizes.maximum, ratios))
    scaled = [(scale * Float.of_size(data.shape[axis]) + Float.of(0.5)).floor() for axis in axes]
    return [resize.Stretch(axis, extent, scale) for axis, extent in zip(axes, scaled, strict=True)]
