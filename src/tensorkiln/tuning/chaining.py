"""Choosing which GEMMs to fuse into chains: those where the chain's best tactic beats the sum of its members'."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.steps import Call, Routine
from tensorkiln.passes.lowering.chaining import FusionCandidate, chained, fusion_candidates
from tensorkiln.passes.lowering.norm_folding import fold_norms
from tensorkiln.passes.lowering.second_stores import with_second_stores
from tensorkiln.tuning.candidates import Candidate
from tensorkiln.tuning.shares import quota, shares
from tensorkiln.tuning.tuner import Tuner

_SOURCE = "chains"
_PROMISING = 1.25
"""A chain is not timed if the cost model puts it this far behind its members."""
_WORTHWHILE = 0.95
"""Timed apart, the members don't find each other's results in the cache, as they would in the network."""


def fused(tuner: Tuner, routine: Routine, chosen: Sequence[FusionCandidate]) -> Routine:
    """With those chains. The GEMMs that are left then take in the norms and the maps beside them."""
    routine = chained(routine, chosen)
    routine = fold_norms(routine) if tuner.backend.folds_norms else routine
    return with_second_stores(routine) if tuner.backend.stores_twice else routine


def by_estimates(tuner: Tuner, routines: Sequence[Routine]) -> list[Routine]:
    def estimate_us(call: Call) -> float:
        return _estimate_us(tuner, call)

    wanted = [_best(routine, offered_chains(tuner, routine), estimate_us) for routine in routines]
    calls = {own.call.kernel: own.call for chosen in wanted for own in chosen}
    tried = tuner.best_of(list(calls.values()), [_shortlist(tuner, call, 1) for call in calls.values()])
    working = {kernel for kernel, choice in zip(calls, tried, strict=True) if choice}
    return [
        fused(tuner, routine, [own for own in chosen if own.call.kernel in working])
        for routine, chosen in zip(routines, wanted, strict=True)
    ]


def by_timings(tuner: Tuner, routines: Sequence[Routine]) -> list[Routine]:
    """Chains and their members get a few tactics each, and the rest only if they are chosen."""
    tuner.start(call for routine in routines for call in routine.calls)
    share_of, offered = shares(routines, tuner.time_us), list[list[FusionCandidate]]()
    rivals: dict[Kernel, tuple[Call, float]] = {}
    for routine in routines:
        offered.append([own for own in offered_chains(tuner, routine) if _is_promising(tuner, routine, own)])
        for chain in offered[-1]:
            members = list(_members(routine, chain))
            share = sum(share_of[call.kernel] for call in members)
            for call in (*members, chain.call):
                rivals[call.kernel] = call, max(share, rivals.get(call.kernel, (call, 0))[1])
    shortlists = (
        _shortlist(tuner, call, min(quota(share, tuner.most_tactics), tuner.level + 1))
        for call, share in rivals.values()
    )
    trials = dict(zip(rivals, tuner.best_of((call for call, _ in rivals.values()), shortlists), strict=True))

    def time_us(call: Call) -> float | None:
        return choice.time_us if (choice := trials[call.kernel]) else None

    return [fused(tuner, own, _best(own, found, time_us)) for own, found in zip(routines, offered, strict=True)]


def offered_chains(tuner: Tuner, routine: Routine) -> list[FusionCandidate]:
    if not tuner.backend.fuses_chains or _SOURCE in tuner.sources.switched_off:
        return []
    return [own for own in fusion_candidates(routine) if _shortlist(tuner, own.call, 1)]


def disjoint(
    ranked: Iterable[FusionCandidate], claim: Callable[[FusionCandidate], bool] = lambda _: True
) -> list[FusionCandidate]:
    """A greedy choice of chains that share no member. `claim` is asked only about those that are still possible."""
    taken, chosen = set[int](), []
    for own in ranked:
        if taken.isdisjoint(own.places) and claim(own):
            taken.update(own.places)
            chosen.append(own)
    return chosen


def _shortlist(tuner: Tuner, call: Call, most: int) -> list[Candidate]:
    """Without a chain's reference tactic, which runs its members in turn."""
    offer = tuner.offer(call.kernel)
    ranked = (own for own in offer.ranked if not (call.members and own is offer.reference))
    return list(itertools.islice(filter(tuner.fits, ranked), most))


def _estimate_us(tuner: Tuner, call: Call) -> float:
    return tuner.favourite(call.kernel).tactic.estimate_us()


def _members(routine: Routine, chain: FusionCandidate) -> Iterator[Call]:
    return (step for place in chain.places if isinstance(step := routine.steps[place], Call))


def _is_promising(tuner: Tuner, routine: Routine, chain: FusionCandidate) -> bool:
    apart_us = sum(_estimate_us(tuner, call) for call in _members(routine, chain))
    return _estimate_us(tuner, chain.call) < _PROMISING * apart_us


def _best(
    routine: Routine, offered: Sequence[FusionCandidate], time_us: Callable[[Call], float | None]
) -> list[FusionCandidate]:
    """Those that save time and share no member, the largest savings first."""
    savings = []
    for own in offered:
        together, *apart = map(time_us, (own.call, *_members(routine, own)))
        if together is not None and None not in apart:
            savings.append((_WORTHWHILE * sum(filter(None, apart)) - together, own))
    return disjoint(own for saving, own in sorted(savings, key=lambda pair: -pair[0]) if saving > 0)
