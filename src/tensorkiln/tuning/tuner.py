"""Choosing a tactic for every kernel.

The cost model ranks each kernel's tactics. On a device, the best few are compiled, checked against the plain
tactic and timed. Without one, or at optimisation level 0, the first that compiles wins. Whatever goes wrong
with a tactic only takes that tactic out; the plain one is the last resort.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.backends.base import Backend, Binary, Implementation, Source, Tactic, digest, generator_id
from tensorkiln.errors import BuildError
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.steps import Call
from tensorkiln.runtime.cpu import usable_cores
from tensorkiln.tuning.cache import Cache, Verdict
from tensorkiln.tuning.comparison import comparison_for
from tensorkiln.tuning.compiling import Compiler
from tensorkiln.tuning.pool import Failure, Job, Pool
from tensorkiln.tuning.progress import Progress
from tensorkiln.tuning.trial import Runnable, Setting, run_trial

log = logging.getLogger(__name__)

TRIAL_DEADLINE_S = 60.0
_DEADLINE_IN_ESTIMATES = 200
_MOST_WORKERS = 32
_MOST_ROUNDS = 3
# A tactic is not worth timing when the cost model puts it this far behind its favourite.
_HOPELESS = 4.0
_KIN_PENALTY = 1.1


@dataclass(frozen=True)
class Choice:
    tactic: str
    runnable: Runnable
    time_us: float | None


@dataclass(frozen=True)
class Tuned:
    choices: Mapping[Kernel, Choice]
    support: tuple[Binary, ...]


@dataclass(eq=False)
class _Candidate:
    tactic: Tactic
    verdict: Verdict | None = None
    cached: bool = False

    @functools.cached_property
    def implementation(self) -> Implementation:
        return self.tactic.implement()

    @property
    def sources(self) -> list[Source]:
        return [invocation.source for invocation in self.implementation.invocations]

    @property
    def failure(self) -> str | None:
        return self.verdict.failure if self.verdict else None

    @property
    def time_us(self) -> float | None:
        return self.verdict.time_us if self.verdict else None


@dataclass(eq=False)
class _Contest:
    kernel: Kernel
    name: str
    is_timed: bool
    plain: _Candidate
    waiting: list[Tactic]
    """Not tried yet, the most promising first."""
    entered: list[_Candidate] = field(default_factory=list)
    lasting_failures: list[_Candidate] = field(default_factory=list)

    @property
    def usable(self) -> list[_Candidate]:
        return [candidate for candidate in self.entered if not candidate.failure]


class Tuner:
    """A context manager, which stops its worker processes at the end."""

    def __init__(
        self, backend: Backend, cache: Cache, progress: Progress, *, level: int, workspace_bytes: int | None
    ) -> None:
        self.backend = backend
        self.cache = cache
        self.progress = progress
        self.level = level
        self.workspace_bytes = workspace_bytes
        self.measures = level > 0 and backend.device_id is not None
        self._compilers = Pool(min(usable_cores(), _MOST_WORKERS))
        self.compiler = Compiler(backend, cache, self._compilers, progress)
        self.timer = Pool(1, fragile=True)
        self._comparers: dict[Kernel, _Candidate] = {}

    def __enter__(self) -> Tuner:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.closing(self._compilers):
            self.timer.close()

    def tune(self, calls: Sequence[Call]) -> Tuned:
        """Choose for each distinct kernel."""
        firsts: dict[Kernel, Call] = {}
        for call in calls:
            firsts.setdefault(call.kernel, call)
        contests = list(map(self._contest, firsts.values()))
        for attempt in range(_MOST_ROUNDS + 1):
            undecided = [contest for contest in contests if not contest.usable]
            entries = [
                (contest, candidate)
                for contest in undecided
                for candidate in self._enter(contest, last=attempt == _MOST_ROUNDS)
            ]
            self._judge([(contest, candidate) for contest, candidate in entries if candidate.verdict is None])
        winners = [self._winner(contest) for contest in contests]
        self.compiler.compile(
            [*self.backend.support_code, *(source for winner in winners for source in winner.sources)]
        )
        choices = {
            contest.kernel: Choice(winner.tactic.id, self._required(winner, contest.name), winner.time_us)
            for contest, winner in zip(contests, winners, strict=True)
        }
        return Tuned(choices, self._support())

    def _contest(self, call: Call) -> _Contest:
        choices = self.backend.tactics(call.kernel)
        distinct = {tactic.id: tactic for tactic in (*choices.others, choices.plain)}.values()
        seen: dict[str, int] = {}
        scores: list[tuple[float, Tactic]] = []
        for estimate, tactic in sorted(
            ((tactic.estimate_us(), tactic) for tactic in distinct), key=lambda pair: pair[0]
        ):
            seen[tactic.kin] = seen.get(tactic.kin, -1) + 1
            scores.append((estimate * _KIN_PENALTY ** seen[tactic.kin], tactic))
        scores.sort(key=lambda pair: pair[0])
        hopeful = [tactic for score, tactic in scores if score <= _HOPELESS * scores[0][0]]
        name = f"{call.kind} {call.layers[0]!r}" if call.layers else call.kind
        return _Contest(call.kernel, name, self.measures and call.is_timeable, _Candidate(choices.plain), hopeful)

    def _enter(self, contest: _Contest, *, last: bool) -> list[_Candidate]:
        """Bring in the next few tactics, with what is already known of them; or, failing those, the plain one."""
        wanted = self.level * self.backend.candidates_per_level if contest.is_timed else 1
        entered: list[_Candidate] = []
        while contest.waiting and len(entered) < wanted and not last:
            tactic = contest.waiting.pop(0)
            candidate = contest.plain if tactic is contest.plain.tactic else _Candidate(tactic)
            contest.entered.append(candidate)
            self._admit(contest, candidate)
            if candidate.cached or not candidate.failure:
                entered.append(candidate)
        if not entered and contest.plain not in contest.entered:
            contest.entered.append(contest.plain)
            self._admit(contest, contest.plain)
            entered.append(contest.plain)
        return entered

    def _admit(self, contest: _Contest, candidate: _Candidate) -> None:
        """Look the tactic up, and object to it if its code shows cause. A known one's code is not made for nothing."""
        known = self.cache.verdict(self._key(contest, candidate)) if contest.is_timed else None
        objection = self._objection(candidate) if known is None or self.workspace_bytes is not None else None
        candidate.verdict = Verdict(failure=objection) if objection else known
        candidate.cached = known is not None and not objection

    def _objection(self, candidate: _Candidate) -> str | None:
        try:
            needed = candidate.implementation.workspace_bytes
        except Exception as error:
            return f"it failed to generate code: {error!r}"
        if self.workspace_bytes is not None and needed > self.workspace_bytes:
            return f"it needs {needed:,} bytes of workspace, over the limit of {self.workspace_bytes:,}"
        return None

    def _key(self, contest: _Contest, candidate: _Candidate) -> str:
        """Everything that a verdict depends on."""
        tools = (self.backend.device_id, self.backend.compiler_id, generator_id())
        return digest(*tools, contest.kernel.fingerprint, candidate.tactic.id)

    def _judge(self, entries: Sequence[tuple[_Contest, _Candidate]]) -> None:
        contests = dict.fromkeys(contest for contest, _ in entries if contest.is_timed)
        helpers = [helper for contest in contests for helper in (contest.plain, self._comparer(contest))]
        needed = (*(candidate for _, candidate in entries), *helpers)
        self.compiler.compile(
            [*self.backend.support_code, *(source for candidate in needed for source in candidate.sources)]
        )
        trials: list[tuple[_Contest, _Candidate]] = []
        jobs: list[Job] = []
        for contest, candidate in entries:
            runnable = self._runnable(candidate)
            if isinstance(runnable, Failure):
                self._record(contest, candidate, runnable)
            elif contest.is_timed:
                estimate_s = (contest.plain.tactic.estimate_us() + candidate.tactic.estimate_us()) / 1e6
                jobs.append(
                    Job(
                        run_trial,
                        (self._setting(contest), runnable),
                        TRIAL_DEADLINE_S + _DEADLINE_IN_ESTIMATES * estimate_s,
                    )
                )
                trials.append((contest, candidate))
        for place, result in self.progress.track(self.timer.run(jobs), "Timing tactics", len(jobs)):
            if isinstance(result, Failure):
                result = Failure(f"it failed to run: {result.reason}", result.lasting)
            self._record(*trials[place], result)

    def _record(self, contest: _Contest, candidate: _Candidate, result: Verdict | Failure) -> None:
        candidate.verdict = Verdict(failure=result.reason) if isinstance(result, Failure) else result
        # A failure may be the device's rather than the tactic's. Only one that is kept can spoil a later build,
        # so `_winner` keeps failures once some other tactic has shown that the device works.
        if isinstance(result, Verdict) and result.failure is None:
            self.cache.keep_verdict(self._key(contest, candidate), result)
        elif isinstance(result, Verdict) or result.lasting:
            contest.lasting_failures.append(candidate)

    def _winner(self, contest: _Contest) -> _Candidate:
        if contest.usable:
            winner = min(contest.usable, key=lambda candidate: candidate.time_us or 0)
            for candidate in contest.lasting_failures if contest.is_timed else ():
                self.cache.keep_verdict(self._key(contest, candidate), Verdict(failure=candidate.failure))
        else:
            winner = contest.plain
        for candidate in contest.entered:
            log.debug("%s: %s: %s", contest.name, candidate.tactic.id, _outcome(candidate, chosen=candidate is winner))
        if winner.failure:
            self._required(winner, contest.name)
            log.warning(
                "No tactic could be tried for %s, so it uses the plain one untimed: %s", contest.name, winner.failure
            )
        return winner

    def _comparer(self, contest: _Contest) -> _Candidate:
        kernel = comparison_for(contest.kernel)
        if kernel not in self._comparers:
            self._comparers[kernel] = _Candidate(self.backend.tactics(kernel).plain)
        return self._comparers[kernel]

    def _setting(self, contest: _Contest) -> Setting:
        kernel = contest.kernel
        reference, comparer = (
            self._required(helper, contest.name) for helper in (contest.plain, self._comparer(contest))
        )
        return Setting(
            self._key(contest, contest.plain),
            self.backend,
            self._support(),
            kernel.slots,
            kernel.store.buffer,
            reference,
            comparer,
        )

    def _runnable(self, candidate: _Candidate) -> Runnable | Failure:
        results = [self.compiler[source] for source in candidate.sources]
        binaries = tuple(result for result in results if isinstance(result, Binary))
        return next(
            (result for result in results if isinstance(result, Failure)), Runnable(candidate.implementation, binaries)
        )

    def _required(self, candidate: _Candidate, name: str) -> Runnable:
        runnable = self._runnable(candidate)
        if isinstance(runnable, Failure):
            raise BuildError(
                f"No code could be made for {name} on {self.backend.target.name}. "
                f"Even with the simplest tactic, {runnable.reason}"
            )
        return runnable

    def _support(self) -> tuple[Binary, ...]:
        results = [self.compiler[source] for source in self.backend.support_code]
        for result in results:
            if isinstance(result, Failure):
                raise BuildError(f"The compiler does not work: for the engine's support code, {result.reason}")
        return tuple(result for result in results if isinstance(result, Binary))


def _outcome(candidate: _Candidate, *, chosen: bool) -> str:
    if candidate.failure:
        text = f"skipped, as {candidate.failure}"
    elif candidate.time_us is None:
        text = f"not timed, estimated {candidate.tactic.estimate_us():.1f} us"
    else:
        text = f"{candidate.time_us:.1f} us"
    return text + " (cached)" * candidate.cached + " (chosen)" * chosen
