"""The plan: everything in an engine but its code and weights. `docs/engine-format.md` describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tensorkiln.dtypes import Array, DType

FORMAT_VERSION = 1
BUFFER_ALIGNMENT = 256

SizeRef: TypeAlias = int
"""A place in the program's table of sizes."""


@dataclass(frozen=True)
class SizeNode:
    """A constant `a`; dimension `b` of input `a`; or an operation on the earlier nodes `a` and `b`."""

    op: Literal["const", "dim", "add", "mul", "div", "mod", "min", "max"]
    a: int
    b: int = 0


@dataclass(frozen=True)
class Port:
    """An input or output, which is dense and row-major."""

    name: str
    dtype: DType
    shape: tuple[SizeRef, ...]
    labels: tuple[str, ...]
    """Each dimension, for people to read."""


@dataclass(frozen=True)
class ShapeRange:
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """Memory that steps read and write. In the spaces input and output, `offset` numbers the port."""

    space: Literal["input", "output", "arena", "weights"]
    offset: int
    bytes: int


@dataclass(frozen=True)
class Entry:
    """A function in a code module."""

    module: str
    symbol: str = ""
    offset: int = 0
    threads: int = 1
    shared_bytes: int = 0


@dataclass(frozen=True)
class Argument:
    """A pointer to region `value`, a null pointer, or size `value` as an integer."""

    type: Literal["buffer", "null", "int32", "int64"]
    value: int = 0


@dataclass(frozen=True)
class Check:
    """Refuse the run unless the relation holds; {left} and {right} in the message stand for the sizes."""

    left: SizeRef
    relation: Literal["==", ">="]
    right: SizeRef
    message: str
    step: Literal["check"] = "check"


@dataclass(frozen=True)
class Launch:
    """Run an entry once for each of `grid` independent pieces of work."""

    entry: int
    grid: SizeRef
    arguments: tuple[Argument, ...]
    after: tuple[int, ...]
    """The earlier steps that must finish first, because of data or of memory that is used again."""
    kernel: int
    overlap: bool = False
    """Whether it may start while the step before it ends; its code waits before it touches their memory."""
    step: Literal["launch"] = "launch"


Step: TypeAlias = Check | Launch


@dataclass(frozen=True)
class KernelNote:
    """What a kernel does and how it was chosen. Only reports read this."""

    kind: str
    layers: tuple[str, ...]
    tactic: str
    precision: str
    result: str
    workspace_bytes: int
    time_us: float | None


@dataclass(frozen=True)
class Target:
    """What the code runs on."""

    backend: Literal["cpu", "cuda"]
    architecture: str
    """Such as avx2 or sm_90."""
    features: tuple[str, ...] = ()
    driver_version: int = 0

    @property
    def name(self) -> str:
        return f"cpu:{self.architecture}" if self.backend == "cpu" else self.architecture


@dataclass(frozen=True)
class Program:
    """The steps for one target and one profile."""

    target: Target
    profile: tuple[ShapeRange, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sizes: tuple[SizeNode, ...]
    regions: tuple[Region, ...]
    """The inputs and outputs come first, in order."""
    entries: tuple[Entry, ...]
    steps: tuple[Step, ...]
    kernels: tuple[KernelNote, ...]
    arena_bytes: int
    peak_live_bytes: int
    notes: tuple[str, ...] = ()

    @property
    def ports(self) -> tuple[Region, ...]:
        return self.regions[: len(self.inputs) + len(self.outputs)]

    def dimensions(self, port: Port) -> tuple[int | str, ...]:
        """A port's shape, with labels for the dynamic dimensions."""
        nodes = (self.sizes[size] for size in port.shape)
        return tuple(node.a if node.op == "const" else label for node, label in zip(nodes, port.labels, strict=True))


@dataclass(frozen=True)
class Plan:
    format_version: int
    producer: str
    model: str
    precision: str
    build_flags: tuple[str, ...]
    """The command line flags that build this engine again, apart from the device and the output."""
    programs: tuple[Program, ...]


@dataclass(frozen=True)
class Bundle:
    """A whole engine, in memory."""

    plan: Plan
    modules: Mapping[str, bytes]
    weights: Array
    """Bytes, aligned to BUFFER_ALIGNMENT."""
