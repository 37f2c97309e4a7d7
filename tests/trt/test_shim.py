"""`tensorkiln shim`, run as a user runs it, since it replaces its own process."""

import importlib.metadata
import os
import signal
import subprocess
import sys

import pytest

SHIM = [sys.executable, "-m", "tensorkiln", "shim"]


def shim(*arguments, code=0, stdin=None, **variables):
    result = subprocess.run(
        [*SHIM, *map(str, arguments)],
        input=stdin,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == code, result.stderr
    return result


@pytest.fixture
def real_tensorrt(tmp_path):
    """Variables under which another TensorRT comes first."""
    (tmp_path / "tensorrt.py").write_text("__version__ = '10.2.0'")
    (tmp_path / "tensorrt-10.2.0.dist-info").mkdir()
    (tmp_path / "tensorrt-10.2.0.dist-info" / "METADATA").write_text("Name: tensorrt\nVersion: 10.2.0\n")
    (tmp_path / "mine.py").write_text("")
    (tmp_path / "trtexec").write_text("#!/bin/sh\nexit 9")
    (tmp_path / "trtexec").chmod(0o755)
    return {name: os.pathsep.join([str(tmp_path), os.environ.get(name, "")]) for name in ("PATH", "PYTHONPATH")}


@pytest.mark.parametrize(("flags", "api", "version"), [([], "trt", "10.13.3"), (["--trt", "8"], "trt8", "8.6.1")])
def test_tensorrt_is_ours_however_it_is_spelled(real_tensorrt, flags, api, version):
    script = f"""
import importlib.metadata, importlib.util, os, subprocess, sys
assert importlib.util.find_spec("tensorrt").name == "tensorrt"
import tensorrt.tensorrt as old
import mine, tensorrt, tensorkiln.{api} as ours
from tensorrt import Runtime
from tensorrt.tensorrt import Logger
from tensorrt import *
assert old is tensorrt.tensorrt is tensorrt
assert (Runtime, Logger, Builder, float16) == (ours.Runtime, ours.Logger, ours.Builder, ours.float16)
assert "OnnxParser" in dir(tensorrt) and not hasattr(tensorrt, "nothing")
assert importlib.util.find_spec("tensorrt").name == "tensorrt"
assert os.environ["TENSORKILN_DEVICE"] == "cpu"
print(*(importlib.metadata.version(name) for name in ("tensorrt", "tensorrt-cu12", "tensorrt-cu13")), flush=True)
subprocess.run([sys.executable, "-c", "import tensorrt; print(tensorrt.__version__)"], check=True)
"""
    assert shim(*flags, "--", sys.executable, "-c", script, **real_tensorrt).stdout.split() == [version] * 4


@pytest.mark.parametrize(("version", "tag"), [("10", "[TensorRT v101303] [b9]"), ("8", "[TensorRT v8601]")])
def test_trtexec_is_ours_and_gets_its_arguments_whole(real_tensorrt, version, tag):
    result = shim("--trt", version, "--", "sh", "-c", "trtexec '--onnx=no $uch.onnx'", code=1, **real_tensorrt)
    assert result.stdout.splitlines()[-1] == f"&&&& FAILED TensorRT.trtexec {tag} # trtexec --onnx=no $uch.onnx"
    assert result.stderr.count("'no $uch.onnx'") == 1


def test_streams_flags_and_the_exit_status_pass_through():
    result = shim("sh", "-c", 'cat; echo "$0" >&2; exit 7', "--help", code=7, stdin="given")
    assert (result.stdout, result.stderr) == ("given", "--help\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_command(number):
    command = [*SHIM, "--", "sh", "-c", "echo started; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        process.send_signal(number)
    assert process.returncode == -number


def test_a_command_that_cant_run_gets_one_message(tmp_path):
    (message,) = shim("--", "no-such-command", code=127).stderr.splitlines()
    assert "'no-such-command': there is no such command" in message
    (tmp_path / "script.py").write_text("")
    (message,) = shim("--", tmp_path / "script.py", code=126).stderr.splitlines()
    assert "permission denied" in message
    assert "Missing argument" in shim(code=2).stderr


def test_a_python_without_tensorkiln_is_told_what_to_do():
    result = shim("--", sys.executable, "-S", "-c", "import tensorrt", code=1, PYTHONPATH="")
    assert "has no module tensorkiln. Install tensorkiln for that Python" in result.stderr


def test_it_works_when_the_cache_cant_be_written(tmp_path):
    (tmp_path / "file").write_text("")
    variables = {"TENSORKILN_CACHE_DIR": str(tmp_path / "file"), "TMPDIR": str(tmp_path)}
    assert "--loadEngine=FILE" in shim("--", "trtexec", "--help", **variables).stdout


def test_installing_shadows_nothing():
    distribution = importlib.metadata.distribution("tensorkiln")
    entries = {(entry.group, entry.name) for entry in distribution.entry_points}
    assert entries == {("console_scripts", "tensorkiln"), ("torch_dynamo_backends", "tensorkiln")}
    assert not [path for path in distribution.files if path.parts[0].startswith("tensorrt")]
