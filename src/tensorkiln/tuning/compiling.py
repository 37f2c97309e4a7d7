"""Compiling sources in the background, each at most once."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future

from tensorkiln.backends.base import Backend
from tensorkiln.backends.code import Binary, Source, digest
from tensorkiln.tuning.cache import TuningCache
from tensorkiln.tuning.progress import Progress
from tensorkiln.tuning.workers.pool import Failure, Job, Pool, result_of

DEADLINE_S = 180.0


class Compiler:
    def __init__(self, backend: Backend, cache: TuningCache, pool: Pool, progress: Progress) -> None:
        self._toolchain = backend.toolchain
        self._id = backend.compiler_id
        self._cache = cache
        self._pool = pool
        self._progress = progress
        self._started: dict[Source, Future[Binary | Failure]] = {}
        self._results: dict[Source, Binary | Failure] = {}

    def __getitem__(self, source: Source) -> Binary | Failure:
        """It waits for the source to be compiled."""
        self.start([source])
        if source not in self._results:
            result = result_of(self._started.pop(source))
            if isinstance(result, Failure):
                result = Failure(f"it failed to compile: {result.reason}", result.lasting)
            else:
                self._cache.keep_binary(digest(self._id, source.key), result)
            self._results[source] = result
        return self._results[source]

    def start(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if source not in self._results and source not in self._started:
                if binary := self._cache.binary(digest(self._id, source.key)):
                    self._results[source] = binary
                else:
                    self._started[source] = self._pool.submit(Job(self._toolchain.compile, (source,), DEADLINE_S))

    def finish(self) -> None:
        """Wait for all that were started."""
        results = map(self.__getitem__, list(self._started))
        for _ in self._progress.track(results, "Compiling kernels", len(self._started)):
            pass
