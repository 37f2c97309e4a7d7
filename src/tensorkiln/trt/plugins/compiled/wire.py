"""The wire format of what C++ and Python say to each other. `cpp/include/tensorkiln/value.hpp` mirrors it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

_INTEGER, _DOUBLE = struct.Struct("<q"), struct.Struct("<d")
_PLAIN = {b"n": None, b"t": True, b"f": False}


@dataclass(frozen=True)
class Record:
    kind: str
    items: list[Any]


class Foreign:
    """`call(method, *arguments)` is answered by the C++ object, which is released once `call` is dropped."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call


def write(stream: BinaryIO, message: list[Any], simplify: Callable[[Any], Any]) -> None:
    """`simplify` turns an object of any other type into a value. Nothing is written if it raises."""
    pieces = list(_pieces(message, simplify))
    stream.write(_INTEGER.pack(sum(map(len, pieces))))
    stream.writelines(pieces)
    stream.flush()


def _pieces(value: Any, simplify: Callable[[Any], Any]) -> Iterator[bytes]:
    if value is None or isinstance(value, bool):
        yield next(tag for tag, own in _PLAIN.items() if own is value)
    elif isinstance(value, int):
        yield b"i" + _INTEGER.pack(min(value, 2**63 - 1))
    elif isinstance(value, float):
        yield b"d" + _DOUBLE.pack(value)
    elif isinstance(value, str | bytes):
        tag, data = (b"s", value.encode(errors="replace")) if isinstance(value, str) else (b"y", value)
        yield from (tag + _INTEGER.pack(len(data)), data)
    elif isinstance(value, Record | list | tuple):
        items = value.items if isinstance(value, Record) else value
        yield b"r" + _INTEGER.pack(len(value.kind)) + value.kind.encode() if isinstance(value, Record) else b"l"
        yield _INTEGER.pack(len(items))
        for item in items:
            yield from _pieces(item, simplify)
    else:
        yield from _pieces(simplify(value), simplify)


def read(stream: BinaryIO) -> list[Any]:
    """Raises EOFError once the other end has gone."""

    def take(count: int) -> bytes:
        if len(data := stream.read(count)) < count:
            raise EOFError
        return data

    def integer() -> int:
        return int(_INTEGER.unpack(take(_INTEGER.size))[0])

    def value() -> Any:
        match tag := take(1):
            case b"i":
                return integer()
            case b"d":
                return _DOUBLE.unpack(take(_DOUBLE.size))[0]
            case b"s":
                return take(integer()).decode(errors="replace")
            case b"y":
                return take(integer())
            case b"l":
                return [value() for _ in range(integer())]
            case b"r":
                return Record(take(integer()).decode(), [value() for _ in range(integer())])
        return _PLAIN[tag]

    integer()
    return list(value())
