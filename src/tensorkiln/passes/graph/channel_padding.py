"""Rounding odd channel counts, as pruning and width multipliers leave them, up to whole vectors.

A GEMM needs that of its depth to load by TMA or cp.async, and every kernel needs it to store vectors. The spare
channels start as zero weights of the GEMM before, and go along through all the work that treats channels alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Graph, Value, axes_of, binding
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.passes.graph.decompose import FEW_CHANNELS
from tensorkiln.passes.target_info import TargetInfo

_FEWEST_USES_OF_A_COPY = 192
"""An element that is multiplied this often is worth copying to a padded tensor."""


class _Padding(NamedTuple):
    axis: int
    spare: int


def pad_channels(graph: Graph, target_info: TargetInfo) -> Graph:
    """Exact: spare channels are set to zero before a GEMM reads them, as a zero weight would not cancel a NaN."""
    values = graph.values()
    if not (odd := {value: padding for value in values if (padding := _wanted_by(value, target_info.load_bytes))}):
        return graph
    with core.within(core.Scope()):
        return graph.transform(_Plan(values, odd).change)


def _wanted_by(gemm: Value, vector_bytes: int) -> _Padding | None:
    if not isinstance(gemm.primitive, primitives.Anchor) or (axis := _depth_axis(gemm)) is None:
        return None
    depth, dtype = sizes.high(gemm.operands[0].shape[axis]), gemm.primitive.arithmetic.operands
    spare = -depth % max(vector_bytes // dtype.itemsize, 1)
    return _Padding(axis, spare) if spare and depth >= FEW_CHANNELS and dtype is not DType.FLOAT8 else None


class _Plan:
    def __init__(self, values: Sequence[Value], odd: Mapping[Value, _Padding]) -> None:
        self._carriers: set[tuple[Value, int]] = set()
        """The dimensions that can be padded without a copy."""
        # A norm or a softmax across the channels would fall apart into several kernels.
        reductions = (
            (own.operands[0], own.primitive) for own in values if isinstance(own.primitive, primitives.Reduce)
        )
        reduced = {(source, axis) for source, reduction in reductions for axis in reduction.axes}
        for value in values:
            self._carriers |= {(value, axis) for axis in range(value.rank) if self._is_carrier(value, axis)} - reduced
        self._readers = {gemm: padding for gemm, padding in odd.items() if self._gains(gemm, padding.axis)}
        self._padded: dict[Value, _Padding] = {}
        self._zeroed: set[Value] = set()
        self._made: dict[tuple[Value, _Padding], Value] = {}
        for value in reversed(values):
            if padding := self._readers.get(value):
                self._ask(value.operands[0], padding, as_zeros=value.operands[0].dtype.is_float)
            if padding := self._padded.get(value):
                passes_zeros = value in self._zeroed and _only_moves(value)
                for place, axis in _sources(value, padding.axis).items():
                    self._ask(value.operands[place], padding._replace(axis=axis), as_zeros=passes_zeros)

    def _is_carrier(self, value: Value, axis: int) -> bool:
        if _depth_axis(value) == axis:
            return isinstance(value.primitive, primitives.MatMul) or _groups(value) == 1
        sources = ((value.operands[place], at) for place, at in _sources(value, axis).items())
        return any(own in self._carriers or value.primitive == primitives.Concat(axis) for own in sources)

    def _gains(self, gemm: Value, axis: int) -> bool:
        data, weights = gemm.operands
        uses = sizes.high(sizes.product(weights.shape)) / sizes.high(data.shape[axis])
        return (data, axis) in self._carriers or uses >= _FEWEST_USES_OF_A_COPY

    def _ask(self, value: Value, padding: _Padding, *, as_zeros: bool) -> None:
        if (value, padding.axis) in self._carriers and self._padded.setdefault(value, padding) == padding and as_zeros:
            self._zeroed.add(value)

    def _wide(self, value: Value, axis: int, spare: int) -> Value:
        if (key := (value, _Padding(axis, spare))) not in self._made:
            self._made[key] = views.resized(value, axis, value.shape[axis] + spare)
        return self._made[key]

    def change(self, value: Value, original: Value) -> Value:
        operands, is_matmul = list(value.operands), isinstance(value.primitive, primitives.MatMul)
        with core.building(*value.layers):
            if padding := self._readers.get(original):
                axis, spare = padding
                operands = [self._wide(operands[0], axis, spare), self._wide(operands[1], axis - is_matmul, spare)]
            if not (padding := self._padded.get(original)):
                return value.with_operands(operands)
            axis, spare = padding
            for place, at in (_sources(value, axis) or {1: axis * is_matmul}).items():
                is_term = isinstance(value.primitive, primitives.Elementwise) and operands[place].array is not None
                operands[place] = (_repeating_last if is_term else self._wide)(operands[place], at, spare)
            whole = _widened(value, operands, padding)
            if original in self._zeroed and not _only_moves(value):
                places = Value(primitives.Iota(whole.axes[axis]), (), DType.INT32, _along(whole, axis))
                whole = op.where(op.less(places, sizes.high(value.shape[axis])), whole, 0)
            cropped = views.reindex(whole, value.shape, value.axes, inverse=whole.axes, crops=True)
        self._made[cropped, padding] = whole
        return cropped


def _repeating_last(constant: Value, axis: int, spare: int) -> Value:
    """Later passes tell masks and grids by their contents, which this leaves as they were."""
    nothing = (0,) * constant.rank
    return views.pad(constant, nothing, views.replaced(nothing, axis, spare), views.Border.EDGE)


def _only_moves(value: Value) -> bool:
    view = value.primitive
    return isinstance(view, primitives.Concat) or (isinstance(view, primitives.Reindex) and view.fill == 0)


def _along(value: Value, axis: int) -> sizes.Shape:
    return views.replaced((1,) * value.rank, axis, value.shape[axis])


def _groups(value: Value) -> int | None:
    return value.primitive.groups if type(value.primitive) is primitives.Convolution else None


def _depth_axis(value: Value) -> int | None:
    """For a GEMM with weights that takes in a whole dimension of its data, which that is. Its columns are there too."""
    if not isinstance(value.primitive, primitives.Convolution | primitives.MatMul) or value.operands[1].array is None:
        return None
    if isinstance(value.primitive, primitives.MatMul):
        return value.rank - 1
    data, weights = value.operands
    return 1 if data.shape[1] == weights.shape[1] else None


def _sources(value: Value, axis: int) -> dict[int, int]:
    """The operands to pad in order to pad the value, by their places, each with its axis."""
    extent, along, operands = value.shape[axis], value.axes[axis], value.operands
    if not isinstance(extent, int) or extent < 2:
        return {}
    match value.primitive:
        case primitives.Concat(axis=joined) if joined == axis:
            return {len(operands) - 1: axis}
        case primitives.Elementwise() | primitives.Reduce() | primitives.Concat():
            is_checked = isinstance(value.primitive, primitives.CheckIndex)
            return {place: axis for place, own in enumerate(operands) if own.shape[axis] != 1 and not is_checked}
        case primitives.Convolution() if axis == 1 and _groups(value) == extent == operands[0].shape[1]:
            return {0: 1, 1: 0}
        case primitives.Reindex(index=index, conditions=conditions, lookups=()) if along in index:
            at = index.index(along)
            others = (*index[:at], *index[at + 1 :], *conditions)
            if operands[0].shape[at] == extent and all(along not in sizes.variables(own) for own in others):
                return {0: at}
    return {}


def _widened(value: Value, operands: Sequence[Value], padding: _Padding) -> Value:
    primitive, shape = (
        value.primitive,
        views.replaced(value.shape, padding.axis, value.shape[padding.axis] + padding.spare),
    )
    if isinstance(primitive, primitives.Reindex):
        forth, back = binding(value.axes, axes_of(shape)), binding(value.operands[0].axes, operands[0].axes)
        index = tuple(sizes.substitute(own, forth) for own in primitive.index)
        inverse = primitive.inverse and tuple(sizes.substitute(own, back) for own in primitive.inverse)
        primitive = dataclasses.replace(primitive, index=index, inverse=inverse)
    elif isinstance(primitive, primitives.Convolution) and primitive.groups > 1:
        primitive = dataclasses.replace(primitive, groups=primitive.groups + padding.spare)
    return dataclasses.replace(value, primitive=primitive, operands=tuple(operands), shape=shape)
