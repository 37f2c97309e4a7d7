"""The RPC server for the C++ program's calls, and for callbacks into it.

Either side may send `[action, ...]`, and then answers the other's requests until `["return", value]` or
`["raise", message]` comes. So calls nest. `["release", number...]` gets no answer.

    C++ sends     ["get" | "set" | "call" | "refresh", scope, object, name, argument...]
    Python sends  ["call", object, name, argument...]

Each side numbers its own objects, and has its services at 0. A scope is the object, such as a network, that owns the
request's weights; to refresh it is to fetch those again.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO, cast

import numpy as np

from tensorkiln._version import __version__
from tensorkiln.cpp_bridge import foreign
from tensorkiln.cpp_bridge.dialect import ENUMERATIONS
from tensorkiln.cpp_bridge.services import Services
from tensorkiln.cpp_bridge.weights import Mirror
from tensorkiln.errors import Error, PluginError
from tensorkiln.trt.enums import Enum
from tensorkiln.trt.network import ILayer, LayerType
from tensorkiln.trt.network.layers import class_of
from tensorkiln.trt.plugins.compiled import proxies, wire
from tensorkiln.trt.plugins.compiled.wire import Record
from tensorkiln.trt.running.engine import ICudaEngine
from tensorkiln.trt.values import Dims

_FOREIGN: dict[str, Callable[..., wire.Foreign]] = {
    kind.__name__: kind
    for kind in (foreign.Logger, foreign.Calibrator, foreign.Selector, foreign.Monitor, foreign.CaffeFactory)
} | proxies.PROXIES
_MADE: dict[str, Callable[..., Any]] = {**proxies.MADE, "Path": os.fsdecode}


class _Gone(BaseException):
    """The program has ended. No handler of a callback's exceptions catches this."""


class _Caller:
    def __init__(self, server: Server, number: int) -> None:
        self._server, self.number = server, number

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self._server.ask(self.number, method, *arguments)


class Server:
    def __init__(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self._requests, self._replies = requests, replies
        self._objects: dict[int, Any] = {0: Services()}
        self._numbers: dict[Hashable, int] = {}
        self._fresh = itertools.count(1)
        self._mirrors: dict[int, Mirror] = collections.defaultdict(Mirror)
        self._dropped: collections.deque[int] = collections.deque()

    def ask(self, number: int, method: str, *arguments: Any) -> Any:
        self._send(["call", number, method, *arguments], 0)
        return self.serve()

    def serve(self) -> Any:
        """Until an answer comes."""
        while True:
            try:
                action, *rest = wire.read(self._requests)
            except (EOFError, OSError):
                raise _Gone from None
            if action == "return":
                return self._revived(rest[0], 0)
            if action == "raise":
                raise PluginError(rest[0])
            if action == "release":
                self._release(rest)
            else:
                self._answer(action, *rest)

    def _answer(self, action: str, scope: int, number: int, name: str, *given: Any) -> None:
        target: Any = self._objects.get(number)
        try:
            arguments, result = self._revived(list(given), scope), True
            if action == "call":
                result = getattr(target, name)(*arguments)
            elif action == "get":
                result = getattr(target, name)
            elif action == "set":
                setattr(target, name, *arguments)
            else:
                self._mirrors[scope].refresh(target, lambda *place: self.ask(0, "fetch", *place))
            self._send(["return", result], scope)
        except Exception as error:
            is_worded = isinstance(error, Error | ValueError | TypeError | IndexError | RuntimeError)
            self._send(["raise", f"{type(target).__name__}.{name}: {error if is_worded else repr(error)}"], scope)

    def _send(self, message: list[Any], scope: int) -> None:
        try:
            while self._dropped:
                wire.write(self._replies, ["release", self._dropped.popleft()], repr)
            wire.write(self._replies, message, lambda value: self._simplified(value, scope))
        except OSError:
            raise _Gone from None

    def _release(self, numbers: list[int]) -> None:
        for number in numbers:
            self._mirrors.pop(number, None)
            if number in self._objects:
                del self._numbers[_identity(self._objects.pop(number))]

    def _number(self, value: Any) -> int:
        if (key := _identity(value)) not in self._numbers:
            self._numbers[key] = next(self._fresh)
            self._objects[self._numbers[key]] = value
        return self._numbers[key]

    def _simplified(self, value: Any, scope: int) -> Any:
        match value:
            case Enum():
                return ENUMERATIONS[type(value).__name__][value.name].value
            case Dims():
                return list(value)
            case np.generic():
                return value.item()
            case np.ndarray():
                return self._mirrors[scope].give(value)
            case ICudaEngine():
                return value.serialize()
            case wire.Foreign(call=_Caller(number=number)):
                return Record("Foreign", [number])
            case ILayer() if type(value) is ILayer:
                value = class_of(value._layer.graph, cast("LayerType", value._layer.kind.type))(value._layer)
        return Record(type(value).__name__, [self._number(value)])

    def _revived(self, value: Any, scope: int) -> Any:
        if not isinstance(value, Record):
            return [self._revived(item, scope) for item in value] if isinstance(value, list) else value
        items = self._revived(value.items, scope)
        if value.kind == "Object":
            return self._objects[items[0]]
        if value.kind == "Weights":
            return self._mirrors[scope].take(*items)
        if value.kind in _FOREIGN:
            weakref.finalize(caller := _Caller(self, items[0]), self._dropped.append, items[0])
            return _FOREIGN[value.kind](caller, *items[1:])
        return (_MADE.get(value.kind) or ENUMERATIONS[value.kind])(*items)


def _identity(value: Any) -> Hashable:
    """A layer has many handles."""
    return id(value._layer if isinstance(value, ILayer) else value)


def main() -> None:
    """Standard input and output are the program's pipes. They move, so that nothing else reads or writes them."""
    logging.getLogger("tensorkiln").handlers.clear()  # The command's own would print all that the logger is told.
    sys.stdout.flush()
    nowhere = os.open(os.devnull, os.O_RDWR)  # First, to take the place of a standard error that is closed.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(nowhere, 0)
    os.dup2(nowhere if sys.stderr is None else 2, 1)
    with contextlib.suppress(_Gone, KeyboardInterrupt, OSError), requests, replies:
        replies.write(f"\ntensorkiln bridge {__version__}\n".encode())
        replies.flush()
        Server(requests, replies).serve()
