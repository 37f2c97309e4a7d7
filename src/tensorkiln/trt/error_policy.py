"""TensorRT's error conventions: most calls log an error and return None or False, and few raise."""

from __future__ import annotations

import functools
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, Self, TypeVar

from tensorkiln.errors import Error
from tensorkiln.trt.enums import Severity
from tensorkiln.trt.logger import IErrorRecorder, ILogger, RecordingLogger, tell

T = TypeVar("T")
Failure = TypeVar("Failure")
Owner = TypeVar("Owner", bound="Logged")
Arguments = ParamSpec("Arguments")


class Scoped:
    """It may be used in a `with` statement, which frees nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Logged:
    def __init__(self, logger: ILogger) -> None:
        self._logger = expect(logger, ILogger, "The logger")

    @property
    def _own_logger(self) -> ILogger:
        return self._logger.logger if isinstance(self._logger, RecordingLogger) else self._logger

    @property
    def error_recorder(self) -> IErrorRecorder | None:
        return self._logger.recorder if isinstance(self._logger, RecordingLogger) else None

    @error_recorder.setter
    def error_recorder(self, recorder: IErrorRecorder | None) -> None:
        own = self._own_logger
        self._log_to(own if recorder is None else RecordingLogger(own, expect(recorder, IErrorRecorder, "A recorder")))

    def _log_to(self, logger: ILogger) -> None:
        self._logger = logger

    def _warn(self, message: str) -> None:
        tell(self._logger, Severity.WARNING, message)

    def _inform(self, message: str) -> None:
        tell(self._logger, Severity.INFO, message)

    def _complain(self, call: str, problem: object) -> None:
        tell(self._logger, Severity.ERROR, f"{type(self).__name__}.{call}: {problem}")


class Closed:
    """Only the public attributes that its class declares can be set, as programs probe for versions that way."""

    def __setattr__(self, name: str, value: object) -> None:
        declared = (own for kind in type(self).__mro__ for own in getattr(kind, "__annotations__", ()))
        is_ours = type(self).__module__.startswith("tensorkiln.")
        if is_ours and not (name.startswith("_") or hasattr(type(self), name) or name in declared):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r} in this version of the API.")
        super().__setattr__(name, value)


def absent(advice: str) -> Any:
    """In the place of what a version of the API lacks, as clients take it for a sign of the version."""

    def refuse(*_: object) -> NoReturn:
        raise AttributeError(advice)

    return property(refuse, refuse)


class Unused(Generic[T]):
    """An attribute that keeps what it is set to, and says that this has no effect."""

    def __init__(self, default: T, reason: str = "") -> None:
        self._default, self._reason = default, reason and f", as {reason}"

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Logged | None, _: type) -> T:
        value: T = vars(owner).get(self._name, self._default) if owner is not None else self._default
        return value

    def __set__(self, owner: Logged, value: T) -> None:
        if value != self._default:
            owner._warn(f"{type(owner).__name__}.{self._name} has no effect{self._reason}.")
        vars(owner)[self._name] = value


def reported(
    failure: Failure,
) -> Callable[[Callable[Concatenate[Owner, Arguments], T]], Callable[Concatenate[Owner, Arguments], T | Failure]]:
    """A decorator for methods: one of our errors is logged, and the call returns `failure`."""

    def decorate(
        method: Callable[Concatenate[Owner, Arguments], T],
    ) -> Callable[Concatenate[Owner, Arguments], T | Failure]:
        @functools.wraps(method)
        def call(self: Owner, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> T | Failure:
            try:
                return method(self, *arguments, **named)
            except Error as error:
                self._complain(method.__name__, error)
                return failure

        return call

    return decorate


def expect(value: Any, kind: type[T], subject: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{subject} must be of type {kind.__name__}, not {type(value).__name__}.")
    return value


def pick(items: Sequence[T], index: int, subject: str) -> T:
    if not 0 <= operator.index(index) < len(items):
        raise IndexError(f"There is no {subject} {index}: there are {len(items)}, numbered from 0.")
    return items[index]


def called_back(failure: Failure, callback: Callable[..., T], *arguments: Any) -> T | Failure:
    """What the user's callback returns. An exception from it is printed, and gives `failure`."""
    try:
        return callback(*arguments)
    except Exception:
        traceback.print_exc()
        return failure
