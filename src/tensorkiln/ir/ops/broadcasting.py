"""The shape that operands broadcast to, where a dynamic size may be 1 in some runs.

Reading an operand with a stride that may be 0 costs vector loads and fusion. So a model's main version takes dynamic
sizes that meet to be equal, and notes that for `network/versions.py`, which adds a version in which they stretch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln.ir import sizes
from tensorkiln.ir.evaluate import evaluate_on_grid
from tensorkiln.ir.fold import sketching
from tensorkiln.ir.ops import core
from tensorkiln.ir.sizes import Shape, Size

_MOST_SAMPLED_SHAPES = 1 << 16
_MOST_SAMPLED_SYMBOLS = 6


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(
        _common([extent for extent in dict.fromkeys(column) if extent != 1], axis)
        for axis, column in enumerate(columns)
    )


def stretches(own: Size, extent: Size) -> bool:
    """Whether `broadcast_shape` has let a dynamic size be either `extent` or 1."""
    return own not in (1, extent) and (own, extent) in core.assumptions().stretched


def _common(extents: Sequence[Size], axis: int) -> Size:
    if len(extents) < 2:
        return extents[0] if extents else 1
    message = f"sizes {{left}} and {{right}} in dimension {axis} don't match"
    equal = functools.partial(core.require_equal, message=message)
    if sketching.get() or sizes.unknowns(*extents):
        return functools.reduce(equal, extents)
    broadcastable = [own for own in extents if any(_may_broadcast(own, other) for other in extents)]
    assumptions, usual = core.assumptions(), set(map(sizes.typical, extents))
    if broadcastable and (assumptions.stretches or (len(usual) > 1 and 1 in map(sizes.typical, broadcastable))):
        others = [own for own in extents if own not in broadcastable]
        result = functools.reduce(equal, others) if others else _largest(broadcastable)
        for own in broadcastable:
            if own != result:
                equal(own + sizes.is_equal(own, 1) * (result - own), result)
                assumptions.stretched.add((own, result))
        return result
    result = functools.reduce(equal, extents)
    if broadcastable and len(usual) == 1:
        assumptions.equalities |= {sizes.is_equal(own, result): None for own in extents}
    return result


def _largest(extents: Sequence[Size]) -> Size:
    """Or 0 if any is. Its form depends only on which sizes have met, so it stays the same from layer to layer."""
    known = core.assumptions().members
    members = frozenset(member for own in extents for member in known.get(own, (own,)))
    ordered = sorted(members, key=sizes.fingerprint)
    result = functools.reduce(sizes.maximum, ordered)
    if any(sizes.low(own) < 1 for own in ordered):
        result = sizes.minimum(result, sizes.high(result) * functools.reduce(sizes.minimum, ordered))
    known[result] = members
    return result


@sizes.memoised
def _may_broadcast(own: Size, other: Size) -> bool:
    """Whether `own` can be 1 where `other` is not. The smallest shapes are sampled, and the largest."""
    if own == other or not sizes.low(own) <= 1 <= sizes.high(own):
        return False
    symbols = list(sizes.symbols(own, other))
    if len(symbols) > _MOST_SAMPLED_SYMBOLS:
        return True
    count = int(_MOST_SAMPLED_SHAPES ** (1 / len(symbols))) - 1
    samples = {each: [*range(each.low, min(each.low + count, each.high)), each.high] for each in symbols}
    ours, theirs = evaluate_on_grid((own, other), samples)
    return bool(np.any((ours == 1) & (theirs != 1)))
