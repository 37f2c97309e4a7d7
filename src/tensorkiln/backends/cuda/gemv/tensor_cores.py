"""GEMV by mma.sync, with the weights as its large operand, which go from memory straight into its registers.

A sum is the same in any order of k. So each thread loads whole vectors of both operands, and only renames their
elements to those that the instruction expects of it. Warps share out k, and add up their accumulators at the end.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.arch import SM_REGISTERS, VECTOR_BYTES, WARP_THREADS, Arch, Copy
from tensorkiln.backends.cuda.gemv.streaming import StreamingGemv
from tensorkiln.backends.cuda.printers.gluon_printer import Blocked, GluonPrinter
from tensorkiln.backends.cuda.tile import mma
from tensorkiln.backends.cuda.tile.cost import WORKING_REGISTERS
from tensorkiln.backends.cuda.tile.weight_tiles import WeightTile, WeightWindow, decoding_instructions, in_code_order
from tensorkiln.backends.cuda.tile.wgmma import QUAD, WORD_BYTES
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import GemvKernel
from tensorkiln.ir.scalars import Store
from tensorkiln.ir.sizes import Size, ceil_divide

_FEWEST_ROWS = 8
"""Of data, in one instruction."""
_MOST_STEPS, _ROW_VECTOR = 64, 8


def tactics(kernel: GemvKernel, arch: Arch) -> Iterator[TensorCoreGemv]:
    if arch.copy < Copy.CP_ASYNC or not arch.has_tensor_cores_for(kernel.arithmetic):
        return
    m = kernel.typical_extents[1]
    block_m = 1 if m == 1 else _FEWEST_ROWS if m <= _FEWEST_ROWS else 2 * _FEWEST_ROWS
    for columns, warps, loads in itertools.product((16, 32, 64), (2, 4, 8, 16), (4, 8, 16)):
        tactic = TensorCoreGemv(kernel, arch, block_m, columns // len(kernel.matrices), warps, loads * 8 // columns)
        is_filled = warps == 2 or tactic.block_k < 2 * sizes.high(kernel.k.extent)
        if tactic.block_n >= mma.MIN_TILE and tactic.stages > 0 and is_filled and tactic.steps <= _MOST_STEPS:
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
        return sums + (self.block_m == 1) * self._staged_width * self.dtype.itemsize

    @property
    def _rows(self) -> int:
        return max(self.block_m, _FEWEST_ROWS)

    @property
    def _row_layout(self) -> Blocked:
        width = sizes.next_power_of_two(self._depth)
        return Blocked.coalesced(self.block_m, width, _ROW_VECTOR, self.warps)

    @property
    def _staged_width(self) -> int:
        return sizes.next_power_of_two(self.steps) * self.block_k

    @property
    def _layout(self) -> Blocked:
        return Blocked((1, self.vector), (WARP_THREADS // QUAD, QUAD), (1, self.warps))

    @property
    def _registers(self) -> int:
        kernel, columns = self.kernel, len(self.kernel.matrices) * self.block_n
        parameters = len(kernel.packed.loads.present) - 1 if kernel.packed else 0
        loads = (load for load in scalars.loads(kernel.operands[0]) if kernel.k in load.variables)
        data_bytes = sum(load.dtype.itemsize * (self._rows if kernel.m in load.variables else 8) for load in loads)
        step = columns * (VECTOR_BYTES + WORD_BYTES * parameters) + (self.block_m > 1) * data_bytes * self.vector
        row = (self.block_m == 1) * self._depth * (6 if kernel.left_prologue else 2) // self._threads
        return (self.stages * step // 8 + columns * self._rows // 8 + row) // WORD_BYTES

    def fits(self) -> bool:
        return super().fits() and self._registers + WORKING_REGISTERS <= min(SM_REGISTERS // self._threads, 255)

    def estimate_us(self) -> float:
        columns, depth = len(self.kernel.matrices) * self.block_n, self.steps * self.block_k
        instructions = columns * depth * (decoding_instructions(self.kernel, rounded=True) + self._rows / 32)
        instructions += depth * (self._rows / 2 + self.block_m * self._prologue_instructions)
        instructions += 4 * self.warps * columns * self._rows + 100 * self._threads
        return self._streaming_us(instructions, self.stages * columns // 8)

    def _multiply(self, printer: GluonPrinter, first_m: Size, first_unit: Size) -> None:
        kernel, places, shape = self.kernel, range(len(self.kernel.matrices)), (self.block_n, self.block_k)

        def start(step: int) -> list[WeightTile]:
            return [
                WeightWindow(printer, kernel, self._layout, shape, first_unit, step * shape[1], at).load()
                for at in places
            ]

        in_flight = collections.deque(map(start, range(self.stages)))
        printer.use_layout(results := Blocked.coalesced(self._rows, self.block_n, 1, self.warps))
        row, unit = printer.lanes(self._rows, down=True), first_unit + printer.lanes(self.block_n, down=False)
        m, margin = (first_m, -row) if self.block_m == 1 else (first_m + row, kernel.m.extent - 1 - first_m - row)
        prepare = self._staged_row if self.block_m == 1 else self._loaded_rows
        data = prepare(printer, first_m, self._stores(m, margin, unit))
        layout = printer.layout(f"gl.NVMMADistributedLayout([2, 0], [{self.warps}, 1, 1], [1, 16, 8])")
        zeros = f"gl.full({(self.warps, self.block_n, self._rows)}, 0, tl.float32, {layout})"
        sums = [printer.emit(zeros, kernel.arithmetic.accumulator)] * len(places)
        for step, rows in enumerate(data):
            rows = printer.spread(mma.rounded(printer, kernel.arithmetic, rows), (self._rows, self.block_k))
            for place, tile in enumerate(in_flight.popleft()):
                both = f"{self._operand(printer, tile.operand, 0, layout)}, {self._operand(printer, rows, 1, layout)}"
                sums[place] = printer.emit(f'ampere.mma_v2({both}, {sums[place]}, "tf32")', sums[place].dtype)
            if step + self.stages < self.steps:
                in_flight.append(start(step + self.stages))
        printer.use_layout(results)
        totals = [printer.held(self._added_up(printer, own, results)) for own in sums]
        for store in self._stores(m, margin, unit, totals):
            printer.run(store)

    def _staged_row(self, printer: GluonPrinter, m: Size, stores: Sequence[Store]) -> Iterator[Operand]:
        """Waits, and gives each step's data. Eight threads need each element, so it goes through shared memory."""
        printer.use_layout(self._row_layout)
        k = printer.lanes(self._staged_width, down=False)
        self._start_constants(printer, self._data_at(m, k))
        self._wait(printer, stores)
        statistics = {node: printer.held(tile) for node, tile in self._statistics(printer, m, 1).items()}
        row = printer.spread(printer.scalar(self._data_at(m, k, statistics)), (1, self._staged_width))
        printer.stage_row("row", in_code_order(printer, self.kernel, row, self._row_layout), self.block_k)
        for step in range(self.steps):
            printer.use_layout(self._layout)
            yield printer.staged_part("row", step, self.block_k)

    def _loaded_rows(self, printer: GluonPrinter, first_m: Size, stores: Sequence[Store]) -> Iterator[Operand]:
        """The same for more rows. Loads come back in order, so a step's data are asked for as early as its weights."""
        self._wait(printer, stores)
        printer.use_layout(self._row_layout)
        statistics = self._statistics(printer, first_m + printer.lanes(self.block_m, down=True), self.block_m)
        printer.use_layout(self._layout)
        moved = {node: printer.held(printer.laid_out(tile, moves=True)) for node, tile in statistics.items()}
        m, k = first_m + printer.lanes(self.block_m, down=True), printer.lanes(self.block_k, down=False)
        values = [self._data_at(m, step * self.block_k + k, moved) for step in range(self.steps)]
        for step, value in enumerate(values):
            printer.use_layout(self._layout)
            for load in scalars.loads(*values[step : step + self.stages]):
                printer.scalar(load)
            yield in_code_order(printer, self.kernel, printer.scalar(value), self._layout)

    def _operand(self, printer: GluonPrinter, tile: Operand, side: int, parent: str) -> Operand:
        """As a batch with an entry for each warp."""
        rows, pair = tile.shape[0], WORD_BYTES // self.dtype.itemsize
        split, depth = (rows, self.warps, QUAD, self.vector // pair, pair), QUAD * self.vector
        order, shape = ((1, 0, 3, 2, 4), (rows, depth)) if side == 0 else ((1, 3, 2, 4, 0), (depth, rows))
        renamed = f"gl.reshape(gl.permute(gl.reshape({tile}, {split}), {order}), {(self.warps, *shape)})"
        return printer.emit(
            f"gl.convert_layout({renamed}, gl.DotOperandLayout({side}, {parent}, {pair}), True)", tile.dtype
        )

    def _added_up(self, printer: GluonPrinter, sums: Operand, results: Blocked) -> Operand:
        """One trip through shared memory brings every warp's share of a result to the same thread."""
        lanes, warps = ([1, *own] for own in (results.lanes, results.warps))
        layout = f"gl.BlockedLayout([1, 1, 1], {lanes}, {warps}, [2, 1, 0])"
        gathered = f"gl.convert_layout(gl.permute({sums}, (0, 2, 1)), {layout})"
        return printer.laid_out(printer.emit(f"gl.sum({gathered}, 0)", sums.dtype, shape=(self._rows, self.block_n)))
