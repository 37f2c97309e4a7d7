"""Putting a loop kernel's row and reductions in the order of memory, where a reshape has hidden that order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import LoopKernel, contiguous_tail, joined
from tensorkiln.ir.scalars import Reduction, Scalar, Substitution
from tensorkiln.ir.sizes import Atom, Axis, Shape, Size

MOST_GROUPED_CHANNELS = 128


def in_memory_order(kernel: LoopKernel) -> LoopKernel:
    """A group norm flattens channels and pixels into one axis. With channels last, that has to be taken apart again."""

    def reordered(node: Scalar) -> Scalar | None:
        if not isinstance(node, Reduction):
            return None
        body = rewriter.scalar(node.body)
        spanning = (load.offset for load in scalars.loads(node.body) if set(node.axes) <= load.variables)
        axes, values = _by_stride(node.axes, next(spanning, 0))
        return dataclasses.replace(node, axes=axes, body=Substitution(values).scalar(body))

    rewriter = Substitution({}, replace=reordered)
    row, values = _by_stride(kernel.row, kernel.store.offset)
    return dataclasses.replace(kernel, store=Substitution(values).store(rewriter.store(kernel.store)), row=row)


def with_joined_pixels(kernel: LoopKernel) -> LoopKernel:
    """Where weights keep the row's last axis apart, those before it are joined, so a place in the row divides once."""
    count = contiguous_tail(kernel.row[:-1], kernel.nodes)
    if count < 2:
        return kernel
    pixels, values = joined("pixels", kernel.row[-count - 1 : -1])
    row = *kernel.row[: -count - 1], pixels, kernel.row[-1]
    return dataclasses.replace(kernel, store=Substitution(values).store(kernel.store), row=row)


def group_size(kernel: LoopKernel) -> int:
    """How many terms of a reduction lie together in memory, if the next reduction's follow them at once; else 1."""
    spans = [own.axes for own in kernel.reductions] + [kernel.row] * bool(kernel.row)
    if kernel.steps or not kernel.axes or not kernel.reductions or min(map(len, spans)) < 2:
        return 1
    first, size = kernel.reductions[0], spans[0][-1].extent
    if not isinstance(size, int) or size > MOST_GROUPED_CHANNELS or any(axes[-1].extent != size for axes in spans):
        return 1
    axes = kernel.axes[-1], first.axes[-1]
    strides = [[sizes.stride_along(load.offset, axis) for axis in axes] for load in scalars.loads(first.body)]
    return size if [size, 1] in strides else 1


def factored(axes: Sequence[Axis], indices: Shape) -> tuple[list[Axis], dict[Atom, Size]]:
    """`axes` split by what the indices divide them by, and each of them in terms of its factors."""
    factors, values = list(axes), dict[Atom, Size]({axis: axis for axis in axes})
    while split := _first_split(factors, indices):
        axis, outer, inner = split
        moved = Substitution({axis: outer * inner.extent + inner})
        factors[factors.index(axis) : factors.index(axis) + 1] = outer, inner
        indices, values = tuple(map(moved.size, indices)), {own: moved.size(value) for own, value in values.items()}
    return factors, values


def _by_stride(axes: Sequence[Axis], offset: Size) -> tuple[tuple[Axis, ...], dict[Atom, Size]]:
    """The factors of `axes` along which `offset` moves evenly, slowest first, and each axis in terms of them."""
    factors, values = factored(axes, (offset,))
    strides = {axis: sizes.stride_along(Substitution(values).size(offset), axis) for axis in factors}
    if len(factors) == len(axes) or any(stride is None or sizes.variables(stride) for stride in strides.values()):
        return tuple(axes), {}
    return tuple(sorted(factors, key=lambda axis: -abs(sizes.typical(strides[axis] or 0)))), values


def _first_split(axes: Sequence[Axis], indices: Shape) -> tuple[Axis, Axis, Axis] | None:
    """An axis that an index divides by a factor of its extent, with an axis for the quotient and the remainder."""
    for atom in (atom for index in indices for atom in sizes.atoms(index)):
        if isinstance(atom, sizes.Quotient | sizes.Remainder) and isinstance(axis := atom.left, Axis) and axis in axes:
            outer = None if sizes.variables(atom.right) else sizes.divide_exactly(axis.extent, atom.right)
            if outer is not None and outer != 1:
                return axis, Axis(f"{axis.name}_outer", outer), Axis(f"{axis.name}_inner", atom.right)
    return None
