"""ONNX's sequences and optionals, which exist only at build time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import lowers
from tensorkiln.ir import limits, primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, data_dependent_sizes, indexing, reductions, views
from tensorkiln.ir.ranges import value_range


def aggregate(
    elements: Sequence[Value], form: Literal["listed", "stacked", "ragged", "appended"] = "listed", axis: int = 0
) -> Value:
    return Value(
        primitives.Aggregate(form, axis), tuple(elements), elements[0].dtype if elements else DType.FLOAT32, ()
    )


def padded_stack(elements: Sequence[Value], axis: int, width: sizes.Size) -> list[Value]:
    """The operands of a ragged sequence."""
    stack = views.stack([views.resized(element, axis, width) for element in elements], 0)
    return [stack, core.size_vector([element.shape[axis] for element in elements])]


def _ragged_axis(sequence: Value) -> int | None:
    primitive = sequence.primitive
    return primitive.axis if isinstance(primitive, primitives.Aggregate) and primitive.form == "ragged" else None


def _elements(sequence: Value) -> list[Value]:
    if not isinstance(sequence.primitive, primitives.Aggregate):
        raise ModelError("it takes a sequence, not a tensor")
    if sequence.primitive.form != "listed":
        raise ModelError("it needs a sequence whose length is known at build time")
    return list(sequence.operands)


def _stack_of(sequence: Value) -> Value | None:
    return sequence.operands[0] if sequence.primitive == primitives.Aggregate("stacked") else None


def _place(position: Value | None, length: int, *, may_be_end: bool = False) -> int:
    place = length - 1 + may_be_end if position is None else core.known_integer(position, "the position")
    if not -length <= place < length + may_be_end:
        raise ModelError(f"position {place} is outside a sequence of {length}")
    return place


@lowers("Identity", sequences=True)
def lower_identity(data: Value) -> Value:
    return data


@lowers("SequenceEmpty")
def lower_sequence_empty(*, dtype: int = 1) -> Value:
    del dtype  # The first element decides.
    return aggregate([])


@lowers("SequenceConstruct")
def lower_sequence_construct(*elements: Value) -> Value:
    return aggregate(elements)


@lowers("SequenceLength", sequences=True)
def lower_sequence_length(sequence: Value) -> Value:
    stack = _stack_of(sequence) if _ragged_axis(sequence) is None else sequence.operands[0]
    return core.size_scalar(len(_elements(sequence)) if stack is None else stack.shape[0])


@lowers("SequenceAt", sequences=True)
def lower_sequence_at(sequence: Value, position: Value) -> Value:
    if (axis := _ragged_axis(sequence)) is not None:
        element, length = (lower_sequence_at(aggregate([own], "stacked"), position) for own in sequence.operands)
        return views.narrow(element, axis, 0, data_dependent_sizes.count(length, element.shape[axis]))
    stack = _stack_of(sequence)
    if stack is None:
        elements = _elements(sequence)
        if position.array is not None or len({element.shape for element in elements}) != 1:
            return elements[_place(position, len(elements))]
        stack = views.stack(elements, 0)
    return views.take(stack, indexing.within(views.reshape(position, ()), stack.shape[0]), 0)


@lowers("SequenceInsert", sequences=True)
def lower_sequence_insert(sequence: Value, element: Value, position: Value | None = None) -> Value:
    if sequence.primitive == primitives.Aggregate("appended") and position is None:
        return aggregate([*sequence.operands, element], "appended")
    elements = _elements(sequence)
    elements.insert(_place(position, len(elements), may_be_end=True), element)
    return aggregate(elements)


@lowers("SequenceErase", sequences=True)
def lower_sequence_erase(sequence: Value, position: Value | None = None) -> Value:
    elements = _elements(sequence)
    del elements[_place(position, len(elements))]
    return aggregate(elements)


@lowers("SplitToSequence")
def lower_split_to_sequence(data: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    axis = core.normalise_axis(axis, data.rank)
    lengths: Sequence[sizes.Size]
    if (stack := _even_parts(data, split, axis)) is not None:
        return aggregate([stack if keepdims or split is not None else views.squeeze(stack, [axis + 1])], "stacked")
    if split is not None and split.rank:
        lengths = data_dependent_sizes.extents(split, "the lengths")
        core.require_equal(sizes.total(lengths), data.shape[axis], "the parts add up to {left}, not {right}")
    else:
        (whole,) = core.static(data.shape[axis : axis + 1], "the dimension that is split into a sequence")
        share = 1 if split is None else core.known_integer(split, "the length")
        if share < 1:
            raise ModelError(f"a part can't have length {share}")
        limits.count_layers(whole // share)
        lengths = [min(share, whole - start) for start in range(0, whole, share)]
    starts = itertools.accumulate(lengths, initial=0)
    parts = [views.narrow(data, axis, start, length) for start, length in zip(starts, lengths, strict=False)]
    return aggregate(parts if keepdims or split is not None else [views.squeeze(part, [axis]) for part in parts])


def _even_parts(data: Value, split: Value | None, axis: int) -> Value | None:
    """The parts as a stack, if they have one length and their number is dynamic."""
    share, most = (1, 1) if split is None else value_range(split)
    is_listed = split is not None and split.rank > 0
    count = sizes.product(split.shape) if split and is_listed else data.shape[axis]
    if isinstance(count, int) or share != most or not (share >= 1 if is_listed else share == 1):
        return None
    core.require_equal(count * int(share), data.shape[axis], "the parts add up to {left}, not {right}")
    whole = views.relabel(data, views.replaced(data.shape, axis, count * int(share)))
    parts = views.reshape(whole, (*data.shape[:axis], count, int(share), *data.shape[axis + 1 :]))
    return views.move_axis(parts, axis, 0)


def _joined(stack: Value, lengths: Value, axis: int) -> Value:
    """A ragged sequence's elements end to end, without their padding."""
    rows = views.move_axis(stack, axis + 1, 1)
    is_real = op.less(core.positions(rows.shape[:2], 1), views.unsqueeze(lengths, [1]))
    rows = views.reshape(rows, (sizes.product(rows.shape[:2]), *rows.shape[2:]))
    return views.move_axis(views.take(rows, indexing.flat_true_places(is_real), 0), 0, axis)


@lowers("ConcatFromSequence", sequences=True)
def lower_concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if (ragged := _ragged_axis(sequence)) is not None:
        padded, lengths = sequence.operands
        if not new_axis and core.normalise_axis(axis, padded.rank - 1) == ragged:
            return _joined(padded, lengths, ragged)
        longest = reductions.largest(lengths, [0])
        indexing.require(op.equal(lengths, longest), f"the tensors that are joined differ in dimension {ragged}")
        common = data_dependent_sizes.count(longest, padded.shape[ragged + 1])
        sequence = aggregate([views.narrow(padded, ragged + 1, 0, common)], "stacked")
    if (stack := _stack_of(sequence)) is not None:
        axis = core.normalise_axis(axis, stack.rank - (not new_axis))
        moved = views.move_axis(stack, 0, axis)
        joined = (*moved.shape[:axis], sizes.product(moved.shape[axis : axis + 2]), *moved.shape[axis + 2 :])
        return moved if new_axis else views.reshape(moved, joined)
    if not (elements := _elements(sequence)):
        raise ModelError("the sequence is empty")
    return views.stack(elements, axis) if new_axis else views.concat(elements, axis)


@lowers("Optional", sequences=True)
def lower_optional(element: Value | None = None, *, type: Any = None) -> Value:
    """An optional that has an element is that element."""
    del type
    return Value(primitives.Aggregate("absent"), (), DType.BOOL, ()) if element is None else element


@lowers("OptionalHasElement", sequences=True)
def lower_optional_has_element(optional: Value | None = None) -> Value:
    return core.constant(optional is not None and optional.primitive != primitives.Aggregate("absent"))


@lowers("OptionalGetElement", sequences=True)
def lower_optional_get_element(optional: Value) -> Value:
    if optional.primitive == primitives.Aggregate("absent"):
        raise ModelError("the optional is empty")
    return optional
