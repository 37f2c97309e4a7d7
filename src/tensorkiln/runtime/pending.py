"""A run that has been submitted, and whose outputs are fetched when they are asked for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from tensorkiln.errors import Error

_Finish = Callable[[], dict[str, Any]]


class PendingRun:
    """A run that `Context.submit` has started."""

    def __init__(self, finish: _Finish) -> None:
        self._state: _Finish | dict[str, Any] | Error = finish
        self._lock = threading.Lock()

    def result(self) -> dict[str, Any]:
        """Wait for this run alone, and return its outputs by name. Any thread may call it, at any later time.

        Raises InputError if this run's data failed a check.
        """
        if isinstance(outcome := self._outcome(), Error):
            raise outcome
        return outcome

    def _outcome(self) -> dict[str, Any] | Error:
        with self._lock:
            if callable(self._state):
                try:
                    self._state = self._state()
                except Error as error:
                    self._state = error
            return self._state
