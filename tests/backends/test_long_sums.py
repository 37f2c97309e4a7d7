"""Sums of millions of terms are accurate in every tactic, and a GPU shares them out among its blocks."""

import numpy as np
import pytest

from tensorkiln.backends.cpu import vector_loops
from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.loops import split_reductions, tree_sums
from tensorkiln.backends.cuda.loops.blocked import Rows
from tensorkiln.ir import sizes
from tensorkiln.tuning.candidates import Offer
from tests.support import real_sizes, targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")
FRAMES = (4, 3, 1080, 1920)


def mean_square(net):
    x = net.input(*FRAMES)
    return net.ReduceMean(net.Mul(x, x), keepdims=0), lambda x: np.mean(x * x)


def column_sums(net):
    return net.ReduceSum(net.Abs(net.input(6_220_800, 4)), [0], keepdims=0), lambda x: np.abs(x).sum(0)


def gram_matrix(net):
    x = net.Abs(net.input(2, 12_441_601))
    return net.MatMul(x, net.Transpose(x)), lambda x: np.abs(x) @ np.abs(x).T


def convolution_with_a_long_window(net):
    x = net.Abs(net.input(1, 2, 1_000_000))
    return net.Conv(x, np.full((2, 2, 1_000_000), 0.5, np.float32)), lambda x: np.full((1, 2, 1), np.abs(x).sum() / 2)


def pick_of_kind(monkeypatch, number):
    """The reference tactic, or else the favourite of the classes of tactics in turn."""

    def pick(tactics):
        ranked = sorted(tactics[1:], key=lambda tactic: -tactic.estimate_us())
        kinds = [tactics[0], *{type(tactic): tactic for tactic in ranked}.values()]
        return kinds[number % len(kinds)]

    targets.pick_tactics(monkeypatch, pick)


@pytest.mark.parametrize("make", [mean_square, column_sums, gram_matrix, convolution_with_a_long_window])
@pytest.mark.parametrize(
    ("target", "kind"),
    [
        *(("cpu", kind) for kind in range(3)),
        *(pytest.param("cuda", kind, marks=targets.CARD.marks) for kind in range(5)),
    ],
)
def test_25_million_terms_add_up_to_within_1e_5(make, target, kind, monkeypatch):
    pick_of_kind(monkeypatch, kind)
    result, right = make(net := Net())
    engine = targets.build_on(target, net.model(result))
    shape = net.profile["x0"][0]
    # Equal terms are the worst case, as they are all rounded the same way.
    for x in (net.rng.random(shape, np.float32), np.full(shape, 0.7, np.float32)):
        np.testing.assert_allclose(engine.run({"x0": x})[result], right(x.astype(np.float64)), rtol=1e-5)


def group_norm(net):
    x = net.Reshape(net.conv(net.input(1, 16, 512, 512), 16, 128, 1, 1), [1, 32, -1])
    return net.InstanceNormalization(x, net.weights(32), net.weights(32))


@pytest.mark.parametrize("make", [lambda net: mean_square(net)[0], lambda net: gram_matrix(net)[0], group_norm])
@pytest.mark.parametrize("capability", [86, 90])
def test_few_long_sums_fill_the_gpu(make, capability):
    backend = CudaBackend(ARCHITECTURES[capability])
    for kernel in real_sizes.kernels_of(make, backend):
        launches = Offer(backend.tactics(kernel), ()).ranked[0].implementation.invocations
        assert kernel.typical_bytes < 1 << 20 or sizes.typical(launches[0].grid) >= backend.arch.sms


def norms(net):
    x = net.input(("batch", 1, 2, 3), 3, ("length", 1, 700, 1301))
    norm = net.InstanceNormalization(net.Add(x, 3.0), net.weights(3), net.weights(3))
    return norm, net.Softmax(x), net.ArgMax(x, axis=2), net.ReduceSum(net.Exp(x), [0, 2])


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
@pytest.mark.parametrize(("rows", "width"), [(1, 128), (4, 32)])
def test_split_reductions_are_right(target, rows, width, monkeypatch):
    targets.pick_tactics(
        monkeypatch,
        lambda tactics: split_reductions.SplitRows(Rows(tactics[0].kernel, tactics[0].arch, rows, width, 4)),
    )
    net = Net()
    model = net.model(*norms(net))
    engine = targets.build_on(target, model, shapes=net.profile)
    for inputs in net.feeds()[1:]:
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-5)


@pytest.mark.parametrize("target", ["cpu", "interpreter"], indirect=True)
@pytest.mark.parametrize("kind", range(3))
def test_trees_of_many_levels_take_every_term_once(target, kind, monkeypatch):
    for module in (vector_loops, tree_sums):
        monkeypatch.setattr(module, "LONGEST_SERIAL_SUM", 3)
    pick_of_kind(monkeypatch, kind)
    net = Net()
    x = net.input(("rows", 1, 5, 11), 2, ("columns", 1, 20, 29), sample=lambda shape: net.rng.integers(1, 99, shape))
    model = net.model(net.ReduceSum(x, [0, 2]))
    engine = targets.build_on(target, model, shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 0)


@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_a_deep_gemm_keeps_its_partial_sums_in_fp32(target):
    net = Net()
    x = net.input(3, ("depth", 1, 40_000, 70_001), sample=lambda shape: net.rng.uniform(50, 100, shape))
    model = net.model(net.Div(net.MatMul(x, net.Transpose(x)), 1e6))
    engine = targets.build_on(target, model, shapes=net.profile, precision="fp16")
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-3)
