"""The CUDA back end for one generation of GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Backend, Choices, LinkedCode
from tensorkiln.backends.code import Binary, Toolchain
from tensorkiln.backends.cuda.arch import ARCHITECTURES, CYCLES_PER_US, VECTOR_BYTES, Arch, Copy, Mma
from tensorkiln.backends.cuda.choices import choices
from tensorkiln.backends.cuda.tile.mma import MIN_TILE
from tensorkiln.backends.cuda.toolchain import compiler
from tensorkiln.backends.cuda.toolchain.installation import oldest_driver
from tensorkiln.dtypes import DType
from tensorkiln.ir.kernels import (
    Kernel,
)
from tensorkiln.ir.primitives import Arithmetic
from tensorkiln.passes.target_info import Rates, TargetInfo
from tensorkiln.plan.schema import Entry, Target
from tensorkiln.runtime.cuda.device import CudaDevice
from tensorkiln.runtime.cuda.driver import Card


@dataclass(frozen=True)
class CudaBackend(Backend):
    arch: Arch
    card: Card | None = None
    """The card to time on; None in a cross-build."""
    tunes_shape_buckets = stores_twice = True
    candidates_per_level = 4

    @functools.cached_property
    def target(self) -> Target:
        driver_version = max(self.arch.driver_version, oldest_driver(self.arch.capability))
        return Target("cuda", f"sm_{self.arch.capability}", driver_version=driver_version)

    @property
    def compiler_id(self) -> str:
        return compiler.compiler_id(self.arch.capability)

    @property
    def device_id(self) -> str | None:
        return f"{self.card.name} with {self.card.sms} processors" if self.card else None

    @property
    def has_pdl(self) -> bool:
        return self.arch.has_pdl

    @property
    def fuses_chains(self) -> bool:
        return self.arch.copy >= Copy.CP_ASYNC

    @property
    def folds_norms(self) -> bool:
        return self.arch.mma is Mma.WGMMA

    @property
    def peak_bytes_per_us(self) -> float:
        return CYCLES_PER_US * self.arch.memory_bytes_per_cycle

    def peak_macs_per_us(self, arithmetic: Arithmetic) -> float:
        common = ARCHITECTURES.get(self.arch.capability, self.arch)
        return CYCLES_PER_US * common.sms * common.macs_per_cycle(arithmetic)

    def target_info(self, float_type: DType, *, tf32: bool) -> TargetInfo:
        # Without tensor cores for a half type, it still halves the bytes moved, provided that it converts.
        usable = float_type if float_type in self.arch.half_types else DType.FLOAT32
        arch = self.arch
        cycles = CYCLES_PER_US * arch.sms
        rates = Rates(
            float_macs=cycles * arch.macs_per_cycle(Arithmetic(usable)),
            quantised_macs=cycles * arch.macs_per_cycle(Arithmetic(DType.INT8)),
            memory_bytes=CYCLES_PER_US * arch.memory_bytes_per_cycle,
            conversions=cycles * 24,
            launches=0.6,
            depth_bytes=32 if arch.has_tensor_cores_for(Arithmetic(DType.INT8)) else 1,
        )
        return TargetInfo(
            usable,
            tf32 and arch.capability >= 80,
            arch.half_types,
            arch.quantised_types,
            load_bytes=VECTOR_BYTES,
            least_tile=MIN_TILE,
            has_prologues=True,
            fuses_cells=True,
            fuses_gemvs=True,
            has_device_sizes=True,
            rates=rates,
        )

    def tactics(self, kernel: Kernel) -> Choices:
        return choices(kernel, self.arch)

    @property
    def toolchain(self) -> Toolchain:
        return compiler.TritonToolchain(self.arch.capability, self.arch.shared_bytes)

    def link(self, support: Sequence[Binary], kernels: Sequence[Binary]) -> LinkedCode:
        """A module for each kernel."""
        names = [f"{self.target.name}-{number}.cubin" for number in range(len(kernels))]
        entries = [
            Entry(name, compiler.ENTRY, threads=binary.threads, shared_bytes=binary.shared_bytes)
            for name, binary in zip(names, kernels, strict=True)
        ]
        return LinkedCode({name: binary.code for name, binary in zip(names, kernels, strict=True)}, entries)

    def open_device(self) -> CudaDevice:
        assert self.card is not None
        return CudaDevice(self.card)
