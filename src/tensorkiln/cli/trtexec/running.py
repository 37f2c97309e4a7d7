"""Running an engine many times, with a trace of when each part of each run took place.

Copying in, computing and copying out have a stream each, and on a GPU two runs are under way at once. So the copies
overlap the computing, and the host's time to queue a run does not count as the GPU's. The two runs share their
buffers, which does no harm: the inputs never change, and only the last run's outputs are kept.
"""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.cli.trtexec.console import required
from tensorkiln.cli.trtexec.feeding import names_in, type_of
from tensorkiln.cli.trtexec.flags import Running
from tensorkiln.dtypes import Array
from tensorkiln.runtime.device import Device, Memory, TimingEvent
from tensorkiln.runtime.tensors import TensorView, host_array, view_of
from tensorkiln.trt.enums import TensorIOMode
from tensorkiln.trt.running.context import IOutputAllocator, IProfiler
from tensorkiln.trt.running.engine import ICudaEngine
from tensorkiln.trt.values import Dims, own_type


class Span(NamedTuple):
    start_ms: float
    length_ms: float


class Times(NamedTuple):
    """Of one run. Queueing is by the host's clock, and the rest by the device's."""

    enqueue: Span
    copy_in: Span
    compute: Span
    copy_out: Span

    @property
    def latency_ms(self) -> float:
        return self.copy_in.length_ms + self.compute.length_ms + self.copy_out.length_ms


@dataclass(frozen=True)
class RunTrace:
    warm_ups: int
    runs: Sequence[Times]
    wall_s: float


class _Output:
    def __init__(self, device: Device, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._device, self.memory = device, Memory(0, 0, None)
        self.host: TensorView = view_of(np.empty(0, dtype), "", None)
        if -1 not in shape:
            self.reshape(shape)
            self.reserve(self.host.bytes)

    def reshape(self, shape: tuple[int, ...]) -> None:
        if shape != self.host.shape:
            self.host = view_of(np.empty(shape, host_array(self.host).dtype), "", None)

    def reserve(self, size_bytes: int) -> int:
        if size_bytes > self.memory.bytes:
            self.memory = self._device.allocate(size_bytes)
        return self.memory.address


class _Allocator(IOutputAllocator):
    def __init__(self, outputs: Mapping[str, _Output]) -> None:
        self._outputs = outputs

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        return self._outputs[tensor_name].reserve(size)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        self._outputs[tensor_name].reshape(tuple(shape))


class _Recorder(IProfiler):
    def __init__(self) -> None:
        self.times_ms: dict[str, list[float]] = {}

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        self.times_ms.setdefault(layer_name, []).append(ms)


class Lane:
    """A context, with buffers and streams of its own. Use it while the device is active."""

    def __init__(self, engine: ICudaEngine, inputs: Mapping[str, Array], own: Running) -> None:
        self.device = device = engine._loaded.device
        self._streams = [device.new_stream() for _ in range(3)]
        self.inward, self.stream, self.outward = (stream.handle for stream in self._streams)
        self._batch = (own.batch or 1,) * engine.has_implicit_batch_dimension
        self._context: Any = required(engine.create_execution_context(), "No context could be made")
        self._context.set_optimization_profile_async(own.profile, self.stream)
        self._inputs: list[tuple[TensorView, Memory]] = []
        self._sizes: list[Array] = []
        """The context has only their addresses."""
        self._outputs: dict[str, _Output] = {}
        for name, array in inputs.items():
            whole = engine._padded(name, array.shape)  # A format's padding is never read, so it may hold anything.
            self._bind_input(name, np.resize(array, whole), on_host=engine.is_shape_inference_io(name))
        for name in names_in(engine, TensorIOMode.OUTPUT):
            shape = self._batch + tuple(required(self._context.get_tensor_shape(name), "The inputs don't fit"))
            output = self._outputs[name] = _Output(
                device, own_type(type_of(engine, name)).numpy, engine._padded(name, shape)
            )
            self._context.set_tensor_address(name, output.memory.address)
            if -1 in shape:
                self._context.set_output_allocator(name, _Allocator(self._outputs))
        self._bindings = list(map(self._context.get_tensor_address, (*inputs, *self._outputs)))
        self.copy_in()
        device.synchronize(self.inward)

    def _bind_input(self, name: str, array: Array, *, on_host: bool) -> None:
        view = view_of(array, "", None)
        if on_host:
            self._sizes.append(array)
        else:
            self._inputs.append((view, self.device.allocate(view.bytes)))
        self._context.set_tensor_address(name, view.address if on_host else self._inputs[-1][1].address)
        if not self._batch:
            required(self._context.set_input_shape(name, array.shape), "The inputs don't fit")

    def copy_in(self) -> None:
        for view, memory in self._inputs:
            self.device.write(memory.address, view, self.inward)

    def enqueue(self) -> None:
        context = self._context
        if self._batch:
            required(context.execute_async(*self._batch, self._bindings, self.stream), "The engine could not run")
        else:
            required(context.execute_async_v3(self.stream), "The engine could not run")

    def copy_out(self) -> None:
        for output in self._outputs.values():
            if output.host.bytes:
                self.device.read(output.host, output.memory.address, self.outward)

    def results(self) -> dict[str, Array]:
        """Of one more run."""
        self.enqueue()
        self.device.synchronize(self.stream)
        self.copy_out()
        return {name: host_array(output.host).copy() for name, output in self._outputs.items()}

    def layer_times_ms(self, runs: int) -> dict[str, list[float]]:
        self._context.profiler = recorder = _Recorder()
        for _ in range(runs):
            self.enqueue()
        self.device.synchronize(self.stream)
        self._context.profiler = None
        return recorder.times_ms


class _Slot:
    """The timing events of a run that is under way."""

    def __init__(self, lane: Lane, origin: TimingEvent, origin_s: float, *, copies: bool) -> None:
        self._lane, self._origin, self._origin_s, self._copies = lane, origin, origin_s, copies
        self._in, self._compute, self._out = (
            (lane.device.new_timing_event(), lane.device.new_timing_event()) for _ in range(3)
        )
        self._enqueue = Span(0, 0)

    def start(self) -> None:
        lane = self._lane
        if self._copies:
            self._in[0].record(lane.inward)
            lane.copy_in()
            self._in[1].record(lane.inward)
            self._in[1].stream_wait(lane.stream)
        started_s = time.perf_counter()
        self._compute[0].record(lane.stream)
        lane.enqueue()
        self._compute[1].record(lane.stream)
        self._enqueue = Span((started_s - self._origin_s) * 1000, (time.perf_counter() - started_s) * 1000)

    def finish(self) -> Times:
        lane = self._lane
        self._compute[1].wait()
        compute = self._span(*self._compute)
        if not self._copies:
            return Times(self._enqueue, Span(compute.start_ms, 0), compute, Span(sum(compute), 0))
        self._out[0].record(lane.outward)
        lane.copy_out()
        self._out[1].record(lane.outward)
        self._out[1].wait()
        return Times(self._enqueue, self._span(*self._in), compute, self._span(*self._out))

    def _span(self, start: TimingEvent, end: TimingEvent) -> Span:
        return Span(start.ms_since(self._origin), end.ms_since(start))


def measure(lanes: Sequence[Lane], own: Running) -> RunTrace:
    device, origin = lanes[0].device, lanes[0].device.new_timing_event()
    # The first run binds the tensors, and on a GPU the second records the graph. Neither is typical.
    for lane in (*lanes, *lanes):
        lane.enqueue()
        device.synchronize(lane.stream)
    origin.record(lanes[0].stream)
    origin.wait()
    origin_s, depth = time.perf_counter(), 1 if device.gpu is None or own.exposes_copies or own.idle_ms else 2
    slots = [_Slot(lane, origin, origin_s, copies=not own.skips_copies) for _ in range(depth) for lane in lanes]

    def repeat(count: int, seconds: float) -> Iterator[Times]:
        pending, deadline_s = collections.deque[_Slot](), time.perf_counter() + seconds
        for number, slot in enumerate(itertools.cycle(slots)):
            if number >= count and time.perf_counter() >= deadline_s:
                break
            slot.start()
            pending.append(slot)
            if len(pending) == len(slots):
                yield pending.popleft().finish()
            if own.idle_ms:
                time.sleep(own.idle_ms / 1000)
        yield from (slot.finish() for slot in pending)

    # An endless trace would fill the memory, so endless runs all count as warming up.
    warm_ups = sum(1 for _ in repeat(0, math.inf if math.isinf(own.duration_s) else own.warm_up_ms / 1000))
    started_s = time.perf_counter()
    runs = list(repeat(max(own.iterations, 1) * len(lanes), own.duration_s))
    return RunTrace(warm_ups, runs, time.perf_counter() - started_s)
