"""Following a norm's epilogue through work that moves elements within its rows, as a rotary embedding does.

The norm's kernel has the whole row, so it computes again whichever of its results an element needs.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value, binding
from tensorkiln.ir.ops.views import broadcast_index, replaced
from tensorkiln.ir.sizes import Axis, Shape

_MOST_STEPS = 32
_MOST_PLACES = 4
"""From which an element may take the norm's results."""


def through_shuffles(
    epilogue: Sequence[Value],
    users: Mapping[Value, Sequence[Value]],
    places: Mapping[Value, int],
    stored: Container[Value],
    taken: Container[Value],
) -> tuple[list[Value], int] | None:
    """A reduction's longer epilogue, if there is one, and the dimension of its last value that the rows lie along."""
    members, frontier, found = list(epilogue), set[Value](), None
    while members[-1] not in stored and len(members) < len(epilogue) + _MOST_STEPS:
        frontier.update(users[members[-1]])
        value = min(frontier, key=places.__getitem__, default=None)
        if value is None or value in taken or not _may_shuffle(value):
            break
        frontier.remove(value)
        members.append(value)
        is_end = not frontier and not isinstance(value.primitive, primitives.Concat)
        if is_end and (row := _row_of(members)) is not None:
            found = list(members), row
    return found


def _may_shuffle(value: Value) -> bool:
    if isinstance(view := value.primitive, primitives.Reindex):
        return not view.lookups and not view.conditions
    return isinstance(value.primitive, primitives.Elementwise | primitives.Concat | primitives.Copy)


def _row_of(members: Sequence[Value]) -> int | None:
    """The one dimension of the last along which the leader's element stays the same, if it has each row once."""
    leader, last = members[0], members[-1]
    asked: dict[Value, set[Shape]] = {member: set() for member in members} | {last: {last.axes}}
    for member in reversed(members[1:]):
        if len(asked[member]) > _MOST_PLACES:
            return None
        for operand, index in (pair for own in asked[member] for pair in _sources(member, own)):
            asked.get(operand, set()).add(index)
    if len(asked[leader]) != 1 or sizes.product(last.shape) != sizes.product(leader.operands[0].shape):
        return None
    (index,) = asked[leader]
    free = [place for place, axis in enumerate(last.axes) if isinstance(axis, Axis) and axis not in index]
    is_whole = all(position in (0, *last.axes) for position in index)
    return free[0] if len(free) == 1 and is_whole else None


def _sources(value: Value, index: Shape) -> Iterator[tuple[Value, Shape]]:
    match value.primitive:
        case primitives.Reindex(positions):
            moved = (sizes.recombine(sizes.substitute(own, binding(value.axes, index))) for own in positions)
            yield value.operands[0], tuple(moved)
        case primitives.Concat(axis):
            for part in value.operands:
                yield part, broadcast_index(part.shape, index)
                index = replaced(index, axis, index[axis] - part.shape[axis])
        case primitives.Reduce(axes=axes):
            running = value.operands[0].axes
            yield value.operands[0], tuple(running[at] if at in axes else own for at, own in enumerate(index))
        case _:
            yield from ((operand, broadcast_index(operand.shape, index)) for operand in value.operands)
