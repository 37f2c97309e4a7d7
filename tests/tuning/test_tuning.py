"""Whatever goes wrong with a tactic, the build goes on; and what it learns is kept for the next build."""

import contextlib
import logging
import os
import subprocess
import sys

import onnx
import pytest

import tensorkiln as tk
from tensorkiln.backends.base import Choices
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.selection import select_backend
from tensorkiln.tuning import compiling, tuner
from tensorkiln.tuning.workers import pool
from tests.support import faults, targets
from tests.support.onnx_models import Net, assert_matches, reference, small_network

REASONS = {
    "generator-raises": "failed to generate code: ZeroDivisionError",
    "too-much-workspace": "needs 1,048,577 bytes of workspace, over the limit of 1,048,576",
    "does-not-compile": "failed to compile",
    "compiler-crashes": "failed to compile: it crashed its worker (Aborted)",
    "compiler-is-killed": "failed to compile: it crashed its worker (Killed)",
    "compiler-hangs": "failed to compile: it did not finish in",
    "does-not-launch": "failed to run",
    "hangs": "did not finish in",
    "crashes": "failed to run",
    "illegal-address": "failed to run",
    "wrong-values": "wrong values",
    "one-wrong-value": "1 wrong values",
    "writes-past-the-end": "wrong values",
    "leaves-a-gap": "1 wrong values",
}


def one_convolution():
    net = Net()
    return net, net.model(net.conv(net.input(1, 1, 6, 6), 1, 16, 1, 1, name="only"))


def lines(caplog):
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize("fault", faults.FAULTS)
@pytest.mark.parametrize("device", ["cpu", targets.CARD])
@pytest.mark.usefixtures("lasting_compilers")
def test_a_faulty_tactic_is_skipped(device, fault, monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "tensorkiln")
    faults.inject(monkeypatch, CpuBackend if device == "cpu" else CudaBackend, fault)
    if "hangs" in fault:
        module, name = (compiling, "DEADLINE_S") if "compiler" in fault else (tuner, "TRIAL_DEADLINE_S")
        monkeypatch.setattr(module, name, 6 if device == "cpu" else 15)
    net, model = one_convolution()
    engine = tk.build(model, device=device, workspace=2**20, tf32=False, cache_dir=tmp_path)
    (line,) = (line for line in lines(caplog) if f"faulty/{fault}:" in line)
    assert line.startswith(f"convolution 'only': faulty/{fault}: skipped, as it ")
    assert REASONS[fault] in line
    warnings = [line for line in lines(caplog) if "uses the reference tactic" in line]
    assert len(warnings) == (fault != "too-much-workspace")  # The user's own limit is no failure.
    assert all("convolution 'only'" in line and REASONS[fault] in line for line in warnings)
    (kernel,) = engine.inspect()["kernels"]
    assert kernel["tactic"].startswith("products/")
    assert kernel["time_us"] > 0
    (inputs,) = net.feeds()
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-5)


@pytest.mark.parametrize("device", ["cpu", "sm_86"])
@pytest.mark.usefixtures("lasting_compilers")
def test_without_timing_the_first_tactic_that_compiles_wins(device, monkeypatch):
    backend = CpuBackend if device == "cpu" else CudaBackend
    faults.inject(monkeypatch, backend, "does-not-compile", "generator-raises", "compiler-crashes")
    engine = tk.build(one_convolution()[1], device=device, optimization_level=0)
    assert engine.inspect()["kernels"][0]["tactic"].startswith("products/")


@pytest.mark.usefixtures("lasting_compilers")
def test_a_kernel_with_no_code_at_all_is_an_error_that_names_its_layer(monkeypatch):
    offer = CpuBackend.tactics
    monkeypatch.setattr(
        CpuBackend, "tactics", lambda *call: Choices(faults.Faulty(offer(*call).reference, "does-not-compile"))
    )
    with pytest.raises(tk.BuildError, match="No code could be made for convolution 'only'"):
        tk.build(one_convolution()[1], device="cpu")


@pytest.mark.usefixtures("lasting_compilers")
def test_the_workspace_limit_rules_out_split_k(caplog):
    caplog.set_level(logging.DEBUG, "tensorkiln")
    net = Net()
    model = net.model(net.conv(net.input(1, 1024, 7, 7), 1024, 64, 3, 3))
    options = {"device": "sm_90", "precision": "fp16", "tactic_sources": "-specialised"}  # Clusters split with none.
    free, limited = (tk.build(model, workspace=limit, **options).inspect() for limit in (None, 0))
    assert free["kernels"][-1]["workspace_bytes"] > 0
    assert limited["kernels"][-1]["workspace_bytes"] == 0
    assert any("over the limit of 0" in line for line in lines(caplog))


def build_in_a_process(folder, output):
    command = [sys.executable, "-m", "tensorkiln", "build", "model.onnx", "-o", output, "--device", "cpu", "--verbose"]
    command += ["--shape", "image=2x3x12x12", "--cache-dir", "cache"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def timing_lines(process):
    log = process.communicate()[1]
    assert process.returncode == 0, log
    return [line for line in log.splitlines() if " us" in line], log


def test_the_cache_serves_other_processes_and_gives_the_same_bytes(tmp_path):
    onnx.save(small_network()[1], tmp_path / "model.onnx")
    for process in [build_in_a_process(tmp_path, f"cold{number}.engine") for number in range(2)]:
        timing_lines(process)
    for name in ("warm.engine", "again.engine"):
        timings, log = timing_lines(build_in_a_process(tmp_path, name))
        assert len(timings) > 5
        assert all("(cached)" in line for line in timings)
        assert "Timing" not in log
    assert "Compiling" not in log
    assert (tmp_path / "warm.engine").read_bytes() == (tmp_path / "again.engine").read_bytes()


def test_a_cached_failure_is_not_tried_again(monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "tensorkiln")
    faults.inject(monkeypatch, CpuBackend, "crashes")
    tk.build(one_convolution()[1], device="cpu", cache_dir=tmp_path)
    monkeypatch.setattr(pool, "_Worker", None)
    tk.build(one_convolution()[1], device="cpu", cache_dir=tmp_path)
    assert any("crashed its worker (Illegal instruction) (cached)" in line for line in lines(caplog))


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-3], lambda data: data[:-1] + b"\x55"])
@pytest.mark.usefixtures("lasting_compilers")
def test_a_damaged_cache_only_costs_time(damage, tmp_path):
    net, model = one_convolution()
    tk.build(model, device="cpu", cache_dir=tmp_path)
    entries = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert entries
    for path in entries:
        path.write_bytes(damage(path.read_bytes()))
    (inputs,) = net.feeds()
    assert_matches(tk.build(model, device="cpu", cache_dir=tmp_path).run(inputs), reference(model)(inputs), 1e-5)


@pytest.mark.usefixtures("lasting_compilers")
def test_a_cache_that_cannot_be_written_gets_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    tk.build(one_convolution()[1], device="cpu", cache_dir=tmp_path / "file")
    assert ["Can't write to the cache" in line for line in lines(caplog)] == [True]


def test_no_worker_outlives_a_build(monkeypatch, tmp_path):
    started = []
    start = subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **options: started.append(start(*args, **options)) or started[-1]
    )
    tk.build(one_convolution()[1], device="cpu", cache_dir=tmp_path)
    assert started
    for process in started:
        with pytest.raises(ProcessLookupError):
            os.kill(process.pid, 0)


@pytest.mark.parametrize("device", ["cpu", "sm_90"])
def test_a_compiling_worker_loads_neither_numpy_nor_the_passes(device):
    with contextlib.closing(pool.Pool(1)) as workers:
        workers.run(pool.Job(callable, (select_backend(device).toolchain.compile,), 60))
        loaded = workers.run(pool.Job(eval, ("list(__import__('sys').modules)",), 60))
    assert {"numpy", "tensorkiln.ir"}.isdisjoint(loaded)
