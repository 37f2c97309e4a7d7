"""Cost model of the warp-specialised GEMM: the terms of its roofline, in SM cycles. It only ranks tactics."""

from __future__ import annotations

from tensorkiln.backends.cuda.arch import VECTOR_BYTES
from tensorkiln.backends.cuda.gemm.specialised_traits import LEAST_STEP_CYCLES, GemmTraits
from tensorkiln.backends.cuda.printers.gluon_printer import WARPGROUP_THREADS
from tensorkiln.backends.cuda.tile import cluster, cost, epilogue, wgmma
from tensorkiln.ir import sizes
from tensorkiln.ir.scalars import Apply
from tensorkiln.ir.sizes import ceil_divide


def estimate_us(traits: GemmTraits) -> float:
    """A row costs L2 the same however short it is, and less if other CTAs read it at the same time."""
    kernel, loader, area = traits.gemm, traits.loader, traits.loader.block_m * traits.block_n
    arch, tiles = traits.arch, max(sizes.typical(traits.tiles.tiles), 1)
    sms = cluster.usable_sms(arch, traits.split_k) if traits.in_cluster else min(traits.tiles.ctas, arch.sms)
    turns, k_tiles = ceil_divide(tiles, sms) * traits.phases, traits.k_tiles * kernel.unmasked_share
    data_rows, steps = k_tiles * sum(map(loader.copied_rows, loader.groups)), k_tiles * len(loader.window.taps)
    weight_rows = steps * traits.block_n / (turns if traits.keeps_weights else 1)
    loading = data_rows * (2.3 + 0.8 / traits.columns[1]) * 0.92 ** (traits.multicast[1] > 1)
    loading += weight_rows * 2.75 * 0.83 ** (traits.multicast[0] > 1)
    # Narrow tiles wait for shared memory, which moves 128 bytes a cycle.
    shared_bytes = (steps * (loader.block_m + area / wgmma.M) + data_rows) * traits.row_bytes
    mainloop = 0.91 * max(traits.mma_cycles(steps * area * loader.block_k), shared_bytes / 128)
    loaded_bytes = sum(load.dtype.itemsize for load in epilogue.tile_loads(kernel))
    moved_bytes = loaded_bytes + sum(own.value.dtype.itemsize for own in kernel.stores)
    itemsize = kernel.store.value.dtype.itemsize
    is_short = wgmma.vector_width(kernel, traits.stored_width) * itemsize < VECTOR_BYTES
    run_bytes = traits.stored_width * itemsize
    for_each = set(kernel.nodes).difference(epilogue.row_statistics([kernel.store.value], kernel.n))
    work = 2.7 * sum(isinstance(node, Apply) for node in for_each) + 2.4 * moved_bytes * (1 + is_short / 2)
    results = loader.block_m * traits.stored_width
    ending = work * results / WARPGROUP_THREADS
    exposed = ending * (0.6 if traits.consumers > 1 else 1.1) + 0.15 * cost.activation_cycles(kernel) * results
    wanted_registers = loaded_bytes * traits.accumulators * traits.stored_width / 8
    late_share = max(1 - traits.spare_registers / wanted_registers, 0) if loaded_bytes else 0
    return traits.roofline_us(
        turns * max(mainloop, LEAST_STEP_CYCLES * steps) + (turns - 1) * exposed,
        turns * min(tiles / arch.sms, 1) * loading,
        turns * k_tiles * len(loader.groups) * 1050 / (traits.pipelines[0].stages - 1),
        turns * ending,
        setup=_fixed_cycles(traits) + ending * (0.58 + 0.05 / traits.warpgroups),
        memory_factor=0.84 + 0.15 * late_share + 0.08 * is_short + 16 / run_bytes * (traits.columns[1] > 1),
        sharpness=6,
    )


def _fixed_cycles(traits: GemmTraits) -> float:
    """It starts sooner than other kernels. In half of an SM, all of that is hidden behind the kernel before."""
    start = 150 * (traits.ctas_per_sm == 1) + traits.step_cycles / 2 - 600
    adding = 440 + 0.095 * traits.exchange.remote_bytes if traits.exchange else traits.adding_cycles(traits.split_k)
    return start + adding + 440 * (traits.multicast_ctas > 1)
