"""A worker process: it runs the calls that arrive on its input, and ends when that closes.

It is started with `python -m`, so the user's script is never imported again.
"""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from typing import BinaryIO

from tensorkiln.errors import OutOfMemoryError
from tensorkiln.tuning.garbage import collecting_seldom

_GROUP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
"""A terminal or a supervisor sends these to every process of a build. They are the parent's to handle."""


def main() -> None:
    for number in _GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Whatever compilers print must stay out of the replies.
    calls, replies = os.fdopen(os.dup(sys.stdin.fileno()), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # On Windows, a library that looks at standard input as it loads would wait for the thread that is reading it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    _crash_quietly()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, requests), daemon=True).start()
    with collecting_seldom():
        while request := requests.get():
            pickle.dump(_reply(request), replies)
            replies.flush()


def _reply(request: bytes) -> tuple[str, object]:
    try:
        function, arguments = pickle.loads(request)
        return "done", function(*arguments)
    except Exception as error:
        return "transient" if _is_transient(error) else "failed", _summary(error)


def _crash_quietly() -> None:
    """With no core file, and no dialogue box to wait for."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _listen(stream: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    """On a thread of its own, so that the worker dies with its parent even while a kernel hangs."""
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(0)


def _is_transient(error: BaseException | None) -> bool:
    """Whether it may not happen again, and so must not be cached. ptxas fails on a full disk as it does on bad code."""
    kinds = (OutOfMemoryError, MemoryError, OSError, subprocess.CalledProcessError)
    return error is not None and (isinstance(error, kinds) or _is_transient(error.__cause__ or error.__context__))


def _summary(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return lines[-1][:300] if lines else type(error).__name__


if __name__ == "__main__":
    main()
