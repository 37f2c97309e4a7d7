"""From tuned kernels to a program: the table of sizes, the weights, the arena and the steps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.backends.base import Backend, Binary, Invocation, Packing, SizeArgument, packed
from tensorkiln.dtypes import Array
from tensorkiln.errors import BuildError
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.kernels import Buffer, Call, Contraction, Slot
from tensorkiln.ir.primitives import Arithmetic
from tensorkiln.plan import memory
from tensorkiln.plan.hazards import Access, dependencies
from tensorkiln.plan.schema import Argument, Check, KernelNote, Launch, Port, Program, Region, ShapeRange, SizeNode
from tensorkiln.tuning.tuner import Choice, Tuned


@dataclass(frozen=True)
class Assembled:
    program: Program
    modules: Mapping[str, bytes]
    weights: Array


@dataclass(frozen=True)
class _Pending:
    """A launch whose buffers have no addresses yet."""

    kernel: int
    invocation: Invocation
    binary: Binary
    buffers: Sequence[Buffer]
    written: Sequence[Buffer]

    @property
    def used(self) -> list[Buffer]:
        return [self.buffers[item] for item in self.invocation.arguments if isinstance(item, int)]


class _SizeTable:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self.nodes: dict[SizeNode, int] = {}
        self._places: dict[sizes.Size, int] = {}
        self._dimensions: dict[sizes.Size, SizeNode] = {}
        for place, value in enumerate(inputs):
            for axis, size in enumerate(value.shape):
                self._dimensions.setdefault(size, SizeNode("dim", place, axis))

    def add(self, node: SizeNode) -> int:
        return self.nodes.setdefault(node, len(self.nodes))

    def _combine(self, operation: Any, left: int, right: int) -> int:
        return self.add(SizeNode(operation, left, right))

    def refer(self, size: sizes.Size) -> int:
        if size not in self._places:
            self._places[size] = self._add_size(size)
        return self._places[size]

    def _add_size(self, size: sizes.Size) -> int:
        if not -(2**63) <= sizes.low(size) <= sizes.high(size) < 2**63:
            raise BuildError(f"The size {size} can be too large for 64 bits. Build for smaller shapes.")
        if isinstance(size, int):
            return self.add(SizeNode("const", size))
        if isinstance(size, sizes.Symbol):
            return self.add(self._dimensions[size])
        if isinstance(size, sizes.Binary):
            return self._combine(size.operation, self.refer(size.left), self.refer(size.right))
        products: list[int] = []
        for monomial, factor in sizes.terms(size).items():
            factors: sizes.Shape = monomial if factor == 1 and monomial else (factor, *monomial)
            products.append(functools.reduce(functools.partial(self._combine, "mul"), map(self.refer, factors)))
        return functools.reduce(functools.partial(self._combine, "add"), products)


def assemble(graph: Graph, calls: Sequence[Call], tuned: Tuned, backend: Backend, notes: Sequence[str]) -> Assembled:
    table = _SizeTable(list(graph.inputs.values()))
    pending, packings = _launches(calls, tuned)
    buffers = list(dict.fromkeys(buffer for launch in pending for buffer in launch.used))
    constants, weights = _pack_weights(
        {buffer: packings.get(buffer) for buffer in buffers if buffer.contents is not None}
    )
    intermediates, arena_bytes, peak_live_bytes = _plan_arena(pending)
    ports = {
        (False, name): Region("input", place, Slot(value.dtype, value.shape).most_bytes)
        for place, (name, value) in enumerate(graph.inputs.items())
    }
    ports |= {
        (True, name): Region("output", place, Slot(value.dtype, value.shape).most_bytes)
        for place, (name, value) in enumerate(graph.outputs.items())
    }
    regions = (
        constants
        | intermediates
        | {buffer: ports[buffer.is_output, buffer.name] for buffer in buffers if buffer.name is not None}
    )
    region_numbers = {
        region: number for number, region in enumerate(dict.fromkeys([*ports.values(), *regions.values()]))
    }
    entry_numbers = {binary: number for number, binary in enumerate(dict.fromkeys(launch.binary for launch in pending))}
    linked = backend.link(tuned.support, list(entry_numbers))

    def argument(launch: _Pending, item: int | SizeArgument | None) -> Argument:
        if isinstance(item, SizeArgument):
            return Argument("int64" if item.wide else "int32", table.refer(item.size))
        return Argument("null") if item is None else Argument("buffer", region_numbers[regions[launch.buffers[item]]])

    checks = _checks(graph, table)
    accesses = [[Access(regions[buffer], buffer in launch.written) for buffer in launch.used] for launch in pending]
    launches = [
        Launch(
            entry_numbers[launch.binary],
            table.refer(launch.invocation.grid),
            tuple(argument(launch, item) for item in launch.invocation.arguments),
            tuple(len(checks) + earlier for earlier in after),
            launch.kernel,
        )
        for launch, after in zip(pending, dependencies(accesses), strict=True)
    ]
    inputs, outputs = (
        tuple(
            Port(name, value.dtype, tuple(map(table.refer, value.shape)), tuple(map(str, value.shape)))
            for name, value in values.items()
        )
        for values in (graph.inputs, graph.outputs)
    )
    program = Program(
        target=backend.target,
        profile=tuple(
            ShapeRange(*(tuple(map(bound, value.shape)) for bound in (sizes.low, sizes.typical, sizes.high)))
            for value in graph.inputs.values()
        ),
        inputs=inputs,
        outputs=outputs,
        sizes=tuple(table.nodes),
        regions=tuple(region_numbers),
        entries=tuple(linked.entries),
        steps=(*checks, *launches),
        kernels=tuple(_note(call, tuned.choices[call.kernel]) for call in calls),
        arena_bytes=arena_bytes,
        peak_live_bytes=peak_live_bytes,
        notes=tuple(notes),
    )
    return Assembled(program, linked.modules, weights)


def _launches(calls: Sequence[Call], tuned: Tuned) -> tuple[list[_Pending], dict[Buffer, Packing]]:
    pending: list[_Pending] = []
    packings: dict[Buffer, Packing] = {}
    for number, call in enumerate(calls):
        runnable = tuned.choices[call.kernel].runnable
        implementation = runnable.implementation
        workspace = [Buffer(slot) for slot in implementation.workspace]
        packings |= {call.buffers[slot]: packing for slot, packing in implementation.packings.items()}
        written = [call.buffers[call.kernel.store.buffer], *workspace]
        for invocation, binary in zip(implementation.invocations, runnable.binaries, strict=True):
            pending.append(_Pending(number, invocation, binary, [*call.buffers, *workspace], written))
    return pending, packings


def _pack_weights(constants: Mapping[Buffer, Packing | None]) -> tuple[dict[Buffer, Region], Array]:
    """In the order of first use, which is the order that they are streamed in."""
    regions: dict[Buffer, Region] = {}
    end = 0
    for buffer, packing in constants.items():
        slot = buffer.slot if packing is None else Slot(buffer.slot.dtype, packing.padded)
        regions[buffer] = Region("weights", end, slot.most_bytes)
        end += memory.aligned(slot.most_bytes)
    weights = memory.aligned_bytes(end)
    weights.fill(0)
    for buffer, region in regions.items():
        assert buffer.contents is not None
        contents = packed(buffer.contents, buffer.slot, constants[buffer])
        weights[region.offset : region.offset + region.bytes] = contents.reshape(-1).view(np.uint8)
    return regions, weights


def _plan_arena(pending: Sequence[_Pending]) -> tuple[dict[Buffer, Region], int, int]:
    lives: dict[Buffer, memory.Block] = {}
    for step, launch in enumerate(pending):
        for buffer in launch.used:
            if buffer.name is None and buffer.contents is None:
                lives[buffer] = memory.Block(
                    max(buffer.slot.most_bytes, 1), lives[buffer].first if buffer in lives else step, step
                )
    blocks = list(lives.values())
    offsets, arena_bytes = memory.plan_arena(blocks)
    regions = {
        buffer: Region("arena", offset, lives[buffer].bytes) for buffer, offset in zip(lives, offsets, strict=True)
    }
    return regions, arena_bytes, memory.peak_live_bytes(blocks)


def _checks(graph: Graph, table: _SizeTable) -> list[Check]:
    checks: list[Check] = []
    first_seen: dict[sizes.Size, str] = {}
    for place, (name, value) in enumerate(graph.inputs.items()):
        for axis, size in enumerate(value.shape):
            if isinstance(size, sizes.Symbol) and first_seen.setdefault(size, name) != name:
                message = f"dimension {size.label!r} is {{left}} in {first_seen[size]!r} but {{right}} in {name!r}"
                checks.append(Check(table.refer(size), "==", table.add(SizeNode("dim", place, axis)), message))
    for guard in graph.guards:
        message = f"at layer {guard.layer!r}, {guard.message}"
        checks.append(
            Check(table.refer(guard.left), "==" if guard.relation == "==" else ">=", table.refer(guard.right), message)
        )
    return checks


def _note(call: Call, choice: Choice) -> KernelNote:
    kernel = call.kernel
    if isinstance(kernel, Contraction):
        precision = repr(kernel.arithmetic)
    else:
        # The narrowest floats that it reads or writes; it computes with at least 32 bits.
        types = [load.dtype for load in kernel.loads if load.dtype.is_float] or [kernel.store.value.dtype]
        precision = repr(Arithmetic(min(types, key=lambda dtype: dtype.bits)))
    workspace_bytes = choice.runnable.implementation.workspace_bytes
    return KernelNote(call.kind, call.layers, choice.tactic, precision, call.result, workspace_bytes, choice.time_us)
