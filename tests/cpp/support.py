"""Running engines through the C API, in a process of `runner.cpp`."""

import io
import itertools
import os
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401
import numpy as np

from tensorkiln.plan.archive import read_engine
from tests.cpp.building import call, program, require

ENGINE, DEVICE, MEMORY, INPUT, SHAPE, PLUGIN = range(1, 7)


@dataclass
class Failure:
    status: int
    message: str


def _numbers(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _bytes(data):
    return _numbers(len(data)) + data


def _start(platform, folder):
    emulator = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu") if platform == "aarch64" else ()
    require(*emulator[:1])
    settings = {"ASAN_OPTIONS": "allocator_may_return_null=1"}
    call(*emulator, program("runner", platform), "job", "results", cwd=folder, env=os.environ | settings)


class Job:
    """Loads and runs, in order. A load's result is its target, a run's is its outputs, and either may be a Failure."""

    def __init__(self):
        self._commands, self._readers = [], []

    def load(self, path, device=""):
        self._commands += [_numbers(ord("L")), _bytes(os.fsencode(path)), _bytes(device.encode())]
        self._readers.append(self._text)
        return self

    def run(self, arrays, *, threads=1, skew=0, bound=()):
        """The arrays are in the order of the engine's inputs. Each thread has a context, and a result, of its own.

        `bound` has pairs of an output and an input that get the same address, by their numbers.
        """
        arrays = list(arrays)
        self._commands.append(_numbers(ord("R"), threads, skew, len(bound), *itertools.chain(*bound), len(arrays)))
        self._commands += [_numbers(array.ndim, *array.shape) + _bytes(array.tobytes()) for array in arrays]
        self._readers += [self._outputs] * threads
        return self

    def reset(self):
        self._commands.append(_numbers(ord("Z")))
        return self

    def results(self, platform="sanitized", start=None):
        """`start(folder)` may run the runner in another way."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job").write_bytes(b"".join(self._commands))
            start(Path(folder)) if start else _start(platform, folder)
            self._stream = io.BytesIO(Path(folder, "results").read_bytes())
        return [Failure(status, self._text()) if (status := self._number()) else read() for read in self._readers]

    def _number(self):
        return struct.unpack("<q", self._stream.read(8))[0]

    def _text(self):
        return self._stream.read(self._number()).decode(errors="replace")

    def _outputs(self):
        outputs = {}
        for _ in range(self._number()):
            name, dtype, shape = self._text(), self._text(), [self._number() for _ in range(self._number())]
            outputs[name] = np.frombuffer(self._stream.read(self._number()), dtype).reshape(shape)
        return outputs


def in_order(path, inputs):
    return [inputs[port.name] for port in read_engine(path).plan.programs[0].inputs]


def run_natively(path, inputs, platform="sanitized"):
    """The outputs by name, of one run of the engine in that file."""
    results = Job().load(path).run(in_order(path, inputs)).results(platform)
    assert not any(isinstance(result, Failure) for result in results), results
    return results[-1]


def assert_identical(got, wanted):
    assert isinstance(got, dict), got
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape)
        assert got[name].tobytes() == array.tobytes(), name


def platform_for(engine):
    """The sanitizers take a real driver's own memory for leaks."""
    return "sanitized" if engine.device.startswith("cpu") else "plain"


def saved(engine, folder, name="modèle 模型.engine"):
    engine.save(folder / name)
    return folder / name


def check_identical(engine, feeds, folder, start=None):
    """On a GPU, the three runs of each are launched plainly, recorded in a graph, and replayed."""
    path = saved(engine, folder)
    job, wanted = Job().load(path), []
    for inputs in feeds:
        wanted += [engine.run(inputs)] * 3
        for skew in (0, 1, 0):
            job.run(in_order(path, inputs), skew=skew)
    target, *results = job.results(platform_for(engine), start)
    assert target == engine.device
    for got, expected in zip(results, wanted, strict=True):
        assert_identical(got, expected)
