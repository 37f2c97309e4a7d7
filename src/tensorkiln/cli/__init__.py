"""The `tensorkiln` command. It exits with 0, with 1 after one message for a failure, or with 2 for wrong usage."""

from __future__ import annotations

import io
import logging
import sys

import click

from tensorkiln._version import __version__
from tensorkiln.cli.batch import batch
from tensorkiln.cli.bench import bench
from tensorkiln.cli.bridge import bridge
from tensorkiln.cli.build import build
from tensorkiln.cli.doctor import doctor
from tensorkiln.cli.generate import generate
from tensorkiln.cli.inspect import inspect
from tensorkiln.cli.run import run
from tensorkiln.cli.serve import serve
from tensorkiln.cli.shim import shim, shimmed_arguments
from tensorkiln.cli.trtexec import trtexec
from tensorkiln.cli.verify import verify
from tensorkiln.errors import Error
from tensorkiln.interfaces import Interface, using
from tensorkiln.text import printable


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + printable(record.getMessage()), err=True)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="tensorkiln")
def command() -> None:
    """Compile ONNX models into fast engines for NVIDIA GPUs and CPUs, and run them."""
    click.get_current_context().with_resource(using(Interface.COMMAND_LINE))


for _subcommand in (build, run, generate, bench, batch, serve, inspect, verify, doctor, shim, trtexec, bridge):
    command.add_command(_subcommand)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may have letters that its encoding lacks.
    arguments = [*shimmed_arguments(sys.argv[0]), *sys.argv[1:]]
    if arguments[:1] != [trtexec.name]:  # It has a log of its own.
        log = logging.getLogger("tensorkiln")
        log.addHandler(_Log())
        log.setLevel(logging.INFO)
    try:
        # Given the arguments, click does not expand wildcards in them, as it would on Windows.
        command(arguments, prog_name="tensorkiln")
    except Error as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(1)
    except MemoryError:
        click.echo("error: This machine is out of memory. Free some, or use smaller shapes.", err=True)
        sys.exit(1)
