"""One roofline model for every tensor-core tactic. Times are in SM cycles, fitted to timings on an H100.

A tactic says what bounds it: a CTA's latency, an SM's busiest unit, and so on. Memory bandwidth bounds them all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensorkiln.backends.base import Tactic
from tensorkiln.backends.cuda.arch import CYCLES_PER_US, SM_REGISTERS, WARP_THREADS, Arch, Mma
from tensorkiln.dtypes import DType
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel, Contraction, FusedKernel
from tensorkiln.ir.scalars import Apply
from tensorkiln.ir.sizes import ceil_divide

K = TypeVar("K", bound=Contraction | AttentionKernel | FusedKernel)

WORKING_REGISTERS = 48
"""What a thread needs beside its tiles, for addresses and temporaries."""
_MOST_REGISTERS = 255
_LAUNCH_CYCLES = 2800
_MEMORY_LATENCY_CYCLES = 1000
_L2_BYTES_PER_CYCLE = 56
_ACTIVATION_CYCLES = {Function.ERF: 0.2, Function.TANH: 0.2, Function.EXP: 0.06}


def soft_maximum(*bounds: float, sharpness: int) -> float:
    """Units overlap imperfectly, so bounds that are close add up a little."""
    return float(sum(bound**sharpness for bound in bounds) ** (1 / sharpness))


def activation_cycles(kernel: Contraction) -> float:
    """What an SM spends on each result, beyond a bias and a ReLU."""
    return sum(_ACTIVATION_CYCLES.get(node.function, 0) for node in kernel.nodes if isinstance(node, Apply))


@dataclass(frozen=True)
class TileTactic(Tactic, Generic[K]):
    """A tactic made of the tile library's parts, with the terms that its cost is put together from."""

    kernel: K
    arch: Arch

    @property
    def dtype(self) -> DType:
        """Of the MMA operands."""
        return self.kernel.arithmetic.operands

    def mma_cycles(self, macs: float, block_m: int = 64) -> float:
        """A tile that is too short for wgmma falls back to mma.sync."""
        slowdown = 3 if self.arch.mma is Mma.WGMMA and block_m < 64 else 1
        return slowdown * macs / self.arch.macs_per_cycle(self.kernel.arithmetic)

    def load_cycles(self, elements: float) -> float:
        """For one SM to read that much of the operands from L2."""
        return elements * self.dtype.itemsize / _L2_BYTES_PER_CYCLE

    def adding_cycles(self, parts: int) -> float:
        """For the launch that adds up the parts of a split GEMM."""
        assert isinstance(self.kernel, Contraction)
        partial_bytes = 4 * parts * math.prod(self.kernel.typical_extents[:3])
        return 2600 + partial_bytes / self.arch.memory_bytes_per_cycle if parts > 1 else 0

    @property
    def shared_bytes(self) -> int:
        """Of a CTA, where Triton allocates it."""
        return 0

    def fits(self) -> bool:
        """Whether the GPU has the shared memory and registers for it."""
        return self.shared_bytes <= self.arch.shared_bytes

    def occupancy(self, warps: int, tile_registers: int) -> int:
        """CTAs per SM."""
        registers = min(tile_registers + WORKING_REGISTERS, _MOST_REGISTERS) * WARP_THREADS * warps
        return max(min(self.arch.shared_bytes // self.shared_bytes, SM_REGISTERS // registers), 1)

    def roofline_us(self, *bounds: float, setup: float = 0, memory_factor: float = 1, sharpness: int = 5) -> float:
        memory = memory_factor * self.kernel.typical_bytes / self.arch.memory_bytes_per_cycle
        return (_LAUNCH_CYCLES + setup + soft_maximum(*bounds, memory, sharpness=sharpness)) / CYCLES_PER_US

    def grid_us(
        self, ctas: int, occupancy: int, latency: float, busy: float, setup: float = 0, streamed: int | None = None
    ) -> float:
        """Each CTA takes `latency` when alone, and keeps its SM `busy`. Memory idles while a lone CTA multiplies.

        An operand that is read just once comes only as fast as the `streamed` elements that a CTA has in flight allow.
        """
        per_sm = ceil_divide(ctas, self.arch.sms)
        waves, idle = ceil_divide(per_sm, occupancy), 0.4 / occupancy
        if streamed:
            in_flight = min(ctas, occupancy * self.arch.sms) * streamed * self.dtype.itemsize
            idle = _MEMORY_LATENCY_CYCLES * self.arch.memory_bytes_per_cycle / in_flight
        return self.roofline_us(waves * latency, per_sm * busy, setup=setup, memory_factor=1 + idle)
