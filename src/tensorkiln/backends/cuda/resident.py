"""The tactic for large matrix products: resident blocks that have their operands copied through tensor maps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.base import Implementation, Tactic
from tensorkiln.backends.cuda.gpus import Gpu
from tensorkiln.backends.cuda.products import BlockTile
from tensorkiln.backends.cuda.triton_printer import SCRATCH_BYTES, TritonPrinter, dot
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction, Slot
from tensorkiln.ir.scalars import Accumulator, Load, Substitution

_ALIGNMENT_BYTES = 16
_DEPTH = 64
# Rows, columns, warps, stages, and blocks on each processor.
_SHAPES = (
    (128, 256, 8, 3, 1),
    (256, 128, 8, 3, 1),
    (128, 128, 8, 5, 1),
    (128, 128, 4, 4, 1),
    (128, 128, 4, 2, 2),
    (64, 128, 4, 4, 2),
)


def resident_tactics(kernel: Contraction, gpu: Gpu) -> Iterator[Tactic]:
    """For weights by a plain, aligned matrix, where each block would get more than one tile."""
    if not (gpu.has_tensor_maps and kernel.has_weights and kernel.arithmetic.operands.is_half):
        return
    if kernel.batch.extent != 1 or kernel.tap.extent != 1 or kernel.needs_wide_indices or _matrix(kernel) is None:
        return
    _, m, n, _, k = kernel.typical_extents
    for rows, columns, warps, stages, blocks in _SHAPES:
        tactic = ResidentTile(kernel, gpu, rows, columns, _DEPTH, warps, stages, blocks=blocks * gpu.processors)
        is_large = k >= 2 * _DEPTH and n >= columns and -(-m // rows) * -(-n // columns) > tactic.blocks
        if is_large and blocks * tactic.shared_bytes <= gpu.shared_bytes:
            yield tactic


def _matrix(kernel: Contraction) -> tuple[int, int] | None:
    """Where the left operand starts, and the distance between its rows."""
    left, stride = kernel.left, sizes.stride_along(kernel.left.offset, kernel.m)
    if left.conditions or not isinstance(stride, int) or stride < sizes.high(kernel.k.extent):
        return None
    start, grain = left.offset - stride * kernel.m - kernel.k, _ALIGNMENT_BYTES // left.dtype.itemsize
    return (start, stride) if isinstance(start, int) and start % grain == stride % grain == 0 else None


@dataclass(frozen=True)
class ResidentTile(BlockTile):
    """`blocks` blocks share out all the tiles, and each loads for its next tile during the epilogue of this one."""

    blocks: int = 1

    @property
    def settings(self) -> str:
        return f"{super().settings}-resident{self.blocks}"

    @property
    def kin(self) -> str:
        return self.settings

    def estimate_us(self) -> float:
        """Copies through tensor maps take no instructions to speak of, and need no deep pipeline."""
        return (
            0.9
            * BlockTile(
                self.kernel, self.gpu, self.rows, self.columns, self.depth, self.warps, max(self.stages, 3)
            ).estimate_us()
        )

    def implement(self) -> Implementation:
        kernel, packing, matrix = self.kernel, self._packing(), _matrix(self.kernel)
        assert matrix is not None
        printer, dtype = TritonPrinter(kernel, self.gpu), kernel.arithmetic.operands
        _, all_columns, _, all_depth = packing.padded
        counts = (sizes.ceil_divide(kernel.m.extent, self.rows), all_columns // self.columns)
        # The maps are written to the workspace, which the kernel before may still be using.
        printer.wait_for_inputs()
        data_shape = (kernel.m.extent, sizes.high(kernel.k.extent))
        data = printer.tensor_map(
            Load(dtype, kernel.left.buffer, matrix[0]), data_shape, matrix[1], (self.rows, self.depth)
        )
        weights = printer.tensor_map(
            Load(dtype, kernel.right.buffer, 0), (all_columns, all_depth), all_depth, (self.columns, self.depth)
        )
        with printer.shared_loop(sizes.product(counts), self.blocks) as tile:
            down, across = sizes.split_index(tile, counts)
            total = printer.variable(0, DType.FLOAT32, (self.rows, self.columns))
            with printer.loop(all_depth // self.depth) as step:
                row, column, k = map(printer.size, (down * self.rows, across * self.columns, step * self.depth))
                left, right = (
                    Operand(f"{data}.load([{row}, {k}])", dtype),
                    Operand(f"{weights}.load([{column}, {k}]).T", dtype),
                )
                printer.write(f"{total} = {dot(kernel.arithmetic, left, right, total)}")
            m = down * self.rows + printer.lanes(self.rows, down=True)
            n = across * self.columns + printer.lanes(self.columns, down=False)
            limits = {kernel.m: kernel.m.extent - 1 - m, kernel.n: kernel.n.extent - 1 - n}
            printer.bind(Accumulator(DType.FLOAT32), total)
            printer.run(Substitution({kernel.m: m, kernel.n: n}, limits).store(kernel.store))
        grid = sizes.minimum(sizes.product(counts), self.blocks)
        invocation = printer.finish(grid, warps=self.warps, stages=self.stages, scratch=len(kernel.slots))
        return Implementation(
            (invocation,), {kernel.right.buffer: packing}, (Slot(DType.UINT8, (self.blocks, SCRATCH_BYTES)),)
        )
