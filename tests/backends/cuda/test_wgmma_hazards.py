"""No accumulator is read before its wgmma ends, although ptxas would have it so where one is rounded as it is."""

import contextlib

import numpy as np
import pytest

from tensorkiln.backends.cuda.toolchain import ptxas_workarounds
from tensorkiln.backends.cuda.toolchain.compiler import compile_triton
from tensorkiln.backends.cuda.toolchain.wgmma_hazards import check_accumulators
from tensorkiln.tuning.compiling import Compiler
from tensorkiln.tuning.workers.pool import Job, Pool
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

GATED = "specialised/gated-64x64x64-g1-t1"


def gated_mlp():
    """As T5's in FP16, where the gate multiplies a product that has no bias."""
    net = Net()
    x = net.input(("batch", 1, 1, 4), 64, 512, dtype=np.float16)
    gate, up = (net.MatMul(x, net.weights(512, 2048).astype(np.float16)) for _ in range(2))
    return net, net.model(net.Mul(net.Relu(gate), up))


def build(target, model):
    engine = targets.build_on(target, model, precision="fp16", shapes={"batch": (1, 1, 4)})
    assert [kernel["tactic"] for kernel in engine.inspect()["kernels"]] == [GATED]
    return engine


@pytest.mark.gpu
def test_a_product_that_is_rounded_at_once_has_all_its_terms():
    net, model = gated_mlp()
    engine = build("cuda", model)
    for inputs in net.feeds():
        assert_matches(engine.run(inputs), reference(model)(inputs), 5e-3)


def compile_without_workaround(source):
    ptxas_workarounds._accumulators = lambda _: set()
    return compile_triton(source, 90)


def test_an_early_read_is_refused_and_worked_around(monkeypatch):
    sources, look_up = [], Compiler.__getitem__
    monkeypatch.setattr(Compiler, "__getitem__", lambda own, source: sources.append(source) or look_up(own, source))
    (cubin,) = build("sm_90", gated_mlp()[1])._bundle.modules.values()
    check_accumulators(cubin)
    with contextlib.closing(Pool(1)) as pool:
        failure = pool.run(Job(compile_without_workaround, (sources[-1],), 60))
    assert "before its wgmma has ended" in failure.reason
