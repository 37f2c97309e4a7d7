"""A short kernel's tactic is the one that is fastest among the kernels around it."""

import types

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.cuda.device import CudaDevice
from tensorkiln.tuning import in_place, tuner
from tensorkiln.tuning.cache import Measurement
from tensorkiln.tuning.measuring import whole
from tensorkiln.tuning.measuring.trial import run_trial
from tests.support.calibrating import saved
from tests.support.onnx_models import Net
from tests.tuning.test_timing_keys import NoisyCard


@pytest.fixture
def launch_lists(monkeypatch, fake_driver):
    """Those that are timed in place, where fewer CTAs are faster. Alone, more are."""
    timed = []

    def time_us(_device, launch_list, _stream, count):
        timed.append(launch_list)
        return [float(sum(launch_list.grids))] * count

    class Card(NoisyCard):
        def _answer(self, job):
            if job.function is run_trial:
                return Measurement(5 + 1 / job.arguments[1].implementation.invocations[0].grid)
            is_run = job.function is in_place._savings_us
            return job.function(*job.arguments) if is_run else super()._answer(job)

    monkeypatch.setattr(tuner, "Pool", Card)
    monkeypatch.setattr(whole, "opened_device", lambda backend: backend.open_device())
    monkeypatch.setattr(CudaDevice, "time_us", time_us)
    monkeypatch.setattr(
        CudaDevice, "load", lambda _, __, entries: [types.SimpleNamespace(entry=own) for own in entries]
    )
    return timed


@pytest.mark.parametrize("rows", [1, 128])
def test_a_runner_up_wins_in_place_and_is_remembered(rows, launch_lists, tmp_path):
    net = Net()
    x = net.input(rows, 1024, dtype=np.float16)
    for shape in ((1024, 2048), (2048, 1024)):
        x = net.Relu(net.MatMul(x, net.weights(*shape, dtype=np.float16)))
    first = tk.build(net.model(x), device="cuda", optimization_level=2, cache_dir=tmp_path)
    (program,) = first._bundle.plan.programs
    grids = [sum(own.grids) for own in launch_lists]
    assert sum(program.sizes[step.grid].a for step in program.steps) == min(grids) < grids[0]
    launch_lists.clear()
    second = tk.build(net.model(x), device="cuda", optimization_level=2, cache_dir=tmp_path)
    assert saved(second, tmp_path) == saved(first, tmp_path)
    assert not launch_lists


@pytest.mark.usefixtures("launch_lists")
def test_no_rival_shares_its_workspace_with_a_call_that_runs_beside_it(monkeypatch, tmp_path):
    linked, link_code = [], in_place.link_code
    monkeypatch.setattr(in_place, "link_code", lambda *given: linked.append(link_code(*given)) or linked[-1])
    net = Net()
    products = [
        net.MatMul(net.input(64, depth, dtype=np.float16), net.weights(depth, 256, dtype=np.float16))
        for depth in (4096, 6144)
    ]
    splitting = {"tactic_sources": "-specialised", "optimization_level": 2}  # Split-K is what needs a workspace.
    tk.build(net.model(*products), device="cuda", cache_dir=tmp_path, **splitting)
    (program,), offsets = linked[0][0], [set(), set()]
    for step in program.steps:
        regions = (program.regions[own.value] for own in step.arguments if own.type == "buffer")
        offsets[step.kernel] |= {own.offset for own in regions if own.space == "arena"}
    assert min(map(len, offsets)) > 1
    assert offsets[0].isdisjoint(offsets[1])
