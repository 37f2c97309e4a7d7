"""Machine code in this process's memory, mapped so that it can be run but not written."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import sys
import sysconfig
import weakref
from ctypes import c_int64, c_size_t, c_uint32, c_void_p

from tensorkiln.errors import DeviceError
from tensorkiln.plan.schema import WINDOWS_ENTRY

# The interpreter's own architecture, which under emulation is not the machine's.
IS_WINDOWS_X64 = sys.platform == "win32" and sysconfig.get_platform() == "win-amd64"

_SCHEDULER = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_void_p, c_void_p)


def _refusal(reason: str) -> DeviceError:
    return DeviceError(
        f"The system does not let this process run generated code ({reason}). "
        f"Allow that for {sys.executable} in its security policy."
    )


if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
    _READ_WRITE, _EXECUTE_READ = 0x04, 0x20
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.VirtualAlloc.restype = _kernel32.GetCurrentProcess.restype = c_void_p

    class Pages:
        def __init__(self, code: bytes) -> None:
            size = c_size_t(len(code))
            self.address: int = _kernel32.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)
            if not self.address:
                raise MemoryError
            start = c_void_p(self.address)
            # Not at exit, when other threads may still be running it.
            weakref.finalize(self, _kernel32.VirtualFree, start, c_size_t(0), _RELEASE).atexit = False
            ctypes.memmove(start, code, len(code))
            if not _kernel32.VirtualProtect(start, size, _EXECUTE_READ, ctypes.byref(c_uint32())):
                raise _refusal(ctypes.FormatError(ctypes.get_last_error()).rstrip("."))
            _kernel32.FlushInstructionCache(c_void_p(_kernel32.GetCurrentProcess()), start, size)

    def _give_way() -> int | None:
        return ctypes.cast(_kernel32.SwitchToThread, c_void_p).value

else:

    class Pages:
        def __init__(self, code: bytes) -> None:
            if platform.system() != "Linux":
                raise DeviceError(f"CPU engines run on Linux and Windows, not on {platform.system()}.")
            self._mapping = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
            self._mapping.write(code)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
            start, libc = c_void_p(self.address), ctypes.CDLL(None, use_errno=True)
            if libc.mprotect(start, c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
                raise _refusal(os.strerror(ctypes.get_errno()))
            if platform.machine() == "aarch64":
                # Its instruction cache does not see writes. Without libgcc, there is still the flush that Linux
                # does when a page first becomes executable.
                with contextlib.suppress(OSError):
                    ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, c_void_p(self.address + len(code)))

    def _give_way() -> int | None:
        return ctypes.cast(ctypes.CDLL(None).sched_yield, c_void_p).value


class Blob(Pages):
    """An engine's code, which starts with the scheduler."""

    def __init__(self, code: bytes) -> None:
        super().__init__(code)
        self.schedule = _SCHEDULER(self.address + (WINDOWS_ENTRY if IS_WINDOWS_X64 else 0))
        self.give_way = _give_way()
