"""Q/DQ fusion: GEMMs take INT8 or FP8 operands, with scales and zero points in their epilogues.

Calibration only inserts quantising and dequantising, so it and a model's own Q/DQ nodes both come this way.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import fixed_contents, is_dequantised, is_fixed
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, packing, views
from tensorkiln.ir.ops.quantising import dequantise, is_always, quantise
from tensorkiln.passes.graph import requantising
from tensorkiln.passes.graph.precision import set_arithmetic
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.graph.simplify import merge_biases, share_equal_values
from tensorkiln.passes.graph.weights import WeightAxes, is_plain_view, is_retyping, quantised_weights
from tensorkiln.passes.target_info import TargetInfo

LONGEST_SUM = 1 << 16
"""The most products of bytes, even unsigned ones, that an int32 accumulator always holds."""


def fuse_qdq(graph: Graph, target_info: TargetInfo) -> Graph:
    if not any(map(is_dequantised, graph.values())):
        return graph
    for rules in (
        (requantising.make_signed,),
        (requantising.quantise_early, quantised_gemm, fold_dequantised_weights),
        (merge_biases, requantising.absorb_scale),
    ):
        graph = share_equal_values(rewrite(graph, rules, target_info))
    return graph


def quantised_gemm(value: Value, context: RewriteContext) -> Value | None:
    """Scales and zero points are factored out, and apply to the accumulator. Changes rounding, for the better."""
    if not isinstance(value.primitive, primitives.Convolution | primitives.MatMul) or not is_fixed(value.operands[1]):
        return None
    axes, chosen = WeightAxes(value), context.target_info.chosen_type(value.layers)
    if (value.dtype.is_float and chosen is not None and chosen.bits > 8) or 0 in (*value.shape, *axes.shape):
        return None
    data = _quantised_data(axes)
    weights = data and quantised_weights(axes)
    if data is None or weights is None or axes.depth > LONGEST_SUM:
        return None
    quantised, scale, zero = data
    if weights.quantised.dtype == np.int16 and np.ptp(weights.quantised, axes.summed).max() > DType.UINT8.highest:
        return None  # Zero points that differ within a sum have spread the weights over more than a byte.
    is_fp8 = quantised.dtype.is_float
    if quantised.dtype not in context.target_info.quantised_types or is_fp8 == (weights.quantised.dtype == np.int16):
        return None
    accumulator = (_anchor if is_fp8 else _integer_accumulator)(axes, quantised, weights.quantised)
    offset = None
    if not is_always(zero, 0):
        known = np.ones(1, np.int32) if zero.array is None else zero.array.astype(np.int32)
        offset = core.constant(axes.response(weights.quantised.astype(np.int32), known), DType.INT32)
        offset = offset if zero.array is not None else op.multiply(offset, op.cast(zero, DType.INT32))
    # Only a constant offset can join the bias.
    if offset is not None and (value.dtype.is_integer or zero.array is None):
        accumulator, offset = op.subtract(accumulator, offset), None
    if value.dtype.is_integer:
        return accumulator
    scales = op.multiply(core.constant(axes.by_map(weights.scales)), scale)
    real = dequantise(accumulator, scales)
    if offset is not None:
        real = op.add(real, op.negate(dequantise(offset, scales)))
    return op.cast(real, value.dtype)


def fold_dequantised_weights(value: Value, context: RewriteContext) -> Value | None:
    """An anchor that stays in floating point gets its weights as real numbers. Exact."""
    if not isinstance(value.primitive, primitives.Convolution | primitives.MatMul):
        return None
    data, weights = value.operands
    if weights.array is not None or not is_fixed(weights) or packing.packed_source(weights):
        return None
    return set_arithmetic(value.with_operands([data, core.constant(fixed_contents(weights))]), context)


def _quantised_data(axes: WeightAxes) -> tuple[Value, Value, Value] | None:
    """The anchor's data as signed 8-bit values, their one scale, and their zero point: one, or one a channel."""
    source, seen = axes.anchor.operands[0], []
    while is_plain_view(source):
        seen.append(source)
        source = source.operands[0]
    source = source.operands[0] if is_retyping(source) else source
    if not is_dequantised(source) or source.operands[0].shape != source.shape:
        return None
    quantised, scale, zero = source.operands
    quantised, zero = requantising.signed(quantised, zero)
    by_channel = not seen and zero.array is not None and zero.array.size == zero.shape[axes.channel_axis]
    if sizes.product(scale.shape) != 1 or not (by_channel or sizes.product(zero.shape) == 1):
        return None
    scale, zero = views.reshape(scale, ()), zero if by_channel else views.reshape(zero, ())
    if zero.array is None and any(getattr(view.primitive, "conditions", ()) for view in seen):
        steps = dequantise(quantised, 1, zero)
        for view in reversed(seen):
            steps = requantising.moved(view, [steps], 0)
        return quantise(steps, 1, zero, quantised.dtype), scale, zero
    for view in reversed(seen):
        # Padding with any quantised value but 0 makes a stored copy.
        quantised = requantising.moved(view, [quantised], 0 if zero.array is None else zero.array.item())
    return quantised, scale, zero


def _anchor(axes: WeightAxes, quantised: Value, weights: Array) -> Value:
    original, arithmetic = axes.anchor, primitives.Arithmetic(quantised.dtype)
    assert isinstance(original.primitive, primitives.Anchor)
    shape = views.replaced(original.shape, axes.channel_axis, weights.shape[0 if axes.groups else -1])
    primitive = dataclasses.replace(original.primitive, arithmetic=arithmetic)
    return Value(
        primitive, (quantised, core.constant(weights, quantised.dtype)), arithmetic.accumulator, shape, original.layers
    )


def _integer_accumulator(axes: WeightAxes, quantised: Value, weights: Array) -> Value:
    """Asymmetric weights are shifted into int8's range. The shift then multiplies the sums of the data alone."""
    least, most = weights.min(axes.summed, keepdims=True), weights.max(axes.summed, keepdims=True)
    shift = np.clip(0, most - DType.INT8.highest, least - DType.INT8.lowest)
    if not shift.any():
        return _anchor(axes, quantised, weights)
    groups, axis = axes.groups or 1, axes.channel_axis
    ones = np.ones_like(weights[:groups] if axes.groups else weights[..., :1])
    accumulator, data_sums = _anchor(axes, quantised, weights - shift), _anchor(axes, quantised, ones)
    group = sizes.floor_divide(accumulator.axes[axis] * groups, accumulator.shape[axis])
    if groups > 1:
        data_sums = views.reindex(data_sums, accumulator.shape, views.replaced(accumulator.axes, axis, group))
    return op.add(accumulator, op.multiply(data_sums, core.constant(axes.by_map(shift), DType.INT32)))
