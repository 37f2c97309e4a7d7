"""Source, machine code and what turns one into the other. It imports little, so that compiling workers start soon."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import Protocol


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:40]


@dataclass(frozen=True)
class Source:
    """The text of one function, with all that its compiler needs to know."""

    text: str
    options: tuple[tuple[str, int], ...] = ()

    @functools.cached_property
    def key(self) -> str:
        return digest(self.text, self.options)


@dataclass(frozen=True)
class Binary:
    code: bytes
    threads: int = 1
    shared_bytes: int = 0


class Toolchain(Protocol):
    """It is sent to worker processes, so it must pickle."""

    def compile(self, source: Source) -> Binary:
        """Raises, or even aborts, if the source can't be made to run on the target."""
