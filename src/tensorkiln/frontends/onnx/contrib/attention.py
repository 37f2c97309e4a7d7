"""onnxruntime's attention and rotary embedding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import ops_attention
from tensorkiln.frontends.onnx.contrib.fused import plus
from tensorkiln.frontends.onnx.geometry import Integers
from tensorkiln.frontends.onnx.ops_attention import with_heads_apart, with_heads_joined
from tensorkiln.frontends.onnx.registry import MICROSOFT, lowers, with_attributes_of
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, reductions, views
from tensorkiln.ir.sizes import Shape, Size


def _attend(
    parts: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    past: Sequence[Value],
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """For queries, keys and values, and any past keys and values: the result, and all the keys and values.

    A mask is added to the scores, so a row that it hides altogether still has weights.
    """
    queries, keys, values = (with_heads_apart(part, num_heads) for part in parts)
    if not queries.dtype.is_float:
        raise ModelError(f"it takes floats, not {queries.dtype}")
    if past:
        keys, values = (views.concat(pair, 2) for pair in zip(past, (keys, values), strict=True))
    factor = scale or max(core.static(queries.shape[3:], "a head's size")[0], 1) ** -0.5
    # The unscaled products may be too large for half precision.
    scores = plus(linear.matmul(op.multiply(queries, factor), views.move_axis(keys, 2, 3)), bias)
    lowest = float(np.nextafter(*np.array([-math.inf, 0], scores.dtype.numpy)))
    if mask is not None and mask.shape[1:] != (1,):
        hidden = core.constant(max(mask_filter_value, lowest), scores.dtype)
        scores = op.add(scores, op.where(_visible(mask, scores.shape), 0, hidden))
    if unidirectional:
        rows, earlier = scores.shape[2], scores.shape[3] - scores.shape[2]
        # onnxruntime's providers disagree on where the diagonal would be otherwise.
        spare = earlier - (past[0].shape[2] if past else 0)
        core.require_equal((rows - 1) * spare, 0, "unidirectional attention needs one query, or one for each new key")
        query = op.add(core.positions(scores.shape, 2), core.size_scalar(earlier))
        scores = op.where(op.less_equal(core.positions(scores.shape, 3), query), scores, lowest if mask else -math.inf)
    return [with_heads_joined(linear.matmul(reductions.softmax(scores, [3]), values)), keys, values]


def _visible(mask: Value, shape: Shape) -> Value:
    """A vector has where each row's keys end, perhaps followed by where they start. Other masks are 0 where hidden."""
    batch, key = shape[0], core.positions(shape, 3)
    if not mask.dtype.is_integer or mask.rank not in (1, 2, 3):
        raise ModelError(f"the mask must be integers in 1 to 3 dimensions, but is {mask}")
    if mask.rank > 1:
        return op.less(0, views.unsqueeze(mask, range(1, 5 - mask.rank)))

    def positions(start: Size) -> Value:
        return views.unsqueeze(op.cast(views.narrow(mask, 0, start, batch), DType.INT64), [1, 2, 3])

    if mask.shape[0] == 2 * batch:
        return op.both(op.less_equal(positions(batch), key), op.less(key, positions(0)))
    core.require_equal(mask.shape[0], batch, "the mask has {left} lengths for a batch of {right}")
    return op.less(key, positions(0))


def split_columns(joined: Value, widths: Sequence[Size]) -> list[Value]:
    core.require_equal(joined.shape[-1], sum(widths), "queries, keys and values have {right} columns, not {left}")
    starts = itertools.accumulate(widths, initial=0)
    return [views.narrow(joined, -1, start, width) for start, width in zip(starts, widths, strict=False)]


@with_attributes_of(_attend)
def attend_to_self(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Integers = (),
    rotary_embedding_dim: int = 0,
    **others: Any,
) -> list[Value]:
    """`projected` has the queries, keys and values side by side, and `past` the keys and values stacked."""
    del rotary_embedding_dim  # It only applies with do_rotary.
    if do_rotary or past_present_share_buffer:
        raise ModelError("do_rotary and past_present_share_buffer are not supported")
    if projected.rank != 3 or (past and past.rank != 5):
        raise ModelError("the input must have 3 dimensions, and the past 5")
    if qkv_hidden_sizes and (len(qkv_hidden_sizes) != 3 or min(qkv_hidden_sizes) < 1):
        raise ModelError("qkv_hidden_sizes must be three positive numbers")
    parts = split_columns(projected, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    earlier = [views.select(past, 0, place) for place in range(2)] if past else []
    result, keys, values = _attend(parts, mask, bias, earlier, **others)
    return [result, views.stack([keys, values], 0)] if keys.shape == values.shape else [result]


@lowers("Attention", domain=MICROSOFT)
@with_attributes_of(attend_to_self)
def lower_attention(
    data: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    **others: Any,
) -> list[Value]:
    return attend_to_self(plus(linear.matmul(data, weights), bias), mask, past, score_bias, **others)


@lowers("MultiHeadAttention", domain=MICROSOFT)
@with_attributes_of(_attend)
def lower_multi_head_attention(
    queries: Value,
    keys: Value | None = None,
    values: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    **others: Any,
) -> list[Value]:
    if keys and values:
        parts = [queries, keys, values]
    elif values is None:
        parts = [queries, *_unpacked(keys, 2)] if keys else _unpacked(queries, 3)
    if (values and not keys) or (past_keys is None) != (past_values is None):
        raise ModelError("values must come with keys, and past keys with past values")
    if parts[0].rank != 3 or any(part.rank not in (3, 4) for part in parts):
        raise ModelError("the queries must have 3 dimensions, and the keys and values 3 or 4")
    if bias is not None:
        # Keys and values with their heads apart are a cache, which has had its bias.
        widths = [part.shape[2] if part.rank == 3 else part.shape[1] * part.shape[3] for part in parts]
        biases = split_columns(views.flatten(bias), widths)
        parts = [op.add(part, own) if part.rank == 3 else part for part, own in zip(parts, biases, strict=True)]
    return _attend(parts, mask, score_bias, list(filter(None, (past_keys, past_values))), **others)


def _unpacked(packed: Value, count: int) -> list[Value]:
    if packed.rank != 5 or packed.shape[3] != count:
        raise ModelError(f"{packed} must be [batch, positions, heads, {count}, size], to stand for {count} inputs")
    batch, positions, heads, _, size = packed.shape
    return [views.reshape(views.select(packed, 3, place), (batch, positions, heads * size)) for place in range(count)]


@lowers("RotaryEmbedding", domain=MICROSOFT)
def lower_rotary_embedding(
    data: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """`positions` has one for each token, or only the first token's."""
    if is_packed_batching or scale != 1:
        raise ModelError("is_packed_batching, and a scale other than 1, are not supported")
    if data.rank not in (3, 4) or cosines.rank != 2 or not positions.dtype.is_integer:
        raise ModelError("the input must have 3 or 4 dimensions, the tables 2, and the positions be integers")
    if data.rank == 3 and not num_heads:
        width, angles = core.static((data.shape[2], cosines.shape[1]), "the input's and the tables' widths")
        num_heads = width // max(2 * angles, 1)
    if positions.shape in ((), (1,), (1, 1)):
        positions = op.add(core.positions((1, data.shape[-2]), 1), op.cast(positions, DType.INT64))
    return ops_attention.lower_rotary_embedding(
        data,
        cosines,
        sines,
        indexing.checked(positions, cosines.shape[0]),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
