"""Rewriting the convolutions and matmuls that don't map well onto a GEMM kernel as they are."""

from __future__ import annotations

import dataclasses
import math

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value, axes_of
from tensorkiln.ir.ops import arithmetic, core, linear, packing, reductions, views, windows
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.target_info import TargetInfo

FEW_CHANNELS = 16
_SHORTEST_SHARE, _LONGEST_DEPTH = 1 << 10, 1 << 15
_DEEPEST_WINDOW = 1 << 18
_NARROWEST_PATCH = 7


def decompose(graph: Graph, target_info: TargetInfo) -> Graph:
    graph = rewrite(graph, (mask_missing_taps,), target_info)
    rules = convolution_as_sum, matmul_as_sum, split_long_matmul, join_patches, join_window_rows
    return rewrite(graph, rules, target_info)


def mask_missing_taps(value: Value, _: RewriteContext) -> Value | None:
    """Make each phase of a transposed convolution a group, which reads zeros at the taps that it lacks. Exact.

    It is still one kernel, as the masks are conditions on its loads. Integers are finite, so they need none.
    """
    stacked = value.primitive
    if not isinstance(stacked, linear.StackedPhases):
        return None
    ordinary = primitives.Convolution(stacked.arithmetic, stacked.strides, stacked.dilations, stacked.groups)
    data, weights = value.operands
    if not data.dtype.is_float:
        return dataclasses.replace(value, primitive=ordinary)
    _maps, channels, *window = core.static(weights.shape, "the weights' shape")
    strides = [slide.stride for slide in stacked.transposed]
    groups = stacked.groups * math.prod(strides)
    # The windows are laid side by side, so that a position in the view tells which tap reads it.
    space = [extent * count for extent, count in zip(value.shape[2:], window, strict=True)]
    shape = (data.shape[0] * groups, channels, *space)
    outer, channel, *positions = axes_of(shape)
    image, group, *phases = sizes.split_index(outer, (data.shape[0], stacked.groups, *strides))
    taps = [position % count for position, count in zip(positions, window, strict=True)]
    pixel = [position // count + tap for position, count, tap in zip(positions, window, taps, strict=True)]
    _index, has_tap = linear.phase_taps(stacked.transposed, phases, taps)
    masked = views.reindex(data, shape, [image, group * channels + channel, *pixel], conditions=has_tap)
    grouped = dataclasses.replace(ordinary, strides=tuple(window), groups=groups)
    return dataclasses.replace(value, primitive=grouped, operands=(masked, weights))


def _lacks_gemm_kernels(value: Value) -> bool:
    has_kernels = value.dtype.computed_as is DType.FLOAT32 or value.operands[0].dtype is not value.dtype
    return not has_kernels or any(0 in operand.shape for operand in value.operands)


def convolution_as_sum(value: Value, _: RewriteContext) -> Value | None:
    """A depthwise convolution shares no data between maps, so it is a weighted sum over each window. Exact.

    The same form serves the types that have no GEMM kernels, and windows too deep for one accumulator.
    """
    convolution = value.primitive
    if not isinstance(convolution, primitives.Convolution):
        return None
    data, weights = value.operands
    maps, channels, *taps = core.static(weights.shape, "the weights' shape")
    is_too_deep = channels * math.prod(taps) > _DEEPEST_WINDOW and convolution.arithmetic.operands.bits >= 16
    if not ((channels == 1 and convolution.groups > 1) or is_too_deep or _lacks_gemm_kernels(value)):
        return None
    shape = (*value.shape, channels, *taps)
    axes = axes_of(shape)
    batch, own_map, *places = axes[: value.rank]
    channel, *offsets = axes[value.rank :]
    steps = zip(places, convolution.strides, offsets, convolution.dilations, strict=True)
    index = [
        *linear.convolution_source(value, batch, sizes.floor_divide(own_map, maps // convolution.groups), channel),
        *(place * stride + offset * dilation for place, stride, offset, dilation in steps),
    ]
    spread = views.reshape(weights, (1, maps, *[1] * len(taps), channels, *taps))
    windowed = views.reindex(data, shape, index)
    terms = arithmetic.multiply(arithmetic.cast(windowed, value.dtype), arithmetic.cast(spread, value.dtype))
    return windows.reduce_taps(Function.ADD, terms, 1 + len(taps))


def matmul_as_sum(value: Value, _: RewriteContext) -> Value | None:
    """A matmul of a type that has no GEMM kernels is a sum of elementwise products. Exact."""
    if not isinstance(value.primitive, primitives.MatMul) or not _lacks_gemm_kernels(value):
        return None
    left, right = value.operands
    terms = arithmetic.multiply(views.unsqueeze(left, [-2]), views.unsqueeze(views.move_axis(right, -1, -2), [-3]))
    return windows.reduce_taps(Function.ADD, terms, 1)


def split_long_matmul(value: Value, _: RewriteContext) -> Value | None:
    """Split-K: a very deep matmul, such as a Gram matrix, is the sum of a batch of shorter ones. Changes rounding.

    One accumulator would grow until it rounded its terms away, and a few blocks would have all the work.
    """
    if not isinstance(value.primitive, primitives.MatMul) or value.primitive.arithmetic.operands.bits < 16:
        return None
    left, right = value.operands
    if sizes.high(depth := left.shape[-1]) <= _LONGEST_DEPTH or packing.packed_source(right):
        return None
    # The partial results stay smaller than the operands.
    longest = min(_SHORTEST_SHARE * math.ceil(min(map(sizes.high, value.shape[-2:])) / 128), _LONGEST_DEPTH)
    share = next((own for own in range(longest, longest // 2, -16) if sizes.divisor(depth) % own == 0), longest)
    parts = sizes.ceil_divide(depth, share)
    left = views.reshape(views.resized(left, -1, parts * share, 0), (*left.shape[:-1], parts, share))
    right = views.reshape(
        views.resized(right, -2, parts * share, 0), (*right.shape[:-2], parts, share, right.shape[-1])
    )
    shape = (*value.shape[:-2], parts, *value.shape[-2:])
    matmul = dataclasses.replace(value, operands=(views.move_axis(left, -2, -3), right), shape=shape)
    # After a cast, they are stored in FP32 whatever the build's precision.
    partials = core.make(primitives.Elementwise(Function.CAST), [matmul], DType.FLOAT32, shape)
    return arithmetic.cast(views.squeeze(reductions.total(partials, [-3]), [-3]), value.dtype)


def join_patches(value: Value, context: RewriteContext) -> Value | None:
    """On a GPU, a patch embedding stores its patches as the rows of a plain GEMM. Exact.

    That copy is no larger than the one that `join_window_rows` makes, whose many strided taps TMA can't load.
    """
    convolution = value.primitive
    if not isinstance(convolution, primitives.Convolution) or context.target_info.load_bytes == 1:
        return None
    data, weights = value.operands
    maps, channels, *window = core.static(weights.shape, "the weights' shape")
    is_tiled = convolution.strides == tuple(window) and set(convolution.dilations) == {1}
    if not is_tiled or convolution.groups > 1 or channels >= FEW_CHANNELS or window[-1] < _NARROWEST_PATCH:
        return None
    depth, ones = channels * math.prod(window), (1,) * len(window)
    padded = sizes.round_up(depth, max(context.target_info.load_bytes // convolution.arithmetic.operands.itemsize, 1))
    shape = (value.shape[0], padded, *value.shape[2:])
    image, term, *places = axes_of(shape)
    channel, *taps = sizes.split_index(term, (channels, *window))
    pixel = [place * side + tap for place, side, tap in zip(places, window, taps, strict=True)]
    patches = views.reindex(data, shape, [image, channel, *pixel], conditions=[depth - 1 - term])
    stored = Value(primitives.Copy(), (patches,), patches.dtype, shape, value.layers)
    rows = views.resized(views.reshape(weights, (maps, depth, *ones)), 1, padded, 0)
    return dataclasses.replace(value, primitive=dataclasses.replace(convolution, strides=ones), operands=(stored, rows))


def join_window_rows(value: Value, context: RewriteContext) -> Value | None:
    """With few channels, store the padded input, so that each row of a window is one contiguous run.

    Channels of zeros are added until every run starts aligned. Taps with zero weights would align its end too, but
    they read real data, so only integers get them: zero times an infinity or a NaN is NaN. Exact.
    """
    convolution = value.primitive
    if not isinstance(convolution, primitives.Convolution):
        return None
    data, weights = value.operands
    _, channels, *_, taps = core.static(weights.shape, "the weights' shape")
    if convolution.groups > 1 or channels >= FEW_CHANNELS or taps == 1 or convolution.dilations[-1] > 1:
        return None
    stride = convolution.strides[-1]
    # Aligning bytes to whole loads would add more terms than the wider loads save.
    grain = max(context.target_info.load_bytes // max(convolution.arithmetic.operands.itemsize, 2), 1)
    new_channels = sizes.round_up(channels, grain // math.gcd(grain, stride))
    new_taps = taps if data.dtype.is_float else sizes.round_up(taps, grain // math.gcd(grain, new_channels))
    width = stride * (value.shape[-1] - 1) + sizes.round_up(new_taps, stride)

    def widened(source: Value, last: sizes.Size) -> Value:
        shape = (source.shape[0], new_channels, *source.shape[2:-1], last)
        index = axes_of(shape)
        inside = [channels - 1 - index[1], source.shape[-1] - 1 - index[-1]]
        return views.reindex(source, shape, index, conditions=inside)

    wide = widened(data, width)
    stored = Value(primitives.Copy(), (wide,), wide.dtype, wide.shape, value.layers)
    return dataclasses.replace(value, operands=(stored, widened(weights, new_taps)))
