"""`tensorkiln run`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from tensorkiln.cli import arrays, options, outputs, photo_input
from tensorkiln.cli.text import echo, echo_table, shape_text
from tensorkiln.runtime.engine import load


@click.command()
@options.engine_argument
@click.option(
    "-i",
    "--input",
    "input_path",
    metavar="FILE",
    help="An .npz with an array for each input; or, if there is one input, an .npy or a photo.",
)
@click.option("--preprocess", metavar="STEPS", help="How a photo becomes the input, unless the engine takes frames.")
@click.option("-o", "--output", metavar="FILE", help="The .npz to write. Without it, the outputs are only summarised.")
@options.device_option
@options.threads_option
@options.plugins_option()
def run(
    *,
    engine_path: str,
    input_path: str | None,
    preprocess: str | None,
    output: str | None,
    device: str | None,
    threads: int | None,
    plugins: Sequence[str],
) -> None:
    """Run an engine on the arrays in a file, or on a photo. Any state is as after a reset."""
    if output is not None:
        arrays.check_destination(output)
        outputs.refuse_to_overwrite(output, [engine_path, input_path, *plugins])
    engine = load(engine_path, device=device, threads=threads)
    if input_path is None and engine.inputs:
        names = ", ".join(repr(info.name) for info in engine.inputs)
        raise click.UsageError(f"Give --input, with arrays for {names}.")
    if input_path is not None and photo_input.is_photo(input_path):
        inputs = photo_input.read_photo(input_path, engine, preprocess)
    elif preprocess is not None:
        raise click.UsageError("--preprocess is only for a photo as --input.")
    else:
        inputs = {} if input_path is None else arrays.read_inputs(input_path, engine.inputs)
    results = engine.context().run(inputs)
    if output is not None:
        arrays.write_outputs(output, results)
        echo(f"Wrote {output}")
    rows = [
        (
            name,
            array.dtype.name + shape_text(array.shape),
            f"from {float(array.min()):.6g} to {float(array.max()):.6g}" if array.size else "",
        )
        for name, array in results.items()
    ]
    echo_table(rows, "<<<")
