"""Families of tactics can be switched off, and one that doesn't work costs a warning."""

import pytest

import tensorkiln as tk
from tensorkiln.backends.base import FAMILIES
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.tuning.sources import TacticSources
from tests.support import faults, targets
from tests.support.onnx_models import Net, assert_matches, reference, small_network

pytestmark = pytest.mark.usefixtures("lasting_compilers")

NET, MODEL = small_network()


@pytest.mark.parametrize(
    ("given", "switched_off"),
    [
        (None, set()),
        ("-resident,+loops", {"resident"}),
        (" -Loops, -dots, +loops,", {"dots"}),
        (["-attention"], {"attention"}),
        ("products,loops", FAMILIES.keys() - {"products", "loops"}),
        ("", FAMILIES.keys()),
        ([], FAMILIES.keys()),
    ],
)
def test_spellings(given, switched_off):
    sources = TacticSources(given)
    assert sources.switched_off == switched_off
    recorded = sources.flags[0].removeprefix("--tactic-sources=") if sources.flags else None
    assert TacticSources(recorded).switched_off == switched_off


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("-cudnn", f"'cudnn' is not a tactic source. Choose from {', '.join(FAMILIES)}"),
        ("-", "'' is not a tactic source"),
        ("-resident,loops", "mix two forms"),
        (3, "tactic_sources must be like"),
        ([3], "tactic_sources must be like"),
    ],
)
def test_wrong_spellings(given, cause):
    with pytest.raises(tk.BuildError, match=cause):
        tk.build(MODEL, tactic_sources=given)


def test_a_source_that_is_off_leaves_its_reference_tactic():
    plain = {}

    class Watcher(tk.Selector):
        def report(self, kernels, winners):
            for winner in winners:
                plain.setdefault(winner.source, set()).add(winner.is_plain)

    engine = targets.build_on("cpu", MODEL, shapes=NET.profile, tactic_sources="-products", selector=Watcher())
    assert plain["products"] == {True}
    assert False in plain["loops"]
    inputs = NET.feeds()[1]
    assert_matches(engine.run(inputs), reference(MODEL)(inputs), 2e-5)


def test_a_gpu_offers_only_the_sources_that_are_on():
    class Watcher(tk.Selector):
        def select(self, kernel, tactics):
            raise LookupError(sorted({tactic.source for tactic in tactics}))

    net = Net()
    model = net.model(net.MatMul(net.input(4096, 256, dtype="float16"), net.weights(256, 2048, dtype="float16")))
    for given, offered in ((None, "'products', 'specialised'"), ("-specialised", "'products'")):
        with pytest.raises(tk.BuildError, match=rf"\[{offered}\]"):
            tk.build(model, device="sm_90", tactic_sources=given, selector=Watcher())


@pytest.mark.parametrize(("fault", "level"), [("does-not-compile", 0), ("wrong-values", 1)])
def test_a_source_whose_tactics_all_fail_gets_one_warning(fault, level, monkeypatch, caplog):
    faults.inject(monkeypatch, CpuBackend, fault, "generator-raises")
    net = Net()
    model = net.model(net.MatMul(net.MatMul(net.input(4, 8), net.weights(8, 16)), net.weights(16, 8)))
    engine = targets.build_on("cpu", model, optimization_level=level)
    *kernels, warning = caplog.messages
    assert [line.split("'")[1] for line in kernels if "uses the reference tactic" in line] == ["MatMul0", "MatMul1"]
    assert len(kernels) == 2
    assert "from the source 'faulty' failed" in warning
    assert "tactic_sources='-faulty'" in warning
    (inputs,) = net.feeds()
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-5)


@pytest.mark.parametrize(
    ("injected", "workspace"), [(["generator-raises", "too-much-workspace"], None), (["too-much-workspace"], 0)]
)
def test_no_warning_if_one_tactic_works_or_only_the_workspace_is_short(injected, workspace, monkeypatch, caplog):
    faults.inject(monkeypatch, CpuBackend, *injected)
    net = Net()
    targets.build_on("cpu", net.model(net.Relu(net.input(8))), workspace=workspace)
    assert not caplog.messages
