"""Memory orders. An order lists a tensor's dimensions from the outermost to the innermost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value

Order: TypeAlias = tuple[int, ...]


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def with_innermost(rank: int, axis: int) -> Order:
    return (*(other for other in range(rank) if other != axis), axis)


def significant(order: Order, shape: sizes.Shape) -> Order:
    """The part of an order that affects addresses."""
    return tuple(axis for axis in order if shape[axis] != 1)


def strides_of(shape: sizes.Shape, order: Order) -> sizes.Shape:
    dense = sizes.row_major_strides([shape[axis] for axis in order])
    return tuple(dense[order.index(axis)] for axis in range(len(shape)))


def natural_order(value: Value, orders: Mapping[Value, Order]) -> Order:
    """The order in which `value` is cheapest to write, given its operands'.

    Convolutions put channels last, and attention puts a query's heads side by side, as they are about to be joined.
    """
    match value.primitive:
        case primitives.Convolution():
            return with_innermost(value.rank, 1)
        case primitives.Attention() if value.rank > 3:
            return (0, value.rank - 2, *range(1, value.rank - 2), value.rank - 1)
        case primitives.Reindex() as reindex:
            return _order_through(value, reindex, orders[value.operands[0]])
        case primitives.Reduce() | primitives.Scan():
            return orders[value.operands[0]]
        case primitives.Concat(axis) if axis == value.rank - 1 and value.shape[axis] == len(value.operands):
            # Stacking along a new last dimension interleaves the parts.
            return (*(own for own in _prevailing_order(value, value.operands, orders) if own != axis), axis)
        case primitives.Elementwise() | primitives.Concat() | primitives.Copy():
            return _prevailing_order(value, value.operands, orders)
    return row_major(value.rank)


def _prevailing_order(value: Value, operands: Sequence[Value], orders: Mapping[Value, Order]) -> Order:
    """That of the operand with the most dimensions; a deliberate order wins over the default one."""

    def merit(operand: Value) -> tuple[bool, int, bool]:
        order = orders[operand]
        return operand.array is None, len(significant(order, operand.shape)), order != row_major(value.rank)

    return orders[max(operands, key=merit)]


def _order_through(value: Value, reindex: primitives.Reindex, source_order: Order) -> Order:
    """Each dimension goes where the outermost source dimension that it moves along is."""
    depths: dict[int, int] = {}
    for depth, source_axis in enumerate(source_order):
        moving = sizes.variables(reindex.index[source_axis])
        looked_up = [item for lookup, item in zip(reindex.lookups, value.operands[1:], strict=True) if lookup in moving]
        for place, axis in enumerate(value.axes):
            if axis in moving or any(positions.shape[place] != 1 for positions in looked_up):
                depths.setdefault(place, depth)
    if value.rank == len(source_order):
        # A dimension that is stretched from size 1 stays where that one was.
        for place in range(value.rank):
            depths.setdefault(place, source_order.index(place))
    return tuple(sorted(range(value.rank), key=lambda place: depths.get(place, -1)))
