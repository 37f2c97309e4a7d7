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
    heads, depth = queries.shape[1], queries.shape[3]
    factor = op.divide(1, op.sqrt(core.size_scalar(depth, DType.FLOAT64))) if scale is None else core.constant(scale)
    # The unscaled products may be too large for half precision.
    scaled = op.multiply(queries, op.cast(factor, dtype))
    products = linear.matmul(scaled, views.move_axis(_repeated(keys, heads), 2, 3))
    capped = op.multiply(op.tanh(op.divide(products, softcap)), softcap) if softcap > 0 else products
    reach = (left_window_size, 0 if is_causal else right_window_size)
    bias = _bias(capped.shape, dtype, mask, lengths, past_keys.shape[2] if past_keys else 0, *reach)
    scores = capped if bias is None else op.add(capped, bias)
    wide = op.cast(scores, dtype if softmax_precision is None else element_type(softmax_precision))
    weights = op.cast(reductions.softmax(wide, [3]), dtype)
    if bias is not None and (mask or lengths or left_window_size >= 0):
        weights = op.where(op.equal(reductions.largest(bias, [3]), -math.inf), 0, weights)
    result = linear.matmul(weights, _repeated(values, heads))
    stage = (products, capped, scores, weights)[qk_matmul_output_mode]
    return with_heads_joined(result) if has_joined_heads else result, keys, values, stage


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


def _repeated(shared: Value, heads: Size) -> Value:
    """A view with each head repeated for the queries' heads of its group."""
    group, shape = heads // shared.shape[1], views.replaced(shared.shape, 1, heads)
    core.require_equal(group * shared.shape[1], heads, "the queries' {right} heads are no multiple of the keys'")
    index = axes_of(shape)
    return views.reindex(shared, shape, views.replaced(index, 1, index[1] // group))


def _bias(
    shape: Shape, dtype: DType, mask: Value | None, lengths: Value | None, past: Size, left: int, right: int
) -> Value | None:
    """`left` and `right` are how far a query sees to each side, or -1."""
    query, key, visible = core.positions(shape, 2), core.positions(shape, 3), list[Value]()
    if lengths is None:
        query = op.add(query, core.size_scalar(past))
    else:
        lengths = views.broadcast_to(views.unsqueeze(lengths, [1, 2, 3]), (shape[0], 1, 1, 1))
        query = op.add(query, op.subtract(lengths, core.size_scalar(shape[2])))
        visible.append(op.less(key, lengths))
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
