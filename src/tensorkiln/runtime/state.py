"""The state that a context keeps, such as a KV cache: its sizes, and its contents as arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ShapeError
from tensorkiln.plan.schema import Program, StateTensor
from tensorkiln.runtime.device import Device
from tensorkiln.runtime.execution import Execution
from tensorkiln.runtime.loaded import Workspace
from tensorkiln.runtime.shapes import Shapes
from tensorkiln.runtime.tensors import view_of


class StateSizes:
    """They follow from shapes, so the host knows them as soon as a run is queued."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.reset()

    def reset(self) -> None:
        self.lengths = (0,) * len(self._program.lengths)
        self._held: Sequence[int] = ()

    def check(self, shapes: Shapes) -> None:
        """Raises ShapeError if the state was started with other sizes than these inputs have."""
        for own, size in zip(self._program.held, self._held, strict=False):
            if own.axis < len(shapes[own.input]) and (given := shapes[own.input][own.axis]) != size:
                raise ShapeError(
                    f"Input {self._program.inputs[own.input].name!r} has size {given} on axis {own.axis}, but the "
                    f"context's state was started with {size}. Keep that size, or call reset() first."
                )

    def advance(self, shapes: Shapes, lengths: tuple[int, ...]) -> None:
        self._held, self.lengths = [shapes[own.input][own.axis] for own in self._program.held], lengths


def lengths_of(program: Program, arrays: Mapping[str, Array]) -> tuple[int, ...]:
    """Of state with these contents, by input. What is left out is empty."""
    shapes = (np.shape(arrays.get(own.tensors[0], ()))[own.axis :] for own in program.lengths)
    return tuple(shape[0] if shape else 0 for shape in shapes)


class StateMemory:
    """For checking and timing one execution. Call its methods inside `with device.active()`."""

    def __init__(self, execution: Execution, workspace: Workspace, device: Device) -> None:
        self._execution, self._device, self._stream = execution, device, workspace.stream.handle
        self._start = workspace.state.address
        self.shapes = {own.input: execution.state_shape(at) for at, own in enumerate(execution.program.state)}
        """At the start of the run."""

    def write(self, arrays: Mapping[str, Array]) -> None:
        """By input. The rest is zeros. Raises ShapeError for an array that does not fit."""
        for tensor in self._execution.program.state:
            name, shape, address = tensor.input, self.shapes[tensor.input], self._start + tensor.offset
            if name not in arrays:
                self._device.fill(address, 0, tensor.bytes, self._stream)
            elif arrays[name].shape != shape:
                given = list(arrays[name].shape)
                raise ShapeError(f"The state {name!r} has shape {given}, but the other inputs give {list(shape)}.")
            else:
                whole = self._whole(tensor)
                whole[tuple(map(slice, shape))] = arrays[name]
                self._device.write(address, view_of(whole, "", None), self._stream)

    def read(self) -> dict[str, Array]:
        """By output, after a run."""
        program, found = self._execution.program, dict[str, Array]()
        pairs = zip(program.lengths, self._execution.last_lengths(), strict=True)
        lengths = {name: size for own, size in pairs for name in own.tensors}
        for tensor in program.state:
            self._device.read(
                view_of(whole := self._whole(tensor), "", None), self._start + tensor.offset, self._stream
            )
            found[tensor.output] = (
                whole if tensor.axis is None else whole.take(range(lengths[tensor.input]), tensor.axis)
            )
        return found

    def _whole(self, tensor: StateTensor) -> Array:
        sizes = enumerate(self.shapes[tensor.input])
        return np.zeros([tensor.room if axis == tensor.axis else size for axis, size in sizes], tensor.dtype.numpy)
