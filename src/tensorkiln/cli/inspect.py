"""`tensorkiln inspect`."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

import click

import tensorkiln
from tensorkiln import files, shell
from tensorkiln.cli import options, outputs
from tensorkiln.cli.page import page
from tensorkiln.cli.text import echo, echo_table, shape_text, size_text
from tensorkiln.errors import Error
from tensorkiln.plan.archive import is_onnx
from tensorkiln.runtime.engine import load

_LONGEST_VALUE = 80


@click.command(short_help="Show what is in an engine, or in a model and how to build it.")
@click.argument("path", metavar="ENGINE|MODEL")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", metavar="FILE", help="Write a web page with the graph, times, tactics and arena instead.")
@options.plugins_option()
def inspect(*, path: str, as_json: bool, html: str | None, plugins: Sequence[str]) -> None:
    """Show an engine's inputs, outputs, kernels, waits for the host and memory. It needs no device.

    For an ONNX model or a .pt2 file, show its inputs, outputs and operators, what is not supported, and a command that
    builds it.
    """
    is_model = is_onnx(path) or (path.endswith(".onnx") and not os.path.lexists(path)) or files.is_pt2(path)
    if is_model and html is not None:
        raise click.UsageError("--html is for an engine. Build one from the model first.")
    report = tensorkiln.inspect(path) if is_model else load(path, lazy=True).inspect()
    if report.get("build_command"):
        report["build_command"] += "".join(f" --plugins {shell.quote(own)}" for own in plugins)
    if html is not None:
        outputs.refuse_to_overwrite(html, [path, *plugins])
        with files.writing("the page", html, Error), files.replacing(html) as stream:
            stream.write(page(report))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    elif html is None:
        (_echo_model if is_model else _echo_engine)(report)
    else:
        echo(f"Wrote {html}")


def _echo_model(report: dict[str, Any]) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    producer = f", written by {report['producer']}" * bool(report["producer"])
    echo(report["model"] + f" with opsets {opsets}" * bool(opsets) + producer)
    for heading in ("inputs", "outputs"):
        echo()
        echo(heading.capitalize())
        echo_table([(item["name"], _declared(item)) for item in report[heading]], "<<")
    _echo_metadata(report["metadata"])
    echo()
    echo("Operators")
    echo_table([(str(count), name) for name, count in report["operators"].items()], "><")
    echo()
    if report["problem"] is not None:
        for line in report["problem"].splitlines():
            echo(line)
        return
    sizes = " Its sizes are examples, and a shape may also be min:opt:max." * bool(report["build_options"])
    echo(f"Every operator is supported, and this command builds it.{sizes}")
    echo(f"  {report['build_command']}")


def _declared(port: dict[str, Any]) -> str:
    shape = "" if port["shape"] is None else shape_text(["?" if size is None else size for size in port["shape"]])
    return f"{port['dtype'] or '?'}{shape}"


def _echo_metadata(metadata: dict[str, str]) -> None:
    if metadata:
        echo()
        echo("Metadata")
        echo_table(
            [
                (key, text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "...")
                for key, text in metadata.items()
            ],
            "<<",
        )


def _echo_engine(report: dict[str, Any]) -> None:
    devices = [target["device"] for target in report["targets"]]
    echo(f"{report['model']} for {', '.join(devices)} in {report['precision']}, built by {report['producer']}")
    for item in report["inputs"]:
        if item["preprocess"] is not None:
            echo(f"Input {item['name']!r} takes frames, and preprocesses them: {item['preprocess']}")
        if item["marks_real"] is not None:
            echo(f"Input {item['name']!r} is the padding mask: tokens where it is {1 - item['marks_real']} give zeros")
    for note in report["notes"]:
        echo(note)
    for heading in ("inputs", "outputs"):
        echo()
        echo(heading.capitalize())
        echo_table(
            [(item["name"], item["dtype"] + shape_text(item["shape"]), _profile(item)) for item in report[heading]],
            "<<<",
        )
    _echo_state(report["state"])
    _echo_metadata(report["metadata"])
    echo()
    echo(f"The rows of a batch are {'' if report['independent_rows'] else 'not '}proved independent.")
    profiles = sorted({kernel["profile"] for kernel in report["kernels"]})
    for device, profile in itertools.product(devices, profiles):
        echo()
        echo("Kernels" + f" of profile {profile}" * (len(profiles) > 1) + f" for {device}" * (len(devices) > 1))
        kernels, waits = (
            [own for own in report[part] if (own["device"], own["profile"]) == (device, profile)]
            for part in ("kernels", "host_waits")
        )
        _echo_kernels(kernels)
        _echo_slow_kernels(kernels)
        _echo_host_waits(waits)
    if report["plugins"]:
        echo()
        echo("Needs the plugins " + ", ".join(report["plugins"]))
    memory = {name.removesuffix("_bytes"): size_text(size) for name, size in report["memory"].items()}
    echo()
    echo("Memory")
    arena = ("arena", memory["arena"], f"for each context; live tensors peak at {memory['peak_live']}")
    state = [("state", memory["state"], "for each context")] * bool(report["state"])
    echo_table([("weights", memory["weights"], ""), ("code", memory["code"], ""), arena, *state], "<><")
    if len(devices) > 1:
        parts = ("weights", "code", "arena")
        rows = [(own["device"], *(size_text(own[f"{part}_bytes"]) for part in parts)) for own in report["targets"]]
        echo()
        echo("What each device uses of that")
        echo_table([("device", *parts), *rows], "<>>>")


def _echo_state(state: list[dict[str, Any]]) -> None:
    rows = [
        (
            f"{own['input']} = {own['output']}",
            own["dtype"] + shape_text(own["shape"]),
            "" if own["axis"] is None else f"axis {own['axis']} grows to {own['capacity']}",
        )
        for own in state
    ]
    if rows:
        echo()
        echo("State")
        echo_table(rows, "<<<")


def _echo_kernels(kernels: list[dict[str, Any]]) -> None:
    rows = [
        (
            str(number),
            kernel["kind"],
            kernel["precision"],
            kernel["tactic"],
            "-" if kernel["time_us"] is None else f"{kernel['time_us']:.1f}",
            kernel["result"],
            ", ".join(kernel["layers"]),
        )
        for number, kernel in enumerate(kernels)
    ]
    echo_table([("#", "kind", "precision", "tactic", "tuned us", "result", "layers"), *rows], "><<<><<")


def _echo_slow_kernels(kernels: list[dict[str, Any]]) -> None:
    slow = [(number, own) for number, own in enumerate(kernels) if own["far_from_floor"]]
    rows = [
        (str(number), own["kind"], f"{own['time_us']:.1f}", f"{own['work']['floor_us']:.1f}", ", ".join(own["layers"]))
        for number, own in sorted(slow, key=lambda pair: pair[1]["work"]["floor_us"] - pair[1]["time_us"])
    ]
    if rows:
        echo()
        echo("Far from their floors")
        echo_table([("#", "kind", "tuned us", "floor us", "layers"), *rows], "><>><")


def _echo_host_waits(waits: list[dict[str, Any]]) -> None:
    rows = [
        (
            "-" if own["after_kernel"] is None else str(own["after_kernel"]),
            ("to read sizes" if own["kind"] == "read" else "to call a plugin") + ", in a loop" * own["in_loop"],
            ", ".join(own["layers"]),
        )
        for own in waits
    ]
    if rows:
        echo()
        echo("Waits for the host")
        echo_table([("after #", "why", "layers"), *rows], "><<")


def _profile(item: dict[str, Any]) -> str:
    def spelled(own: dict[str, Any]) -> str:
        if own["min"] == own["max"]:
            return shape_text(own["min"])
        return ", ".join(f"{bound} {shape_text(own[bound])}" for bound in ("min", "opt", "max"))

    if item.get("values"):
        return "holds " + spelled(item["values"])
    is_fixed = all(isinstance(size, int) for size in item["shape"])
    return "" if is_fixed else "; ".join(map(spelled, item.get("profiles", ())))
