"""FlashAttention-2 for any GPU: a tile of queries for each CTA, over blocks of keys that Triton pipelines."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends import varlen
from tensorkiln.backends.base import Implementation
from tensorkiln.backends.cuda.arch import WARP_THREADS, Arch, Copy, Mma
from tensorkiln.backends.cuda.attention.split_keys import Partials, prefetch_keys, with_groups_as_rows
from tensorkiln.backends.cuda.loops.blocked import Rows, Tiles
from tensorkiln.backends.cuda.printers.gluon_printer import WARPGROUP_WARPS
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import cluster, cost, epilogue, mma, operands, scheduler
from tensorkiln.backends.cuda.tile.online_softmax import OnlineSoftmax, Run, head_sizes, score_loads
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.ir.scalars import Load, Store
from tensorkiln.ir.sizes import Size, ceil_divide

_FEW_QUERIES = 32
_MOST_COLUMNS = 256
"""Of the values, for one CTA. For a wider head, several CTAs each make the scores."""
_MOST_PARTS, _MOST_UNROLLED_PARTS = 128, 8
_CLUSTERS = (2, 4, 8)
_MOST_PREFETCHED_BYTES = 8 << 20
_MERGING_CYCLES, _CLUSTER_CYCLES, _MERGED_PER_CYCLE = 3500, 1500, 150


def reference(kernel: AttentionKernel, arch: Arch) -> MultistageAttention:
    return MultistageAttention(kernel, arch, block_m=16, block_n=16, warps=4, stages=1)


def tactics(kernel: AttentionKernel, arch: Arch) -> Iterator[MultistageAttention]:
    if sizes.typical(kernel.m.extent) <= _FEW_QUERIES and not kernel.sequences:
        kernel = with_groups_as_rows(kernel)
    tensor_cores, columns = arch.has_tensor_cores_for(kernel.arithmetic), min(head_sizes(kernel)[1], _MOST_COLUMNS)
    shapes = ((16, 1), (16, 4), (32, 2), (64, 4), (128, 4), (128, 8)) if tensor_cores else ((16, 4), (32, 4))
    for (block_m, warps), block_n in itertools.product(shapes, (16, 32, 64, 128) if tensor_cores else (16, 32)):
        per_thread = block_m * (block_n + columns) // (WARP_THREADS * warps)
        if block_m <= mma.padded(kernel.m.extent) and block_n <= mma.padded(kernel.key.extent) and per_thread <= 160:
            for stages in (3, 2) if arch.copy >= Copy.CP_ASYNC and block_n < sizes.high(kernel.key.extent) else (1,):
                yield (whole := MultistageAttention(kernel, arch, block_m, block_n, warps, stages))
                yield from (dataclasses.replace(whole, parts=parts) for parts in whole.splits())


@dataclass(frozen=True)
class MultistageAttention(cost.TileTactic[AttentionKernel]):
    family = "attention"
    block_m: int
    block_n: int
    """Keys in a step."""
    warps: int
    stages: int
    parts: int = 1
    """How many CTAs share the keys of a tile."""

    @property
    def settings(self) -> str:
        return f"{self.block_m}x{self.block_n}-w{self.warps}-s{self.stages}" + f"-split{self.parts}" * (self.parts > 1)

    @property
    def group(self) -> str:
        return f"{self.block_m}x{self.block_n}-{self.warps}-{self.parts > 1}"

    @property
    def _widths(self) -> tuple[int, int]:
        depth, columns = head_sizes(self.kernel)
        return depth, min(columns, _MOST_COLUMNS)

    @property
    def _counts(self) -> tuple[Size, ...]:
        kernel = self.kernel
        tiles = varlen.expected_tiles(kernel, self.block_m), ceil_divide(kernel.n.extent, self._widths[1])
        return varlen.sequence_count(kernel), kernel.batch.extent, *tiles, self.parts

    @property
    def _busy_ctas(self) -> int:
        _, batch, _, *others = map(sizes.typical, self._counts)
        return max(batch * varlen.typical_tiles(self.kernel, self.block_m) * math.prod(others), 1)

    @property
    def shared_bytes(self) -> int:
        depth, columns = self._widths
        return (self.block_m * depth + self.stages * self.block_n * (depth + columns)) * self.dtype.itemsize

    def splits(self) -> list[int]:
        """The numbers of parts that fill the GPU, where the tiles are too few to."""
        tiles, keys = self._busy_ctas, self.kernel.typical_extents[2]
        most = min(keys // max(self.block_n, 64), _MOST_PARTS) if 2 * tiles <= self.arch.sms and keys >= 512 else 1
        counts = {min(waves * self.arch.sms // tiles, most) for waves in (1, 2, 4)} - {0, 1}
        if self._may_cluster:  # A cluster is faster than up to twice its CTAs with a launch that merges them.
            few = {own for own in counts if own <= 2 * max(_CLUSTERS)}
            counts = counts - few | {max(size for size in _CLUSTERS if size <= own) for own in few}
        return sorted(counts)

    @property
    def _may_cluster(self) -> bool:
        return self.arch.mma is Mma.WGMMA and self.warps <= WARPGROUP_WARPS

    @property
    def _is_cluster(self) -> bool:
        """Whether the parts of a tile wait for each other and then merge, which saves a launch."""
        return self._may_cluster and self.parts in _CLUSTERS

    @property
    def _prefetched_keys(self) -> int:
        """A part's whole share, unless that would hold up the weights of the GEMVs around it."""
        step_bytes = self._busy_ctas * self.block_n * sum(self._widths) * self.dtype.itemsize
        blocks = math.ceil(scheduler.mean_key_blocks(self.kernel, self.block_m, self.block_n) / self.parts)
        return self.block_n * sizes.next_power_of_two(max(min(blocks, _MOST_PREFETCHED_BYTES // max(step_bytes, 1)), 1))

    def estimate_us(self) -> float:
        area, width = self.block_m * self.block_n, sum(self._widths)
        step = self.mma_cycles(area * width, self.block_m) + self.load_cycles(self.block_n * width)
        step += area / 7 + self.block_m * width / 80 + 60
        step += area / 12 * len(score_loads(self.kernel))
        steps = math.ceil(scheduler.mean_key_blocks(self.kernel, self.block_m, self.block_n) / self.parts)
        latency = steps * (step * max(4 / self.warps, 1) + 600) * (0.73 if self.block_m >= 64 else 1) + 2700
        occupancy = self.occupancy(self.warps, (area + self.block_m * width) // (WARP_THREADS * self.warps))
        ctas = self._busy_ctas
        waiting = _CLUSTER_CYCLES if self._is_cluster else _MERGING_CYCLES
        merging = waiting + ctas * self.block_m * self._widths[1] / _MERGED_PER_CYCLE if self.parts > 1 else 0
        streamed = self.block_n * width * max(self.stages - 1, 1) if self._counts[2] == 1 else None
        return self.grid_us(
            ctas, occupancy, latency, steps * step * (0.46 if self.block_m >= 64 else 1), merging, streamed
        )

    def implement(self) -> Implementation:
        kernel, partials = self.kernel, Partials(self.kernel, self.parts)
        workspace = partials.workspace if self.parts > 1 else ()
        printer = TritonPrinter(dataclasses.replace(kernel, slots=(*kernel.slots, *workspace)), self.arch)
        grid, (sequence, batch, share, n_tile, part) = scheduler.longest_first(printer, kernel, self._counts)
        own, shares = varlen.one_sequence(kernel, sequence), self._counts[2]
        if kernel.sequences:
            printer.wait_for_inputs()
        with printer.loop(varlen.turns(own.kernel, self.block_m, share, shares)) as turn:
            scale = self._tile(printer, own, batch, share + turn * shares, n_tile, part)
        launches = printer.finish(grid, self.warps, self.stages).invocations
        if self.parts > 1 and not self._is_cluster:
            merged = partials.merging(scale)
            shared = Rows(merged, self.arch, 32, sizes.next_power_of_two(self.parts), warps=4)
            merging = shared if self.parts > _MOST_UNROLLED_PARTS else Tiles.of(merged, self.arch, 256, warps=2)
            launches += merging.implement().invocations
        return Implementation(launches, workspace=workspace)

    def _tile(
        self, printer: TritonPrinter, own: varlen.OneSequence, batch: Size, m_tile: Size, n_tile: Size, part: Size
    ) -> float:
        """Gives the scale that the scores still lack."""
        kernel, partials, (depth, columns) = own.kernel, Partials(self.kernel, self.parts), self._widths
        rows = Run.of(printer, m_tile * self.block_m, self.block_m, down=True)
        m, n = rows.places, n_tile * columns + printer.lanes(columns, down=False)

        def tile(load: Load, lanes: operands.Places, *shape: int) -> Operand:
            return operands.load_tile(printer, kernel.arithmetic, load, lanes, {kernel.batch: batch}, *shape)

        def attend(first: Size, count: int) -> None:
            across, down = (Run.of(printer, first, count, down=side) for side in (False, True))
            lanes = {kernel.key: across.places, kernel.depth: printer.lanes(depth, down=True)}
            keys = tile(kernel.keys, lanes, depth, count)
            values = tile(kernel.values, {kernel.key: down.places, kernel.n: n}, count, columns)
            (weights,), decay = softmax.weigh([(mma.dot(printer, kernel.arithmetic, queries, keys), across)])
            weights = mma.rounded(printer, kernel.arithmetic, weights)
            total = mma.dot(printer, kernel.arithmetic, weights, values, softmax.decayed(decay))
            printer.write(f"{softmax.accumulator} = {total}")

        first, steps = scheduler.key_blocks(kernel, batch, m_tile, self.block_m, self.block_n)
        if self.parts > 1:
            share = ceil_divide(steps, self.parts)
            first, steps = first + part * share * self.block_n, sizes.clamp(steps - part * share, 0, share)
            prefetch_keys(printer, kernel, batch, first, self._prefetched_keys)
        printer.wait_for_inputs()
        along = printer.lanes(depth, down=False)
        queries = tile(kernel.queries, {kernel.m: m, kernel.depth: along}, self.block_m, depth)
        softmax = OnlineSoftmax(printer, kernel, batch, rows, columns)
        if self.parts == 1 and (rest := scheduler.short_last_block(kernel, self.block_n)) and steps != 1:
            # A short step goes first, where its loads overlap the queries'. It may be narrower.
            attend(kernel.key.extent - rest, mma.padded(rest))
            steps -= 1
        with printer.loop(steps) as step:
            attend(first + step * self.block_n, self.block_n)
        if self.parts == 1:
            printer.run(epilogue.store_at(printer, kernel, m, n, softmax.normalised(), {kernel.batch: batch}))
            return softmax.scale
        here = operands.tile_at({kernel.m: m, kernel.n: n}, {kernel.batch: batch})
        states = softmax.largest, softmax.total, softmax.accumulator
        for address, state in zip(map(here.load, map(own.moved.load, partials.addresses(part))), states, strict=True):
            printer.run(Store(address.buffer, address.offset, printer.held(printer.current(state)), address.conditions))
        if self._is_cluster:
            cluster.synchronise(printer, self.parts)
            height = min(sizes.next_power_of_two(sizes.high(kernel.m.extent)), self.block_m)
            m = m_tile * self.block_m + printer.lanes(height, down=True)
            n = n_tile * columns + part * (width := columns // self.parts) + printer.lanes(width, down=False)
            here = operands.tile_at({kernel.m: m, kernel.n: n}, {kernel.batch: batch})
            merged = scalars.unrolled(partials.merging(softmax.scale).store, self.parts)
            printer.run(here.store(own.moved.store(merged)))
        return softmax.scale
