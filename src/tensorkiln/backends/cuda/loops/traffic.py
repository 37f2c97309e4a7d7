"""For the cost model of reductions: the passes over a row, and the memory traffic of a tile's pieces."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.tile import operands
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.ir.scalars import Load, Scalar
from tensorkiln.ir.sizes import Axis, Size

_SECTOR_BYTES = 32
_REQUEST_BYTES = 44
"""A piece that is shorter than a sector costs as much as this many contiguous bytes, measured on an H200."""
_GAP_BYTES = 3
"""A whole sector by itself costs this much more than it holds, and a longer piece ever less."""


@dataclass(frozen=True)
class Access:
    """A load or a store, at the typical sizes."""

    buffer: int
    itemsize: int
    size_bytes: int
    strides: Mapping[Axis, int]
    """In elements, the least first."""
    is_scalar: bool
    """Whether its runs may start anywhere, so that each element takes an instruction and a register of its own."""

    def traffic_bytes(self, reach: Mapping[Axis, int]) -> float:
        """For tiles that reach so far along each axis to touch all of it once."""
        run = 1
        for axis, stride in self.strides.items():
            run *= reach.get(axis, 1) if stride == run else 1
        piece = run * self.itemsize
        paid = piece + _SECTOR_BYTES - math.gcd(piece, _SECTOR_BYTES) + _GAP_BYTES * _SECTOR_BYTES / piece
        return self.size_bytes * (_REQUEST_BYTES if piece < _SECTOR_BYTES else paid) / piece


@dataclass(frozen=True)
class Pass:
    """A reduction, the work along the row, or with no axes the work for each result."""

    axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    operations: int
    """For each term."""


@functools.lru_cache(maxsize=64)
def passes_of(kernel: LoopKernel) -> list[Pass]:
    passes, done = [], set[Scalar]()

    def add(axes: tuple[Axis, ...], nodes: Iterable[Scalar]) -> None:
        own = [node for node in nodes if (not node.variables.isdisjoint(axes) if axes else node not in done)]
        loads = [node.store.address if isinstance(node, scalars.AlsoStoring) else node for node in own]
        accesses = tuple(_access(kernel, load) for load in loads if isinstance(load, Load))
        passes.append(Pass(axes, accesses, 1 + sum(isinstance(node, scalars.Apply) for node in {*own} - done)))
        done.update(own)

    for reduction in kernel.reductions:
        add(reduction.axes, scalars.walk(reduction.body))
    if kernel.row:
        add(kernel.row, kernel.nodes)
    add((), kernel.nodes)
    return passes


def traffic_bytes(kernel: LoopKernel, reach: Callable[[Sequence[Axis]], Mapping[Axis, int]]) -> tuple[float, float]:
    """Of the first pass over each buffer, and of the later ones. `reach` gives a tile's, in a pass over some axes."""
    first: dict[int, float] = {}
    total = 0.0
    for own in passes_of(kernel):
        here = reach(own.axes)
        moved = {access.buffer: access.traffic_bytes(here) for access in own.accesses}
        first, total = moved | first, total + sum(moved.values())
    return sum(first.values()), total - sum(first.values())


def is_outer(kernel: LoopKernel) -> bool:
    """Whether it reduces along an outer axis, so that a term's neighbours in memory belong to other rows."""
    loads = scalars.loads(*(own.body for own in kernel.reductions))
    return any(sizes.stride_along(load.offset, axis) == 1 for load in loads for axis in kernel.axes[-1:])


def reach_along(axes: Sequence[Axis], count: int) -> dict[Axis, int]:
    """How far `count` neighbouring positions among `axes`, row-major, reach along each."""
    reach = {}
    for axis in reversed(axes):
        reach[axis] = max(min(count, sizes.typical(axis.extent)), 1)
        count //= reach[axis]
    return reach


def _access(kernel: LoopKernel, load: Load) -> Access:
    axes = [axis for axis in load.variables if isinstance(axis, Axis)]
    touched = math.prod(sizes.typical(axis.extent) for axis in axes) * load.dtype.itemsize
    strides = sorted(((axis, _first_step(load.offset, axis)) for axis in axes), key=lambda own: (own[1], own[0].name))
    size_bytes = min(touched, kernel.slots[load.buffer].typical_bytes)
    along = [axis for axis, stride in strides if stride == 1]
    is_scalar = any(not operands.is_vectorised(dataclasses.replace(load, conditions=()), axis, 2) for axis in along)
    return Access(load.buffer, load.dtype.itemsize, size_bytes, dict(strides), is_scalar)


def _first_step(offset: Size, axis: Axis) -> int:
    """The stride along an axis, even where it wraps around later. What is looked up counts as fixed."""
    if (stride := sizes.stride_along(offset, axis)) is None or sizes.variables(stride):
        origin: dict[sizes.Atom, Size] = {
            own: 0 for own in sizes.atoms(offset) if isinstance(own, Axis | scalars.Lookup)
        }
        stride = sizes.substitute(offset, origin | {axis: 1}) - sizes.substitute(offset, origin)
    return abs(sizes.typical(stride))
