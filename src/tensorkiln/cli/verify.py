"""`tensorkiln verify`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
from click.core import ParameterSource

import tensorkiln
from tensorkiln.cli import arrays, options, outputs, photo_input
from tensorkiln.cli.text import echo
from tensorkiln.runtime.engine import TensorInfo, load


@click.command(short_help="Compare an engine with its model, and find where it goes wrong.")
@click.argument("model")
@click.option("--engine", "engine_path", metavar="ENGINE", help="The default is to build one, with the flags below.")
@click.option(
    "-i", "--input", "input_path", metavar="FILE", help="An .npz, an .npy or a photo. The default is random inputs."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The most relative L2 error of an output. The default is from 1e-4 for FP32 to 0.15 for INT8.",
)
@options.build_options
@options.plugins_option()
def verify(
    *,
    model: str,
    engine_path: str | None,
    input_path: str | None,
    tolerance: float | None,
    plugins: Sequence[str],
    **keywords: Any,
) -> None:
    """Compare an engine with onnxruntime, onnx.reference or PyTorch, and name the first layer that goes wrong."""
    context = click.get_current_context()
    engine, inputs, preprocess = None, None, None
    photo = input_path if input_path is not None and photo_input.is_photo(input_path) else None
    if photo and not any(keywords["frames"]):
        preprocess = keywords["preprocess"] if keywords["calibration"] else keywords.pop("preprocess")
    if engine_path is None:
        outputs.check_build_paths(model, keywords, input_path, *plugins)
        keywords |= {"progress": True, "shapes": keywords["shapes"] if keywords["shapes"][0] else None}
    else:
        for option in context.command.params:
            is_given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
            if is_given and option.name in keywords and option.name != "device":
                raise click.UsageError(f"{option.opts[-1]} is for a new build, so it can't go with --engine.")
        engine, keywords = load(engine_path, device=keywords["device"]), {}
    if photo:
        engine, keywords = engine or tensorkiln.build(model, **keywords), {}
        inputs = photo_input.read_photo(photo, engine, preprocess)
    elif input_path:
        inputs = arrays.read_inputs(input_path, engine.inputs if engine else _inputs_of(model))
    verification = tensorkiln.verify(model, engine, inputs, tolerance=tolerance, **keywords)
    for line in str(verification).splitlines():
        echo(line)
    context.exit(0 if verification.passed else 1)


def _inputs_of(model: str) -> list[TensorInfo]:
    # Other commands run without the compiler.
    from tensorkiln.frontends.onnx import import_model, read_model
    from tensorkiln.frontends.torch.sources import exported_program

    declared = (exported_program(model) or import_model(*read_model(model))).inputs
    return [TensorInfo(entry.tensor.name, entry.dtype.value, ()) for entry in declared]
