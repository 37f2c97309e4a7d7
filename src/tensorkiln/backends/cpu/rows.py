"""Scans in one pass, and a least-significant-digit radix sort. Threads share out the rows."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.base import Choices, Implementation, Tactic
from tensorkiln.backends.cpu.gemm.tiled import CYCLES_PER_US
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm.printer import LlvmPrinter
from tensorkiln.backends.cpu.loops import loop_tactics
from tensorkiln.backends.cpu.vector_loops import Step, sweep
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import binding
from tensorkiln.ir.kernels import RowKernel, ScanKernel, Slot, SortKernel
from tensorkiln.ir.scalars import Accumulator, Load, Scalar, Store, Substitution
from tensorkiln.ir.sizes import Axis, Size

_DIGIT_BITS = (5, 8, 11)
_LONGEST_COUNTED_ROW = 256


def row_tactics(kernel: RowKernel, isa: InstructionSet) -> Choices:
    if isinstance(kernel, ScanKernel):
        return Choices(
            SerialScan(kernel, 1), [SerialScan(kernel, lanes) for lanes in (1, isa.lanes)[: 1 + bool(kernel.axes)]]
        )
    assert isinstance(kernel, SortKernel)
    counting = loop_tactics(kernel.as_loops(), isa)
    is_short = sizes.high(kernel.along.extent) <= _LONGEST_COUNTED_ROW
    radix = (RadixSort(kernel, bits) for bits in _DIGIT_BITS)
    return Choices(counting.reference, [*radix, *(counting.others if is_short else ())])


def _terms(kernel: RowKernel) -> int:
    return sizes.typical(sizes.product(axis.extent for axis in (*kernel.axes, kernel.along)))


@dataclass(frozen=True)
class SerialScan(Tactic):
    """A vector holds neighbouring rows. Floats are carried in float64, so that a long sum loses no terms."""

    family = "loops"
    kernel: ScanKernel
    lanes: int

    @property
    def settings(self) -> str:
        return f"scan-{self.lanes}"

    def estimate_us(self) -> float:
        kernel = self.kernel
        cycles = float(len(kernel.nodes))
        if self.lanes > 1:
            gathers = sum(sizes.stride_along(load.offset, kernel.axes[-1]) not in (0, 1) for load in kernel.loads)
            cycles = (cycles + 2 * self.lanes * gathers) / min(self.lanes, max(kernel.typical_extents[-3], 1))
        return _terms(kernel) * cycles / CYCLES_PER_US

    def implement(self) -> Implementation:
        kernel, printer = self.kernel, LlvmPrinter(self.lanes)
        *outer, inner = kernel.axes or (Axis("only", 1),)
        counts = [*(axis.extent for axis in outer), sizes.ceil_divide(inner.extent, self.lanes)]
        piece = Axis("piece", sizes.product(counts))
        *index, vector = sizes.split_index(piece, counts)
        dtype = kernel.term.dtype
        wide = DType.FLOAT64 if dtype.is_float else dtype

        def scan(step: Step, _: list[Operand]) -> list[Operand]:
            here = Substitution(step.values | {kernel.place: kernel.along}, step.limits)
            identity = printer.literal(kernel.function.identity(wide), wide)
            with printer.loop(kernel.along, [printer.spread(identity, (self.lanes,) * (self.lanes > 1))]) as loop:
                term = printer.cast(printer.scalar(here.scalar(kernel.term)), wide)
                loop.values = [printer.apply(kernel.function, loop.values[0], term)]
                printer.bind(Accumulator(dtype), printer.cast(loop.values[0], dtype))
                printer.run(here.store(kernel.store))
            return []

        with printer.pieces(piece):
            sweep(printer, inner, Step(binding(outer, index), {}), [], scan, part=(vector, 1))
        return Implementation((printer.finish(piece.extent),))


@dataclass(frozen=True)
class RadixSort(Tactic):
    """Each pass counts a digit's values, and moves the row to the other half of its workspace."""

    family = "loops"
    kernel: SortKernel
    digit_bits: int

    @property
    def settings(self) -> str:
        return f"radix-{self.digit_bits}"

    @property
    def _passes(self) -> int:
        return sizes.ceil_divide(self.kernel.bits, self.digit_bits)

    def estimate_us(self) -> float:
        bins_per_term = (1 << self.digit_bits) / self.kernel.typical_extents[-2]
        return _terms(self.kernel) * (len(self.kernel.nodes) + self._passes * (8 + 2 * bins_per_term)) / CYCLES_PER_US

    def implement(self) -> Implementation:
        kernel, printer = self.kernel, LlvmPrinter(1)
        dtype, along, extents = kernel.term.dtype, kernel.along, [axis.extent for axis in kernel.axes]
        row, turn, digit = (
            Axis("row", sizes.product(extents)),
            Axis("pass", self._passes),
            Axis("digit", 1 << self.digit_bits),
        )
        halves = Slot(dtype, (row.extent, 2, along.extent))
        slot, counts = len(kernel.slots), printer.stack_buffer(DType.INT32, 1 << self.digit_bits)
        zero, one = (scalars.literal(number, DType.INT32) for number in (0, 1))
        here = Substitution(binding(kernel.axes, sizes.split_index(row, extents)))

        def key(passes: Size, position: Size) -> Load:
            return Load(dtype, slot, sizes.flatten_index((row, passes % 2, position), halves.shape))

        def count(bin_: Size) -> Load:
            return Load(DType.INT32, counts, bin_)

        def put(address: Load, value: Scalar) -> None:
            printer.run(Store(address.buffer, address.offset, value))

        moved = key(turn, along)
        unsigned = scalars.apply(Function.XOR, moved, scalars.literal(-1 << (kernel.bits - 1), dtype))
        shifted = scalars.apply(Function.SHIFT_RIGHT, unsigned, scalars.Index(dtype, turn * self.digit_bits))
        masked = scalars.apply(Function.AND, shifted, scalars.literal((1 << self.digit_bits) - 1, dtype))
        own = count(scalars.Lookup(masked, digit.extent))
        with printer.pieces(row):
            with printer.loop(along):
                put(key(0, along), here.scalar(kernel.term))
            with printer.loop(turn):
                with printer.loop(digit):
                    put(count(digit), zero)
                with printer.loop(along):
                    put(own, scalars.apply(Function.ADD, own, one))
                with printer.loop(digit, [printer.scalar(zero)]) as loop:
                    start = loop.values[0]
                    loop.values = [printer.apply(Function.ADD, start, printer.scalar(count(digit)))]
                    printer.store(count(digit), start)
                with printer.loop(along):
                    put(key(turn + 1, scalars.Lookup(own, along.extent)), moved)
                    put(own, scalars.apply(Function.ADD, own, one))
            with printer.loop(kernel.place):
                printer.run(here.store(kernel.store_of(key(self._passes, kernel.place), kernel.place)))
        return Implementation((printer.finish(row.extent),), workspace=(halves,))
