"""The paths that only large tensors take by themselves: merges of runs, shared rows and buckets."""

import numpy as np
import pytest

from tensorkiln.backends.cuda.loops import scatter_add
from tensorkiln.backends.cuda.rows.merge_sort import MergeSort
from tensorkiln.backends.cuda.rows.scan import TiledScan
from tensorkiln.ir.kernels import ScanKernel, SortKernel
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = [
    pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped"),
    pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True),
]


def check(target, net, *outputs):
    model = net.model(*outputs)
    engine = targets.build_on(target, model, shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-5)
    return [kernel["tactic"] for kernel in engine.inspect()["kernels"]]


def force(monkeypatch, kind, tactic, *settings):
    def pick(tactics):
        last = tactics[-1]
        return tactic(last.kernel, last.arch, *settings) if isinstance(last.kernel, kind) else tactics[0]

    targets.pick_tactics(monkeypatch, pick)


def test_runs_are_merged_whole_and_then_cut_to_what_is_kept(target, monkeypatch):
    force(monkeypatch, SortKernel, MergeSort, 1, 64, 1, 32, 1)
    net = Net()
    _, places = net.TopK(net.integers(-40, 40, 2, (100, 130, 300), dtype=np.float32), [100], outputs=2)
    assert check(target, net, places) == ["loops/sort-1x64-w1-merge32-w1"]


def test_a_merge_of_one_tile_compiles_and_runs(target, monkeypatch):
    force(monkeypatch, SortKernel, MergeSort, 1, 64, 1, 32, 1)
    net = Net()
    _, places = net.TopK(net.input(2, 200), [20], outputs=2)
    assert check(target, net, places) == ["loops/sort-1x64-w1-merge32-w1"]


def test_ctas_share_the_rows_of_a_scan(target, monkeypatch):
    force(monkeypatch, ScanKernel, TiledScan, 2, 4, 1, 5)
    net = Net()
    assert check(target, net, net.CumSum(net.input((1, 19, 70), 3), 0)) == ["loops/scan-2x4-w1-split5"]


def test_rows_that_overflow_their_bucket_are_added_too(target, monkeypatch):
    monkeypatch.setattr(scatter_add, "_FEWEST_BYTES", 0)
    net, count = Net(), ("count", 1, 200, 600)
    rows = net.input(count, 1, dtype=np.int64, sample=lambda shape: net.rng.geometric(0.15, shape) % 40 - 1)
    summed = net.ScatterND(net.input(40, 36), rows, net.Relu(net.input(count, 36)), reduction="add")
    assert "loops/buckets-16" in check(target, net, summed)
