"""Prefix sums and products: a CTA walks along its rows in one pass, with a carry from tile to tile.

Where rows are too few to fill the GPU, it is reduce-then-scan: several CTAs share a row, and a launch before gives the
total of each share. Unlike a decoupled look-back, that adds in a fixed order, so every run gives the same bits.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import LONGEST_SERIAL_SUM, Implementation, Tactic
from tensorkiln.backends.cuda.arch import CYCLES_PER_US, WARP_THREADS, Arch
from tensorkiln.backends.cuda.loops.tree_sums import accumulated
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import scheduler
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import ScanKernel, Slot
from tensorkiln.ir.scalars import Load, Reduction, Scalar, Store
from tensorkiln.ir.sizes import Axis, Size
from tensorkiln.ir.spans import length_of, spanning, term_at

_TILES = ((256, 1), (1024, 4), (2048, 4), (4096, 8), (8192, 16))
"""Elements and warps."""
_CTAS_PER_SM = (0, 2, 8)
_MOST_PARTS = 1024
_LAUNCH_CYCLES, _STEP_CYCLES, _RESIDENT_WARPS = 3000, 1100, 32
_SCANS = {Function.ADD: "tl.cumsum({0}, 1, dtype={0}.dtype)", Function.MULTIPLY: "tl.cumprod({0}, 1)"}


def tactics(kernel: ScanKernel, arch: Arch) -> Iterator[Tactic]:
    count, length = length_of(kernel.axes), kernel.along.extent
    is_strided = any(sizes.stride_along(load.offset, kernel.along) not in (0, 1, -1) for load in kernel.loads)
    for elements, warps in _TILES:
        for least_rows in (1, 32, 128) if is_strided and kernel.axes else (1,):
            width = max(min(sizes.next_power_of_two(sizes.high(length)), elements // least_rows), 2)
            rows = min(elements // width, sizes.next_power_of_two(sizes.high(count)))
            ctas = max(sizes.ceil_divide(sizes.typical(count), rows), 1)
            fewest = sizes.ceil_divide(sizes.high(length), width * LONGEST_SERIAL_SUM)
            most = min(sizes.ceil_divide(sizes.typical(length), width), _MOST_PARTS)
            for parts in sorted({max(min(own * arch.sms // ctas, most), fewest, 1) for own in _CTAS_PER_SM}):
                if 2 * rows * width > elements or warps == 1:
                    yield TiledScan(kernel, arch, rows, width, warps, parts)


@dataclass(frozen=True)
class TiledScan(Tactic):
    family = "loops"
    kernel: ScanKernel
    arch: Arch
    rows: int
    width: int
    warps: int
    parts: int
    """How many CTAs share a row."""

    @property
    def settings(self) -> str:
        return f"scan-{self.rows}x{self.width}-w{self.warps}" + f"-split{self.parts}" * (self.parts > 1)

    @property
    def _steps(self) -> Size:
        return sizes.ceil_divide(self.kernel.along.extent, self.width * self.parts)

    @property
    def _counts(self) -> tuple[Size, Size]:
        return sizes.ceil_divide(length_of(self.kernel.axes), self.rows), self.parts

    def estimate_us(self) -> float:
        kernel, arch, steps = self.kernel, self.arch, sizes.typical(self._steps)
        runs = [(kernel.along, self.width), (kernel.place, self.width), *((own, self.rows) for own in kernel.axes[-1:])]
        traffic = 0.0
        for load in kernel.loads:
            reach = max((count for axis, count in runs if sizes.stride_along(load.offset, axis) in (1, -1)), default=1)
            traffic += kernel.slots[load.buffer].typical_bytes * max(64 / (reach * load.dtype.itemsize), 1)
        warps = sizes.ceil_divide(sizes.typical(sizes.product(self._counts)), arch.sms) * self.warps
        per_thread = self.rows * self.width / (WARP_THREADS * self.warps)
        instructions = warps * steps * (60 + per_thread * (4 + len(kernel.nodes) / 2)) / 4
        latency = sizes.ceil_divide(warps, _RESIDENT_WARPS) * steps * (_STEP_CYCLES + 16 * per_thread)
        cycles = math.hypot(traffic / arch.memory_bytes_per_cycle, instructions, latency)
        return (cycles if self.parts == 1 else 1.5 * cycles + _LAUNCH_CYCLES) / CYCLES_PER_US

    def implement(self) -> Implementation:
        kernel, part = self.kernel, Axis("part", self.parts)
        whole = Reduction(kernel.term.dtype, kernel.function, (kernel.along,), kernel.term)
        if self.parts == 1:
            return self._launch(kernel, whole, None, scans=True)
        totals = Slot(whole.dtype, (*(axis.extent for axis in kernel.axes), self.parts))
        total = Load(whole.dtype, len(kernel.slots), sizes.flatten_index((*kernel.axes, part), totals.shape))
        kernel = dataclasses.replace(kernel, slots=(*kernel.slots, totals))
        shares = Reduction(whole.dtype, whole.function, (part,), total)
        launches = (self._launch(kernel, whole, shares, scans=scans) for scans in (False, True))
        return Implementation(tuple(launch.invocations[0] for launch in launches), workspace=(totals,))

    def _launch(self, kernel: ScanKernel, whole: Reduction, shares: Reduction | None, *, scans: bool) -> Implementation:
        """The one that scans; or else the one that stores the total of each share, which is the body of `shares`."""
        printer, function, tile = TritonPrinter(kernel, self.arch), kernel.function, (self.rows, self.width)
        grid, _, (down, part) = scheduler.grid(printer, self._counts)
        here = spanning(kernel.axes, down * self.rows + printer.lanes(self.rows, down=True))
        across = printer.lanes(self.width, down=False)
        identity = scalars.literal(function.identity(whole.dtype), whole.dtype)
        printer.wait_for_inputs()

        def reduced(term_at_step: Callable[[Size], Scalar], steps: Size) -> Operand:
            def add_step(step: Size, totals: Sequence[Operand]) -> None:
                printer.accumulate(function, totals[0], printer.scalar(here.scalar(term_at_step(step))))

            return printer.reduce_rows(function, accumulated(printer, [whole], tile, steps, add_step)[0])

        def position(step: Size) -> Size:
            return (part * self._steps + step) * self.width + across

        def earlier(step: Size) -> Scalar:
            assert shares is not None
            other = step * self.width + across
            return scalars.choose([part - 1 - other], term_at(shares, other), identity)

        if shares and not scans:
            total = reduced(lambda step: term_at(whole, position(step)), self._steps)
            (address,) = scalars.loads(term_at(shares, part))
            printer.run(here.store(Store(address.buffer, address.offset, printer.held(total))))
            return printer.finish(grid, self.warps)
        carry = printer.variable(identity.value, whole.dtype, (self.rows, 1))
        if shares:
            printer.accumulate(function, carry, reduced(earlier, sizes.ceil_divide(self.parts, self.width)))
        with printer.loop(self._steps) as step:
            terms = printer.spread(printer.scalar(here.scalar(term_at(whole, position(step)))), tile)
            scanned = printer.emit(_SCANS[function].format(terms), terms.dtype, terms)
            result = printer.held(printer.apply(function, printer.current(carry), scanned))
            printer.run(here.store(kernel.store_of(result, position(step))))
            printer.accumulate(function, carry, printer.reduce_rows(function, terms))
        return printer.finish(grid, self.warps)
