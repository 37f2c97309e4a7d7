"""Sharing work among CTAs: a grid, persistent CTAs, split-K, and the key blocks that a tile of queries needs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel, Contraction, LoopKernel, Slot
from tensorkiln.ir.scalars import Accumulator, Load, Store, Substitution
from tensorkiln.ir.sizes import Axis, Shape, Size

L2_BAND_BYTES, _NARROWEST_BAND = 12 << 20, 8


def grid(printer: TritonPrinter, counts: Sequence[Size]) -> tuple[Size, Size, Shape]:
    """A CTA for each tile. Gives the grid, the CTA's number, and its place among `counts`, row-major."""
    ctas = sizes.product(counts)
    cta = printer.index(printer.in_launch_order("tl.program_id(0)", printer.cta_count(ctas)), ctas, "block")
    return ctas, cta, sizes.split_index(cta, counts)


@dataclass(frozen=True)
class Persistent:
    """`ctas` CTAs take the tiles in turn. A turn counts the tiles of one CTA."""

    counts: Shape
    ctas: int

    @property
    def tiles(self) -> Size:
        return sizes.product(self.counts)

    @property
    def grid(self) -> Size:
        return sizes.minimum(self.tiles, self.ctas)

    @property
    def turns(self) -> Size:
        """Of the busiest CTA."""
        return sizes.ceil_divide(self.tiles, self.ctas)

    def cta(self, printer: TritonPrinter) -> Size:
        return printer.index("tl.program_id(0)", self.ctas, "block")

    def own_turns(self, printer: TritonPrinter) -> Size:
        return sizes.ceil_divide(self.tiles - self.cta(printer), self.ctas)

    @contextlib.contextmanager
    def flattened(self, printer: TritonPrinter) -> Iterator[Shape]:
        """A loop over the CTA's tiles, which Triton fuses with the loop over k, so its pipeline never drains."""
        steps = f"tl.range(tl.program_id(0), {printer.size32(self.tiles, self.ctas)}, {self.ctas}, flatten=True)"
        with printer.for_loop(steps, self.tiles, "turn") as tile:
            yield sizes.split_index(tile, self.counts)

    @contextlib.contextmanager
    def loop(
        self, printer: TritonPrinter, first: Size = 0, stride: int = 1, *, once: bool = False, repeats: int = 1
    ) -> Iterator[tuple[Size, Shape]]:
        """A loop over the CTA's tiles, for one of its warp roles. Gives the turn, and the place among `counts`.

        Each tile takes `repeats` turns in a row.
        """
        cta, turns = self.cta(printer), repeats * self.turns
        stop = printer.size32(1 if once else repeats * self.own_turns(printer), headroom=stride)
        with printer.for_loop(f"range({printer.size32(first)}, {stop}, {stride})", turns, "turn") as turn:
            yield turn, sizes.split_index(self._tile(printer, turn // repeats * self.ctas + cta), self.counts)

    def tile_in(self, printer: TritonPrinter, turn: Size) -> tuple[Size, Size]:
        """The tile's number in any turn, and a margin that is negative if that is after the CTA's last."""
        number = turn * self.ctas + self.cta(printer)
        return self._tile(printer, sizes.minimum(number, self.tiles - 1)), self.tiles - 1 - number

    def _tile(self, printer: TritonPrinter, number: Size) -> Size:
        ordered = printer.in_launch_order(printer.size32(number), printer.size32(self.tiles))
        return printer.index(ordered, self.tiles, "tile")


def band_width(kernel: Contraction, n_tiles: int, block_n: int) -> int:
    """How many columns of tiles to take from top to bottom together, so that their weights stay in L2.

    Each band reads the data again. If no width divides well, it is the smaller operand that is read again.
    """
    _, m, n, taps, k = kernel.typical_extents
    bits = kernel.packed.encoding.code.bits if kernel.packed else kernel.right.dtype.bits
    column_bytes = max(taps * k * block_n * bits // 8, 1)
    most = max(L2_BAND_BYTES // column_bytes, _NARROWEST_BAND)
    width = max(count for count in range(1, min(most, n_tiles) + 1) if n_tiles % count == 0)
    return width if width >= _NARROWEST_BAND / 2 or m < n * taps else n_tiles


def split_k(kernel: Contraction, part: Axis) -> tuple[Contraction, LoopKernel]:
    """A GEMM that stores each part's accumulators in a new last slot, and their sum with the epilogue.

    That adds them in a fixed order, so every run gives the same bits.
    """
    axes = tuple(axis for axis in (kernel.batch, kernel.m, kernel.n) if axis.extent != 1)
    dtype = kernel.arithmetic.accumulator
    slots = (*kernel.slots, Slot(dtype, tuple(axis.extent for axis in (part, *axes))))
    partial = Load(dtype, len(kernel.slots), sizes.flatten_index((part, *axes), slots[-1].shape))
    total = scalars.Reduction(dtype, Function.ADD, (part,), partial)
    store = Substitution({}, replace=scalars.replacing(Accumulator, total)).store(kernel.store)
    gemm = dataclasses.replace(kernel, slots=slots, store=Store(partial.buffer, partial.offset, Accumulator(dtype)))
    return gemm, LoopKernel(slots, store, axes)


def unmasked_taps(printer: TritonPrinter, kernel: Contraction, batch: Size) -> tuple[Size, Callable[[Size], Size]]:
    """How many taps a tile has that are not masked in every row, and a function that finds the nth of them."""
    taps, counts = sizes.high(kernel.tap.extent), list[Size]()  # Prefix sums of the unmasked taps.
    for tap in range(taps):
        counts.append(printer.index(printer.size32(sum(counts[-1:]) + kernel.has_tap(batch, tap)), tap + 2))
    return counts[-1], lambda nth: printer.index(
        printer.size32(sizes.total(sizes.clamp(nth + 1 - count, 0, 1) for count in counts[:-1])), taps
    )


def short_last_block(kernel: AttentionKernel, block_n: int) -> int:
    """The keys in a partial last block that every tile visits, or 0 if there is none at build time."""
    return kernel.key.extent % block_n if isinstance(kernel.key.extent, int) and not kernel.key_range else 0


def key_blocks(kernel: AttentionKernel, batch: Size, m_tile: Size, block_m: int, block_n: int) -> tuple[Size, Size]:
    """The first key of the blocks that any query of a tile attends to, and how many those are: at least one.

    Blocks are aligned, so that biases load in vectors.
    """
    if kernel.key_range is None:
        return 0, sizes.ceil_divide(kernel.key.extent, block_n)
    rows = m_tile * block_m, sizes.minimum((m_tile + 1) * block_m, kernel.m.extent) - 1
    start, stop = (
        Substitution({kernel.batch: batch, kernel.m: row}).size(bound)
        for bound, row in zip(kernel.key_range, rows, strict=True)
    )
    first = sizes.maximum(sizes.minimum(start, kernel.key.extent - 1), 0) // block_n * block_n
    return first, sizes.maximum(sizes.ceil_divide(sizes.clamp(stop, 0, kernel.key.extent) - first, block_n), 1)


def mean_key_blocks(kernel: AttentionKernel, block_m: int, block_n: int) -> float:
    """Of some tiles from the first to the last, for cost models."""
    _, queries, keys, _, _ = kernel.typical_extents
    if kernel.sequences:
        if not kernel.sequences.is_whole:  # Where a query may see as many keys as there are, they are causal.
            length = queries // sizes.typical(kernel.sequences.count)
            keys = min(block_m + keys, length) if keys < length else (length + block_m) // 2
        return max(keys / block_n + 0.5, 1)
    last = sizes.ceil_divide(queries, block_m) - 1
    tiles = {last * quarter // 4 for quarter in range(5)} if kernel.key_range else {0}
    counts = [sizes.typical(key_blocks(kernel, 0, tile, block_m, block_n)[1]) for tile in tiles]
    return sum(counts) / len(counts)


def longest_first(printer: TritonPrinter, kernel: AttentionKernel, counts: Sequence[Size]) -> tuple[Size, Shape]:
    """A `grid` over the sequences, the batch, the tiles of queries and more.

    Under a causal mask, the last queries start first. Packed sequences come in the order that suits already.
    """
    if kernel.key_range is None:
        ctas, _, place = grid(printer, counts)
        return ctas, place
    sequences, batches, m_tiles, *others = counts
    cta = printer.index("tl.program_id(0)", ctas := sizes.product(counts), "block")
    sequence, from_end, batch, *rest = sizes.split_index(cta, (sequences, m_tiles, batches, *others))
    return ctas, (sequence, batch, printer.index(printer.size32(m_tiles - 1 - from_end), m_tiles, "tile"), *rest)
