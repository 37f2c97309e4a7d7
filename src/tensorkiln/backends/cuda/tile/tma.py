"""Operands that TMA loads: finding the strided tensor that a load reads, and describing it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.arch import VECTOR_BYTES
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Axis, Shape, Size


@dataclass(frozen=True)
class TmaTensor:
    """Its last axis is contiguous. Beyond its extents, loads give zeros and stores do nothing."""

    start: Load
    extents: Shape
    strides: Shape
    """For all but the last axis. An axis with none is broadcast, and the descriptor leaves it out."""
    may_overrun: bool = False
    """Whether loads beyond an extent that only the device knows may give stale rows, and not zeros."""

    def descriptor(self, printer: TritonPrinter, box: Sequence[int]) -> str:
        """For boxes of that shape along the last axes."""
        extents, strides = self._kept(self.extents), tuple(filter(None, self.strides))
        return printer.tma_descriptor(self.start, extents, strides, self._whole(box), may_overrun=self.may_overrun)

    def load(
        self, printer: RolePrinter, corner: Sequence[Size], box: Sequence[int], buffer: str, row: Size, barrier: str
    ) -> None:
        """Start to copy a box to shared memory, from that row of the buffer on."""
        source = f"{self.descriptor(printer, box)}, {printer.sizes32(self._kept(corner))}"
        target = printer.shared_tile(buffer, row, self._whole(box))
        printer.wait_to_read(self.start.buffer)
        if printer.multicast is not None:
            printer.instruction("multicast $1;", printer.multicast)
        printer.write(f"tma.async_load({source}, {barrier}, {target})")

    def _kept(self, items: Sequence[Size]) -> Shape:
        return tuple(itertools.compress(items, (*self.strides, 1)))

    def _whole(self, box: Sequence[int]) -> list[int]:
        return [*[1] * (len(self._kept(self.extents)) - len(box)), *box]


def tensor_of(access: Load, row: Axis, column: Axis, batch: Axis | None = None) -> TmaTensor | None:
    """The matrix that it reads, or the stack of them along the factors of `batch`, if TMA can describe that."""
    offset, outer = access.offset, list[Axis]()
    if batch is not None:
        if (extents := factors_of(batch, access.indices)) is None:
            return None
        outer, flat = unflattened(extents)
        offset = sizes.substitute(offset, {batch: flat})
    origin, strides = strided(offset - column, (*outer, row))
    is_forward = strides[-1] != 0 and all(sizes.low(size) >= 0 for size in (origin, *strides))
    if access.conditions or not is_forward or not is_aligned((origin, *strides), access.dtype):
        return None
    start = Load(access.dtype, access.buffer, origin)
    return TmaTensor(start, tuple(axis.extent for axis in (*outer, row, column)), strides)


def packed_tiles(weights: Load, rows: int, block_k: int) -> TmaTensor:
    """Packed weights, as tiles that lie one below another."""
    return TmaTensor(Load(weights.dtype, weights.buffer, 0), (rows, block_k), (block_k,))


def is_aligned(offsets: Iterable[Size], dtype: DType) -> bool:
    """Whether each is fixed for a launch, and a whole number of 16-byte vectors."""
    vector = VECTOR_BYTES // dtype.itemsize
    return all(not sizes.variables(offset) and sizes.divisor(offset) % vector == 0 for offset in offsets)


def strided(offset: Size, axes: Sequence[Axis]) -> tuple[Size, Shape]:
    """An origin, and a stride for each axis. What does not move evenly stays in the origin."""
    strides = tuple(sizes.stride_along(offset, axis) or 0 for axis in axes)
    return offset - sizes.total(stride * axis for stride, axis in zip(strides, axes, strict=True)), strides


def unflattened(extents: Shape) -> tuple[list[Axis], Size]:
    """An axis for each extent, and the row-major index that they make."""
    axes = [Axis(f"factor{place}", extent) for place, extent in enumerate(extents)]
    return axes, sizes.flatten_index([0 if axis.extent == 1 else axis for axis in axes], extents)


def factors_of(axis: Axis, indices: Shape, most: int = 3) -> Shape | None:
    """Three or more extents that the axis runs over, going by what the indices divide it by. The first may be one."""
    periods: set[Size] = set()
    for atom in (atom for index in indices for atom in sizes.atoms(index)):
        if isinstance(atom, sizes.Quotient | sizes.Remainder) and atom.left == axis:
            periods.add(atom.right)
        elif isinstance(atom, sizes.Remainder) and isinstance(atom.left, sizes.Quotient) and atom.left.left == axis:
            periods.add(atom.left.right * atom.right)
    periods.discard(axis.extent)
    if len(periods) >= most or any(map(sizes.variables, periods)):
        return None
    spans = [*[axis.extent] * max(3 - len(periods), 1), *sorted(periods, key=sizes.high, reverse=True), 1]
    factors = [sizes.divide_exactly(*pair) for pair in itertools.pairwise(spans)]
    return None if None in factors else tuple(own for own in factors if own is not None)
