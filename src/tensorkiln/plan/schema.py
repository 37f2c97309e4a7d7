"""The plan: everything in an engine but its code and weights. `docs/engine-format.md` describes each field."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tensorkiln.dtypes import Array, DType

FORMAT_VERSION = 2
BUFFER_ALIGNMENT = 256
POINTER_ALIGNMENT = 64
"""Of a region of the arena, which may be the rest of a buffer."""
OFFSET_ALIGNMENT = 16
"""Of an argument's offset into its region."""
STATE_BYTES = 16
"""Of the state of random numbers, which comes before a context's other state."""
ERROR_WORD_BYTES = 16
"""An error word is a uint32, aligned as kernels need."""
WINDOWS_ENTRY = 512
"""Where an x86-64 blob has its scheduler again, with the calling convention of Windows."""

SizeRef: TypeAlias = int
"""A place in the program's table of sizes."""


@dataclass(frozen=True)
class SizeNode:
    """A constant `a`; dimension or element `b` of input `a`; length `a`; a variable; or an operation on nodes.

    "shared" is 1 if output `b` is bound to the memory of input `a`, which only such a node allows.
    """

    op: Literal[
        "const", "dim", "value", "length", "shared", "variable", "add", "mul", "div", "mod", "min", "max",
        "float", "fadd", "fmul", "fdiv", "fsqrt", "single", "floor",
    ]  # fmt: skip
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
    preprocess: str | None = None
    """For an input that takes frames, what is done to them, as `--preprocess` spells it."""
    marks_real: int | None = None
    """For a padding mask, what it holds for the tokens that are not padding."""
    prepared: tuple[int, ...] = ()
    """For an input that takes frames, the least shape of the model's own input that they become."""


@dataclass(frozen=True)
class ShapeRange:
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """Memory that steps read and write. In the spaces input and output, `offset` numbers the port."""

    space: Literal["input", "output", "arena", "weights", "state", "errors"]
    offset: int
    bytes: int


@dataclass(frozen=True)
class StateTensor:
    """An input and an output of the model that a context keeps, `offset` bytes into its state."""

    input: str
    output: str
    dtype: DType
    shape: tuple[SizeRef, ...]
    """At the start of a run."""
    labels: tuple[str, ...]
    axis: int | None
    """The one that grows, up to `capacity`. The tensor is row-major, as if that had the size `room`."""
    capacity: int
    room: int
    offset: int
    bytes: int
    cleared: bool
    """Whether a reset fills it with zeros."""


@dataclass(frozen=True)
class Length:
    """The size of the axis that grows, in some tensors of the state. It is 0 after a reset, and then `next`."""

    tensors: tuple[str, ...]
    axis: int
    min: int
    opt: int
    max: int
    next: SizeRef


@dataclass(frozen=True)
class HeldSize:
    """A dimension of an input that the state has too, so that only a reset lets it change."""

    input: int
    axis: int


@dataclass(frozen=True)
class Entry:
    """A function in a code module."""

    module: str
    symbol: str = ""
    offset: int = 0
    threads: int = 1
    shared_bytes: int = 0
    most_shared: bool = False
    """Whether to ask for the largest shared-memory carveout, as an SM must drain to change it between PDL launches."""
    spreads: bool = True
    """With that, whether a small grid claims enough shared memory to spread evenly over the SMs."""


@dataclass(frozen=True)
class Argument:
    """A pointer to region `value`, a null pointer, or size `value` as an integer.

    "waits" is an int32 that is 0 if the launch may skip its PDL wait, in a concurrent group, and 2 if the next
    launch may start before that wait. With 3 it starts to load weights before it waits. 1 is always safe.
    """

    type: Literal["buffer", "null", "int32", "int64", "waits"]
    value: int = 0
    offset: int = 0
    """Of a pointer into its region, in bytes."""


@dataclass(frozen=True)
class Check:
    """Refuse the run unless the relation holds; {left} and {right} in the message stand for the sizes."""

    left: SizeRef
    relation: Literal["==", ">="]
    right: SizeRef
    message: str
    step: Literal["check"] = "check"
    advice: str = ""
    """What to do about it, if not to resize the input."""


@dataclass(frozen=True)
class Launch:
    """Run an entry once for each of `grid` independent pieces of work."""

    entry: int
    grid: SizeRef
    arguments: tuple[Argument, ...]
    kernel: int
    overlap: bool = False
    """Programmatic dependent launch (PDL): it may start early, and waits before it touches earlier results."""
    step: Literal["launch"] = "launch"


@dataclass(frozen=True)
class Read:
    """Synchronise, and set variables to a region's int64s. One outside its range fails the run, with the message."""

    region: int
    variables: tuple[SizeRef, ...]
    least: tuple[int, ...]
    most: tuple[int, ...]
    message: str
    step: Literal["read"] = "read"


@dataclass(frozen=True)
class Assign:
    """Set variables to sizes, all at once."""

    variables: tuple[SizeRef, ...]
    values: tuple[SizeRef, ...]
    step: Literal["assign"] = "assign"


@dataclass(frozen=True)
class Jump:
    """Go on at step `to`, unless the size is positive."""

    to: int
    unless: SizeRef
    step: Literal["jump"] = "jump"


@dataclass(frozen=True)
class Operand:
    """A dense, row-major tensor at the start of a region."""

    region: int
    dtype: DType
    shape: tuple[SizeRef, ...]


@dataclass(frozen=True)
class Plugin:
    """Synchronise, and call the function that is registered under `name`, with `attributes`, a JSON object."""

    name: str
    attributes: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    layer: str
    step: Literal["plugin"] = "plugin"


Step: TypeAlias = Launch | Check | Read | Assign | Jump | Plugin


@dataclass(frozen=True)
class TensorNote:
    """Which of the model's tensors a kernel writes, and where in the region. Strides and `start` count elements."""

    name: str
    stored: Operand
    strides: tuple[SizeRef, ...]
    start: SizeRef


@dataclass(frozen=True)
class Work:
    """A kernel's cost at the opt shapes. `floor_us` is its roofline time on a common device."""

    multiply_adds: int = 0
    bytes: int = 0
    floor_us: float = 0.0


@dataclass(frozen=True)
class Trial:
    """A tactic that was timed, or with None one that failed."""

    tactic: str
    time_us: float | int | None


@dataclass(frozen=True)
class ArenaNote:
    """A block of the arena, and the first and last kernels for which it is live."""

    offset: int
    bytes: int
    first: int
    last: int


@dataclass(frozen=True)
class MemberNote:
    """A part of a chain, with the model's name for its result, and the type that it rounds that to."""

    kind: str
    layers: tuple[str, ...]
    tensor: str | None
    dtype: DType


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
    tensor: TensorNote | None
    sources: tuple[int, ...] = ()
    """The earlier kernels whose results it reads."""
    work: Work = Work()
    tried: tuple[Trial, ...] = ()
    at_min: Trial | None = None
    at_max: Trial | None = None
    """The tactics that take the place of `tactic` towards the ends of the profile."""
    members: tuple[MemberNote, ...] = ()
    is_gemv: bool = False


def plain_name(device: str) -> str:
    """A device's name as targets spell it."""
    return re.sub(r"^sm_?(\d{1,4})a?$", r"sm_\1", device.strip().lower())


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
    value_profile: tuple[ShapeRange, ...]
    """For each input, the range of its elements if they are sizes, and else nothing."""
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
    errors: tuple[str, ...]
    """For each error word, what it means that a kernel has set it."""
    independent_rows: bool
    """Whether each row of the batch is proved to get the results that it would get alone."""
    notes: tuple[str, ...] = ()
    arena_notes: tuple[ArenaNote, ...] = ()
    state: tuple[StateTensor, ...] = ()
    lengths: tuple[Length, ...] = ()
    held: tuple[HeldSize, ...] = ()

    @property
    def state_bytes(self) -> int:
        return max((STATE_BYTES, *(tensor.offset + tensor.bytes for tensor in self.state)))

    @property
    def ports(self) -> tuple[Region, ...]:
        return self.regions[: len(self.inputs) + len(self.outputs)]


@dataclass(frozen=True)
class MetadataEntry:
    key: str
    value: str


@dataclass(frozen=True)
class Plan:
    format_version: int
    producer: str
    model: str
    precision: str
    build_flags: tuple[str, ...]
    """The command line flags that build this engine again, apart from the device and the output."""
    programs: tuple[Program, ...]
    """One for each target and profile. They are grouped by target, and the preferred target comes first."""
    metadata: tuple[MetadataEntry, ...] = ()
    """The model's own, such as the names of its classes."""
    weights: str | None = None
    max_detections: int | None = None
    """Those two are the options that it was built with, as `precision` is."""

    @property
    def targets(self) -> tuple[Target, ...]:
        return tuple(dict.fromkeys(program.target for program in self.programs))

    @property
    def device(self) -> str:
        """All of the targets, as `--device` takes them."""
        return ",".join(target.name for target in self.targets)

    def programs_for(self, target: Target) -> tuple[Program, ...]:
        """One for each profile."""
        return tuple(program for program in self.programs if program.target == target)

    def dimensions(self, place: int) -> tuple[int | str, ...]:
        return dimensions(self.programs, place)


def dimensions(programs: Sequence[Program], place: int) -> tuple[int | str, ...]:
    """The shape of a port, numbered inputs first, with labels for the dynamic dimensions."""
    return _labelled(programs, [(program.inputs + program.outputs)[place] for program in programs])


def state_dimensions(programs: Sequence[Program], place: int) -> tuple[int | str, ...]:
    return _labelled(programs, [program.state[place] for program in programs])


def _labelled(programs: Sequence[Program], ports: Sequence[Port | StateTensor]) -> tuple[int | str, ...]:
    options: list[list[int | str]] = []
    for program, port in zip(programs, ports, strict=True):
        pairs = zip((program.sizes[size] for size in port.shape), port.labels, strict=True)
        options.append([node.a if node.op == "const" else label for node, label in pairs])
    return tuple(
        column[0] if len(set(column)) == 1 else next((item for item in column if isinstance(item, str)), "?")
        for column in zip(*options, strict=True)
    )


@dataclass(frozen=True)
class Bundle:
    """A whole engine, in memory."""

    plan: Plan
    modules: Mapping[str, bytes]
    weights: Array
    """Bytes, aligned to BUFFER_ALIGNMENT."""
    extras: Mapping[str, bytes] = field(default_factory=dict)
    """What a front end keeps with the engine. Running it needs none of this."""
