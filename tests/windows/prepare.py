"""Setting up a wine prefix, and a Windows Python that imports tensorkiln from this tree."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

from tests.windows import wine

_VERSION = "3.11"


async def install_python(downloads):
    """From conda-forge, by the conda project's own library, so that no conda program need be installed."""
    platform, gateway = rattler.Subdir("win-64"), rattler.Gateway(cache_dir=downloads)
    packages = await rattler.solve(["conda-forge"], [f"python {_VERSION}.*"], gateway, platforms=[platform, "noarch"])
    await rattler.install(packages, wine.PYTHON.parent, cache_dir=downloads, platform=platform, show_progress=False)


def install_wheels(folder):
    project = tomllib.loads((wine.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    command += ["--platform", "win_amd64", "--python-version", _VERSION, "--only-binary", ":all:"]
    command += ["--constraint", wine.ROOT / "requirements.lock", "--target", folder, "--upgrade"]
    subprocess.run([*command, *project["dependencies"]], check=True)
    (folder / "tensorkiln.pth").write_text(os.path.relpath(wine.ROOT / "src", folder) + "\n", encoding="utf-8")


def configure():
    with wine.running():
        return wine.run("winecfg", "-v", "win10")


def main():
    if not shutil.which("wine"):
        sys.exit("These tests need wine. On Debian: apt-get install --no-install-recommends wine wine64")
    shutil.rmtree(wine.PYTHON.parent, ignore_errors=True)
    with ThreadPoolExecutor() as threads, tempfile.TemporaryDirectory() as downloads:
        configured = threads.submit(configure)
        asyncio.run(install_python(Path(downloads)))
        install_wheels(wine.PYTHON.parent / "Lib" / "site-packages")
        configured.result().check_returncode()


if __name__ == "__main__":
    main()
