"""An engine: a compiled model that can be saved, inspected and run."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln import files
from tensorkiln.errors import DeviceError
from tensorkiln.plan import archive
from tensorkiln.plan.report import describe
from tensorkiln.plan.schema import Bundle
from tensorkiln.runtime.context import Context
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.runtime.matching import open_device


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of an engine."""

    name: str
    dtype: str
    """NumPy's name for the element type."""
    shape: tuple[int | str, ...]
    """A dynamic dimension is a name, or an expression in those names."""


class Engine:
    """A compiled model. Get one from `build` or `load`."""

    def __init__(
        self, bundle: Bundle, *, path: str = "model.engine", device: str | None = None, threads: int | None = None
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise DeviceError(f"The number of threads must be at least 1, not {threads!r}.")
        self._bundle = bundle
        self._program = bundle.plan.programs[0]
        self._opening = (path, device, threads)
        self._loaded: LoadedEngine | None = None
        self._idle: list[Context] = []
        self._lock = threading.Lock()

    @property
    def device(self) -> str:
        """What it was built for, such as "sm_90" or "cpu:avx2"."""
        return self._program.target.name

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._tensors()[: len(self._program.inputs)]

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._tensors()[len(self._program.inputs) :]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, for NumPy arrays or DLPack tensors by name. Any number of threads may call it.

        Outputs are NumPy arrays, or DeviceArrays if an input was on the GPU. Raises InputError or ShapeError
        for inputs that don't fit, and DeviceError if the engine can't run on this machine.
        """
        try:
            context = self._idle.pop()
        except IndexError:
            context = self.context()
        try:
            return context.run(inputs)
        finally:
            self._idle.append(context)

    def context(self) -> Context:
        """A new context, for running on a stream or into buffers of your own."""
        return Context(self._load())

    def save(self, path: files.PathLike) -> None:
        """Write the engine file. Raises EngineError if it can't, and leaves any earlier file intact."""
        archive.write_engine(self._bundle, path)

    def inspect(self) -> dict[str, Any]:
        """The inputs, outputs, kernels and memory, as `tensorkiln inspect --json` prints them."""
        return describe(self._bundle)

    def _load(self) -> LoadedEngine:
        """A built engine only takes the device when it is first run, as it may be meant for another machine."""
        with self._lock:
            if self._loaded is None:
                bundle = self._bundle
                device = open_device(bundle.plan, *self._opening)
                with device.active():
                    self._loaded = LoadedEngine(
                        bundle.plan.programs, bundle.modules, device.hold(bundle.weights), device
                    )
            return self._loaded

    def _tensors(self) -> tuple[TensorInfo, ...]:
        ports = enumerate(self._program.inputs + self._program.outputs)
        return tuple(TensorInfo(port.name, port.dtype.value, self._bundle.plan.dimensions(at)) for at, port in ports)

    def __repr__(self) -> str:
        return f"<tensorkiln.Engine of {self._bundle.plan.model!r} for {self.device} in {self._bundle.plan.precision}>"


def load(path: files.PathLike, *, device: str | None = None, threads: int | None = None) -> Engine:
    """Read an engine file and make it ready to run. It holds machine code, so load only files that you trust.

    `device` picks among GPUs, as "cuda:1"; the default is the first that fits. `threads` limits a CPU engine,
    which otherwise uses every core. Raises EngineError for a bad file and DeviceError for the wrong machine.
    """
    engine = Engine(archive.read_engine(path), path=os.fspath(path), device=device, threads=threads)
    engine._load()
    return engine
