"""Building the C++ library and programs, once for all of the tests' processes, under build/."""

import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.paths import ROOT

BUILD = ROOT / "build" / "cpp"
_JSON = Path(os.environ.get("NLOHMANN_JSON_INCLUDE_DIR", "/usr/include"), "nlohmann")
_CROSS = {"windows": ("Windows", "x86_64-w64-mingw32-g++-posix"), "aarch64": ("Linux", "aarch64-linux-gnu-g++")}


def require(*programs):
    """CI installs them all, and must not skip."""
    missing = [program for program in programs if not shutil.which(program)] + [str(_JSON)] * (not _JSON.exists())
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{', '.join(missing)} is not installed")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def locked(name):
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield BUILD / name


def json_option():
    """Alone in a folder, as a cross-compiler must not see this system's other headers."""
    with locked("json") as folder:
        if not folder.exists():
            shutil.copytree(_JSON, folder / "nlohmann")
    return f"-DNLOHMANN_JSON_INCLUDE_DIR={folder}"


@functools.cache
def program(name, platform="sanitized"):
    """The path of a sample or of one of the tests' programs, for "sanitized", "plain", "windows" or "aarch64"."""
    options = ["-DTENSORKILN_SANITIZE=ON"] * (platform == "sanitized")
    if platform in _CROSS:
        system, compiler = _CROSS[platform]
        options = [f"-DCMAKE_SYSTEM_NAME={system}", f"-DCMAKE_CXX_COMPILER={compiler}"]
        options += ["-DCMAKE_BUILD_TYPE=Release"] * (platform == "windows")
        require(compiler)
    require("cmake", "ninja", "c++")
    options += [json_option(), "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0", "-DTENSORKILN_SAMPLES=ON"]
    with locked(platform) as folder:
        if not (folder / "build.ninja").exists():
            call("cmake", "-S", Path(__file__).parent, "-B", folder, "-G", "Ninja", *options)
        call("cmake", "--build", folder, "--target", name)
    return folder / "cpp" / "bin" / (name + ".exe" * (platform == "windows"))


@functools.cache
def installed(*, samples=False):
    """The prefix that the library is installed in, by the commands in docs/cpp.md. It is built beside that."""
    require("cmake", "c++")
    with locked("release") as folder:
        build, options = folder / "build", [json_option(), f"-DTENSORKILN_SAMPLES={samples}", "-DCMAKE_UNITY_BUILD=ON"]
        call(
            "cmake",
            "-S",
            ROOT / "cpp",
            "-B",
            build,
            *options,
            "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0",
            "-DTENSORKILN_TRT_FOLDERS=8",
        )
        call("cmake", "--build", build, "--parallel", os.cpu_count())
        call("cmake", "--install", build, "--prefix", folder / "préfixe 模型")
    return folder / "préfixe 模型"
