"""Linear layers: convolutions, transposed convolutions and matmuls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import is_fixed
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic, core, views, windows
from tensorkiln.ir.ops.broadcasting import broadcast_shape
from tensorkiln.ir.ops.windows import Slide
from tensorkiln.ir.sizes import Shape, Size


@dataclass(frozen=True)
class StackedPhases(primitives.Convolution):
    """The sub-pixel convolution of a transposed one in which some phase lacks a tap, and has a zero weight there.

    Its maps run over [group, *phases, map]. Zero times an infinity or a NaN is NaN, so the `decompose` pass masks the
    data at those taps. The passes before that one treat it as any other convolution.
    """

    transposed: tuple[Slide, ...]


def matmul(left: Value, right: Value) -> Value:
    """A matmul, with NumPy's rules for vectors and batches."""
    if left.rank == 0 or right.rank == 0 or left.dtype != right.dtype:
        raise ModelError(f"{left} and {right} can't be multiplied as matrices")
    if left.rank == 1:
        return views.squeeze(matmul(views.unsqueeze(left, [0]), right), [-min(right.rank, 2)])
    if right.rank == 1:
        return views.squeeze(matmul(left, views.unsqueeze(right, [1])), [-1])
    depth = core.require_equal(left.shape[-1], right.shape[-2], "inner sizes {left} and {right} don't match")
    if not isinstance(depth, int) and views.is_scores(left):
        depth = left.shape[-1]  # Another spelling of the keys' length would be a view that has the scores stored.
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    rows, columns = left.shape[-2], right.shape[-1]
    left = views.align(views.relabel(left, (*left.shape[:-1], depth)), (*batch, rows, depth))
    right = views.align(views.relabel(right, (*right.shape[:-2], depth, columns)), (*batch, depth, columns))
    primitive = primitives.MatMul(primitives.Arithmetic(left.dtype))
    return core.make(primitive, [left, right], left.dtype, (*batch, rows, columns))


def convolve(data: Value, weights: Value, slides: Sequence[Slide], groups: int = 1) -> Value:
    """Data [batch, channels, *space] by weights [maps, channels / groups, *taps]."""
    maps, channels = _check_operands(data, weights, slides, groups)
    data = _with_channels(data, channels * groups)
    shape = (data.shape[0], maps, *windows.output_space(data, slides))
    convolution = primitives.Convolution(
        primitives.Arithmetic(data.dtype),
        tuple(slide.stride for slide in slides),
        tuple(slide.dilation for slide in slides),
        groups,
    )
    return core.make(convolution, [windows.padded(data, slides), weights], data.dtype, shape)


def convolution_source(convolution: Value, image: Size, group: Size, channel: Size) -> tuple[Size, Size]:
    """Where a group's channel is in the first two dimensions of a convolution's data.

    Those are [batch, groups * channels], or [batch * groups, channels], in which a view can mask each group apart.
    """
    assert isinstance(convolution.primitive, primitives.Convolution)
    data, weights = convolution.operands
    if data.shape[1] == weights.shape[1]:
        return image * convolution.primitive.groups + group, channel
    return image, group * weights.shape[1] + channel


def convolve_transposed(data: Value, weights: Value, slides: Sequence[Slide], groups: int = 1) -> Value:
    """Data [batch, channels, *space] by weights [channels, maps / groups, *taps]; padding crops the result.

    Outputs that are a stride apart use the same taps, so each such phase is an ordinary convolution. The
    phases are computed side by side, as extra maps of one convolution, and interleaved as they are stored.
    Weights that are not known to be finite take a GEMM and col2im instead.
    """
    channels, group_maps = _check_operands(data, weights, slides, groups)
    data = _with_channels(data, channels)
    space: list[Size] = []
    phase_slides: list[Slide] = []
    for slide, extent in zip(slides, data.shape[2:], strict=True):
        size = (extent - 1) * slide.stride + slide.span - slide.before - slide.after
        core.require_at_least(size, 1, "padding leaves an output size of {left}")
        taps = sizes.ceil_divide(slide.span, slide.stride)
        start = slide.before + _lead(slide)
        first, last = start // slide.stride, (start + size - 1) // slide.stride
        phase_slides.append(Slide(taps, before=taps - 1 - first, after=last + 1 - extent))
        space.append(size)
    shape = (data.shape[0], groups * group_maps, *space)
    if _may_spoil_padding(weights, slides):
        return _gemm_and_col2im(data, weights, slides, shape, groups)
    stacked = _phase_weights(weights, slides, phase_slides, groups)
    if all(slide.taps == slide.stride * own.taps for slide, own in zip(slides, phase_slides, strict=True)):
        phased = convolve(data, stacked, phase_slides, groups)
    else:
        ones = (1,) * len(slides)
        primitive = StackedPhases(primitives.Arithmetic(data.dtype), ones, ones, groups, tuple(slides))
        own_shape = (data.shape[0], stacked.shape[0], *windows.output_space(data, phase_slides))
        # Constant folding would multiply by the zeros.
        phased = Value(primitive, (windows.padded(data, phase_slides), stacked), data.dtype, own_shape, core.layers())
    return interleave(phased, slides, shape, groups)


def _lead(slide: Slide) -> Size:
    """How many of the taps that phases lack anyway go before the window, so that the result starts with the first."""
    lead = -slide.before % slide.stride
    return lead if isinstance(lead, int) and lead <= -slide.span % slide.stride else 0


def _may_spoil_padding(weights: Value, slides: Sequence[Slide]) -> bool:
    """Whether an infinite or NaN weight could meet the zeros that the phases pad the data with."""
    is_finite = is_fixed(weights) and (weights.array is None or np.isfinite(weights.array).all())
    is_unpadded = all(
        own.taps == own.span == own.stride and min(sizes.low(own.before), sizes.low(own.after)) >= 0 for own in slides
    )
    return weights.dtype.is_float and not is_finite and not is_unpadded


def _gemm_and_col2im(data: Value, weights: Value, slides: Sequence[Slide], shape: Shape, groups: int) -> Value:
    """Every pixel times every tap, and then the sums of those that overlap. It multiplies nothing by padding."""
    channels, _, *taps = weights.shape
    columns = views.reshape(weights, (groups, channels // groups, sizes.product(weights.shape[1:])))
    columns = views.transpose(columns, (0, 2, 1))
    pointwise = views.reshape(columns, (groups * columns.shape[1], channels // groups, *[1] * len(slides)))
    blocks = convolve(data, pointwise, [Slide(1)] * len(slides), groups)
    return windows.overlap_sum(views.reshape(blocks, (*shape[:2], *taps, *data.shape[2:])), slides, shape)


def _phase_weights(weights: Value, slides: Sequence[Slide], phase_slides: Sequence[Slide], groups: int) -> Value:
    """Weights whose maps run over [group, *phases, map], with zeros where a phase has no tap."""
    channels, group_maps, *_ = core.static(weights.shape, "the weights' shape")
    strides = [slide.stride for slide in slides]
    shape = (groups * math.prod(strides) * group_maps, channels // groups, *(slide.taps for slide in phase_slides))
    stacked, channel, *taps = axes_of(shape)
    group, *phases, own_map = sizes.split_index(stacked, (groups, *strides, group_maps))
    own_taps, conditions = phase_taps(slides, phases, taps)
    index = [group * (channels // groups) + channel, own_map, *own_taps]
    return views.reindex(weights, shape, index, conditions=conditions)


def phase_taps(slides: Sequence[Slide], phases: Sequence[Size], taps: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """The tap of a transposed convolution that a phase's tap stands for, and the conditions for there being one."""
    index: list[Size] = []
    conditions: list[Size] = []
    for slide, phase, tap in zip(slides, phases, taps, strict=True):
        reach = phase + slide.stride * ((slide.span - 1) // slide.stride - tap) - _lead(slide)
        index.append(reach // slide.dilation)
        conditions += [reach, slide.span - 1 - reach, -(reach % slide.dilation)]
    return index, conditions


def interleave(phased: Value, slides: Sequence[Slide], shape: Sequence[Size], groups: int) -> Value:
    """Maps that run over [group, *phases, map], with each phase moved to its own pixels."""
    strides = [slide.stride for slide in slides]
    shifts = [(slide.before + _lead(slide)) % slide.stride for slide in slides]
    group_maps = shape[1] // groups
    stacking = (groups, *strides, group_maps)

    batch, channel, *places = axes_of(shape)
    group, own_map = sizes.split_index(channel, (groups, group_maps))
    moved = [place + shift for place, shift in zip(places, shifts, strict=True)]
    phases = [place % stride for place, stride in zip(moved, strides, strict=True)]
    steps = [place // stride for place, stride in zip(moved, strides, strict=True)]
    index = [batch, sizes.flatten_index([group, *phases, own_map], stacking), *steps]

    batch, stacked, *steps = phased.axes
    group, *phases, own_map = sizes.split_index(stacked, stacking)
    parts = zip(steps, strides, phases, shifts, strict=True)
    places = [step * stride + phase - shift for step, stride, phase, shift in parts]
    return views.reindex(phased, shape, index, inverse=[batch, group * group_maps + own_map, *places], crops=True)


def add_bias(result: Value, bias: Value | None) -> Value:
    """Add one number to each channel of [batch, channels, ...]."""
    return result if bias is None else arithmetic.add(result, per_channel(bias, result))


def per_channel(numbers: Value, data: Value) -> Value:
    """Shape one number a channel so that it broadcasts over [batch, channels, ...]."""
    if numbers.rank != 1 or data.rank < 2:
        raise ModelError(f"{numbers} is not one number for each channel of {data}")
    core.require_equal(numbers.shape[0], data.shape[1], "there are {left} parameters for {right} channels")
    return views.reshape(numbers, (numbers.shape[0], *[1] * (data.rank - 2)))


def _check_operands(data: Value, weights: Value, slides: Sequence[Slide], groups: int) -> tuple[int, int]:
    if data.rank < 3 or data.rank != weights.rank or data.dtype != weights.dtype:
        raise ModelError(f"data {data} can't be convolved with weights {weights}")
    first, second, *taps = core.static(weights.shape, "the weights' shape")
    if taps != [slide.taps for slide in slides]:
        raise ModelError(f"the weights' window is {taps}, not {[slide.taps for slide in slides]}")
    if groups < 1 or first % groups:
        raise ModelError(f"weights {weights} can't be split into {groups} groups")
    return first, second


def _with_channels(data: Value, channels: int) -> Value:
    core.require_equal(data.shape[1], channels, "the input has {left} channels, but the weights expect {right}")
    return views.relabel(data, views.replaced(data.shape, 1, channels))
