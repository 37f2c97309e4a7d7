"""Giving each stored value a place in a buffer, so that concatenations and most copies cost nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.kernels import Slot
from tensorkiln.ir.steps import STATE, Buffer
from tensorkiln.passes.lowering import orders
from tensorkiln.passes.lowering.fusion import Group
from tensorkiln.passes.lowering.in_place import state_of
from tensorkiln.passes.lowering.layout import Layout, has_target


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


@dataclass(frozen=True)
class Stack:
    """An output of a loop's body is one slice of a buffer with `length` of them."""

    counter: sizes.Size
    length: sizes.Size


@dataclass(frozen=True)
class Placed:
    groups: list[Group]
    """Those that still need a step."""
    placements: dict[Value, Placement]
    """Of every stored value, input and constant."""
    results: dict[Value, list[Buffer]]
    """Of each control."""


def place(layout: Layout, groups: Sequence[Group], stacks: Mapping[str, Stack]) -> Placed:
    graph, users = layout.graph, layout.graph.users()
    placements = {value: dense(Buffer(Slot(value.dtype, value.shape)), value) for value in graph.inputs.values()}
    for name, value in graph.outputs.items():
        shape = (stacks[name].length, *value.shape) if name in stacks else value.shape
        start = stacks[name].counter * sizes.product(value.shape) if name in stacks else 0
        placements[value] = dense(Buffer(Slot(value.dtype, shape)), value, start)
    placements |= _state_placements(layout)
    results: dict[Value, list[Buffer]] = {}
    for value in users:
        if isinstance(value.primitive, control.Control):
            results[value] = [Buffer(Slot(*result)) for result in value.primitive.results]
            carried = value.operands[: value.primitive.carried] if isinstance(value.primitive, control.Loop) else ()
            placements |= {copy: dense(buffer, copy) for copy, buffer in zip(carried, results[value], strict=False)}
        elif isinstance(value.primitive, control.Result):
            placements[value] = dense(results[value.operands[0]][value.primitive.place], value)
        elif isinstance(value.primitive, primitives.State):
            placements[value] = dense(STATE, value)
        elif value.array is not None:
            placements[value] = _own_buffer(value, layout)
    states = {tensor.output for tensor in state_of(graph)}
    written = {
        output.operands[0]: output
        for name, output in graph.outputs.items()
        if name not in stacks and name not in states and _copies_a_result(output)
    }
    for source, output in written.items():
        assert isinstance(source.primitive, control.Result)
        results[source.operands[0]][source.primitive.place] = placements[output].buffer
        placements[source] = placements[output]
    roots = {group.root for group in groups}
    regrouped = {view.operands[0] for view in layout.operand_views if not _keeps_dimensions(view)}
    kept: list[Group] = []
    changing: set[Buffer] = set()
    """Those that are changed in place, and so can't hold a value that has other users."""
    # Users come first, so that a place is known before the values that could be written straight into it.
    for group in reversed(groups):
        root = group.root
        if root not in placements:
            placements[root] = _own_buffer(root, layout)
        placement = placements[root]
        if root in layout.overwritten:
            changing.add(placement.buffer)
        if isinstance(root.primitive, primitives.Update) and has_target(root):
            placements[root.operands[-1]] = placement
        if isinstance(root.primitive, primitives.Concat) and _is_assembled(root):
            start = placement.start
            for part in root.operands:
                placements[part] = dataclasses.replace(placement, start=start)
                start += part.shape[root.primitive.axis] * placement.strides[root.primitive.axis]
        elif _is_there(root, placements, layout):
            continue
        elif (
            _is_copy(root)
            and (source := root.operands[0]) in roots
            and source not in placements
            and (placement.buffer not in changing or len(users[source]) == 1)
            and _is_known_in_time(placement, source, layout)
            and (
                (_is_assembled(source) and len(users[source]) == 1)
                or _suits_readers(placement, source, layout, is_regrouped=source in regrouped)
            )
        ):
            placements[source] = placement
        elif 0 not in root.shape and root not in written.values() and not isinstance(root.primitive, control.Result):
            kept.append(group)
    return Placed(kept[::-1], placements, results)


def _state_placements(layout: Layout) -> dict[Value, Placement]:
    """An output that is not made in place gets a buffer like its state's."""
    graph, placements = layout.graph, dict[Value, Placement]()
    for tensor in state_of(graph):
        old, new = (
            Placement(
                Buffer(Slot(tensor.dtype, tensor.extents)),
                orders.row_major(len(tensor.extents)),
                sizes.row_major_strides(tensor.extents),
            )
            for _ in range(2)
        )
        placements |= {value: old for value, own in layout.in_state.items() if own is tensor}
        output = graph.outputs[tensor.output]
        placements[graph.inputs[tensor.input]] = old
        placements[output] = old if layout.in_state.get(output.operands[0]) is tensor else new
    return placements


def _is_there(value: Value, placements: Mapping[Value, Placement], layout: Layout) -> bool:
    """Whether it is a copy or a view of state that would go where that state lies already."""
    is_move = isinstance(value.primitive, primitives.Copy | primitives.Reindex)
    return is_move and value.operands[0] in layout.in_state and placements[value.operands[0]] == placements[value]


def _is_copy(value: Value) -> bool:
    return isinstance(value.primitive, primitives.Copy)


def _is_assembled(value: Value) -> bool:
    """Whether it is a concatenation whose parts each store themselves, in whatever order and type it is given."""
    return isinstance(value.primitive, primitives.Concat) and all(map(_is_copy, value.operands))


def _copies_a_result(output: Value) -> bool:
    """Whether it copies what a plugin or a branch writes, which could be written to the output in the first place."""
    if not _is_copy(output):
        return False
    source = output.operands[0]
    writers = control.Plugin | control.Conditional
    return isinstance(source.primitive, control.Result) and isinstance(source.operands[0].primitive, writers)


def _is_known_in_time(target: Placement, source: Value, layout: Layout) -> bool:
    """A size that is read from data may not be known yet when the source is computed."""
    late = sizes.unknowns(target.start, *target.strides) - sizes.unknowns(*source.shape)
    return not late or not any(late.intersection(control.of(effect).defines) for effect in layout.graph.effects)


def _suits_readers(target: Placement, source: Value, layout: Layout, *, is_regrouped: bool) -> bool:
    """Whether `source` can be stored at `target` in the first place, with its readers none the worse."""
    if layout.types[source] is not target.buffer.slot.dtype:
        return False
    order = orders.significant(layout.orders[source], source.shape)
    if order != orders.significant(target.order, source.shape):
        return False
    # Anchors were promised dense runs, which a slice of a concatenation may break up.
    is_dense = target.strides == orders.strides_of(source.shape, target.order)
    return is_dense or not order or (target.strides[order[-1]] == 1 and not is_regrouped)


def _keeps_dimensions(view: Value) -> bool:
    assert isinstance(view.primitive, primitives.Reindex)
    return not any(map(sizes.division_count, view.primitive.index))


def dense(buffer: Buffer, value: Value, start: sizes.Size = 0) -> Placement:
    return Placement(buffer, orders.row_major(value.rank), sizes.row_major_strides(value.shape), start)


def _own_buffer(value: Value, layout: Layout) -> Placement:
    order = layout.orders[value]
    slot = Slot(layout.types[value], tuple(value.shape[axis] for axis in order), constant=value.array is not None)
    contents = None if value.array is None else value.array.transpose(order)
    return Placement(Buffer(slot, contents), order, orders.strides_of(value.shape, order))
