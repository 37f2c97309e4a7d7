"""`tensorkiln inspect`."""

from __future__ import annotations

import json
from typing import Any

import click

from tensorkiln.cli import options
from tensorkiln.cli.text import echo, echo_table, shape_text, size_text
from tensorkiln.plan.archive import read_engine
from tensorkiln.plan.report import describe


@click.command()
@options.engine_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(*, engine_path: str, as_json: bool) -> None:
    """Show an engine's inputs, outputs, kernels and memory. It needs no device."""
    report = describe(read_engine(engine_path))
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    echo(f"{report['model']} for {report['device']} in {report['precision']}, built by {report['producer']}")
    for note in report["notes"]:
        echo(note)
    for heading in ("inputs", "outputs"):
        echo()
        echo(heading.capitalize())
        echo_table(
            [(item["name"], item["dtype"] + shape_text(item["shape"]), _profile(item)) for item in report[heading]],
            "<<<",
        )
    echo()
    echo("Kernels")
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
        for number, kernel in enumerate(report["kernels"])
    ]
    echo_table([("#", "kind", "precision", "tactic", "tuned us", "result", "layers"), *rows], "><<<><<")
    memory = {name.removesuffix("_bytes"): size_text(size) for name, size in report["memory"].items()}
    echo()
    echo("Memory")
    arena = ("arena", memory["arena"], f"for each context; live tensors peak at {memory['peak_live']}")
    echo_table([("weights", memory["weights"], ""), ("code", memory["code"], ""), arena], "<><")


def _profile(item: dict[str, Any]) -> str:
    if item.get("min") == item.get("max"):
        return ""
    return ", ".join(f"{bound} {shape_text(item[bound])}" for bound in ("min", "opt", "max"))
