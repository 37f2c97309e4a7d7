"""Running calls in worker processes that may hang or crash, with a deadline for each."""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import BuildError


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    deadline_s: float


@dataclass(frozen=True)
class Failure:
    reason: str
    lasting: bool = True
    """Whether it would happen again, unlike a lack of memory."""


class _Worker:
    def __init__(self, replies: queue.SimpleQueue[tuple[_Worker, Any]]) -> None:
        # Anything that the worker leaves in temporary files goes with it, even if it is killed.
        self._folder = tempfile.TemporaryDirectory(prefix="tensorkiln-", ignore_cleanup_errors=True)
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),  # noqa: PTH100
            "OPENBLAS_NUM_THREADS": "1",
            "TMPDIR": self._folder.name,
        }
        environment.pop("TRITON_INTERPRET", None)
        command = [sys.executable, "-P", "-m", "tensorkiln.tuning.worker"]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._printed, env=environment
            )
        except OSError as error:
            raise BuildError(f"Can't start a compiler process with {sys.executable!r}: {error}.") from None
        self._reader = threading.Thread(target=self._read, args=(replies,), daemon=True)
        self._reader.start()

    def send(self, job: Job) -> None:
        assert self._process.stdin is not None
        # Wrapped twice, so that a request that can't be unpickled fails alone.
        request = pickle.dumps((job.function, job.arguments))
        with contextlib.suppress(OSError):  # The reader reports a worker that has died.
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

    def _read(self, replies: queue.SimpleQueue[tuple[_Worker, Any]]) -> None:
        assert self._process.stdout is not None
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                replies.put((self, pickle.load(self._process.stdout)))
        replies.put((self, None))

    def cause_of_death(self) -> Failure:
        code = self._process.wait()
        self._printed.seek(max(self._printed.seek(0, os.SEEK_END) - 2000, 0))
        last_words = self._printed.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        # SIGKILL comes from outside, as when the system is out of memory.
        return Failure(": ".join([f"it crashed its worker ({how})", *last_words]), lasting=code != -9)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._reader.join()
        for stream in (self._process.stdin, self._process.stdout, self._printed):
            with contextlib.suppress(OSError):
                assert stream is not None
                stream.close()
        self._folder.cleanup()


class Pool:
    """Workers start when they are needed. With `fragile`, one is replaced after any failure, not only a fatal one."""

    def __init__(self, size: int, *, fragile: bool = False) -> None:
        self._size = size
        self._fragile = fragile
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, tuple[int, float]] = {}
        self._replies: queue.SimpleQueue[tuple[_Worker, Any]] = queue.SimpleQueue()

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
        """Each job's place and its result or Failure, as they finish."""
        waiting = collections.deque(enumerate(jobs))
        while waiting or self._busy:
            while waiting and len(self._busy) < self._size:
                place, job = waiting.popleft()
                worker = self._idle.pop() if self._idle else _Worker(self._replies)
                self._busy[worker] = (place, time.monotonic() + job.deadline_s)
                worker.send(job)
            worker = min(self._busy, key=lambda busy: self._busy[busy][1])
            try:
                worker, reply = self._replies.get(timeout=max(self._busy[worker][1] - time.monotonic(), 0))
            except queue.Empty:
                reply = ("late", None)
            if worker in self._busy:
                place = self._busy[worker][0]
                yield place, self._settle(worker, reply, jobs[place])
            elif worker in self._idle:
                self._idle.remove(worker)
                worker.stop()

    def _settle(self, worker: _Worker, reply: tuple[str, Any] | None, job: Job) -> Any:
        status, result = reply or ("dead", None)
        if status == "dead":
            result = worker.cause_of_death()
        elif status == "late":
            result = Failure(f"it did not finish in {job.deadline_s:.0f} s")
        elif status in ("failed", "no room"):
            result = Failure(str(result), lasting=status == "failed")
        if status in ("late", "dead") or (status != "done" and self._fragile):
            worker.stop()
        else:
            self._idle.append(worker)
        del self._busy[worker]
        return result

    def close(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.stop()
        self._idle.clear()
        self._busy.clear()
