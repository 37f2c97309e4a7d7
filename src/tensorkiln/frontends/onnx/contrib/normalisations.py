"""onnxruntime's layer, RMS and group norms, with the residuals and embeddings that it joins to them."""

from __future__ import annotations

from typing import Any

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.contrib.channels_last import in_layout
from tensorkiln.frontends.onnx.contrib.fused import plus
from tensorkiln.frontends.onnx.ops_reductions import lower_layer_normalization
from tensorkiln.frontends.onnx.registry import MICROSOFT, element_type, lowers, with_attributes_of
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, reductions, views


@lowers("SimplifiedLayerNormalization")
def lower_simplified_layer_normalization(
    data: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """An RMS norm. onnxruntime writes it in ONNX's own domain."""
    wide, axes = op.widen(data), range(core.normalise_axis(axis, data.rank), data.rank)
    factor = op.divide(1, op.sqrt(op.add(reductions.mean(op.multiply(wide, wide), axes), epsilon)))
    normalised = op.cast(op.multiply(wide, factor), scale.dtype)
    return [op.multiply(normalised, scale), op.cast(factor, element_type(stash_type))]


@lowers("SkipLayerNormalization", domain=MICROSOFT)
def lower_skip_layer_normalization(
    data: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = op.add(plus(data, bias), skip)
    return [*lower_layer_normalization(total, scale, shift, epsilon=epsilon), total]


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def lower_skip_simplified_layer_normalization(
    data: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = op.add(plus(data, bias), skip)
    result, factor = lower_simplified_layer_normalization(total, scale, epsilon=epsilon)
    return [result, views.expand(core.constant(0, factor.dtype), factor.shape), factor, total]


@lowers("EmbedLayerNormalization", domain=MICROSOFT)
def lower_embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    if mask_index_type not in (0, 1):
        raise ModelError("mask_index_type must be 0 or 1")
    rows = embedding_rows(tokens, token_table, positions, position_table, segments, segment_table)
    total = plus(op.add(*rows[:2]), rows[2] if segments else None)
    return [lower_layer_normalization(total, scale, shift, epsilon=epsilon)[0], mask_lengths(mask, tokens), total]


def embedding_rows(
    tokens: Value,
    token_table: Value,
    positions: Value | None,
    position_table: Value,
    segments: Value | None,
    segment_table: Value | None,
) -> list[Value]:
    """Each token's rows of the two tables, or three."""
    tables = [token_table, position_table, *filter(None, [segment_table])]
    if tokens.rank != 2 or any(table.rank != 2 for table in tables) or (segments is None) != (segment_table is None):
        raise ModelError("the ids and the tables must be matrices, and segments need both their ids and their table")

    def looked_up(ids: Value, table: Value) -> Value:
        if not ids.dtype.is_integer:
            raise ModelError(f"ids must be integers, not {ids.dtype}")
        return views.take(table, indexing.checked(ids, table.shape[0]), 0)

    if positions is None:
        core.require_at_least(position_table.shape[0], tokens.shape[1], "it has {left} positions for {right} tokens")
    places = looked_up(positions, position_table) if positions else views.narrow(position_table, 0, 0, tokens.shape[1])
    return [looked_up(tokens, token_table), places, *([looked_up(segments, tables[2])] if segments else [])]


def mask_lengths(mask: Value | None, tokens: Value) -> Value:
    """How many tokens each row of the mask keeps; zeros if there is none."""
    if mask is None:
        return views.expand(core.constant(0, DType.INT32), tokens.shape[:1])
    return views.squeeze(reductions.total(op.cast(op.equal(mask, 1), DType.INT32), [1]), [1])


@lowers("GroupNorm", domain=MICROSOFT)
def lower_group_norm(
    data: Value,
    scale: Value,
    shift: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    """`activation` is 1 for SiLU. The scale and shift may be float32 for half-precision data."""
    if data.rank < 3 or groups < 1 or activation not in (0, 1):
        raise ModelError("it takes images, at least one group, and an activation of 0 or 1")

    def normalised(image: Value) -> Value:
        batch, channels, *space = image.shape
        grouped = views.reshape(op.widen(image), (batch, groups, channels // groups, *space))
        standard = views.reshape(reductions.standardise(grouped, range(2, grouped.rank), epsilon)[0], image.shape)
        result = linear.add_bias(op.multiply(standard, linear.per_channel(op.widen(scale), image)), op.widen(shift))
        return op.cast(op.multiply(result, op.sigmoid(result)) if activation else result, image.dtype)

    return in_layout(channels_last, normalised, data)


@lowers("SkipGroupNorm", domain=MICROSOFT)
@with_attributes_of(lower_group_norm)
def lower_skip_group_norm(
    data: Value, scale: Value, shift: Value, skip: Value, bias: Value | None = None, **others: Any
) -> list[Value]:
    channels_last = others.get("channels_last", 1)
    if skip.rank == 2:
        skip = views.unsqueeze(skip, range(1, data.rank - 1) if channels_last else range(2, data.rank))
    total = op.add(plus(data, bias) if channels_last else linear.add_bias(data, bias), skip)
    return [lower_group_norm(total, scale, shift, **others), total]
