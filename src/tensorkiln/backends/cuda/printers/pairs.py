"""Recognising loads that give two neighbouring lanes one element of their pair, as interleaved rotations do.

As they stand they take an instruction for each element. Whole pairs load as vectors, and stay in one thread.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Slot
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Axis, Shape, Size


class PairMember(NamedTuple):
    pairs: Load
    member: int
    conditions: Shape
    """Those of the load's that tell the two lanes apart."""


def as_pair_member(load: Load, slot: Slot, lanes: Axis) -> PairMember | None:
    pair = Axis("pair", lanes.extent // 2)

    def in_each_lane(size: Size) -> list[Size]:
        return [sizes.substitute(size, {lanes: 2 * pair + lane}) for lane in range(2)]

    def is_even(size: Size) -> bool:
        return sizes.divisor(size) % 2 == 0

    def is_shared(condition: Size) -> bool:
        first, second = in_each_lane(condition)
        return first == second or (first - second == 1 and is_even(second))

    def picks_a_lane(condition: Size) -> bool:
        both = in_each_lane(condition)
        return all(isinstance(own, int) for own in both) and max(map(sizes.low, both)) >= 0

    if load.is_gather or sizes.stride_along(load.offset, lanes) is not None:
        return None
    first, second = in_each_lane(load.offset)
    member, apart = sizes.terms(first).get((), 0) % 2, tuple(own for own in load.conditions if not is_shared(own))
    if first != second or sizes.stride_along(first, pair) != 2 or len(apart) > 1 or not all(map(picks_a_lane, apart)):
        return None
    if not (is_even(first - member) and is_even(sizes.product(slot.shape))):
        return None
    shared = tuple(own for own in load.conditions if own not in apart)
    offset = first - 2 * pair - member + lanes
    return PairMember(dataclasses.replace(load, offset=offset, conditions=shared), member, apart)
