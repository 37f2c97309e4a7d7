"""An engine on its device: the code and weights that all contexts share, and the memory that each has to itself."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.plan.schema import Entry, Plugin, Program
from tensorkiln.plan.sizes import SizeTable
from tensorkiln.runtime import plugins
from tensorkiln.runtime.device import Device, Function, Memory, Stream
from tensorkiln.runtime.error_words import ErrorWords
from tensorkiln.runtime.tensors import view_of


@dataclass(frozen=True)
class Workspace:
    """A context's own stream and working memory."""

    stream: Stream
    arena: Memory
    state: Memory
    callees: Mapping[Plugin, plugins.Callee]
    errors: ErrorWords | None
    """None if no kernel checks anything."""


class LoadedEngine:
    """Call its constructor and methods inside `with device.active()`."""

    def __init__(
        self, programs: Sequence[Program], modules: Mapping[str, bytes], weights: Memory, device: Device
    ) -> None:
        self.programs = programs
        self.device = device
        self.weights = weights
        self.tables = [SizeTable(program.sizes) for program in programs]
        steps = (step for program in programs for step in program.steps)
        self._callees = {step: plugins.find(step) for step in steps if isinstance(step, Plugin)}
        entries = list(dict.fromkeys(entry for program in programs for entry in program.entries))
        loaded: dict[Entry, Function] = dict(zip(entries, device.load(modules, entries), strict=True))
        self.functions = [[loaded[entry] for entry in program.entries] for program in programs]
        self.port_bytes = [
            max(region.bytes for region in own) for own in zip(*(item.ports for item in programs), strict=True)
        ]
        self._workspaces = itertools.count()

    def new_workspace(self, arena: Memory | None = None, state: Memory | None = None) -> Workspace:
        device = self.device
        arena = arena or device.allocate(max(program.arena_bytes for program in self.programs))
        callees = {step: callee.for_context() for step, callee in self._callees.items()}
        errors = ErrorWords(self.programs, device) if any(program.errors for program in self.programs) else None
        own_state = state or device.allocate(self.programs[0].state_bytes)
        workspace = Workspace(device.new_stream(), arena, own_state, callees, errors)
        if state is None:
            self.clear(workspace)
            # Each counts its runs from a different start, so that no two draw the same random numbers.
            self.seed(workspace, next(self._workspaces) << 40, int.from_bytes(os.urandom(8)))
        return workspace

    def clear(self, workspace: Workspace) -> None:
        """Queue the zeroing of the state. What grows by appending needs none."""
        for tensor in self.programs[0].state:
            if tensor.cleared:
                self.device.fill(workspace.state.address + tensor.offset, 0, tensor.bytes, workspace.stream.handle)

    def seed(self, workspace: Workspace, runs: int, key: int) -> None:
        """Set what its random numbers follow from: a count of runs and, for nodes with no seed, a key."""
        state, stream = np.array([runs, key], np.uint64), workspace.stream.handle
        self.device.write(workspace.state.address, view_of(state, "", None), stream)
        self.device.synchronize(stream)
