"""Running Windows programs under wine, in the prefix that `make test-windows` sets up."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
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


def start():
    """Make the prefix if there is none, and start wine's services, which would else hold a program's pipes open.

    They end by themselves, soon after the last program does.
    """
    Path(_SETTINGS["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)
    detached = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run(["wineserver", "-p30"], env=_environment(), check=False, **detached)  # It may be running.
    subprocess.run(["wine", "cmd", "/c", "exit"], env=_environment(), check=True, timeout=_DEADLINE_S, **detached)


def run(program, *arguments, env=None, cwd=None):
    """`env` adds variables. Output is read as UTF-8, with any other bytes spelled out."""
    start()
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
