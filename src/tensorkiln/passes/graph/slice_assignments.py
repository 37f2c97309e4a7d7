"""Assignments to slices, such as `x[..., :2] = y`, which exporters write as scatters at a grid of positions."""

from __future__ import annotations

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index_formulas import known_lookups
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.sizes import Axis, Size
from tensorkiln.passes.graph.rewriting import RewriteContext

_SMALLEST_SHARE = 1 / 16
"""Of the target. A smaller slice is better changed in place."""


def scatter_as_selection(value: Value, _: RewriteContext) -> Value | None:
    """Each element is the update's or the target's, by its position, so the work fuses with its neighbours. Exact."""
    scatter = value.primitive
    if not isinstance(scatter, primitives.Scatter) or scatter.conditions or scatter.function:
        return None
    updates, *positions, target = value.operands
    count, whole = (sizes.typical(sizes.product(own.shape)) for own in (updates, value))
    if count < _SMALLEST_SHARE * whole or (known := known_lookups(scatter.lookups, positions, updates.axes)) is None:
        return None
    sources, inside = dict[Size, Size]({0: 0}), list[Size]()
    for place, index in zip(value.axes, scatter.index, strict=True):
        position = sizes.substitute(index, known)
        axis = next((own for own in sizes.variables(position) if isinstance(own, Axis)), None)
        step = sizes.stride_along(position, axis) if axis else 1
        if not isinstance(step, int) or step < 1 or axis in sources:
            return None
        if sizes.variables(start := position - step * (axis or 0)):
            return None
        offset, extent = place - start, axis.extent if axis else 1
        sources |= {axis: offset // step} if axis else {}
        inside += [offset, step * (extent - 1) - offset, -(offset % step)]
    if not sources.keys() >= set(updates.axes):
        return None
    spread = views.reindex(updates, value.shape, [sources[axis] for axis in updates.axes], conditions=inside)
    if not (conditions := tuple(dict.fromkeys(own for own in inside if not sizes.is_nonnegative(own)))):
        return spread
    moving = frozenset().union(*map(sizes.variables, conditions))
    shape = tuple(extent if axis in moving else 1 for axis, extent in zip(value.axes, value.shape, strict=True))
    is_updated = Value(primitives.Reindex((), conditions), (core.constant(True),), DType.BOOL, shape, value.layers)
    return op.where(is_updated, spread, target)
