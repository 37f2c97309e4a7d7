"""Which library files this process has loaded."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path


def loaded(pattern: str) -> tuple[str, ...]:
    """The paths of those whose names start with that regular expression."""
    return tuple(sorted({path for path in _paths() if re.match(pattern, Path(path).name, re.IGNORECASE)}))


if sys.platform == "win32":

    def _paths() -> list[str]:
        kernel32 = ctypes.WinDLL("kernel32")
        kernel32.GetCurrentProcess.restype = ctypes.c_void_p
        process = ctypes.c_void_p(kernel32.GetCurrentProcess())
        modules, name = (ctypes.c_void_p * 4096)(), ctypes.create_unicode_buffer(1 << 15)
        kernel32.K32EnumProcessModules(process, modules, ctypes.sizeof(modules), ctypes.byref(ctypes.c_uint32()))
        handles = map(ctypes.c_void_p, filter(None, modules))
        return [name.value for handle in handles if kernel32.GetModuleFileNameW(handle, name, len(name))]

else:

    def _paths() -> list[str]:
        with contextlib.suppress(OSError):
            rows = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines())
            return [os.fsdecode(path) for row in rows for path in row[5:]]
        return []
