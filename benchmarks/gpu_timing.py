"""Timing engines and their peers on a GPU, in turns, with the outputs checked."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import tensorkiln as tk

TOLERANCE = 1e-2
ROUNDS, RUNS_A_ROUND = 7, 30

Runner = tuple[Callable[[], object], torch.Tensor]
"""Something that queues one inference on the current stream, and the tensor that it fills."""


def write_onnx(network: torch.nn.Module, example: Mapping[str, torch.Tensor], path: Path) -> None:
    """With a dynamic batch."""
    axes = {name: {0: "batch"} for name in example}
    arguments = {"input_names": list(example), "output_names": ["out"], "dynamic_axes": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, tuple(example.values()), path, dynamo=False, opset_version=17, **arguments)


def build(path: Path, shapes: Mapping[str, Any], title: str) -> tk.Engine:
    started = time.perf_counter()
    engine = tk.build(path, device="cuda", precision="fp16", shapes=shapes)
    print(f"built {title} in {time.perf_counter() - started:.1f} s", flush=True)
    return engine


def in_cuda_graph(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Runner:
    for _ in range(3):
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*inputs)
    return (lambda keep=(inputs, function): graph.replay()), result


def bound(engine: tk.Engine, inputs: Mapping[str, torch.Tensor]) -> Runner:
    context, stream = engine.context(), torch.cuda.current_stream()
    (result,) = context.bind(inputs).values()
    return (lambda: context.enqueue(stream)), torch.from_dlpack(result)


def median_ms(runners: dict[str, Runner]) -> dict[str, float]:
    """The contestants take turns, so that all see the same clocks and temperature."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, (run, _result) in runners.items():
            events = [torch.cuda.Event(enable_timing=True) for _ in range(RUNS_A_ROUND + 1)]
            for event in events:
                run()
                event.record()
            torch.cuda.synchronize()
            times[name] += [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]
    return {name: statistics.median(samples) for name, samples in times.items()}


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((got.float() - wanted).norm() / wanted.norm()).item()


def compare(title: str, ours: dict[str, Runner], peers: dict[str, Runner], wanted: torch.Tensor) -> None:
    runners = ours | peers
    times = median_ms(runners)
    fastest_peer = min(times[name] for name in peers)
    for name, (_, result) in runners.items():
        error = relative_error(result, wanted)
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} is wrong for {title}: its relative error is {error:.1e}")
        ratio = fastest_peer / times[name]
        print(f"{title:<20}{name:<20}{times[name]:7.3f} ms{ratio:6.2f}x   error {error:.1e}", flush=True)
