"""A worker process: it runs the calls that arrive on its input, and ends when that closes.

It is started with `python -m`, so the user's script is never imported again. Its argument is its own folder
for temporary files, which it removes if its parent is gone.
"""

from __future__ import annotations

import os
import pickle
import queue
import shutil
import signal
import sys
import threading
from typing import BinaryIO

from tensorkiln.errors import OutOfMemoryError


def main() -> None:
    # Ctrl-C is the parent's to handle. Whatever compilers print must stay out of the replies.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    calls, replies = os.fdopen(os.dup(sys.stdin.fileno()), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # On Windows, a library that looks at standard input as it loads would wait for the thread that is reading it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    _crash_quietly()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, requests), daemon=True).start()
    while True:
        try:
            function, arguments = pickle.loads(requests.get())
            reply = ("done", function(*arguments))
        except (OutOfMemoryError, MemoryError) as error:
            reply = ("no room", str(error))
        except Exception as error:
            reply = ("failed", _summary(error))
        pickle.dump(reply, replies)
        replies.flush()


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
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        os._exit(0)


def _summary(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return lines[-1][:300] if lines else type(error).__name__


if __name__ == "__main__":
    main()
