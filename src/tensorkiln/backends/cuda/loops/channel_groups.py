"""Group norms with channels last: a tile's rows are the channels of a few whole groups, so loads are whole vectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation
from tensorkiln.backends.cuda.arch import VECTOR_BYTES, WARP_THREADS, Arch
from tensorkiln.backends.cuda.loops.blocked import Rows, compute, holding
from tensorkiln.backends.cuda.loops.traffic import reach_along
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.ir.memory_order import MOST_GROUPED_CHANNELS, group_size
from tensorkiln.ir.scalars import Reduction, Scalar, Substitution
from tensorkiln.ir.sizes import Axis, Size
from tensorkiln.ir.spans import length_of, spanning

_PIXEL = "pixel"


def slab_widths(kernel: LoopKernel, size: int) -> list[int]:
    """How many channels a tile may take: whole groups, and if possible whole vectors."""
    vector = VECTOR_BYTES // kernel.slots[kernel.store.buffer].dtype.itemsize
    whole = [
        own * size
        for own in range(1, MOST_GROUPED_CHANNELS // size + 1)
        if sizes.divisor(kernel.axes[-1].extent) % own == 0
    ]
    widths = [own for own in whole if own % vector == 0] or whole
    widest = {sizes.next_power_of_two(own): own for own in widths}
    return [own for own in widest.values() if own >= 32][:2] or widths[-1:]


def group_tactics(kernel: LoopKernel, arch: Arch) -> Iterator[GroupRows]:
    if (size := group_size(kernel)) == 1:
        return
    length = length_of(kernel.reductions[0].axes[:-1])
    pixels = sizes.next_power_of_two(sizes.high(length))
    for slab in slab_widths(kernel, size):
        rows = sizes.next_power_of_two(slab)
        for elements, warps in ((4096, 4), (8192, 8), (16384, 16)):
            if 2 * rows * (width := max(min(elements // rows, pixels), 2)) > elements or warps == 4:
                yield GroupRows(kernel, arch, rows, width, warps, size, slab)
        yield from (GroupRows(kernel, arch, rows, *shape, size, slab) for shape in holding(length, rows))


@dataclass(frozen=True)
class GroupRows(Rows):
    """Each channel is reduced over its pixels, and then the channels of a group are combined.

    The last axis of the row, and of each reduction that has several, runs over the `size` channels of a group.
    """

    size: int
    slab: int

    @property
    def settings(self) -> str:
        return f"groups-{self.slab}x{self.width}-w{self.warps}"

    @property
    def ctas(self) -> Size:
        return length_of(self.kernel.axes) * self.size // self.slab

    def across(self, axes: Sequence[Axis]) -> Sequence[Axis]:
        return axes[:-1] or axes

    def _reach(self, span: Sequence[Axis]) -> dict[Axis, int]:
        channels = {self.kernel.axes[-1]: self.slab // self.size} | dict.fromkeys(span[-1:], self.size)
        return channels | reach_along(self.across(span), self.width)

    @property
    def _is_outer(self) -> bool:
        return True

    @property
    def _combining(self) -> float:
        if self.size.bit_count() == 1:
            # With a channel for each thread, the weights get a layout of their own, which costs a conversion.
            return super()._combining + 2 * self._totals + 100 * (self.rows // (WARP_THREADS * self.warps))
        return 350 + 150 * (self.warps > 1) + self.rows**2 / (8 * self.warps)

    def implement(self) -> Implementation:
        kernel, printer = self.kernel, TritonPrinter(self.kernel, self.arch)
        *outer, groups = kernel.axes
        counts = *(axis.extent for axis in outer), groups.extent * self.size // self.slab
        *place, slab = sizes.split_index(self._cta(printer), counts)
        channel, lanes = Axis("channel", self.slab), printer.lanes(self.rows, down=True)

        def over_pixels(node: Scalar) -> Scalar | None:
            if not isinstance(node, Reduction) or len(node.axes) == 1:
                return None
            pixel = Axis(_PIXEL, length_of(node.axes[:-1]))
            body = Substitution({node.axes[-1]: channel % self.size}).scalar(folding.scalar(node.body))
            return dataclasses.replace(node, axes=(pixel,), body=spanning(node.axes[:-1], pixel).scalar(body))

        def over_groups(reduction: Reduction, tile: Operand) -> Operand:
            if reduction.axes[0].name == _PIXEL:
                return printer.reduce_groups(reduction.function, tile, self.size)
            return printer.reduce_rows(reduction.function, tile)

        values: dict[sizes.Atom, Size] = dict(zip(outer, place, strict=True))
        values |= {groups: slab * (self.slab // self.size) + channel // self.size}
        values |= dict.fromkeys(kernel.row[-1:], channel % self.size)
        folding = Substitution(values, replace=over_pixels)
        store = Substitution({channel: lanes}, {channel: self.slab - 1 - lanes}).store(folding.store(kernel.store))
        printer.wait_for_inputs()
        compute(
            printer,
            dataclasses.replace(kernel, row=kernel.row[:-1]),
            store,
            (self.rows, self.width),
            self.width,
            over_groups,
        )
        return printer.finish(self.ctas, self.warps)
