"""Where a case's process starts, so that the scheduler's own needs no torch."""

import sys

from .catalogue import Case, Settings
from .jobs import Turns


def measure(case: Case, settings: Settings, turns: Turns) -> None:
    sys.dont_write_bytecode &= sys.pycache_prefix is None
    from . import cases

    cases.measure(case, settings, turns)
