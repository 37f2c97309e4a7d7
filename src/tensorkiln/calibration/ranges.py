"""What calibration finds out about tensors, and the cache that keeps it. The format is in docs/engine-format.md."""

from __future__ import annotations

import base64
import codecs
import dataclasses
import math
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.calibration.methods import Method
from tensorkiln.calibration.statistics import EDGES, ZERO_BINS, Statistics
from tensorkiln.dtypes import Array

_HIGHEST_CODE = 127
_HEADER = re.compile(r"TRT-[0-9]+-\w+")
_OWN = "tensorkiln-1"
_MODEL, _CHANNELS = re.compile(rf"{_OWN} model (\w+)"), re.compile(rf"{_OWN} axis ([0-9]+) (\S*) (.*)")


@dataclass(frozen=True)
class Range:
    """Of one tensor. Its scale is infinite if the tensor has infinities."""

    scale: float
    """TensorRT's: the magnitude that it is clipped at, over 127, as a float32."""
    channels: Mapping[int, Array] = field(default_factory=dict)
    """By the channels' axis, four rows of float32: each channel's least, most, mean and standard deviation."""
    ends: tuple[float, float] | None = None
    """Where they are set by hand."""

    @property
    def limit(self) -> float:
        return self.scale * _HIGHEST_CODE

    @staticmethod
    def reaching(limit: float) -> Range:
        return Range(float(np.float32(limit / _HIGHEST_CODE)))

    @staticmethod
    def measured(seen: Mapping[tuple[int, int], Statistics], method: Method) -> Range:
        """By axis and number of channels. An axis whose number differs between profiles gets no rows."""
        if not all(np.isfinite(statistics.squares).all() for statistics in seen.values()):
            return Range(math.inf)
        axes = [axis for axis, _ in seen]
        rows = {
            axis: np.array([own.least, own.most, *own.moments()], np.float32)
            for (axis, _), own in seen.items()
            if axes.count(axis) == 1
        }
        limit = max(method(own) if own.largest >= EDGES[ZERO_BINS] else 0 for own in seen.values())
        return dataclasses.replace(Range.reaching(limit), channels=rows)


@dataclass(frozen=True)
class Cache:
    ranges: Mapping[str, Range]
    """By `spelled` name."""
    model: str | None = None
    """A digest of the weights that were calibrated. TensorRT's own caches have none."""


def spelled(name: str) -> str:
    """A tensor's name on one line."""
    return name.replace("\n", "\\n").replace("\r", "\\r").strip()


def encode(cache: Cache, *, minmax: bool) -> bytes:
    """What TensorRT has no place for goes in the names of tensors that don't exist, which it passes over."""
    entries = [(name, own.scale) for name, own in cache.ranges.items()]
    entries += [(f"{_OWN} model {cache.model}", 1.0)] * (cache.model is not None)
    entries += [
        (f"{_OWN} axis {axis} {base64.b64encode(rows.astype('<f4').tobytes()).decode()} {name}", 1.0)
        for name, own in cache.ranges.items()
        for axis, rows in own.channels.items()
    ]
    header = f"TRT-100300-{'MinMaxCalibration' if minmax else 'EntropyCalibration2'}\n"
    return (header + "".join(f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in entries)).encode()


def decode(contents: bytes) -> Cache:
    """Raises ValueError, with a phrase, for what is not a whole cache."""
    is_wide = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = contents.decode("utf-16" if is_wide else "utf-8-sig", "replace").rstrip("\0\x1a")
    lines = [(number, line.strip()) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    if not lines or not _HEADER.fullmatch(lines[0][1]):
        raise ValueError("it does not start with a line like TRT-100300-EntropyCalibration2")
    scales: dict[str, float] = {}
    channels: dict[str, dict[int, Array]] = {}
    model = None
    for name, scale in _entries(lines[1:]):
        if found := _MODEL.fullmatch(name):
            model = found[1]
        elif found := _CHANNELS.fullmatch(name):
            channels.setdefault(found[3], {})[int(found[1])] = _rows(found[2], found[3])
        else:
            scales[name] = scale
    return Cache({name: Range(scale, channels.get(name, {})) for name, scale in scales.items()}, model)


def _entries(lines: Iterable[tuple[int, str]]) -> Iterable[tuple[str, float]]:
    for number, line in lines:
        # TensorRT drops leading zeros, but no real scale is so small that it has more than one.
        if not (found := re.fullmatch(r"(.*):\s*(?:0[xX])?([0-9a-fA-F]{7,8}|0+)", line)):
            raise ValueError(f"line {number} is not like 'tensor: 3c010a14'")
        (scale,) = struct.unpack(">f", int(found[2], 16).to_bytes(4))
        if not scale >= 0:
            raise ValueError(f"line {number} has the scale {scale}")
        yield found[1].strip(), scale


def _rows(text: str, name: str) -> Array:
    try:
        rows = np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(4, -1)
        if np.isfinite(rows).all():
            least, most, mean, deviation = rows.astype(np.float64)
            if (np.maximum(np.abs(mean), np.abs(deviation)) <= 2 * np.maximum(-least, most)).all():
                return rows
    except ValueError:
        pass
    raise ValueError(f"its statistics of {name!r} are damaged")
