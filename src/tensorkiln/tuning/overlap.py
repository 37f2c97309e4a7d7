"""Deciding whether a program's launches overlap.

Starting each kernel while the one before it ends hides its launch, but its blocks then settle wherever there is
room rather than evenly. Which matters more shows only in the whole program, so that is timed both ways.
"""

from __future__ import annotations

import dataclasses
import logging
import statistics
from collections.abc import Mapping

from tensorkiln.backends.base import Backend, digest
from tensorkiln.plan.schema import Launch, Plugin, Program, Read
from tensorkiln.runtime.execution import Execution
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.tuning.assembly import Assembled
from tensorkiln.tuning.cache import Cache, Verdict
from tensorkiln.tuning.pool import Failure, Job, Pool
from tensorkiln.tuning.trial import opened_device

log = logging.getLogger(__name__)

_DEADLINE_S = 120.0
_ROUNDS, _RUNS_A_ROUND = 3, 8
_FILLER = 0x1D
"""Makes a small number in every float type."""


def with_best_overlap(program: Program, assembled: Assembled, backend: Backend, cache: Cache, timer: Pool) -> Program:
    if any(isinstance(step, Read | Plugin) for step in program.steps):
        return program  # Made-up data would not take the path that real data takes.
    variants = [with_overlap(program, overlap=overlap) for overlap in (False, True)]
    keys = [digest(backend.device_id, *assembled.modules.values(), variant) for variant in variants]
    times = [verdict.time_us for verdict in map(cache.verdict, keys) if verdict and verdict.time_us is not None]
    if len(times) < len(variants):
        job = Job(_time_programs, (backend, variants, assembled.modules, assembled.weights.size), _DEADLINE_S)
        ((_, times),) = timer.run([job])
        if isinstance(times, Failure):
            log.debug("Launches don't overlap, as the whole engine could not be timed: %s", times.reason)
            return variants[0]
        for key, time_us in zip(keys, times, strict=True):
            cache.keep_verdict(key, Verdict(time_us))
    log.debug("The whole engine takes %.1f us with launches apart, and %.1f us with them overlapping.", *times)
    return variants[times.index(min(times))]


def with_overlap(program: Program, *, overlap: bool) -> Program:
    steps = (dataclasses.replace(step, overlap=overlap) if isinstance(step, Launch) else step for step in program.steps)
    return dataclasses.replace(program, steps=tuple(steps))


def _time_programs(
    backend: Backend, programs: list[Program], modules: Mapping[str, bytes], weights_bytes: int
) -> list[float]:
    """In a worker, on made-up data. The programs differ in their steps alone, and take turns."""
    device, first = opened_device(backend), programs[0]
    with device.active():
        weights, *ports = map(device.allocate, [weights_bytes, *(region.bytes for region in first.ports)])
        engines = [LoadedEngine([program], modules, weights, device) for program in programs]
        workspace = engines[0].new_workspace()
        stream = workspace.stream.handle
        for buffer in (weights, workspace.arena, *ports):
            device.fill(buffer.address, _FILLER, buffer.bytes, stream)
        shapes, contents = (tuple(bounds.opt for bounds in own) for own in (first.profile, first.value_profile))
        executions = [Execution(engine, workspace, shapes, contents) for engine in engines]
        times: list[list[float]] = [[] for _ in programs]
        for _ in range(_ROUNDS):
            for execution, samples in zip(executions, times, strict=True):
                execution.addresses = [port.address for port in ports]
                samples += device.time_us(execution, stream, _RUNS_A_ROUND)
    return [round(statistics.median(samples), 3) for samples in times]
