"""A graph as a list of steps over buffers, which have no addresses yet. Branches and loops are jumps."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorkiln.constants.packing import Packing
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir.graph import Guard
from tensorkiln.ir.kernels import Kernel, Slot
from tensorkiln.ir.sizes import Shape, Size, Symbol


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that steps share: an input, an output, an intermediate, or a constant with `contents`."""

    slot: Slot
    contents: Array | None = None
    """In memory order, but perhaps as a view, and of a wider type than the slot's."""


STATE = Buffer(Slot(DType.UINT64, (2,)))
"""Holds `primitives.State`, and lasts from run to run."""


@dataclass(frozen=True, eq=False)
class ErrorWord(Buffer):
    """A kernel sets it to fail the run."""

    slot: Slot = Slot(DType.UINT32, (1,))  # noqa: RUF009
    message: str = ""


@dataclass(frozen=True, eq=False)
class PackedBuffer(Buffer):
    """A GEMM's weights, for another kernel that reads them as they are packed."""

    matrix: Buffer = field(kw_only=True)
    packing: Packing = field(kw_only=True)


@dataclass(frozen=True)
class BufferLocation:
    """Where in its buffer a kernel's result is, in elements, and which of the model's tensors that is."""

    tensor: str
    shape: Shape
    strides: Shape
    start: Size


@dataclass(frozen=True)
class Call:
    """A kernel with a buffer for each of its slots, and the layers that it does the work of."""

    kernel: Kernel
    buffers: tuple[Buffer, ...]
    layers: tuple[str, ...]
    kind: str
    result: str
    """The type and shape of what it stores. Like `kind` and `location`, this is only for reports."""
    location: BufferLocation | None = None
    is_timeable: bool = True
    """Whether made-up data at the typical sizes give it one right result."""
    members: tuple[Call, ...] = ()
    """Those that a fused kernel was made of, for reports."""
    starts: tuple[int, ...] = ()
    """For each slot, the element of its buffer that the kernel's offsets count from, unless all count from 0."""
    is_fallback: bool = False
    """Whether only a fallback version of the model has its kernel."""

    @property
    def written(self) -> Buffer:
        return self.buffers[self.kernel.store.buffer]

    @property
    def all_read(self) -> list[Buffer]:
        """It may read one part of a buffer and write another."""
        stored = [store.address for store in self.kernel.stores]
        return [self.buffers[load.buffer] for load in self.kernel.loads if load not in stored]

    @property
    def all_written(self) -> list[Buffer]:
        return [self.buffers[store.buffer] for store in self.kernel.stores]


@dataclass(frozen=True)
class ReadSizes:
    """From one buffer of int64s."""

    buffers: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...]
    advice: str


@dataclass(frozen=True)
class CallPlugin:
    buffers: tuple[Buffer, ...]
    """Its inputs and then its outputs, each of the type and shape in `tensors`."""
    tensors: tuple[tuple[DType, Shape], ...]
    input_count: int
    name: str
    attributes: str
    layer: str


@dataclass(frozen=True)
class AssignSizes:
    """All at once."""

    symbols: tuple[Symbol, ...]
    values: Shape


@dataclass(frozen=True, eq=False)
class Label:
    pass


@dataclass(frozen=True)
class JumpTo:
    label: Label
    unless: Size = 0
    """No jump is made if this is positive."""


Step: TypeAlias = Call | ReadSizes | CallPlugin | Guard | AssignSizes | Label | JumpTo


def buffers_of(step: Step) -> tuple[Buffer, ...]:
    return step.buffers if isinstance(step, Call | ReadSizes | CallPlugin) else ()


def rebound(steps: Sequence[Step], replacements: Mapping[Buffer, Buffer]) -> list[Step]:
    return [
        dataclasses.replace(step, buffers=tuple(replacements.get(buffer, buffer) for buffer in step.buffers))
        if isinstance(step, Call | ReadSizes | CallPlugin)
        else step
        for step in steps
    ]


@dataclass(frozen=True)
class Routine:
    steps: Sequence[Step]
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]
    output_shapes: Mapping[str, Shape] = dataclasses.field(default_factory=dict)
    """Over all the versions of the model, if it has several."""
    lengths: frozenset[Symbol] = frozenset()
    """Of the state, whose buffers have its capacity in their place."""
    float_type: DType = DType.FLOAT32
    """The build's precision."""
    fp32_layers: frozenset[str] = frozenset()
    """Those that the build holds to FP32."""
    notes: tuple[str, ...] = ()

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]


def users_in(routine: Routine) -> dict[Buffer, list[int]]:
    """For each buffer, the places of the steps that read or write it, in order."""
    users: dict[Buffer, list[int]] = collections.defaultdict(list)
    for place, step in enumerate(routine.steps):
        for buffer in dict.fromkeys(buffers_of(step)):
            users[buffer].append(place)
    return users
