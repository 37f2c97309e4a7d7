"""Operations that move elements without changing them. All but concatenation are index arithmetic."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Mapping, Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, scalars, sizes
from tensorkiln.ir.fold import is_fixed
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.memory_order import factored
from tensorkiln.ir.ops import core
from tensorkiln.ir.ops.broadcasting import broadcast_shape, stretches
from tensorkiln.ir.sizes import Axis, Shape, Size

_MOST_STEPS_TO_SCORES = 24


class Border(enum.Enum):
    """What lies beyond a tensor's edge."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    WRAP = "wrap"


def reindex(
    source: Value,
    shape: Sequence[Size],
    index: Sequence[Size],
    *,
    conditions: Sequence[Size] = (),
    fill: float = 0,
    inverse: Sequence[Size] | None = None,
    crops: bool = False,
) -> Value:
    """The tensor whose element at `axes_of(shape)` is `source[index]`."""
    needed = tuple(dict.fromkeys(condition for condition in conditions if not sizes.is_nonnegative(condition)))
    if tuple(shape) == source.shape and tuple(index) == source.axes and not needed:
        return source
    undo = None if inverse is None else tuple(inverse)
    return core.make(
        primitives.Reindex(tuple(index), needed, fill if needed else 0, (), undo, crops), [source], source.dtype, shape
    )


def transpose(source: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(source.rank)):
        raise ModelError(f"{list(order)} is not an order of {source.rank} dimensions")
    shape = [source.shape[axis] for axis in order]
    axes = axes_of(shape)
    index = [axes[list(order).index(axis)] for axis in range(source.rank)]
    return reindex(source, shape, index, inverse=[source.axes[axis] for axis in order])


def move_axis(source: Value, axis: int, place: int) -> Value:
    order = [other for other in range(source.rank) if other != axis % source.rank]
    order.insert(place % source.rank, axis % source.rank)
    return transpose(source, order)


def reshape(source: Value, shape: Sequence[Size]) -> Value:
    if tuple(shape) == source.shape:
        return source
    message = "a reshape can't make {right} elements out of {left}"
    core.require_equal(sizes.product(source.shape), sizes.product(shape), message)
    return reindex(source, shape, _regroup(shape, source.shape), inverse=_regroup(source.shape, shape))


def is_reshape(value: Value) -> bool:
    view = value.primitive
    if not isinstance(view, primitives.Reindex) or view.inverse is None or view.conditions:
        return False
    source = value.operands[0].shape
    return sizes.product(source) == sizes.product(value.shape) and view.index == _regroup(value.shape, source)


def _regroup(before: Sequence[Size], after: Sequence[Size]) -> Shape:
    """The index in shape `after` of the element at `axes_of(before)`.

    Dimensions are matched in the shortest runs with equal products, from both ends, so that those a reshape
    leaves alone stay free of divisions even when their sizes are dynamic.
    """
    axes = axes_of(before)
    index: list[Size] = [0] * len(after)
    old = [place for place, extent in enumerate(before) if extent != 1]
    new = [place for place, extent in enumerate(after) if extent != 1]

    def convert(old_run: Sequence[int], new_run: Sequence[int]) -> None:
        flat = sizes.flatten_index([axes[place] for place in old_run], [before[place] for place in old_run])
        for place, position in zip(new_run, sizes.split_index(flat, [after[p] for p in new_run]), strict=True):
            index[place] = position

    for _ in range(2):
        while counts := _equal_prefixes([before[place] for place in old], [after[place] for place in new]):
            convert(sorted(old[: counts[0]]), sorted(new[: counts[1]]))
            old, new = old[counts[0] :], new[counts[1] :]
        old, new = old[::-1], new[::-1]
    convert(old, new)
    return tuple(index)


def _equal_prefixes(left: Sequence[Size], right: Sequence[Size]) -> tuple[int, int] | None:
    counts = {sizes.product(right[:count]): count for count in range(len(right), 0, -1)}
    for count in range(1, len(left) + 1):
        if other := counts.get(sizes.product(left[:count])):
            return count, other
    return None


def unsqueeze(source: Value, axes: Sequence[int]) -> Value:
    shape = list(source.shape)
    for axis in sorted(core.normalise_axes(axes, source.rank + len(axes))):
        shape.insert(axis, 1)
    return reshape(source, shape)


def squeeze(source: Value, axes: Sequence[int]) -> Value:
    dropped = core.normalise_axes(axes, source.rank)
    for axis in dropped:
        core.require_equal(source.shape[axis], 1, f"dimension {axis} has size {{left}}, so it can't be squeezed")
    source = relabel(source, [1 if axis in dropped else extent for axis, extent in enumerate(source.shape)])
    return reshape(source, [extent for axis, extent in enumerate(source.shape) if axis not in dropped])


def with_rank(source: Value, rank: int) -> Value:
    """Put dimensions of size 1 in front, as broadcasting does."""
    return reshape(source, (1,) * (rank - source.rank) + source.shape)


def relabel(source: Value, shape: Sequence[Size]) -> Value:
    """The same tensor under another spelling of its shape, which a guard has made sure of."""
    index = [0 if old == 1 else axis for old, axis in zip(source.shape, axes_of(shape), strict=True)]
    return reindex(source, shape, index, inverse=source.axes)


def broadcast_index(shape: Sequence[Size], index: Sequence[Size]) -> Shape:
    """The element of an operand of this shape that a result's element at `index` is made from."""
    return tuple(0 if extent == 1 else position for extent, position in zip(shape, index, strict=True))


def align(source: Value, shape: Sequence[Size]) -> Value:
    """Give an operand the rank and spelling of the `broadcast_shape`, keeping its dimensions of size 1."""
    source = with_rank(source, len(shape))
    pairs = list(zip(source.shape, shape, strict=True))
    shape = [1 if own == 1 else extent for own, extent in pairs]
    strides = [sizes.clamp(own - 1, 0, 1) if stretches(own, extent) else 1 for own, extent in pairs]
    if all(stride == 1 for stride in strides):
        return relabel(source, shape)
    if is_scores(source):  # A view between attention's two products would have its scores stored.
        return _of_stretched_operands(source, tuple(shape))
    return reindex(source, shape, [axis * stride for axis, stride in zip(axes_of(shape), strides, strict=True)])


def is_scores(value: Value) -> bool:
    """Whether it is a product of two computed matrices, or comes straight from one, as its softmax does."""
    pending = [value]
    for own in itertools.islice(pending, _MOST_STEPS_TO_SCORES):
        if isinstance(own.primitive, primitives.MatMul) and not any(map(is_fixed, own.operands)):
            return True
        if isinstance(own.primitive, primitives.Elementwise):
            pending += [item for item in own.operands if item.shape[-2:] == value.shape[-2:] and item not in pending]
    return False


def _of_stretched_operands(scores: Value, shape: Shape) -> Value:
    @functools.cache
    def visit(value: Value, shape: Shape) -> Value:
        shape = tuple(1 if own == 1 else extent for own, extent in zip(value.shape, shape, strict=True))
        if not any(map(stretches, value.shape, shape)):
            return align(value, shape)
        if isinstance(value.primitive, primitives.MatMul) and is_scores(value):
            left, right = value.operands
            depth = left.shape[-1]
            operands = [align(left, replaced(shape, -1, depth)), align(right, replaced(shape, -2, depth))]
        elif isinstance(value.primitive, primitives.Elementwise) and is_scores(value):
            operands = [visit(operand, shape) for operand in value.operands]
        elif isinstance(value.primitive, primitives.Reduce) and is_scores(rows := value.operands[0]):
            whole = (own if kept == 1 else kept for own, kept in zip(rows.shape, shape, strict=True))
            operands = [visit(rows, tuple(whole))]
        else:
            return align(value, shape)
        return dataclasses.replace(value, operands=tuple(operands), shape=shape)

    return visit(scores, shape)


def expand(source: Value, shape: Sequence[Size]) -> Value:
    target = broadcast_shape(source.shape, shape)
    source = align(source, target)
    return reindex(
        source, target, [0 if own == 1 else axis for own, axis in zip(source.shape, axes_of(target), strict=True)]
    )


def tile(source: Value, repeats: Sequence[Size]) -> Value:
    shape = [extent * count for extent, count in zip(source.shape, repeats, strict=True)]
    return reindex(source, shape, [sizes.remainder(*pair) for pair in zip(axes_of(shape), source.shape, strict=True)])


def narrow(source: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`count` positions along `axis`, which the caller knows to be in range."""
    shape = replaced(source.shape, core.normalise_axis(axis, source.rank), count)
    index = axes_of(shape)
    return reindex(source, shape, replaced(index, axis, start + step * index[axis]))


def pad(
    source: Value, before: Sequence[Size], after: Sequence[Size], border: Border = Border.CONSTANT, fill: float = 0
) -> Value:
    """Add positions at both ends of each dimension; negative amounts crop."""
    shape = [sum(amounts) for amounts in zip(source.shape, before, after, strict=True)]
    index: list[Size] = []
    conditions: list[Size] = []
    for axis, extent, start, end in zip(axes_of(shape), source.shape, before, after, strict=True):
        core.require_at_least(extent + start + end, 0, "padding leaves a size of {left}")
        position = axis - start
        if sizes.is_within(position, extent):
            index.append(position)
        elif border is Border.CONSTANT:
            index.append(position)
            conditions += [position, extent - 1 - position]
        else:
            # Cropping comes first, so the border is made from what is left.
            first = sizes.maximum(-start, 0)
            kept = extent - first - sizes.maximum(-end, 0)
            core.require_at_least(kept, 1, f"{border.value} padding needs a dimension that is not empty")
            index.append(first + bordered(position - first, kept, border))
    return reindex(source, shape, index, conditions=conditions, fill=fill)


def bordered(position: Size, extent: Size, border: Border) -> Size:
    """The position inside a dimension that one beyond its edge stands for."""
    if border is Border.EDGE:
        return sizes.clamp(position, 0, extent - 1)
    if border is Border.WRAP:
        return position % extent
    period = sizes.maximum(2 * extent - 2, 1)
    phase = position % period
    return sizes.minimum(phase, period - phase)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = core.normalise_axis(axis, first.rank)
    shape = list(first.shape)
    for part in parts[1:]:
        if part.dtype != first.dtype or part.rank != first.rank:
            raise ModelError(f"{first} and {part} can't be concatenated")
        for other in set(range(first.rank)) - {axis}:
            message = f"parts have sizes {{left}} and {{right}} in dimension {other}"
            shape[other] = core.require_equal(shape[other], part.shape[other], message)
    kept = [part for part in parts if part.shape[axis] != 0] or [first]
    kept = [relabel(part, replaced(shape, axis, part.shape[axis])) for part in kept]
    shape[axis] = sizes.total(part.shape[axis] for part in kept)
    return kept[0] if len(kept) == 1 else core.make(primitives.Concat(axis), kept, first.dtype, shape)


def broadcast_to(source: Value, shape: Sequence[Size]) -> Value:
    """Like `expand`, but the result has exactly this shape."""
    result, complaint = expand(source, shape), f"{source} does not broadcast to {sizes.show(shape)}"
    if result.rank != len(shape):
        raise ModelError(complaint)
    for got, wanted in zip(result.shape, shape, strict=True):
        core.require_equal(got, wanted, complaint)
    return relabel(result, shape)


def from_end(position: Size, extent: Size) -> Size:
    """Negative positions count from the end."""
    return position + extent * sizes.clamp(-position, 0, 1)


def select(source: Value, axis: int, position: Size) -> Value:
    """One position along `axis`, which goes."""
    return squeeze(narrow(source, axis, position, 1), [axis])


def flip(source: Value, axis: int) -> Value:
    axis %= source.rank
    index = replaced(source.axes, axis, source.shape[axis] - 1 - source.axes[axis])
    return reindex(source, source.shape, index, inverse=index)


def flatten(source: Value) -> Value:
    return reshape(source, (sizes.product(source.shape),))


def unflatten(source: Value, axis: int) -> Value:
    """With that dimension split into those that a reshape has joined to make it, if one has."""
    view, flat = source.primitive, source.axes[axis]
    if not isinstance(view, primitives.Reindex) or not isinstance(flat, Axis):
        return source
    factors, _ = factored([flat], view.index)
    return reshape(source, (*source.shape[:axis], *(own.extent for own in factors), *source.shape[axis + 1 :]))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def resized(source: Value, axis: int, extent: Size, fill: float = 0) -> Value:
    """Cut or padded at the end of `axis`."""
    shape = replaced(source.shape, axis, extent)
    index = axes_of(shape)
    return reindex(source, shape, index, conditions=[source.shape[axis] - 1 - index[axis]], fill=fill)


def take(source: Value, positions: Value, axis: int) -> Value:
    """Replace `axis` by the dimensions of `positions`, which are clamped into its range."""
    shape = (*source.shape[:axis], *positions.shape, *source.shape[axis + 1 :])
    axes = axes_of(shape)
    spread = reshape(positions, (*[1] * axis, *positions.shape, *[1] * (source.rank - axis - 1)))
    return gather(source, shape, (*axes[:axis], spread, *axes[axis + positions.rank :]))


def take_along(source: Value, positions: Value, axis: int) -> Value:
    """For each element of `positions`, the element of `source` at the same place but along `axis`."""
    axes, axis = positions.axes, axis % source.rank
    index = [0 if extent == 1 else position for extent, position in zip(source.shape, axes, strict=True)]
    return gather(source, positions.shape, (*index[:axis], positions, *index[axis + 1 :]))


def gather(source: Value, shape: Sequence[Size], index: Sequence[Size | Value]) -> Value:
    """A reindex where some positions are integer tensors, which broadcast to `shape` and are clamped into range."""
    plain, lookups = with_lookups(index, source.shape, shape)
    primitive = primitives.Reindex(plain, lookups=tuple(lookups))
    return core.make(primitive, [source, *lookups.values()], source.dtype, shape)


def where_all_hold(scores: Value, margins: Sequence[Size], lookups: Mapping[Axis, Value] | None = None) -> Value:
    """Where no margin is negative, along the last two axes. Never folded, it becomes conditions on indices."""
    lookups, matrix = lookups or {}, (*[1] * (scores.rank - 2), *scores.shape[-2:])
    view = primitives.Reindex((), scalars.unproved(margins), lookups=tuple(lookups))
    shape = broadcast_shape(matrix, *(own.shape for own in lookups.values()))
    return Value(view, (core.constant(True), *lookups.values()), DType.BOOL, shape)


def with_lookups(
    index: Sequence[Size | Value], indexed: Sequence[Size], shape: Sequence[Size]
) -> tuple[Shape, dict[Axis, Value]]:
    """`index` with an axis in the place of each tensor, and those tensors aligned to `shape`."""
    plain: list[Size] = []
    lookups: dict[Axis, Value] = {}
    for position, extent in zip(index, indexed, strict=True):
        if isinstance(position, Value):
            if not position.dtype.is_integer:
                raise ModelError(f"indices must be integers, not {position.dtype}")
            axis = Axis(f"lookup{len(lookups)}", extent)
            lookups[axis], position = align(position, shape), axis
        plain.append(position)
    return tuple(plain), lookups


def replaced(items: Sequence[Size], axis: int, item: Size) -> Shape:
    axis %= len(items)
    return (*items[:axis], item, *items[axis + 1 :])
