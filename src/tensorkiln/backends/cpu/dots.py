"""The tactic for INT8 convolutions and matrix products, by instructions that sum several products in each lane.

VNNI's takes four unsigned bytes by four signed ones. The instruction that AVX2 has for bytes saturates, so without
VNNI the operands are widened, and taken two at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.base import Packing, Tactic
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm import LlvmPrinter
from tensorkiln.backends.cpu.products import RegisterTile, tile_shapes
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.sizes import Axis, Size

_LONGEST_STAGED_RUN = 1024
_UNSIGNED_OFFSET = 128
_PAIRS = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_QUADS = {8: "x86.avx512.vpdpbusd.256", 16: "x86.avx512.vpdpbusd.512"}


def dot_tiles(kernel: Contraction, isa: InstructionSet) -> list[Tactic]:
    is_dense = kernel.k.extent == 1 or sizes.stride_along(kernel.left.offset, kernel.k) == 1
    if not (kernel.has_weights and is_dense):
        return []
    # Without VNNI, each product needs a register on its way to the sum.
    shapes = tile_shapes(kernel, isa, spare_registers=1 if isa.has_vnni else 2)
    return [DotTile(kernel, *shape, vnni=isa.has_vnni) for shape in shapes]


@dataclass(frozen=True)
class _WithStarts(Packing):
    """The weights, and then for each column the int32 that undoes adding 128 to all of the data."""

    @property
    def length(self) -> int:
        return super().length + DType.INT32.itemsize * math.prod(self.padded[:2])

    def apply(self, array: Array) -> Array:
        starts = np.zeros(self.padded[:2], np.int32)
        starts[:, : array.shape[1]] = -_UNSIGNED_OFFSET * array.sum((2, 3), np.int32)
        return np.concatenate([super().apply(array).ravel(), starts.ravel().view(np.int8)])


@dataclass(frozen=True)
class DotTile(RegisterTile):
    """Each run of the tile's data is first staged in the type that the instruction takes."""

    family = "dots"
    vnni: bool = False

    @property
    def _staged_type(self) -> DType:
        return DType.INT8 if self.vnni else DType.INT16

    @property
    def _group(self) -> int:
        """How many terms a lane takes at once."""
        return DType.INT32.itemsize // self._staged_type.itemsize

    def _cycles_a_term(self) -> float:
        sums = self.rows * self.vectors
        step = max(sums / 2, 4) + self.vectors / 8 if self.vnni else sums / 2 + self.vectors / 3
        return (step + self.rows / 8) / self._group + self.rows / self.lanes / self._group

    def _packing(self) -> Packing:
        """[batch, panel, tap, group of terms, column, term]."""
        batch, _, n, taps, k = self.kernel.typical_extents
        panels, groups = -(-n // self.width), -(-k // self._group)
        return (_WithStarts if self.vnni else Packing)(
            (batch, panels * self.width, taps, groups * self._group),
            (batch, panels, self.width, taps, groups, self._group),
            (0, 1, 3, 4, 2, 5),
        )

    def _sums(self, printer: LlvmPrinter, batch: Size, tile: Size, panel: Size) -> list[Operand]:
        depth = sizes.high(self.kernel.k.extent)
        longest = min(depth, _LONGEST_STAGED_RUN)
        pitch = sizes.round_up(longest, self.lanes * self._group)
        stage = printer.buffer(printer.stack_buffer(self._staged_type, self.rows * pitch), self._staged_type)
        staged = [printer.advanced(stage, row * pitch) for row in range(self.rows)]
        tap = Axis("tap_number", self.kernel.tap.extent)

        def take(first: Size, count: int, sums: list[Operand]) -> list[Operand]:
            runs = [printer.advanced(self._run(printer, start), first) for start in self._row_starts(batch, tile, tap)]
            self._stage(printer, runs, staged, count)
            groups = -(-count // self._group)
            unroll = next(number for number in (2, 3, 1) if groups % number == 0)
            with printer.loop(block := Axis(printer.fresh_name("block"), groups // unroll), sums) as loop:
                done = (tap * self._packing().padded[-1] + first) // (unroll * self._group) + block
                self._prefetch(printer, batch, tile, panel, done, unroll * self._group)
                for k in ((unroll * block + shift) * self._group for shift in range(unroll)):
                    data = [printer.advanced(row, k) for row in staged]
                    self._step(printer, data, self._packed_offset(batch, panel, tap, first + k), loop.values)
            return loop.values

        with printer.loop(tap, self._starts(printer, batch, panel)) as over_taps:
            with printer.loop(part := Axis("part", depth // longest), over_taps.values) as over_parts:
                over_parts.values = take(part * longest if part.extent != 1 else 0, longest, over_parts.values)
            rest = depth % longest
            over_taps.values = take(depth - rest, rest, over_parts.values) if rest else over_parts.values
        return over_taps.values

    def _starts(self, printer: LlvmPrinter, batch: Size, panel: Size) -> list[Operand]:
        if not self.vnni:
            return [printer.spread(printer.literal(0, DType.INT32), (self.lanes,))] * (self.rows * self.vectors)
        padded = self._packing().padded
        weights = printer.buffer(self.kernel.right.buffer, DType.INT8)
        starts = _as_words(printer.advanced(weights, math.prod(padded)))
        columns = (batch * padded[1] + panel * self.width + vector * self.lanes for vector in range(self.vectors))
        return [printer.read(printer.advanced(starts, column), (self.lanes,)) for column in columns] * self.rows

    def _stage(self, printer: LlvmPrinter, runs: Sequence[Operand], staged: Sequence[Operand], count: int) -> None:
        """What follows the last term in its group is left as it is, since its weights are zeros."""
        width = self.lanes * self._group

        def move(start: Size, length: int) -> None:
            for run, row in zip(runs, staged, strict=True):
                terms = printer.cast(printer.read(printer.advanced(run, start), (length,)), self._staged_type)
                if self.vnni:
                    terms = printer.instruction("xor", terms, printer.literal(-_UNSIGNED_OFFSET, DType.INT8))
                printer.put(printer.advanced(row, start), terms)

        if count >= width:
            with printer.loop(vector := Axis(printer.fresh_name("staged"), count // width)):
                move(vector * width, width)
        if count % width:
            move(count - count % width, count % width)

    def _step(self, printer: LlvmPrinter, data: Sequence[Operand], offset: Size, sums: list[Operand]) -> None:
        """Add one group of terms to all the sums."""
        width, packed = self.lanes * self._group, printer.buffer(self.kernel.right.buffer, DType.INT8)
        weights = [
            printer.cast(printer.read(printer.advanced(packed, offset + vector * width), (width,)), self._staged_type)
            for vector in range(self.vectors)
        ]
        for row, pointer in enumerate(data):
            terms = printer.spread(printer.read(_as_words(pointer)), (self.lanes,))
            for place, vector in enumerate(weights, row * self.vectors):
                if self.vnni:
                    words = printer.bitcast(vector, DType.INT32)
                    sums[place] = printer.machine_intrinsic(_QUADS[self.lanes], DType.INT32, sums[place], terms, words)
                else:
                    pairs = printer.bitcast(terms, DType.INT16)
                    products = printer.machine_intrinsic(_PAIRS[self.lanes], DType.INT32, pairs, vector)
                    sums[place] = printer.instruction("add", sums[place], products)


def _as_words(pointer: Operand) -> Operand:
    return dataclasses.replace(pointer, dtype=DType.INT32)
