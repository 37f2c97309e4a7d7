"""TensorRT's BERT plugins, for sequences of one length. Hidden states are [tokens, batch, features, 1, 1].

Types follow the data, whatever `type_id` says. The mask that passes between them holds each sequence's length.
"""
# ruff: noqa: N803

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_attention import lower_attention
from tensorkiln.frontends.onnx.ops_plugins import check_counts, plugin
from tensorkiln.frontends.onnx.ops_reductions import lower_layer_normalization
from tensorkiln.frontends.onnx.ops_vision import check_ranks
from tensorkiln.frontends.onnx.registry import standard
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, reductions, views

_EPSILON = 1e-12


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


@plugin("CustomEmbLayerNormPluginDynamic", versions=("1", "6"))
def lower_embedding(
    tokens: Value,
    segments: Value,
    mask: Value,
    *,
    bert_embeddings_layernorm_beta: ArrayLike,
    bert_embeddings_layernorm_gamma: ArrayLike,
    bert_embeddings_position_embeddings: ArrayLike,
    bert_embeddings_token_type_embeddings: ArrayLike,
    bert_embeddings_word_embeddings: ArrayLike,
    full_mask: int = 0,
    mha_type_id: int = 0,
    output_fp16: int = 0,
) -> list[Value]:
    del full_mask, mha_type_id  # They choose how the mask is packed.
    check_ranks(tokens=(tokens, 2), segments=(segments, 2), mask=(mask, 2))
    width, dtype = np.size(bert_embeddings_layernorm_gamma), DType.FLOAT16 if output_fp16 else DType.FLOAT32

    def rows(numbers: ArrayLike, places: Value) -> Value:
        table = _table(numbers, width, dtype)
        return op.widen(views.take(table, indexing.checked(places, table.shape[0]), 0))

    positions = _table(bert_embeddings_position_embeddings, width, dtype)
    core.require_at_least(positions.shape[0], tokens.shape[0], "it embeds {left} positions, but is given {right}")
    total = op.add(rows(bert_embeddings_word_embeddings, tokens), rows(bert_embeddings_token_type_embeddings, segments))
    total = op.add(total, op.widen(views.unsqueeze(views.narrow(positions, 0, 0, tokens.shape[0]), [1])))
    hidden = _normalised(total, bert_embeddings_layernorm_gamma, bert_embeddings_layernorm_beta)
    lengths = reductions.total(op.cast(op.cast(mask, DType.BOOL), DType.INT32), [0])
    return [views.unsqueeze(op.cast(hidden, dtype), [3, 4]), views.move_axis(lengths, 0, 1)]


@plugin("CustomSkipLayerNormPluginDynamic", versions=("1", "5"))
def lower_skip_layer_norm(
    hidden: Value,
    skip: Value,
    *,
    beta: ArrayLike,
    gamma: ArrayLike,
    bias: ArrayLike = (),
    ld: int = 0,
    type_id: int = 0,
) -> Value:
    del ld, type_id
    total = _biased(op.add(*(op.widen(_features(own)) for own in (hidden, skip))), bias)
    return _shaped_like(op.cast(_normalised(total, gamma, beta), hidden.dtype), hidden)


@plugin("CustomQKVToContextPluginDynamic", versions=("1", "4"))
def lower_qkv_to_context(
    packed: Value,
    lengths: Value | None = None,
    *,
    hidden_size: int,
    num_heads: int,
    dq_probs: float = 0.0,
    has_mask: int = 1,
    type_id: int = 0,
) -> Value:
    """Each head's query, key and value lie side by side."""
    del dq_probs, type_id
    check_counts(hidden_size=hidden_size, num_heads=num_heads)
    tokens, batch, _ = _features(packed).shape
    apart = views.transpose(
        views.reshape(packed, (tokens, batch, num_heads, 3, hidden_size // num_heads)), (3, 1, 2, 0, 4)
    )
    mask = None
    if has_mask and lengths is not None:
        limits = op.cast(views.reshape(lengths, (batch, 1, 1, 1)), DType.INT64)
        mask = op.less(core.positions((1, 1, 1, tokens), 3), limits)
    result, *_ = lower_attention(views.select(apart, 0, 0), views.select(apart, 0, 1), views.select(apart, 0, 2), mask)
    return _shaped_like(views.reshape(views.move_axis(result, 2, 0), (tokens, batch, hidden_size)), packed)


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
