"""Compiled code and timings, kept on disk between builds.

Each entry is a file of its own, named by a digest of all that it depends on:

    code-1/KEY      a line of JSON, then the machine code
    timings-1/KEY   a line of JSON

and each starts with the SHA-256 of the rest, in hex, on a line. Entries appear by renaming and never change
meaning, so builds share the folder without locks. One that is missing or damaged only costs time.
"""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tensorkiln import files
from tensorkiln.backends.code import Binary
from tensorkiln.disk_cache import DiskCache
from tensorkiln.plan import codec

log = logging.getLogger(__name__)

T = TypeVar("T")
_CODE, _TIMINGS = "code-1", "timings-1"
LIMITS_BYTES = {_CODE: 4 << 30, _TIMINGS: 1 << 30}


@dataclass(frozen=True)
class Measurement:
    """How a tactic fared: its time, or else why it can't be used."""

    time_us: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class _Resources:
    threads: int
    shared_bytes: int


class TuningCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parts = {name: DiskCache(folder / name, limit) for name, limit in LIMITS_BYTES.items()}
        self._writable = True

    def binary(self, key: str) -> Binary | None:
        found = self._read(_CODE, key, _Resources)
        return found and Binary(found[1], found[0].threads, found[0].shared_bytes)

    def keep_binary(self, key: str, binary: Binary) -> None:
        self._write(_CODE, key, _Resources(binary.threads, binary.shared_bytes), binary.code)

    def measurement(self, key: str) -> Measurement | None:
        found = self._read(_TIMINGS, key, Measurement)
        return found and found[0]

    def keep_measurement(self, key: str, measurement: Measurement) -> None:
        self._write(_TIMINGS, key, measurement, b"")

    def _read(self, kind: str, key: str, header_type: type[T]) -> tuple[T, bytes] | None:
        try:
            with self._parts[kind].reading(key) as entry:
                checksum, rest = entry.read().split(b"\n", 1)
            header, payload = rest.split(b"\n", 1)
            return (codec.decode(header_type, json.loads(header)), payload) if checksum == _checksum(rest) else None
        except (OSError, ValueError):
            return None

    def _write(self, kind: str, key: str, header: object, payload: bytes) -> None:
        if not self._writable:
            return
        rest = json.dumps(codec.encode(header)).encode() + b"\n" + payload
        try:
            with self._parts[kind].adding(key) as path, files.replacing(path, durable=False) as stream:
                stream.write(_checksum(rest) + b"\n" + rest)
        except OSError as error:
            self._writable = False
            log.warning(
                "Can't write to the cache %r: %s. Builds stay slow until TENSORKILN_CACHE_DIR names another folder.",
                str(self._folder),
                files.explain(error),
            )


def _checksum(contents: bytes) -> bytes:
    return hashlib.sha256(contents).hexdigest().encode()
