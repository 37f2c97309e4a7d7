"""Builds that are stopped, run out of room, or share their cache, each in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

import tensorkiln as tk
from tensorkiln.tuning.workers import pool
from tests.support.onnx_models import Net, assert_matches, reference

NET = Net()
MODEL = NET.model(NET.Relu(NET.MatMul(NET.input(4, 128), NET.weights(128, 128))))
BUILD = ["-m", "tensorkiln", "build", "model.onnx", "--device", "cpu", "-O", "1", "--cache-dir", "cache"]


@pytest.fixture
def folder(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    (tmp_path / "model.engine").write_bytes(b"earlier")
    (tmp_path / "temporary").mkdir()
    return tmp_path


def start(folder, *arguments, hangups="default"):
    """As the leader of a session, which its workers inherit, and alike whether or not the tests run under nohup."""
    environment = os.environ | {"TMPDIR": str(folder / "temporary")}
    return subprocess.Popen(
        ["env", f"--{hangups}-signal=HUP", sys.executable, *arguments],
        cwd=folder,
        env=environment,
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
    )


def session_of(process):
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
            members += [path] * (int(session) == process.pid and state != "Z")
    return members


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_no_harm(process, folder):
    """No worker is left, and the earlier engine is whole."""
    wait_until(lambda: not session_of(process))
    assert (folder / "model.engine").read_bytes() == b"earlier"


def assert_no_temporary_files(folder):
    assert not [*(folder / "temporary").iterdir(), *folder.glob("*.tmp")]


def assert_right(path):
    (inputs,) = NET.feeds()
    assert_matches(tk.load(path).run(inputs), reference(MODEL)(inputs), 1e-5)


@pytest.mark.parametrize("moment", ["as a worker starts", "while it is tuning"])
@pytest.mark.parametrize("stop", ["Ctrl-C", "kill -9"])
def test_a_stopped_build_leaves_the_earlier_engine_and_no_worker(stop, moment, folder):
    process = start(folder, *BUILD)
    wait_until(lambda: len(session_of(process)) > 1 if "starts" in moment else any(folder.glob("cache/*/[!.]*")))
    os.killpg(process.pid, signal.SIGINT) if stop == "Ctrl-C" else process.kill()
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert_no_harm(process, folder)
    if (stop, moment) == ("Ctrl-C", "while it is tuning"):
        assert_no_temporary_files(folder)


@pytest.mark.parametrize("moment", ["as a worker starts", "while it is tuning"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_so_does_one_whose_workers_get_the_signal_too(number, moment, folder):
    """As from `timeout`, or a terminal that is closed."""
    process = start(folder, *BUILD)
    wait_until(lambda: len(session_of(process)) > 1 if "starts" in moment else any(folder.glob("cache/timings*/[!.]*")))
    os.killpg(process.pid, number)
    process.communicate()
    assert process.returncode == -number
    assert_no_harm(process, folder)


def test_under_nohup_a_build_outlives_its_terminal(folder):
    process = start(folder, *BUILD, hangups="ignore")
    wait_until(lambda: len(session_of(process)) > 1)
    os.killpg(process.pid, signal.SIGHUP)
    process.communicate()
    assert process.returncode == 0
    assert_right(folder / "model.engine")


def test_a_failure_that_is_the_machines_is_not_held_against_a_tactic():
    calls = [
        (int, "a fault of the tactic's"),
        (Path("/dev/full").write_bytes, b"code"),
        (subprocess.check_call, ["sh", "-c", "kill -9 $$"]),
        (subprocess.check_call, ["sh", "-c", "echo code > /dev/full"]),
    ]
    with contextlib.closing(pool.Pool(1)) as workers:
        failures = [workers.run(pool.Job(function, tuple(arguments), 60)) for function, *arguments in calls]
        assert [failure.lasting for failure in failures] == [True, False, False, False]


def test_a_kill_while_the_engine_is_being_written(folder):
    code = "import os, tensorkiln.cli as cli; os.fsync = lambda _: os.kill(os.getpid(), 9); cli.main()"
    process = start(folder, "-c", code, *BUILD[2:])
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert_no_harm(process, folder)


def test_with_no_room_for_files_the_build_says_so(folder):
    code = "import resource as r, tensorkiln.cli as cli; r.setrlimit(r.RLIMIT_FSIZE, (200, 200)); cli.main()"
    process = start(folder, "-c", code, *BUILD[2:])
    printed = process.communicate()[1]
    assert printed.count("Can't write to the cache") == 1
    assert "error: Can't write the engine to 'model.engine': file too large" in printed
    assert_no_harm(process, folder)
    assert_no_temporary_files(folder)


def test_with_no_room_for_temporary_files_the_build_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(tk.BuildError, match=r"temporary files.*TMPDIR"):
        tk.build(MODEL, device="cpu", cache_dir=tmp_path)


def test_two_scripts_with_no_main_guard_share_a_cache(folder):
    (folder / "script.py").write_text(
        "import sys, tensorkiln as tk\n"
        "sys.stderr.write('started')\n"
        "tk.build('model.onnx', device='cpu', optimization_level=1, cache_dir='cache').save(sys.argv[1])\n"
    )
    processes = {name: start(folder, "script.py", name) for name in ("one", "two")}
    for name, process in processes.items():
        assert (process.communicate()[1], process.returncode) == ("started", 0)
        assert_right(folder / name)


@pytest.mark.parametrize("stream", ["io.StringIO()", "None"])
def test_as_in_a_notebook_the_streams_need_not_be_files_nor_the_thread_the_main_one(stream, folder):
    code = (
        "import concurrent.futures, io, os, sys, tensorkiln as tk\n"
        f"os.close(0); sys.stdin, sys.stdout, sys.stderr = None, {stream}, {stream}\n"
        "options = dict(device='cpu', optimization_level=1, cache_dir='cache', progress=True)\n"
        "concurrent.futures.ThreadPoolExecutor().submit(tk.build, 'model.onnx', **options).result().save('built')\n"
    )
    start(folder, "-c", code).communicate()
    assert_right(folder / "built")
