"""A kernel's candidate tactics, ranked by the cost model, with their measurements."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Choices, Implementation, Tactic
from tensorkiln.backends.code import Source
from tensorkiln.errors import BuildError
from tensorkiln.tuning.cache import Measurement

_GROUP_PENALTY = 1.1


@dataclass(eq=False)
class Candidate:
    """A tactic for one kernel. Every search for that kernel shares it, so it is judged once."""

    tactic: Tactic
    measurement: Measurement | None = None
    cached: bool = False
    objected: bool = False
    """Whether it was turned away without being compiled."""
    failure_is_lasting: bool = True
    """Whether its failure would happen again, unlike a lack of memory."""
    failure_to_keep: bool = False
    """Whether it has such a failure that is not in the cache yet."""

    @functools.cached_property
    def implementation(self) -> Implementation:
        return self.tactic.implement()

    def objection(self) -> str | None:
        try:
            _ = self.implementation
        except BuildError as error:
            return f"it failed to generate code: {error}"
        except Exception as error:
            return f"it failed to generate code: {error!r}"
        return None

    def workspace_bytes(self) -> int:
        """One whose code can't be generated needs none; it is skipped if it is ever tried."""
        try:
            return self.implementation.workspace_bytes
        except Exception:
            return 0

    @property
    def sources(self) -> list[Source]:
        return [invocation.source for invocation in self.implementation.invocations]

    @property
    def failure(self) -> str | None:
        return self.measurement.failure if self.measurement else None

    @property
    def time_us(self) -> float | None:
        return self.measurement.time_us if self.measurement else None

    def outcome(self) -> str:
        if self.failure:
            text = f"skipped, as {self.failure}"
        elif self.time_us is None:
            text = f"not timed, estimated {self.tactic.estimate_us():.1f} us"
        else:
            text = f"{self.time_us:.1f} us"
        return text + " (cached)" * self.cached


class Offer:
    """The reference tactic, and the others whose family is not switched off."""

    def __init__(self, choices: Choices, switched_off: Container[str]) -> None:
        self.reference = Candidate(choices.reference)
        others = {tactic.id: Candidate(tactic) for tactic in choices.others if tactic.family not in switched_off}
        estimates = {own: own.tactic.estimate_us() for name, own in others.items() if name != choices.reference.id}
        estimates[self.reference] = choices.reference.estimate_us() if choices.reference.id in others else math.inf
        trusted = (time for own, time in estimates.items() if time < math.inf and not own.tactic.is_speculative)
        best = min(trusted, default=0)
        estimates |= {own: max(time, 1.01 * best) for own, time in estimates.items() if own.tactic.is_speculative}
        seen: collections.Counter[str] = collections.Counter()
        self._scores: dict[Candidate, float] = {}
        for candidate in sorted(estimates, key=estimates.__getitem__):
            self._scores[candidate] = estimates[candidate] * _GROUP_PENALTY ** seen[candidate.tactic.group]
            seen[candidate.tactic.group] += 1
        self.ranked = sorted(self._scores, key=self._scores.__getitem__)
        self.by_id = {candidate.tactic.id: candidate for candidate in self.ranked}
        for tactic in choices.unlisted:
            if tactic.family not in switched_off:
                self.by_id.setdefault(tactic.id, Candidate(tactic))

    def within(self, factor: float, leader: Candidate) -> list[Candidate]:
        """Those that the cost model puts no further than this behind the leader."""
        return [own for own in self.ranked if self._scores[own] <= factor * self._scores[leader]]


@dataclass(frozen=True)
class Picks:
    """Candidates that are tried in place of the cost model's favourites."""

    shortlists: Sequence[tuple[Candidate, ...]]
    """For each call, in the order of its offer. An empty one leaves the choice to the tuner."""
    author: str
    """Who picked them, for messages."""
    strict: bool
    """Whether it is an error for a whole shortlist to fail, rather than cause to use the reference tactic."""
