"""Timing contestants in turns, and measuring their errors."""

import itertools
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

_ROUNDS, _TURN_MS, _FEWEST_RUNS, _MOST_RUNS = 10, 20, 4, 40
_LONG_MS = 100
_HEAD_START_CYCLES = 60_000
"""For each run. The host queues runs meanwhile, or a single layer would be timed at the pace of its launches."""
_POWER = ("nvidia-smi", "--query-gpu=enforced.power.limit,power.default_limit", "--format=csv,noheader,nounits")


class Contestant(Protocol):
    def runs_ms(self, count: int) -> list[float]: ...

    def outputs(self) -> Sequence[torch.Tensor]: ...


@dataclass(frozen=True)
class Runner:
    run: Callable[[], object]
    """Queues one inference on the current stream."""
    results: Sequence[torch.Tensor]

    def outputs(self) -> Sequence[torch.Tensor]:
        return self.results

    def runs_ms(self, count: int) -> list[float]:
        """Back to back, after one more that is not timed. A lone run on the CPU is too long to need that."""
        if not self.results[0].is_cuda:
            ends = [time.perf_counter()] * (count == 1)
            ends += [(self.run(), time.perf_counter())[1] for _ in range(count + 1 - len(ends))]
            return [1000 * (stop - start) for start, stop in itertools.pairwise(ends)]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        torch.cuda._sleep(_HEAD_START_CYCLES * count)
        for event in events:
            self.run()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]


def median_ms(contestants: Mapping[str, Contestant]) -> dict[str, float]:
    """They take turns, forwards and then backwards, so that all see the same clocks and temperature."""
    first_ms = {name: min(own.runs_ms(2)) for name, own in contestants.items()}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for name in [*contestants, *reversed(contestants)] * (_ROUNDS // 2):
        count = min(max(int(_TURN_MS / first_ms[name]), _FEWEST_RUNS), _MOST_RUNS)
        times[name] += contestants[name].runs_ms(1 if min(first_ms.values()) > _LONG_MS else count)
    return {name: statistics.median(samples) for name, samples in times.items()}


def relative_error(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    """The worst output's, by the L2 norm. One NaN makes it NaN."""
    errors = [(own.to(right) - right).norm() / right.norm() for own, right in zip(got, wanted, strict=True)]
    return torch.stack(errors).max().item()


def power_limits(uuid: str) -> dict[str, float]:
    """A shared host can lower a card's, which slows the contestants unequally. It is empty if the card won't tell."""
    try:
        answer = subprocess.run([*_POWER, f"--id=GPU-{uuid}"], capture_output=True, text=True, check=True, timeout=60)
        limit, default = map(float, answer.stdout.split(","))
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    return {"limit_w": limit, "default_limit_w": default}


def machine(device: str) -> dict[str, Any]:
    if device == "cpu":
        threads = "one thread" if (cores := len(os.sched_getaffinity(0))) == 1 else f"{cores} threads"
        return {"name": f"CPU with {torch.backends.cpu.get_cpu_capability()}, {threads}, torch {torch.__version__}"}
    name = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    card = torch.cuda.get_device_properties(torch.device(device))
    # Two transfers a cycle, at a clock in kHz, on a bus in bits.
    bytes_per_ms = 2 * card.memory_clock_rate * card.memory_bus_width // 8
    return {"name": name, "bytes_per_ms": bytes_per_ms} | power_limits(str(card.uuid))
