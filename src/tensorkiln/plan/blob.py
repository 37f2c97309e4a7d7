"""The blob of an engine's weights. A large one is built in a temporary file, so that a build need not hold it."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from tensorkiln import files
from tensorkiln.dtypes import Array
from tensorkiln.errors import BuildError
from tensorkiln.plan.memory import aligned_bytes

_MOST_BYTES_IN_MEMORY = 128 << 20
_CHUNK_BYTES = 32 << 20


class BlobWriter:
    """A context manager. Threads may write at once, and what none writes is zero."""

    def __init__(self, size_bytes: int, *, may_spill: bool = True) -> None:
        self._size_bytes, self._lock = size_bytes, threading.Lock()
        self._is_spilled = may_spill and size_bytes > _MOST_BYTES_IN_MEMORY

    def __enter__(self) -> BlobWriter:
        if self._is_spilled:
            with self._explained():
                self._file = tempfile.TemporaryFile(prefix="tensorkiln-", buffering=0)
        else:
            self._blob = aligned_bytes(self._size_bytes)
            self._blob.fill(0)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_spilled:
            self._file.close()

    def write(self, offset: int, strips: Iterable[Array]) -> None:
        for strip in strips:
            if self._is_spilled:
                with self._lock, self._explained():
                    self._file.seek(offset)
                    rest = strip.data
                    while rest:
                        rest = rest[self._file.write(rest) :]
            else:
                self._blob[offset : offset + strip.size] = strip
            offset += strip.size

    def finish(self) -> Array:
        if not self._is_spilled:
            return self._blob
        with self._explained():
            self._file.truncate(self._size_bytes)
            return np.ndarray(self._size_bytes, np.uint8, mmap.mmap(self._file.fileno(), self._size_bytes))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BuildError(
                f"Can't write the engine's {self._size_bytes:,} bytes of weights to a temporary file: "
                f"{files.explain(error)}. Set TMPDIR to a folder with room for them."
            ) from None


def chunks(blob: Array, start: int = 0, count: int | None = None) -> Iterator[Array]:
    """Of some or all of it. Where it is in a file, each leaves this process's memory as the next is asked for."""
    stop = blob.size if count is None else start + count
    for first in range(start, stop, _CHUNK_BYTES):
        yield (chunk := blob[first : min(first + _CHUNK_BYTES, stop)])
        if isinstance(blob.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            blob.base.madvise(mmap.MADV_DONTNEED, first - first % mmap.PAGESIZE, chunk.size + first % mmap.PAGESIZE)


def in_memory(blob: Array) -> Array:
    """Kernels read anonymous memory faster, as it can have huge pages."""
    if not isinstance(blob.base, mmap.mmap):
        return blob
    copy = aligned_bytes(blob.size)
    for number, chunk in enumerate(chunks(blob)):
        copy[number * _CHUNK_BYTES :][: chunk.size] = chunk
    return copy
