"""ONNX's attention and rotary embedding. Their primitives are those that the passes recognise in any model."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import element_type, lowers
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, linear, reductions, views
from tensorkiln.ir.ops.valid_keys import ValidKeys
from tensorkiln.ir.sizes import Shape, Size


@lowers("Attention", 23)
def lower_attention(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Sequence[Value]:
    dtype, has_joined_heads = queries.dtype, queries.rank == 3
    if not dtype.is_float or qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise ModelError("it takes floats, a qk_matmul_output_mode from 0 to 3, and window sizes from -1 on")
    if (past_keys is None) != (past_values is None) or (past_keys and lengths):
        raise ModelError("past_key and past_value must be given together, and not with nonpad_kv_seqlen")
    queries = with_heads_apart(queries, q_num_heads)
    keys, values = (with_heads_apart(own, kv_num_heads) for own in (keys, values))
    if past_keys and past_values:
        keys, values = views.concat([past_keys, keys], 2), views.concat([past_values, values], 2)
    reach = (left_window_size, 0 if is_causal else right_window_size)
    valid = lengths and _valid_keys(lengths, queries.shape, keys.shape[2], *reach)
    seen_keys, seen_values = (repeated(own, queries.shape[1]) for own in (keys, values))
    products = scaled_products(queries, seen_keys, scale)
    bounded = capped(products, softcap)
    bias = _bias(bounded.shape, dtype, mask, past_keys.shape[2] if past_keys else 0, *((-1, -1) if valid else reach))
    scores = bounded if bias is None else op.add(bounded, bias)
    wide = op.cast(scores, dtype if softmax_precision is None else element_type(softmax_precision))
    if valid:
        scores, wide, seen_values = valid.masked(scores), valid.masked(wide), valid.only(seen_values)
        bias = bias and valid.masked(views.expand(bias, (1, 1, *scores.shape[2:])))
    weights = op.cast(reductions.softmax(wide, [3]), dtype)
    if bias is not None and (mask or left_window_size >= 0):
        weights = op.where(op.equal(reductions.largest(bias, [3]), -math.inf), 0, weights)
    elif valid:
        weights = op.where(valid.sees_none(), 0, weights)
    result = linear.matmul(weights, seen_values)
    stage = (products, bounded, scores, weights)[qk_matmul_output_mode]
    return with_heads_joined(result) if has_joined_heads else result, keys, values, stage


def _valid_keys(lengths: Value, queries: Shape, keys: Size, left: int, right: int) -> ValidKeys:
    """The queries are the last of them."""
    lengths = indexing.checked(views.broadcast_to(lengths, queries[:1]), keys + 1, "a sequence's length")
    return ValidKeys(lengths, op.subtract(lengths, core.size_scalar(queries[2])), queries[2], keys, left, right)


def scaled_products(queries: Value, keys: Value, scale: float | None) -> Value:
    depth = core.size_scalar(queries.shape[3], DType.FLOAT64)
    factor = op.divide(1, op.sqrt(depth)) if scale is None else core.constant(scale)
    # The unscaled products may be too large for half precision.
    return linear.matmul(op.multiply(queries, op.cast(factor, queries.dtype)), views.move_axis(keys, 2, 3))


def capped(products: Value, softcap: float) -> Value:
    return op.multiply(op.tanh(op.divide(products, softcap)), softcap) if softcap > 0 else products


def with_heads_apart(data: Value, heads: int) -> Value:
    """As [batch, heads, positions, size]."""
    if data.rank == 4:
        return data
    if data.rank != 3 or heads < 1:
        raise ModelError(f"{data} must have 4 dimensions, or 3 with the number of its heads given")
    return views.move_axis(views.reshape(data, (*data.shape[:2], heads, data.shape[2] // heads)), 2, 1)


def with_heads_joined(data: Value) -> Value:
    batch, heads, positions, size = data.shape
    return views.reshape(views.move_axis(data, 1, 2), (batch, positions, heads * size))


def repeated(shared: Value, heads: Size) -> Value:
    """A view with each head repeated for the queries' heads of its group."""
    group, shape = heads // shared.shape[1], views.replaced(shared.shape, 1, heads)
    core.require_equal(group * shared.shape[1], heads, "the queries' {right} heads are no multiple of the keys'")
    index = axes_of(shape)
    return views.reindex(shared, shape, views.replaced(index, 1, index[1] // group))


def _bias(shape: Shape, dtype: DType, mask: Value | None, past: Size, left: int, right: int) -> Value | None:
    """`left` and `right` are how far a query sees to each side, or -1."""
    query, key = op.add(core.positions(shape, 2), core.size_scalar(past)), core.positions(shape, 3)
    visible: list[Value] = []
    if left >= 0:
        visible.append(op.less_equal(op.subtract(query, left), key))
    if right >= 0:
        visible.append(op.less_equal(key, op.add(query, right)))
    bias = None
    if mask is not None:
        if mask.rank not in range(1, 5):
            raise ModelError(f"the mask must have from 1 to 4 dimensions, but is {mask}")
        core.require_at_least(shape[3], mask.shape[-1], "the mask has {right} keys, but there are only {left}")
        mask = views.with_rank(mask, 4)
        if mask.dtype is DType.BOOL:
            visible.append(views.resized(mask, 3, shape[3]))
        else:
            bias = views.resized(op.cast(mask, dtype), 3, shape[3], -math.inf)
    if not visible:
        return bias
    return op.where(functools.reduce(op.both, visible), bias or core.constant(0, dtype), -math.inf)


@lowers("RotaryEmbedding", 23)
def lower_rotary_embedding(
    data: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Each element is made from itself and its partner, so the whole is elementwise work on views."""
    apart = with_heads_apart(data, num_heads)
    (size,) = core.static(apart.shape[3:], "a head's size")
    half = (rotary_embedding_dim or size) // 2
    if not 0 < 2 * half == (rotary_embedding_dim or size) <= size:
        raise ModelError(f"an even number of a head's {size} elements must be rotated")

    def along_head(table: Value, place: Size) -> Value:
        if positions is not None:
            table = views.take(table, indexing.within(positions, table.shape[0]), 0)
        if table.rank != 3:
            raise ModelError("the tables must be [batch, positions, angles], or [positions, angles] with position_ids")
        core.require_equal(table.shape[2], half, "the tables have {left} angles, but {right} pairs are rotated")
        shape = (table.shape[0], 1, table.shape[1], size)
        return views.reindex(table, shape, (axes_of(shape)[0], axes_of(shape)[2], place))

    element = apart.axes[3]
    turned = sizes.minimum(element, 2 * half - 1)
    pair, is_second = (turned // 2, turned % 2) if interleaved else (turned % half, turned // half)
    partner = 2 * pair + 1 - is_second if interleaved else pair + half * (1 - is_second)
    partners = views.reindex(apart, apart.shape, views.replaced(apart.axes, 3, partner))
    signs = op.cast(core.iota(2 * is_second - 1, (1, 1, 1, size)), data.dtype)
    crossed = op.multiply(op.multiply(partners, along_head(sines, pair)), signs)
    result = op.add(op.multiply(apart, along_head(cosines, pair)), crossed)
    if 2 * half < size:
        result = op.where(op.less(core.positions(apart.shape, 3), 2 * half), result, apart)
    return with_heads_joined(result) if data.rank == 3 else result
