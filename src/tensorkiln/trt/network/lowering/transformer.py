"""Attention, rotary embedding, KV cache update and mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import ops_attention
from tensorkiln.frontends.onnx.ops_indexing import lower_tensor_scatter
from tensorkiln.frontends.onnx.ops_vision import check_ranks
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import sketching
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, packed_sequences, reductions, views
from tensorkiln.ir.ops.packed_sequences import Tokens
from tensorkiln.trt.network.lowering.common import Integers, alike, check_floats, lowers, typed_like
from tensorkiln.trt.network.lowering.quantised import rounded

_PACKED = "PACKED_NHD"
_MOST_MEAN_LENGTHS = 4
"""How long the longest of some packed sequences is guessed to be."""
_SCORES, _WEIGHTS = 2, 3
"""The stages that ONNX's Attention can also give."""


def _tokens(data: Value, lengths: Value | None, form: str) -> Tokens:
    if form == _PACKED:
        return packed_sequences.tokens(data.shape[0], lengths)
    shape = (data.shape[0], data.shape[2])
    counts = views.unsqueeze(lengths, [1]) if lengths else core.size_scalar(shape[1])
    parts = (core.positions(shape, 0), core.positions(shape, 1), counts)
    return Tokens(*(views.flatten(views.broadcast_to(op.cast(part, DType.INT32), shape)) for part in parts))


def _end_to_end(data: Value, form: str) -> Value:
    """As [1, heads, tokens, size]."""
    if form == _PACKED:
        return views.unsqueeze(views.move_axis(data, 0, 1), [0])
    batch, heads, count, size = data.shape
    return views.reshape(views.move_axis(data, 0, 1), (1, heads, batch * count, size))


def _attend_packed(
    queries: Value, keys: Value, values: Value, lengths: Sequence[Value | None], forms: Sequence[str], causal_kind: str
) -> tuple[Value, Value, Value, tuple[Value, Value]]:
    """The scores, their softmax, the values and each query's range of those, with all sequences end to end.

    `lengths` and `forms` are pairs.
    """
    asking, own = _tokens(queries, lengths[0], forms[0]), _tokens(keys, lengths[1], forms[1])
    if forms[1] == _PACKED:
        ends = packed_sequences.boundaries(lengths[1])
        count = ends.shape[0] - 1
        starts, stops = (views.take(ends, op.add(asking.owners, step), 0) for step in (0, 1))
    else:
        count, whole = keys.shape[0], op.size_like(keys.shape[2], asking.owners)
        starts = op.multiply(asking.owners, whole)
        given = lengths[1] and op.cast(views.take(lengths[1], asking.owners, 0), DType.INT32)
        stops = op.where(
            op.less(0, asking.lengths), op.add(starts, op.clip(given, 0, whole) if given else whole), starts
        )
    if causal_kind != "NONE":
        diagonal = starts if causal_kind == "UPPER_LEFT" else op.subtract(stops, asking.lengths)
        stops = op.maximum(starts, op.minimum(stops, op.add(op.add(diagonal, asking.places), 1)))
    queries, keys, values = _end_to_end(queries, forms[0]), _end_to_end(keys, forms[1]), _end_to_end(values, forms[1])
    values = op.where(views.unsqueeze(op.less(own.places, own.lengths), [1]), values, 0)
    products = ops_attention.scaled_products(queries, ops_attention.repeated(keys, queries.shape[1]), 1.0)
    count, asked = sizes.maximum(count, 1), queries.shape[2]
    longest = sizes.minimum(asked, _MOST_MEAN_LENGTHS * sizes.ceil_divide(asked, count))
    sequences = primitives.Sequences(count, longest, keys.shape[2], is_whole=causal_kind == "NONE")
    return *packed_sequences.masked(products, starts, stops, sequences), values, (starts, stops)


def _attend_padded(
    queries: Value, keys: Value, values: Value, mask: Value | None, lengths: Value | None, causal_kind: str, stage: int
) -> Sequence[Value]:
    shape = (queries.shape[2], keys.shape[2])
    # ONNX's operator aligns the diagonal with the last valid key if it has lengths, and else with the first.
    is_causal = causal_kind == ("LOWER_RIGHT" if lengths else "UPPER_LEFT")
    if causal_kind != "NONE" and not is_causal:
        lead = core.size_scalar(0 if lengths else shape[1] - shape[0])
        mask = op.less_equal(core.positions(shape, 1), op.add(core.positions(shape, 0), lead))
    mask = mask and views.broadcast_to(mask, (*mask.shape[:-1], shape[1]))
    return ops_attention.lower_attention(
        *(queries, keys, values, mask),
        lengths=lengths and op.cast(lengths, DType.INT64),
        is_causal=is_causal,
        scale=1.0,
        qk_matmul_output_mode=stage,
    )


@lowers("AttentionInput")
def lower_attention(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    scale: Value | None = None,
    query_lengths: Value | None = None,
    lengths: Value | None = None,
    *,
    norm_op: str,
    causal_kind: str,
    query_form: str,
    key_value_form: str,
    normalization_quantize_to_type: str,
    strongly_typed: int,
) -> Value:
    """The scores are not scaled."""
    queries, keys, values = alike([queries, keys, values], strongly_typed)
    query_rank, key_rank = (3 if form == _PACKED else 4 for form in (query_form, key_value_form))
    is_packed = 3 in (query_rank, key_rank)
    if (queries.rank, keys.rank, values.rank) != (query_rank, key_rank, key_rank):
        raise ModelError(f"its inputs must be [batch, heads, tokens, size], or [tokens, heads, size] if {_PACKED}")
    if mask is not None and (causal_kind != "NONE" or is_packed):
        raise ModelError("it can't have a mask if it is causal or packed; put all of that in the mask")
    if not sketching.get() and (scale is None) != (normalization_quantize_to_type == "FLOAT"):
        raise ModelError("normalization_quantize_scale and normalization_quantize_to_type must be set together")
    heads = queries.shape[1]
    if is_packed:
        pair, forms = (query_lengths if query_rank == 3 else None, lengths), (query_form, key_value_form)
        scores, weights, values, seen = _attend_packed(queries, keys, values, pair, forms, causal_kind)
        result = linear.matmul(weights, ops_attention.repeated(values, heads))
        stage = scores if norm_op == "NONE" else weights
    else:
        wanted = _SCORES if norm_op == "NONE" else _WEIGHTS
        result, _, _, stage = _attend_padded(queries, keys, values, mask, lengths, causal_kind, wanted)
    is_quantised = scale is not None and normalization_quantize_to_type != "FLOAT"
    if norm_op == "NONE" or is_quantised:
        weights = op.where(op.equal(stage, -math.inf), 0, stage) if norm_op == "NONE" else stage
        weights = rounded(weights, scale, normalization_quantize_to_type) if scale and is_quantised else weights
        values = ops_attention.repeated(values, heads)
        result = packed_sequences.weighed(weights, values, *seen) if is_packed else linear.matmul(weights, values)
    if not is_packed:
        return result
    tokens = queries.shape[:1] if query_rank == 3 else (queries.shape[0], queries.shape[2])
    return views.move_axis(views.reshape(result, (result.shape[1], *tokens, result.shape[3])), 0, 1)


@lowers("AttentionOutput")
def lower_attention_output(result: Value) -> Value:
    return result


@lowers("RotaryEmbedding")
def lower_rotary_embedding(
    data: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    strongly_typed: int,
) -> Value:
    check_ranks(input=(data, 4))
    if positions is None and cosines.rank == 2 and sketching.get():
        return data  # Its shape may be asked for before the positions are given.
    tables = (typed_like(table, data, strongly_typed) for table in (cosines, sines))
    return ops_attention.lower_rotary_embedding(
        data, next(tables), next(tables), positions, interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim
    )


@lowers("KVCacheUpdate")
def lower_kv_cache_update(
    cache: Value,
    update: Value,
    starts: Value,
    lengths: Value | None = None,
    *,
    cache_mode: str,
    update_form: str,
    strongly_typed: int,
) -> Value:
    check_ranks(cache=(cache, 4), update=(update, 3 if update_form == _PACKED else 4), write_indices=(starts, 1))
    update, starts = typed_like(update, cache, strongly_typed), op.cast(starts, DType.INT64)
    if update_form != _PACKED:
        return lower_tensor_scatter(cache, update, starts, mode=cache_mode.lower())
    batch, heads, capacity, size = cache.shape
    ends = op.cast(views.broadcast_to(packed_sequences.boundaries(lengths), (batch + 1,)), DType.INT64)
    first, stop = (views.reshape(views.narrow(ends, 0, at, batch), (batch, 1, 1, 1)) for at in (0, 1))
    shape = (batch, heads, update.shape[0], size)
    # Each sequence is offered every token, and drops those of the others.
    tokens = core.positions(shape, 2)
    is_own = op.both(op.less_equal(first, tokens), op.less(tokens, stop))
    places = op.add(op.subtract(tokens, first), views.reshape(starts, first.shape))
    places = op.where(is_own, indexing.checked(op.where(is_own, places, 0), capacity, "a position in the cache"), -1)
    return indexing.scatter_inside(cache, 2, places, views.broadcast_to(_end_to_end(update, _PACKED), shape))


@lowers("MoE")
def lower_mixture_of_experts(
    hidden: Value,
    selected: Value,
    scores: Value,
    gate: Value | None = None,
    up: Value | None = None,
    down: Value | None = None,
    gate_bias: Value | None = None,
    up_bias: Value | None = None,
    down_bias: Value | None = None,
    scale: Value | None = None,
    *,
    activation_type: str,
    quantization_to_type: str,
    dyn_q_output_scale_type: str,
    swiglu_param_limit: float,
    swiglu_param_alpha: float,
    swiglu_param_beta: float,
    strongly_typed: int,
    quantization_block_shape: Integers = (),
) -> Value:
    """Few tokens read only the weights of their experts. Many go through every expert, as a batch of GEMMs."""
    check_ranks(hidden_states=(hidden, 3), selected_experts=(selected, 3), scores=(scores, 3))
    check_floats(hidden)
    if gate is None or up is None or down is None:
        if sketching.get():
            return hidden
        raise ModelError("it has no weights; call set_gated_weights")
    check_ranks(gate_weights=(gate, 3), up_weights=(up, 3), down_weights=(down, 3))
    core.require_equal(down.shape[2], hidden.shape[2], "the experts give {left} features, but take {right}")
    tokens, experts, picks = sizes.product(hidden.shape[:2]), gate.shape[0], selected.shape[2]

    def by_pick(value: Value) -> Value:
        whole = views.broadcast_to(value, (*hidden.shape[:2], picks))
        return views.move_axis(views.reshape(whole, (tokens, picks)), 0, 1)

    chosen = indexing.checked(by_pick(selected), experts, "an expert")
    is_sparse = sizes.typical(tokens * picks) <= sizes.typical(experts)

    def projected(data: Value, weights: Value, bias: Value | None) -> Value:
        """[picks or experts, tokens, features]"""
        weights, bias = typed_like(weights, hidden, strongly_typed), bias and typed_like(bias, hidden, strongly_typed)
        core.require_equal(weights.shape[0], experts, "there are weights for {left} experts, and for {right}")
        core.require_equal(weights.shape[1], data.shape[2], "weights take {left} features, but are given {right}")
        if not is_sparse:
            result = linear.matmul(data, weights)
            return op.add(result, views.unsqueeze(bias, [1])) if bias else result
        picked = views.take(views.move_axis(weights, 1, 2), chosen, 0)
        terms = op.multiply(views.unsqueeze(op.widen(data), [2]), op.widen(picked))
        result = op.cast(views.squeeze(reductions.total(terms, [3]), [3]), hidden.dtype)
        return op.add(result, views.take(bias, chosen, 0)) if bias else result

    rows = views.reshape(hidden, (1, tokens, hidden.shape[2]))
    gates, ups = op.widen(projected(rows, gate, gate_bias)), op.widen(projected(rows, up, up_bias))
    if swiglu_param_limit < math.inf:
        gates, ups = op.minimum(gates, swiglu_param_limit), op.clip(ups, -swiglu_param_limit, swiglu_param_limit)
    if activation_type == "SILU":
        gates = op.multiply(gates, op.sigmoid(op.multiply(gates, swiglu_param_alpha)))
    inner = op.cast(op.multiply(gates, op.add(ups, swiglu_param_beta)), hidden.dtype)
    if quantization_to_type != "FLOAT":
        if scale is None or any(length != 1 for length in quantization_block_shape[:-1]):
            raise ModelError("to quantise, it needs a scale, and any blocks must lie along the last dimension alone")
        block_shape = quantization_block_shape and (1, 1, quantization_block_shape[-1])
        inner = rounded(inner, scale, quantization_to_type, block_shape, dyn_q_output_scale_type)
    if is_sparse:  # Unless it is stored, its kernel would go on to store each product with a weight.
        inner = core.make(primitives.Copy(), [inner], inner.dtype, inner.shape)
    results = projected(inner, down, down_bias)
    if not is_sparse:
        shape = (picks, *results.shape[1:])
        results = views.gather(results, shape, (views.unsqueeze(chosen, [2]), *axes_of(shape)[1:]))
    weighted = op.multiply(op.widen(results), views.unsqueeze(op.cast(by_pick(scores), DType.FLOAT32), [2]))
    return views.reshape(op.cast(reductions.total(weighted, [0]), hidden.dtype), hidden.shape)
