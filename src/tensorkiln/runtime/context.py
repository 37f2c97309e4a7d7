"""The execution context: a stream and the working memory for one run at a time."""

from __future__ import annotations

import collections
import functools
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorkiln.errors import InputError, OutOfMemoryError, ShapeError
from tensorkiln.plan.schema import Port, Program
from tensorkiln.plan.sizes import RunSizes
from tensorkiln.runtime import shapes
from tensorkiln.runtime.device import DirectStager, Event, Memory, Replay, Transfer
from tensorkiln.runtime.execution import Execution
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.runtime.pending import PendingRun
from tensorkiln.runtime.state import StateSizes
from tensorkiln.runtime.tensors import TensorView, host_array, view_of

_MOST_SHAPES = 64
_SLOTS = 3
"""One run uploads, one computes and one downloads."""


class Binding(NamedTuple):
    execution: Execution
    views: Mapping[int, TensorView]
    """By port, inputs first. An output whose shape only a run finds has none."""
    addresses: Sequence[int]
    """Where the kernels find each port: in its view itself, or in a staging buffer."""
    staged_inputs: Sequence[Transfer]
    staged_outputs: Sequence[Transfer]
    outputs: dict[str, Any]
    on_device: bool
    sizes: RunSizes


class Context:
    """Runs an engine with a stream and working memory of its own. Make one with `Engine.context()`.

    A context computes one run at a time; use one for each thread or stream that should run side by side. It keeps
    the engine's state, if that has any, from each run to the next.
    """

    def __init__(self, loaded: LoadedEngine, arena: Memory | None = None, state: Memory | None = None) -> None:
        self._loaded = loaded
        self._profile: int | None = None
        self._program = loaded.programs[0]
        self._device = loaded.device
        with self._device.active():
            self._workspace = loaded.new_workspace(arena, state)
            self._enqueued = self._device.new_event()
        self._stream = self._workspace.stream
        self._stager = self._device.new_stager(loaded.port_bytes)
        self._executions: collections.OrderedDict[object, Execution] = collections.OrderedDict()
        self._state = StateSizes(self._program)
        self._staging: dict[int, Memory] = {}
        self._binding: Binding | None = None
        self._replay: Replay | None = None
        """All that `enqueue` has to do, while nothing else has used the context since the last."""
        self._submitted: dict[_Slot, PendingRun] = {}
        """The last run in each slot, oldest first."""
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run once, wait, and return the outputs by name. Those in `outputs` are written in place.

        An output may be given an input's tensor, which the run then updates.
        Raises InputError or ShapeError for tensors that don't fit, before anything is written unless it takes data
        to show it, as an index that is out of range does.
        """
        stream = self._stream.handle
        with self._lock, self._device.active():
            if self._workspace.errors:
                self._enqueued.wait()
                self.check_earlier_runs()
            binding = self._bind(inputs, outputs, stream)
            try:
                return self._enqueue(binding, stream)
            finally:
                self._wait_and_check()

    def submit(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> PendingRun:
        """Start a run, whose inputs are copied to the GPU while earlier runs compute. It takes what `run` takes.

        Ordinary host arrays have been read when it returns. Leave pinned arrays, GPU tensors and `outputs` alone until
        you have the run's `result()`. With three runs under way, it first waits for the oldest. On the CPU it computes
        before it returns. Raises InputError or ShapeError for tensors that don't fit.
        """
        with self._lock, self._device.active():
            self.check_earlier_runs()
            if len(self._submitted) < _SLOTS:
                slot = _Slot(self)
            else:
                slot, oldest = next(iter(self._submitted.items()))
                oldest._outcome()
            binding = slot.start(inputs, outputs, self._enqueued)
            self._submitted.pop(slot, None)
            self._submitted[slot] = PendingRun(functools.partial(slot.finish, binding))
            return self._submitted[slot]

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Set the tensors that `enqueue` uses, and return the outputs, making those that are not given.

        The context keeps the tensors alive until the next `bind`. Change their contents freely between runs,
        except for an input that holds sizes, which is read now. An output whose shape depends on data is left out.
        """
        with self._lock, self._device.active():
            self._binding = None
            self._binding = self._bind(inputs, outputs, None)
            return dict(self._binding.outputs)

    def enqueue(self, stream: Any = None) -> dict[str, Any]:
        """Start a run on the bound tensors, in order with the other work on `stream`, and return its outputs.

        `stream` is a CUDA stream handle or a PyTorch or CuPy stream; the default is the context's own. With
        all tensors on the GPU this neither waits nor allocates, so it can be captured in a CUDA graph; unless the
        engine has sizes or branches that depend on data, or plugins. Data that fail a check, such as an index that is
        out of range, raise InputError from `synchronize`, or else from the first call after that run has ended.
        """
        handle = self._stream.handle if stream is None else _stream_handle(stream)
        with self._lock:
            if (binding := self._binding) is None:
                raise InputError("No tensors are bound. Call bind() before enqueue().")
            self.check_earlier_runs()
            if self._replay is not None and self._replay(handle):
                return binding.outputs.copy()
            with self._device.active():
                if self._program.state:
                    binding = self._binding = self._for_the_state(binding, handle)
                try:
                    outputs = self._enqueue(binding, handle)
                finally:
                    self._enqueued.record(handle)
            errors = self._workspace.errors
            # By now the host has the results, so it can't be left to a later call.
            if errors and (self._device.gpu is None or (binding.staged_outputs and not binding.on_device)):
                errors.check()
            if not (binding.staged_inputs or binding.staged_outputs or self._program.lengths):
                self._replay = binding.execution.replay(self._enqueued)
            return outputs

    def reset(self) -> None:
        """Start the state again, after the runs under way: as zeros or, where it grows, empty. Its batch may change."""
        with self._lock, self._device.active():
            self._enqueued.wait()
            self._loaded.clear(self._workspace)
            self._device.synchronize(self._stream.handle)
            self._state.reset()
            self._replay = None

    def synchronize(self) -> None:
        """Wait for the last `enqueue` to finish. Raises InputError if its data failed a check."""
        with self._device.active():
            self._enqueued.wait()
        if errors := self._workspace.errors:
            errors.check()

    def check_earlier_runs(self) -> None:
        """Raise InputError, once, if the data of a run that has ended failed a check. It does not wait."""
        if errors := self._workspace.errors:
            errors.check("An earlier run on this context")

    def output_shapes(
        self, input_shapes: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[int]] | None = None
    ) -> dict[str, tuple[int, ...]]:
        """The outputs' shapes for inputs of these shapes, with -1 for a size that depends on data.

        `values` has the elements of the inputs that hold sizes. Raises ShapeError if the engine can't take them.
        """
        program, values = self._program, {} if values is None else values
        shapes.check_names(input_shapes, program.inputs, "input", all_needed=True)
        shapes.check_names(values, program.inputs, "input", all_needed=False)
        try:
            given = tuple(tuple(map(operator.index, input_shapes[port.name])) for port in program.inputs)
            contents = tuple(tuple(map(operator.index, np.ravel(values.get(port.name, ())))) for port in program.inputs)
        except TypeError:
            raise ShapeError(f"Each shape must be a sequence of whole numbers, unlike in {input_shapes!r}.") from None
        with self._lock, self._device.active():
            found = self._execution(RunSizes(given, contents, self._state.lengths)).output_shapes
        return {port.name: shape for port, shape in zip(program.outputs, found, strict=True)}

    def __reduce__(self) -> NoReturn:
        raise TypeError("A context belongs to its process. Send the engine, and call its context() there.")

    def _bind(self, inputs: Mapping[str, Any], given: Mapping[str, Any] | None, stream: int | None) -> Binding:
        program, self._replay = self._program, None
        given = {} if given is None else given
        shapes.check_names(inputs, program.inputs, "input", all_needed=True)
        shapes.check_names(given, program.outputs, "output", all_needed=False)
        views = {at: self._view(inputs[port.name], port, "Input", stream) for at, port in enumerate(program.inputs)}
        contents = tuple(
            self._contents(inputs[port.name], port) if bounds.max else ()
            for port, bounds in zip(program.inputs, program.value_profile, strict=True)
        )
        sizes = RunSizes(tuple(view.shape for view in views.values()), contents, self._state.lengths)
        execution = self._execution(sizes)
        on_device = any(view.gpu is not None for view in views.values())
        # The kernels get an input's sizes as arguments, and never read it.
        views |= {
            at: views[at]._replace(shape=(0,), strides_bytes=None, owner=None) for at, own in enumerate(contents) if own
        }
        outputs: dict[str, Any] = {}
        for at, (port, shape) in enumerate(
            zip(program.outputs, execution.output_shapes, strict=True), len(program.inputs)
        ):
            if -1 not in shape:
                tensor = given[port.name] if port.name in given else self._new_output(shape, port, on_device=on_device)
                outputs[port.name], views[at] = tensor, self._view(tensor, port, "Output", stream)
                if port.name in given:
                    _check_output(at, views, program, shape)
            elif port.name in given:
                raise ShapeError(
                    f"The shape of output {port.name!r} depends on data. Leave it out, and take the result."
                )
        addresses = [self._address(port, views.get(port)) for port in range(len(self._loaded.port_bytes))]
        for at, sources in _bound_together(views, addresses, len(program.inputs)):
            pair = sources[0], at - len(program.inputs)
            if len(sources) == 1 and pair in self._loaded.tables[execution.number].shareable:
                sizes = sizes._replace(shared=sizes.shared | {pair})
            else:
                addresses[at] = self._address(at, None)
        execution = self._execution(sizes) if sizes.shared else execution
        staged: tuple[list[Transfer], list[Transfer]] = ([], [])
        for at, view in views.items():
            if addresses[at] != view.address and view.bytes:
                staged[at >= len(program.inputs)].append((addresses[at], view))
        return Binding(execution, views, addresses, *staged, outputs, on_device, sizes)

    def _for_the_state(self, binding: Binding, stream: int) -> Binding:
        """The bound tensors stay, while the state moves on."""
        if self._program.lengths and self._device.is_capturing(stream):
            raise InputError(
                "This engine's state grows with each run, so it can't be captured in a CUDA graph. Enqueue it outside "
                "the capture, where it replays a graph of its own."
            )
        execution = self._execution(binding.sizes._replace(lengths=self._state.lengths))
        for at, shape in enumerate(execution.output_shapes, len(self._program.inputs)):
            if at in binding.views and binding.views[at].shape != shape:
                name = self._program.outputs[at - len(self._program.inputs)].name
                raise ShapeError(f"Output {name!r} now has shape {list(shape)}, as the state grows. Call bind() again.")
        return binding._replace(execution=execution)

    def _contents(self, tensor: Any, port: Port) -> tuple[int, ...]:
        view = self._device.view_of(tensor, f"Input {port.name!r}", self._stream.handle)
        if view.gpu is None:
            return tuple(host_array(view).astype(port.dtype.numpy).ravel().tolist())
        array, memory = np.empty(view.shape, port.dtype.numpy), self._device.allocate(view.bytes)
        self._device.write(memory.address, view, self._stream.handle)
        self._device.read(view_of(array, "", None), memory.address, self._stream.handle)
        return tuple(array.ravel().tolist())

    def _new_output(self, shape: tuple[int, ...], port: Port, *, on_device: bool) -> Any:
        if on_device:
            return self._device.new_tensor(shape, port.dtype, self._enqueued)
        try:
            return np.empty(shape, port.dtype.numpy)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"There is no room for output {port.name!r}, of shape {list(shape)}.") from None

    def _view(self, tensor: Any, port: Port, role: str, stream: int | None) -> TensorView:
        view = self._device.view_of(tensor, f"{role} {port.name!r}", stream)
        shapes.check_tensor(view, port, role, self._device.gpu)
        return view

    def _execution(self, sizes: RunSizes) -> Execution:
        self._state.check(sizes.shapes)
        known, key = self._executions, (sizes, self._profile)
        if key not in known:
            known[key] = self._new_execution(*key)
            if len(known) > _MOST_SHAPES:
                known.popitem(last=False)
        known.move_to_end(key)
        return known[key]

    def _new_execution(self, sizes: RunSizes, profile: int | None) -> Execution:
        """State that grows seldom has the same sizes twice, so an earlier execution is resized if one can be."""
        number = shapes.best_program(self._loaded.programs, sizes.shapes, sizes.lengths) if profile is None else profile
        if sizes.lengths:
            if objection := shapes.length_objection(self._loaded.programs[number], sizes.lengths):
                raise ShapeError(f"{objection} in profile {number}. Choose another profile.")
            for key, earlier in reversed(self._executions.items()):
                if earlier.number == number and earlier.resize(sizes):
                    return self._executions.pop(key)
        return Execution(self._loaded, self._workspace, number, sizes)

    def _address(self, port: int, view: TensorView | None) -> int:
        if view is not None and not view.bytes:
            return self._workspace.state.address  # Nothing is read or written there, but it must be aligned.
        if view is not None and self._device.can_use(view):
            return view.address
        if port not in self._staging:
            # Sized for the largest shapes, so that it never moves under a binding or a captured graph.
            self._staging[port] = self._device.allocate(self._loaded.port_bytes[port])
        return self._staging[port].address

    def _enqueue(self, binding: Binding, stream: int) -> dict[str, Any]:
        self._enqueued.stream_wait(stream)  # Runs on different streams share the arena.
        if binding.staged_inputs:
            self._stager.send(binding.staged_inputs, stream)
        self._execute(binding, stream)
        return self._fetch(binding, stream)

    def _execute(self, binding: Binding, stream: int) -> None:
        execution = binding.execution
        execution.addresses = binding.addresses
        self._launch(binding, stream)
        if self._program.state:
            self._state.advance(execution.shapes, execution.last_lengths())

    def _launch(self, binding: Binding, stream: int) -> None:
        binding.execution.run(stream)

    def _fetch(self, binding: Binding, stream: int) -> dict[str, Any]:
        execution, addresses, count = binding.execution, binding.addresses, len(self._program.inputs)
        outputs: dict[str, Any] = {}
        transfers = list(binding.staged_outputs)
        for place, output in enumerate(self._program.outputs):
            if output.name in binding.outputs:
                outputs[output.name] = binding.outputs[output.name]
            else:
                shape = execution.last_output_shape(place)
                outputs[output.name] = self._new_output(shape, output, on_device=binding.on_device)
                transfers.append((addresses[count + place], view_of(outputs[output.name], "", None)))
        if transfers:
            self._stager.fetch(transfers, stream)
        return outputs

    def _wait_and_check(self) -> None:
        self._device.synchronize(self._stream.handle)
        if errors := self._workspace.errors:
            errors.check()


class _Slot(Context):
    """One submitted run's stream, staging buffers, CUDA graphs and error words. The arena and state are shared.

    Its upload, kernels and download follow each other on its own stream, and only the kernels wait for another run.
    """

    def __init__(self, owner: Context) -> None:
        super().__init__(owner._loaded, owner._workspace.arena, owner._workspace.state)
        self._state = owner._state
        self._stager = DirectStager(self._device, self._stager)

    def start(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None, arena_free: Event) -> Binding:
        """The last run must have been finished."""
        stream = self._stream.handle
        binding = self._bind(inputs, outputs, stream)
        try:
            self._stager.send(binding.staged_inputs, stream)
            arena_free.stream_wait(stream)
            self._execute(binding, stream)
            arena_free.record(stream)
        except BaseException:
            self._wait_and_check()
            raise
        return binding

    def finish(self, binding: Binding) -> dict[str, Any]:
        with self._device.active():
            try:
                return self._fetch(binding, self._stream.handle)
            finally:
                self._wait_and_check()


def run_seeded(context: Context, inputs: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """With the random numbers that any engine of the same model draws for this seed."""
    with context._device.active():
        context._loaded.seed(context._workspace, seed, 0)
    return context.run(inputs)


def _bound_together(
    views: Mapping[int, TensorView], addresses: Sequence[int], input_count: int
) -> Iterator[tuple[int, list[int]]]:
    """Each output that kernels would write where they read inputs, with those inputs."""
    for at in range(input_count, len(addresses)):
        if addresses.index(addresses[at]) < input_count and views[at].bytes:
            yield at, [port for port in range(input_count) if addresses[port] == addresses[at]]


def _check_output(place: int, views: Mapping[int, TensorView], program: Program, shape: tuple[int, ...]) -> None:
    ports = program.inputs + program.outputs
    view, name = views[place], ports[place].name
    if view.shape != shape:
        raise ShapeError(f"Output {name!r} has shape {list(view.shape)}, but these inputs give {list(shape)}.")
    if not view.writable:
        raise InputError(f"Output {name!r} is read-only. Give a tensor that can be written.")
    for port, other in views.items():
        # A strided view is staged, so only two that kernels use in place can disturb each other.
        in_place = view.strides_bytes is None and other.strides_bytes is None
        overlap = max(view.address, other.address) < min(view.address + view.bytes, other.address + other.bytes)
        is_bound_to_it = port < len(program.inputs) and view.address == other.address
        if port != place and not is_bound_to_it and in_place and overlap and view.gpu == other.gpu:
            raise InputError(f"Output {name!r} shares memory with {ports[port].name!r}. Give it memory of its own.")


def _stream_handle(stream: Any) -> int:
    if type(stream) is int:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise InputError(
            f"A stream is a CUDA stream handle or a PyTorch or CuPy stream, not a {type(stream).__name__}."
        )
    return handle
