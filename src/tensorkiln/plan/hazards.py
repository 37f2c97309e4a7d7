"""Which earlier steps each step must wait for, from the memory that they read and write."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.plan.schema import Region


@dataclass(frozen=True)
class Access:
    region: Region
    writes: bool


def dependencies(steps: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each step, earlier ones that it follows. Some that follow from those by transitivity are left out."""
    memories: dict[object, _History] = collections.defaultdict(_History)
    result: list[list[int]] = []
    for step, accesses in enumerate(steps):
        earlier: set[int] = set()
        for access in accesses:
            region = access.region
            if region.space == "arena":
                earlier |= memories["arena"].note(step, region.offset, region.offset + region.bytes, access.writes)
            elif region.space in ("output", "state"):
                earlier |= memories[region.space, region.offset].note(step, 0, 1, access.writes)
        result.append(sorted(earlier - {step}))
    return result


class _History:
    """For each span of bytes, the step that last wrote it, and those that have read it since."""

    def __init__(self) -> None:
        self._starts = [0]
        self._spans: list[tuple[list[int], list[int]]] = [([], [])]

    def note(self, step: int, start: int, stop: int, writes: bool) -> set[int]:
        """Returns the steps that this access waits for."""
        places = slice(self._split(start), self._split(stop))
        earlier: set[int] = set()
        for writer, readers in self._spans[places]:
            earlier.update(writer, readers if writes else ())
            readers.append(step)
        if writes and start < stop:
            self._starts[places], self._spans[places] = [start], [([step], [])]
        return earlier

    def _split(self, edge: int) -> int:
        """Returns the place of the span that starts there."""
        place = bisect.bisect_left(self._starts, edge)
        if self._starts[place : place + 1] != [edge]:
            writer, readers = self._spans[place - 1]
            self._starts.insert(place, edge)
            self._spans.insert(place, (writer, list(readers)))
        return place
