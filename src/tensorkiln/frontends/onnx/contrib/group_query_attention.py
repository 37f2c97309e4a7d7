"""onnxruntime's GroupQueryAttention: a rotary embedding, a scatter into the cache, and attention to valid keys."""

from __future__ import annotations

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import ops_attention
from tensorkiln.frontends.onnx.contrib.attention import split_columns
from tensorkiln.frontends.onnx.contrib.fused import plus
from tensorkiln.frontends.onnx.contrib.normalisations import lower_simplified_layer_normalization
from tensorkiln.frontends.onnx.ops_indexing import lower_tensor_scatter
from tensorkiln.frontends.onnx.registry import MICROSOFT, lowers
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import size_elements
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, data_dependent_sizes, indexing, linear, reductions, views
from tensorkiln.ir.ops.valid_keys import ValidKeys
from tensorkiln.ir.sizes import Size


@lowers("GroupQueryAttention", domain=MICROSOFT)
def lower_group_query_attention(
    queries: Value,
    keys: Value | None,
    values: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Value]:
    """A prompt may be padded on the right. What its padding gives, and leaves in the cache, is unspecified."""
    if sinks or smooth_softmax == 1 or key_scale or value_scale:
        raise ModelError("head_sink, smooth_softmax and a quantised cache are not supported")
    if (past_keys is None) != (past_values is None) or local_window_size == 0 or local_window_size < -1:
        raise ModelError("past keys must come with past values, and local_window_size be positive or -1")
    queries, keys, values = _heads_of(queries, keys, values, num_heads, kv_num_heads)
    batch, _, count, _ = queries.shape
    room = _present_length(past_keys, count, total_length)
    lengths = op.add(op.cast(views.reshape(last_positions, (batch,)), DType.INT64), 1)
    lengths = indexing.checked(lengths, room + 1, "a sequence's length")
    starts = op.maximum(op.subtract(lengths, core.size_scalar(count)), 0)
    if query_norm and key_norm:
        queries = lower_simplified_layer_normalization(queries, query_norm, epsilon=qk_norm_epsilon)[0]
        keys = lower_simplified_layer_normalization(keys, key_norm, epsilon=qk_norm_epsilon)[0]
    elif query_norm or key_norm:
        raise ModelError("q_norm_weight and k_norm_weight must be given together")
    if do_rotary:
        places = op.add(core.positions((1, count), 1), views.unsqueeze(starts, [1])) if positions is None else positions
        queries, keys = (_rotated(own, cosines, sines, places, rotary_interleaved) for own in (queries, keys))
    keys, values = _cached(past_keys, keys, starts, room), _cached(past_values, values, starts, room)
    valid = ValidKeys(lengths, starts, count, room, max(local_window_size - 1, -1), 0 if causal else -1)
    seen_keys, seen_values = (ops_attention.repeated(own, num_heads) for own in (keys, values))
    scores = ops_attention.capped(ops_attention.scaled_products(queries, seen_keys, scale or None), softcap)
    weights = reductions.softmax(valid.masked(plus(scores, bias and views.resized(bias, 3, room))), [3])
    if local_window_size > 0:
        weights = op.where(valid.sees_none(), 0, weights)
    return [ops_attention.with_heads_joined(linear.matmul(weights, valid.only(seen_values))), keys, values]


def _heads_of(queries: Value, keys: Value | None, values: Value | None, heads: int, shared: int) -> list[Value]:
    """Without keys and values, the queries have those beside them."""
    parts = list(filter(None, (queries, keys, values)))
    if len(parts) == 2 or any(part.rank != 3 or not part.dtype.is_float for part in parts) or min(heads, shared) < 1:
        raise ModelError("it takes queries, keys and values, apart or packed, as floats in 3 dimensions")
    if len(parts) == 1:
        size = queries.shape[2] // (heads + 2 * shared)
        parts = split_columns(queries, [heads * size, shared * size, shared * size])
    parts = [views.broadcast_to(part, (*queries.shape[:2], part.shape[2])) for part in parts]
    return list(map(ops_attention.with_heads_apart, parts, (heads, shared, shared)))


def _present_length(past: Value | None, count: Size, total_length: Value) -> Size:
    """The longer of the past and the total. For state, the host need not read a total that only data give."""
    if past is not None and past.rank != 4:
        raise ModelError(f"the past must be [batch, heads, positions, size], but is {past}")
    before = 0 if past is None else past.shape[2]
    total = views.reshape(total_length, ())
    if past is not None and isinstance(past.primitive, primitives.StateInput) and not size_elements(total):
        return before if isinstance(before, int) and before else before + count
    limits = max(sizes.low(before), 1), sizes.typical(before + count), sizes.high(before + count)
    return sizes.maximum(before, data_dependent_sizes.clamped_sizes(total, "total_sequence_length", [limits])[0])


def _rotated(data: Value, cosines: Value | None, sines: Value | None, positions: Value, interleaved: int) -> Value:
    if cosines is None or sines is None or cosines.rank != 2:
        raise ModelError("do_rotary needs cos_cache and sin_cache, as [positions, angles]")
    (angles,) = core.static(cosines.shape[1:], "the tables' width")
    positions = indexing.checked(positions, cosines.shape[0], "a position")
    return ops_attention.lower_rotary_embedding(
        data, cosines, sines, positions, interleaved=interleaved, rotary_embedding_dim=2 * angles
    )


def _cached(past: Value | None, new: Value, starts: Value, room: Size) -> Value:
    if past is None or past.shape[2] == 0:
        return views.resized(new, 2, room)
    cache = views.resized(past, 2, room)
    if cache is not past and not isinstance(past.primitive, primitives.StateInput):
        # As it is copied anyway, what is not valid becomes zeros, as in onnxruntime.
        cache = op.where(op.less(core.positions(cache.shape, 2), views.unsqueeze(starts, [1, 2, 3])), cache, 0)
    return lower_tensor_scatter(cache, new, starts)
