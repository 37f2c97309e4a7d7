"""Finding the state that a run changes where it lies: by appending to it, or by scattering into it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Graph, ModelGraph, Value
from tensorkiln.ir.state import StateTensor


def state_of(graph: Graph) -> tuple[StateTensor, ...]:
    return graph.state.tensors if isinstance(graph, ModelGraph) else ()


def values_in_state(graph: Graph) -> dict[Value, StateTensor]:
    """Each state's input and, if all the steps from that to its output can be made in place, their results."""
    found: dict[Value, StateTensor] = {}
    users = graph.users() if state_of(graph) else {}
    for tensor in state_of(graph):
        old = graph.inputs[tensor.input]
        steps = _steps_back(graph.outputs[tensor.output], tensor)
        is_in_place = steps[-1] is old and _overwrites_nothing_needed(steps, users, graph)
        found |= dict.fromkeys(steps if is_in_place else [old], tensor)
    return found


def _steps_back(value: Value, tensor: StateTensor) -> list[Value]:
    match value.primitive:
        case primitives.Concat(axis) if axis == tensor.axis:
            return [value, *_steps_back(value.operands[0], tensor)]
        case primitives.Scatter(lookups=lookups) if len(value.operands) > 1 + len(lookups):
            return [value, *_steps_back(value.operands[-1], tensor)]
        case primitives.Reindex() as view if _leaves_as_it_is(value, view, tensor):
            return [value, *_steps_back(value.operands[0], tensor)]
    return [value]


def _leaves_as_it_is(value: Value, view: primitives.Reindex, tensor: StateTensor) -> bool:
    """Whether it only renames sizes, or pads the end with the zeros that are there already."""
    source, axis = value.operands[0], tensor.axis
    if view.index != value.axes or view.lookups:
        return False
    if view.inverse == source.axes and not view.crops and not view.conditions:
        return True
    return (
        axis is not None
        and tensor.is_cleared
        and (view.fill, view.conditions) == (0, (source.shape[axis] - 1 - value.axes[axis],))
        and all(old == new for at, (old, new) in enumerate(zip(source.shape, value.shape, strict=True)) if at != axis)
        and _is_at_least(value.shape[axis], source.shape[axis])
    )


def _is_at_least(size: sizes.Size, least: sizes.Size) -> bool:
    return (isinstance(size, sizes.Maximum) and least in (size.left, size.right)) or sizes.is_nonnegative(size - least)


def _overwrites_nothing_needed(steps: Sequence[Value], users: Mapping[Value, Sequence[Value]], graph: Graph) -> bool:
    """An append leaves what was there. What a scatter changes must have no other use, even as its updates."""
    last = next((at for at, own in enumerate(steps) if isinstance(own.primitive, primitives.Scatter)), len(steps))
    outputs = set(graph.outputs.values())
    return all(
        users[own] == [user] and user.operands.count(own) == 1 and own not in outputs
        for user, own in zip(steps[last:], steps[last + 1 :], strict=False)
    )
