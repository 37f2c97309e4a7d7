"""Merging the narrow groups of a grouped convolution, as in ResNeXt and RegNet, into block-diagonal ones."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Graph, Value, axes_of
from tensorkiln.ir.ops import core, views
from tensorkiln.passes.target_info import TargetInfo

_WIDEST = 64


def merge_narrow_groups(graph: Graph, target_info: TargetInfo) -> Graph:
    mixed = _mixed_later(graph)

    def change(value: Value, original: Value) -> Value:
        with core.building(*value.layers):
            return (_merged(value, target_info) if original in mixed or original.dtype.is_integer else None) or value

    with core.within(core.Scope()):
        return graph.transform(change)


def _mixed_later(graph: Graph) -> set[Value]:
    """The values whose channels all meet in a dense convolution before any is an output.

    A zero weight hands a NaN on to the neighbouring groups, as that convolution would have done anyway.
    """
    found, outputs = set[Value](), set(graph.outputs.values())

    def mixes(user: Value) -> bool:
        match user.primitive:
            case primitives.Convolution(groups=1):
                return True
            case primitives.Reindex(index=index):
                return user in found and (index[:2], user.shape[:2]) == (user.axes[:2], user.operands[0].shape[:2])
        return user in found and isinstance(
            user.primitive, primitives.Elementwise | primitives.Reduce | primitives.Concat
        )

    for value, users in reversed(graph.users().items()):
        if value not in outputs and all(map(mixes, users)):
            found.add(value)
    return found


def _merged(value: Value, target_info: TargetInfo) -> Value | None:
    """Neighbouring groups become one, whose weights are zero off the diagonal. Exact for finite data.

    If they don't come out even, the last one's channels overlap those before, and its spare maps are dropped.
    """
    convolution = value.primitive
    if type(convolution) is not primitives.Convolution or (weights := value.operands[1].array) is None:
        return None
    data, groups, (maps, channels, *taps) = value.operands[0], convolution.groups, weights.shape
    if groups == 1 or channels < 2 or data.shape[1] != groups * channels or 0 in weights.shape:
        return None
    group_maps = maps // groups
    side = sizes.next_power_of_two(max(channels, group_maps))
    count = min(_free_width(math.prod(taps), target_info) // side, groups)
    # Groups of 24 fill a tile as well as pairs of them do.
    if count < 2 or target_info.least_tile < channels < side:
        return None
    merged = sizes.ceil_divide(groups, count)
    each = np.arange(merged * count)
    places = np.where(each < groups, each - np.minimum(each // count * count, groups - count), -1)
    on_diagonal = (places[:, None] == np.arange(count)).reshape(-1, 1, count, *[1] * (1 + len(taps)))
    spread = weights.reshape(groups, group_maps, 1, channels, *taps)[np.minimum(each, groups - 1)]
    blocks = np.where(on_diagonal, spread, np.zeros((), weights.dtype))
    if groups % count:
        shape = (data.shape[0] * merged, count * channels, *data.shape[2:])
        outer, channel, *pixel = axes_of(shape)
        image, group = sizes.split_index(outer, (data.shape[0], merged))
        first = sizes.minimum(group * count, groups - count) * channels
        data = views.reindex(data, shape, [image, first + channel, *pixel])
    operands = data, core.constant(blocks.reshape(-1, count * channels, *taps))
    whole = dataclasses.replace(
        value,
        primitive=dataclasses.replace(convolution, groups=merged),
        operands=operands,
        shape=views.replaced(value.shape, 1, merged * count * group_maps),
    )
    return views.reindex(whole, value.shape, value.axes, inverse=whole.axes, crops=True)


def _free_width(taps: int, target_info: TargetInfo) -> int:
    """The most channels in a group at which the multiplications still hide behind reading and writing half floats."""
    if target_info.least_tile == 1:
        return 1
    balance = int(4 * target_info.rates.float_macs / target_info.rates.memory_bytes / taps)
    return min(max(sizes.next_power_of_two(balance + 1) // 2, target_info.least_tile), _WIDEST)
