"""GEMV by mma.sync, with the weights as its large operand, which go from memory straight into its registers.

A sum is the same in any order of k. So each thread loads whole vectors of both operands, and only renames their
elements to those that the instruction expects of it. Warps share out k, and add up their accumulators at the end.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln.backends.cuda.arch import VECTOR_BYTES, WARP_THREADS, Arch, Copy
from tensorkiln.backends.cuda.gemv.streaming import StreamingGemv
from tensorkiln.backends.cuda.printers.gluon_printer import Blocked, GluonPrinter
from tensorkiln.backends.cuda.tile import mma, operands
from tensorkiln.backends.cuda.tile.weight_tiles import WeightTile, decoding_instructions
from tensorkiln.backends.cuda.tile.wgmma import QUAD, WORD_BYTES
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import GemvKernel
from tensorkiln.ir.sizes import Size, ceil_divide

_FEWEST_ROWS = 8
"""Of data, in one instruction."""
_MOST_STEPS = 64


def tactics(kernel: GemvKernel, arch: Arch) -> Iterator[TensorCoreGemv]:
    if arch.copy < Copy.CP_ASYNC or not arch.has_tensor_cores_for(kernel.arithmetic):
        return
    m = kernel.typical_extents[1]
    block_m = 1 if m == 1 else _FEWEST_ROWS if m <= _FEWEST_ROWS else 2 * _FEWEST_ROWS
    for columns, warps, loads in itertools.product((16, 32, 64), (2, 4, 8, 16), (8, 16)):
        tactic = TensorCoreGemv(kernel, arch, block_m, columns // len(kernel.matrices), warps, loads * 8 // columns)
        is_filled = warps == 2 or tactic.block_k < 2 * sizes.high(kernel.k.extent)
        if tactic.block_n >= mma.MIN_TILE and is_filled and tactic.steps <= _MOST_STEPS:
            yield TensorCoreGemv(kernel, arch, block_m, tactic.block_n, warps, min(tactic.stages, tactic.steps))


@dataclass(frozen=True)
class TensorCoreGemv(StreamingGemv):
    stages: int
    """How many steps' weights are in flight."""

    @property
    def settings(self) -> str:
        return f"gemv-mma-{self.block_m}x{self.block_n}-w{self.warps}-s{self.stages}"

    @property
    def group(self) -> str:
        return f"gemv-mma-{self.block_n}"

    @property
    def block_k(self) -> int:
        return self.warps * QUAD * self.vector

    @property
    def steps(self) -> int:
        return ceil_divide(self._depth, self.block_k)

    @property
    def shared_bytes(self) -> int:
        sums = self.warps * self.block_n * self._rows * WORD_BYTES
        return sums + self._is_staged * self._staged_width * self.dtype.itemsize

    @property
    def _rows(self) -> int:
        return max(self.block_m, _FEWEST_ROWS)

    @property
    def _is_staged(self) -> bool:
        """Eight threads hold each element of a lone row. They take it from shared memory, which computes it once."""
        return self.block_m == 1 and self.kernel.left_prologue is not None

    @property
    def _staged_width(self) -> int:
        return sizes.next_power_of_two(self.steps) * self.block_k

    @property
    def _layout(self) -> Blocked:
        return Blocked((1, self.vector), (WARP_THREADS // QUAD, QUAD), (1, self.warps))

    def estimate_us(self) -> float:
        columns, depth = len(self.kernel.matrices) * self.block_n, self.steps * self.block_k
        instructions = columns * depth * (decoding_instructions(self.kernel, rounded=True) + self._rows / 32)
        instructions += depth * (self._rows / 2 + (1 if self._is_staged else self._rows) * self._prologue_instructions)
        instructions += 4 * self.warps * columns * self._rows + 100 * self._threads
        loads = self.stages * columns // 8
        registers = loads * VECTOR_BYTES // WORD_BYTES + (columns * self._rows + 2 * self._rows * self.vector) // 32
        return self._streaming_us(instructions, registers, loads)

    def _multiply(self, printer: GluonPrinter, first_m: Size, first_unit: Size) -> None:
        kernel, places = self.kernel, range(len(self.kernel.matrices))

        def start(step: int) -> list[WeightTile]:
            shape = self.block_n, self.block_k
            return [WeightTile(printer, kernel, at, first_unit, step * self.block_k, shape, self._layout) for at in places]

        in_flight = collections.deque(map(start, range(self.stages)))
        results = Blocked.coalesced(self._rows, self.block_n, 1, self.warps)
        printer.use_layout(results)
        row, unit = printer.lanes(self._rows, down=True), first_unit + printer.lanes(self.block_n, down=False)
        m, margin = (first_m, -row) if self.block_m == 1 else (first_m + row, kernel.m.extent - 1 - first_m - row)
        data_at = self._data(printer, first_m, lambda: self._wait(printer, self._stores(m, margin, unit)))
        layout = printer.layout(f"gl.NVMMADistributedLayout([2, 0], [{self.warps}, 1, 1], [1, 16, 8])")
        zeros = f"gl.full({(self.warps, self.block_n, self._rows)}, 0, tl.float32, {layout})"
        sums = [printer.emit(zeros, kernel.arithmetic.accumulator)] * len(places)
        for step in range(self.steps):
            data = self._operand(printer, data_at(step), 1, layout)
            for place, tile in enumerate(in_flight.popleft()):
                weights = self._operand(printer, tile.operand, 0, layout)
                sums[place] = printer.emit(f'ampere.mma_v2({weights}, {data}, {sums[place]}, "tf32")', sums[place].dtype)
            if step + self.stages < self.steps:
                in_flight.append(start(step + self.stages))
        printer.use_layout(results)
        totals = [printer.held(self._added_up(printer, own, results)) for own in sums]
        for store in self._stores(m, margin, unit, totals):
            printer.run(store)

    def _data(self, printer: GluonPrinter, first_m: Size, wait: Callable[[], None]) -> Callable[[int], Operand]:
        """Waits, and does the work on whole rows. Gives a function for each step's tile."""
        kernel, shape = self.kernel, (self._rows, self.block_k)
        printer.use_layout(self._row_layout(self.block_m))
        m = first_m + (printer.lanes(self.block_m, down=True) if self.block_m > 1 else 0)
        whole = printer.lanes(self._staged_width, down=False) if self._is_staged else 0
        if self._is_staged:
            self._start_constants(printer, self._data_at(m, whole))
        wait()
        printer.use_layout(self._row_layout(self.block_m))
        statistics = self._statistics(printer, m, self.block_m)
        if self._is_staged:
            value = self._data_at(m, whole, {node: printer.held(tile) for node, tile in statistics.items()})
            printer.stage_row("row", printer.spread(printer.scalar(value), (1, self._staged_width)), self.block_k)
        printer.use_layout(self._layout)
        moved = {node: printer.held(printer.laid_out(tile, moves=True)) for node, tile in statistics.items()}
        m = first_m + (printer.lanes(self.block_m, down=True) if self.block_m > 1 else 0)

        def at(step: int) -> Operand:
            printer.use_layout(self._layout)
            if self._is_staged:
                tile = printer.staged_part("row", step, self.block_k)
            else:
                tile = printer.scalar(self._data_at(m, step * self.block_k + printer.lanes(shape[1], down=False), moved))
            return printer.spread(mma.rounded(printer, kernel.arithmetic, tile), shape)

        return at

    def _operand(self, printer: GluonPrinter, tile: Operand, side: int, parent: str) -> Operand:
        """As a batch with an entry for each warp. Four-bit codes are decoded in pairs that lie four apart."""
        rows, pair = tile.shape[0], WORD_BYTES // self.dtype.itemsize
        apart = 4 if self.kernel.weight_bits == 4 else 1
        split = rows, self.warps, QUAD, self.vector // (pair * apart), pair, apart
        depth = QUAD * self.vector
        order, shape = ((1, 0, 3, 5, 2, 4), (rows, depth)) if side == 0 else ((1, 3, 5, 2, 4, 0), (depth, rows))
        renamed = f"gl.reshape(gl.permute(gl.reshape({tile}, {split}), {order}), {(self.warps, *shape)})"
        return printer.emit(f"gl.convert_layout({renamed}, gl.DotOperandLayout({side}, {parent}, {pair}), True)", tile.dtype)

    def _added_up(self, printer: GluonPrinter, sums: Operand, results: Blocked) -> Operand:
        """One trip through shared memory brings every warp's share of a result to the same thread."""
        lanes, warps = ([1, *own] for own in (results.lanes, results.warps))
        gathered = f"gl.convert_layout(gl.permute({sums}, (0, 2, 1)), gl.BlockedLayout([1, 1, 1], {lanes}, {warps}, [2, 1, 0]))"
        return printer.laid_out(printer.emit(f"gl.sum({gathered}, 0)", sums.dtype, shape=(self._rows, self.block_n)))
