"""`tensorkiln build`."""

from __future__ import annotations

import logging
import time
from pathlib import Path

import click

import tensorkiln
from tensorkiln.cli import options
from tensorkiln.cli.arrays import refuse_to_overwrite
from tensorkiln.cli.text import echo, size_text
from tensorkiln.plan.archive import check_destination


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="ENGINE", help="The default is the model's name with .engine, in this folder.")
@click.option(
    "--device",
    default="auto",
    show_default=True,
    help="auto, cpu, cuda or cuda:N; for another machine, sm_NN, cpu:avx2 or cpu:avx512.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "bf16"], case_sensitive=False),
    default="fp32",
    show_default=True,
    help="Inputs and outputs keep the model's types.",
)
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=options.parse_shapes,
    metavar="NAME=SHAPE",
    help="For a dynamic input: x=1x3x224x224, or three shapes as min:opt:max. Repeat for each input.",
)
@click.option(
    "--tf32/--no-tf32", default=True, help="Whether FP32 products on a GPU may use TF32. They may by default."
)
@click.option(
    "--workspace",
    callback=options.parse_bytes,
    metavar="BYTES",
    help="The most scratch memory for one kernel, such as 16M. The default is no limit.",
)
@click.option(
    "-O",
    "--optimization-level",
    type=click.IntRange(0, 5),
    default=3,
    show_default=True,
    help="0 times nothing; 5 times the most tactics.",
)
@click.option(
    "--cache-dir",
    metavar="FOLDER",
    help="For code and timings. The default is $TENSORKILN_CACHE_DIR or ~/.cache/tensorkiln.",
)
@click.option("-v", "--verbose", is_flag=True, help="Log every tactic with its time, or why it was skipped.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def build(
    *,
    model: str,
    output: str | None,
    device: str,
    precision: str,
    shapes: options.Shapes,
    tf32: bool,
    workspace: int | None,
    optimization_level: int,
    cache_dir: str | None,
    verbose: bool,
    quiet: bool,
) -> None:
    """Compile an ONNX model into an engine."""
    started = time.perf_counter()
    logging.getLogger("tensorkiln").setLevel(logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO)
    output = f"{Path(model).stem}.engine" if output is None else output
    check_destination(output)
    refuse_to_overwrite(output, model)
    engine = tensorkiln.build(
        model,
        device=device,
        precision=precision,
        shapes={name: given[0] if len(given) == 1 else given for name, given in shapes.items()},
        tf32=tf32,
        workspace=workspace,
        optimization_level=optimization_level,
        cache_dir=cache_dir,
        progress=not quiet,
    )
    engine.save(output)
    if not quiet:
        size = size_text(Path(output).stat().st_size)
        echo(f"Wrote {output} ({size}) for {engine.device} in {time.perf_counter() - started:.1f} s")
