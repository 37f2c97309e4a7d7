"""Concat elimination: producers write straight into a concatenation, but each can write into only one."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Graph, Value, ordered
from tensorkiln.ir.ops import core, views
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.target_info import TargetInfo

_LONGEST_TRACED_EPILOGUE = 24


def arrange_concatenations(graph: Graph, target_info: TargetInfo) -> Graph:
    return rewrite(
        rewrite(graph, (normalise_together, join_slices, work_on_parts), target_info), (_Runs().reuse,), target_info
    )


def join_slices(value: Value, _: RewriteContext) -> Value | None:
    """Neighbouring slices of one tensor, put side by side again, are a longer slice or the tensor itself. Exact."""
    if not isinstance(value.primitive, primitives.Concat):
        return None
    axis, parts = value.primitive.axis, list(value.operands[:1])
    for part in value.operands[1:]:
        (source, start), count = _as_slice(parts[-1], axis), parts[-1].shape[axis]
        if _as_slice(part, axis) == (source, start + count):
            parts[-1] = views.narrow(source, axis, start, count + part.shape[axis])
        else:
            parts.append(part)
    return _with_parts(value, parts)


def _as_slice(part: Value, axis: int) -> tuple[Value, sizes.Size]:
    """The tensor that it is a run of along `axis`, and where that starts."""
    view = part.primitive
    if isinstance(view, primitives.Reindex) and not view.conditions and part.operands[0].rank == part.rank:
        source, start = part.operands[0], view.index[axis] - part.axes[axis]
        is_whole = part.shape == views.replaced(source.shape, axis, part.shape[axis])
        if is_whole and not sizes.variables(start) and part.axes == views.replaced(view.index, axis, part.axes[axis]):
            return source, start
    return part, 0


def work_on_parts(value: Value, context: RewriteContext) -> Value | None:
    """Elementwise work on a concatenation of anchors' results is done on each, where it joins the epilogue. Exact."""
    computed = [operand for operand in value.operands if operand.array is None]
    if not isinstance(value.primitive, primitives.Elementwise) or len(computed) != 1:
        return None
    (concat,) = computed
    if not isinstance(concat.primitive, primitives.Concat) or (concat.dtype, concat.shape) != (
        value.dtype,
        value.shape,
    ):
        return None
    parts = [part for part in concat.operands if not _is_constant(part)]
    if not parts or not all(map(context.is_exclusive, (concat, *parts))) or not all(map(_follows_anchor, parts)):
        return None
    axis = concat.primitive.axis

    def worked(part: Value, start: sizes.Size) -> Value:
        def share(constant: Value) -> Value:
            return constant if constant.shape[axis] == 1 else views.narrow(constant, axis, start, part.shape[axis])

        operands = [part if operand is concat else share(operand) for operand in value.operands]
        return core.make(value.primitive, operands, value.dtype, part.shape)

    starts = itertools.accumulate((part.shape[axis] for part in concat.operands), initial=0)
    return concat.with_operands(list(map(worked, concat.operands, starts)))


def normalise_together(value: Value, context: RewriteContext) -> Value | None:
    """Two parts that are normalised alike are joined first, as a diffusion transformer's text and image queries are.

    Then one kernel does both norms and what follows them, such as a rotary embedding. Exact.
    """
    if not isinstance(concat := value.primitive, primitives.Concat) or len(value.operands) != 2:
        return None
    axis, work = concat.axis, {own for part in value.operands for own in _private_row_work(part, context)}
    if axis == value.rank - 1 or any(part.shape[axis] == 1 for part in value.operands):
        return None

    def form(part: Value) -> object:
        return part.primitive, [(own.dtype, views.replaced(own.shape, axis, 1)) for own in (part, *part.operands)]

    @functools.cache
    def joined(one: Value, other: Value) -> Value:
        shape = views.replaced(one.shape, axis, value.shape[axis])
        if not work.issuperset((one, other)) or form(one) != form(other):
            return Value(concat, (one, other), one.dtype, shape, value.layers)
        operands = []
        for left, right in zip(one.operands, other.operands, strict=True):
            if 1 not in (left.shape[axis], right.shape[axis]):
                operands.append(joined(left, right))
            elif left is right:
                operands.append(left)
            else:
                operands.append(joined(views.expand(left, one.shape), views.expand(right, other.shape)))
        return Value(one.primitive, tuple(operands), one.dtype, shape, one.layers + other.layers)

    result = joined(*value.operands)
    made = ordered([result], stop=lambda own: own.serial < value.serial)
    return result if any(isinstance(own.primitive, primitives.Reduce) for own in made) else None


def _private_row_work(part: Value, context: RewriteContext) -> set[Value]:
    """The elementwise work and reductions along rows that make it, as far back as nothing else uses them."""
    uses, pending, work = collections.Counter([part]), [part], set[Value]()
    while pending and len(work) < _LONGEST_TRACED_EPILOGUE:
        step = (value := pending.pop()).primitive
        is_along_rows = isinstance(step, primitives.Reduce) and step.axes == (value.rank - 1,)
        is_row_work = value.dtype.is_float and (is_along_rows or isinstance(step, primitives.Elementwise))
        if is_row_work and uses[value] >= context.uses(value):
            operands = () if value in work else dict.fromkeys(value.operands)
            uses.update(list(operands))
            pending += operands
            work.add(value)
    return work


def _is_constant(value: Value) -> bool:
    """Or one that is repeated, such as a class token for each image."""
    while isinstance(value.primitive, primitives.Reindex):
        value = value.operands[0]
    return value.array is not None


def _follows_anchor(value: Value) -> bool:
    for _ in range(_LONGEST_TRACED_EPILOGUE):
        step = value.primitive
        if isinstance(step, primitives.Elementwise) or (isinstance(step, primitives.Reindex) and step.inverse):
            value = next((operand for operand in value.operands if operand.array is None), value)
    return isinstance(value.primitive, primitives.Anchor)


@dataclass
class _Runs:
    """A trie of the concatenations so far, by their axis and their parts."""

    whole: Value | None = None
    longer: dict[tuple[int, Value], _Runs] = field(default_factory=dict)

    def reuse(self, value: Value, _: RewriteContext) -> Value | None:
        """Parts that an earlier concatenation has put together are that one, which can then lie in this one. Exact."""
        if not isinstance(value.primitive, primitives.Concat):
            return None
        axis, parts, done = value.primitive.axis, list[Value](), 0
        while done < len(value.operands):
            part, done = self._longest(axis, value.operands, done)
            parts.append(part)
        node = self
        for part in value.operands:
            node = node.longer.setdefault((axis, part), _Runs())
        node.whole = _with_parts(value, parts)
        return node.whole

    def _longest(self, axis: int, parts: Sequence[Value], start: int) -> tuple[Value, int]:
        """The value that holds the most parts from `start` on, and where those end."""
        node, found = self, (parts[start], start + 1)
        for place in range(start, len(parts)):
            if (axis, parts[place]) not in node.longer:
                break
            node = node.longer[axis, parts[place]]
            if node.whole is not None:
                found = node.whole, place + 1
        return found


def _with_parts(concat: Value, parts: Sequence[Value]) -> Value:
    if len(parts) == len(concat.operands):
        return concat
    return parts[0] if len(parts) == 1 else dataclasses.replace(concat, operands=tuple(parts))
