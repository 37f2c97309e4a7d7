"""Back-to-back GEMMs from sm_80 on: a CTA takes its rows through a whole chain, and keeps what passes in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation
from tensorkiln.backends.cuda.arch import WARP_THREADS, Arch
from tensorkiln.backends.cuda.gemm.multistage import MultistageGemm
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import cost, epilogue, mma, operands, scheduler
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Chain, Contraction
from tensorkiln.ir.sizes import Axis, Size, ceil_divide

_SHAPES = ((32, 4), (64, 4), (128, 4), (128, 8))
"""block_m and warps."""
_MOST_TILE_REGISTERS = 224


def tactics(kernel: Chain, arch: Arch) -> Iterator[BackToBackGemm]:
    (_, m, n, _, _), (least,) = kernel.body.typical_extents, mma.block_ks(kernel.arithmetic.operands, 1)
    stages = [(2, 2), (3, 2), (3, 3), (4, 3)] if kernel.head else [(2, 2), (3, 3)]
    stages *= all(member.tap.extent == 1 for member in kernel.middle)
    stages += [(3, 0), (4, 0)] * (kernel.head is None and kernel.tail is None)
    for (block_m, warps), block_n, own in itertools.product(_SHAPES, (16, 32, 64, 128), stages):
        if block_m <= max(mma.padded(m), 32) and max(min(n, 32), least) <= block_n <= max(mma.padded(n), least):
            yield BackToBackGemm(kernel, arch, block_m, block_n, warps, *own)


@dataclass(frozen=True)
class BackToBackGemm(cost.TileTactic[Chain]):
    """A CTA makes all of the head's columns, and then the body's in chunks of `block_n`, each of which adds to the
    tail's accumulators. With no `chunk_stages`, each chunk has a CTA of its own.
    """

    family = "chains"
    block_m: int
    block_n: int
    warps: int
    stages: int
    chunk_stages: int

    @property
    def settings(self) -> str:
        return f"{self.block_m}x{self.block_n}-w{self.warps}-s{self.stages}-c{self.chunk_stages}"

    @property
    def group(self) -> str:
        return f"{self.block_m}x{self.block_n}-{self.warps}-{not self.chunk_stages}"

    def _whole(self, axis: Axis) -> int:
        """The width of the subtiles that cover it."""
        length = sizes.round_up(max(sizes.high(axis.extent), 1), mma.block_ks(self.dtype, 1)[0])
        return sum(width for _, width in mma.subtiles(length))

    def _gemm(self, member: Contraction) -> MultistageGemm:
        """What a CTA takes of a member at a time."""
        block_n, block_k = self.block_n, mma.block_ks(self.dtype, sizes.high(member.k.extent))[-1]
        if member is self.kernel.head:
            block_n = self._whole(member.n)
        elif member is self.kernel.tail:
            block_n, block_k = self._whole(member.n), self.block_n
        elif self.chunk_stages:
            block_k = self._whole(member.k)
        return MultistageGemm(member, self.arch, self.block_m, block_n, block_k, self.warps, self.stages)

    @property
    def _tile_registers(self) -> int:
        """For each thread, in the worse of the two loops."""
        head, tail = (self._whole(member.n) if member else 0 for member in (self.kernel.head, self.kernel.tail))
        chunk, size = self.block_n * len(self.kernel.middle), self.dtype.itemsize / 4
        return int(max(head, (head + self.block_n) * size + chunk + tail) * self.block_m / (WARP_THREADS * self.warps))

    @property
    def shared_bytes(self) -> int:
        kernel, gemms = self.kernel, [self._gemm(member) for member in self.kernel.middle]
        if not self.chunk_stages:
            return max(gemm.shared_bytes for gemm in gemms)
        held = self.block_m * (self.block_n + sum(gemm.block_k for gemm in gemms if not kernel.is_fed(gemm.kernel)))
        stage = sum(gemm.block_n * gemm.block_k for gemm in (*gemms, *map(self._gemm, filter(None, [kernel.tail]))))
        loaded = sum(load.dtype.itemsize for load in epilogue.tile_loads(kernel.body, len(kernel.slots)))
        chunks = (held + self.chunk_stages * stage) * self.dtype.itemsize
        chunks += (self.chunk_stages - 1) * self.block_m * self.block_n * loaded
        return max(chunks, self._gemm(kernel.head).shared_bytes if kernel.head else 0)

    def fits(self) -> bool:
        return self._tile_registers <= _MOST_TILE_REGISTERS and super().fits()

    def estimate_us(self) -> float:
        kernel, (_, m, n, _, _) = self.kernel, self.kernel.body.typical_extents
        chunks, busy, waiting = ceil_divide(n, self.block_n), 0.0, 0.0
        for member in kernel.gemms:
            gemm, (_, _, own_n, taps, k) = self._gemm(member), member.typical_extents
            loops_over_k = member is kernel.head or not self.chunk_stages
            steps = taps * ceil_divide(k, gemm.block_k) if loops_over_k else chunks
            multiplying = self.mma_cycles(self.block_m * gemm.block_n * gemm.block_k, self.block_m)
            loading = self.load_cycles((gemm.block_n + self.block_m * loops_over_k) * gemm.block_k)
            results = self.block_m * (sizes.round_up(own_n, gemm.block_n) if self.chunk_stages else self.block_n)
            accesses = sum(load.buffer < len(kernel.slots) for load in member.loads) - 1 - loops_over_k
            busy += steps * (max(multiplying, loading) + 0.3 * min(multiplying, loading) + 55)
            busy += results * (max(accesses, 1) / 30 + 0.6 * cost.activation_cycles(member))
            waiting += 270 + steps * (75 if (self.stages if loops_over_k else self.chunk_stages) > 2 else 800)
        ctas = ceil_divide(m, self.block_m) * (1 if self.chunk_stages else chunks)
        return self.grid_us(ctas, self.occupancy(self.warps, self._tile_registers - 8), 0.9 * busy + waiting, busy)

    def implement(self) -> Implementation:
        kernel, body, printer = self.kernel, self.kernel.body, TritonPrinter(self.kernel, self.arch)
        packings = {member.right.buffer: self._gemm(member).packing for member in kernel.gemms}
        chunks = ceil_divide(body.n.extent, self.block_n)
        counts = ceil_divide(body.m.extent, self.block_m), 1 if self.chunk_stages else chunks
        grid, cta, (m_tile, n_tile) = scheduler.grid(printer, counts)
        m = m_tile * self.block_m + printer.lanes(self.block_m, down=True)
        for member in kernel.gemms:
            operands.prefetch_weights(printer, member.right, packings[member.right.buffer], cta, grid)
        printer.wait_for_inputs()
        if self.chunk_stages:
            self._over_chunks(printer, m, chunks)
        else:
            columns = operands.columns(printer, self.block_n, n_tile * self.block_n)
            totals = [self._gemm(member).mainloop(printer, m, columns)[0] for member in kernel.middle]
            epilogue.run_middle(printer, kernel, m, columns[0][0], totals)
        return printer.finish(grid, self.warps, self.stages, packings)

    def _over_chunks(self, printer: TritonPrinter, m: Size, chunks: Size) -> None:
        kernel, tail = self.kernel, self.kernel.tail
        loaded = [(own, [] if kernel.is_fed(own) else self._load_rows(printer, own, m)) for own in kernel.middle]
        made = self._run_head(printer, kernel.head, m) if kernel.head else []
        columns = operands.columns(printer, self._whole(tail.n)) if tail else []
        tails = [(n, printer.variable(0, kernel.arithmetic.accumulator, (self.block_m, width))) for n, width in columns]
        with printer.loop(chunks, self.chunk_stages) as chunk:
            across, down = (chunk * self.block_n + printer.lanes(self.block_n, down=side) for side in (False, True))
            totals = [self._chunk(printer, member, rows or made, across) for member, rows in loaded]
            a = epilogue.run_middle(printer, kernel, m, across, totals)
            for n, total in tails:
                assert tail is not None
                b = operands.load_b(printer, tail, self._gemm(tail).packing, n, down, {}, self.block_n, total.shape[1])
                mma.accumulate(printer, kernel.arithmetic, a, b, total)
        for n, total in tails:
            assert tail is not None
            printer.run(epilogue.store_at(printer, tail, m, n, total))

    def _load_rows(self, printer: TritonPrinter, member: Contraction, m: Size) -> list[Operand]:
        subtiles = operands.columns(printer, self._whole(member.k))
        return [operands.load_a(printer, member, m, k, {member.tap: 0}, self.block_m, width) for k, width in subtiles]

    def _run_head(self, printer: TritonPrinter, head: Contraction, m: Size) -> list[Operand]:
        columns = operands.columns(printer, self._whole(head.n))
        return [
            epilogue.as_operand(printer, head, epilogue.store_at(printer, head, m, n, total).value, n, total.shape)
            for (n, _), total in zip(columns, self._gemm(head).mainloop(printer, m, columns), strict=True)
        ]

    def _chunk(self, printer: TritonPrinter, member: Contraction, rows: Sequence[Operand], n: Size) -> Operand:
        total: list[Operand] = []
        for a, (start, width) in zip(rows, mma.subtiles(self._whole(member.k)), strict=True):
            k = start + printer.lanes(width, down=True)
            b = operands.load_b(printer, member, self._gemm(member).packing, n, k, {}, width, self.block_n)
            total = [mma.dot(printer, member.arithmetic, a, b, *total)]
        return total[0]
