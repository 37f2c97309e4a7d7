"""Group and instance norms with channels last."""

import pytest

from tests.backends.cuda.test_split_reductions import group_norm
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference


@pytest.mark.parametrize(("groups", "plane"), [(4, ((1, 24, 25), (3, 23, 23))), (20, (23, 23)), (40, (23, 23))])
def test_large_images_are_read_along_memory(groups, plane, monkeypatch):
    targets.pick_tactics(monkeypatch, lambda tactics: tactics[-1])
    net = Net()
    model = net.model(group_norm(net, 40, groups, plane))
    engine = targets.build_on("cpu", model, shapes=net.profile)
    assert [kernel["tactic"] for kernel in engine.inspect()["kernels"]] == ["loops/channels"]
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 3e-4)
