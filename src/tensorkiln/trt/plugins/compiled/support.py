"""The plugin functions of `cpp/include/tensorkiln/support.h`, through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p

_SIGNATURES = {
    "tk_last_error": (c_char_p,),
    "tk_trt_creators": (c_int32, c_void_p, c_int32),
    "tk_trt_remove_creator": (c_int32, c_void_p),
    "tk_trt_find_host": (c_void_p, c_void_p),
    "tk_trt_add_library": (c_int32, c_char_p, c_void_p),
    "tk_trt_remove_library": (None, c_void_p),
}

Reply = CFUNCTYPE(None, c_void_p, c_size_t)


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("type", c_char_p), ("data", c_char_p), ("size", c_size_t))


class Recipe(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("layer", "name", "version", "name_space", "state")),
        ("state_size", c_size_t),
        ("fields", POINTER(Field)),
        ("field_count", c_int32),
        ("tactic", c_int32),
    )


class Operand(ctypes.Structure):
    _fields_ = (("address", c_void_p), ("dtype", c_char_p), ("rank", c_int32), ("shape", POINTER(c_int64)))


class Host(ctypes.Structure):
    _fields_ = (
        ("load", CFUNCTYPE(c_char_p, POINTER(Recipe), POINTER(c_void_p))),
        ("copy", CFUNCTYPE(c_char_p, c_void_p, POINTER(c_void_p))),
        ("run", CFUNCTYPE(c_char_p, c_void_p, POINTER(Operand), c_int32, c_int32, c_void_p, c_void_p)),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("answer", CFUNCTYPE(None, c_char_p, c_size_t, Reply)),
    )


_found: list[ctypes.CDLL] = []


def library() -> ctypes.CDLL | None:
    """tensorkiln's C++ library, once a library of plugins has brought this release of it into the process."""
    if not _found:
        with contextlib.suppress(OSError, AttributeError):
            found = _loaded()
            for name, (result, *arguments) in _SIGNATURES.items():
                function = getattr(found, name)
                function.restype, function.argtypes = result, arguments
            _found.append(found)
    return next(iter(_found), None)


def _loaded() -> ctypes.CDLL:
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = c_void_p
        if not (handle := find("tensorkiln.dll")):
            raise OSError
        return ctypes.CDLL("tensorkiln.dll", handle=handle)
    return ctypes.CDLL("libtensorkiln.so.1", os.RTLD_NOLOAD)
