"""Deciding which of a program's kernels start while the one before them ends.

That hides a kernel's launch, but its blocks then settle wherever there is room rather than evenly. Which matters more
shows only in the whole program. So that is timed both ways, and then with each set of equal kernels changed in turn.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
import statistics
import time
from collections.abc import Collection, Mapping, Sequence

from tensorkiln.backends.base import Backend, digest
from tensorkiln.plan.schema import Launch, Plugin, Program, Read
from tensorkiln.runtime.device import Device, Script
from tensorkiln.runtime.execution import Execution, Segment
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.tuning.assembly import Assembled
from tensorkiln.tuning.cache import Cache, Verdict
from tensorkiln.tuning.pool import Failure, Job, Pool
from tensorkiln.tuning.trial import opened_device

log = logging.getLogger(__name__)

_DEADLINE_S, _REFINING_S = 120.0, 2.0
_ROUNDS, _RUNS_A_ROUND = 3, 12
_NOISE = 0.002
"""A change must save this share of the whole time."""
_FILLER = 0x1D
"""Makes a small number in every float type."""


def with_best_overlap(program: Program, assembled: Assembled, backend: Backend, cache: Cache, timer: Pool) -> Program:
    if any(isinstance(step, Read | Plugin) for step in program.steps):
        return program  # Made-up data would not take the path that real data takes.
    groups, subject = _equal_kernels(program), digest(backend.device_id, *assembled.modules.values(), program)
    keys = [digest(subject, number) for number in range(len(groups))]
    savings = [verdict.time_us for verdict in map(cache.verdict, keys) if verdict and verdict.time_us is not None]
    if len(savings) < len(groups):
        job = Job(_savings_us, (backend, program, groups, assembled.modules, assembled.weights.size), _DEADLINE_S)
        ((_, savings),) = timer.run([job])
        if isinstance(savings, Failure):
            log.debug("Launches don't overlap, as the whole engine could not be timed: %s", savings.reason)
            return program
        for key, saving in zip(keys, savings, strict=True):
            cache.keep_verdict(key, Verdict(saving))
    kernels = {kernel for group, saving in zip(groups, savings, strict=True) if saving for kernel in group}
    log.debug("%d of the %d kernels overlap the one before.", len(kernels), len(program.kernels))
    return with_overlap(program, kernels)


def overlapping_kernels(program: Program) -> set[int]:
    return {step.kernel for step in program.steps if isinstance(step, Launch) and step.overlap}


def with_overlap(program: Program, kernels: Collection[int]) -> Program:
    steps = (
        dataclasses.replace(step, overlap=step.kernel in kernels) if isinstance(step, Launch) else step
        for step in program.steps
    )
    return dataclasses.replace(program, steps=tuple(steps))


def _equal_kernels(program: Program) -> list[frozenset[int]]:
    """The largest sets first."""
    entries, groups = collections.defaultdict(list), collections.defaultdict(set)
    for step in program.steps:
        if isinstance(step, Launch):
            entries[step.kernel].append(step.entry)
    for kernel, own in entries.items():
        groups[tuple(own)].add(kernel)
    return sorted(map(frozenset, groups.values()), key=len, reverse=True)


def _savings_us(
    backend: Backend, program: Program, groups: Sequence[frozenset[int]], modules: Mapping[str, bytes], weights: int
) -> list[float]:
    """In a worker, on made-up data: what the change that made each group overlap saved, or 0 if it doesn't."""
    device = opened_device(backend)
    with device.active():
        constants, *ports = map(device.allocate, [weights, *(region.bytes for region in program.ports)])
        engine = LoadedEngine([program], modules, constants, device)
        workspace = engine.new_workspace()
        stream = workspace.stream.handle
        for buffer in (constants, workspace.arena, *ports):
            device.fill(buffer.address, _FILLER, buffer.bytes, stream)
        shapes, contents = (tuple(bounds.opt for bounds in own) for own in (program.profile, program.value_profile))
        execution = Execution(engine, workspace, shapes, contents)
        execution.addresses = [port.address for port in ports]
        segment, deadline = next(execution.segments(stream)), time.monotonic() + _REFINING_S
        savings, chosen, best = [0.0] * len(groups), frozenset[int](), segment.script
        for change in (frozenset[int]().union(*groups), *groups):
            rival = _script(segment, chosen ^ change, device)
            before, after = _in_turns(device, stream, best, rival)
            if after < before * (1 - _NOISE):
                chosen, best = chosen ^ change, rival
                savings = [
                    (own or before - after) * (group <= chosen) for own, group in zip(savings, groups, strict=True)
                ]
            if time.monotonic() > deadline:
                break
    return savings


def _script(segment: Segment, kernels: Collection[int], device: Device) -> Script:
    return device.script(
        [
            dataclasses.replace(segment.script.current(step), overlap=launch.kernel in kernels)
            for step, launch in enumerate(segment.launches)
        ]
    )


def _in_turns(device: Device, stream: int, *scripts: Script) -> list[float]:
    rounds = [[device.time_us(script, stream, _RUNS_A_ROUND) for script in scripts] for _ in range(_ROUNDS)]
    return [statistics.median(sample for own in turns for sample in own) for turns in zip(*rounds, strict=True)]
