"""Mixed-input GEMM for sm_90: packed weights are decoded in registers, as wgmma's A operand.

Only that operand can come from registers, so a CTA computes its tile transposed. TMA brings it the data and the codes
as they are stored. While one consumer warpgroup decodes, the other's wgmmas run.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Packing
from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.gemm.multistage import then_adding
from tensorkiln.backends.cuda.printers.gluon_printer import WARPGROUP_WARPS, Blocked
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.tile import cost, epilogue, operands, pipeline, scheduler, tma, wgmma
from tensorkiln.backends.cuda.tile.pipeline import Pipeline
from tensorkiln.backends.cuda.tile.weight_tiles import WeightTile, WeightWindow, decoding_instructions
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import MOST_GEMV_ROWS, Contraction, GemvKernel, LoopKernel
from tensorkiln.ir.packed_weights import ROW_GRAIN, WORD
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Axis, Size, ceil_divide

_CONSUMERS, _BLOCK_N = 2, 2 * wgmma.M
_BOX_K = 64
"""The depth of a swizzled tile of data."""
_LOADED_ROWS = 64
"""The epilogue starts its loads that far ahead."""
_FEWEST_STAGES, _MOST_STAGES = 3, 12
_FEWEST_SPLIT_STEPS = 4


def tactics(kernel: GemvKernel, arch: Arch) -> Iterator[MixedInputGemm]:
    assert kernel.packed is not None
    _, m, _, _, k = kernel.typical_extents
    is_plain = kernel.left_prologue is None and kernel.left.dtype.is_half and m > MOST_GEMV_ROWS
    has_long_blocks = kernel.packed.encoding.block % 16 == 0 or kernel.packed.encoding.block == k
    if (
        is_plain
        and has_long_blocks
        and wgmma.suits(kernel, arch)
        and (data := tma.tensor_of(kernel.left, kernel.m, kernel.k))
    ):
        for block_m, block_k in itertools.product((32, 64, 128, 256), (64, 128)):
            if block_m < 2 * m and block_k * kernel.weight_bits <= 512:
                gemm = MixedInputGemm(kernel, arch, data, block_m, block_k)
                yield from (gemm, *(dataclasses.replace(gemm, split_k=parts) for parts in gemm.splits()))


@dataclass(frozen=True)
class MixedInputGemm(cost.TileTactic[GemvKernel]):
    family = "specialised"
    data: tma.TmaTensor
    block_m: int
    block_k: int
    split_k: int = 1

    @property
    def settings(self) -> str:
        return f"mixed-{self.block_m}x{_BLOCK_N}x{self.block_k}" + f"-split{self.split_k}" * (self.split_k > 1)

    @property
    def group(self) -> str:
        return f"mixed-{self.block_m}"

    @property
    def packings(self) -> dict[int, Packing]:
        return {}

    def splits(self) -> list[int]:
        """The most parts that fit in one wave."""
        most = min(self.arch.sms // max(sizes.typical(self._tiles.tiles), 1), self._steps // _FEWEST_SPLIT_STEPS)
        return [parts for parts in range(2, most + 1) if self._steps % parts == 0][-1:]

    @property
    def _steps(self) -> int:
        """Of one part."""
        return ceil_divide(sizes.high(self.kernel.k.extent), self.block_k) // self.split_k

    @property
    def _words(self) -> int:
        """Of a row of weights, in a step."""
        return self.block_k * self.kernel.weight_bits // WORD.bits

    @property
    def _stage_bytes(self) -> int:
        return self.block_m * self.block_k * self.dtype.itemsize + _BLOCK_N * self._words * WORD.itemsize

    @property
    def _stored_rows(self) -> int:
        """The epilogue transposes that many at a time, through the shared memory that the stages leave."""
        return 16 if self.block_m * self.block_k >= 256 * 128 else 32

    @property
    def _ring(self) -> Pipeline:
        room = pipeline.stage_room(self.arch) - _BLOCK_N * self._stored_rows * wgmma.WORD_BYTES
        return Pipeline("both", min(room // self._stage_bytes, _MOST_STAGES), only_wgmma_reads=False)

    @functools.cached_property
    def _tiles(self) -> scheduler.Persistent:
        across, down = ceil_divide(self.kernel.n.extent, _BLOCK_N), ceil_divide(self.kernel.m.extent, self.block_m)
        return scheduler.Persistent((self.split_k, across, down), self.arch.sms)

    def fits(self) -> bool:
        return self._ring.stages >= _FEWEST_STAGES

    def estimate_us(self) -> float:
        multiplying = 0.87 * self.mma_cycles(self.block_m * wgmma.M * self.block_k)
        decoding = 150 + self.block_k * (decoding_instructions(self.kernel, rounded=True) + 1)
        step = cost.soft_maximum(_CONSUMERS * multiplying, multiplying + decoding, sharpness=6)
        ending = self.block_m * (14 + _BLOCK_N * cost.activation_cycles(self.kernel))
        turns = max(sizes.typical(self._tiles.turns), 1)
        return self.roofline_us(turns * (self._steps * step + ending), setup=3000 + self.adding_cycles(self.split_k))

    def implement(self) -> Implementation:
        part = Axis("part", self.split_k)
        split: tuple[Contraction, LoopKernel | None] = (self.kernel, None)
        gemm, adding = scheduler.split_k(self.kernel, part) if self.split_k > 1 else split
        printer, ring = RolePrinter(gemm, self.arch), self._ring
        printer.allocate_operand("data", self.dtype, ring.stages * self.block_m * self.block_k // _BOX_K, _BOX_K)
        printer.allocate_operand("words", WORD, ring.stages * _BLOCK_N, self._words)
        ring.allocate(printer, producers=1, consumers=_CONSUMERS)
        with printer.consumers(_CONSUMERS) as consumer, self._tiles.loop(printer) as (turn, (share, across, down)):
            first_n = across * _BLOCK_N + consumer * wgmma.M
            total = self._mainloop(printer, turn, consumer, first_n, share * self._steps)
            self._finish(printer, gemm, total, down * self.block_m, first_n, {part: share})
        with printer.producer("both"), self._tiles.loop(printer) as (turn, (share, across, down)):
            self._load(printer, turn, down * self.block_m, across * _BLOCK_N, share * self._steps)
        launch = printer.finish(self._tiles.grid)
        return launch if adding is None else then_adding(launch, adding, self.arch)

    def _data_row(self, position: Size, box: int) -> Size:
        return (position % self._ring.stages * (self.block_k // _BOX_K) + box) * self.block_m

    def _load(self, printer: RolePrinter, turn: Size, first_m: Size, first_n: Size, first_step: Size) -> None:
        kernel, ring = self.kernel, self._ring
        row = sizes.round_up(sizes.high(kernel.k.extent), ROW_GRAIN) * kernel.weight_bits // WORD.bits
        words = tma.TmaTensor(Load(WORD, kernel.right.buffer, 0), (kernel.n.extent, row), (row,))
        with printer.loop(self._steps) as step:
            position, at = turn * self._steps + step, first_step + step
            barrier = ring.producer_acquire(printer, position, self._stage_bytes)
            stage = position % ring.stages * _BLOCK_N
            words.load(printer, [first_n, at * self._words], [_BLOCK_N, self._words], "words", stage, barrier)
            for box in range(self.block_k // _BOX_K):
                corner = first_m, at * self.block_k + box * _BOX_K
                self.data.load(printer, corner, [self.block_m, _BOX_K], "data", self._data_row(position, box), barrier)

    def _mainloop(self, printer: RolePrinter, turn: Size, consumer: Size, first_n: Size, first_step: Size) -> Operand:
        """Scales and zero points are too narrow for TMA. Each step loads those of the next."""
        ring, layout = self._ring, wgmma.ALayout(self.block_k)

        def window(step: Size) -> WeightWindow:
            first_k = (first_step + step) * self.block_k
            return WeightWindow(printer, self.kernel, layout, (wgmma.M, self.block_k), first_n, first_k)

        parameters = list(map(printer.current, window(0).load_parameters()))
        wgmma.wait(printer, [total := wgmma.accumulator(printer, self.kernel.arithmetic, self.block_m)])
        with printer.loop(self._steps) as step:
            ring.consumer_wait(printer, position := turn * self._steps + step)
            pairs = self._pairs(printer, position % ring.stages * _BLOCK_N + consumer * wgmma.M)
            weights = WeightTile(window(step), pairs, list(map(printer.current, parameters))).operand
            for variable, following in zip(parameters, window(step + 1).load_parameters(), strict=True):
                printer.write(f"{variable} = {following}")
            for box, part in enumerate(printer.split_columns(weights, self.block_k // _BOX_K)):
                data = printer.shared_tile("data", self._data_row(position, box), (self.block_m, _BOX_K))
                wgmma.issue(printer, wgmma.as_a(part, self.block_m, from_vectors=False), data, total)
            wgmma.wait(printer, [total])
            ring.consumer_release(printer, position)
        return total

    def _pairs(self, printer: RolePrinter, row: Size) -> Operand:
        """A thread needs two neighbouring codes of a word. It moves them to where a word's first pair is."""
        layout, bits = wgmma.ALayout(self.block_k), self.kernel.weight_bits
        printer.use_layout(layout.narrowed(per_word := WORD.bits // bits))
        shape = wgmma.M, self._words
        words = printer.load_shared(printer.shared_tile("words", row, shape), WORD, shape)
        printer.use_layout(layout.narrowed(2))
        shift = printer.size(printer.lanes(self.block_k // 2, down=False) % (per_word // 2) * 2 * bits)
        pairs = printer.apply(Function.SHIFT_RIGHT, printer.repeated(words, per_word // 2, layout.narrowed(2)), shift)
        return printer.emit(f"({pairs} & 0xFF) * 0x1001", WORD, pairs) if bits == 4 else pairs

    def _finish(
        self,
        printer: RolePrinter,
        gemm: Contraction,
        total: Operand,
        first_m: Size,
        first_n: Size,
        fixed: operands.Places,
    ) -> None:
        printer.use_layout(Blocked.coalesced(self._stored_rows, wgmma.M, 8, WARPGROUP_WARPS))
        m, n = first_m + printer.lanes(self._stored_rows, down=True), first_n + printer.lanes(wgmma.M, down=False)
        rows = [m + start for start in range(0, self.block_m, self._stored_rows)]
        values = [operands.tile_at({gemm.m: own, gemm.n: n}, fixed).scalar(gemm.store.value) for own in rows]
        for place, tile in enumerate(printer.split_columns(total, len(rows))):
            for load in scalars.loads(*values[place : place + _LOADED_ROWS // self._stored_rows]):
                printer.scalar(load)
            turned = printer.emit(f"gl.permute({tile}, (1, 0))", tile.dtype, tile, shape=tile.shape[::-1])
            printer.run(epilogue.store_at(printer, gemm, rows[place], n, printer.laid_out(turned, moves=True), fixed))
