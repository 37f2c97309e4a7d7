"""Which tiles, clusters and shares of an SM the warp-specialised GEMM is offered with."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.gemm.warp_specialised import WarpSpecialisedGemm, has_one_shape
from tensorkiln.backends.cuda.tile import cluster, mma, wgmma
from tensorkiln.backends.cuda.tile.conv_geometry import window_of
from tensorkiln.backends.cuda.tile.tma_conv import ConvLoader, best_loaders
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import ceil_divide

_FEWEST_MACS, _LARGE_MACS = 1 << 22, 1 << 29
# block_m, block_n, warpgroups that cooperate on a tile, and ping-pong consumers.
_USUAL_TILES = (
    *((192, 128, 1, 2), (128, 128, 1, 2), (64, 128, 1, 2), (64, 256, 1, 2)),
    *((256, 64, 1, 2), (128, 64, 1, 2), (64, 64, 1, 2), (256, 32, 1, 2), (128, 32, 1, 2)),
    *((128, 256, 2, 1), (384, 128, 2, 1), (192, 128, 3, 1), (128, 128, 2, 1), (192, 64, 3, 1)),
)
_WIDEST = {(64, 1, 1): 256, (128, 1, 1): 192, (128, 1, 2): 192, (128, 2, 1): 256, (192, 3, 1): 192, (256, 2, 1): 192}
"""For a block_m, its warpgroups and its consumers, the widest tile."""
_WIDTHS = (32, 48, 64, 80, 96, 128, 144, 160, 192, 224, 256)
_CLUSTER_SPLITS = (2, 3, 4, 6, 8)
_FEWEST_PART_STEPS, _FEWEST_MULTICAST_STEPS = 3, 8
_FITTED_TILES, _FITTED_SPLITS = 10, 5

Loaders = Callable[[int], Sequence[ConvLoader]]


def block_k_of(kernel: Contraction, most_padding: float = 1.2) -> int:
    return mma.block_ks(kernel.arithmetic.operands, sizes.high(kernel.k.extent), most_padding=most_padding)[-1]


def tactics(kernel: Contraction, arch: Arch, side_weights: Load | None = None) -> Iterator[WarpSpecialisedGemm]:
    """For weights by data that TMA can describe."""
    dtype, (batch, m, n, taps, k) = kernel.arithmetic.operands, kernel.typical_extents
    is_plain = kernel.has_weights and not kernel.has_prologue and kernel.left.dtype is dtype
    is_plain &= arch.has_tensor_cores_for(kernel.arithmetic)
    macs = batch * m * n * taps * k
    if not (is_plain and macs >= _FEWEST_MACS and wgmma.suits(kernel, arch) and (window := window_of(kernel))):
        return
    # Short rows cost L2 as much as long ones, so 48 channels do better as 64 than as three steps of 16.
    block_ks = sorted({block_k_of(kernel), block_k_of(kernel, most_padding=1.34)})
    loaders = functools.cache(
        lambda block_m: [own for block_k in block_ks for own in best_loaders(kernel, window, block_m, block_k)]
    )
    usual = _usual(kernel, arch, loaders, side_weights) if macs >= _LARGE_MACS else ()
    gemms = itertools.chain(usual, _fitted(kernel, arch, loaders, side_weights))
    yield from {own.id: own for gemm in gemms for own in _variants(gemm)}.values()


def reading_rows(tactics: Sequence[WarpSpecialisedGemm]) -> list[WarpSpecialisedGemm]:
    """The same with plain weights, for those that would pack them in tiles."""
    return [dataclasses.replace(own, reads_rows=True) for own in tactics if has_one_shape(own.kernel)]


def _usual(kernel: Contraction, arch: Arch, loaders: Loaders, side: Load | None) -> Iterator[WarpSpecialisedGemm]:
    for (block_m, block_n, warpgroups, consumers), keeps in itertools.product(_USUAL_TILES, (True, False)):
        width = block_n // 2 if side else block_n
        for loader in loaders(block_m) if 32 <= width < 2 * max(kernel.typical_extents[2], 17) else ():
            gemm = WarpSpecialisedGemm(kernel, arch, loader, block_n, warpgroups, consumers, keeps, side)
            yield from (gemm, *(dataclasses.replace(gemm, split_k=parts) for parts in gemm.splits()))


def _fitted(kernel: Contraction, arch: Arch, loaders: Loaders, side: Load | None) -> Iterator[WarpSpecialisedGemm]:
    """Those that leave the busiest SM least to load and multiply. There are too many to ask the cost model of each."""
    batch, _, n, taps, k = kernel.typical_extents
    matrices, found = 1 + bool(side), list[tuple[float, WarpSpecialisedGemm]]()
    for (block_m, warpgroups, consumers), widest in _WIDEST.items():
        if not loaders(block_m):
            continue
        loader = loaders(block_m)[-1]
        k_tiles, rows = ceil_divide(k, loader.block_k), sum(map(loader.copied_rows, loader.groups)) / taps
        for block_n, parts in itertools.product(_WIDTHS, (1, *_CLUSTER_SPLITS)):
            width, steps = block_n // matrices, taps * k_tiles // parts
            # With dynamic sizes, tactics for other shapes must be able to share the weights, so pad them no more.
            pads = n % width and width != mma.padded(width) and not has_one_shape(kernel)
            is_even = width % (max(8, kernel.column_run) * parts) == 0 and k_tiles % parts == 0
            if block_n > widest or not is_even or pads or width >= 2 * n:
                continue
            ctas = batch * sizes.typical(loader.tile_count) * ceil_divide(n, width) * parts
            turns, area = ceil_divide(ctas, cluster.usable_sms(arch, parts)), block_m * block_n
            if consumers > turns or (parts > 1 and (turns > 1 or side or steps < _FEWEST_PART_STEPS)):
                continue
            ending = area / 16 / parts * (1 + (turns - 1) / consumers**2) + (500 + area / 5) * (parts > 1)
            cycles = turns * steps * max(area / 32, 2.4 * (rows + block_n)) + ending
            gemm = WarpSpecialisedGemm(kernel, arch, loader, block_n, warpgroups, consumers, False, side, parts)
            found.append((cycles, dataclasses.replace(gemm, in_cluster=True) if parts > 1 else gemm))
    ranked = [gemm for _, gemm in sorted(found, key=lambda pair: pair[0])]
    yield from [gemm for gemm in ranked if not gemm.in_cluster][:_FITTED_TILES]
    yield from [gemm for gemm in ranked if gemm.in_cluster][:_FITTED_SPLITS]


def _variants(gemm: WarpSpecialisedGemm) -> Iterator[WarpSpecialisedGemm]:
    yield gemm
    if gemm.keeps_weights or (gemm.split_k > 1 and not gemm.in_cluster):
        return
    halves = (1, 2) if gemm.consumers == 1 and gemm.fills_one_wave else (1,)
    is_deep = gemm.split_k == 1 and gemm.steps >= _FEWEST_MULTICAST_STEPS
    for ctas_per_sm, multicast in itertools.product(halves, ((1, 1), (2, 1), (1, 2))[: 3 if is_deep else 1]):
        if (ctas_per_sm, multicast) != (1, (1, 1)):
            yield dataclasses.replace(gemm, ctas_per_sm=ctas_per_sm, multicast=multicast)
