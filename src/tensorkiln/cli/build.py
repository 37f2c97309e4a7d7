"""`tensorkiln build`."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import tensorkiln
from tensorkiln.cli import options, outputs
from tensorkiln.cli.text import echo, size_text
from tensorkiln.plan.archive import check_destination


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="ENGINE", help="The default is the model's name with .engine, in this folder.")
@options.build_options
@options.plugins_option()
@click.option("-v", "--verbose", is_flag=True, help="Log every tactic with its time, or why it was skipped.")
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def build(
    *, model: str, output: str | None, plugins: Sequence[str], verbose: bool, quiet: bool, **keywords: Any
) -> None:
    """Compile a model into an engine.

    MODEL is an ONNX file, a .pt2 file, Caffe's NAME.prototxt with NAME.caffemodel beside it, or a language model's
    hub name or folder.
    """
    started = time.perf_counter()
    logging.getLogger("tensorkiln").setLevel(logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO)
    if output is None:
        from tensorkiln.frontends.language.sources import is_language_model  # Other commands need no compiler.

        output = f"{Path(model).absolute().name if is_language_model(model) else Path(model).stem}.engine"
    check_destination(output)
    source: Any = model
    others = list(plugins)
    if model.endswith(".prototxt"):
        from tensorkiln.trt8.caffe import standalone

        source = standalone.as_model(model, is_batch_dynamic=bool(keywords["shapes"]))
        others += [model, standalone.weights_file(model)]
    outputs.check_build_paths(source, keywords, *others, engine=output)
    engine = tensorkiln.build(source, progress=not quiet, **keywords)
    engine.save(output)
    if not quiet:
        size = size_text(Path(output).stat().st_size)
        echo(f"Wrote {output} ({size}) for {', '.join(engine.devices)} in {time.perf_counter() - started:.1f} s")
