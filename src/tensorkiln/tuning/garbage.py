"""Running Python's garbage collector less often. At its default it takes a fifth of the time to generate code."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_PER_COLLECTION = 50_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """The setting is the whole process's, so of two threads that overlap, only the first changes and restores it."""
    before = gc.get_threshold()[0]
    if not 0 < before < _ALLOCATIONS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(before)
