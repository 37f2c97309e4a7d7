"""Plugin libraries in this process. `cpp/include/tensorkiln/plugin_host.hpp` is the other end."""

from __future__ import annotations

import ctypes
import functools
import io
import os
import re
import weakref
from pathlib import Path
from typing import Any

from tensorkiln.errors import PluginError
from tensorkiln.trt.plugins.compiled import proxies, support, wire
from tensorkiln.trt.plugins.fields import PluginFieldType
from tensorkiln.trt.values import DataType

RECOMPILE = "Recompile it against tensorkiln's headers, and link it to tensorkiln"
_MADE = {**proxies.MADE, "DataType": DataType, "PluginFieldType": PluginFieldType}

_creators: dict[int, proxies.CompiledCreator] = {}
"""By address, so that each creator has one proxy."""


def is_library(path: str) -> bool:
    return bool(re.search(r"\.(so(\.\d+)*|dll)$", path, re.IGNORECASE))


def load(path: str) -> int:
    """Register a library's creators, and return its handle. A name that is no file is left to the system's search."""
    name = path
    try:
        if Path(path).is_file():
            name, contents = str(Path(path).absolute()), Path(path).read_bytes()
            if b"nvinfer" in contents and b"tk_trt_" not in contents:
                raise PluginError(f"{path!r} was built for NVIDIA's own runtime. {RECOMPILE}.")
        ctypes.CDLL(name)
    except OSError as error:
        raise PluginError(f"{path!r} can't be loaded: {error}.") from None
    if (library := support.library()) is None:
        raise PluginError(f"{path!r} has no plugins for this release of tensorkiln. {RECOMPILE}.")
    if library.tk_trt_add_library(os.fsencode(name), ctypes.byref(handle := ctypes.c_void_p())):
        raise PluginError(library.tk_last_error().decode(errors="replace"))
    return handle.value or 0


def deregister(handle: int) -> None:
    if library := support.library():
        library.tk_trt_remove_library(handle)


def creators() -> list[proxies.CompiledCreator]:
    """Those that libraries have registered, however they were loaded."""
    if (library := support.library()) is None:
        return []
    addresses = (ctypes.c_void_p * library.tk_trt_creators(None, 0))()
    library.tk_trt_creators(addresses, len(addresses))
    for address in set(_creators).difference(addresses):
        del _creators[address]
    for address in addresses:
        if address not in _creators and (host := _host_at(address)):
            _creators[address] = _ask(host, "creator", address)
    return list(_creators.values())


def host_of(creator: object) -> support.Host | None:
    """None for a creator that is not a library's."""
    return _host_at(_address_of(creator))


def deregister_creator(creator: object) -> bool:
    library = support.library()
    return bool(library and library.tk_trt_remove_creator(_address_of(creator)))


def _address_of(creator: object) -> int | None:
    return next((address for address, own in _creators.items() if own is creator), None)


def _host_at(creator: int | None) -> support.Host | None:
    library = support.library()
    address = library and library.tk_trt_find_host(creator)
    return support.Host.from_buffer_copy(support.Host.from_address(address)) if address else None


def _ask(host: support.Host, *message: Any) -> Any:
    request, replies = io.BytesIO(), []
    wire.write(request, list(message), int)
    receive = support.Reply(lambda address, size: replies.append(ctypes.string_at(address, size)))
    host.answer(request.getvalue(), request.tell(), receive)
    match wire.read(io.BytesIO(replies[0])):
        case ["raise", problem]:
            raise PluginError(problem)
        case ["return", value]:
            return _revived(host, value)
    return None


def _revived(host: support.Host, value: Any) -> Any:
    if not isinstance(value, wire.Record):
        return [_revived(host, item) for item in value] if isinstance(value, list) else value
    first, *rest = _revived(host, value.items)
    if value.kind not in proxies.PROXIES:
        return _MADE[value.kind](first, *rest)
    call = functools.partial(_ask, host, "call", first)
    weakref.finalize(call, _ask, host, "release", first).atexit = False
    return proxies.PROXIES[value.kind](call, *rest)
