"""The linker's input: each kernel's chosen tactic, compiled."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.base import Implementation
from tensorkiln.backends.code import Binary
from tensorkiln.plan.schema import Trial


@dataclass(frozen=True)
class Runnable:
    implementation: Implementation
    binaries: tuple[Binary, ...]
    """One for each invocation."""


@dataclass(frozen=True)
class Choice:
    tactic: str
    runnable: Runnable
    time_us: float | None
    tried: tuple[Trial, ...]
    at_min: Trial | None = None
    at_max: Trial | None = None


@dataclass(frozen=True)
class Tuned:
    choices: tuple[Choice, ...]
    """One for each call."""
    support: tuple[Binary, ...]
