"""Data-dependent indexing: bounds checks, scatters, binary search and stream compaction."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, data_dependent_sizes, reductions, views
from tensorkiln.ir.ops.broadcasting import broadcast_shape
from tensorkiln.ir.ranges import value_range
from tensorkiln.ir.sizes import Size


def from_end(positions: Value, extent: Size) -> Value:
    """Negative positions count from the end."""
    if not positions.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {positions.dtype}")
    if positions.array is not None and positions.array.size:
        reach = max(int(positions.array.max()) + 1, -int(positions.array.min()))
        core.require_at_least(extent, reach, "the indices need a size of {right}, but it is {left}")
    if value_range(positions)[0] >= 0:
        return positions
    if sizes.high(extent) > positions.dtype.highest:
        positions = op.cast(positions, DType.INT64)
    return op.where(op.less(positions, 0), op.add(positions, op.size_like(extent, positions)), positions)


def is_proved_within(positions: Value, extent: Size) -> bool:
    least, most = value_range(positions)
    return least >= 0 and most < sizes.low(extent)


def checked(positions: Value, extent: Size, what: str = "an index") -> Value:
    """The positions, which fail the run unless they are from 0 up to but not including `extent`."""
    if positions.array is not None:
        if positions.array.size:
            core.require_at_least(int(positions.array.min()), 0, f"{what} is out of range")
            core.require_at_least(extent - 1, int(positions.array.max()), f"{what} is {{right}}, past {{left}}")
        return positions
    if isinstance(positions.primitive, primitives.SizeTensor):
        for position in positions.primitive.elements:
            core.require_at_least(position, 0, f"{what} is out of range")
            core.require_at_least(extent - 1, position, f"{what} is {{right}}, but can be at most {{left}}")
        return positions
    if is_proved_within(positions, extent):
        return positions
    size = f"a size of {extent}" if isinstance(extent, int) else f"the size {extent}"
    return _check(positions, extent, f"{what} is out of range for {size}. Check the inputs that it comes from.")


def within(positions: Value, extent: Size) -> Value:
    """Negative positions count from the end, and any that are out of range fail the run."""
    return checked(from_end(positions, extent), extent)


def require(condition: Value, message: str) -> None:
    """Fail the run unless all of a bool tensor is true."""
    if condition.array is not None:
        if condition.array.all():
            return
        if not core.scope().may_be_skipped:
            raise ModelError(message)
    failed = reductions.largest(op.cast(op.differ(condition, True), DType.INT32), range(condition.rank))
    # The largest of no elements is negative.
    core.perform(control.Keep(()), [_check(op.maximum(failed, 0), 1, message)])


def _check(positions: Value, extent: Size, message: str) -> Value:
    if sizes.high(extent) > positions.dtype.highest:
        positions = op.cast(positions, DType.INT64)
    primitive = primitives.CheckIndex(message=f"at layer {core.layer_name()!r}: {message}")
    limit = views.align(op.size_like(extent, positions), positions.shape)
    return Value(primitive, (positions, limit), positions.dtype, positions.shape, core.layers())


def scatter(
    target: Value,
    index: Sequence[Size | Value],
    updates: Value,
    function: Function | None = None,
    colliding: Sequence[int] = (),
) -> Value:
    """`target` with `updates` put at `index`, which is over the updates' axes, as for `views.gather`.

    With a function they are combined with what is there, and may collide along the dimensions `colliding`.
    """
    if updates.dtype != target.dtype:
        raise ModelError(f"updates of {updates.dtype} can't go into {target.dtype}")
    if 0 in updates.shape or 0 in target.shape:
        return target
    if function is not None and target.dtype is DType.BOOL:
        function = Function.OR if function in (Function.ADD, Function.MAXIMUM) else Function.AND
    plain, lookups = views.with_lookups(index, target.shape, updates.shape)
    primitive = primitives.Scatter(plain, (), tuple(lookups), function, tuple(colliding) if function else ())
    return core.make(primitive, [updates, *lookups.values(), target], target.dtype, target.shape)


def scatter_inside(target: Value, axis: int, places: Value, updates: Value) -> Value:
    """Along one axis. Updates whose places are out of range are dropped, so a run that fails spoils no cache."""
    if 0 in updates.shape or updates.dtype != target.dtype:
        return scatter(target, updates.axes, updates)
    shifted = sizes.Axis("lookup0", target.shape[axis] + 2)
    inside = shifted - 1, target.shape[axis] - shifted
    primitive = primitives.Scatter(views.replaced(updates.axes, axis, shifted - 1), inside, (shifted,))
    operands = [updates, views.align(op.add(places, 1), updates.shape), target]
    return core.make(primitive, operands, target.dtype, target.shape)


def permute(source: Value, places: Value, length: Size) -> Value:
    """Rows of `length` in which each element of `source` is at its place; together they must fill every one.

    `source` has the rows' dimensions, and then any others. An element whose place is `length` or more is dropped.
    """
    shape = (source.shape[0], length)
    (row, place), lookups = views.with_lookups((source.axes[0], places), (shape[0], length + 1), source.shape)
    primitive = primitives.Scatter((row, place), (length - 1 - place,), tuple(lookups))
    return core.make(primitive, [source, *lookups.values()], source.dtype, shape)


def search(table: Value, keys: Value) -> Value:
    """For each key, how many elements are less in a sorted row. The table's last dimension is that row."""
    shape = broadcast_shape(table.shape[:-1], keys.shape)
    operands = [views.align(table, (*shape, table.shape[-1])), views.align(keys, shape)]
    return core.make(primitives.Search(), operands, DType.INT32, shape)


def true_places(mask: Value) -> tuple[Value, Value]:
    """Where each row of [rows, length] is true, in order, and how many such places it has.

    The result is as wide as the most that any row has. Beyond its count, a row holds `length`.
    """
    ones = op.cast(mask, DType.INT32)
    counts = reductions.total(ones, [1])
    return first_places(ones, data_dependent_sizes.count(reductions.largest(counts, [0]), mask.shape[1])), counts


def flat_true_places(mask: Value, most: Size | None = None) -> Value:
    """Where the mask is true, as positions in its flattened form. The caller may know the `most` that there are."""
    ones = op.cast(views.unsqueeze(views.flatten(mask), [0]), DType.INT32)
    count = data_dependent_sizes.selected_count(reductions.total(ones, [1]), ones.shape[1] if most is None else most)
    return views.flatten(first_places(ones, count))


def first_places(ones: Value, count: Size) -> Value:
    """Where the first `count` ones are, in each row of zeros and ones."""
    ordinals = op.cast(op.add(core.positions((1, count), 1), 1), ones.dtype)
    return search(views.unsqueeze(reductions.scan(Function.ADD, ones, 1), [1]), ordinals)


def unravel(flat: Value, shape: Sequence[Size]) -> list[Value]:
    """For positions in a flattened tensor, their position along each of its dimensions."""
    index: list[Value] = []
    for extent in reversed(shape):
        rest = op.divide(flat, op.size_like(extent, flat))
        index.append(op.subtract(flat, op.multiply(rest, op.size_like(extent, flat))))
        flat = rest
    return index[::-1]
