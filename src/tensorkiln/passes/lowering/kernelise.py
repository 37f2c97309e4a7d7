"""Turning each fused group into a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.ir import primitives, scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import ModelGraph, Value, axes_of, binding
from tensorkiln.ir.kernels import (
    AttentionKernel,
    Contraction,
    Kernel,
    LoopKernel,
    PackedOperand,
    RowKernel,
    ScanKernel,
    Slot,
    SortKernel,
    SuppressionKernel,
    contiguous_tail,
    joined,
)
from tensorkiln.ir.ops.linear import convolution_source
from tensorkiln.ir.ops.packing import packed_source, under_views
from tensorkiln.ir.ops.views import broadcast_index, replaced
from tensorkiln.ir.scalars import Apply, Literal, Load, Scalar, Store, Substitution, Within
from tensorkiln.ir.sizes import Atom, Axis, Shape, Size
from tensorkiln.ir.steps import Buffer, BufferLocation, Call
from tensorkiln.passes.lowering.fusion import Group
from tensorkiln.passes.lowering.inlining import Inliner
from tensorkiln.passes.lowering.layout import Layout, trace_views
from tensorkiln.passes.lowering.placement import Placement

_EDGES = ((-1, 1), (0, 1), (1, -1), (0, -1))
"""The strides of a margin, along the queries and the keys, with which it bounds the keys and never falls."""


def kernelise(group: Group, placements: Mapping[Value, Placement], layout: Layout) -> Call:
    root, leader = group.root, group.leader
    inliner, placement = Inliner(root, placements, layout.orders), placements[root]
    kernel: Kernel
    if isinstance(root.primitive, primitives.Scatter):
        kernel, leader = _scatter(root, root.primitive, inliner, layout), root
    elif isinstance(root.primitive, primitives.Suppress):
        kernel, leader = _suppression(root, root.primitive, inliner), root
    elif leader is not None and isinstance(leader.primitive, primitives.RowWise):
        kernel = _rows(group, leader, leader.primitive, inliner, layout)
    elif leader is None or not isinstance(leader.primitive, primitives.Anchor):
        kernel = _loops(group, inliner, placement, layout)
    elif isinstance(leader.primitive, primitives.Attention):
        kernel = _attention(group, leader, leader.primitive, inliner)
    else:
        kernel = _contraction(group, leader, inliner)
    names = layout.graph.names if isinstance(layout.graph, ModelGraph) else {}
    name = names.get(root) or (names.get(root.operands[0]) if isinstance(root.primitive, primitives.Copy) else None)
    return Call(
        kernel,
        inliner.buffers,
        tuple(inliner.layers),
        kind="map" if leader is None else type(leader.primitive).__name__.lower(),
        result=f"{kernel.store.value.dtype}{sizes.show(root.shape)}",
        location=None if name is None else BufferLocation(name, root.shape, placement.strides, placement.start),
        is_timeable=not isinstance(root.primitive, primitives.Update),
    )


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
        index = sizes.reindexed(view.primitive.inverse, values)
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
    if group.row is not None:
        reduced = (group.row,)
    elif group.leader is not None and isinstance(group.leader.primitive, primitives.Reduce):
        order, reduced = layout.orders[group.leader], group.leader.primitive.axes
    axes = [(place, axis) for place in order if isinstance(axis := index[place], Axis)]
    outer = tuple(axis for place, axis in axes if place not in reduced)
    return LoopKernel(_slots(inliner), store, outer, tuple(axis for place, axis in axes if place in reduced))


def _rows(group: Group, leader: Value, primitive: primitives.RowWise, inliner: Inliner, layout: Layout) -> RowKernel:
    (source,), index = leader.operands, axes_of(leader.shape, "a")
    along, place = Axis("along", source.shape[primitive.axis]), Axis("place", leader.shape[primitive.axis])
    term = inliner.element(source, replaced(index, primitive.axis, 0 if along.extent == 1 else along))
    store = _store(group, replaced(index, primitive.axis, 0 if place.extent == 1 else place), inliner)
    axes = tuple(own for at in layout.orders[source] if at != primitive.axis and isinstance(own := index[at], Axis))
    if isinstance(primitive, primitives.Scan):
        return ScanKernel(_slots(inliner), store, axes, along, place, term, primitive.function)
    assert isinstance(primitive, primitives.Sort)
    return SortKernel(_slots(inliner), store, axes, along, place, term, primitive.bits)


def _scatter(root: Value, scatter: primitives.Scatter, inliner: Inliner, layout: Layout) -> LoopKernel:
    updates, *others = root.operands
    index = axes_of(updates.shape, "a")
    values = binding(updates.axes, index)
    for axis, positions in zip(scatter.lookups, others, strict=False):
        values[axis] = scalars.Lookup(inliner.broadcast(positions, index), axis.extent)
    place, conditions = (
        [sizes.substitute(size, values) for size in own] for own in (scatter.index, scatter.conditions)
    )
    value, address = inliner.element(updates, index), inliner.load(root, place, conditions)
    if scatter.function is not None:
        value = scalars.apply(scatter.function, scalars.cast(address, value.dtype), value)
    inliner.credit(root)
    store = Store(address.buffer, address.offset, scalars.cast(value, address.dtype), address.conditions)
    axes = [(at, own) for at in layout.orders[updates] if isinstance(own := index[at], Axis)]
    apart, steps = (tuple(axis for at, axis in axes if (at in scatter.colliding) == which) for which in (False, True))
    return LoopKernel(_slots(inliner), store, apart, steps=steps)


def _suppression(root: Value, suppress: primitives.Suppress, inliner: Inliner) -> SuppressionKernel:
    rows, count = root.shape
    row, own, other = Axis("a0", rows), Axis("a1", count), Axis("r1", count)

    def number(value: Size) -> scalars.Scalar:
        return scalars.Index(root.dtype, value)

    def where(left: scalars.Scalar, right: Size, *options: scalars.Scalar) -> scalars.Scalar:
        return scalars.apply(Function.WHERE, scalars.apply(Function.EQUAL, left, number(right)), *options)

    waiting = where(inliner.load(root, (row, other), ()), suppress.WAITING, number(other), number(count))
    first = scalars.Reduction(root.dtype, Function.MINIMUM, (other,), waiting)
    clashes = inliner.broadcast(root.operands[0], (row, scalars.Lookup(first, count), own))
    spared = scalars.apply(Function.WHERE, clashes, number(suppress.DROPPED), number(suppress.WAITING))
    state = inliner.load(root, (row, own), ())
    value = where(state, suppress.WAITING, where(first, own, number(suppress.KEPT), spared), state)
    inliner.credit(root)
    store = Store(state.buffer, state.offset, value)
    return SuppressionKernel(_slots(inliner), store, (row,), (own,), (Axis("round", suppress.rounds),))


def _joined_roles(**roles: Sequence[Size]) -> tuple[list[Axis], Substitution]:
    """An axis for each role, which runs over all of its parts, and the substitution that puts those in their place."""
    axes: list[Axis] = []
    values: dict[Atom, Size] = {}
    for name, parts in roles.items():
        axis, recovered = joined(name, parts)
        axes.append(axis)
        values |= recovered
    return axes, Substitution(values)


def _attention(group: Group, anchor: Value, attention: primitives.Attention, inliner: Inliner) -> AttentionKernel:
    scores, values, *spans = anchor.operands
    index = axes_of(anchor.shape, "p")
    *outer, row, column = index
    (key,) = axes_of(scores.shape[-1:], "q")
    score = inliner.broadcast(scores, (*outer, row, key))
    assert inliner.scores is not None
    scores_matmul, (*inner, _, _) = inliner.scores
    queries, keys = scores_matmul.operands
    (depth,) = axes_of(queries.shape[-1:], "d")
    loads = [
        _operand_load(operand, broadcast_index(operand.shape, own), inliner)
        for operand, own in (
            (queries, (*inner, row, depth)),
            (keys, (*inner, depth, key)),
            (values, (*outer, key, column)),
        )
    ]
    axes, rename = _joined_roles(batch=outer, m=[row], key=[key], depth=[depth], n=[column])
    ends = [inliner.load(own, (Axis("sequence", own.shape[0]), end), ()) for own in spans for end in range(4)]
    inliner.credit(anchor)
    store = rename.store(_store(group, index, inliner))
    (batch, m, keyed, deep, n), (query_load, key_load, value_load) = axes, map(rename.load, loads)
    return AttentionKernel(
        _slots(inliner),
        store,
        *(batch, m, keyed, deep, n),
        *(query_load, key_load, value_load),
        score := rename.scalar(score),
        attention.arithmetic,
        attention.zeroes_undefined_rows,
        _key_range(score, m, keyed, is_packed=attention.sequences is not None),
        attention.sequences,
        tuple(ends),
    )


def _key_range(score: Scalar, m: Axis, key: Axis, *, is_packed: bool) -> tuple[Size, Size] | None:
    """From the bounds that `attention_masks` or `token_packing` has put around the score."""
    match score:
        case Apply(function=Function.WHERE, arguments=(Within(conditions=margins), _, Literal(value=fill))):
            slopes = {own: (sizes.stride_along(own, m), sizes.stride_along(own, key)) for own in margins}
            rising = (own for own in margins if is_packed or slopes[own] in _EDGES)
        case _:
            return None
    whole: tuple[Size, Size] = 0, key.extent
    start, stop = whole
    for margin in rising if fill == -math.inf else ():
        if sizes.stride_along(margin, key) == 1:
            start = sizes.maximum(start, key - margin)
        else:
            stop = sizes.minimum(stop, key + margin + 1)
    return None if (start, stop) == whole else (start, stop)


@dataclass(frozen=True)
class _Gemm:
    """A convolution or matmul as a GEMM: its axes by role, and the elements that they pick."""

    batch: Shape
    rows: Shape
    columns: Size
    depth: Shape
    result_index: Shape
    left_index: Shape
    right_index: Shape
    weights: Array | None
    """A constant right operand, ordered as [*batch, columns, *depth]."""


def _convolution_gemm(anchor: Value, convolution: primitives.Convolution) -> _Gemm:
    weights = anchor.operands[1]
    maps, channels, *window = weights.shape
    group_maps = sizes.floor_divide(maps, convolution.groups)
    group, column = axes_of((convolution.groups, group_maps), "c")
    image, *places = axes_of((anchor.shape[0], *anchor.shape[2:]), "p")
    *taps, channel = axes_of((*window, channels), "d")
    steps = zip(places, convolution.strides, taps, convolution.dilations, strict=True)
    pixel = [place * stride + tap * dilation for place, stride, tap, dilation in steps]
    own_map = group * group_maps + column
    return _Gemm(
        batch=(group,),
        rows=(image, *places),
        columns=column,
        depth=(*taps, channel),
        result_index=(image, own_map, *places),
        left_index=(*convolution_source(anchor, image, group, channel), *pixel),
        right_index=(own_map, channel, *taps),
        weights=None if weights.array is None else np.moveaxis(weights.array, 1, -1),
    )


def _matmul_gemm(anchor: Value) -> _Gemm:
    left, right = anchor.operands
    index = axes_of(anchor.shape, "p")
    *outer, row, column = index
    (depth,) = axes_of(left.shape[-1:], "d")

    def within(operand: Value) -> Shape:
        return tuple(0 if extent == 1 else axis for axis, extent in zip(outer, operand.shape, strict=False))

    # Batch dimensions that share the right operand are just more rows.
    shared = [axis for axis in outer if axis not in within(right)]
    return _Gemm(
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
    gemm = (
        _convolution_gemm(anchor, primitive) if isinstance(primitive, primitives.Convolution) else _matmul_gemm(anchor)
    )
    if group.source is None:
        left, data = _operand_load(anchor.operands[0], gemm.left_index, inliner), None
    else:
        left = inliner.load(group.source, gemm.left_index, ())
        data = inliner.element(anchor.operands[0], gemm.left_index)
    depth = [axis for axis in gemm.depth if isinstance(axis, Axis)]
    split = len(depth) - _run_length(depth, left)
    (batch, m, n, tap, k), rename = _joined_roles(
        batch=gemm.batch, m=gemm.rows, n=[gemm.columns], tap=depth[:split], k=depth[split:]
    )
    packed = decode = None
    if source := packed_source(anchor.operands[1]):
        assert isinstance(source.primitive, primitives.Unpack)
        _, place = under_views(anchor.operands[1], gemm.right_index)
        packed = PackedOperand(source.primitive.encoding, inliner.packed_loads(source, place).map(rename.load))
        decode = rename.scalar(scalars.cast(inliner.element(source, place), primitive.arithmetic.operands))
        right = packed.loads.words
    elif gemm.weights is None:
        right = rename.load(_operand_load(anchor.operands[1], gemm.right_index, inliner))
    else:
        slot = Slot(primitive.arithmetic.operands, (batch.extent, n.extent, tap.extent, k.extent), constant=True)
        index = [0 if axis.extent == 1 else axis for axis in (batch, n, tap, k)]
        right = Load(
            slot.dtype, inliner.slot(Buffer(slot, contents=gemm.weights)), sizes.flatten_index(index, slot.shape)
        )
    inliner.credit(anchor)
    store = rename.store(_store(group, gemm.result_index, inliner))
    operands = (rename.load(left), right, primitive.arithmetic, gemm.weights is not None)
    prologue = data and rename.scalar(scalars.cast(data, primitive.arithmetic.operands))
    return Contraction(_slots(inliner), store, batch, m, n, tap, k, *operands, _plane(anchor), prologue, decode, packed)


def _plane(anchor: Value) -> tuple[Size, Size, Size] | None:
    taps = anchor.operands[1].shape[2:]
    match anchor.primitive:
        case primitives.Convolution(groups=1, strides=(1, 1), dilations=(1, 1)) if taps == (3, 3):
            return anchor.shape[0], anchor.shape[2], anchor.shape[3]
    return None


def _operand_load(operand: Value, index: Shape, inliner: Inliner) -> Load:
    traced = trace_views(operand, index, inliner.broadcast)
    inliner.credit(*(view for view in reversed(traced.views) if view.layers != traced.base.layers))
    return inliner.load(traced.base, traced.index, traced.conditions)


def _run_length(depth: Sequence[Axis], left: Load) -> int:
    """How many of the last depth axes make one evenly spaced run that no condition interrupts."""
    masked = {variable for condition in left.conditions for variable in sizes.variables(condition)}
    free = next((count for count, axis in enumerate(reversed(depth)) if axis in masked), len(depth))
    if free == 0 or sizes.stride_along(left.offset, depth[-1]) is None:
        return 0
    return contiguous_tail(depth[len(depth) - free :], [Load(left.dtype, left.buffer, left.offset)])
