"""Kernel traits of the warp-specialised GEMM: its tiles, pipeline stages and registers, and whether they fit an SM."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.tile import cluster, cost, epilogue, pipeline, scheduler, wgmma
from tensorkiln.backends.cuda.tile.pipeline import Pipeline
from tensorkiln.backends.cuda.tile.tma_conv import ConvLoader, TapGroup
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction, LoopKernel
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Axis, Size, ceil_divide

LEAST_STEP_CYCLES = 160
"""However little a step of the mainloop multiplies."""
_FEWEST_STAGES, _MOST_STAGES = 3, 12
_FEWEST_SPLIT_STEPS = 12
_LOAD_CYCLES = 800
_LAP_CYCLES = 768
"""The MMAs of a loop's body should take about this long, as finding a stage takes 200 cycles."""


@dataclass(frozen=True)
class GemmTraits(cost.TileTactic[Contraction]):
    """One producer warp loads data and another weights. Each consumer is `warpgroups` warpgroups, one above another."""

    family = "specialised"
    loader: ConvLoader
    block_n: int
    warpgroups: int
    consumers: int
    keeps_weights: bool = False
    """Whether all of a CTA's tiles have the same columns, so that it loads their weights once."""
    side_weights: Load | None = None
    """Those of a second GEMM of the same data, which gets half of `block_n`. Its sums are the `SideAccumulator`."""
    split_k: int = 1
    """How many CTAs share the channels of a tile."""
    reads_rows: bool = False
    """Whether it leaves the weights in rows even at fixed sizes, so that another profile's kernel can share them."""
    in_cluster: bool = False
    """Whether the parts of a tile are a cluster, which adds them up in its shared memory."""
    multicast: tuple[int, int] = (1, 1)
    """The tiles down and across of a cluster, whose CTAs take turns to load what they have in common."""
    ctas_per_sm: int = 1
    """With two, it leaves half of an SM for the next kernel to start in."""

    def splits(self) -> list[int]:
        """The most parts that fit in one wave, where tiles are few and deep."""
        is_plain = not (self.keeps_weights or self.side_weights or self.kernel.has_folded_norm)
        if not is_plain or self.phases > 1 or self.consumers > 1:
            return []
        most = min(self.arch.sms // max(sizes.typical(self.tiles.tiles), 1), self.steps // _FEWEST_SPLIT_STEPS)
        return [parts for parts in range(2, most + 1) if self.k_tiles % parts == 0][-1:]

    @functools.cached_property
    def stages_of_k(self) -> tuple[Contraction, LoopKernel | None]:
        """What the consumers compute, and what then adds up its parts."""
        return scheduler.split_k(self.kernel, self.part) if self._is_added_later else (self.kernel, None)

    @property
    def multicast_ctas(self) -> int:
        return math.prod(self.multicast)

    @property
    def _is_added_later(self) -> bool:
        return self.split_k > 1 and not self.in_cluster

    @property
    def exchange(self) -> cluster.ReduceScatter | None:
        area = self.loader.block_m * self.block_n
        return cluster.ReduceScatter(self.split_k, self.warpgroups, area) if self.in_cluster else None

    @property
    def stored_width(self) -> int:
        """Of the results that one CTA stores."""
        return self.width // self.split_k if self.in_cluster else self.width

    @property
    def gemm(self) -> Contraction:
        return self.stages_of_k[0]

    @property
    def part(self) -> Axis:
        return Axis("part", self.split_k)

    @property
    def weights(self) -> list[Load]:
        return [own for own in (self.kernel.right, self.side_weights) if own]

    @property
    def width(self) -> int:
        """Of a tile of results."""
        return self.block_n // len(self.weights)

    @property
    def settings(self) -> str:
        own = self.loader
        options = {
            "kept": self.keeps_weights,
            f"split{self.split_k}": self.split_k > 1,
            "cluster": self.in_cluster,
            "multicast{}x{}".format(*self.multicast): self.multicast_ctas > 1,
            "half": self.ctas_per_sm > 1,
            "rows": self.reads_rows,
        }
        box = f"-{'halo' if own.has_halo else 'box'}{'x'.join(map(str, own.box))}" * (set(own.window.plane[:-1]) != {1})
        tile = f"{own.block_m}x{self.block_n}x{own.block_k}-g{self.warpgroups}-t{self.consumers}{box}"
        return "-".join((tile, *filter(options.get, options)))

    @property
    def group(self) -> str:
        return f"{self.family}-{self.consumers}-{self.split_k > 1}-{self.multicast}-{self.ctas_per_sm}"

    @property
    def is_speculative(self) -> bool:
        """Only timing the whole engine shows whether it may start beside the kernel before."""
        return self.ctas_per_sm > 1

    @property
    def accumulators(self) -> int:
        """Of each warpgroup, 64 rows each."""
        return self.loader.block_m // wgmma.M // self.warpgroups

    @property
    def columns(self) -> tuple[int, int]:
        """The batches, whose tiles lie side by side, and the tiles across each."""
        return sizes.high(self.kernel.batch.extent), ceil_divide(sizes.high(self.kernel.n.extent), self.width)

    @property
    def n_tiles(self) -> int:
        return math.prod(self.columns)

    @property
    def phases(self) -> int:
        """Batches that skip different taps are unequal work, so a CTA takes them all in turn. Otherwise this is 1."""
        return self.columns[0] if self.kernel.unmasked_share < 1 else 1

    @property
    def k_tiles(self) -> int:
        """Of one part."""
        return ceil_divide(sizes.high(self.kernel.k.extent), self.loader.block_k) // self.split_k

    @property
    def steps(self) -> int:
        return self.k_tiles * len(self.loader.window.taps)

    @property
    def step_cycles(self) -> float:
        return self.mma_cycles(self.loader.block_m * self.block_n * self.loader.block_k)

    @property
    def fills_one_wave(self) -> bool:
        return sizes.typical(self.tiles.tiles) <= self.arch.sms

    @property
    def row_bytes(self) -> int:
        return self.loader.block_k * self.dtype.itemsize

    @functools.cached_property
    def band(self) -> int:
        """Its width in tiles."""
        n_tiles = self.n_tiles // self.phases
        return n_tiles if self.keeps_weights else scheduler.band_width(self.kernel, n_tiles, self.block_n)

    @functools.cached_property
    def tiles(self) -> scheduler.Persistent:
        n_tiles, width = self.n_tiles // self.phases, self.band
        down, across = self.multicast
        counts = n_tiles // width, ceil_divide(self.loader.tile_count, down), width // across, down, across
        if self.in_cluster:  # Each takes one tile.
            return scheduler.Persistent((*counts, self.split_k), self.split_k * sizes.high(sizes.product(counts)))
        ctas = self.arch.sms * self.ctas_per_sm
        grain = n_tiles if self.keeps_weights else self.multicast_ctas
        return scheduler.Persistent((self.split_k, *counts), ctas - ctas % grain)

    @functools.cached_property
    def unrolled(self) -> int:
        """How many stages of data a loop's body takes. The pipeline holds whole bodies, so theirs are neighbours."""
        loader, stages = self.loader, self._deepest_pipelines[0].stages
        if loader.has_halo or self.phases > 1:
            return 1
        most = min(_LAP_CYCLES // self.step_cycles, 4, stages // 2)
        counts = range(2, int(most) + 1)
        return max((own for own in counts if self.steps % own == 0 and stages % own <= stages / 6), default=1)

    @functools.cached_property
    def pipelines(self) -> tuple[Pipeline, Pipeline]:
        data, weights = self._deepest_pipelines
        whole = dataclasses.replace(data, stages=data.stages - data.stages % self.unrolled)
        if self.keeps_weights or data == weights:
            return whole, weights if self.keeps_weights else whole
        spare = weights.stages % sum(map(len, _repeating(self.loader.groups)))
        return whole, dataclasses.replace(weights, stages=weights.stages - spare * (spare <= weights.stages / 6))

    @functools.cached_property
    def _deepest_pipelines(self) -> tuple[Pipeline, Pipeline]:
        """For data and for weights, as far ahead as shared memory lets both be. Where they keep pace, they are one."""
        scratch_bytes = self.warpgroups * self.consumers * epilogue.scratch_bytes(self.gemm, self.stored_width)
        scratch_bytes += self.exchange.shared_bytes if self.exchange else 0
        scratch_bytes += self.keeps_weights * pipeline.unreserved_bytes(self.steps)
        loader, room = (
            self.loader,
            (pipeline.stage_room(self.arch, self.ctas_per_sm) - scratch_bytes) // self.row_bytes,
        )
        if self.keeps_weights:
            stages = min((room - self.steps * self.block_n) // loader.stage_rows, _MOST_STAGES)
            return Pipeline("data", stages, self.multicast_ctas), Pipeline("weights", self.steps)
        if not loader.has_halo:
            both = Pipeline("both", min(room // (loader.block_m + self.block_n), _MOST_STAGES), self.multicast_ctas)
            return both, both
        uses = len(loader.window.taps) / len(loader.groups)
        splits = [(stages, (room - stages * loader.stage_rows) // self.block_n) for stages in range(2, _MOST_STAGES)]
        data, weights = max(splits, key=lambda split: min((split[0] - 1) * uses, split[1] - 1))
        return Pipeline("data", data, self.multicast_ctas), Pipeline(
            "weights", min(weights, 3 * _MOST_STAGES), self.multicast_ctas
        )

    @property
    def released(self) -> dict[Pipeline, int]:
        """The pipelines whose stages are handed back, with how many a tile takes."""
        data, weights = self.pipelines
        return {data: self.k_tiles * len(self.loader.groups)} | ({} if self.keeps_weights else {weights: self.steps})

    @property
    def spare_registers(self) -> int:
        warpgroups, columns = self.warpgroups * self.consumers, self.accumulators * self.block_n
        return max(pipeline.spare_registers(warpgroups, columns, ctas_per_sm=self.ctas_per_sm), 0)

    @property
    def _has_registers(self) -> bool:
        warpgroups, columns = self.warpgroups * self.consumers, self.accumulators * self.block_n
        spare = pipeline.spare_registers(warpgroups, columns, pipeline.LEAST_WORKING_REGISTERS, self.ctas_per_sm)
        return spare >= 0 and pipeline.can_start(warpgroups, self.block_n, self.ctas_per_sm)

    def fits(self) -> bool:
        """Kept weights must be used again, and leave no more than a tenth of the SMs idle."""
        if self.keeps_weights and not 0.9 * self.arch.sms < self.tiles.ctas < sizes.typical(self.tiles.tiles):
            return False
        if self.phases > 1 and (self.in_cluster or self.multicast_ctas > 1):
            return False
        if any(tiles % self.multicast[1] for tiles in (self.band, self.columns[1])):
            return False
        if not epilogue.has_whole_runs(self.kernel, self.stored_width):
            return False
        if not self._has_registers or not wgmma.has_width(self.block_n, self.dtype):
            return False
        if self.phases > 1 and (self.keeps_weights or 0 in map(self.tap_count, range(self.phases))):
            return False
        return all(own.stages >= _FEWEST_STAGES for own in self.released)

    def tap_count(self, batch: Size) -> Size:
        return sizes.total(self.kernel.has_tap(batch, tap.number) for tap in self.loader.window.taps)

    @property
    def pattern(self) -> list[TapGroup]:
        """What a lap of the mainloop takes."""
        return [*_repeating(self.loader.groups)] * self.unrolled

    @property
    def laps(self) -> int:
        return self.k_tiles * len(self.loader.groups) // len(self.pattern)

    @property
    def early_laps(self) -> int:
        """Those that run while a folded norm's sums arrive. Ping-pong consumers mostly have that time to spare."""
        if self.phases > 1 or (self.consumers > 1 and sizes.typical(self.tiles.turns) > self.consumers):
            return 0
        lap_cycles = self.steps // self.laps * max(self.step_cycles, LEAST_STEP_CYCLES)
        return min(math.ceil(_LOAD_CYCLES / lap_cycles), self.laps)


def _repeating(groups: Sequence[TapGroup]) -> Sequence[TapGroup]:
    """The fewest first groups that the others repeat, as far as the consumers can tell."""
    drops, whole = list(map(list, groups)), len(groups)
    return next(groups[:count] for count in range(1, whole + 1) if drops[:count] * (whole // count) == drops)
