"""Timing an engine, whole or kernel by kernel, with its inputs already on the device."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from tensorkiln.dtypes import Array
from tensorkiln.runtime import shapes
from tensorkiln.runtime.device import Script
from tensorkiln.runtime.loaded import LoadedProgram, Specialisation
from tensorkiln.runtime.tensors import view_of

_BATCH_OF_RUNS = 256
_REPEATED_LAUNCHES = 8


class Stopwatch:
    def __init__(self, loaded: LoadedProgram, inputs: Mapping[str, Array]) -> None:
        program, self._device = loaded.program, loaded.device
        shapes.check_names(inputs, program.inputs, "input", all_needed=True)
        views = [view_of(inputs[port.name], f"Input {port.name!r}", None) for port in program.inputs]
        for view, port in zip(views, program.inputs, strict=True):
            shapes.check_tensor(view, port, "Input", self._device.gpu)
        self._kernel_count = len(program.kernels)
        with self._device.active():
            self._stream = self._device.new_stream()
            self._arena = self._device.allocate(program.arena_bytes)
            self._launches = Specialisation(loaded, tuple(view.shape for view in views), self._arena)
            self._ports = [self._device.allocate(region.bytes) for region in program.ports]
            for view, memory in zip(views, self._ports, strict=False):
                self._device.write(memory.address, view, self._stream.handle)
            self._launches.point_at([memory.address for memory in self._ports])

    def runs_us(self, seconds: float) -> list[float]:
        """The time of each run, for about `seconds` after a warm-up."""
        self._repeat(self._launches.script, seconds / 10)
        return self._repeat(self._launches.script, seconds)

    def kernels_us(self, seconds: float) -> list[float]:
        """The median time of each kernel when it is repeated alone, and so finds its data in the cache."""
        whole = self._launches.script
        self._repeat(whole, 0)
        # On a GPU, one launch is too short to time by itself.
        copies = 1 if self._device.gpu is None else _REPEATED_LAUNCHES
        steps: list[list[int]] = [[] for _ in range(self._kernel_count)]
        for step, launch in enumerate(self._launches.launches):
            steps[launch.kernel].append(step)
        scripts = (self._device.script([whole.current(step) for step in own] * copies) for own in steps)
        return [statistics.median(self._repeat(script, seconds / len(steps))) / copies for script in scripts]

    def _repeat(self, script: Script, seconds: float) -> list[float]:
        with self._device.active():
            times = self._device.time_us(script, self._stream.handle, 3)
            # Each run costs the host some microseconds too, which bounds the count for the tiniest scripts.
            remaining = int(seconds * 1e6 / max(statistics.median(times), 20)) - len(times)
            while remaining > 0:
                times += self._device.time_us(script, self._stream.handle, min(remaining, _BATCH_OF_RUNS))
                remaining -= _BATCH_OF_RUNS
        return times
