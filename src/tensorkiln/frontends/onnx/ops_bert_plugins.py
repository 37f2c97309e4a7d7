"""TensorRT's BERT plugins. A plugin's version says how its hidden states are laid out:

- padded, as [tokens, batch, features, 1, 1], with a mask that holds each sequence's length;
- packed, as [tokens, features, 1, 1], with the cumulative lengths and a tensor that is as long as the longest;
- interleaved, which is packed as [1, features, tokens, 1], for INT8.

Types follow the data, whatever `type_id` says. In an INT8 build it is the GEMMs between them that are quantised.
"""
# ruff: noqa: N803

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_attention import lower_attention, scaled_products
from tensorkiln.frontends.onnx.ops_plugins import check_counts, plugin
from tensorkiln.frontends.onnx.ops_reductions import lower_layer_normalization
from tensorkiln.frontends.onnx.ops_vision import check_ranks
from tensorkiln.frontends.onnx.registry import standard
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, packed_sequences, reductions, views

_EPSILON = 1e-12
_SIX_VERSIONS = tuple("123456")


def _features(hidden: Value) -> Value:
    if hidden.rank < 3 or not hidden.dtype.is_float or any(extent != 1 for extent in hidden.shape[3:]):
        raise ModelError(f"hidden states must be floats [tokens, batch, features, 1, 1], not {hidden}")
    return views.reshape(hidden, hidden.shape[:3])


def _shaped_like(result: Value, hidden: Value) -> Value:
    return views.reshape(result, (*result.shape, *hidden.shape[3:]))


def _table(numbers: ArrayLike, width: int, dtype: DType) -> Value:
    if width < 1 or np.size(numbers) % width:
        raise ModelError(f"{np.size(numbers)} weights don't make rows of {width}")
    return core.constant(np.reshape(numbers, (-1, width)), dtype)


def _biased(data: Value, bias: ArrayLike) -> Value:
    return op.add(data, core.constant(np.ravel(bias), data.dtype)) if np.size(bias) else data


def _normalised(data: Value, gamma: ArrayLike, beta: ArrayLike) -> Value:
    scale, shift = (core.constant(np.ravel(own), data.dtype) for own in (gamma, beta))
    return lower_layer_normalization(data, scale, shift, epsilon=_EPSILON)[0]


@plugin("CustomEmbLayerNormPluginDynamic", versions=_SIX_VERSIONS)
def lower_embedding(
    tokens: Value,
    segments: Value,
    lengths: Value,
    longest: Value | None = None,
    *,
    plugin_version: int,
    bert_embeddings_layernorm_beta: ArrayLike,
    bert_embeddings_layernorm_gamma: ArrayLike,
    bert_embeddings_position_embeddings: ArrayLike,
    bert_embeddings_token_type_embeddings: ArrayLike,
    bert_embeddings_word_embeddings: ArrayLike,
    full_mask: int = 0,
    mha_type_id: int = 0,
    output_fp16: int = 0,
) -> list[Value]:
    """`lengths` is a mask if they are padded. Megatron's versions give the sum before its norm in place of a mask."""
    del full_mask, mha_type_id, longest  # They choose how the mask is packed, and size the grid.
    is_padded = plugin_version in (1, 6)
    rank = 2 if is_padded else 1
    check_ranks(tokens=(tokens, rank), segments=(segments, rank), lengths=(lengths, rank))
    width, dtype = np.size(bert_embeddings_layernorm_gamma), DType.FLOAT16 if output_fp16 else DType.FLOAT32

    def rows(numbers: ArrayLike, places: Value) -> Value:
        table = _table(numbers, width, dtype)
        return op.widen(views.take(table, indexing.checked(places, table.shape[0]), 0))

    if is_padded:
        places = core.positions((tokens.shape[0], 1), 0)
        most = np.size(bert_embeddings_position_embeddings) // max(width, 1)
        core.require_at_least(most, tokens.shape[0], "it embeds {left} positions, but is given {right}")
    else:
        own = packed_sequences.tokens(tokens.shape[0], lengths)
        places = op.where(op.less(0, own.lengths), own.places, 0)
    total = op.add(rows(bert_embeddings_word_embeddings, tokens), rows(bert_embeddings_token_type_embeddings, segments))
    total = op.add(total, rows(bert_embeddings_position_embeddings, places))
    hidden = _normalised(total, bert_embeddings_layernorm_gamma, bert_embeddings_layernorm_beta)
    hidden, total = (views.unsqueeze(op.cast(item, dtype), [rank + 1, rank + 2]) for item in (hidden, total))
    if not is_padded:
        return [hidden, total if plugin_version in (3, 5) else core.constant(0, dtype)]
    counts = reductions.total(op.cast(op.cast(lengths, DType.BOOL), DType.INT32), [0])
    return [hidden, views.move_axis(counts, 0, 1)]


@plugin("CustomSkipLayerNormPluginDynamic", versions=(*_SIX_VERSIONS, "7", "8"))
def lower_skip_layer_norm(
    hidden: Value,
    skip: Value,
    *,
    plugin_version: int,
    beta: ArrayLike,
    gamma: ArrayLike,
    bias: ArrayLike = (),
    ld: int = 0,
    type_id: int = 0,
) -> list[Value]:
    """Megatron's versions also give the sum before its norm."""
    del ld, type_id
    axis = 2 if plugin_version in (1, 5) or hidden.rank == 5 else 1
    if hidden.rank <= axis or not hidden.dtype.is_float:
        raise ModelError(f"hidden states must be floats with their features on axis {axis}, not {hidden}")
    total = _biased(views.move_axis(op.add(op.widen(hidden), op.widen(skip)), axis, hidden.rank - 1), bias)
    results = [_normalised(total, gamma, beta), total][: 1 + (plugin_version in (4, 8))]
    return [op.cast(views.move_axis(own, hidden.rank - 1, axis), hidden.dtype) for own in results]


@plugin("CustomQKVToContextPluginDynamic", versions=_SIX_VERSIONS)
def lower_qkv_to_context(
    joined: Value,
    *others: Value,
    plugin_version: int,
    hidden_size: int,
    num_heads: int,
    dq_probs: float = 0.0,
    has_mask: int = 1,
    input_qkv_scale: float = 1.0,
    output_ctx_scale: float = 1.0,
    type_id: int = 0,
    use_explicit_int8: int = 0,
    use_int8_scale_max: int = 1,
    var_seqlen: int = 0,
) -> Value:
    """Each head's query, key and value lie side by side; but interleaved, all the queries come first."""
    del dq_probs, type_id, use_int8_scale_max, var_seqlen  # The inputs tell whether sequences are packed.
    check_counts(hidden_size=hidden_size, num_heads=num_heads)
    size, is_interleaved = hidden_size // num_heads, plugin_version in (3, 6)
    data = op.multiply(op.cast(joined, DType.FLOAT32), input_qkv_scale) if use_explicit_int8 else joined
    if is_interleaved:
        check_ranks(input=(data, 4))
        apart = views.transpose(views.reshape(data, (3, num_heads, size, data.shape[2])), (3, 1, 0, 2))
        result = views.reshape(_attend_packed(apart, others), (1, data.shape[2], hidden_size, 1))
        result = views.move_axis(result, 2, 1)
    elif plugin_version in (2, 5) and len(others) > 1:
        result = _attend_packed(views.reshape(data, (data.shape[0], num_heads, 3, size)), others)
        result = views.reshape(result, (data.shape[0], hidden_size, *data.shape[2:]))
    else:
        tokens, batch, _ = _features(data).shape
        apart = views.transpose(views.reshape(data, (tokens, batch, num_heads, 3, size)), (1, 2, 0, 3, 4))
        lengths = op.cast(views.reshape(others[0], (batch,)), DType.INT64) if has_mask and others else None
        queries, keys, values = (views.select(apart, 3, at) for at in range(3))
        result, *_ = lower_attention(queries, keys, values, lengths=lengths)
        result = _shaped_like(views.reshape(views.move_axis(result, 2, 0), (tokens, batch, hidden_size)), data)
    if not use_explicit_int8:
        return result
    return op.cast(op.clip(op.round_even(op.divide(result, output_ctx_scale)), -128, 127), joined.dtype)


def _attend_packed(apart: Value, others: Sequence[Value]) -> Value:
    """Of [tokens, heads, 3, size]."""
    if len(others) < 2 or others[-1].rank != 1:
        raise ModelError("its last inputs must be the cumulative lengths, and a vector as long as the longest sequence")
    ends, own = packed_sequences.boundaries(others[-2]), packed_sequences.tokens(apart.shape[0], others[-2])
    by_head = views.unsqueeze(views.move_axis(apart, 0, 1), [0])
    queries, keys, values = (views.select(by_head, 3, at) for at in range(3))
    starts, stops = (views.take(ends, op.add(own.owners, step), 0) for step in (0, 1))
    (longest,) = others[-1].shape
    sequences = primitives.Sequences(sizes.maximum(ends.shape[0] - 1, 1), longest, longest, is_whole=True)
    _, weights = packed_sequences.masked(scaled_products(queries, keys, None), starts, stops, sequences)
    return views.move_axis(linear.matmul(weights, values), 2, 1)


@plugin("CustomGeluPluginDynamic")
def lower_gelu_plugin(hidden: Value, *, bias: ArrayLike = (), type_id: int = 0) -> Value:
    del type_id
    data = _shaped_like(_biased(_features(hidden), bias), hidden) if np.size(bias) else hidden
    result: Value = standard("Gelu", 20)(data, approximate="tanh")
    return result


@plugin("CustomFCPluginDynamic")
def lower_fully_connected_plugin(hidden: Value, *, W: ArrayLike, out_dims: int, type_id: int = 0) -> Value:
    del type_id
    return _shaped_like(linear.matmul(_features(hidden), _table(W, out_dims, hidden.dtype)), hidden)
