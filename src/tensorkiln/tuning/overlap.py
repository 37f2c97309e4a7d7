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
from tensorkiln.plan.schema import Launch, Program
from tensorkiln.runtime.loaded import LoadedProgram, Specialisation
from tensorkiln.tuning.assembly import Assembled
from tensorkiln.tuning.cache import Cache, Verdict
from tensorkiln.tuning.pool import Failure, Job, Pool
from tensorkiln.tuning.trial import opened_device

log = logging.getLogger(__name__)

_DEADLINE_S = 120.0
_ROUNDS, _RUNS_A_ROUND = 3, 8
_FILLER = 0x1D
"""Makes a small number in every float type."""


def with_best_overlap(assembled: Assembled, backend: Backend, cache: Cache, timer: Pool) -> Program:
    variants = [_with_overlap(assembled.program, overlap=overlap) for overlap in (False, True)]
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


def _with_overlap(program: Program, *, overlap: bool) -> Program:
    steps = (dataclasses.replace(step, overlap=overlap) if isinstance(step, Launch) else step for step in program.steps)
    return dataclasses.replace(program, steps=tuple(steps))


def _time_programs(
    backend: Backend, programs: list[Program], modules: Mapping[str, bytes], weights_bytes: int
) -> list[float]:
    """In a worker, on made-up data. The programs differ in their steps alone, and take turns."""
    device, first = opened_device(backend), programs[0]
    with device.active():
        stream = device.new_stream()
        sizes = [weights_bytes, first.arena_bytes, *(region.bytes for region in first.ports)]
        weights, arena, *ports = buffers = [device.allocate(size) for size in sizes]
        for buffer in buffers:
            device.fill(buffer.address, _FILLER, buffer.bytes, stream.handle)
        functions, shapes = device.load(modules, first.entries), tuple(bounds.opt for bounds in first.profile)
        scripts = [
            Specialisation(LoadedProgram(program, device, functions, weights), shapes, arena) for program in programs
        ]
        times: list[list[float]] = [[] for _ in programs]
        for _ in range(_ROUNDS):
            for launches, samples in zip(scripts, times, strict=True):
                launches.point_at([port.address for port in ports])
                samples += device.time_us(launches.script, stream.handle, _RUNS_A_ROUND)
    return [round(statistics.median(samples), 3) for samples in times]
