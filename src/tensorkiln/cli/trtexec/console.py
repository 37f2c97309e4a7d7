"""trtexec's log, which has warnings and errors on standard error and the rest on standard output."""

from __future__ import annotations

from typing import TypeVar

import click

from tensorkiln.errors import Error
from tensorkiln.text import printable, printable_lines
from tensorkiln.trt.enums import Severity
from tensorkiln.trt.logger import ILogger, severity_mark, time_mark

T = TypeVar("T")


class Console(ILogger):
    """What TensorRT's API logs is marked [TRT]."""

    def __init__(self) -> None:
        self.is_verbose = False

    def log(self, severity: Severity, msg: str) -> None:
        self._write(severity, msg, "[TRT] ")

    def info(self, *lines: str) -> None:
        """Scripts read these by line, so a name must not start one."""
        self._write(Severity.INFO, "\n".join(map(printable, lines)))

    def warn(self, text: str) -> None:
        self._write(Severity.WARNING, text)

    def error(self, text: str) -> None:
        self._write(Severity.ERROR, text)

    def no_effect(self, flag: str, reason: str) -> None:
        self.warn(f"--{flag} has no effect: {reason}.")

    def _write(self, severity: Severity, text: str, source: str = "") -> None:
        if severity is not Severity.VERBOSE or self.is_verbose:
            prefix = f"{time_mark()} {severity_mark(severity)} {source}"
            click.echo(prefix + printable_lines(text), err=int(severity) <= int(Severity.WARNING))


def required(result: T | None, failure: str) -> T:
    """For a call to TensorRT's API, which logs the cause of a failure and returns None or False."""
    if result is None or result is False:
        raise Error(f"{failure}, for the reason above.")
    return result
