"""Calling functions in other processes, and sharing one device among them."""

import contextlib
import faulthandler
import fcntl
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
_DEADLINE_S = 1200


class Process:
    """A context manager for a new Python, which looks for packages in `first_path` before anywhere else."""

    def __init__(self, first_path: Path | None = None) -> None:
        paths = filter(None, (first_path, _ROOT, os.environ.get("PYTHONPATH")))
        self._line, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._line.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises ChildProcessError if the function raises, or the process dies."""
        try:
            self._line.send((function, arguments))
            failure, result = self._line.recv()
        except (EOFError, ConnectionError):
            failure = f"its process died, with exit code {self._process.wait()}"
        if failure:
            raise ChildProcessError(failure)
        return result


def reason(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


@contextlib.contextmanager
def deadline() -> Iterator[None]:
    """Ends a process that hangs."""
    faulthandler.dump_traceback_later(_DEADLINE_S, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def turn(lock: Path, *, alone: bool = False) -> Iterator[None]:
    """Any number of processes work at once, unless one is `alone`."""
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        with deadline():
            yield


def _serve(line: Connection) -> None:
    while True:
        request = line.recv_bytes()
        try:
            function, arguments = pickle.loads(request)
            reply = None, function(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = reason(error), None
        line.send(reply)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
