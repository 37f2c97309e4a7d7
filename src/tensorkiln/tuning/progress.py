"""Showing how far a build has come: bars on a terminal, and a line for each stage elsewhere."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Progress:
    def __init__(self, *, shown: bool) -> None:
        self._shown = shown and sys.stderr is not None

    def say(self, stage: str) -> None:
        if self._shown:
            sys.stderr.write(f"{stage}\n")

    def track(self, items: Iterable[T], stage: str, total: int) -> Iterator[T]:
        if not self._shown or not total:
            yield from items
        elif sys.stderr.isatty():
            yield from _with_bar(items, stage, total)
        else:
            self.say(f"{stage}: 0 of {total}")
            for count, item in enumerate(items, 1):
                if 4 * count // total > 4 * (count - 1) // total and (total >= 40 or count == total):
                    self.say(f"{stage}: {count} of {total}")
                yield item


def _with_bar(items: Iterable[T], stage: str, total: int) -> Iterator[T]:
    from rich import console, progress

    columns = (
        progress.TextColumn(f"{stage:<20}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=4) as bar:
        yield from bar.track(items, total)
