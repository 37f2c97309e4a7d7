"""Executing a program's steps for given input shapes.

The host takes the checks, assignments and jumps itself, as far ahead as it can, and collects the launches that it
passes into a segment, which the device runs with no more help. Only reading a size or calling a plugin ends one.
So a program without those is one segment, with its counted loops written out.

As state grows, a segment is resized: the few arguments and grids that follow from the length are changed where they
are, so a GPU goes on replaying one CUDA graph with those nodes patched.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.schema import Argument, Assign, Check, Launch, Plugin, Read, Region
from tensorkiln.plan.sizes import RunSizes
from tensorkiln.runtime import shapes as checks
from tensorkiln.runtime.device import ArgumentSet, Dispatch, Event, LaunchList, Replay
from tensorkiln.runtime.loaded import LoadedEngine, Workspace
from tensorkiln.runtime.tensors import view_of

_LONGEST_SEGMENT = 4096
"""In steps."""
_MOST_SEGMENTS = 128
_HOST_STEPS = (Read, Plugin)


@dataclass
class Segment:
    launch_list: LaunchList
    launches: list[Launch]
    sizes: list[int]
    """As they are at its end."""
    end: int
    """The first step that it has not taken."""
    uses: dict[Argument, ArgumentSet]
    """The arguments that point into a port."""
    turns: set[int]
    """The sizes that decided, by being positive or not, which launches it has."""
    checks: list[Check]
    addresses: Sequence[int] = ()

    def point_at(self, addresses: Sequence[int]) -> None:
        for pointer, uses in self.uses.items():
            if not self.addresses or addresses[pointer.value] != self.addresses[pointer.value]:
                self.launch_list.set_arguments(uses, addresses[pointer.value] + pointer.offset)
        self.addresses = tuple(addresses)

    def resize(self, sizes: list[int], changed: Sequence[int]) -> None:
        """It must assign no variable, and take the same turns."""
        self.sizes = sizes
        for size in changed:
            if size in self._arguments:
                self.launch_list.set_arguments(self._arguments[size], sizes[size])
            if size in self._grids:
                self.launch_list.set_grids(self._grids[size], sizes[size])

    @functools.cached_property
    def _arguments(self) -> dict[int, ArgumentSet]:
        places: dict[int, list[tuple[int, int]]] = {}
        for step, launch in enumerate(self.launches):
            for place, argument in enumerate(launch.arguments):
                if argument.type not in ("buffer", "null"):
                    places.setdefault(argument.value, []).append((step, place))
        return {size: self.launch_list.argument_set(own) for size, own in places.items()}

    @functools.cached_property
    def _grids(self) -> dict[int, list[int]]:
        steps: dict[int, list[int]] = {}
        for step, launch in enumerate(self.launches):
            steps.setdefault(launch.grid, []).append(step)
        return steps


class Execution:
    """For one set of input shapes, and one workspace. Ports are numbered inputs first.

    The shapes and lengths must be in the range of the program of that `number`. Raises ShapeError if it refuses them.
    """

    def __init__(self, loaded: LoadedEngine, workspace: Workspace, number: int, given: RunSizes) -> None:
        self.number = number
        program = self.program = loaded.programs[self.number]
        checks.check_contents(program, given.contents)
        self._loaded, self.shapes, self._table = loaded, given.shapes, loaded.tables[self.number]
        self._callees = workspace.callees
        self._bases = {
            "arena": workspace.arena.address,
            "weights": loaded.weights.address,
            "state": workspace.state.address,
            "errors": workspace.errors.addresses[self.number] if workspace.errors else 0,
        }
        self._starts = [self._bases.get(region.space, 0) + region.offset for region in program.regions]
        """Of the regions, but for the ports, which come first."""
        self._port_count = len(program.ports)
        self._later: collections.OrderedDict[tuple[int, ...], Segment] = collections.OrderedDict()
        self._first = self._segment(0, self._table.evaluate(given))
        self._last = self._first
        self.addresses: Sequence[int] = ()
        """Where the ports are. Set this before a run."""
        self._is_whole = self._first.end == len(program.steps)
        variables = () if self._is_whole else self._table.variables
        self._late = {*variables, *self._table.following(variables)}
        self.output_shapes = self._output_shapes()
        """With -1 for a size that only a run finds."""

    def resize(self, given: RunSizes) -> bool:
        """Take other sizes in the program's range, if they have the same launches. A refusal changes nothing."""
        segment, old = self._first, self._first.sizes
        if self._table.variables or not self._is_whole:
            return False
        checks.check_contents(self.program, given.contents)
        sizes, changed = self._table.updated(old, given)
        if any((sizes[size] > 0) != (old[size] > 0) for size in segment.turns.intersection(changed)):
            return False
        for check in segment.checks:
            checks.enforce(check, sizes, self.program, given.shapes)
        segment.resize(sizes, changed)
        self.shapes, self.output_shapes = given.shapes, self._output_shapes()
        return True

    def _output_shapes(self) -> list[tuple[int, ...]]:
        sizes, late = self._first.sizes, self._late
        return [tuple([-1 if size in late else sizes[size] for size in port.shape]) for port in self.program.outputs]

    def state_shape(self, place: int) -> tuple[int, ...]:
        """At the start of a run."""
        return tuple(self._first.sizes[size] for size in self.program.state[place].shape)

    def last_lengths(self) -> tuple[int, ...]:
        """Of the state, after the last run."""
        return tuple([self._last.sizes[length.next] for length in self.program.lengths])

    def last_output_shape(self, place: int) -> tuple[int, ...]:
        return tuple(self._last.sizes[size] for size in self.program.outputs[place].shape)

    def replay(self, last_run: Event) -> Replay | None:
        """As `LaunchList.replay`, for a program that is one segment, until it runs with other addresses."""
        return self._first.launch_list.replay(last_run) if self._is_whole else None

    def run(self, stream: int) -> None:
        for segment in self.segments(stream):
            segment.launch_list.run(stream)

    def segments(self, stream: int) -> Iterator[Segment]:
        """The segments of one run, each of which the caller must have queued before it asks for the next."""
        segment, steps = self._first, self.program.steps
        while True:
            segment.point_at(self.addresses)
            yield segment
            if segment.end == len(steps):
                self._last = segment
                return
            segment = self._after(segment, stream)

    def address(self, region: Region) -> int:
        port = self._port(region)
        return self._bases[region.space] + region.offset if port is None else self.addresses[port]

    def _port(self, region: Region) -> int | None:
        return (
            None
            if region.space in self._bases
            else region.offset + len(self.program.inputs) * (region.space == "output")
        )

    def _after(self, segment: Segment, stream: int) -> Segment:
        program, device = self.program, self._loaded.device
        step, start = program.steps[segment.end], segment.end
        found: dict[int, int] = {}
        if isinstance(step, _HOST_STEPS):
            if (isinstance(step, Read) or self._callees[step].waits) and device.is_capturing(stream):
                raise InputError(
                    "This engine has the host read sizes or call plugins as it runs, so it can't be captured in a "
                    "CUDA graph. Enqueue it outside the capture."
                )
            start += 1
        if isinstance(step, Read):
            numbers = np.empty(len(step.variables), np.int64)
            device.read(view_of(numbers, "", None), self.address(program.regions[step.region]), stream)
            checks.check_read(step, numbers.tolist(), program, self.shapes)
            found = dict(zip(step.variables, numbers.tolist(), strict=True))
        elif isinstance(step, Plugin):
            places = [self.address(program.regions[operand.region]) for operand in step.inputs + step.outputs]
            self._callees[step].call(step, places, segment.sizes, device, stream)
        key = (start, *(found.get(variable, segment.sizes[variable]) for variable in self._table.variables))
        if key not in self._later:
            sizes = list(segment.sizes)
            self._table.assign(sizes, tuple(found), list(found.values()))
            self._later[key] = self._segment(start, sizes)
            if len(self._later) > _MOST_SEGMENTS:
                self._later.popitem(last=False)
        self._later.move_to_end(key)
        return self._later[key]

    def _segment(self, place: int, sizes: list[int]) -> Segment:
        program, functions = self.program, self._loaded.functions[self.number]
        launches: list[Launch] = []
        dispatches: list[Dispatch] = []
        uses: dict[Argument, list[tuple[int, int]]] = {}
        turns, passed = set[int](), list[Check]()
        for _ in range(len(program.steps) + _LONGEST_SEGMENT):
            if place == len(program.steps) or isinstance(step := program.steps[place], _HOST_STEPS):
                break
            place += 1
            if isinstance(step, Launch):
                turns.add(step.grid)
                if sizes[step.grid] > 0:
                    arguments = self._arguments(step, sizes, uses, len(launches))
                    launches.append(step)
                    dispatches.append(Dispatch(functions[step.entry], sizes[step.grid], arguments, step.overlap))
            elif isinstance(step, Check):
                checks.enforce(step, sizes, program, self.shapes)
                passed.append(step)
            elif isinstance(step, Assign):
                self._table.assign(sizes, step.variables, [sizes[value] for value in step.values])
            else:
                turns.add(step.unless)
                place = place if sizes[step.unless] > 0 else step.to
        launch_list = self._loaded.device.launch_list(dispatches)
        ports = {pointer: launch_list.argument_set(own) for pointer, own in uses.items()}
        return Segment(launch_list, launches, sizes, place, ports, turns, passed)

    def _arguments(
        self, launch: Launch, sizes: Sequence[int], uses: dict[Argument, list[tuple[int, int]]], number: int
    ) -> list[int]:
        values = [0] * len(launch.arguments)
        for place, argument in enumerate(launch.arguments):
            if argument.type == "buffer":
                if argument.value < self._port_count:
                    uses.setdefault(argument, []).append((number, place))
                else:
                    values[place] = self._starts[argument.value] + argument.offset
            elif argument.type != "null":
                values[place] = sizes[argument.value]
        return values
