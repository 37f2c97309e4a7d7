"""Giving each stored value a place in a buffer, so that concatenations and most copies cost nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.kernels import Buffer, Slot
from tensorkiln.passes import orders
from tensorkiln.passes.fusion import Group
from tensorkiln.passes.layout import Layout


@dataclass(frozen=True)
class Placement:
    """Where a value's elements are. Offsets and strides count elements."""

    buffer: Buffer
    order: orders.Order
    strides: sizes.Shape
    start: sizes.Size = 0

    def offset(self, index: Sequence[sizes.Size]) -> sizes.Size:
        steps = zip(index, self.strides, strict=True)
        return sizes.recombine(sizes.total((self.start, *(position * stride for position, stride in steps))))


def place(layout: Layout, groups: Sequence[Group]) -> tuple[list[Group], dict[Value, Placement]]:
    """The groups that still need a kernel, and the place of every stored value, input and constant."""
    placements = {
        value: _own_buffer(value, layout, name, is_output=True) for name, value in layout.graph.outputs.items()
    }
    for value in layout.graph.values():
        if isinstance(value.primitive, primitives.Input):
            placements[value] = _own_buffer(value, layout, value.primitive.name)
        elif value.array is not None:
            placements[value] = _own_buffer(value, layout)
    roots = {group.root for group in groups}
    kernels: list[Group] = []
    # Users come first, so that a place is known before the values that could be written straight into it.
    for group in reversed(groups):
        root = group.root
        if root not in placements:
            placements[root] = _own_buffer(root, layout)
        placement = placements[root]
        if isinstance(root.primitive, primitives.Concat) and all(map(_is_copy, root.operands)):
            start = placement.start
            for part in root.operands:
                placements[part] = dataclasses.replace(placement, start=start)
                start += part.shape[root.primitive.axis] * placement.strides[root.primitive.axis]
        elif (
            _is_copy(root)
            and (source := root.operands[0]) in roots
            and _can_move(source, placement, layout, placements)
        ):
            placements[source] = placement
        elif 0 not in root.shape:
            kernels.append(group)
    return kernels[::-1], placements


def _is_copy(value: Value) -> bool:
    return isinstance(value.primitive, primitives.Copy)


def _can_move(source: Value, target: Placement, layout: Layout, placements: dict[Value, Placement]) -> bool:
    """Whether `source` can be stored at `target` in the first place, with its readers none the worse."""
    if source in placements or layout.types[source] is not target.buffer.slot.dtype:
        return False
    order = orders.significant(layout.orders[source], source.shape)
    if order != orders.significant(target.order, source.shape):
        return False
    # Anchors were promised dense runs, which a slice of a concatenation may break up.
    dense = target.strides == orders.strides_of(source.shape, target.order)
    viewed = any(view.operands[0] is source and not _keeps_dimensions(view) for view in layout.operand_views)
    return dense or not order or (target.strides[order[-1]] == 1 and not viewed)


def _keeps_dimensions(view: Value) -> bool:
    assert isinstance(view.primitive, primitives.Reindex)
    return not any(map(sizes.division_count, view.primitive.index))


def _own_buffer(value: Value, layout: Layout, name: str | None = None, *, is_output: bool = False) -> Placement:
    order = layout.orders[value]
    slot = Slot(layout.types[value], tuple(value.shape[axis] for axis in order), constant=value.array is not None)
    contents = None if value.array is None else value.array.transpose(order)
    return Placement(Buffer(slot, name, is_output, contents), order, orders.strides_of(value.shape, order))
