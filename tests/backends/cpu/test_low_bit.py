"""The CPU's GEMMs over packed weights, on each instruction set."""

import numpy as np
import pytest

from tests.quantisation.test_packed_weights import INT4, check, codes, contrib_model, dequantised, nbits
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")


def model_and_reference():
    """INT8 holds these data exactly, and some runs have the largest sums that there can be."""

    def sample(shape):
        steps = codes(net, np.int8, *shape).clip(-127, 127).astype(np.float32)
        steps[:, ::16], steps[:, :32] = 127, -127
        return (steps.reshape(shape[0], -1, 32) * 2.0 ** net.rng.integers(-9, -5, (shape[0], 3, 1))).reshape(shape)

    net = Net(21)
    data = net.input((1, 5, 19), 96, sample=sample)
    kinds = (70, 32, 4, np.uint8), (33, 64, 8, None), (16, 16, 4, np.float32)
    model = contrib_model(net, *(nbits(net, data, 96, *kind) for kind in kinds))
    for weights in (own for own in model.graph.initializer if len(own.dims) == 3):
        weights.raw_data = b"\xff" * 32 + weights.raw_data[32:]
    right = reference(model)
    for node in model.graph.node:
        node.attribute.add(name="accuracy_level", i=4, type=2)
    return net, model, right


@pytest.mark.parametrize("target", [*targets.VNNI_CPUS, *targets.CPUS])
def test_dot_products_of_quantised_data(target, monkeypatch):
    net, model, right = model_and_reference()
    places = iter((1, 4, -1))
    targets.pick_tactics(monkeypatch, lambda tactics: tactics[next(places, -1) % len(tactics)])
    engine = targets.build_on(target, model, shapes=net.profile)
    assert all(kernel["tactic"].startswith("dots/") for kernel in engine.inspect()["kernels"])
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), right(inputs), 2e-5)


@pytest.mark.parametrize("target", targets.CPUS)
@pytest.mark.parametrize("rows", [(1, 30, 150), 150])
def test_many_rows_share_each_decode(target, rows, monkeypatch):
    net = Net(21)
    data = net.input(rows, 141)
    model = net.model(
        *(net.MatMul(data, dequantised(net, dtype, 141, 50, 20, zeros=True)) for dtype in (INT4, np.uint8))
    )
    targets.pick_tactics(monkeypatch, lambda tactics: tactics[-1])
    assert all(kernel["tactic"].endswith("-staged") for kernel in check(net, model, target).inspect()["kernels"])


def test_they_pass_the_tuners_checks_and_keep_zeros_and_nans():
    net, model, _ = model_and_reference()
    engine = targets.build_on("cpu", model, shapes=net.profile, optimization_level=1)
    data = np.zeros((3, 96), np.float32)
    data[1, 40], data[2, 3] = np.nan, np.inf
    for result in engine.run({"x0": data}).values():
        assert not result[0].any()
        assert not np.isfinite(result[1:]).any()


def test_without_dots_the_data_stay_floats():
    net, model, right = model_and_reference()
    inputs = {"x0": net.sample((5, 96))}
    engine = targets.build_on("cpu", model, shapes=net.profile, tactic_sources="-dots")
    assert_matches(engine.run(inputs), right(inputs), 2e-5)
