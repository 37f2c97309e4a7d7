"""Scatter-add of many rows into few, as in a graph network, with the atomic additions traded for a gather.

L2 adds at about half the rate at which memory delivers. So each source row takes a place in its target's bucket, by one
atomic, and each target then sums its bucket. Rows that find their bucket full are added atomically after all.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Tactic
from tensorkiln.backends.cuda.arch import CYCLES_PER_US, Arch
from tensorkiln.backends.cuda.loops.blocked import Tiles
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import scheduler
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import LoopKernel, Slot
from tensorkiln.ir.scalars import Apply, Load, Lookup, Reduction, Store, Substitution
from tensorkiln.ir.sizes import Axis, Size
from tensorkiln.ir.spans import length_of, spanning

_FEWEST_BYTES, _FEWEST_ROW_BYTES = 48 << 20, 128
_FEWEST_SOURCES, _MOST_SOURCES = 4, 60
"""For each target, on average."""
_UNROLLED = 8
_FILLING_ROWS, _SPILLED_ELEMENTS = 512, 4096
_LAUNCHES_US = 12


def bucketed(kernel: LoopKernel, arch: Arch) -> BucketedScatter | None:
    """Where it pays."""
    store, value = kernel.store, kernel.store.value
    adds = isinstance(value, Apply) and value.function is Function.ADD and value.arguments[0] == store.address
    varying = {own for term in sizes.terms(store.offset) for own in term if own.variables}.difference(kernel.axes)
    if not (kernel.steps and adds and value.dtype.bits >= 32 and len(varying) == 1) or store.conditions:
        return None
    (target,) = varying
    if not isinstance(target, Lookup) or not target.variables.isdisjoint(kernel.axes) or kernel.reductions:
        return None
    sources, row_bytes = length_of(kernel.steps), sizes.typical(length_of(kernel.axes)) * value.dtype.itemsize
    average = sizes.typical(sources) // max(sizes.typical(target.extent), 1)
    is_large = row_bytes >= _FEWEST_ROW_BYTES and sizes.typical(sources) * row_bytes >= _FEWEST_BYTES
    if not (is_large and _FEWEST_SOURCES <= average <= _MOST_SOURCES and sizes.high(sources) <= DType.INT32.highest):
        return None
    return BucketedScatter(kernel, arch, target, sizes.round_up(2 * average + 4, _UNROLLED))


@dataclass(frozen=True)
class BucketedScatter(Tactic):
    family = "loops"
    kernel: LoopKernel
    arch: Arch
    target: Lookup
    capacity: int

    @property
    def settings(self) -> str:
        return f"buckets-{self.capacity}"

    def estimate_us(self) -> float:
        return _LAUNCHES_US + self.kernel.typical_bytes / self.arch.memory_bytes_per_cycle / CYCLES_PER_US

    def _count(self, target: Size) -> Load:
        return Load(DType.INT32, len(self.kernel.slots), target)

    def _member(self, target: Size, place: Size, *conditions: Size) -> Load:
        return Load(DType.INT32, len(self.kernel.slots) + 1, target * self.capacity + place, conditions)

    def _place(self, source: Size) -> Load:
        return Load(DType.INT32, len(self.kernel.slots) + 2, source, scalars.unproved([self._sources - 1 - source]))

    @property
    def _sources(self) -> Size:
        return length_of(self.kernel.steps)

    def implement(self) -> Implementation:
        target = Axis("target", self.target.extent)
        shapes = (target.extent,), (target.extent, self.capacity), (self._sources,)
        workspace = tuple(Slot(DType.INT32, shape) for shape in shapes)
        kernel = dataclasses.replace(self.kernel, slots=(*self.kernel.slots, *workspace))
        assert isinstance(kernel.store.value, Apply)
        term = dataclasses.replace(kernel.store, value=kernel.store.value.arguments[1])
        clearing = LoopKernel(kernel.slots, _store(self._count(target), scalars.literal(0, DType.INT32)), (target,))
        parts = (
            Tiles.of(clearing, self.arch, 1024, warps=4).implement(),
            self._fill(kernel, term),
            Tiles.of(self._sums(kernel, term, target), self.arch, 512, warps=4).implement(),
        )
        return Implementation(tuple(part.invocations[0] for part in parts), workspace=workspace)

    def _fill(self, kernel: LoopKernel, term: Store) -> Implementation:
        printer = TritonPrinter(kernel, self.arch)
        grid, cta, _ = scheduler.grid(printer, [sizes.ceil_divide(self._sources, _FILLING_ROWS)])
        source = cta * _FILLING_ROWS + printer.lanes(_FILLING_ROWS, down=False)
        target, own = spanning(kernel.steps, source).size(self.target), self._place(source)
        printer.wait_for_inputs()
        counter = dataclasses.replace(self._count(target), conditions=own.conditions)
        before = printer.run_atomically(Function.ADD, _store(counter, scalars.literal(1, DType.INT32)))
        held = scalars.choose(own.conditions, printer.held(before), scalars.literal(0, DType.INT32))
        place = Lookup(held, self.capacity + 1)
        member = self._member(target, place, self.capacity - 1 - place, *own.conditions)
        printer.run(_store(member, scalars.Index(DType.INT32, source)))
        printer.run(_store(own, held))
        printer.write("tl.debug_barrier()")
        columns = min(sizes.next_power_of_two(sizes.high(length_of(kernel.axes))), _SPILLED_ELEMENTS // 16)
        rows = _SPILLED_ELEMENTS // columns
        counts = _FILLING_ROWS // rows, sizes.ceil_divide(length_of(kernel.axes), columns)
        fullest = printer.reduce_rows(Function.MAXIMUM, printer.scalar(held))
        spills = printer.index(f"tl.reshape({fullest} >= {self.capacity}, ()).to(tl.int32)", 2)
        with printer.loop(spills * sizes.product(counts)) as step:
            down, across = sizes.split_index(step, counts)
            source = cta * _FILLING_ROWS + down * rows + printer.lanes(rows, down=True)
            spilled = Lookup(self._place(source), self.capacity + 1) - self.capacity
            store = spanning(kernel.axes, across * columns + printer.lanes(columns, down=False)).store(term)
            printer.run_atomically(Function.ADD, self._at(source, spilled).store(store))
        return printer.finish(grid, warps=4)

    def _sums(self, kernel: LoopKernel, term: Store, target: Axis) -> LoopKernel:
        axes = Axis("run", self.capacity // _UNROLLED), Axis("member", _UNROLLED)
        place, dtype = axes[0] * _UNROLLED + axes[1], term.value.dtype
        is_filled = Lookup(self._count(target), self.capacity + 1) - 1 - place
        source = Lookup(self._member(target, place), self._sources)
        value = scalars.choose([is_filled], self._at(source, is_filled).scalar(term.value), scalars.literal(0, dtype))
        address = Load(dtype, term.buffer, sizes.substitute(term.offset, {self.target: target}))
        total = scalars.apply(Function.ADD, address, Reduction(dtype, Function.ADD, axes, value))
        return LoopKernel(kernel.slots, _store(address, total), (target, *kernel.axes)).coalesced()

    def _at(self, source: Size, condition: Size) -> Substitution:
        """Moves the steps to a source row, and masks what depends on them."""
        steps = self.kernel.steps
        index = sizes.split_index(source, [axis.extent for axis in steps])
        return Substitution(dict(zip(steps, index, strict=True)), dict.fromkeys(steps, condition))


def _store(address: Load, value: scalars.Scalar) -> Store:
    return Store(address.buffer, address.offset, value, address.conditions)
