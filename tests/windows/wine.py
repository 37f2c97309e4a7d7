"""Running Windows programs under wine, in the prefix that `make test-windows` sets up."""

import contextlib
import functools
import os
import subprocess
from pathlib import Path

from tests.support.paths import ROOT

FOLDER = ROOT / "build" / "windows"
PYTHON = FOLDER / "python" / "python.exe"

_SETTINGS = {
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEARCH": "win64",
    "WINEDEBUG": "-all",
    # Without mscoree and mshtml, wine fetches neither Mono nor Gecko. Without its debugger, a crash just ends the
    # program. NumPy needs functions that only Microsoft's own ucrtbase has.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d;ucrtbase=n,b",
    # File names are UTF-8 outside, and the code page is 1252 inside.
    "LC_ALL": "C.UTF-8",
    "PYTHONIOENCODING": "utf-8",
    "OPENBLAS_NUM_THREADS": "1",
}
_HOST_ONLY = ("PYTHON", "DISPLAY", "WAYLAND_DISPLAY", "TENSORKILN_CACHE_DIR")
_DEADLINE_S = 300


def windows_path(path):
    """How a program under wine spells a path of this machine."""
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def _environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(_HOST_ONLY)} | _SETTINGS


@contextlib.contextmanager
def running():
    """Make the prefix if there is none, and keep wine's services up.

    Started by a program, they would hold its pipes open; and a program that starts just as they end fails.
    """
    Path(_SETTINGS["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)
    detached = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    call = functools.partial(subprocess.run, env=_environment(), timeout=_DEADLINE_S, **detached)

    def stop():
        for flag in ("--kill", "--wait"):
            call(["wineserver", flag], check=False)

    stop()
    call(["wineserver", "--persistent"], check=True)
    try:
        # Once in a while wine fails to start a process.
        if call(["wine", "cmd", "/c", "exit"], check=False).returncode:
            call(["wine", "cmd", "/c", "exit"], check=True)
        yield
    finally:
        stop()


def run(program, *arguments, env=None, cwd=None):
    """Inside `running`. `env` adds variables. Output is read as UTF-8, with any other bytes spelled out."""
    return subprocess.run(
        ["wine", program, *map(str, arguments)],
        env=_environment() | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        timeout=_DEADLINE_S,
        check=False,
    )
