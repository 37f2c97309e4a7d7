"""Several axes taken as one run of positions."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.graph import binding
from tensorkiln.ir.scalars import Reduction, Scalar, Substitution
from tensorkiln.ir.sizes import Axis, Size


def spanning(axes: Sequence[Axis], position: Size) -> Substitution:
    """Puts `axes` at the row-major `position` among them, masking what lies beyond their end."""
    extents = [axis.extent for axis in axes]
    limit = sizes.product(extents) - 1 - position
    return Substitution(binding(axes, sizes.split_index(position, extents)), dict.fromkeys(axes, limit))


def term_at(reduction: Reduction, position: Size) -> Scalar:
    """The reduction's identity beyond its end."""
    identity = scalars.literal(reduction.function.identity(reduction.dtype), reduction.dtype)
    term = spanning(reduction.axes, position).scalar(reduction.body)
    return scalars.choose([reduction.length - 1 - position], term, identity)


def length_of(axes: Sequence[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)
