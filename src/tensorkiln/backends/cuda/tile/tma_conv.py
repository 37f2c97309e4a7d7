"""Implicit GEMM's A operand by TMA: boxes of pixels, each of which may serve a whole column of filter taps."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from tensorkiln.backends.cuda.printers.gluon_printer import SWIZZLE_ROWS
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.tile import operands, tma, wgmma
from tensorkiln.backends.cuda.tile.conv_geometry import Tap, Window
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Shape, Size

T = TypeVar("T")
_LONGEST_BOX_SIDE = 256
_HEIGHT = -2


TapGroup = dict[int, Tap]
"""Taps that share one stage, by how many lines below the first each starts."""


@dataclass(frozen=True)
class ConvLoader:
    """A tile's rows are one or more boxes of pixels, in the shared buffer `data`. A part is 64 of them.

    A box lies there a line at a time, and a line is one height in all of the box's images. So the tap below another
    reads the same rows, a line further on. With `has_halo` the two share a copy that has a line to spare.
    """

    kernel: Contraction
    window: Window
    block_m: int
    block_k: int
    box: tuple[int, ...]
    """Along the window's `plane`."""
    has_halo: bool

    @functools.cached_property
    def groups(self) -> list[TapGroup]:
        columns = collections.defaultdict(list)
        for tap in sorted(self.window.taps, key=lambda tap: tap.shift[_HEIGHT]):
            columns[(tap.view, _in_lines(tap.shift)[1:]) if self.has_halo else tap].append(tap)
        ordered = sorted(columns.values(), key=lambda taps: (taps[0].shift[-1], taps[0].number))
        return [{tap.shift[_HEIGHT] - taps[0].shift[_HEIGHT]: tap for tap in taps} for taps in ordered]

    @property
    def tile_count(self) -> Size:
        return sizes.ceil_divide(sizes.product(self._counts), self._boxes)

    @property
    def stage_rows(self) -> int:
        return max(map(self.copied_rows, self.groups))

    def copied_rows(self, group: TapGroup) -> int:
        return self.block_m + self._boxes * max(group) * self._line_rows

    def operand(self, printer: RolePrinter, group: TapGroup, stage: Size, part: Size, drop: int) -> str:
        """What a part multiplies for one tap."""
        box, own = self._in_box(part)
        return printer.shared_tile("data", self._row(group, stage, box, drop) + own * wgmma.M, (wgmma.M, self.block_k))

    def row(self, tile: Size, part: Size, lane: Size) -> tuple[Size, Size]:
        """The `m` of a part's row, and a margin that is negative if there is no such row."""
        box, own = self._in_box(part)
        inside = sizes.split_index(own * wgmma.M + lane, _in_lines(self.box))
        pixel = list(map(operator.add, self._corner(tile, box), (*inside[1:-1], inside[0], inside[-1])))
        margins = (extent - 1 - index for extent, index in zip(self.window.plane, pixel, strict=True))
        return sizes.flatten_index(pixel, self.window.plane), operands.joint_margin(*margins)

    def load(
        self, printer: RolePrinter, group: TapGroup, batch: Size, tile: Size, k_tile: Size, stage: Size, barrier: str
    ) -> None:
        kernel, left, window, first = self.kernel, self.kernel.left, self.window, group[0]
        step = sizes.divisor(window.group_offset)
        layers = sizes.floor_divide(window.group_offset, step)
        extents = (sizes.high(layers) + 1, *self._mapped(first.view.extents), kernel.k.extent)
        strides = (step, *self._mapped(window.strides))
        start = Load(left.dtype, left.buffer, first.view.origin)
        view = tma.TmaTensor(start, extents, strides, may_overrun=not left.conditions)
        layer, *moved = (sizes.substitute(own, {kernel.batch: batch}) for own in (layers, *first.view.drift))
        shape = (*self._mapped((*self.box[:_HEIGHT], self.box[_HEIGHT] + max(group), self.box[-1])), self.block_k)
        for box in range(self._boxes):
            pixel = tuple(map(sizes.total, zip(self._corner(tile, box), first.shift, moved, strict=True)))
            corner = (layer, *self._mapped(pixel), k_tile * self.block_k)
            view.load(printer, corner, shape, "data", self._row(group, stage, box, 0), barrier)

    @property
    def _line_rows(self) -> int:
        return math.prod(self.box) // self.box[_HEIGHT]

    @property
    def _boxes(self) -> int:
        return self.block_m // math.prod(self.box)

    def _in_box(self, part: Size) -> Shape:
        return sizes.split_index(part, (self._boxes, math.prod(self.box) // wgmma.M))

    def _row(self, group: TapGroup, stage: Size, box: Size, line: int) -> Size:
        box_rows = self.copied_rows(group) // self._boxes
        return stage * self.stage_rows + box * box_rows + line * self._line_rows

    @functools.cached_property
    def _counts(self) -> Shape:
        return tuple(map(sizes.ceil_divide, self.window.plane, self.box))

    def _corner(self, tile: Size, box: Size) -> list[Size]:
        """Boxes beyond the last lie beyond the outermost axis."""
        outermost = min(self._mapped(tuple(range(len(self.box)))))
        place = (*[0] * outermost, *sizes.split_index(tile * self._boxes + box, (2, *self._counts[outermost + 1 :])))
        return [index * span for index, span in zip(place, self.box, strict=True)]

    def _mapped(self, items: tuple[T, ...]) -> tuple[T, ...]:
        """For the axes that descriptors need, in the order of shared memory."""
        *outer, _ = _in_lines(self.window.plane)
        return tuple(itertools.compress(_in_lines(items), (*(side != 1 for side in outer), True)))


def _in_lines(items: tuple[T, ...]) -> tuple[T, ...]:
    """In the order of shared memory, where the height is outermost."""
    return items[_HEIGHT], *items[:_HEIGHT], items[-1]


def loaders_for(kernel: Contraction, window: Window, block_m: int, block_k: int) -> Iterator[ConvLoader]:
    """One for each shape of box that fits a tile, without a halo and, where it saves copying, with one."""
    spans = [1 << power for power in range(_LONGEST_BOX_SIDE.bit_length())]
    sides = [[span for span in spans if span < 2 * sizes.typical(extent)] for extent in window.plane]
    shifts = [tap.shift[_HEIGHT] for tap in window.taps]
    reach = (max(shifts) - min(shifts)) * (kernel.unmasked_share == 1)
    for box in itertools.product(*sides):
        if math.prod(box) >= wgmma.M and block_m % math.prod(box) == 0:
            yield ConvLoader(kernel, window, block_m, block_k, box, has_halo=False)
            if (
                reach
                and 1 < box[_HEIGHT] <= _LONGEST_BOX_SIDE - reach
                and math.prod(box) >= box[_HEIGHT] * SWIZZLE_ROWS
            ):
                yield ConvLoader(kernel, window, block_m, block_k, box, has_halo=True)


def best_loaders(kernel: Contraction, window: Window, block_m: int, block_k: int) -> list[ConvLoader]:
    """Without a halo and with one: the least work and copying, and then the largest and widest box."""

    def cost(loader: ConvLoader) -> tuple[int, ...]:
        work = 3 * len(window.taps) * block_m + sum(map(loader.copied_rows, loader.groups))
        return sizes.typical(loader.tile_count) * work, -math.prod(loader.box), -loader.box[-1]

    loaders = list(loaders_for(kernel, window, block_m, block_k))
    kinds = ([own for own in loaders if own.has_halo == has_halo] for has_halo in (False, True))
    return [min(kind, key=cost) for kind in kinds if kind]
