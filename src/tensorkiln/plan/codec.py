"""Frozen dataclasses to JSON values and back, checking every field against its annotation.

A field that has a default may be absent.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def encode(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {field.name: encode(getattr(item, field.name)) for field in dataclasses.fields(item)}
    if isinstance(item, tuple):
        return [encode(element) for element in item]
    return item.value if isinstance(item, enum.Enum) else item


def decode(kind: type[T], data: Any) -> T:
    """Raises ValueError if `data` does not have the form of `kind`."""
    result: T = _decoder(typing.cast("Any", kind))(data)
    return result


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        element = _decoder(arguments[0])
        return lambda data: tuple(map(element, _checked(data, list)))
    if origin is Literal:
        return functools.partial(_one_of, arguments)
    if origin in (types.UnionType, typing.Union):
        return functools.partial(_first_that_fits, [_decoder(option) for option in arguments])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
        needed = {field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING}
        return functools.partial(_record, kind, fields, needed)
    if issubclass(kind, enum.Enum):
        return lambda data: kind(_checked(data, str))
    return lambda data: _checked(data, kind)


def _checked(data: Any, kind: type) -> Any:
    if type(data) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(data).__name__}")
    return data


def _one_of(options: tuple[Any, ...], data: Any) -> Any:
    if data not in options:
        raise ValueError(f"expected one of {', '.join(options)}")
    return data


def _first_that_fits(decoders: list[Callable[[Any], Any]], data: Any) -> Any:
    complaints = []
    for decoder in decoders:
        try:
            return decoder(data)
        except ValueError as error:
            complaints.append(str(error))
    raise ValueError(", or ".join(complaints))


def _record(kind: type, fields: dict[str, Callable[[Any], Any]], needed: set[str], data: Any) -> Any:
    if not needed <= _checked(data, dict).keys() <= fields.keys():
        raise ValueError(f"a {kind.__name__} has the fields {', '.join(fields)}")
    return kind(**{name: fields[name](item) for name, item in data.items()})
