"""Producer-consumer pipelines through shared memory, for warp-specialised kernels."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.printers.gluon_printer import (
    WARPGROUP_WARPS,
)
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter, consumer_registers, launch_registers
from tensorkiln.backends.cuda.tile import wgmma
from tensorkiln.backends.cuda.tile.cost import WORKING_REGISTERS, K, TileTactic
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.sizes import Size

LEAST_WORKING_REGISTERS = 32
_SYSTEM_BYTES = 1024
"""That the driver keeps in each CTA."""
_RESERVED_BYTES, _RESERVED_STAGES = 2048, 36
"""For mbarriers, and for making TMA descriptors."""


def stage_room(arch: Arch, ctas_per_sm: int = 1) -> int:
    """The bytes of shared memory that stages may take."""
    return (arch.shared_bytes + _SYSTEM_BYTES) // ctas_per_sm - _SYSTEM_BYTES - _RESERVED_BYTES


def unreserved_bytes(stages: int) -> int:
    """For the mbarriers of a ring that is longer than `stage_room` allows for."""
    return max(stages - _RESERVED_STAGES, 0) * 2 * DType.INT64.itemsize


def spare_registers(consumers: int, columns: int, working: int = WORKING_REGISTERS, ctas_per_sm: int = 1) -> int:
    """Of each thread of that many warpgroups. It holds one value for every two columns of a 64-row accumulator."""
    return consumer_registers(consumers, ctas_per_sm) - columns // 2 - working


def can_start(consumers: int, columns: int, ctas_per_sm: int) -> bool:
    """ptxas wants a wgmma of that many columns to fit in the registers that a thread starts with."""
    return launch_registers(consumers, ctas_per_sm) - columns // 2 >= LEAST_WORKING_REGISTERS


@dataclass(frozen=True)
class WarpgroupRows(TileTactic[K]):
    """A tactic in which each consumer warpgroup has 64 of a tile's rows."""

    family = "specialised"
    consumers: int
    block_n: int

    @property
    def settings(self) -> str:
        return f"{self._block_m}x{self.block_n}"

    @property
    def _block_m(self) -> int:
        return self.consumers * wgmma.M


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages that TMA fills and wgmma empties. A position counts them through all laps."""

    name: str
    stages: int
    ctas: int = 1
    """Of a cluster, if they fill each other's stages. One is then free only once all are done with it."""
    only_wgmma_reads: bool = True

    def allocate(self, printer: RolePrinter, producers: int, consumers: int) -> None:
        _allocate(printer, f"{self.name}_full", self.stages, producers)
        _allocate(printer, f"{self.name}_empty", self.stages, consumers * self.ctas)

    def producer_acquire(self, printer: RolePrinter, position: Size, size_bytes: int) -> str:
        """Wait until a stage may be written, and expect that many bytes. Gives the mbarrier for the copies."""
        self._wait_until_empty(printer, position)
        printer.write(f"mbarrier.expect({self._barrier(printer, 'full', position)}, {size_bytes})")
        return self._barrier(printer, "full", position)

    def pace(self, printer: RolePrinter, position: Size, cycles: int) -> None:
        """In the first lap, keep a producer to one stage in that time.

        TMA serves its requests in order. A producer that filled all its stages at once would hold up the other's first.
        """
        with printer.if_negative(position - self.stages):
            spin = "again: mov.u32 $0, %clock; sub.u32 $0, $0, $1; setp.lt.u32 early, $0, $2; @early bra again;"
            due = printer.size32(sizes.minimum(position, self.stages) * cycles)
            printer.instruction(f"{{ .reg .pred early; {spin} }}", printer.start_cycles(), due)

    def producer_tail(self, printer: RolePrinter, position: Size) -> None:
        """Wait for all the stages before that position, as a CTA must outlive the others' arrivals."""
        with printer.loop(self.stages) as stage:
            self._wait_until_empty(printer, position + stage)

    def _wait_until_empty(self, printer: RolePrinter, position: Size) -> None:
        _wait(printer, self._barrier(printer, "empty", position), 1 - position // self.stages % 2)

    def consumer_wait(self, printer: RolePrinter, position: Size) -> None:
        self._skip_barrier(printer)
        _wait(printer, self._barrier(printer, "full", position), position // self.stages % 2)

    def consumer_release(self, printer: RolePrinter, position: Size, if_positive: Size = 1) -> None:
        if if_positive == 0:  # Triton 3.9 would delete the arrival, and its requests would fall to the next.
            return
        condition = isinstance(if_positive, int) or f"{printer.size(if_positive)} > 0"
        self._skip_barrier(printer)
        if self.ctas > 1:
            printer.instruction("in_every_cta;")
        printer.write(f"mbarrier.arrive({self._barrier(printer, 'empty', position)}, pred={condition})")

    def _skip_barrier(self, printer: RolePrinter) -> None:
        """A wgmma starts and ends in all four warps together, so one thread can speak for them."""
        if self.only_wgmma_reads:
            printer.instruction("no_barrier;")

    def _barrier(self, printer: RolePrinter, event: str, position: Size) -> str:
        return printer.at(f"{self.name}_{event}", position % self.stages)


@dataclass(frozen=True)
class OrderedBarrier:
    """Makes ping-pong consumers take turns at the tensor cores, so that one's epilogue hides behind another's MMAs."""

    consumers: int

    def allocate(self, printer: RolePrinter, warpgroups_each: int) -> None:
        if self.consumers > 1:
            _allocate(printer, "order", self.consumers, warpgroups_each)

    def wait(self, printer: RolePrinter, turn: Size, consumer: Size) -> None:
        """Turns count those of all consumers."""
        if self.consumers > 1:
            _wait(printer, printer.at("order", consumer), (sizes.ceil_divide(turn, self.consumers) + 1) % 2)

    def arrive(self, printer: RolePrinter, consumer: Size) -> None:
        if self.consumers > 1:
            printer.write(f"mbarrier.arrive({printer.at('order', (consumer + 1) % self.consumers)})")


def _allocate(printer: RolePrinter, name: str, count: int, arrivals: int) -> None:
    printer.allocate(name, DType.INT64, (sizes.round_up(count, WARPGROUP_WARPS), 1), "mbarrier.MBarrierLayout()")
    for first in range(0, count, WARPGROUP_WARPS):
        printer.instruction("no_barrier; in_every_warp;")
        printer.write(f"mbarrier.init({name}.index({first}), {arrivals})")


def _wait(printer: RolePrinter, barrier: str, parity: Size) -> None:
    """On a new mbarrier, parity 1 is the phase before the first, which counts as over."""
    printer.write(f"mbarrier.wait({barrier}, {printer.size(parity)})")
