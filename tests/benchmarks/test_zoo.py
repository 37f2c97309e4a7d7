"""The zoo's tier that needs no GPU, on a seeded slice of it; and that each of its flags can be raised."""

import collections
import random

import onnx
import pytest

from benchmarks.zoo import plans, report, visit
from benchmarks.zoo.catalogue import Settings, entries
from benchmarks.zoo.processes import Process
from tensorkiln.backends.index_ranges import IndexRange
from tests.support.onnx_models import Net

# torchvision, which timm needs too, has no build for the tests' torch. `make zoo` has an environment of its own.
SLICE = random.Random(7).sample([own for own in entries() if own.library in ("transformers", "stress")], 4)


def test_the_zoo_is_large_and_spread_over_every_form():
    libraries = collections.Counter(own.library for own in entries())
    assert len({own.name for own in entries()}) == libraries.total() >= 120
    assert (libraries["timm"], libraries["transformers"]) == (50, 30)
    for library in ("torchvision", "timm", "transformers"):
        forms = {(own.batch > 1, own.half, own.dynamo, own.dynamic) for own in entries() if own.library == library}
        assert len(forms) == 16


@pytest.mark.models
def test_a_slice_is_taken_and_has_no_fault(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Process() as process:
        results = {entry.name: process.call(visit.result_of, entry, Settings(tmp_path)) for entry in SLICE}
    for name, result in results.items():
        assert "flags" in result, (name, result)
        assert not list(report.faults(result))
        assert not {"FP32 GEMM", "reference tactic"} & set(result["flags"])


def fp32_gemm(net):
    return net.MatMul(net.input(256, 256), net.weights(256, 256) * 1e7)


def stored_scores(net):
    x = net.input(1024, 1024)
    return net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x))), x)


def few_blocks(net):
    return net.ScatterND(net.input(4, 8), net.integers(0, 4, 1 << 20, 1), net.input(1 << 20, 8), reduction="mul")


def far_from_floor(net):
    return net.ReduceMax(net.Add(net.input(1024, 1, 1024), net.input(1024, 1024)), [2])


def unproved_range(net):
    return net.Relu(net.input(1 << 22))


@pytest.mark.parametrize("make", [fp32_gemm, stored_scores, few_blocks, far_from_floor, unproved_range])
def test_each_flag_is_raised(make, tmp_path, monkeypatch):
    if make is unproved_range:
        monkeypatch.setattr(IndexRange, "fits", lambda own, dtype: own.high < 1 << 20)
    net = Net()
    onnx.save(net.model(make(net)), tmp_path / "model.onnx")
    flags = plans.examine(tmp_path / "model.onnx", {})
    (raised,) = (own for flag, own in flags.items() if flag.lower().replace(" ", "_") == make.__name__)
    assert {line.partition(":")[0] for line in raised} == {"sm_90", "sm_86"}
    assert any(report.faults({"flags": flags})) == (make is unproved_range)
