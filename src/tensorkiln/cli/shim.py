"""`tensorkiln shim`.

The stand-ins for TensorRT are written to a folder in the cache, which goes first on the command's PYTHONPATH and PATH.
So child processes find them too, and nothing that is installed is shadowed for any other program.
"""

from __future__ import annotations

import hashlib
import importlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from tensorkiln import files
from tensorkiln.cli import options
from tensorkiln.errors import Error

_DISTRIBUTIONS = ("tensorrt", "tensorrt_cu11", "tensorrt_cu12", "tensorrt_cu13")
_CANNOT_RUN, _NOT_FOUND = 126, 127

# It may be imported by a Python that is too old for tensorkiln itself, and must still explain itself there.
_PACKAGE = '''\
"""Written by `tensorkiln shim`. This is {api}, not NVIDIA's TensorRT."""

import sys as _sys

try:
    import {api} as _api
except ModuleNotFoundError as _error:
    raise ImportError(
        "Under `tensorkiln shim`, tensorrt is tensorkiln's, but %s has no module %s. Install tensorkiln for that "
        "Python, or run the command with %s." % (_sys.executable, _error.name, {python!r})
    ) from None

__version__ = _api.__version__
__getattr__ = _api.__getattr__
__dir__ = _api.__dir__
tensorrt = _sys.modules[__name__ + ".tensorrt"] = _sys.modules[__name__]
'''
_METADATA = "Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: tensorkiln's stand-in for TensorRT\n"


@click.command(context_settings={"allow_interspersed_args": False})
@options.trt_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def shim(*, trt: str, command: Sequence[str]) -> None:
    """Run a command in which `import tensorrt` and `trtexec` are tensorkiln's.

    TENSORKILN_DEVICE picks the device. The exit status is the command's.
    """
    folder, environment = _keep(_stand_ins(trt)), dict(os.environ)
    for variable, part, default in (("PATH", "bin", os.defpath), ("PYTHONPATH", "lib", "")):
        environment[variable] = os.pathsep.join(filter(None, (str(folder / part), environment.get(variable, default))))
    try:
        _become(command, environment)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        cause = "there is no such command" if is_missing else files.explain(error)
        click.echo(f"error: Can't run {command[0]!r}: {cause}. Give a program, as in `-- python script.py`.", err=True)
        sys.exit(_NOT_FOUND if is_missing else _CANNOT_RUN)


def _stand_ins(trt: str) -> dict[str, str]:
    """Each file's text, by its path."""
    api = importlib.import_module(options.TRT_APIS[trt])
    trtexec = [sys.executable, "-P", "-m", "tensorkiln", "trtexec", f"--trt={trt}"]
    texts = {"lib/tensorrt/__init__.py": _PACKAGE.format(api=api.__name__, python=sys.executable)}
    for name in _DISTRIBUTIONS:
        texts[f"lib/{name}-{api.__version__}.dist-info/METADATA"] = _METADATA.format(name=name, version=api.__version__)
    texts["bin/trtexec"] = f'#!/bin/sh\nexec {shlex.join(trtexec)} "$@"\n'
    if sys.platform == "win32":
        texts["bin/trtexec.cmd"] = f"@{subprocess.list2cmdline(trtexec)} %*\r\n"
    return texts


def _keep(texts: Mapping[str, str]) -> Path:
    """The folder is named for its contents, so commands that run at the same time never disturb each other."""
    from tensorkiln.tuning.cache import default_folder  # Other commands run without the compiler.

    folder = default_folder().absolute() / "shims" / hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
    try:
        return _fill(folder, texts)
    except OSError:
        with files.writing("the stand-ins for TensorRT", folder, Error):
            return _fill(Path(tempfile.mkdtemp(prefix="tensorkiln-shim-")), texts)


def _fill(folder: Path, texts: Mapping[str, str]) -> Path:
    if os.pathsep in str(folder):
        raise OSError(f"a folder on PATH can't have {os.pathsep!r} in its name")
    for name, text in texts.items():
        path, contents = folder / name, os.fsencode(text)
        if not path.is_file() or path.read_bytes() != contents:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path, durable=False) as stream:
                stream.write(contents)
        if path.parent.name == "bin" and not os.access(path, os.X_OK):
            path.chmod(0o755)
    return folder


def _become(command: Sequence[str], environment: Mapping[str, str]) -> None:
    if not command[0]:
        raise FileNotFoundError
    if sys.platform == "win32":
        # There is no exec. The console sends Ctrl-C to the command as well, which decides what it means.
        signal.signal(signal.SIGINT, lambda *_: None)
        program = shutil.which(command[0], path=environment["PATH"]) or command[0]
        sys.exit(subprocess.call([program, *command[1:]], env=environment))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, which the command would inherit.
    os.execvpe(command[0], list(command), environment)
