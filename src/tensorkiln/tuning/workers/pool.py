"""A pool of worker processes for calls that may hang or crash, with a deadline for each call."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from tensorkiln import files
from tensorkiln.backends.cuda.toolchain.installation import without_triton_settings
from tensorkiln.errors import BuildError

# On Windows, Ctrl-C is noticed only between waits.
_WAIT_S = 0.2
_DYING_S = 5.0
_WINDOWS_CRASHES = {0xC0000005: "access violation", 0xC000001D: "illegal instruction", 0xC00000FD: "stack overflow"}
# Ended from outside, as when the system is out of memory.
_KILLED = (1, 0xC0000017, 0xC000012D) if sys.platform == "win32" else (-1, -2, -9, -15)


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    deadline_s: float
    """Only waits that time out count towards it."""


@dataclass(frozen=True)
class Failure:
    reason: str
    lasting: bool = True
    """Whether it would happen again, unlike a lack of memory."""


class _Worker:
    def __init__(self, folder: str) -> None:
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        environment = without_triton_settings(os.environ) | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),  # noqa: PTH100
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONIOENCODING": "utf-8",
            **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), folder),
        }
        command = [sys.executable, "-P", "-m", "tensorkiln.tuning.workers.worker"]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._printed,
                env=environment,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise BuildError(f"Can't start a compiler process with {sys.executable!r}: {error}.") from None
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        return self._reader.is_alive()

    def call(self, job: Job, cancelled: threading.Event) -> tuple[str, Any]:
        """How it went, and its result or Failure."""
        assert self._process.stdin is not None
        # Wrapped twice, so that a request that can't be unpickled fails alone.
        request = pickle.dumps((job.function, job.arguments))
        with contextlib.suppress(OSError):  # The reader reports a worker that has died.
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
        left_s = job.deadline_s
        while left_s > 0 and not cancelled.is_set():
            try:
                status, result = self._replies.get(timeout=_WAIT_S)
            except queue.Empty:
                left_s -= _WAIT_S
                continue
            if status == "dead":
                return status, self._cause_of_death()
            return status, result if status == "done" else Failure(str(result), lasting=status == "failed")
        return "late", Failure(f"it did not finish in {job.deadline_s:.0f} s")

    def _read(self) -> None:
        assert self._process.stdout is not None
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(self._process.stdout))
        self._replies.put(("dead", None))

    def _cause_of_death(self) -> Failure:
        code = self._process.wait()
        self._printed.seek(max(self._printed.seek(0, os.SEEK_END) - 2000, 0))
        last_words = self._printed.read().decode(errors="replace").strip().splitlines()[-1:]
        return Failure(": ".join([f"it crashed its worker ({_ending(code)})", *last_words]), code not in _KILLED)

    def stop(self) -> None:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.kill()
        # In a virtual environment on Windows, that was a launcher. The Python behind it ends with its input.
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        # A process that is stuck inside a driver outlives being killed, and is left behind.
        self._reader.join(_DYING_S)
        if not self._reader.is_alive():
            self._process.stdout.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_DYING_S)
        self._printed.close()


def _ending(code: int) -> str | None:
    if code < 0:
        return signal.strsignal(-code)
    return _WINDOWS_CRASHES.get(code, f"exit code {code:#x}" if code > 0xFFFF else f"exit code {code}")


def result_of(future: Future[Any]) -> Any:
    """Waits for what `Pool.submit` returned."""
    while not future.done():
        concurrent.futures.wait([future], _WAIT_S)
    return future.result()


class Pool:
    """Jobs start in the order that they come, and workers when they are needed. A thread tends each worker.

    With `fragile`, a worker is replaced after any failure, not only a fatal one.
    """

    def __init__(self, size: int, *, fragile: bool = False) -> None:
        self._size = size
        self._fragile = fragile
        self._folder: str | None = None
        """The workers' TMPDIR, as a killed compiler leaves its files."""
        self._waiting: queue.SimpleQueue[tuple[Job, Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._free = threading.Semaphore(0)
        self._closed = threading.Event()

    def submit(self, job: Job) -> Future[Any]:
        """Of the job's result or Failure."""
        if not self._free.acquire(blocking=False) and len(self._threads) < self._size:
            with _making_files():
                self._folder = self._folder or tempfile.mkdtemp(prefix="tensorkiln-")
            thread = threading.Thread(target=self._tend, args=(self._folder,), daemon=True)
            thread.start()
            self._threads.append(thread)
        future: Future[Any] = Future()
        self._waiting.put((job, future))
        return future

    def run(self, job: Job) -> Any:
        return result_of(self.submit(job))

    def _tend(self, folder: str) -> None:
        worker: _Worker | None = None
        while (item := self._waiting.get()) and not self._closed.is_set():
            job, future = item
            try:
                if worker and not worker.is_alive:
                    worker.stop()
                    worker = None
                with _making_files():
                    worker = worker or _Worker(folder)
                status, result = worker.call(job, self._closed)
                if status in ("late", "dead") or (status != "done" and self._fragile):
                    worker.stop()
                    worker = None
                self._free.release()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)
        if worker:
            worker.stop()

    def close(self) -> None:
        """Jobs that are not done are dropped."""
        self._closed.set()
        for _ in range(self._size):
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


@contextlib.contextmanager
def _making_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"Can't make the compiler's temporary files: {files.explain(error)}. Set TMPDIR to another folder."
        ) from None
