"""`tensorkiln trtexec`: the flags and reports of NVIDIA's trtexec, over `tensorkiln.trt`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

import click

from tensorkiln.cli import options


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@options.trt_option
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def trtexec(*, trt: str, arguments: Sequence[str]) -> None:
    """Build and time engines with the flags of TensorRT's trtexec."""
    from tensorkiln.cli.trtexec.session import run  # Other commands run without TensorRT's API.

    sys.exit(0 if run(importlib.import_module(options.TRT_APIS[trt]), arguments) else 1)
