"""A step of an LSTM, GRU or RNN as one kernel: a CTA's columns are all the gates of its hidden units.

A step is bound by latency. So where a tile of weights is the whole depth, it is loaded before the PDL wait.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Packing
from tensorkiln.backends.cuda.arch import WARP_THREADS, Arch, Copy
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import cost, mma, operands, scheduler
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import CellKernel
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import ceil_divide

_TILES = (
    (16, 16, 2),
    (16, 16, 4),
    (16, 32, 4),
    (16, 64, 8),
    (32, 32, 4),
    (32, 64, 8),
    (64, 64, 4),
    (64, 128, 8),
    (128, 128, 8),
)
"""Rows, columns over all gates, and warps."""
_MOST_HELD_WORDS = 200


def reference(kernel: CellKernel, arch: Arch) -> RecurrentCell:
    return RecurrentCell(kernel, arch, 16, 32, 16, warps=4, stages=1)


def tactics(kernel: CellKernel, arch: Arch) -> Iterator[RecurrentCell]:
    _, m, _, _, k = kernel.typical_extents
    dtype, tensor_cores = kernel.arithmetic.operands, arch.has_tensor_cores_for(kernel.arithmetic)
    block_ks = mma.block_ks(dtype, k, most_bytes=512)[-2:] if tensor_cores else mma.block_ks(dtype, k)[-1:]
    for (block_m, block_n, warps), block_k in itertools.product(_TILES, dict.fromkeys((*block_ks, mma.padded(k)))):
        words = (block_m + block_n) * block_k * dtype.itemsize // (4 * WARP_THREADS * warps)
        if block_m <= mma.padded(m) and words <= _MOST_HELD_WORDS and (tensor_cores or block_k in block_ks):
            is_pipelined = block_k < k and arch.copy >= Copy.CP_ASYNC
            yield RecurrentCell(kernel, arch, block_m, block_n, block_k, warps, 3 if is_pipelined else 1)


@dataclass(frozen=True)
class RecurrentCell(cost.TileTactic[CellKernel]):
    family = "products"
    block_m: int
    block_n: int
    """Over all gates."""
    block_k: int
    warps: int
    stages: int

    @property
    def settings(self) -> str:
        return f"cell-{self.block_m}x{self.block_n}x{self.block_k}-w{self.warps}-s{self.stages}"

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.block_m + self.block_n) * self.block_k * self.dtype.itemsize

    @property
    def _gates(self) -> int:
        return sizes.next_power_of_two(sizes.high(self.kernel.tap.extent))

    @property
    def _counts(self) -> sizes.Shape:
        batch, m, n, _, _ = (axis.extent for axis in self.kernel.all_axes)
        return batch, ceil_divide(m, self.block_m), ceil_divide(n * self._gates, self.block_n)

    def estimate_us(self) -> float:
        area, steps = self.block_m * self.block_n, ceil_divide(self.kernel.typical_extents[-1], self.block_k)
        loaded = (self.block_m + self.block_n * (0.5 if steps == 1 else 1)) * self.block_k
        busy = steps * (self.mma_cycles(area * self.block_k, self.block_m) + self.load_cycles(loaded))
        ending = area / self._gates * len(self.kernel.nodes) / (WARP_THREADS * self.warps)
        occupancy = self.occupancy(self.warps, 2 * area // (WARP_THREADS * self.warps))
        ctas = max(sizes.typical(sizes.product(self._counts)), 1)
        return self.grid_us(ctas, occupancy, busy + 300 * steps + 4 * ending, busy + ending)

    def implement(self) -> Implementation:
        kernel, printer, units = self.kernel, TritonPrinter(self.kernel, self.arch), self.block_n // self._gates
        groups, _, width, _, depth = kernel.typical_extents
        padded = (groups, sizes.round_up(width, units), self._gates, sizes.round_up(depth, self.block_k))
        packing = Packing(padded, padded, (0, 1, 2, 3), kernel.arithmetic.tf32)
        grid, _, (batch, m_tile, n_tile) = scheduler.grid(printer, self._counts)
        m, fixed = m_tile * self.block_m + printer.lanes(self.block_m, down=True), {kernel.batch: batch}
        lanes = {kernel.m: m, kernel.n: n_tile * units + printer.lanes(units, down=False)}
        column = (batch * self._counts[2] + n_tile) * self.block_n + printer.lanes(self.block_n, down=False)

        def weights(step: sizes.Size) -> Operand:
            k = step * self.block_k + printer.lanes(self.block_k, down=True)
            return printer.load(Load(kernel.right.dtype, kernel.right.buffer, column * padded[-1] + k))

        steps = ceil_divide(depth, self.block_k)
        if steps == 1:
            weights(0)
        value = operands.tile_at(lanes, fixed).scalar(kernel.store.value)
        early = [load for load in scalars.loads(value) if not load.is_gather]
        # The projected inputs of a long sequence have left L2 by the time that their step comes.
        for load in early if self.arch.has_pdl else ():
            printer.prefetch_tile(load)
        printer.wait_for_inputs()
        for load in early:
            printer.scalar(load)
        total = printer.variable(0, kernel.arithmetic.accumulator, (self.block_m, self.block_n))
        with printer.loop(steps) as step:
            k = step * self.block_k + printer.lanes(self.block_k, down=False)
            state = operands.load_a(printer, kernel, m, k, fixed, self.block_m, self.block_k)
            mma.accumulate(printer, kernel.arithmetic, state, weights(step), total)
        gates = {
            scalars.Gate(total.dtype, at): printer.held(own)
            for at, own in enumerate(_unzipped(printer, total, self._gates))
        }
        printer.run(operands.tile_at(lanes, fixed, replace=scalars.swapping(gates)).store(kernel.store))
        return printer.finish(grid, self.warps, self.stages, {kernel.right.buffer: packing})


def _unzipped(printer: TritonPrinter, tile: Operand, count: int) -> list[Operand]:
    """That many tiles, which take its columns in turn."""
    if count == 1:
        return [tile]
    halves = printer.unzipped(tile, (tile.shape[0], tile.shape[1] // 2))
    even, odd = (_unzipped(printer, half, count // 2) for half in halves)
    return [own for pair in zip(even, odd, strict=True) for own in pair]
