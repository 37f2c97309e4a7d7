"""The zoo's tier that builds, checks and times, as far as that needs no GPU; and its report."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorkiln as tk
from benchmarks.zoo import chart, peers, profiling, report, timing
from benchmarks.zoo.catalogue import select
from benchmarks.zoo.models.model import Flat
from benchmarks.zoo.processes import Process, turn
from tests.support.onnx_models import Net
from tests.support.paths import ROOT


def figures(ms, is_right=True, **more):
    common = {"floor_ms": 0.1, "build_s": 1, "in_graph": True}
    return common | {"ms": ms, "error": 1e-3 if is_right else np.nan, "is_right": is_right} | more


def result(timed, **more):
    return {"timed": timed, "failures": {}, "machine": {"name": "A card"}, "level": 0, "needs_peers": False} | more


def test_a_speed_up_is_over_the_fastest_right_peer_and_a_loss_shows():
    others = {"torch": figures(3), "frozen": figures(2), "torch.compile": figures(0.5, False)}
    others["baseline fp16"] = figures(1.5)
    results = {"win": result({"fp16": figures(1)} | others), "loss": result({"fp16": figures(4)} | others)}
    text = report.markdown(results)
    assert "| win FP16 | 1.00 ms | 0.100 ms | 2.00 ms, frozen | 2.00x |" in text
    assert "| 2.00 ms, frozen | **0.50x, slower** |" in text
    assert "| win FP16 | 1.00 ms | 1.50 ms | 1.500x |" in text
    assert "of 2, without peers that have no graph: 1.00x" in text
    assert "- win: torch.compile is wrong" in text
    assert [own.text for own in ET.fromstring(chart.svg(results)) if own.get("class") == "loss"] == ["0.50x"]


def test_the_spread_of_rebuilds_is_from_the_fastest_to_the_slowest_of_one_precision():
    timed = {"fp16": figures(2.1), "rebuild 1 fp16": figures(2), "rebuild 2 fp16": figures(2.2), "int8": figures(1)}
    text = report.markdown({"net": result(timed)})
    assert text.partition("### Rebuilds")[2].splitlines()[4:] == ["| net FP16 | 3 | 2.00 ms | 10.0% |"]


@pytest.mark.parametrize(
    ("measured", "is_fault"),
    [
        (result({"fp16": figures(2), "torch": figures(1)}), False),
        (result({"fp16": figures(1, False)}), True),
        (result({"fp16": figures(1), "baseline fp16": figures(1, False)}), True),
        (result({"fp16": figures(1, warnings=["so it uses the reference tactic"])}), True),
        (result({}, failures={"int8": "BuildError"}), True),
        (result({}, failures={"frozen": "Unsupported"}), False),
        (result({}, failures={"frozen": "Unsupported"}, needs_peers=True), True),
    ],
)
def test_what_is_a_fault(measured, is_fault):
    assert any(report.faults(measured)) == is_fault


@pytest.mark.parametrize(("answer", "is_told"), [("200.00, 700.00", True), ("700.00, 700.00", False), ("[N/A]", False)])
def test_a_lowered_power_limit_is_a_fault(answer, is_told, tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    told = ["the card was limited to 200 W, of its usual 700 W"]
    assert list(report.faults({"machine": timing.power_limits("0")})) == told * is_told


def test_batches_replace_an_entrys_own():
    assert [own.batches for own in select("standard/bert:2,4")] == [(2, 2, 2), (4, 4, 4)]
    assert [(own.batch, own.batches) for own in select("standard/*-range:1")] == [(1, (1, 8, 128))]
    for pattern, complaint in (("nothing", "No entry matches"), ("standard/bert:0", "positive numbers")):
        with pytest.raises(ValueError, match=complaint):
            select(pattern)


def test_a_process_reports_an_error_and_its_own_death():
    with Process() as process:
        with pytest.raises(ChildProcessError, match="ValueError: invalid literal"):
            process.call(int, "x")
        assert process.call(int, "7") == 7
        with pytest.raises(ChildProcessError, match="died, with exit code 3"):
            process.call(os._exit, 3)


def test_only_a_turn_alone_keeps_others_out(tmp_path):
    lock = tmp_path / "lock"
    with turn(lock), lock.open() as other:
        fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with turn(lock, alone=True), lock.open() as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)


@pytest.mark.parametrize(("peer", "early"), [("frozen", ["compiled"]), ("max-autotune", [])])
def test_a_peer_tunes_nothing_while_it_shares_the_device(peer, early, monkeypatch):
    events = []

    def inductor(graph, _):
        events.append("compiled" if torch._inductor.config.freezing else "not frozen")
        return lambda *inputs: (events.append("ran"), graph(*inputs))[1]

    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda _: inductor)
    monkeypatch.setattr(peers, "_set_triton_ptxas_path", lambda: None)
    finish = peers.prepare(peer, peers.Form(Flat(torch.nn.ReLU()), [torch.tensor([-1.0, 2.0])]))
    assert events == early
    runner, _ = finish()
    assert (events.count("compiled"), runner.outputs()[0].tolist()) == (1, [0, 2])


def test_kernels_are_timed_from_the_end_of_the_one_before(fake_driver, monkeypatch):
    net = Net()
    engine = tk.build(net.model(net.Softmax(net.Softmax(net.input(4, 8), axis=0))), device="cuda", optimization_level=0)

    def traced(enqueue):
        launches = enqueue.__self__._binding.execution._first.launch_list.dispatches
        shapes = [{"grid": [own.grid], "block": [own.function.entry.threads]} for own in launches]
        return [[{"ts": 10, "dur": 5, "args": shapes[0]}, {"ts": 12, "dur": 6, "args": shapes[1]}]]

    monkeypatch.setattr(profiling, "_traced", traced)
    assert [kernel["in_place_us"] for kernel in profiling.in_place(engine, net.feeds()[0])] == [5, 3]


def test_a_baseline_is_built_replayed_and_timed_from_its_own_package(tmp_path):
    shutil.copytree(Path(tk.__file__).parent, package := tmp_path / "baseline/tensorkiln")
    flags = ["--cpu", "--peers", "torch", "--baseline", package.parent, "--replay", "--results", tmp_path / "out.json"]
    command = [sys.executable, "-m", "benchmarks.zoo", "stress/layer_norm:1", *flags]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    timed = json.loads((tmp_path / "out.json").read_text())["cpu"]["stress/layer_norm:1"]["timed"]
    assert [name for name, own in timed.items() if own["error"] < 1e-5] == ["baseline fp16", "fp16", "torch"]
    assert timed["baseline fp16"]["package"] == str(package) != timed["fp16"]["package"]
    assert "### Against the baseline" in printed
