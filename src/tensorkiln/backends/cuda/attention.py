"""The tactic for attention, after FlashAttention-2 (Dao, 2023): scores never leave the registers."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.base import Choices, Implementation, Tactic
from tensorkiln.backends.cuda.gpus import CYCLES_A_MICROSECOND, Gpu
from tensorkiln.backends.cuda.loops import power_of_two_from
from tensorkiln.backends.cuda.triton_printer import TritonPrinter, dot
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import binding
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.ir.scalars import Load, Substitution
from tensorkiln.ir.sizes import Axis, Size

_FLOAT = DType.FLOAT32
_SMALLEST_TILE = 16


def attention_tactics(kernel: AttentionKernel, gpu: Gpu) -> Choices:
    return Choices(QueryBlock(kernel, gpu, rows=16, keys=16, warps=4, stages=1), list(_blocks(kernel, gpu)))


def _padded(axis: Axis) -> int:
    return max(power_of_two_from(sizes.high(axis.extent)), _SMALLEST_TILE)


def _blocks(kernel: AttentionKernel, gpu: Gpu) -> Iterator[Tactic]:
    tensor_cores = gpu.has_tensor_cores_for(kernel.arithmetic)
    shapes = ((16, 1), (16, 4), (32, 2), (64, 4), (128, 4), (128, 8)) if tensor_cores else ((16, 4), (32, 4))
    for (rows, warps), keys in itertools.product(shapes, (16, 32, 64, 128) if tensor_cores else (16, 32)):
        sums_a_thread = rows * (keys + _padded(kernel.n)) // (32 * warps)
        if rows <= _padded(kernel.m) and keys <= _padded(kernel.key) and sums_a_thread <= 160:
            is_pipelined = gpu.has_async_copies and keys < sizes.high(kernel.key.extent)
            tactics = (
                QueryBlock(kernel, gpu, rows, keys, warps, stages) for stages in ((2, 3) if is_pipelined else (1,))
            )
            yield from (tactic for tactic in tactics if tactic.shared_bytes <= gpu.shared_bytes)


@dataclass(frozen=True)
class QueryBlock(Tactic):
    """A block has `rows` queries, and takes `keys` keys a step. It rescales its sums as the largest score grows."""

    family = "attention"
    kernel: AttentionKernel
    gpu: Gpu
    rows: int
    keys: int
    warps: int
    stages: int

    @property
    def settings(self) -> str:
        return f"{self.rows}x{self.keys}-w{self.warps}-s{self.stages}"

    @property
    def kin(self) -> str:
        return f"{self.rows}x{self.keys}-{self.warps}"

    @property
    def shared_bytes(self) -> int:
        depth, columns = _padded(self.kernel.depth), _padded(self.kernel.n)
        return (
            self.rows * depth + self.stages * self.keys * (depth + columns)
        ) * self.kernel.arithmetic.operands.itemsize

    def estimate_us(self) -> float:
        """The larger, softly, of the time of the waves of blocks and that of a processor's share of the work."""
        kernel, gpu = self.kernel, self.gpu
        batch, m, keys, *_ = kernel.typical_extents
        steps, width = -(-keys // self.keys), _padded(kernel.depth) + _padded(kernel.n)
        per_processor = -(-batch * -(-m // self.rows) // gpu.processors)
        registers = min(self.rows * (self.keys + width) // (32 * self.warps) + 48, 255) * 32 * self.warps
        resident = max(min(gpu.shared_bytes // self.shared_bytes, 65536 // registers), 1)
        macs = gpu.macs_a_cycle(kernel.arithmetic) / (2 if gpu.has_warp_group_products and self.rows < 64 else 1)
        loading = self.keys * width * kernel.arithmetic.operands.itemsize / 56
        work = self.rows * self.keys * (width / macs + 0.1) + loading + self.rows * width / 100 + 60
        alone = work * max(4 / self.warps, 1) + 500
        cycles = math.hypot(-(-per_processor // resident) * (steps * alone + 1500), per_processor * steps * work)
        return (2800 + cycles) / CYCLES_A_MICROSECOND

    def implement(self) -> Implementation:
        kernel, printer = self.kernel, TritonPrinter(self.kernel, self.gpu)
        depth, columns = _padded(kernel.depth), _padded(kernel.n)
        grid, (batch, down) = printer.block((kernel.batch.extent, sizes.ceil_divide(kernel.m.extent, self.rows)))
        m, n = down * self.rows + printer.lanes(self.rows, down=True), printer.lanes(columns, down=False)

        def at(places: dict[Axis, Size]) -> Substitution:
            limits = {axis: axis.extent - 1 - place for axis, place in places.items()}
            return Substitution(binding([kernel.batch, *places], [batch, *places.values()]), limits)

        def tile(load: Load, shape: tuple[int, int], places: dict[Axis, Size]) -> Operand:
            beyond = scalars.unproved(axis.extent - 1 - place for axis, place in places.items())
            own = at(places).load(load)
            masked = dataclasses.replace(own, conditions=scalars.unproved(own.conditions + beyond))
            return printer.rounded_for(kernel.arithmetic, printer.spread(printer.load(masked), shape))

        printer.wait_for_inputs()
        queries = tile(
            kernel.queries, (self.rows, depth), {kernel.m: m, kernel.depth: printer.lanes(depth, down=False)}
        )
        largest, total = (printer.variable(start, _FLOAT, (self.rows, 1)) for start in (-math.inf, 0))
        sums = printer.variable(0, _FLOAT, (self.rows, columns))
        with printer.loop(sizes.ceil_divide(kernel.key.extent, self.keys)) as step:
            across, along = (step * self.keys + printer.lanes(self.keys, down=side) for side in (False, True))
            keys = tile(
                kernel.keys, (depth, self.keys), {kernel.key: across, kernel.depth: printer.lanes(depth, down=True)}
            )
            values = tile(kernel.values, (self.keys, columns), {kernel.key: along, kernel.n: n})
            dots = printer.emit(
                dot(kernel.arithmetic, queries, keys), _FLOAT, queries, keys, shape=(self.rows, self.keys)
            )
            printer.bind(scalars.Dot(_FLOAT), dots)
            score = at({kernel.m: m, kernel.key: across}).scalar(kernel.score)
            scores = printer.scalar(
                scalars.choose([kernel.key.extent - 1 - across], score, scalars.literal(-math.inf, _FLOAT))
            )
            self._accumulate(printer, scores, values, largest, total, sums)
        total, sums = printer.current(total), printer.current(sums)
        zero, one = printer.literal(0, _FLOAT), printer.literal(1, _FLOAT)
        means = printer.apply(Function.MULTIPLY, sums, printer.apply(Function.DIVIDE, one, total))
        if kernel.zeroes_undefined_rows:
            means = printer.apply(Function.WHERE, printer.apply(Function.LESS, zero, total), means, zero)
        printer.bind(scalars.Accumulator(_FLOAT), means)
        printer.run(at({kernel.m: m, kernel.n: n}).store(kernel.store))
        return Implementation((printer.finish(grid, warps=self.warps, stages=self.stages),))

    def _accumulate(
        self, printer: TritonPrinter, scores: Operand, values: Operand, largest: Operand, total: Operand, sums: Operand
    ) -> None:
        apply, arithmetic = printer.apply, self.kernel.arithmetic
        before = printer.current(largest)
        after = apply(Function.MAXIMUM, before, printer.combine_columns(Function.MAXIMUM, scores))
        all_masked = apply(Function.EQUAL, after, printer.literal(-math.inf, _FLOAT))
        shift = apply(Function.WHERE, all_masked, printer.literal(0, _FLOAT), after)
        decay, weights = (apply(Function.EXP, apply(Function.SUBTRACT, item, shift)) for item in (before, scores))
        added = printer.combine_columns(Function.ADD, weights)
        decayed = apply(Function.MULTIPLY, printer.current(sums), decay)
        product = dot(arithmetic, printer.rounded_for(arithmetic, weights), values, decayed)
        printer.write(f"{largest} = {after}", f"{total} = {total} * {decay} + {added}", f"{sums} = {product}")
