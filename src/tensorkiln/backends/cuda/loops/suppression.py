"""Non-maximum suppression, a block of candidates at a time.

A round over a whole row would wait for memory several times. So a CTA holds one block in registers, drops what clashes
with the boxes that it has kept so far, and runs the rounds that fall in this block. It ends at the last that waits.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Tactic
from tensorkiln.backends.cuda.arch import WARP_THREADS, Arch
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import scheduler
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import Slot, SuppressionKernel
from tensorkiln.ir.primitives import Suppress
from tensorkiln.ir.scalars import Load, Store
from tensorkiln.ir.sizes import Size
from tensorkiln.ir.spans import length_of, spanning

_WIDEST_BLOCK, _SEARCHED_BLOCKS, _KEPT_AT_A_TIME = 256, 8, 16
_ROUND_US = 0.2


@dataclass(frozen=True)
class BlockedSuppression(Tactic):
    family = "loops"
    kernel: SuppressionKernel
    arch: Arch

    @property
    def settings(self) -> str:
        return f"suppression-{self._block}"

    @property
    def _count(self) -> Size:
        return length_of(self.kernel.row)

    @property
    def _block(self) -> int:
        return min(max(sizes.next_power_of_two(sizes.high(self._count)), WARP_THREADS), _WIDEST_BLOCK)

    def estimate_us(self) -> float:
        return _ROUND_US * sizes.typical(length_of(self.kernel.steps))

    def implement(self) -> Implementation:
        kernel, rounds = self.kernel, length_of(self.kernel.steps)
        lists = Slot(DType.INT32, (length_of(kernel.axes), places := sizes.maximum(rounds, 1)))
        printer = TritonPrinter(dataclasses.replace(kernel, slots=(*kernel.slots, lists)), self.arch)
        grid, row, _ = scheduler.grid(printer, [length_of(kernel.axes)])
        whole, down = spanning(kernel.axes, row).store(kernel.store), printer.lanes(self._block, down=True)

        def listed(place: Size) -> Load:
            return Load(DType.INT32, len(kernel.slots), row * places + place)

        printer.wait_for_inputs()
        kept = printer.variable(0, DType.INT32, ())
        with printer.loop(sizes.ceil_divide(self._end(printer, whole), self._block)) as block:
            own = block * self._block + down
            store = spanning(kernel.row, own).store(whole)
            before, earlier = printer.scalar(store.address), printer.index(printer.current(kept), rounds + 1)

            least = printer.variable(Suppress.KEPT, before.dtype, (self._block, _KEPT_AT_A_TIME))
            with printer.loop(sizes.ceil_divide(earlier, _KEPT_AT_A_TIME)) as step:
                place = sizes.minimum(step * _KEPT_AT_A_TIME + printer.lanes(_KEPT_AT_A_TIME, down=False), earlier - 1)
                printer.accumulate(Function.MINIMUM, least, _round(printer, store, before, printer.load(listed(place))))
            spared = printer.apply(Function.MINIMUM, before, printer.reduce_rows(Function.MINIMUM, least))

            states, first = printer.current(spared), printer.current(self._first_waiting(printer, spared, own))
            count, most = printer.size32(self._count), printer.size32(rounds)
            with printer.while_loop(f"({first} < {count}) & ({kept} < {most})"):
                chosen, entry = printer.current(first), listed(place := printer.index(printer.current(kept), places))
                printer.run(Store(entry.buffer, entry.offset, printer.held(chosen)))
                after = _round(printer, store, printer.current(states), chosen)
                following, more = self._first_waiting(printer, after, own), printer.size32(place + 1)
                printer.write(f"{states} = {after}", f"{first} = {following}", f"{kept} = {more}")
            printer.run(Store(store.buffer, store.offset, printer.held(printer.current(states)), store.conditions))
            printer.write("tl.debug_barrier()")
        launch = printer.finish(grid, self._block // WARP_THREADS)
        return Implementation(launch.invocations, workspace=(lists,))

    def _first_waiting(self, printer: TritonPrinter, states: Operand, own: Size) -> Operand:
        return printer.as_number(printer.reduce(Function.MINIMUM, _if_waiting(printer, states, own, self._count), 0))

    def _end(self, printer: TritonPrinter, whole: Store) -> Size:
        """One past the last candidate that waits."""
        width = self._block * _SEARCHED_BLOCKS
        ends = printer.variable(0, DType.INT32, (1, width))
        with printer.loop(sizes.ceil_divide(self._count, width)) as step:
            own = step * width + printer.lanes(width, down=False)
            states = printer.scalar(spanning(self.kernel.row, own).load(whole.address))
            printer.accumulate(Function.MAXIMUM, ends, _if_waiting(printer, states, own + 1, 0))
        return printer.index(printer.as_number(printer.reduce_rows(Function.MAXIMUM, ends)), self._count + 1)


def _if_waiting(printer: TritonPrinter, states: Operand, chosen: Size, otherwise: Size) -> Operand:
    waits = printer.apply(Function.EQUAL, states, printer.literal(Suppress.WAITING, states.dtype))
    return printer.apply(Function.WHERE, waits, printer.size32(chosen), printer.size32(otherwise))


def _round(printer: TritonPrinter, store: Store, states: Operand, first: Operand) -> Operand:
    """The states after a round that keeps `first`."""
    held = {store.address: printer.held(states)} | dict.fromkeys(scalars.reductions_of(store), printer.held(first))
    return printer.scalar(scalars.Substitution({}, replace=scalars.swapping(held)).scalar(store.value))
