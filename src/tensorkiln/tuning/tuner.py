"""Choosing a tactic for every kernel.

The cost model ranks each kernel's tactics. On a device, the best few are compiled, checked (`judge.py`) and timed:
more of them, the larger the kernel's share of the time (`shares.py`). Without one, or at optimisation level 0, the
first that compiles wins. Whatever goes wrong with a tactic only takes that tactic out. The reference tactic is the last
resort, and if that fails too, so does the build.

A tactic starts to compile as soon as it enters a search, and a GPU times the first while later ones compile. No
decision depends on what finishes first, or on what was in the cache.

A selector or a tactic file may pick the tactics in place of the cost model. Calls of one kernel with the same picks
share a search.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.backends.base import Backend, generator_id
from tensorkiln.backends.code import Binary, digest
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import option
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.steps import Call, Routine
from tensorkiln.linker.choices import Choice, Runnable, Tuned
from tensorkiln.linker.descriptions import title
from tensorkiln.plan.schema import Trial
from tensorkiln.runtime.cpu import usable_cores
from tensorkiln.tuning.cache import Measurement, TuningCache
from tensorkiln.tuning.candidates import Candidate, Offer, Picks
from tensorkiln.tuning.compiling import Compiler
from tensorkiln.tuning.measuring.comparison import comparison_for
from tensorkiln.tuning.measuring.judge import judge_id
from tensorkiln.tuning.measuring.trial import TrialSetup, Witness, WrongWitness, open_device, run_trial, run_witness
from tensorkiln.tuning.progress import Progress
from tensorkiln.tuning.shares import quota, shares
from tensorkiln.tuning.sources import TacticSources
from tensorkiln.tuning.workers.pool import Failure, Job, Pool

log = logging.getLogger(__name__)

TRIAL_DEADLINE_S = 60.0
_DEADLINE_IN_ESTIMATES = 200
_MOST_WORKERS = 32
_MOST_ROUNDS = 3
_UNDERRATED = 1.5
"""A search goes on if timings show that its kernel deserved this many times the tactics."""
# A tactic is not worth timing when the cost model puts it this far behind its favourite.
_HOPELESS = 4.0
_SLOW_WITNESS_US, _SLOW_WITNESS_RATIO = 20_000, 30


@dataclass(eq=False)
class _Search:
    kernel: Kernel
    name: str
    is_timed: bool
    reference: Candidate
    waiting: list[Candidate]
    """Not tried yet, the most promising first."""
    picks: Picks | None
    """Where its candidates come from, unless from the cost model."""
    entered: list[Candidate] = field(default_factory=list)
    witness: Candidate | None = None
    """The last that was seen to run without a crash."""
    has_warned: bool = False

    @property
    def usable(self) -> list[Candidate]:
        return [candidate for candidate in self.entered if not candidate.failure]

    @property
    def tried(self) -> int:
        """The reference tactic alone does not count, as nothing would be compared with it."""
        tried = [own for own in self.entered if not own.objected]
        return 0 if self.is_timed and tried == [self.reference] else len(tried)

    @property
    def witnesses(self) -> list[Candidate]:
        """The reference tactic shares least with the others, so it comes first unless it would hold up the build."""
        others = [own for own in self.entered if own is not self.reference]
        limit_us = max(_SLOW_WITNESS_US, _SLOW_WITNESS_RATIO * self.entered[0].tactic.estimate_us())
        if others and self.reference.tactic.estimate_us() > limit_us:
            return others
        return [self.reference, *others]


class Tuner:
    """A context manager, which stops its worker processes at the end. Until then it remembers every kernel."""

    def __init__(
        self,
        backend: Backend,
        cache: TuningCache,
        progress: Progress,
        *,
        level: int,
        workspace_bytes: int | None,
        sources: TacticSources,
    ) -> None:
        self.backend = backend
        self.cache = cache
        self.progress = progress
        self.level = level
        self.workspace_bytes = workspace_bytes
        self.sources = sources
        self.measures = level > 0 and backend.device_id is not None
        self.most_tactics = level * backend.candidates_per_level
        # Compilers would disturb the CPU's timings. For a GPU's, a core is left to launch them where one can be spared.
        self._overlaps = self.measures and backend.target.backend != "cpu"
        cores = usable_cores()
        self._compilers = Pool(min(cores - (self._overlaps and cores > 4), _MOST_WORKERS))
        self.compiler = Compiler(backend, cache, self._compilers, progress)
        self.timer = Pool(1, fragile=True)
        self._offers: dict[Kernel, Offer] = {}
        self._fastest_us: dict[Kernel, float] = {}
        self._timer_is_started = False

    def __enter__(self) -> Tuner:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.closing(self._compilers):
            self.timer.close()

    def offer(self, kernel: Kernel) -> Offer:
        if kernel not in self._offers:
            self._offers[kernel] = Offer(self.backend.tactics(kernel), self.sources.switched_off)
        return self._offers[kernel]

    def fits(self, candidate: Candidate) -> bool:
        """Under a limit, finding out generates its code."""
        return self.workspace_bytes is None or candidate.workspace_bytes() <= self.workspace_bytes

    def favourite(self, kernel: Kernel) -> Candidate:
        """The cost model's, of those that fit in the workspace."""
        offer = self.offer(kernel)
        return next(filter(self.fits, offer.ranked), offer.reference)

    def time_us(self, kernel: Kernel) -> float:
        """Its best timing so far, or else the cost model's guess."""
        return self._fastest_us.get(kernel) or self.favourite(kernel).tactic.estimate_us()

    def start(self, calls: Iterable[Call]) -> None:
        """Have the workers begin on their favourites, which are sure to be tried."""
        for call in {call.kernel: call for call in calls if not call.is_fallback}.values():
            self._enter(self._search(call, (), None), 1)

    def tune(self, routines: Sequence[Routine], picks: Picks | None = None) -> Tuned:
        """With a choice for each of their calls."""
        calls = [call for routine in routines for call in routine.calls]
        shortlists = [()] * len(calls) if picks is None else picks.shortlists
        keys = [(call.kernel, shortlist) for call, shortlist in zip(calls, shortlists, strict=True)]
        searches: dict[tuple[Kernel, tuple[Candidate, ...]], _Search] = {}
        self.compiler.start(self.backend.support_code)
        fallbacks: dict[tuple[Kernel, tuple[Candidate, ...]], Call] = {}
        for call, shortlist, key in zip(calls, shortlists, keys, strict=True):
            if call.is_fallback and not shortlist:
                fallbacks.setdefault(key, call)
            elif key not in searches:
                search = searches[key] = self._search(call, shortlist, picks)
                self._enter(search, len(shortlist) if shortlist and search.is_timed else 1)
        self._explore(routines, list(searches.values()))
        choices = dict(zip(searches, self._decide(list(searches.values())), strict=True))
        winners = {
            (call.layers, call.kind): choices[key].tactic
            for call, key in zip(calls, keys, strict=True)
            if key in choices
        }
        if followers := {key: self._follow(call, winners) for key, call in fallbacks.items() if key not in choices}:
            self._judge(list(followers.values()))
            choices |= zip(followers, self._decide(list(followers.values())), strict=True)
        return Tuned(tuple(choices[key] for key in keys), self._support())

    def best_of(
        self, calls: Iterable[Call], shortlists: Iterable[Sequence[Candidate]], *, known_to_fit: bool = False
    ) -> list[Choice | None]:
        """With None, and no warning, where none of a call's candidates works.

        `known_to_fit` is for those that will run at only some sizes, where they keep within the workspace.
        """
        searches = []
        for call, shortlist in zip(calls, shortlists, strict=True):
            searches.append(self._search(call, (), None))
            for candidate in shortlist:
                self._admit(searches[-1], candidate, known_to_fit=known_to_fit)
        self._judge(searches)
        return self._choices(searches)

    def _search(self, call: Call, shortlist: Sequence[Candidate], picks: Picks | None) -> _Search:
        offer, name = self.offer(call.kernel), title(call.kind, call.layers)
        waiting = list(shortlist) or offer.within(_HOPELESS, self.favourite(call.kernel))
        is_timed = self.measures and call.is_timeable
        return _Search(call.kernel, name, is_timed, offer.reference, waiting, picks if shortlist else None)

    def _follow(self, call: Call, winners: Mapping[tuple[tuple[str, ...], str], str]) -> _Search:
        """A fallback's kernel takes the tactic that its layers have in the main version, and so shares its weights."""
        search, wanted = self._search(call, (), None), winners.get((call.layers, call.kind), "")
        if same := self.offer(call.kernel).by_id.get(wanted):
            search.waiting = list(dict.fromkeys([same, *search.waiting]))
        self._enter(search, 1)
        return search

    def _explore(self, routines: Sequence[Routine], searches: Sequence[_Search]) -> None:
        """Try as many tactics as each kernel's share calls for: by estimates, and then by what the timings show."""
        free = [search for search in searches if search.is_timed and search.picks is None]
        for margin in (1, _UNDERRATED):
            share_of = shares(routines, self.time_us) if free else {}
            for search in free:
                if (wanted := quota(share_of[search.kernel], self.most_tactics)) >= margin * search.tried:
                    self._enter(search, wanted)
            self._judge(searches)

    def _decide(self, searches: Sequence[_Search]) -> list[Choice]:
        for attempt in itertools.count(1):
            undecided = [search for search in searches if not search.usable]
            if not [search for search in undecided if self._retry(search, attempt)]:
                break
            self._judge(undecided)
        choices = self._choices(searches)
        if beaten := next((search for search in searches if not search.usable), None):
            raise self._without_tactic(beaten.reference, beaten.name)
        for search in searches:
            self._warn_if_only_reference_works(search)
        self.sources.warn_of_failures(
            candidate
            for search in searches
            for candidate in search.entered
            if candidate is not search.reference and self.fits(candidate)
        )
        return list(filter(None, choices))

    def _enter(self, search: _Search, count: int) -> None:
        """Bring in the next tactics, until that many are tried."""
        while search.waiting and search.tried < count:
            self._admit(search, search.waiting.pop(0))

    def _retry(self, search: _Search, attempt: int) -> bool:
        """After nothing but failures, bring in more tactics, or else the reference tactic. False if none is left."""
        before = search.tried
        if search.picks is not None or attempt < _MOST_ROUNDS:
            self._enter(search, before + (self.most_tactics if search.is_timed else 1))
        if search.usable or search.tried > before:
            return True
        if not self.fits(search.reference):
            raise BuildError(
                f"No tactic that was tried for {search.name} can be used. Its reference tactic can't either, as "
                f"{self._excess(search.reference)}. Raise {option('workspace')}, "
                f"or build with {option('tactic_sources', '-chains')}."
            )
        if search.picks is not None:
            self._give_up_picks(search, search.picks)
        if search.reference in search.entered:
            return False
        self._admit(search, search.reference)
        return True

    def _give_up_picks(self, search: _Search, picks: Picks) -> None:
        first = search.entered[0]
        failed = f"Every tactic that {picks.author} picked for {search.name} failed"
        cause = f"For {first.tactic.id}, {first.failure}"
        if picks.strict:
            raise BuildError(f"{failed}; pick another, such as {search.reference.tactic.id}. {cause}")
        log.warning("%s, so it uses the reference tactic. %s", failed, cause)
        search.picks, search.has_warned = None, True

    def _warn_if_only_reference_works(self, search: _Search) -> None:
        if search.has_warned:
            return
        others = [own for own in search.entered if own is not search.reference and self.fits(own)]
        if others and all(own.failure for own in others):
            log.warning(
                "Every other tactic that was tried for %s failed, so it uses the reference tactic, which may be far "
                "slower. For %s, %s",
                search.name,
                others[0].tactic.id,
                others[0].failure,
            )

    def _admit(self, search: _Search, candidate: Candidate, *, known_to_fit: bool = False) -> None:
        """Enter a tactic in the search, with its cached measurement. Its code is only generated if that is needed."""
        if not (known_to_fit or self.fits(candidate)):
            # A copy, as the tactic may yet fit in a search for a shape bucket.
            candidate = Candidate(candidate.tactic, Measurement(failure=self._excess(candidate)), objected=True)
        elif candidate.measurement is None:
            known = self.cache.measurement(self._key(search, candidate)) if search.is_timed else None
            objection = None if known else candidate.objection()
            candidate.measurement = Measurement(failure=objection) if objection else known
            candidate.objected, candidate.cached = bool(objection), known is not None
        search.entered.append(candidate)
        if candidate.measurement is None:
            self.compiler.start(candidate.sources)
            if search.is_timed:
                self._prepare_trials(search)

    def _prepare_trials(self, search: _Search) -> None:
        if not self._timer_is_started:
            self.timer.submit(Job(open_device, (self.backend,), TRIAL_DEADLINE_S))
            self._timer_is_started = True
        helpers = (own for own in (search.witnesses[0], *self._comparers(search)) if not own.objection())
        self.compiler.start([*self.backend.support_code, *(source for own in helpers for source in own.sources)])

    def _excess(self, candidate: Candidate) -> str:
        return (
            f"it needs {candidate.workspace_bytes():,} bytes of workspace, over the limit of {self.workspace_bytes:,}"
        )

    @functools.cached_property
    def _tools(self) -> tuple[str | None, ...]:
        return self.backend.device_id, self.backend.compiler_id, generator_id(), judge_id()

    def _key(self, search: _Search, candidate: Candidate) -> str:
        """Everything that a measurement depends on."""
        return digest(*self._tools, search.kernel.fingerprint, candidate.tactic.id)

    def _judge(self, searches: Sequence[_Search]) -> None:
        """Compile, check and time the tactics that have entered them and have no measurement yet."""
        entries = {own: search for search in searches for own in search.entered if own.measurement is None}
        trials = [(search, candidate) for candidate, search in entries.items() if search.is_timed]
        if not (self._overlaps and trials):
            self.compiler.finish()
        stage = "Compiling and timing" if self._overlaps else "Timing tactics"
        for _ in self.progress.track(itertools.starmap(self._run_trial, trials), stage, len(trials)):
            pass
        for candidate, search in entries.items():
            if not search.is_timed and isinstance(runnable := self._runnable(candidate), Failure):
                self._record(search, candidate, runnable)
        for search in searches:
            if times := [own.time_us for own in search.usable if own.time_us]:
                self._fastest_us[search.kernel] = min(times)

    def _run_trial(self, search: _Search, candidate: Candidate) -> None:
        """A witness that crashes or is wrong is out, and the next takes its place."""
        if isinstance(runnable := self._runnable(candidate), Failure):
            self._record(search, candidate, runnable)
            return
        setup = self._setup(search)
        while candidate.measurement is None:
            other = self._witness(search, candidate)
            witness = other and Witness(other.tactic.id, self._required(other, search.name))
            if other and other is not search.witness:
                if failure := self._in_worker(run_witness, (setup, witness), other):
                    self._record(search, other, failure)
                    continue
                search.witness = other
            result = self._in_worker(run_trial, (setup, runnable, witness), candidate, other)
            if other and isinstance(result, WrongWitness):
                self._record(search, other, Measurement(failure=result.failure))
            else:
                self._record(search, candidate, result)

    def _witness(self, search: _Search, candidate: Candidate) -> Candidate | None:
        others = (own for own in search.witnesses if own is not candidate and not own.failure and not own.objection())
        return next((own for own in others if not isinstance(self._runnable(own), Failure)), None)

    def _in_worker(self, function: Callable[..., Any], arguments: tuple[Any, ...], *run: Candidate | None) -> Any:
        estimate_s = sum(own.tactic.estimate_us() for own in run if own) / 1e6
        result = self.timer.run(Job(function, arguments, TRIAL_DEADLINE_S + _DEADLINE_IN_ESTIMATES * estimate_s))
        return Failure(f"it failed to run: {result.reason}", result.lasting) if isinstance(result, Failure) else result

    def _record(self, search: _Search, candidate: Candidate, result: Measurement | Failure) -> None:
        is_overturned = candidate.time_us is not None
        candidate.measurement = Measurement(failure=result.reason) if isinstance(result, Failure) else result
        candidate.failure_is_lasting = isinstance(result, Measurement) or result.lasting
        # A failure may be the device's rather than the tactic's. Only one that is kept can spoil a later build,
        # so `_winner` keeps failures once some other tactic has shown that the device works.
        if isinstance(result, Measurement) and (result.failure is None or is_overturned):
            self.cache.keep_measurement(self._key(search, candidate), result)
        elif candidate.failure_is_lasting:
            candidate.failure_to_keep = search.is_timed

    def _winner(self, search: _Search) -> Candidate:
        winner = min(search.usable, key=lambda candidate: candidate.time_us or 0, default=search.reference)
        for candidate in search.entered:
            if candidate.failure_to_keep and not winner.failure:
                self.cache.keep_measurement(self._key(search, candidate), Measurement(failure=candidate.failure))
                candidate.failure_to_keep = False
            chosen = " (chosen)" * (candidate is winner)
            log.debug("%s: %s: %s%s", search.name, candidate.tactic.id, candidate.outcome(), chosen)
        return winner

    def _choices(self, searches: Sequence[_Search]) -> list[Choice | None]:
        winners = {search: winner for search in searches if (winner := self._winner(search)) in search.usable}
        self.compiler.start(source for winner in winners.values() for source in winner.sources)
        self.compiler.finish()
        return [self._choice(search, winners[search]) if search in winners else None for search in searches]

    def _choice(self, search: _Search, winner: Candidate) -> Choice:
        runnable = self._required(winner, search.name)
        tried = tuple(Trial(own.tactic.id, own.time_us) for own in search.entered if search.is_timed)
        return Choice(winner.tactic.id, runnable, winner.time_us, tried)

    def _comparers(self, search: _Search) -> list[Candidate]:
        return [self.offer(comparison_for(search.kernel, store)).reference for store in search.kernel.stores]

    def _setup(self, search: _Search) -> TrialSetup:
        kernel = search.kernel
        comparers = (self._required(comparer, search.name) for comparer in self._comparers(search))
        by_slot = {store.buffer: comparer for store, comparer in zip(kernel.stores, comparers, strict=True)}
        return TrialSetup(self._key(search, search.reference), self.backend, self._support(), kernel, by_slot)

    def _runnable(self, candidate: Candidate) -> Runnable | Failure:
        results = [self.compiler[source] for source in candidate.sources]
        binaries = tuple(result for result in results if isinstance(result, Binary))
        return next(
            (result for result in results if isinstance(result, Failure)), Runnable(candidate.implementation, binaries)
        )

    def _required(self, candidate: Candidate, name: str) -> Runnable:
        runnable = self._runnable(candidate)
        if isinstance(runnable, Failure):
            raise self._without_code(name, runnable.reason)
        return runnable

    def _without_code(self, name: str, reason: str | None) -> BuildError:
        return BuildError(
            f"No code could be made for {name} on {self.backend.target.name}. Even with the simplest tactic, {reason}"
        )

    def _without_tactic(self, reference: Candidate, name: str) -> BuildError:
        if reference.objected or isinstance(self._runnable(reference), Failure):
            return self._without_code(name, reference.failure)
        advice = (
            "Please report this fault, with the model"
            if reference.failure_is_lasting
            else "Free the device's memory, give smaller opt shapes, or time nothing with "
            + option("optimization_level", 0)
        )
        return BuildError(f"No tactic ran right for {name}. For the reference tactic, {reference.failure}. {advice}.")

    def _support(self) -> tuple[Binary, ...]:
        results = [self.compiler[source] for source in self.backend.support_code]
        for result in results:
            if isinstance(result, Failure):
                raise BuildError(f"The compiler does not work: for the engine's support code, {result.reason}")
        return tuple(result for result in results if isinstance(result, Binary))
