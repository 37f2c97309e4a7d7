"""Kernels that differ only in where they start in a buffer share their code."""

import pytest

from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.dtypes import DType
from tensorkiln.frontends.onnx import import_model
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import compile_graph
from tensorkiln.passes.lowering.chaining import fusion_candidates
from tensorkiln.passes.lowering.rebasing import rebased
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")


@pytest.mark.parametrize(
    ("target", "width", "distinct"),
    [("cpu", 16, 2), ("cpu", 12, 4), ("interpreter", 16, 2), pytest.param("cuda", 16, 2, marks=pytest.mark.gpu)],
    indirect=["target"],
)
def test_the_writers_of_a_concatenation_if_their_pointers_stay_aligned(target, width, distinct):
    net = Net()
    parts = [net.Softmax(net.input(4, width)) for _ in range(3)]
    model = net.model(net.MatMul(net.Concat(*parts, axis=1), net.weights(3 * width, 16)))
    engine = targets.build_on(target, model)
    (program,) = engine._bundle.plan.programs
    assert len(program.kernels) == 4
    assert len({(entry.module, entry.offset) for entry in program.entries}) == distinct
    (inputs,) = net.feeds()
    assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-5)


def test_a_chain_that_ends_in_a_concatenation_keeps_its_offset():
    net = Net()
    hidden = net.Relu(net.MatMul(x := net.input(4096, 64), net.weights(64, 128)))
    joined = net.Concat(net.Softmax(x), net.MatMul(hidden, net.weights(128, 64)), axis=1)
    network = import_model(net.model(net.Softmax(joined)), None)
    target_info = CudaBackend(ARCHITECTURES[90]).target_info(DType.FLOAT16, tf32=True)
    routine = compile_graph(lower(network, input_shapes(network, {})), target_info)
    before, after = (list(fusion_candidates(own)) for own in (routine, rebased(routine)))
    assert 64 in rebased(routine).steps[after[0].places[-1]].starts
    assert after == before
