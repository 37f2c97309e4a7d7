"""Linking routines and their tuned kernels into programs: the weights, the arena and the steps."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tensorkiln.backends.base import (
    BACKWARDS,
    LATE,
    LEADS,
    WAITS,
    Address,
    Backend,
    Invocation,
    LaunchArgument,
    Packing,
    SizeArgument,
)
from tensorkiln.backends.code import Binary
from tensorkiln.constants.recipes import Recipe
from tensorkiln.dtypes import Array
from tensorkiln.ir import sizes, steps
from tensorkiln.ir.graph import Guard, ModelGraph, Value
from tensorkiln.ir.kernels import GemvKernel
from tensorkiln.ir.row_independence import keeps_rows_independent
from tensorkiln.ir.state import StateTensor
from tensorkiln.ir.steps import Buffer, Call, Routine
from tensorkiln.linker import concurrent_groups
from tensorkiln.linker.choices import Choice, Tuned
from tensorkiln.linker.metadata import kernel_notes
from tensorkiln.linker.shared_ports import needless_copies
from tensorkiln.linker.size_table import SizeTableWriter
from tensorkiln.linker.weights import WeightPacker
from tensorkiln.plan import memory, schema
from tensorkiln.plan.schema import Argument, Entry, Program, Region, ShapeRange, SizeNode

_MOST_LED_CALLS = 3


@dataclass(frozen=True)
class LinkedPrograms:
    programs: tuple[Program, ...]
    modules: Mapping[str, bytes]
    weights: Array
    routines: tuple[Routine, ...]
    """What each program was made from."""
    recipes: Mapping[int, Recipe]


def link(
    profiles: Sequence[tuple[ModelGraph, Routine]], tuned: Tuned, backend: Backend, notes: Sequence[str]
) -> LinkedPrograms:
    programs, modules, weights = link_code(profiles, tuned, backend, notes)
    routines = tuple(routine for _, routine in profiles)
    return LinkedPrograms(programs, modules, weights.packed(), routines, weights.recipes())


def link_code(
    profiles: Sequence[tuple[ModelGraph, Routine]], tuned: Tuned, backend: Backend, notes: Sequence[str] = ()
) -> tuple[tuple[Program, ...], Mapping[str, bytes], WeightPacker]:
    """The weights have their places, but are not packed yet."""
    binaries = list(dict.fromkeys(binary for choice in tuned.choices for binary in choice.runnable.binaries))
    linked, weights = backend.link(tuned.support, binaries), WeightPacker()
    entries = dict(zip(binaries, linked.entries, strict=True))
    calls = (call for _, routine in profiles for call in routine.calls)
    for call, choice in zip(calls, tuned.choices, strict=True):
        for slot, packing in choice.runnable.implementation.packings.items():
            weights.expect(call.buffers[slot], packing)
        for table in (own for own in call.buffers if isinstance(own, steps.PackedBuffer)):
            weights.expect(table.matrix, table.packing)
    choices = iter(tuned.choices)
    programs = tuple(
        _ProgramLinker(graph, routine, [next(choices) for _ in routine.calls], entries, weights).program(backend, notes)
        for graph, routine in profiles
    )
    return programs, linked.modules, weights


@dataclass(frozen=True)
class _Launch:
    """A launch whose buffers have no addresses yet."""

    kernel: int
    invocation: Invocation
    binary: Binary
    slots: Sequence[Buffer]
    backwards: bool
    beside: tuple[sizes.Size, ...] = ()
    """The grids of the launches before it in its concurrent group."""
    leads: bool = False
    is_fenced: bool = False
    """Whether it must not start before the launches before it have ended."""

    @property
    def buffers(self) -> list[Buffer]:
        return [self.slots[item.slot] for item in self.invocation.arguments if isinstance(item, Address)]


class _ProgramLinker:
    def __init__(
        self,
        graph: ModelGraph,
        routine: Routine,
        choices: Sequence[Choice],
        entries: Mapping[Binary, Entry],
        weights: WeightPacker,
    ) -> None:
        self._graph, self._routine, self._choices, self._all_entries = graph, routine, choices, entries
        self._calls = routine.calls
        copies = list(needless_copies(graph, routine))
        self._skipped = {number: symbol for number, symbol, _ in copies}
        self._table = SizeTableWriter(graph, {symbol: node for _, symbol, node in copies})
        self._entries: dict[Entry, int] = {}
        self._packings: dict[Buffer, Packing] = {}
        self._checks = list(self._input_checks())
        self._steps: list[_Launch | steps.Step] = []
        self._labels: dict[steps.Label, int] = {}
        self._spell_out()
        self._group_ends = self._form_groups()
        self._let_gemvs_start_early()
        self._regions: dict[Buffer, Region] = {}
        words = (own for call in self._calls for own in call.buffers if isinstance(own, steps.ErrorWord))
        self._errors = list(dict.fromkeys(word.message for word in words))
        for place, buffer in enumerate(routine.inputs[name] for name in graph.given_inputs):
            self._regions[buffer] = Region("input", place, buffer.slot.most_bytes)
        for place, buffer in enumerate(routine.outputs[name] for name in graph.returned_outputs):
            self._regions[buffer] = Region("output", place, buffer.slot.most_bytes)
        for tensor in graph.state.tensors:
            self._regions[routine.inputs[tensor.input]] = Region("state", tensor.offset_bytes, tensor.size_bytes)
        for buffer in dict.fromkeys(buffer for step in self._steps for buffer in _used(step)):
            if buffer is steps.STATE:
                self._regions[buffer] = Region("state", 0, schema.STATE_BYTES)
            elif isinstance(buffer, steps.ErrorWord):
                number = self._errors.index(buffer.message)
                self._regions[buffer] = Region("errors", number * schema.ERROR_WORD_BYTES, buffer.slot.most_bytes)
            elif isinstance(buffer, steps.PackedBuffer):
                self._regions[buffer] = weights.region(buffer.matrix, buffer.packing)
            elif buffer.contents is not None:
                self._regions[buffer] = weights.region(buffer, self._packings.get(buffer))
        self._blocks = self._lives()
        offsets, self._arena_bytes = memory.plan_arena(list(self._blocks.values()))
        for (buffer, block), offset in zip(self._blocks.items(), offsets, strict=True):
            self._regions[buffer] = Region("arena", offset, block.bytes)
        self._numbers = {region: number for number, region in enumerate(dict.fromkeys(self._regions.values()))}

    def _spell_out(self) -> None:
        """Turn calls into their launches, and labels into places."""
        numbers, backwards = itertools.count(), True
        holders, unread = dict[sizes.Size, Buffer](), set[sizes.Size]()
        for step in self._routine.steps:
            if isinstance(step, Call):
                number = next(numbers)
                runnable = self._choices[number].runnable
                implementation = runnable.implementation
                workspace = [Buffer(slot) for slot in implementation.workspace]
                self._packings |= {step.buffers[slot]: packing for slot, packing in implementation.packings.items()}
                backwards = not backwards and BACKWARDS in implementation.invocations[0].arguments
                runs = 1 - self._skipped.get(number, 0)
                invocations = (dataclasses.replace(own, grid=own.grid * runs) for own in implementation.invocations)
                loaded = {own for launch in implementation.invocations for own in _device_sizes(launch)}
                # Kernels load a size before their PDL wait. That is safe once one has started with no overlap.
                is_fenced, unread = not unread.isdisjoint(loaded), unread - loaded
                for invocation, binary in zip(invocations, runnable.binaries, strict=True):
                    bound, slots = _with_holders(invocation, [*step.buffers, *workspace], holders)
                    self._steps.append(_Launch(number, bound, binary, slots, backwards, is_fenced=is_fenced))
            elif isinstance(step, steps.ReadSizes) and isinstance(size := step.symbols[0], sizes.DeviceSize):
                holders[size] = step.buffers[0]
                unread.add(size)
            elif isinstance(step, steps.Label):
                self._labels[step] = len(self._steps)
            elif not isinstance(step, steps.AssignSizes) or step.symbols:
                self._steps.append(step)

    def _form_groups(self) -> list[int]:
        """Returns, for each step, the last of its concurrent group, which has all the launches of its calls."""
        calls, entered, starts = self._calls, set(self._labels.values()), list[int]()
        group: list[_Launch] = []
        for place, step in enumerate(self._steps):
            if not isinstance(step, _Launch):
                group = []
            elif group and group[-1].kernel == step.kernel:
                group.append(step)
                continue
            elif (
                group
                and place not in entered
                and WAITS in step.invocation.arguments
                and not step.is_fenced
                and concurrent_groups.can_join([calls[at] for at in {own.kernel for own in group}], calls[step.kernel])
            ):
                self._steps[place] = dataclasses.replace(step, beside=tuple(own.invocation.grid for own in group))
                group.append(step)
                continue
            else:
                group = [step]
            starts.append(place)
        return [stop - 1 for start, stop in itertools.pairwise([*starts, len(self._steps)]) for _ in range(start, stop)]

    def _let_gemvs_start_early(self) -> None:
        """Then their weights load while the small kernels before them run, which would leave the memory idle."""
        is_gemv = [GemvKernel.of(call.kernel) is not None for call in self._calls]
        shared = {end for end, step in zip(self._group_ends, self._steps, strict=True) if getattr(step, "beside", ())}
        for place, step in enumerate(self._steps):
            if isinstance(step, _Launch) and self._group_ends[place] not in shared:
                leads = any(is_gemv[step.kernel + 1 : step.kernel + 1 + _MOST_LED_CALLS])
                self._steps[place] = dataclasses.replace(step, leads=leads)

    def _lives(self) -> dict[Buffer, memory.Block]:
        lives: dict[Buffer, memory.Block] = {}
        loops: list[tuple[int, int]] = []
        for place, step in enumerate(self._steps):
            for buffer in _used(step):
                if buffer not in self._regions:
                    # Only a loop's state that starts empty is read before it is written. It must outlast each turn.
                    first = lives[buffer].first if buffer in lives else 0 if self._reads(step, buffer) else place
                    lives[buffer] = memory.Block(max(buffer.slot.most_bytes, 1), first, self._group_ends[place])
            if isinstance(step, steps.JumpTo) and self._labels[step.label] <= place:
                loops.append((self._labels[step.label], place))
        return {buffer: memory.through_loops(block, loops) for buffer, block in lives.items()}

    def _reads(self, step: _Launch | steps.Step, buffer: Buffer) -> bool:
        if isinstance(step, _Launch):
            return buffer in self._calls[step.kernel].all_read
        return buffer in (step.buffers[: step.input_count] if isinstance(step, steps.CallPlugin) else _used(step))

    def program(self, backend: Backend, notes: Sequence[str]) -> Program:
        graph, table = self._graph, self._table
        own_steps = list(map(self._step, self._steps))

        def port(name: str, value: Value, shape: sizes.Shape) -> schema.Port:
            labels = (
                str(own if isinstance(usual, int) else usual) for usual, own in zip(value.shape, shape, strict=True)
            )
            real = mask.real if (mask := graph.padding_mask) and mask.name == name else None
            return schema.Port(name, value.dtype, table.refer_to_all(shape), tuple(labels), marks_real=real)

        shapes, given = self._routine.output_shapes, graph.given_inputs
        inputs = tuple(port(name, value, value.shape) for name, value in given.items())
        outputs = tuple(port(name, own, shapes.get(name, own.shape)) for name, own in graph.returned_outputs.items())
        state, lengths = tuple(map(self._state_tensor, graph.state.tensors)), tuple(self._lengths())
        kernels = tuple(kernel_notes(self._routine, self._choices, backend, table, self._region))
        return Program(
            target=backend.target,
            profile=tuple(_range(value.shape) for value in given.values()),
            value_profile=tuple(_range(graph.input_sizes.get(name, ())) for name in given),
            inputs=inputs,
            outputs=outputs,
            sizes=tuple(table.nodes),
            regions=tuple(self._numbers),
            entries=tuple(self._entries),
            steps=(*self._checks, *own_steps),
            kernels=kernels,
            arena_bytes=self._arena_bytes,
            peak_live_bytes=memory.peak_live_bytes(list(self._blocks.values())),
            errors=tuple(self._errors),
            notes=tuple(notes),
            independent_rows=not graph.state.tensors and keeps_rows_independent(graph),
            arena_notes=tuple(self._arena_notes()) if kernels else (),
            state=state,
            lengths=lengths,
            held=tuple(schema.HeldSize(list(given).index(own.input), own.axis) for own in graph.state.held),
        )

    def _state_tensor(self, own: StateTensor) -> schema.StateTensor:
        shape = self._graph.inputs[own.input].shape
        return schema.StateTensor(
            input=own.input,
            output=own.output,
            dtype=own.dtype,
            shape=self._table.refer_to_all(shape),
            labels=tuple(map(str, shape)),
            axis=own.axis,
            capacity=own.capacity,
            room=0 if own.axis is None else sizes.high(own.extents[own.axis]),
            offset=own.offset_bytes,
            bytes=own.size_bytes,
            cleared=own.is_cleared,
        )

    def _lengths(self) -> Iterator[schema.Length]:
        outputs = {tensor.input: tensor.output for tensor in self._graph.state.tensors}
        for own in self._graph.state.lengths:
            shape = self._routine.output_shapes.get(outputs[own.tensors[0]])
            after = self._table.refer(own.after if shape is None else shape[own.axis])
            bounds = sizes.low(own.before), sizes.typical(own.before), sizes.high(own.before)
            yield schema.Length(own.tensors, own.axis, *bounds, after)

    def _arena_notes(self) -> Iterator[schema.ArenaNote]:
        """A step of the host's counts as part of the kernel before it."""
        kernels = list(itertools.accumulate((getattr(step, "kernel", 0) for step in self._steps), max))
        for buffer, block in self._blocks.items():
            yield schema.ArenaNote(self._regions[buffer].offset, block.bytes, kernels[block.first], kernels[block.last])

    def _region(self, buffer: Buffer, skipped_bytes: int = 0) -> int:
        whole = self._regions[buffer]
        region = Region(whole.space, whole.offset + skipped_bytes, whole.bytes - skipped_bytes)
        return self._numbers.setdefault(region, len(self._numbers))

    def _step(self, step: _Launch | steps.Step) -> schema.Step:
        refer, refer_to_all = self._table.refer, self._table.refer_to_all
        match step:
            case _Launch():
                entry = self._entries.setdefault(self._all_entries[step.binary], len(self._entries))
                arguments = tuple(self._argument(step, item) for item in step.invocation.arguments)
                return schema.Launch(entry, refer(step.invocation.grid), arguments, step.kernel)
            case Guard():
                message = f"at layer {step.layer!r}, {step.message}" if step.layer else step.message
                relation: Literal["==", ">="] = "==" if step.relation == "==" else ">="
                return schema.Check(refer(step.left), relation, refer(step.right), message, advice=step.advice)
            case steps.AssignSizes():
                return schema.Assign(refer_to_all(step.symbols), refer_to_all(step.values))
            case steps.JumpTo():
                return schema.Jump(len(self._checks) + self._labels[step.label], refer(step.unless))
            case steps.ReadSizes():
                limits = _range(step.symbols)
                name = step.symbols[0].label.removesuffix("[0]")
                message = (
                    f"{name!r} gives the size {{found}}, where this engine accepts {{range}}. {step.advice}".strip()
                )
                return schema.Read(
                    self._region(step.buffers[0]), refer_to_all(step.symbols), limits.min, limits.max, message
                )
            case steps.CallPlugin():
                operands = tuple(
                    schema.Operand(self._region(buffer), dtype, refer_to_all(shape))
                    for buffer, (dtype, shape) in zip(step.buffers, step.tensors, strict=True)
                )
                count = step.input_count
                return schema.Plugin(step.name, step.attributes, operands[:count], operands[count:], step.layer)
        raise AssertionError(f"{step} is not spelled out")

    def _argument(self, launch: _Launch, item: LaunchArgument) -> Argument:
        if item == WAITS and launch.is_fenced:
            return Argument("int32", self._table.refer(1))
        if item == WAITS:  # A launch with an empty grid is skipped, and the next takes its place.
            is_first = 1 - sizes.minimum(sizes.total(launch.beside), 1)
            waits = is_first * (LATE if launch.invocation.can_start_early else 1)
            return Argument("waits", self._table.refer(LEADS if launch.leads else waits))
        if isinstance(item, SizeArgument):
            size = int(launch.backwards) if item == BACKWARDS else item.size
            return Argument("int64" if item.wide else "int32", self._table.refer(size))
        if item is None:
            return Argument("null")
        call, slot = self._calls[launch.kernel], item.slot
        skipped_bytes = call.starts[slot] * call.kernel.slots[slot].dtype.itemsize if slot < len(call.starts) else 0
        return Argument("buffer", self._region(launch.slots[slot], skipped_bytes), item.offset_bytes)

    def _input_checks(self) -> Iterator[schema.Check]:
        first_seen: dict[sizes.Size, str] = {}
        dimensions = [
            (name, size, SizeNode("dim", place, axis))
            for place, (name, value) in enumerate(self._graph.given_inputs.items())
            for axis, size in enumerate(value.shape)
        ]
        dimensions += [
            (own.tensors[0], own.before, SizeNode("length", at)) for at, own in enumerate(self._graph.state.lengths)
        ]
        for name, size, node in dimensions:
            if isinstance(size, sizes.Symbol) and first_seen.setdefault(size, name) != name:
                message = f"dimension {size.label!r} is {{left}} in {first_seen[size]!r} but {{right}} in {name!r}"
                yield schema.Check(self._table.refer(size), "==", self._table.add(node), message)


def _device_sizes(launch: Invocation) -> dict[sizes.Size, SizeArgument]:
    return {item.size: item for item in launch.arguments if isinstance(item, SizeArgument) and item.is_address}


def _with_holders(
    launch: Invocation, slots: list[Buffer], holders: Mapping[sizes.Size, Buffer]
) -> tuple[Invocation, list[Buffer]]:
    """With a slot in the place of each size that it loads."""
    loaded = _device_sizes(launch)
    places: dict[LaunchArgument, Address] = {
        item: Address(place) for place, item in enumerate(loaded.values(), len(slots))
    }
    arguments = tuple(places.get(item, item) for item in launch.arguments)
    return dataclasses.replace(launch, arguments=arguments), [*slots, *(holders[size] for size in loaded)]


def _used(step: _Launch | steps.Step) -> Sequence[Buffer]:
    return step.buffers if isinstance(step, _Launch) else steps.buffers_of(step)


def _range(given: sizes.Shape) -> ShapeRange:
    return ShapeRange(*(tuple(map(bound, given)) for bound in (sizes.low, sizes.typical, sizes.high)))
