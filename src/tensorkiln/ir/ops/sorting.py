"""Sort, TopK and Unique.

Each element's order and position are packed into one integer, so that no two are equal and the sort is stable.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, reductions, views
from tensorkiln.ir.sizes import Size

_KEY, _PLACE = DType.INT32, DType.INT64
_LONGEST_UNPRUNED_ROW, _LEAST_PRUNING, _LARGEST_GROUP = 1024, 16, 64


def sorted_places(source: Value, axis: int, count: Size, *, descending: bool) -> Value:
    """Where the `count` least, or greatest, elements are along `axis`. NaN is greater than any number."""
    moved = views.move_axis(source, axis, -1)
    *outer, length = moved.shape
    if 0 in (*outer, count):
        return views.move_axis(views.expand(core.constant(0, _PLACE), (*outer, count)), -1, axis)
    rows = views.reshape(moved, (sizes.product(outer), length))

    def key_of(word: Value) -> Value:
        return op.invert(_as_integers(word)) if descending else _as_integers(word)

    low, *high = [rows] if rows.dtype.bits < 32 or rows.dtype is DType.FLOAT32 else _words(_as_integers(rows))
    places = _least(low, key_of, length if high else count)
    for word in high:
        places = views.take_along(places, _least(views.take_along(word, places, 1), key_of, count), 1)
    return views.move_axis(views.reshape(places, (*outer, count)), -1, axis)


def _as_integers(source: Value) -> Value:
    """Integers of 16, 32 or 64 bits that sort as `source` does. Both zeros are equal, and so are all NaNs."""
    if source.dtype.is_float:
        real = op.widen(source) if source.dtype.bits == 8 else source
        integer = next(own for own in (DType.INT16, DType.INT32, DType.INT64) if own.bits == real.dtype.bits)
        bits = op.bitcast(real, integer)
        sign = op.shift_right(bits, integer.bits - 1)  # A select could become a branch, which random signs defeat.
        return op.where(
            op.is_nan(real), integer.highest, op.subtract(op.differ(op.both(bits, integer.highest), sign), sign)
        )
    if source.dtype is DType.UINT16:
        return op.cast(source, _KEY)
    return op.cast(source, DType.INT16) if source.dtype.bits < _KEY.bits else source


def _words(source: Value) -> list[Value]:
    """One or two int32 tensors that sort as these integers do, the less significant first."""
    if source.dtype is _KEY:
        return [source]
    words = [source] if source.dtype.bits == _KEY.bits else [source, op.shift_right(source, 32)]
    keys = [op.differ(op.cast(word, _KEY), _KEY.lowest) for word in words]
    return [*keys[:-1], op.cast(words[-1], _KEY) if source.dtype.is_signed else keys[-1]]


@dataclass(frozen=True)
class _Packing:
    """A key in the high bits, and its position in the low ones."""

    key: DType
    position_bits: int

    @property
    def bits(self) -> int:
        return self.key.bits + self.position_bits

    def packed(self, keys: Value, positions: Value) -> Value:
        dtype = DType.INT32 if self.bits <= DType.INT32.bits else DType.INT64
        return op.add(op.multiply(op.cast(keys, dtype), 1 << self.position_bits), op.cast(positions, dtype))

    def position(self, packed: Value) -> Value:
        return op.cast(op.both(packed, (1 << self.position_bits) - 1), _PLACE)

    def sort(self, packed: Value, count: Size) -> Value:
        return core.make(primitives.Sort(1, self.bits), [packed], packed.dtype, (packed.shape[0], count))


def _least(rows: Value, key_of: Callable[[Value], Value], count: Size) -> Value:
    # A bit to spare numbers the padding too.
    packing = _Packing(key_of(rows).dtype, min(sizes.high(rows.shape[1]).bit_length() + 1, _KEY.bits))
    least = _least_packed(packing, rows, lambda own, places: packing.packed(key_of(own), places), count, 1)
    return packing.position(least)


def _least_packed(
    packing: _Packing, source: Value, pack: Callable[[Value, Value], Value], count: Size, span: int
) -> Value:
    """The least `count` of each row, in order. Element n packs to a position from n * span up to (n + 1) * span.

    The least elements lie in the groups whose own least are least, so few of a long row need sorting. Each kernel
    packs the elements that it reads, so that whole rows are never stored again.
    """
    rows, length = source.shape
    excess = sizes.high(length) // max(sizes.high(count), 1)
    if excess < _LEAST_PRUNING or sizes.high(length) <= _LONGEST_UNPRUNED_ROW * (1 if span == 1 else 4):
        return packing.sort(pack(source, core.positions(source.shape, 1)), count)
    size = min(sizes.next_power_of_two(math.isqrt(excess)), _LARGEST_GROUP)
    number = sizes.ceil_divide(length, size)
    groups = views.reshape(views.resized(source, 1, number * size), (rows, number, size))

    places = views.reshape(core.positions((number * size,), 0), (number, size))

    def packed(members: Value, place: Value) -> Value:
        beyond = packing.packed(core.constant(packing.key.highest, packing.key), op.multiply(place, span))
        is_real = op.less(place, op.size_like(length, place))
        return pack(members, place) if number * size == length else op.where(is_real, pack(members, place), beyond)

    best = views.squeeze(reductions.reduce(Function.MINIMUM, packed(groups, places), [2]), [2])
    least = _least_packed(packing, best, lambda own, _: own, sizes.minimum(count, number), span * size)
    chosen = op.divide(packing.position(least), span * size)
    shape = (*chosen.shape, size)
    row, _, member = axes_of(shape)
    group = views.unsqueeze(chosen, [2])
    candidates = packed(views.gather(groups, shape, (row, group, member)), views.gather(places, shape, (group, member)))
    return packing.sort(views.reshape(candidates, (rows, shape[1] * size)), count)


def unique(rows: Value, *, in_order_of_appearance: bool) -> tuple[Value, Value, Value]:
    """Of the distinct rows of a matrix: where each first is; which one each row is; and how often each occurs."""
    length, width = rows.shape
    ranks = views.squeeze(rows, [1]) if width == 1 else _row_keys(rows)
    order = sorted_places(ranks, 0, length, descending=False)
    ranked = views.take(ranks, order, 0)
    place = core.positions((length,), 0)
    before = views.take(ranked, op.subtract(place, 1), 0)
    starts = op.either(op.equal(place, 0), op.invert(op.equal(ranked, before)))
    firsts = op.cast(indexing.flat_true_places(starts), _PLACE)
    ends = views.pad(firsts, [-1], [1])
    counts = op.subtract(op.where(op.equal(ends, 0), op.size_like(length, ends), ends), firsts)
    inverse = _moved(op.subtract(reductions.scan(Function.ADD, op.cast(starts, _PLACE), 0), 1), order)
    firsts = views.take(order, firsts, 0)
    if not in_order_of_appearance:
        return firsts, inverse, counts
    order = sorted_places(firsts, 0, firsts.shape[0], descending=False)
    renumbered = _moved(core.positions(order.shape, 0), order)
    return views.take(firsts, order, 0), views.take(renumbered, inverse, 0), views.take(counts, order, 0)


def _moved(vector: Value, places: Value) -> Value:
    return views.flatten(indexing.permute(views.unsqueeze(vector, [0]), views.unsqueeze(places, [0]), places.shape[0]))


def _row_keys(rows: Value) -> Value:
    """A number for each row, which compares as the row does.

    Each round ranks the elements within their columns, and packs the ranks of neighbouring columns into one int64.
    """
    length, width = rows.shape
    if 0 in rows.shape:
        return views.expand(core.constant(0, _PLACE), (length,))
    bits = max(sizes.high(length) - 1, 1).bit_length()
    columns = _as_integers(views.transpose(rows, (1, 0)))
    while True:
        in_order = views.take_along(columns, sorted_places(columns, 1, length, descending=False), 1)
        ranks = op.cast(indexing.search(views.unsqueeze(in_order, [1]), columns), _PLACE)
        group = min(max((_PLACE.bits - 1) // bits, 2), sizes.high(width))
        width = sizes.maximum(sizes.ceil_divide(width, group), 1)
        ranks = views.reshape(views.resized(ranks, 0, width * group), (width, group, length))
        scales = core.constant([[1 << bits * place] for place in reversed(range(group))], _PLACE)
        columns = views.squeeze(reductions.total(op.multiply(ranks, scales), [1]), [1])
        if sizes.high(width) == 1:
            return views.squeeze(columns, [0])
