"""Attention with few queries: heads that share their keys become rows of one tile, and CTAs share out the keys."""

from __future__ import annotations

import dataclasses
import math

from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile.online_softmax import normalised
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel, LoopKernel, Slot
from tensorkiln.ir.scalars import Accumulator, Load, Reduction, Scalar, Substitution
from tensorkiln.ir.sizes import Axis, Size

_FLOAT = DType.FLOAT32
_LARGEST_GROUP = 128
_LINE_BYTES = 128


def with_groups_as_rows(kernel: AttentionKernel) -> AttentionKernel:
    """Neighbouring heads that read the same keys and values, as one head with their queries interleaved."""
    for size in range(min(sizes.divisor(kernel.batch.extent), _LARGEST_GROUP), 1, -1):
        if (heads := sizes.divide_exactly(kernel.batch.extent, size)) is None:
            continue
        batch, m = Axis(kernel.batch.name, heads), Axis(kernel.m.name, kernel.m.extent * size)
        moved = Substitution({kernel.batch: (heads != 1) * batch * size + m % size, kernel.m: m // size})
        queries, keys, values = map(moved.load, (kernel.queries, kernel.keys, kernel.values))
        grouped = Substitution({kernel.batch: batch * size + (member := Axis("member", size))})
        is_even = all(member not in sizes.variables(grouped.size(bound)) for bound in kernel.key_range or ())
        if is_even and m not in keys.variables | values.variables:
            key_range = kernel.key_range and (moved.size(kernel.key_range[0]), moved.size(kernel.key_range[1]))
            store, score = moved.store(kernel.store), moved.scalar(kernel.score)
            return dataclasses.replace(
                kernel, store=store, batch=batch, m=m, queries=queries, keys=keys, values=values, score=score,
                key_range=key_range,
            )  # fmt: skip
    return kernel


def prefetch_keys(printer: TritonPrinter, kernel: AttentionKernel, batch: Size, first: Size, count: int) -> None:
    """Before the PDL wait, bring that many keys and values into L2. A cache has left it since the last token."""
    key = sizes.minimum(first + printer.lanes(count, down=True), kernel.key.extent - 1)
    for load, along in ((kernel.keys, kernel.depth), (kernel.values, kernel.n)) if printer.arch.has_pdl else ():
        line = _LINE_BYTES // load.dtype.itemsize
        lines = printer.lanes(sizes.next_power_of_two(sizes.ceil_divide(sizes.high(along.extent), line)), down=False)
        place = sizes.minimum(line * lines, along.extent - 1)
        offset = Substitution({kernel.batch: batch, kernel.key: key, along: place}).size(load.offset)
        if not (tile := Load(load.dtype, load.buffer, offset)).is_gather:
            printer.prefetch_tile(tile)


@dataclasses.dataclass(frozen=True)
class Partials:
    """Each part's softmax state in the workspace, after Flash-Decoding (Dao and others, 2023)."""

    kernel: AttentionKernel
    parts: int

    @property
    def workspace(self) -> tuple[Slot, ...]:
        rows = self.parts, self.kernel.batch.extent, self.kernel.m.extent
        return Slot(_FLOAT, rows), Slot(_FLOAT, rows), Slot(_FLOAT, (*rows, self.kernel.n.extent))

    def addresses(self, part: Size) -> list[Load]:
        """Of the largest score, the total weight and the accumulator."""
        kernel = self.kernel
        index = part, kernel.batch, kernel.m, kernel.n
        return [
            Load(_FLOAT, number, sizes.flatten_index(index[: len(slot.shape)], slot.shape))
            for number, slot in enumerate(self.workspace, len(kernel.slots))
        ]

    def merging(self, scale: float) -> LoopKernel:
        """Adds the parts up in a fixed order, and runs the epilogue. `scale` is what the scores still lack."""
        kernel, part = self.kernel, Axis("part", self.parts)
        largest, total, sums = self.addresses(part)
        peak = Reduction(_FLOAT, Function.MAXIMUM, (part,), largest)
        gap = scalars.apply(Function.SUBTRACT, largest, peak)
        decay = scalars.apply(Function.EXP, scalars.apply(Function.MULTIPLY, gap, scalars.literal(scale, _FLOAT)))
        is_masked = scalars.apply(Function.EQUAL, largest, scalars.literal(-math.inf, _FLOAT))
        decay = scalars.apply(Function.WHERE, is_masked, scalars.literal(0, _FLOAT), decay)

        def merged(term: Scalar) -> Scalar:
            return Reduction(_FLOAT, Function.ADD, (part,), scalars.apply(Function.MULTIPLY, term, decay))

        result = scalars.replacing(Accumulator, normalised(kernel, merged(sums), merged(total)))
        axes = kernel.batch, kernel.m, kernel.n
        return LoopKernel((*kernel.slots, *self.workspace), Substitution({}, replace=result).store(kernel.store), axes)
