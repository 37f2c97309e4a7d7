"""The CPU back end for one instruction set."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Backend, Choices, LinkedCode
from tensorkiln.backends.code import Binary, Source, Toolchain
from tensorkiln.backends.cpu.attention import attention_tactics
from tensorkiln.backends.cpu.channel_norms import channel_norm_tactics
from tensorkiln.backends.cpu.gemm.bf16 import PAIR, float_tiles
from tensorkiln.backends.cpu.gemm.int8 import dot_tiles
from tensorkiln.backends.cpu.gemm.low_bit import low_bit_tactics
from tensorkiln.backends.cpu.gemm.tiled import CYCLES_PER_US, plain_tile
from tensorkiln.backends.cpu.gemm.winograd import winograd_tactics
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm import object_code
from tensorkiln.backends.cpu.loops import loop_tactics
from tensorkiln.backends.cpu.rows import row_tactics
from tensorkiln.backends.cpu.scheduler import scheduler
from tensorkiln.dtypes import DType
from tensorkiln.ir.kernels import AttentionKernel, Contraction, Kernel, LoopKernel, RowKernel
from tensorkiln.ir.packed_weights import PANEL_ROWS
from tensorkiln.ir.primitives import Arithmetic
from tensorkiln.passes.target_info import Rates, TargetInfo
from tensorkiln.plan.schema import WINDOWS_ENTRY, Entry, Target
from tensorkiln.runtime import cpu

_DOT_RATES = Rates(quantised_macs=4 * Rates.float_macs)
_NEON_RATES = Rates(quantised_macs=Rates.float_macs)


@dataclass(frozen=True)
class CpuBackend(Backend):
    isa: InstructionSet

    @property
    def target(self) -> Target:
        return Target("cpu", self.isa.name, self.isa.features)

    @functools.cached_property
    def compiler_id(self) -> str:
        return f"llvmlite {importlib.metadata.version('llvmlite')} for {self.isa.llvm_cpu}{self.isa.llvm_features}"

    @functools.cached_property
    def device_id(self) -> str | None:
        return None if cpu.missing_features(self.isa.features) else cpu.processor_name()

    @property
    def candidates_per_level(self) -> int:
        return 2

    @property
    def support_code(self) -> tuple[Source, ...]:
        conventions = ("ccc", "win64cc") if self.isa.is_x86 else ("ccc",)
        return tuple(scheduler(self.isa, convention) for convention in conventions)

    @property
    def peak_bytes_per_us(self) -> float:
        """Between one core and its second-level cache."""
        return 32 * CYCLES_PER_US

    @property
    def memory_bytes_per_us(self) -> float:
        return 6 * CYCLES_PER_US

    def peak_macs_per_us(self, arithmetic: Arithmetic) -> float:
        """Of one core, which starts two vector instructions a cycle."""
        isa = self.isa
        per_lane = {DType.INT8: 4 if isa.has_vnni or isa.has_sdot else 2, DType.BFLOAT16: PAIR if isa.has_bf16 else 1}
        return 2 * isa.lanes * per_lane.get(arithmetic.operands, 1) * CYCLES_PER_US

    def target_info(self, float_type: DType, *, tf32: bool) -> TargetInfo:
        isa = self.isa
        rates = _DOT_RATES if isa.has_vnni or isa.has_sdot else Rates() if isa.is_x86 else _NEON_RATES
        half_types = frozenset({DType.BFLOAT16} if isa.has_bf16 else ())
        if float_type in half_types:
            rates = dataclasses.replace(rates, float_macs=PAIR * rates.float_macs)
        return TargetInfo(
            float_type if float_type in half_types else DType.FLOAT32,
            half_types=half_types,
            needs_contiguous_columns=True,
            has_winograd=True,
            transposes_apart=True,
            decodes_to_halves=False,
            panel_rows=PANEL_ROWS,
            rates=rates,
        )

    def tactics(self, kernel: Kernel) -> Choices:
        if isinstance(kernel, Contraction) and kernel.packed:
            return low_bit_tactics(kernel, self.isa)
        if isinstance(kernel, Contraction):
            dots = dot_tiles(kernel, self.isa) if kernel.arithmetic.operands is DType.INT8 else []
            others = dots or [*float_tiles(kernel, self.isa), *winograd_tactics(kernel, self.isa)]
            return Choices(plain_tile(kernel, self.isa), others)
        if isinstance(kernel, AttentionKernel):
            return attention_tactics(kernel, self.isa)
        if isinstance(kernel, RowKernel):
            return row_tactics(kernel, self.isa)
        assert isinstance(kernel, LoopKernel)
        loops = loop_tactics(kernel, self.isa)
        return Choices(loops.reference, [*loops.others, *channel_norm_tactics(kernel, self.isa)])

    @property
    def toolchain(self) -> Toolchain:
        return object_code.LlvmToolchain(self.isa)

    def link(self, support: Sequence[Binary], kernels: Sequence[Binary]) -> LinkedCode:
        """One blob, which starts with the schedulers."""
        module, blob = f"cpu-{self.isa.name}.bin", bytearray(support[0].code)
        if self.isa.is_x86:
            assert len(blob) <= WINDOWS_ENTRY
            blob = blob.ljust(WINDOWS_ENTRY, b"\0") + support[1].code
        entries: list[Entry] = []
        for binary in kernels:
            blob += bytes(-len(blob) % object_code.ALIGNMENT)
            entries.append(Entry(module, offset=len(blob)))
            blob += binary.code
        return LinkedCode({module: bytes(blob)}, entries)

    def open_device(self) -> cpu.CpuDevice:
        return cpu.CpuDevice(threads=1)
