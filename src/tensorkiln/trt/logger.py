"""TensorRT's loggers, and passing our own log to them."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Self

from tensorkiln.interfaces import Interface, using
from tensorkiln.text import printable_lines
from tensorkiln.trt.enums import ErrorCodeTRT
from tensorkiln.trt.enums import Severity as _Severity

_SEVERITIES = ((logging.ERROR, _Severity.ERROR), (logging.WARNING, _Severity.WARNING), (logging.INFO, _Severity.INFO))


class ILogger:
    """Subclass it and define `log`."""

    Severity = _Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = _Severity

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def log(self, severity: _Severity, msg: str) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define log(severity, msg).")


class Logger(ILogger):
    def __init__(self, min_severity: _Severity = _Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: _Severity, msg: str) -> None:
        if int(severity) <= int(self.min_severity):
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # It may lack letters that a name has.
            text = printable_lines(str(msg)).encode(encoding, "backslashreplace").decode(encoding)
            sys.stdout.write(f"{time_mark()} [TRT] {severity_mark(severity)} {text}\n")
            sys.stdout.flush()


class IErrorRecorder:
    """Subclass it. Only `report_error` is ever called."""

    MAX_DESC_LENGTH = 127

    def report_error(self, val: ErrorCodeTRT, desc: str) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must define report_error(val, desc).")


class RecordingLogger(ILogger):
    """Errors go to the recorder, and all else to the logger. What is made with it so inherits the recorder."""

    def __init__(self, logger: ILogger, recorder: IErrorRecorder) -> None:
        self.logger, self.recorder = logger, recorder

    def log(self, severity: _Severity, msg: str) -> None:
        if severity <= _Severity.ERROR:
            self.recorder.report_error(ErrorCodeTRT.UNSPECIFIED_ERROR, msg)
        else:
            self.logger.log(severity, msg)


def time_mark() -> str:
    return time.strftime("[%m/%d/%Y-%H:%M:%S]")


def severity_mark(severity: _Severity) -> str:
    return f"[{'FEWIV'[int(severity)]}]"


def tell(logger: ILogger, severity: _Severity, message: str) -> None:
    try:
        logger.log(severity, message)
    except Exception:
        traceback.print_exc()


_listener: contextvars.ContextVar[ILogger | None] = contextvars.ContextVar("listener", default=None)


class _Forwarder(logging.Handler):
    """While any thread listens, it takes all of our records, and passes the other threads' on as before."""

    def __init__(self) -> None:
        super().__init__()
        self._log, self._guard, self._users = logging.getLogger("tensorkiln"), threading.Lock(), 0
        self._before = (logging.NOTSET, logging.WARNING, True)

    def __enter__(self) -> None:
        with self._guard:
            if not self._users:
                self._before = (self._log.level, self._log.getEffectiveLevel(), self._log.propagate)
                self._log.addHandler(self)
                self._log.setLevel(logging.DEBUG)
                self._log.propagate = False
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._guard:
            self._users -= 1
            if not self._users:
                self._log.removeHandler(self)
                self._log.setLevel(self._before[0])
                self._log.propagate = self._before[2]

    def emit(self, record: logging.LogRecord) -> None:
        if (logger := _listener.get()) is not None:
            severity = next((own for level, own in _SEVERITIES if record.levelno >= level), _Severity.VERBOSE)
            tell(logger, severity, record.getMessage())
        elif self._before[2] and record.levelno >= self._before[1]:
            logging.getLogger().handle(record)


_forwarder = _Forwarder()


@contextlib.contextmanager
def listening(logger: ILogger) -> Iterator[None]:
    """Inside, what this thread logs goes to `logger`, and advice is for TensorRT's API."""
    token = _listener.set(logger)
    try:
        with _forwarder, using(Interface.TENSORRT):
            yield
    finally:
        _listener.reset(token)
