"""Timing contestants on a GPU, in turns."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

import tensorkiln as tk

_ROUNDS, _TURN_MS, _FEWEST_RUNS, _MOST_RUNS = 5, 20, 4, 40


class Runner(NamedTuple):
    run: Callable[[], object]
    """Queues one inference on the current stream."""
    result: torch.Tensor


def in_cuda_graph(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Runner:
    for _ in range(2):
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*inputs)
    return Runner(lambda keep=(inputs, function): graph.replay(), result)


def bound(context: tk.Context, inputs: Mapping[str, torch.Tensor]) -> Runner:
    stream = torch.cuda.current_stream()
    (result,) = context.bind(inputs).values()
    return Runner(lambda: context.enqueue(stream), torch.from_dlpack(result))


def _runs_ms(runner: Runner, count: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        runner.run()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]


def median_ms(runners: Mapping[str, Runner]) -> dict[str, float]:
    """The contestants take turns, so that all see the same clocks and temperature."""
    first_ms = {name: min(_runs_ms(runner, 2)) for name, runner in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _, (name, runner) in itertools.product(range(_ROUNDS), runners.items()):
        times[name] += _runs_ms(runner, min(max(int(_TURN_MS / first_ms[name]), _FEWEST_RUNS), _MOST_RUNS))
    return {name: statistics.median(samples) for name, samples in times.items()}


def host_us(call: Callable[[], object], count: int = 300) -> float:
    """The median time until a call returns. The card catches up every few calls, so that no queue is ever full."""
    times = []
    for number in range(count):
        if number % 10 == 0:
            torch.cuda.synchronize()
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((got.float() - wanted).norm() / wanted.norm()).item()
