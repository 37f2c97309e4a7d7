"""Epilogues: a kernel's stores, on a tile of accumulators."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

from tensorkiln.backends.cuda.printers.gluon_printer import WARPGROUP_THREADS, GluonPrinter
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import mma, wgmma
from tensorkiln.backends.cuda.tile.operands import NOWHERE, Places, is_vectorised, tile_at
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel, Chain, Contraction
from tensorkiln.ir.scalars import Accumulator, Apply, Literal, Load, Scalar, SideAccumulator, Store
from tensorkiln.ir.sizes import Axis, Size

Loaded = Mapping[Scalar, Operand]
"""The tiles of loads that the tactic has made by other means."""
_NONE: Loaded = {}
_THREAD_ROWS = 2
_SHORT_VECTOR_SUBTILES = 2


def store_at(
    printer: TritonPrinter,
    kernel: Contraction | AttentionKernel,
    m: Size,
    n: Size,
    total: Operand,
    fixed: Places = NOWHERE,
    margins: Places = NOWHERE,
    loaded: Loaded = _NONE,
) -> Store:
    tiles = {node: printer.held(tile) for node, tile in (*loaded.items(), (Accumulator(total.dtype), total))}
    printer.round_as(kernel)
    return tile_at({kernel.m: m, kernel.n: n}, fixed, margins, scalars.swapping(tiles)).store(kernel.store)


def tile_loads(kernel: Contraction, slots: int | None = None) -> list[Load]:
    """What its epilogue reads for each result, such as a residual, from the first `slots` slots."""
    loads = (load for load in scalars.loads(kernel.store.value) if slots is None or load.buffer < slots)
    return [load for load in loads if {kernel.m, kernel.n} <= load.variables]


def run_middle(
    printer: TritonPrinter, chain: Chain, m: Size, n: Size, totals: Sequence[Operand], loaded: Loaded = _NONE
) -> Operand:
    """The epilogues of a chain's side and body. Gives the body's result, as the tail's A operand."""
    if chain.side:
        beside = printer.scalar(store_at(printer, chain.side, m, n, totals[0], loaded=loaded).value)
        loaded = {**loaded, chain.side.store.address: beside}
    store = store_at(printer, chain.body, m, n, totals[-1], loaded=loaded)
    if store.buffer < len(chain.slots):
        printer.run(store)
    return as_operand(printer, chain.body, store.value, n, totals[-1].shape) if chain.tail else totals[-1]


def as_operand(printer: TritonPrinter, kernel: Contraction, value: Scalar, n: Size, shape: tuple[int, ...]) -> Operand:
    """For the next GEMM. Beyond the last column its weights are zeros, which would not cancel a NaN."""
    if (inside := scalars.unproved([kernel.n.extent - 1 - n])) and value.dtype.is_float:
        real = scalars.cast(value, DType.FLOAT32)
        value = scalars.cast(scalars.choose(inside, real, scalars.literal(0, real.dtype)), value.dtype)
    return mma.rounded(printer, kernel.arithmetic, printer.spread(printer.scalar(value), shape))


def short_vector(kernel: Contraction, block_n: int) -> int | None:
    """How many results can be stored together, if that is few, as with an odd vocabulary."""
    address, whole = kernel.store.address, wgmma.vector_width(kernel, block_n)
    longest = max((own for own in (1, 2, 4, 8, 16) if is_vectorised(address, kernel.n, own)), default=whole)
    return longest if 4 * longest <= whole else None


def _subtile_width(kernel: Contraction, block_n: int) -> int:
    """Runs of short vectors start inside a sector of memory. Longer runs leave fewer sectors part-written."""
    width = wgmma.QUAD * wgmma.vector_width(kernel, block_n)
    return math.gcd(_SHORT_VECTOR_SUBTILES * width, block_n) if short_vector(kernel, block_n) else width


def has_whole_runs(kernel: Contraction, block_n: int) -> bool:
    return _subtile_width(kernel, block_n) % kernel.column_run == 0


def use_layout(printer: GluonPrinter, kernel: Contraction, block_n: int) -> None:
    """For a `VectorEpilogue`. In the vector layout, short vectors would each take a memory transaction."""
    if short := short_vector(kernel, block_n):
        wgmma.use_row_layout(printer, short, _subtile_width(kernel, block_n))
    else:
        wgmma.use_vector_layout(printer, wgmma.vector_width(kernel, block_n))


def scratch_bytes(kernel: Contraction, block_n: int) -> int:
    """The shared memory that each warpgroup needs, to bring a subtile into that layout."""
    return wgmma.M * _subtile_width(kernel, block_n) * wgmma.WORD_BYTES if short_vector(kernel, block_n) else 0


def row_statistics(values: Sequence[Scalar], across: Axis) -> list[Scalar]:
    """What follows from the sums of a folded norm, and not yet from any result."""
    found: dict[Scalar, None] = {}
    for node in scalars.walk(*values):
        is_known = (own in found or isinstance(own, Literal | Load) for own in node.operands)
        follows = isinstance(node, Apply) and all(is_known) and any(own in found for own in node.operands)
        if isinstance(node, scalars.Reduction) or (follows and across not in node.variables):
            found[node] = None
    return list(found)


class VectorEpilogue:
    """Runs straight from wgmma's accumulators, in subtiles that are 64 rows high and one vector a thread wide.

    Their loads start in order, as soon as there are registers for them: the first before the mainloop does, and the
    others as finished subtiles give theirs up.
    """

    def __init__(
        self,
        printer: GluonPrinter,
        kernel: Contraction,
        down: Axis,
        rows: Sequence[tuple[Size, Size]],
        first_n: Size,
        block_n: int,
        spare_registers: int,
        fixed: Places = NOWHERE,
    ) -> None:
        """`rows` has each accumulator's `m` along the lanes `down`, with its margin."""
        self._printer, self._kernel, self._down, self._spare = printer, kernel, down, spare_registers
        self._vector, self._fixed = wgmma.vector_width(kernel, block_n), fixed
        self._moves = short_vector(kernel, block_n) is not None
        self._across = printer.lanes(width := _subtile_width(kernel, block_n), down=False)
        self._subtiles = [
            (m, first_n + start + self._across, {kernel.m: margin})
            for start in range(0, block_n, width)
            for m, margin in rows
        ]
        places = (tile_at({kernel.m: m, kernel.n: n}, fixed, margins) for m, n, margins in self._subtiles)
        values = [place.scalar(kernel.store.value) for place in places]
        self._last_use = {load: at for at, own in enumerate(values) for load in scalars.loads_outside_reductions(own)}
        self._waiting = collections.deque(self._last_use)
        self._statistics = row_statistics(values[: len(rows)], self._across)
        sums = (own for own in self._statistics if isinstance(own, scalars.Reduction))
        self._terms = {own: printer.short_sums_terms(own) for own in sums}
        self._term_registers = sum(math.prod(own.shape) for own in self._terms.values()) // WARPGROUP_THREADS
        self._spare -= self._term_registers
        self._start_loads()

    @property
    def has_statistics(self) -> bool:
        return bool(self._terms)

    def take_statistics(self) -> None:
        """Wait for a folded norm's sums, whose loads came first. It must come before `finish`."""
        for total, terms in self._terms.items():
            self._printer.bind(total, self._printer.reduce_rows(Function.ADD, terms))
        for statistic in self._statistics:
            self._printer.scalar(statistic)
        self._spare += self._term_registers
        self._start_loads()

    def cut(self, totals: Sequence[Operand], count: int = 1) -> list[list[Operand]]:
        """The subtiles of each of that many tiles of `block_n`, which lie side by side in the accumulators."""
        columns = (self._printer.split_columns(own, own.shape[1] // sizes.high(self._across.extent)) for own in totals)
        flat, each = [own for column in zip(*columns, strict=True) for own in column], len(self._subtiles)
        return [flat[start : start + each] for start in range(0, count * each, each)]

    def finish(self, own: Sequence[Operand], beside: Sequence[Operand] = ()) -> None:
        """From subtiles of the accumulator, and of the side accumulator."""
        printer = self._printer
        for place, (m, n, margins) in enumerate(self._subtiles):
            tiles = (parts[place] for parts in (own, beside) if parts)
            total, *side = (wgmma.in_vectors(printer, tile, self._vector, moves=self._moves) for tile in tiles)
            loaded: Loaded = {SideAccumulator(tile.dtype): tile for tile in side}
            printer.run(store_at(printer, self._kernel, m, n, total, self._fixed, margins, loaded))
            ended = (load for load, last in self._last_use.items() if last == place)
            self._spare += _THREAD_ROWS * self._vector + sum(map(self._registers, ended))
            self._start_loads()

    def _start_loads(self) -> None:
        while self._waiting and self._registers(self._waiting[0]) <= self._spare:
            load = self._waiting.popleft()
            self._spare -= self._registers(load)
            self._printer.scalar(load)

    def _registers(self, load: Load) -> int:
        columns = self._vector if self._across in load.variables else 1
        rows = _THREAD_ROWS if self._down in load.variables else 1
        return sizes.ceil_divide(rows * columns * load.dtype.itemsize, wgmma.WORD_BYTES)
