"""Running a library's plugin, through the same C functions as the C++ runtime calls."""

from __future__ import annotations

import base64
import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.dtypes import DType
from tensorkiln.errors import PluginError
from tensorkiln.trt.plugins.compiled import support


class CompiledRunner:
    def __init__(self, host: support.Host, make: Callable[..., bytes | None], source: object) -> None:
        self._host, self._handle = host, ctypes.c_void_p()
        _check(make(source, self._handle))
        weakref.finalize(self, host.release, self._handle).atexit = False

    @staticmethod
    def load(host: support.Host, layer: str, kept: Mapping[str, Any], tactic: int) -> CompiledRunner:
        fields = [
            support.Field(name.encode(), kind.encode(), data := base64.b64decode(text), len(data))
            for name, kind, text in kept.get("fields", ())
        ]
        names = (name.encode() for name in (layer, kept["name"], kept["version"], kept["namespace"]))
        state, count = base64.b64decode(kept.get("state", "")), len(fields) if "fields" in kept else -1
        recipe = support.Recipe(*names, state, len(state), (support.Field * len(fields))(*fields), count, tactic)
        return CompiledRunner(host, host.load, recipe)

    def copy(self) -> CompiledRunner:
        return CompiledRunner(self._host, self._host.copy, self._handle)

    def run(
        self, tensors: Sequence[tuple[int, DType, list[int]]], input_count: int, workspace: int, stream: int
    ) -> None:
        operands = [
            support.Operand(address, dtype.value.encode(), len(shape), (ctypes.c_int64 * len(shape))(*shape))
            for address, dtype, shape in tensors
        ]
        array = (support.Operand * len(operands))(*operands)
        _check(self._host.run(self._handle, array, input_count, len(array) - input_count, workspace, stream))


def _check(problem: bytes | None) -> None:
    if problem is not None:
        raise PluginError(problem.decode(errors="replace"))
