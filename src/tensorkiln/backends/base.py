"""The back-end and tactic interfaces, and a tactic's implementation: its launches, packed weights and workspace."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from tensorkiln._version import __version__
from tensorkiln.backends.code import Binary, Source, Toolchain, digest
from tensorkiln.constants.packing import Packing as Packing
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Kernel, Slot
from tensorkiln.ir.primitives import Arithmetic
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.plan.schema import Entry, Target
from tensorkiln.runtime.device import Device

LONGEST_SERIAL_SUM = 128
"""Longer reductions are trees of sums of this length, each level of which can lose at most 4e-6."""


@functools.cache
def generator_id() -> str:
    """Differs whenever the code that a tactic makes of a kernel could."""
    package = Path(__file__).parent.parent
    paths = sorted(path for folder in ("ir", "backends", "constants") for path in (package / folder).rglob("*.py"))
    return digest(__version__, *(path.read_bytes() for path in paths))


@dataclass(frozen=True)
class SizeArgument:
    """A `DeviceSize` by itself is passed by its address. As part of another size, it is taken at its most."""

    size: sizes.Size
    wide: bool

    @property
    def is_address(self) -> bool:
        """Of the int64 that holds it."""
        return isinstance(self.size, sizes.DeviceSize)


BACKWARDS = SizeArgument(sizes.Symbol(-1, "backwards", 0, 0, 1), wide=False)
"""1 if a launch is to take its blocks last first. It then starts on what the launch before left in the cache."""


@dataclass(frozen=True)
class Address:
    slot: int
    offset_bytes: int = 0


LaunchArgument = Address | SizeArgument | None
"""None is a null pointer."""


@dataclass(frozen=True)
class Invocation:
    """One launch."""

    source: Source
    grid: sizes.Size
    arguments: tuple[LaunchArgument, ...]
    can_start_early: bool = False
    """Whether it can be told to wait `LATE`."""

    def shifted(self, first: int, count: int) -> Invocation:
        """With the slots from `first` on, which are its workspace, moved past that many others."""
        arguments = (
            Address(item.slot + count, item.offset_bytes) if isinstance(item, Address) and item.slot >= first else item
            for item in self.arguments
        )
        return dataclasses.replace(self, arguments=tuple(arguments))


WAITS = SizeArgument(sizes.Symbol(-2, "waits", 0, 1, 1), wide=False)
"""0 if a launch needs nothing from those that may still be running as it starts."""
LEADS = 2
"""As that argument, it lets the next launch start even before this one has waited. The next must then wait too."""
LATE = 3
"""As that argument, it has a launch set itself up and start to load its weights before it waits."""


@dataclass(frozen=True)
class Implementation:
    invocations: tuple[Invocation, ...]
    packings: Mapping[int, Packing] = field(default_factory=dict)
    workspace: tuple[Slot, ...] = ()
    """Scratch buffers, numbered on from the kernel's slots."""

    @property
    def workspace_bytes(self) -> int:
        return sum(slot.most_bytes for slot in self.workspace)


FAMILIES = {
    "products": "tiled GEMMs and implicit-GEMM convolutions, and on a GPU split-K and GEMVs",
    "resident": "persistent GEMMs from sm_80 on, fed by TMA or cp.async",
    "chains": "back-to-back GEMMs, or a stem convolution and its max pool, as one kernel on a GPU",
    "specialised": "warp-specialised GEMMs, chains and attention on sm_90, by TMA and wgmma",
    "winograd": "3x3 convolutions on the CPU, with fewer multiplications but larger weights",
    "dots": "INT8 convolutions and matmuls, and those of INT4 or INT8 weights, by the CPU's dot-product instructions",
    "attention": "FlashAttention",
    "loops": "elementwise work, reductions, scans, sorts, pools and depthwise convolutions",
}
"""The families of tactics, which users know as tactic sources."""


class Tactic(abc.ABC):
    """One way to compute one kernel."""

    family: ClassVar[str]

    @property
    @abc.abstractmethod
    def settings(self) -> str:
        """What sets this tactic apart within its family."""

    @property
    def id(self) -> str:
        return f"{self.family}/{self.settings}"

    @property
    def group(self) -> str:
        """Tactics of one group are so alike that the tuner first times one from each."""
        return self.id

    @property
    def is_speculative(self) -> bool:
        """Whether the cost model was not fitted to its like, so that it may win only by being timed."""
        return False

    @property
    def packings(self) -> Mapping[int, Packing] | None:
        """Its implementation's, if it can tell them without generating code."""
        return None

    @abc.abstractmethod
    def estimate_us(self) -> float:
        """The cost model's time at the typical sizes. It only has to rank tactics."""

    @abc.abstractmethod
    def implement(self) -> Implementation: ...


@dataclass(frozen=True)
class Choices:
    reference: Tactic
    """The simplest, and the last resort unless it is among the others too. Only a chain's has a workspace."""
    others: Sequence[Tactic] = ()
    unlisted: Sequence[Tactic] = ()
    """These work too, but are not worth timing. A stored choice may name one, whatever the cost model now says."""


@dataclass(frozen=True)
class LinkedCode:
    modules: Mapping[str, bytes]
    entries: Sequence[Entry]


class Backend(abc.ABC):
    """A compiler for one target. It is sent to worker processes, so it must pickle."""

    @property
    @abc.abstractmethod
    def target(self) -> Target: ...

    @property
    @abc.abstractmethod
    def compiler_id(self) -> str:
        """Differs whenever the same source could compile differently."""

    @property
    @abc.abstractmethod
    def device_id(self) -> str | None:
        """The kind of device that tactics are timed on; None in a cross-build."""

    @property
    def has_pdl(self) -> bool:
        """Whether kernels wait for their predecessor themselves, so that they can be started early."""
        return False

    @property
    def tunes_shape_buckets(self) -> bool:
        """Whether the best tactics change so much with the sizes that a profile's min and max are worth tuning too."""
        return False

    @property
    def fuses_chains(self) -> bool:
        """Whether it has tactics for chains."""
        return False

    @property
    def folds_norms(self) -> bool:
        """Whether its GEMMs can do a norm's work in their epilogues, and can split K without another kernel."""
        return False

    @property
    def stores_twice(self) -> bool:
        """Whether a second store in a GEMM's epilogue costs less than a kernel of its own."""
        return False

    @property
    def support_code(self) -> tuple[Source, ...]:
        """Functions that every engine needs beside its kernels."""
        return ()

    @property
    @abc.abstractmethod
    def candidates_per_level(self) -> int:
        """How many more tactics a kernel is worth timing with each optimisation level."""

    @property
    @abc.abstractmethod
    def peak_bytes_per_us(self) -> float:
        """Like `peak_macs_per_us`, of a common device, so that it is the same in every build."""

    @property
    def memory_bytes_per_us(self) -> float:
        """The same for what is in no cache."""
        return self.peak_bytes_per_us

    @abc.abstractmethod
    def peak_macs_per_us(self, arithmetic: Arithmetic) -> float: ...

    @abc.abstractmethod
    def target_info(self, float_type: DType, *, tf32: bool) -> TargetInfo: ...

    @abc.abstractmethod
    def tactics(self, kernel: Kernel) -> Choices: ...

    @property
    @abc.abstractmethod
    def toolchain(self) -> Toolchain: ...

    @abc.abstractmethod
    def link(self, support: Sequence[Binary], kernels: Sequence[Binary]) -> LinkedCode:
        """The modules that hold the compiled `support_code` and kernels, and an entry for each kernel."""

    @abc.abstractmethod
    def open_device(self) -> Device:
        """The device to time on. Runs in a worker."""
