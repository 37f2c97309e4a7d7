"""Parsers for the values of trtexec's flags. Each raises ValueError for a malformed value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from tensorkiln.config import BoundOrRange
from tensorkiln.errors import InputError
from tensorkiln.trt.enums import Enum, MemoryPoolType, ProfilingVerbosity, TacticSource, TensorFormat, mask_of
from tensorkiln.trt.values import DataType

T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...]

TYPES = {
    "fp32": DataType.FLOAT,
    "fp16": DataType.HALF,
    "bf16": DataType.BF16,
    "fp8": DataType.FP8,
    "int8": DataType.INT8,
    "uint8": DataType.UINT8,
    "int32": DataType.INT32,
    "int64": DataType.INT64,
    "bool": DataType.BOOL,
}
TYPE_NAMES = {data_type: name for name, data_type in TYPES.items()}

_POOLS = {
    "workspace": MemoryPoolType.WORKSPACE,
    "dlaSRAM": MemoryPoolType.DLA_MANAGED_SRAM,
    "dlaLocalDRAM": MemoryPoolType.DLA_LOCAL_DRAM,
    "dlaGlobalDRAM": MemoryPoolType.DLA_GLOBAL_DRAM,
    "tacticSharedMem": MemoryPoolType.TACTIC_SHARED_MEMORY,
}
_VERBOSITIES = {
    **ProfilingVerbosity.__members__,
    "default": ProfilingVerbosity.LAYER_NAMES_ONLY,
    "verbose": ProfilingVerbosity.DETAILED,
}
_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


@dataclass(frozen=True)
class Syntax(Generic[T]):
    form: str
    """As the help and the messages show it."""
    parse: Callable[[str], T]


def _match(pattern: str, text: str) -> re.Match[str]:
    if (found := re.fullmatch(pattern, text)) is None:
        raise ValueError
    return found


def _within(number: float, least: float, most: float = 1e15) -> float:
    if not least <= number <= most:
        raise ValueError
    return number


def _one_of(choices: Mapping[str, T], text: str) -> T:
    for name, choice in choices.items():
        if name.lower() == text.lower():
            return choice
    raise ValueError


def choice(choices: Mapping[str, T]) -> Syntax[T]:
    return Syntax("|".join(choices), lambda text: _one_of(choices, text))


def _list(parse: Callable[[str], T], separator: str = ",") -> Callable[[str], list[T]]:
    return lambda text: [parse(part) for part in text.rstrip(separator).split(separator)]


def _by_name(parse: Callable[[str], T]) -> Callable[[str], dict[str, T]]:
    """A name may be in single quotes, and may hold colons. Only a path has one after it, following a drive."""

    def pair(text: str) -> tuple[str, T]:
        name, value = _match(r"('.+'|.+?):((?:[A-Za-z]:[\\/])?[^:]+)", text).groups()
        return name.removeprefix("'").removesuffix("'"), parse(value)

    return lambda text: dict(_list(pair)(text))


def _switch(text: str) -> bool:
    return bool(_match("(?i)|1|true", text))


def _shape(text: str) -> Shape:
    return () if text == "scalar" else tuple(int(_match(r"-?[0-9]{1,18}", size)[0]) for size in re.split("[xX]", text))


def _bound(text: str) -> list[tuple[str, BoundOrRange]]:
    """As `tensorkiln build` takes it, since colons part its min, opt and max."""
    name, rows = _match(r"(?s)(.+)=([^:=]+|[^:=]+:[^:=]+:[^:=]+)", text).groups()
    return [(name, list(map(_shape, rows.split(":"))) if ":" in rows else _shape(rows))]


def _size_bytes(text: str) -> int:
    number, unit = _match(r"([0-9]{1,15}(?:\.[0-9]*)?)(B|[KMG]|)(?:I?B)?", text.upper()).groups()
    return int(float(number) * _UNITS[unit or "M"])


def _pools(text: str) -> dict[MemoryPoolType, int]:
    return {_one_of(_POOLS, name): size for name, size in _by_name(_size_bytes)(text).items()}


class Format(NamedTuple):
    dtype: DataType | None
    layouts: int
    """A mask of those allowed."""


def _format(text: str) -> Format:
    """Version 11 gives no type."""
    name, layouts = _match(r"(?:(\w+):)?([\w+]+)", text).groups()
    known = {"chw": TensorFormat.LINEAR} | {own.name.lower(): own for own in TensorFormat if int(own)}
    return Format(_one_of(TYPES, name) if name else None, mask_of(_one_of(known, own) for own in layouts.split("+")))


def _source(text: str) -> tuple[Enum, bool]:
    sign, name = _match(r"([-+])(\w+)", text).groups()
    return _one_of(TacticSource.__members__, name), sign == "+"


def _whole(least: int) -> Syntax[int]:
    return Syntax(f"{least}|{least + 1}|...", lambda text: int(_within(int(_match(r"-?[0-9]+", text)[0]), least)))


_TYPE = choice(TYPES)

SWITCH = Syntax("", _switch)
FILE = Syntax("FILE", lambda text: _match(r"(?s).+", text)[0])
FILES = Syntax("FILE,...", _list(FILE.parse))
NAMES = Syntax("NAME,...", _list(FILE.parse))
INDEX, COUNT = _whole(0), _whole(1)
MILLISECONDS = Syntax("MILLISECONDS", lambda text: _within(float(text), 0, 1e12))
SECONDS = Syntax("SECONDS", lambda text: math.inf if text == "-1" else _within(float(text), 0))
PERCENTS = Syntax("90,95,99", _list(lambda text: _within(float(text), 0, 100)))
MEBIBYTES = Syntax("MiB", _size_bytes)
POOLS = Syntax("workspace:512[B|K|M|G],...", _pools)
SHAPES = Syntax("NAME:1x3x224x224,...", _by_name(_shape))
BOUND = Syntax("NAME=MAX|NAME=MIN:OPT:MAX", _bound)
INPUTS = Syntax("NAME:FILE,...", _by_name(str))
FORMATS = Syntax("[fp16:]chw[+hwc8],...", _list(_format))
PRECISIONS = Syntax("LAYER:fp32,...", _by_name(_TYPE.parse))
OUTPUT_TYPES = Syntax("LAYER:fp32[+fp16],...", _by_name(_list(_TYPE.parse, "+")))
SOURCES = Syntax("-CUBLAS_LT,+CUDNN,...", _list(_source))
VERBOSITY = Syntax("layer_names_only|detailed|none", lambda text: _one_of(_VERBOSITIES, text))


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def matches(pattern: str, name: str) -> bool:
    """Only * is special, as names often have brackets."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL) is not None


def look_up(given: Mapping[str, T], name: str) -> T | None:
    """What is given for the name itself, or else for the longest pattern that matches it."""
    patterns = [name] if name in given else [pattern for pattern in given if matches(pattern, name)]
    return given[max(patterns, key=len)] if patterns else None


def for_inputs(flag: str, given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """With the patterns spelled out. Raises InputError for one that matches no input."""
    for pattern in given:
        if not any(matches(pattern, name) for name in names):
            raise InputError(f"--{flag} names {pattern!r}, but the inputs are {', '.join(map(repr, names))}.")
    return {name: found for name in names if (found := look_up(given, name)) is not None}
