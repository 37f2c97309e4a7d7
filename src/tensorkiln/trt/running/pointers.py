"""A context whose tensors are bare pointers, and whose profile is the caller's choice."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.plan.schema import Port
from tensorkiln.runtime.context import Binding, Context
from tensorkiln.runtime.device import Memory
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.runtime.probe import time_kernels, time_one_run
from tensorkiln.runtime.tensors import TensorView

_SOMEWHERE = 256


class PointerContext(Context):
    """Outputs that are not bound go where `place` says, which it is asked as soon as their shapes are known."""

    def __init__(self, loaded: LoadedEngine, arena: Memory | None) -> None:
        super().__init__(loaded, arena)
        self.place: Callable[[Port, tuple[int, ...]], int] | None = None
        self._times_us: list[float] | None = None
        """Of each kernel, while a run is being profiled."""

    def use(self, profile: int, arena: Memory | None) -> None:
        self._profile = profile
        if arena is not None and arena.address != self._workspace.arena.address:
            self._workspace = dataclasses.replace(self._workspace, arena=arena)
            self._executions.clear()

    def view(self, port: Port, address: int, shape: tuple[int, ...], *, on_host: bool = False) -> TensorView:
        """An empty tensor's pointer may be null."""
        gpu = None if on_host else self._device.gpu
        return TensorView(address or _SOMEWHERE, port.dtype.value, shape, port.dtype.itemsize, None, gpu, None)

    def move(self, addresses: Sequence[int | None]) -> bool:
        """Give every port a new address, much faster than `bind`. False if one is not to be used just as it is."""
        with self._lock:
            binding = self._binding
            if binding is None or binding.staged_inputs or binding.staged_outputs:
                return False
            views = {at: own._replace(address=addresses[at] or 0) for at, own in sorted(binding.views.items())}
            usable = [own.address for own in views.values() if own.address and self._device.can_use(own)]
            if len(set(usable)) < len(addresses) or binding.sizes.shared:
                return False
            outputs = dict(zip(binding.outputs, list(views.values())[len(self._program.inputs) :], strict=True))
            self._binding = binding._replace(views=views, addresses=usable, outputs=outputs, on_device=True)
            self._replay = None
            return True

    def _new_output(self, shape: tuple[int, ...], port: Port, *, on_device: bool) -> TensorView:
        assert self.place is not None
        return self.view(port, self.place(port, shape), shape)

    def enqueue_timed(self, stream: int) -> tuple[dict[str, Any], list[float]]:
        """The outputs, and each kernel's time in microseconds."""
        self._replay, self._times_us = None, []
        try:
            return self.enqueue(stream), self._times_us
        finally:
            self._times_us = None

    def _launch(self, binding: Binding, stream: int) -> None:
        """What updates its state or its inputs must run exactly once."""
        if self._times_us is None:
            super()._launch(binding, stream)
        elif self._program.state or binding.sizes.shared:
            self._times_us = time_one_run(binding.execution, self._device, stream)
        else:
            self._times_us = time_kernels(binding.execution, self._device, stream, 0)
            super()._launch(binding, stream)
