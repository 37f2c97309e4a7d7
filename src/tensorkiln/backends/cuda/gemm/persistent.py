"""Persistent GEMM from sm_80 on: a CTA loads for its next tile during this one's epilogue, by TMA or cp.async."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation
from tensorkiln.backends.cuda.arch import Arch, Copy, Mma
from tensorkiln.backends.cuda.gemm.multistage import MultistageGemm
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import epilogue, mma, scheduler, tma
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import ceil_divide

# block_m, block_n, block_k in bytes, warps, stages, and CTAs per SM.
_SHAPES = [(128, 256, 128, 8, 3, 1), (128, 128, 128, 8, 5, 1), (128, 128, 128, 4, 4, 1)]
_SHAPES += [(128, 128, 128, 4, 2, 2), (64, 128, 128, 4, 3, 2)]
_SMALLER_SHAPES = [(128, 128, 128, 8, 2, 1), (128, 128, 64, 8, 4, 1), (128, 128, 64, 4, 3, 2), (64, 128, 64, 4, 3, 2)]
"""For the GPUs that have only mma.sync, and less shared memory."""


def tactics(kernel: Contraction, arch: Arch) -> Iterator[PersistentGemm]:
    """Where each CTA would get more than one tile."""
    batch, m, n, taps, k = kernel.typical_extents
    if arch.copy < Copy.CP_ASYNC or kernel.arithmetic.operands.bits > 16 or kernel.needs_wide_indices:
        return
    by_tma = arch.copy is Copy.TMA and _has_tma_operands(kernel)
    for block_m, block_n, k_bytes, warps, stages, per_sm in _SHAPES + _SMALLER_SHAPES * (arch.mma < Mma.WGMMA):
        block_k, ctas = k_bytes // kernel.arithmetic.operands.itemsize, per_sm * arch.sms
        tiles = batch * ceil_divide(m, block_m) * ceil_divide(n, block_n)
        if n >= block_n and k >= block_k and taps * k >= 2 * block_k and tiles > ctas:
            for mapped in sorted({0, len(_tma_accesses(kernel))}) if by_tma else (None,):
                yield PersistentGemm(kernel, arch, block_m, block_n, block_k, warps, stages, 1, ctas, mapped)


def _matrix(kernel: Contraction, access: Load) -> tma.TmaTensor | None:
    is_supported = access.dtype.is_float or access.dtype is DType.INT8
    return tma.tensor_of(access, kernel.m, kernel.k if access is kernel.left else kernel.n) if is_supported else None


def _has_tma_operands(kernel: Contraction) -> bool:
    is_plain = kernel.has_weights and not kernel.has_prologue and kernel.batch.extent == kernel.tap.extent == 1
    return is_plain and _matrix(kernel, kernel.left) is not None


def _tma_accesses(kernel: Contraction) -> list[Load]:
    """The epilogue's store and first load that TMA can serve. TMA clips stores at 16 bytes, so rows must end there."""
    store = kernel.store.address
    accesses = [own for own in (store, *scalars.loads(kernel.store.value)) if _matrix(kernel, own)]
    return accesses[:2] if accesses[:1] == [store] and tma.is_aligned([kernel.n.extent], store.dtype) else []


@dataclass(frozen=True)
class PersistentGemm(MultistageGemm):
    family = "resident"
    ctas: int = 1
    mapped: int | None = None
    """How many of the epilogue's accesses go by TMA too. If it is None, nothing does: operands come by cp.async."""

    @property
    def settings(self) -> str:
        return f"{super().settings}-b{self.ctas}" + ("" if self.mapped is None else f"-m{self.mapped}")

    @property
    def group(self) -> str:
        return self.settings

    @property
    def is_speculative(self) -> bool:
        return self.mapped is None or self.arch.mma < Mma.WGMMA

    def fits(self) -> bool:
        """The epilogue can't borrow the stages, which are always in use. With mma.sync, one stage is in registers."""
        itemsizes = [access.dtype.itemsize for access in _tma_accesses(self.kernel)[: self.mapped or 0]]
        stages, staging = self.shared_bytes, sum(itemsizes) or 1
        if self.arch.mma < Mma.WGMMA:
            stages, staging = stages - stages // self.stages, sum(itemsizes) or self.kernel.store.value.dtype.itemsize
        each = stages + self.block_m * self.block_n * staging + 1024
        return ceil_divide(self.ctas, self.arch.sms) * each <= self.arch.shared_bytes

    def estimate_us(self) -> float:
        """TMA takes no instructions to speak of, and needs no deep pipeline."""
        if self.mapped is None:
            return super().estimate_us()
        return 0.9 * MultistageGemm.estimate_us(dataclasses.replace(self, stages=max(self.stages, 3)))

    def implement(self) -> Implementation:
        kernel, printer = self.kernel, TritonPrinter(self.kernel, self.arch)
        tiles = scheduler.Persistent(self._counts, self.ctas)
        printer.wait_for_inputs()
        if self.mapped is None:
            with tiles.flattened(printer) as place:
                batch, _, m_tile, n_tile = self._tile_at(place)
                m, columns = self._lanes(printer, m_tile, n_tile)
                (total,), ((n, _),) = self.mainloop(printer, m, columns, batch), columns
                printer.run(epilogue.store_at(printer, kernel, m, n, total, {kernel.batch: batch}))
        else:
            self._by_tma(printer, tiles)
        return printer.finish(tiles.grid, self.warps, self.stages, self.packings)

    def _by_tma(self, printer: TritonPrinter, tiles: scheduler.Persistent) -> None:
        def descriptor(access: Load, width: int) -> str:
            matrix = _matrix(kernel, access)
            assert matrix is not None
            return matrix.descriptor(printer, (self.block_m, width))

        kernel, (_, all_n, _, all_k), shape = self.kernel, self.packing.padded, (self.block_m, self.block_n)
        left = descriptor(kernel.left, self.block_k)
        right = tma.packed_tiles(kernel.right, all_n, all_k).descriptor(printer, (self.block_n, self.block_k))
        mapped = {access: descriptor(access, self.block_n) for access in _tma_accesses(kernel)[: self.mapped]}
        result = mapped.pop(kernel.store.address, None)
        with tiles.flattened(printer) as place:
            *_, m_tile, n_tile = self._tile_at(place)
            row, column = m_tile * self.block_m, n_tile * self.block_n
            total = printer.variable(0, kernel.arithmetic.accumulator, shape)
            with printer.loop(all_k // self.block_k) as step:
                a = Operand(f"{left}.load({printer.sizes32((row, step * self.block_k))})", self.dtype)
                b = Operand(f"{right}.load({printer.sizes32((column, step * self.block_k))}).T", self.dtype)
                mma.accumulate(printer, kernel.arithmetic, a, b, total)
            (m, ((n, _),)), corner = self._lanes(printer, m_tile, n_tile), printer.sizes32((row, column))
            loaded: epilogue.Loaded = {
                load: printer.emit(f"{own}.load({corner})", load.dtype, total) for load, own in mapped.items()
            }
            store = epilogue.store_at(printer, kernel, m, n, total, loaded=loaded)
            if result:
                printer.write(f"{result}.store({corner}, {printer.spread(printer.scalar(store.value), shape)})")
            else:
                printer.run(store)
