"""Running an engine with its inputs already on the device, to time it or to look at each kernel's result."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.plan.schema import KernelNote, Launch, TensorNote
from tensorkiln.plan.sizes import RunSizes
from tensorkiln.runtime import shapes
from tensorkiln.runtime.device import Device, Dispatch, Launchable
from tensorkiln.runtime.execution import Execution
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.runtime.state import StateMemory, lengths_of
from tensorkiln.runtime.tensors import view_of

_BATCH_OF_RUNS = 256
_REPEATED_LAUNCHES = 8


class Probe:
    """`inputs` may have arrays for the state. Otherwise that is zeros, as long as `lengths` say, or else empty."""

    def __init__(self, loaded: LoadedEngine, inputs: Mapping[str, Array], lengths: Sequence[int] = ()) -> None:
        program, self._device = loaded.programs[0], loaded.device
        kept = {tensor.input: inputs[tensor.input] for tensor in program.state if tensor.input in inputs}
        inputs = {name: array for name, array in inputs.items() if name not in kept}
        shapes.check_names(inputs, program.inputs, "input", all_needed=True)
        views = [view_of(inputs[port.name], f"Input {port.name!r}", None) for port in program.inputs]
        for view, port in zip(views, program.inputs, strict=True):
            shapes.check_tensor(view, port, "Input", self._device.gpu)
        pairs = zip(program.inputs, program.value_profile, strict=True)
        contents = tuple(tuple(np.ravel(inputs[port.name]).tolist()) if bounds.max else () for port, bounds in pairs)
        with self._device.active():
            self._workspace = loaded.new_workspace()
            self._stream = self._workspace.stream.handle
            given = RunSizes(tuple(view.shape for view in views), contents, tuple(lengths) or lengths_of(program, kept))
            number = shapes.best_program(loaded.programs, given.shapes, given.lengths)
            self.execution = Execution(loaded, self._workspace, number, given)
            self.state = StateMemory(self.execution, self._workspace, self._device)
            self.state.write(kept)
            self._ports = [self._device.allocate(region.bytes) for region in self.execution.program.ports]
            for view, memory in zip(views, self._ports, strict=False):
                self._device.write(memory.address, view, self._stream)
            self.execution.addresses = [memory.address for memory in self._ports]

    def outputs(self) -> dict[str, Array]:
        """Of one run, with the state's among them."""
        execution, found = self.execution, dict[str, Array]()
        with self._device.active():
            execution.run(self._stream)
            for place, port in enumerate(execution.program.outputs):
                found[port.name] = np.empty(execution.last_output_shape(place), port.dtype.numpy)
                address = execution.addresses[len(execution.program.inputs) + place]
                self._device.read(view_of(found[port.name], "", None), address, self._stream)
            found |= self.state.read()
        if self._workspace.errors:
            self._workspace.errors.check()
        return found

    def runs_us(self, seconds: float) -> list[float]:
        """The time of each run, for about `seconds` after a warm-up."""
        with self._device.active():
            _repeat(self.execution, self._device, self._stream, seconds / 10)
            return _repeat(self.execution, self._device, self._stream, seconds)

    def kernels_us(self, seconds: float) -> list[float]:
        """The median time of each kernel's launches, repeated alone, and so with their data in the cache."""
        with self._device.active():
            return time_kernels(self.execution, self._device, self._stream, seconds)

    def results(self) -> Iterator[tuple[KernelNote, Array | None]]:
        """Each kernel of one run in turn, with the model's tensor that it wrote, if it wrote one."""
        kernels, device = self.execution.program.kernels, self._device
        with device.active():
            for segment in self.execution.segments(self._stream):
                for step, launch in enumerate(segment.launches):
                    device.launch_list([segment.launch_list.current(step)]).run(self._stream)
                    following = [item.kernel for item in segment.launches[step + 1 : step + 2]]
                    if following != [launch.kernel]:
                        note = kernels[launch.kernel]
                        yield note, None if note.tensor is None else self._read(note.tensor, segment.sizes)

    def _read(self, tensor: TensorNote, sizes: list[int]) -> Array:
        dtype = tensor.stored.dtype
        shape, strides = ([sizes[size] for size in own] for own in (tensor.stored.shape, tensor.strides))
        count = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        flat = np.empty(count if all(shape) else 0, f"u{dtype.itemsize}")
        start = self.execution.address(self.execution.program.regions[tensor.stored.region])
        self._device.read(view_of(flat, "", None), start + sizes[tensor.start] * dtype.itemsize, self._stream)
        return np.lib.stride_tricks.as_strided(flat, shape, [step * dtype.itemsize for step in strides]).view(
            dtype.numpy
        )


def time_kernels(execution: Execution, device: Device, stream: int, seconds: float) -> list[float]:
    """In microseconds, after one run. The outputs are spoilt."""
    launches: list[list[Dispatch]] = [[] for _ in execution.program.kernels]
    for segment in execution.segments(stream):
        segment.launch_list.run(stream)
        for step, launch in enumerate(segment.launches):
            launches[launch.kernel].append(_waiting(launch, segment.launch_list.current(step)))
    # On a GPU, one launch is too short to time by itself.
    copies = 1 if device.gpu is None else _REPEATED_LAUNCHES
    launch_lists = (device.launch_list(own * copies) for own in launches)
    return [statistics.median(_repeat(own, device, stream, seconds / len(launches))) / copies for own in launch_lists]


def time_one_run(execution: Execution, device: Device, stream: int) -> list[float]:
    """Each kernel's microseconds in a run that can't be repeated. They include the cost of a lone launch."""
    times_us = [0.0] * len(execution.program.kernels)
    start, stop = device.new_timing_event(), device.new_timing_event()
    for segment in execution.segments(stream):
        for step, launch in enumerate(segment.launches):
            alone = device.launch_list([segment.launch_list.current(step)])
            start.record(stream)
            alone.run(stream)
            stop.record(stream)
            stop.wait()
            times_us[launch.kernel] += stop.ms_since(start) * 1000
    return times_us


def _waiting(launch: Launch, dispatch: Dispatch) -> Dispatch:
    """With its PDL wait forced on, so that its repeats do not run concurrently."""
    pairs = zip(launch.arguments, dispatch.arguments, strict=True)
    return dataclasses.replace(dispatch, arguments=[1 if kind.type == "waits" else value for kind, value in pairs])


def _repeat(work: Launchable, device: Device, stream: int, seconds: float) -> list[float]:
    times = device.time_us(work, stream, 3)
    # Each run costs the host some microseconds too, which bounds the count for the shortest launch lists.
    remaining = int(seconds * 1e6 / max(statistics.median(times), 20)) - len(times)
    while remaining > 0:
        times += device.time_us(work, stream, min(remaining, _BATCH_OF_RUNS))
        remaining -= _BATCH_OF_RUNS
    return times
