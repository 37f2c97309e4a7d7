"""From routines to finished programs: choosing tactics, assembling them, and deciding whether launches overlap."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln.ir.graph import ModelGraph
from tensorkiln.ir.steps import Routine
from tensorkiln.tuning import ends
from tensorkiln.tuning.adviser import Adviser
from tensorkiln.tuning.assembly import Assembled, assemble
from tensorkiln.tuning.overlap import with_best_overlap, with_overlap
from tensorkiln.tuning.replay import Replay
from tensorkiln.tuning.selector import Phase
from tensorkiln.tuning.tuner import Tuner


def make_programs(
    tuner: Tuner,
    profiles: Sequence[tuple[ModelGraph, Routine]],
    phase: Phase,
    *,
    adviser: Adviser | None = None,
    replay: Replay | None = None,
    notes: Sequence[str] = (),
) -> Assembled:
    """A program for each profile. The tuner can be used again; to follow `replay`, it must be one of level 0."""
    backend, routines = tuner.backend, [routine for _, routine in profiles]
    if replay is not None:
        tuned = replay.tune(tuner, routines)
    elif adviser is not None:
        tuned = adviser.tune(tuner, routines, phase)
    else:
        tuned = tuner.tune([call for routine in routines for call in routine.calls])
        if backend.tunes_ends and tuner.level >= ends.LEAST_LEVEL:
            tuned = ends.with_ends(tuner, routines, tuned)
    assembled = assemble(profiles, tuned, backend, notes)
    programs = assembled.programs
    if backend.overlaps_launches and replay is not None:
        programs = tuple(map(with_overlap, programs, replay.overlapping(backend.target, routines)))
    elif backend.overlaps_launches and tuner.measures:
        programs = tuple(with_best_overlap(own, assembled, backend, tuner.cache, tuner.timer) for own in programs)
    return dataclasses.replace(assembled, programs=programs)
