"""Taking a row's reductions in parts and merging them, in one pass even where a reduction uses an earlier one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Protocol

from tensorkiln.ir import scalars
from tensorkiln.ir.functions import Function
from tensorkiln.ir.scalars import Apply, Index, Reduction, Scalar, Substitution, apply
from tensorkiln.ir.sizes import Size


class Parts(Protocol):
    def within(self, reduction: Reduction) -> Scalar:
        """The reduction over the part that a CTA has."""

    def kept(self, partial: Scalar) -> Scalar:
        """Has each CTA store that. Gives what one part stored, for the merge."""

    def terms(self, reduction: Reduction, *, merging: bool) -> Size:
        """How many the CTA's part has, or the part that is being merged."""


def merged_term(reduction: Reduction, pending: Collection[Scalar], parts: Parts) -> Scalar | None:
    """What each part adds to the reduction. It may use the `pending` reductions, which no part knows by itself.

    It is None if the reduction can't start before they are known.
    """

    def is_local(node: Scalar) -> bool:
        return not any(own in pending for own in scalars.walk(node))

    def is_centred(term: Scalar, centre: Scalar) -> bool:
        return is_local(term) and centre.variables.isdisjoint(reduction.axes)

    def local(function: Function, body: Scalar) -> Scalar:
        return parts.within(Reduction(body.dtype, function, reduction.axes, body))

    if is_local(reduction.body):
        return parts.kept(parts.within(reduction))
    is_sum = reduction.function is Function.ADD and reduction.dtype.is_float
    match reduction.body:
        case Apply(
            function=Function.MULTIPLY,
            arguments=(Apply(function=Function.SUBTRACT, arguments=(x, centre)) as gap, same),
        ) if is_sum and gap == same and is_centred(x, centre):
            # Squares about the part's own mean don't cancel (Chan, Golub and LeVeque, 1979).
            here, there = (Index(x.dtype, parts.terms(reduction, merging=own)) for own in (False, True))
            total = local(Function.ADD, x)
            squares = parts.kept(local(Function.ADD, _squared_gap(x, _share(total, here))))
            between = _squared_gap(_share(parts.kept(total), there), centre)
            return apply(Function.ADD, squares, apply(Function.MULTIPLY, between, there))
        case Apply(function=Function.EXP, arguments=(Apply(function=Function.SUBTRACT, arguments=(x, centre)),)) if (
            is_sum and is_centred(x, centre)
        ):
            peak = local(Function.MAXIMUM, x)
            is_masked = apply(Function.EQUAL, peak, scalars.literal(-math.inf, x.dtype))
            shift = apply(Function.WHERE, is_masked, scalars.literal(0, x.dtype), peak)
            total = parts.kept(local(Function.ADD, _exponential_gap(x, shift)))
            return apply(Function.MULTIPLY, total, _exponential_gap(parts.kept(peak), centre))
        case Apply(function=Function.WHERE, arguments=(hit, place, missed)) if (
            reduction.function in (Function.MINIMUM, Function.MAXIMUM)
            and is_local(missed)
            and is_centred(place, missed)
        ):
            for best in (own for own in pending if isinstance(own, Reduction) and own.axes == reduction.axes):
                if best.function in (Function.MINIMUM, Function.MAXIMUM) and _finds(hit, best) and is_local(best.body):
                    found = local(reduction.function, _swapped(best, parts.within(best))(reduction.body))
                    has_best = _swapped(best.body, parts.kept(parts.within(best)), but_for=best)(hit)
                    return apply(Function.WHERE, has_best, parts.kept(found), missed)
    return None


def _share(total: Scalar, count: Scalar) -> Scalar:
    return apply(Function.MULTIPLY, total, apply(Function.DIVIDE, scalars.literal(1, count.dtype), count))


def _squared_gap(x: Scalar, centre: Scalar) -> Scalar:
    gap = apply(Function.SUBTRACT, x, centre)
    return apply(Function.MULTIPLY, gap, gap)


def _exponential_gap(x: Scalar, centre: Scalar) -> Scalar:
    return apply(Function.EXP, apply(Function.SUBTRACT, x, centre))


def _finds(hit: Scalar, best: Reduction) -> bool:
    """Whether it is the test of an arg-max or arg-min, in which a NaN beats any number."""
    is_best, is_number = (apply(Function.EQUAL, best.body, other) for other in (best, best.body))
    is_nan = apply(Function.XOR, is_number, scalars.literal(True, hit.dtype))
    return hit == (apply(Function.OR, is_best, is_nan) if best.dtype.is_float else is_best)


def _swapped(old: Scalar, new: Scalar, but_for: Scalar | None = None) -> Callable[[Scalar], Scalar]:
    return Substitution({}, replace=lambda node: node if node == but_for else new if node == old else None).scalar
