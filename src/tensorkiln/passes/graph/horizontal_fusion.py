"""Horizontal fusion of matmuls that read the same data, such as the Q, K and V projections; and its reverse."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import is_fixed
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.ops import arithmetic, core, packing, views
from tensorkiln.passes.target_info import TargetInfo

_ALIGNED_COLUMNS = 8
_LONGEST_GATE = 8


@dataclass(frozen=True)
class _Sibling:
    matmul: Value
    result: Value
    """The matmul, or its sum with the bias."""
    bias: Value | None


def merge_sibling_matmuls(graph: Graph, target_info: TargetInfo) -> Graph:
    """One matmul with the weights side by side does the work of several. Exact.

    Only matmuls that have no more than a bias to fuse are joined, so that no epilogue is lost.
    """
    users, outputs = graph.users(), set(graph.outputs.values())
    families: dict[Hashable, list[_Sibling]] = {}
    for value in users:
        if (sibling := _as_sibling(value, users)) and outputs.isdisjoint((value, sibling.result)):
            chosen = (target_info.chosen_type(own.layers) for own in (value, sibling.result))
            packed = packing.packed_source(value.operands[1])
            key = (value.operands[0], value.primitive, packed and packing.matrix_of(packed).kind, *chosen)
            families.setdefault(key, []).append(sibling)
    family_of = {member.result: family for family in families.values() if len(family) > 1 for member in family}
    data: dict[Value, Value] = {}
    slices: dict[Value, Value] = {}

    def change(value: Value, original: Value) -> Value:
        data[original] = value
        if original in family_of and original not in slices:
            family = family_of[original]
            slices.update(_merged(family, data[family[0].matmul.operands[0]]))
        return slices.get(original, value)

    with core.within(core.Scope()):
        return graph.transform(change)


def split_gated_matmuls(graph: Graph, target_info: TargetInfo) -> Graph:
    """A matmul whose two halves are combined element by element, as in GEGLU, becomes one for each half. Exact.

    The gate is then an epilogue, and a GPU may chain the two so that neither half is stored.
    """
    users, outputs = graph.users(), set(graph.outputs.values())
    halves: dict[Value, tuple[_Sibling, int]] = {}
    for value in users:
        own = _as_sibling(value, users)
        is_sliceable = own and (value.operands[1].array is not None or packing.packed_source(value.operands[1]))
        if own and is_sliceable and outputs.isdisjoint((value, own.result)):
            starts = {user: _start_of_half(user) for user in users[own.result]}
            if len(starts) == 2 and None not in starts.values() and _meet(*starts, users=users):
                halves |= {user: (own, start or 0) for user, start in starts.items()}
    new: dict[Value, Value] = {}

    def change(value: Value, original: Value) -> Value:
        if original in halves:
            (whole, start), width = halves[original], value.shape[-1]
            data, weights = whole.matmul.operands
            with core.building(*dict.fromkeys((*whole.matmul.layers, *whole.result.layers, *value.layers))):
                operands = [new[data], packing.some_columns(weights, start, sizes.high(width))]
                value = core.make(whole.matmul.primitive, operands, value.dtype, value.shape)
                value = arithmetic.add(value, views.narrow(whole.bias, -1, start, width)) if whole.bias else value
        new[original] = value
        return value

    with core.within(core.Scope()):
        return graph.transform(change)


def _start_of_half(value: Value) -> int | None:
    """If it is a slice with half of its source's columns."""
    view = value.primitive
    if not isinstance(view, primitives.Reindex) or view.conditions or not value.shape:
        return None
    is_half = value.operands[0].shape == (*value.shape[:-1], 2 * value.shape[-1]) and view.index[:-1] == value.axes[:-1]
    return start if is_half and isinstance(start := view.index[-1] - value.axes[-1], int) else None


def _meet(*values: Value, users: Mapping[Value, Sequence[Value]]) -> bool:
    """Whether a little elementwise work takes them all to one value."""

    def reached(start: Value) -> set[Value]:
        found = {start}
        for _ in range(_LONGEST_GATE):
            found |= {
                user for own in found for user in users[own] if isinstance(user.primitive, primitives.Elementwise)
            }
        return found

    return bool(set.intersection(*map(reached, values)))


def _as_sibling(matmul: Value, users: Mapping[Value, Sequence[Value]]) -> _Sibling | None:
    if not isinstance(matmul.primitive, primitives.MatMul):
        return None
    weights, columns = matmul.operands[1], matmul.shape[-1]
    if not is_fixed(weights) or sizes.product(weights.shape[:-2]) != 1 or columns % _ALIGNED_COLUMNS != 0:
        return None
    sibling = _Sibling(matmul, matmul, None)
    if len(users[matmul]) == 1 and (result := users[matmul][0]).primitive == primitives.Elementwise(Function.ADD):
        bias = result.operands[result.operands[0] is matmul]
        if bias.array is not None and bias.shape[-1] == columns == bias.array.size:
            sibling = _Sibling(matmul, result, bias)
    only_viewed = all(
        isinstance(user.primitive, primitives.Reindex | primitives.Scores) for user in users[sibling.result]
    )
    return sibling if only_viewed else None


def _merged(family: Sequence[_Sibling], data: Value) -> dict[Value, Value]:
    first, widths = family[0].matmul, [member.matmul.shape[-1] for member in family]
    layers = [layer for member in family for layer in (*member.matmul.layers, *member.result.layers)]
    with core.building(*dict.fromkeys(layers)):
        weights = packing.joined_columns([member.matmul.operands[1] for member in family])
        whole = core.make(first.primitive, [data, weights], first.dtype, (*first.shape[:-1], sizes.total(widths)))
        if any(member.bias for member in family):
            zero = core.constant(-0.0, first.dtype)
            biases = [
                views.expand(member.bias or zero, (*[1] * (first.rank - 1), width))
                for member, width in zip(family, widths, strict=True)
            ]
            whole = arithmetic.add(whole, views.concat(biases, -1))
    starts = itertools.accumulate(widths, initial=0)
    return {
        member.result: views.narrow(whole, -1, start, width)
        for member, start, width in zip(family, starts, widths, strict=False)
    }
