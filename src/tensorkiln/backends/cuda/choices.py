"""Which families of tactics compete for each form of kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

from tensorkiln.backends.base import Choices
from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.attention import flash, flash_sm90, varlen_sm90
from tensorkiln.backends.cuda.fused import b2b_gemm, b2b_gemm_sm90, conv_maxpool, gated_gemm, recurrent_cell
from tensorkiln.backends.cuda.gemm import mixed_input, multistage, persistent, specialised_tiles
from tensorkiln.backends.cuda.gemm.expanding import ExpandingGemm, with_expanded_weights
from tensorkiln.backends.cuda.gemv import fma, padded_rows, tensor_cores
from tensorkiln.backends.cuda.gemv import persistent as persistent_gemv
from tensorkiln.backends.cuda.gemv.experts import ExpertGemv
from tensorkiln.backends.cuda.gemv.streaming import StreamingGemv
from tensorkiln.backends.cuda.loops.blocked import loop_tactics
from tensorkiln.backends.cuda.loops.scatter_add import bucketed
from tensorkiln.backends.cuda.loops.split_reductions import split_reduction_tactics
from tensorkiln.backends.cuda.loops.suppression import BlockedSuppression
from tensorkiln.backends.cuda.rows import merge_sort, scan
from tensorkiln.backends.cuda.tile.cost import TileTactic
from tensorkiln.backends.unfused import Unfused
from tensorkiln.ir.kernels import (
    AttentionKernel,
    CellKernel,
    Chain,
    Contraction,
    FusedKernel,
    GemvKernel,
    Kernel,
    LoopKernel,
    Pooled,
    ScanKernel,
    SortKernel,
    SuppressionKernel,
)

T = TypeVar("T", bound=TileTactic[Any])
_GEMVS = (fma.tactics, tensor_cores.tactics, persistent_gemv.tactics)
_MOST_SPECIALISED = 8


@functools.singledispatch
def choices(kernel: Kernel, arch: Arch) -> Choices:
    raise NotImplementedError(type(kernel))


@choices.register
def _contraction(kernel: Contraction, arch: Arch) -> Choices:
    gemv, reference = GemvKernel.of(kernel, any_rows=kernel.packed is not None), multistage.reference(kernel, arch)
    streaming = _streaming(gemv, arch) if gemv else []
    if experts := _experts(kernel, streaming, arch):
        return experts
    if gemv and kernel.packed and kernel.demand == 1:
        mixed, plain = _ranked(mixed_input.tactics(gemv, arch)), choices(with_expanded_weights(kernel), arch)
        expanding, unlisted = (
            [
                ExpandingGemm(gemv, arch, own)
                for own in each
                if not isinstance(own, StreamingGemv | padded_rows.PaddedRows)
            ]
            for each in (plain.others, plain.unlisted)
        )
        return Choices(reference, [*streaming, *mixed[:4], *expanding], [*mixed, *unlisted])
    tiled, large = _fitting(multistage.tactics(kernel, arch)), _fitting(persistent.tactics(kernel, arch))
    specialised = _ranked(specialised_tiles.tactics(kernel, arch))
    # On an H100, warp specialisation beats the other persistent tactics wherever it applies.
    return Choices(
        reference,
        [*streaming, *tiled, *(specialised[:_MOST_SPECIALISED] or large)],
        unlisted=[*specialised, *specialised_tiles.reading_rows(specialised), *large, *padded_rows.tactics(streaming)],
    )


@choices.register
def _gemv(kernel: GemvKernel, arch: Arch) -> Choices:
    streaming = _streaming(kernel, arch)
    if experts := _experts(kernel, streaming, arch):
        return experts
    return Choices(fma.reference(kernel, arch), streaming, unlisted=padded_rows.tactics(streaming))


@choices.register
def _cell(kernel: CellKernel, arch: Arch) -> Choices:
    return Choices(recurrent_cell.reference(kernel, arch), _fitting(recurrent_cell.tactics(kernel, arch)))


@choices.register
def _attention(kernel: AttentionKernel, arch: Arch) -> Choices:
    kind = varlen_sm90.VarlenAttention if kernel.sequences else flash_sm90.WarpSpecialisedAttention
    any_gpu, sm90 = _fitting(flash.tactics(kernel, arch)), _ranked(flash_sm90.tactics(kernel, arch, kind))
    return Choices(flash.reference(kernel, arch), [*any_gpu, *sm90[:3]], unlisted=sm90[3:])


@choices.register
def _pooled(kernel: Pooled, arch: Arch) -> Choices:
    return Choices(_unfused(kernel, arch), _fitting(conv_maxpool.tactics(kernel, arch)))


@choices.register
def _chain(kernel: Chain, arch: Arch) -> Choices:
    chains = _fitting([*b2b_gemm.tactics(kernel, arch), *b2b_gemm_sm90.tactics(kernel, arch)])
    gated = _ranked(gated_gemm.tactics(kernel, arch))
    listed, unlisted = [*chains, *gated[:_MOST_SPECIALISED]], [*gated, *gated_gemm.reading_rows(gated)]
    return Choices(_unfused(kernel, arch), listed, unlisted)


@choices.register
def _scan(kernel: ScanKernel, arch: Arch) -> Choices:
    return Choices(loop_tactics(kernel.as_loops(), arch).reference, list(scan.tactics(kernel, arch)))


@choices.register
def _sort(kernel: SortKernel, arch: Arch) -> Choices:
    return Choices(loop_tactics(kernel.as_loops(), arch).reference, list(merge_sort.tactics(kernel, arch)))


@choices.register
def _suppression(kernel: SuppressionKernel, arch: Arch) -> Choices:
    loops = loop_tactics(kernel, arch)
    return Choices(loops.reference, [BlockedSuppression(kernel, arch)], unlisted=loops.others)


@choices.register
def _loops(kernel: LoopKernel, arch: Arch) -> Choices:
    loops = loop_tactics(kernel, arch)
    if buckets := bucketed(kernel, arch):
        return Choices(loops.reference, [buckets], unlisted=loops.others)
    return Choices(loops.reference, [*loops.others, *split_reduction_tactics(kernel, arch)])


def _streaming(gemv: GemvKernel, arch: Arch) -> list[StreamingGemv]:
    return _fitting(own for each in _GEMVS for own in each(gemv, arch))


def _experts(kernel: Contraction, streaming: list[StreamingGemv], arch: Arch) -> Choices | None:
    """Where only some sums are in demand, as in a mixture of experts, reading no idle weights beats every other way."""
    if not streaming or kernel.demand == 1:
        return None
    return Choices(multistage.reference(kernel, arch), list(map(ExpertGemv, streaming)))


def _unfused(kernel: FusedKernel, arch: Arch) -> Unfused:
    references = (
        multistage.reference(own, arch) if isinstance(own, Contraction) else choices(own, arch).reference
        for own in kernel.members
    )
    return Unfused(kernel, tuple(references), is_reference=True)


def _fitting(tactics: Iterable[T]) -> list[T]:
    return [tactic for tactic in tactics if tactic.fits()]


def _ranked(tactics: Iterable[T]) -> list[T]:
    return sorted(_fitting(tactics), key=lambda tactic: tactic.estimate_us())
