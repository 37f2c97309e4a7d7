"""`tensorkiln bench`."""

from __future__ import annotations

import json
import math
from typing import Any

import click
import numpy as np

from tensorkiln.cli import arrays, options
from tensorkiln.cli.text import echo, echo_table, shape_text
from tensorkiln.runtime.cpu import CpuDevice
from tensorkiln.runtime.engine import load
from tensorkiln.runtime.probe import Probe
from tensorkiln.runtime.samples import random_sample


@click.command()
@options.engine_argument
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=options.parse_profiles,
    metavar="[NAME=]SHAPE",
    help="The shape of a random input, or a named dimension's size. The default is what the engine is tuned for.",
)
@click.option("-i", "--input", "input_path", metavar="FILE", help="Time with the arrays of this .npz or .npy instead.")
@click.option(
    "--seconds", type=click.FloatRange(0, 86400), default=2.0, show_default=True, help="How long to time for."
)
@click.option("--layers", is_flag=True, help="Also time each kernel by itself.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.device_option
@options.threads_option
@options.plugins_option(expose_value=False)
def bench(
    *,
    engine_path: str,
    shapes: list[dict[str, Any]],
    input_path: str | None,
    seconds: float,
    layers: bool,
    as_json: bool,
    device: str | None,
    threads: int | None,
) -> None:
    """Time an engine, with its inputs already on the device."""
    if len(shapes) > 1 or any(isinstance(given, list) for given in shapes[0].values()) or (shapes[0] and input_path):
        raise click.UsageError("Give either one --shape for each input, or --input.")
    if math.isnan(seconds):
        raise click.BadParameter("it must be a number.", param_hint="--seconds")
    engine = load(engine_path, device=device, threads=threads)
    loaded = engine._load()
    if input_path:
        inputs, lengths = arrays.read_inputs(input_path, engine.inputs), tuple[int, ...]()
    else:
        inputs, lengths = random_sample(loaded.programs, shapes[0])
    probe = Probe(loaded, inputs, lengths)
    times_ms = np.array(probe.runs_us(seconds)) / 1000
    report: dict[str, Any] = {
        "device": loaded.device.name,
        "target": engine.device,
        "shapes": {name: list(array.shape) for name, array in inputs.items()},
        "state": {name: list(shape) for name, shape in probe.state.shapes.items()},
        "runs": len(times_ms),
        "min_ms": float(times_ms.min()),
        "median_ms": float(np.median(times_ms)),
        "p99_ms": float(np.percentile(times_ms, 99)),
    }
    if layers:
        program = (engine.device, probe.execution.number)
        own = [kernel for kernel in engine.inspect()["kernels"] if (kernel["device"], kernel["profile"]) == program]
        timed = zip(own, probe.kernels_us(seconds), strict=True)
        # An engine's floors on the CPU are those of one core.
        cores = loaded.device.threads if isinstance(loaded.device, CpuDevice) else 1
        report["kernels"] = [
            kernel | {"time_us": time_us, "floor_us": kernel["work"]["floor_us"] / cores} for kernel, time_us in timed
        ]
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _echo_report(report)


def _echo_report(report: dict[str, Any]) -> None:
    if kernels := report.get("kernels"):
        total_us = sum(kernel["time_us"] for kernel in kernels) or 1
        rows = [
            (
                str(number),
                f"{kernel['time_us']:.1f}",
                f"{kernel['floor_us']:.1f}",
                f"{kernel['time_us'] / total_us:.1%}",
                kernel["kind"],
                kernel["tactic"],
                ", ".join(kernel["layers"]),
            )
            for number, kernel in enumerate(kernels)
        ]
        echo_table([("#", "us", "floor", "share", "kind", "tactic", "layers"), *rows], ">>>><<<")
        echo(f"Each repeated by itself, with a warm cache, the kernels add up to {total_us / 1000:.3f} ms.")
    echo(f"Device:  {report['device']}, with the code for {report['target']}")
    echo("Inputs:  " + ", ".join(f"{name} {shape_text(shape)}" for name, shape in report["shapes"].items()))
    if report["state"]:
        echo("State:   " + ", ".join(dict.fromkeys(map(shape_text, report["state"].values()))) + " before each run")
    echo(
        f"Latency: median {report['median_ms']:.3f} ms, least {report['min_ms']:.3f} ms, "
        f"99th percentile {report['p99_ms']:.3f} ms, over {report['runs']:,} runs"
    )
