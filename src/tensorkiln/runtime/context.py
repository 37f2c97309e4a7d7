"""A context: the memory for one run at a time."""

from __future__ import annotations

import collections
import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, OutOfMemoryError, ShapeError
from tensorkiln.plan.schema import Port
from tensorkiln.runtime import shapes
from tensorkiln.runtime.device import Memory
from tensorkiln.runtime.loaded import LoadedProgram, Specialisation
from tensorkiln.runtime.tensors import View, view_of

_MOST_SHAPES = 64


@dataclass(frozen=True)
class Binding:
    specialisation: Specialisation
    views: Sequence[View]
    """Inputs, then outputs."""
    addresses: Sequence[int]
    """Where the kernels find each: in the view itself, or in a staging buffer."""
    outputs: dict[str, Any]


class Context:
    """Runs an engine with a stream and working memory of its own. Make one with `Engine.context()`.

    A context serves one run at a time; use one for each thread or stream that should run side by side.
    """

    def __init__(self, loaded: LoadedProgram) -> None:
        self._loaded = loaded
        self._program = loaded.program
        self._device = loaded.device
        with self._device.active():
            self._arena = self._device.allocate(self._program.arena_bytes)
            self._stream = self._device.new_stream()
            self._enqueued = self._device.new_marker()
        self._specialisations: collections.OrderedDict[shapes.Shapes, Specialisation] = collections.OrderedDict()
        self._staging: dict[int, Memory] = {}
        self._binding: Binding | None = None
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run once, wait, and return the outputs by name. Those in `outputs` are written in place.

        Raises InputError or ShapeError for tensors that don't fit, before anything is written.
        """
        stream = self._stream.handle
        with self._lock, self._device.active():
            binding = self._bind(inputs, outputs, stream)
            self._enqueue(binding, stream)
            self._device.synchronize(stream)
        return binding.outputs

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Set the tensors that `enqueue` uses, and return the outputs, making those that are not given.

        The context keeps the tensors alive until the next `bind`. Change their contents freely between runs.
        """
        with self._lock, self._device.active():
            self._binding = None
            self._binding = self._bind(inputs, outputs, None)
            return dict(self._binding.outputs)

    def enqueue(self, stream: Any = None) -> None:
        """Start a run on the bound tensors, in order with the other work on `stream`.

        `stream` is a CUDA stream handle or a PyTorch or CuPy stream; the default is the context's own. With
        all tensors on the GPU this neither waits nor allocates, so it can be captured in a CUDA graph.
        """
        handle = self._stream.handle if stream is None else _stream_handle(stream)
        with self._lock, self._device.active():
            if self._binding is None:
                raise InputError("No tensors are bound. Call bind() before enqueue().")
            self._enqueue(self._binding, handle)
            self._enqueued.place(handle)

    def synchronize(self) -> None:
        """Wait for the last `enqueue` to finish."""
        with self._device.active():
            self._enqueued.wait()

    def output_shapes(self, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
        """The outputs' shapes for inputs of these shapes. Raises ShapeError if the engine can't take them."""
        program = self._program
        shapes.check_names(input_shapes, program.inputs, "input", all_needed=True)
        try:
            given = tuple(tuple(map(operator.index, input_shapes[port.name])) for port in program.inputs)
        except TypeError:
            raise ShapeError(f"Each shape must be a sequence of whole numbers, unlike in {input_shapes!r}.") from None
        sizes = shapes.resolve(program, given)
        return {port.name: tuple(sizes[size] for size in port.shape) for port in program.outputs}

    def _bind(self, inputs: Mapping[str, Any], given: Mapping[str, Any] | None, stream: int | None) -> Binding:
        program = self._program
        given = {} if given is None else given
        shapes.check_names(inputs, program.inputs, "input", all_needed=True)
        shapes.check_names(given, program.outputs, "output", all_needed=False)
        views = [self._view(inputs[port.name], port, "Input", stream) for port in program.inputs]
        specialisation = self._specialise(tuple(view.shape for view in views))
        on_device = any(view.gpu is not None for view in views)
        outputs = dict(given)
        for port, shape in zip(program.outputs, specialisation.output_shapes, strict=True):
            if port.name not in given:
                outputs[port.name] = self._new_output(shape, port, on_device=on_device)
            views.append(self._view(outputs[port.name], port, "Output", stream))
        if given:
            _check_outputs(views, program.inputs + program.outputs, specialisation.output_shapes)
        addresses = [self._address(port, view) for port, view in enumerate(views)]
        return Binding(specialisation, views, addresses, {port.name: outputs[port.name] for port in program.outputs})

    def _new_output(self, shape: tuple[int, ...], port: Port, *, on_device: bool) -> Any:
        if on_device:
            return self._device.new_tensor(shape, port.dtype, self._enqueued)
        try:
            return np.empty(shape, port.dtype.numpy)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"There is no room for output {port.name!r}, of shape {list(shape)}.") from None

    def _view(self, tensor: Any, port: Port, role: str, stream: int | None) -> View:
        view = view_of(tensor, f"{role} {port.name!r}", stream)
        shapes.check_tensor(view, port, role, self._device.gpu)
        return view

    def _specialise(self, input_shapes: shapes.Shapes) -> Specialisation:
        known = self._specialisations
        if input_shapes not in known:
            known[input_shapes] = Specialisation(self._loaded, input_shapes, self._arena)
            if len(known) > _MOST_SHAPES:
                known.popitem(last=False)
        known.move_to_end(input_shapes)
        return known[input_shapes]

    def _address(self, port: int, view: View) -> int:
        if view.bytes and self._device.can_use(view):
            return view.address
        if port not in self._staging:
            # Sized for the largest shapes, so that it never moves under a binding or a captured graph.
            self._staging[port] = self._device.allocate(self._program.regions[port].bytes)
        return self._staging[port].address

    def _enqueue(self, binding: Binding, stream: int) -> None:
        count = len(self._program.inputs)
        staged = [
            (port, view, address)
            for port, (view, address) in enumerate(zip(binding.views, binding.addresses, strict=True))
            if address != view.address
        ]
        self._enqueued.hold_back(stream)  # Runs on different streams share the arena.
        for port, view, address in staged:
            if port < count:
                self._device.write(address, view, stream)
        binding.specialisation.point_at(binding.addresses)
        binding.specialisation.script.run(stream)
        for port, view, address in staged:
            if port >= count:
                self._device.read(view, address, stream)


def _check_outputs(views: Sequence[View], ports: Sequence[Port], wanted: Sequence[tuple[int, ...]]) -> None:
    for place, shape in enumerate(wanted, len(views) - len(wanted)):
        view, name = views[place], ports[place].name
        if view.shape != shape:
            raise ShapeError(f"Output {name!r} has shape {list(view.shape)}, but these inputs give {list(shape)}.")
        if not view.writable:
            raise InputError(f"Output {name!r} is read-only. Give a tensor that can be written.")
        for other, port in zip(views[:place], ports, strict=False):
            # A strided view is staged, so only two that kernels use in place can disturb each other.
            in_place = view.strides_bytes is None and other.strides_bytes is None
            overlap = max(view.address, other.address) < min(view.address + view.bytes, other.address + other.bytes)
            if in_place and overlap and view.gpu == other.gpu:
                raise InputError(f"Output {name!r} shares memory with {port.name!r}. Give it memory of its own.")


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise InputError(
            f"A stream is a CUDA stream handle or a PyTorch or CuPy stream, not a {type(stream).__name__}."
        )
    return handle
