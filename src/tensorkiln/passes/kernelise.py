"""Turning each fused group into a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.ir import primitives, scalars, sizes
from tensorkiln.ir.graph import Value, axes_of, binding
from tensorkiln.ir.kernels import Buffer, Call, Contraction, Kernel, LoopKernel, Slot, contiguous_tail, joined
from tensorkiln.ir.scalars import Load, Store, Substitution
from tensorkiln.ir.sizes import Atom, Axis, Shape, Size
from tensorkiln.passes.fusion import Group
from tensorkiln.passes.inlining import Inliner
from tensorkiln.passes.layout import Layout, trace_views
from tensorkiln.passes.placement import Placement


def kernelise(groups: Sequence[Group], placements: Mapping[Value, Placement], layout: Layout) -> list[Call]:
    calls: list[Call] = []
    for group in groups:
        inliner = Inliner(group.root, placements, layout.orders)
        if group.leader is not None and isinstance(group.leader.primitive, primitives.Anchor):
            kernel: Kernel = _contraction(group, group.leader, inliner)
        else:
            kernel = _loops(group, inliner, placements[group.root], layout)
        result = f"{kernel.store.value.dtype}{sizes.show(group.root.shape)}"
        calls.append(Call(kernel, tuple(inliner.buffers), tuple(inliner.layers), _kind(group), result))
    return calls


def _kind(group: Group) -> str:
    return "map" if group.leader is None else type(group.leader.primitive).__name__.lower()


def _slots(inliner: Inliner) -> tuple[Slot, ...]:
    return tuple(buffer.slot for buffer in inliner.buffers)


def _store(group: Group, index: Shape, inliner: Inliner) -> Store:
    """The store of the root's element that follows from the leader's element at `index`."""
    conditions: list[Size] = []
    for view in group.views:
        assert isinstance(view.primitive, primitives.Reindex)
        assert view.primitive.inverse is not None
        inliner.source_indices[view] = index
        values = binding(view.operands[0].axes, index)
        index = tuple(sizes.recombine(sizes.substitute(position, values)) for position in view.primitive.inverse)
        if view.primitive.crops:
            for position, extent in zip(index, view.shape, strict=True):
                conditions += [position, extent - 1 - position]
    value = inliner.element(group.root, index, scalars.unproved(conditions))
    address = inliner.load(group.root, index, conditions)
    return Store(address.buffer, address.offset, scalars.cast(value, address.dtype), address.conditions)


def _loops(group: Group, inliner: Inliner, placement: Placement, layout: Layout) -> LoopKernel:
    # Up to its first view, an epilogue has the leader's shape, or else that of what the leader reduces.
    looped = group.views[0].operands[0] if group.views else group.root
    index = axes_of(looped.shape, "a")
    store = _store(group, index, inliner)
    order = placement.order
    reduced: tuple[int, ...] = ()
    if group.leader is not None and isinstance(group.leader.primitive, primitives.Reduce):
        order, reduced = layout.orders[group.leader], group.leader.primitive.axes
    axes = [(place, axis) for place in order if isinstance(axis := index[place], Axis)]
    outer = tuple(axis for place, axis in axes if place not in reduced)
    return LoopKernel(_slots(inliner), store, outer, tuple(axis for place, axis in axes if place in reduced))


@dataclass(frozen=True)
class _Product:
    """An anchor as a sum of products: its axes by role, and the elements that they pick."""

    batch: Shape
    rows: Shape
    columns: Size
    depth: Shape
    result_index: Shape
    left_index: Shape
    right_index: Shape
    weights: Array | None
    """A constant right operand, ordered as [*batch, columns, *depth]."""


def _convolution_product(anchor: Value, convolution: primitives.Convolution) -> _Product:
    weights = anchor.operands[1]
    maps, channels, *window = weights.shape
    group_maps = sizes.floor_divide(maps, convolution.groups)
    group, column = axes_of((convolution.groups, group_maps), "c")
    image, *places = axes_of((anchor.shape[0], *anchor.shape[2:]), "p")
    *taps, channel = axes_of((*window, channels), "d")
    steps = zip(places, convolution.strides, taps, convolution.dilations, strict=True)
    pixel = [place * stride + tap * dilation for place, stride, tap, dilation in steps]
    own_map = group * group_maps + column
    return _Product(
        batch=(group,),
        rows=(image, *places),
        columns=column,
        depth=(*taps, channel),
        result_index=(image, own_map, *places),
        left_index=(image, group * channels + channel, *pixel),
        right_index=(own_map, channel, *taps),
        weights=None if weights.array is None else np.moveaxis(weights.array, 1, -1),
    )


def _matmul_product(anchor: Value) -> _Product:
    left, right = anchor.operands
    index = axes_of(anchor.shape, "p")
    *outer, row, column = index
    (depth,) = axes_of(left.shape[-1:], "d")

    def within(operand: Value) -> Shape:
        return tuple(0 if extent == 1 else axis for axis, extent in zip(outer, operand.shape, strict=False))

    # Batch dimensions that share the right operand are just more rows.
    shared = [axis for axis in outer if axis not in within(right)]
    return _Product(
        batch=within(right),
        rows=(*shared, row),
        columns=column,
        depth=(depth,),
        result_index=index,
        left_index=(*within(left), row, depth),
        right_index=(*within(right), depth, column),
        weights=None if right.array is None else np.swapaxes(right.array, -1, -2),
    )


def _contraction(group: Group, anchor: Value, inliner: Inliner) -> Contraction:
    primitive = anchor.primitive
    assert isinstance(primitive, primitives.Anchor)
    product = (
        _convolution_product(anchor, primitive)
        if isinstance(primitive, primitives.Convolution)
        else _matmul_product(anchor)
    )
    left = _operand_load(anchor.operands[0], product.left_index, inliner)
    depth = [axis for axis in product.depth if isinstance(axis, Axis)]
    split = len(depth) - _run_length(depth, left)
    roles = {
        "batch": product.batch,
        "m": product.rows,
        "n": [product.columns],
        "tap": depth[:split],
        "k": depth[split:],
    }
    axes: list[Axis] = []
    values: dict[Atom, Size] = {}
    for name, parts in roles.items():
        axis, recovered = joined(name, parts)
        axes.append(axis)
        values |= recovered
    batch, m, n, tap, k = axes
    rename = Substitution(values)
    if product.weights is None:
        right = rename.load(_operand_load(anchor.operands[1], product.right_index, inliner))
    else:
        slot = Slot(primitive.arithmetic.operands, (batch.extent, n.extent, tap.extent, k.extent), constant=True)
        index = [0 if axis.extent == 1 else axis for axis in (batch, n, tap, k)]
        right = Load(
            slot.dtype, inliner.slot(Buffer(slot, contents=product.weights)), sizes.flatten_index(index, slot.shape)
        )
    inliner.credit(anchor)
    store = rename.store(_store(group, product.result_index, inliner))
    has_weights = product.weights is not None
    return Contraction(
        _slots(inliner), store, batch, m, n, tap, k, rename.load(left), right, primitive.arithmetic, has_weights
    )


def _operand_load(operand: Value, index: Shape, inliner: Inliner) -> Load:
    traced = trace_views(operand, index)
    inliner.credit(*(view for view in reversed(traced.views) if view.layers != traced.base.layers))
    return inliner.load(traced.base, traced.index, traced.conditions)


def _run_length(depth: Sequence[Axis], left: Load) -> int:
    """How many of the last depth axes make one evenly spaced run that no condition interrupts."""
    masked = {variable for condition in left.conditions for variable in sizes.variables(condition)}
    free = next((count for count, axis in enumerate(reversed(depth)) if axis in masked), len(depth))
    if free == 0 or sizes.stride_along(left.offset, depth[-1]) is None:
        return 0
    return contiguous_tail(depth[len(depth) - free :], [Load(left.dtype, left.buffer, left.offset)])
