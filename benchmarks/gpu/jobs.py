"""Running cases in processes that share one card and one host.

A job prepares freely, and asks for a turn when it times something. With the `card`, no other job is timing anything.
With the `machine`, the other jobs and their children are also stopped, so that they touch neither card nor cores.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

_SETTLING_S = 0.05
"""For the work that stopped jobs have queued on the card."""


class Turns:
    """A job's line to the scheduler. A turn inside another is part of it."""

    def __init__(self, line: connection.Connection) -> None:
        self._line = line
        self._lock = threading.RLock()
        self._held: tuple[str, int] | None = None

    def card(self) -> contextlib.AbstractContextManager[None]:
        return self._turn("card")

    def machine(self) -> contextlib.AbstractContextManager[None]:
        return self._turn("machine")

    @contextlib.contextmanager
    def lending_card(self) -> Iterator[None]:
        """If this thread has a turn on the card, other jobs may have theirs meanwhile."""
        if self._held != ("card", threading.get_ident()):
            yield
            return
        self._line.send(("release", None))
        try:
            yield
        finally:
            self._wait_for("card")

    def step_aside(self) -> None:
        """Give up this job's place until no other is waiting to start, or has stepped aside before it."""
        self._wait_for("aside")

    def report(self, result: Any) -> None:
        self._line.send(("result", result))

    def _wait_for(self, kind: str) -> None:
        self._line.send((kind, None))
        self._line.recv()

    @contextlib.contextmanager
    def _turn(self, kind: str) -> Iterator[None]:
        with self._lock:
            if self._held:
                yield
                return
            self._wait_for(kind)
            self._held = (kind, threading.get_ident())
            try:
                yield
            finally:
                self._held = None
                self._line.send(("release", None))


Work = Callable[[Turns], None]


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(eq=False)
class _Job:
    name: str
    process: BaseProcess
    line: connection.Connection
    wants: str | None = None

    def signal(self, number: int) -> None:
        # Until it has a group of its own, it has no children either.
        for send in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                send(self.process.pid, number)
                return

    def proceed(self) -> None:
        self.wants = None
        with contextlib.suppress(OSError):  # Its death shows when its line is read.
            self.line.send(None)


def _main(work: Work, line: connection.Connection) -> None:
    os.setpgid(0, 0)
    try:
        work(Turns(line))
        line.send(("done", None))
    except Exception as error:
        traceback.print_exc()
        line.send(("done", Failure(f"{type(error).__name__}: {error}"[:500])))


class Scheduler:
    """Starts jobs in order, `places` at a time. Earlier jobs get their turns first, so results arrive steadily."""

    def __init__(self, works: Mapping[str, Work], places: int) -> None:
        self._unstarted = dict(works)
        self._places = places
        self._jobs: list[_Job] = []
        self._holder: _Job | None = None
        self._turn = ("card", 0.0)
        self.held_s = {"card": 0.0, "machine": 0.0}

    def run(self, limit_s: float | None = None) -> Iterator[tuple[str, Any]]:
        """Each result or Failure as it arrives, after its job's name. Jobs are ended when the time is up."""
        deadline = None if limit_s is None else time.monotonic() + limit_s
        try:
            while (self._unstarted or self._jobs) and (deadline is None or time.monotonic() < deadline):
                if self._holder is None or self._turn[0] != "machine":
                    self._fill_places()
                if self._holder is None:
                    self._give_turn()
                left_s = None if deadline is None else deadline - time.monotonic()
                ready = connection.wait([job.line for job in self._jobs], left_s)
                for job in [job for job in self._jobs if job.line in ready]:
                    if (result := self._hear(job)) is not None:
                        yield job.name, result
        finally:
            for job in list(self._jobs):
                self._end(job)

    def _fill_places(self) -> None:
        while sum(job.wants != "aside" for job in self._jobs) < self._places:
            if self._unstarted:
                self._start(next(iter(self._unstarted)))
            elif aside := [job for job in self._jobs if job.wants == "aside"]:
                aside[0].proceed()
            else:
                return

    def _start(self, name: str) -> None:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_main, args=(self._unstarted.pop(name), theirs))
        process.start()
        theirs.close()
        self._jobs.append(_Job(name, process, ours))

    def _give_turn(self) -> None:
        for kind in ("machine", "card"):
            if job := next((job for job in self._jobs if job.wants == kind), None):
                self._holder, self._turn = job, (kind, time.monotonic())
                if kind == "machine" and len(self._jobs) > 1:
                    self._signal_others(signal.SIGSTOP)
                    time.sleep(_SETTLING_S)
                job.proceed()
                return

    def _release(self) -> None:
        kind, started = self._turn
        self.held_s[kind] += time.monotonic() - started
        if kind == "machine":
            self._signal_others(signal.SIGCONT)
        self._holder = None

    def _signal_others(self, number: int) -> None:
        for job in self._jobs:
            if job is not self._holder:
                job.signal(number)

    def _hear(self, job: _Job) -> Any:
        try:
            kind, result = job.line.recv()
        except (EOFError, OSError):
            self._end(job)
            return Failure(f"Its process died, with exit code {job.process.exitcode}.")
        if kind == "done":
            self._end(job)
        elif kind == "release":
            self._release()
        elif kind != "result":
            job.wants = kind
        if kind == "aside":
            self._jobs.append(self._jobs.pop(self._jobs.index(job)))
        return result

    def _end(self, job: _Job) -> None:
        job.signal(signal.SIGKILL)
        job.process.join()
        job.line.close()
        self._jobs.remove(job)
        if job is self._holder:
            self._release()
