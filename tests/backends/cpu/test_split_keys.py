"""The CPU's attention for few queries."""

import numpy as np
import pytest

from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")


@pytest.mark.parametrize("target", targets.CPUS)
@pytest.mark.parametrize(("queries", "depth", "width", "is_causal"), [(1, 32, 32, 0), (("q", 1, 3, 70), 20, 7, 1)])
def test_grouped_heads_with_masks_over_any_count_of_keys(target, queries, depth, width, is_causal):
    """Whole parts of the keys are masked, and in one row all of them."""

    def mask(shape):
        kept = net.rng.random(shape) < 0.7
        kept[0, ..., 64:128], kept[0, ..., 0], kept[1] = False, True, False
        return kept

    net, keys = Net(26), ("keys", 1, 70, 150)
    operands = net.input(2, 4, queries, depth), net.input(2, 2, keys, depth), net.input(2, 2, keys, width)
    masks = [] if is_causal else [net.input(2, 1, 1, keys, dtype=np.bool_, sample=mask)]
    model = net.model(net.Attention(*operands, *masks, is_causal=is_causal))
    engine, right = targets.build_on(target, model, shapes=net.profile), reference(model)
    assert "attention/split-keys-64" in [kernel["tactic"] for kernel in engine.inspect()["kernels"]]
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), right(inputs), 2e-5)
