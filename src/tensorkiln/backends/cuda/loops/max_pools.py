"""Rewrites of a maximum or minimum over a window that spare it masks and conversions. Both are exact."""

from __future__ import annotations

import dataclasses

from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.scalars import Apply, Reduction, Scalar, Store, Substitution, Within
from tensorkiln.ir.sizes import Axis, Size

_FIRST_WITH_HALF_MAXIMA = 80


def with_lean_extremes(store: Store, arch: Arch) -> Store:
    def rewritten(node: Scalar) -> Scalar | None:
        if not isinstance(node, Reduction) or node.function not in (Function.MAXIMUM, Function.MINIMUM):
            return None
        match body := _unmasked(node):
            case Apply(dtype=DType.FLOAT32, function=Function.CAST, arguments=(half,)) if (
                half.dtype is DType.FLOAT16 and arch.capability >= _FIRST_WITH_HALF_MAXIMA
            ):  # A register then holds two results.
                return scalars.cast(dataclasses.replace(node, dtype=half.dtype, body=half), node.dtype)
        return dataclasses.replace(node, body=body)

    return Substitution({}, replace=rewritten).store(store)


def _unmasked(reduction: Reduction) -> Scalar:
    """A tap in the padding takes the nearest tap that is not, since a repeated term changes nothing."""
    match reduction.body:
        case Apply(function=Function.WHERE, arguments=(Within(conditions=conditions), _, outside)) if (
            outside == scalars.literal(reduction.function.identity(reduction.dtype), reduction.dtype)
        ):
            taps: dict[sizes.Atom, Size] = {tap: _nearest(tap, conditions, reduction) for tap in reduction.axes}
            return Substitution(taps).scalar(reduction.body)
    return reduction.body


def _nearest(tap: Axis, conditions: tuple[Size, ...], reduction: Reduction) -> Size:
    """The tap itself, unless the conditions on it are bounds that provably leave it a value."""
    own = [condition for condition in conditions if tap in sizes.variables(condition)]
    before, after = ([it - sign * tap for it in own if sizes.stride_along(it, tap) == sign] for sign in (1, -1))
    if not own or len(own) != len(before[:1] + after[:1]):
        return tap
    # Counted from the image's edge, windows that overlap spell a place alike, and so share its load.
    start = before[0] if before else -after[0]
    margins = [*(it + tap.extent - 1 for it in before), *after, *(start + it for it in after)]
    if not all(map(sizes.is_nonnegative, margins)) or any(sizes.variables(it) & {*reduction.axes} for it in margins):
        return tap
    place = sizes.maximum(start + tap, 0) if before else start + tap
    return (sizes.minimum(place, start + after[0]) if after else place) - start
