"""The GPU tactic in which a thread computes a patch of results."""

import numpy as np
import pytest

from tensorkiln.backends.cuda.loops.depthwise import Patches
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
@pytest.mark.parametrize("height", [9, (9, 10, 12)])
def test_patches_that_overhang_are_right(height, target, monkeypatch):
    picked = []

    def pick(tactics):
        patches = [tactic for tactic in tactics if isinstance(tactic, Patches) and tactic.height * tactic.width <= 8]
        picked.extend(sorted(patches, key=lambda tactic: (tactic.height > 1, tactic.height * tactic.width))[-1:])
        return picked[-1] if patches else tactics[0]

    net = Net()
    x = net.conv(net.input(2, 3, height, 11), 3, 12, 3, 3, pads=[1] * 4)
    x = net.Add(net.conv(x, 12, 12, 5, 5, group=12, pads=[2] * 4), x)
    x = net.AveragePool(net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), kernel_shape=[1, 3])
    model = net.model(net.conv(x, 12, 4, 1, 1))
    targets.pick_tactics(monkeypatch, pick)
    engine = targets.build_on(target, model, shapes=net.profile, precision="fp16")
    assert len(picked) == 3, "one for each window"
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_channels_first_have_patches_too(target, monkeypatch):
    net = Net()
    model = net.model(net.conv(net.input(2, 3, (9, 10, 12), 11), 3, 3, 5, 4, group=3, pads=[2, 1] * 2))
    targets.pick_tactics(monkeypatch, lambda tactics: next(own for own in tactics if isinstance(own, Patches)))
    engine = targets.build_on(target, model, shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-5)


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_maxima_of_bytes_are_exact(dtype, target, monkeypatch):
    net = Net()
    quantised = net.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, 3, 5, 16, dtype=dtype)
    model = net.model(net.ReduceMax(quantised, [1]))
    targets.pick_tactics(monkeypatch, lambda tactics: next(own for own in tactics if isinstance(own, Patches)))
    (inputs,) = net.feeds()
    (got,) = targets.run_guarded(targets.build_on(target, model), inputs).values()
    np.testing.assert_array_equal(got, inputs[quantised].max(1, keepdims=True))


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 3], "pads": [1] * 4},
        {"kernel_shape": [3, 2], "pads": [0, 1, 1, 0], "strides": [2, 3], "ceil_mode": 1},
        {"kernel_shape": [2, 3], "pads": [1] * 4, "dilations": [2, 1]},
    ],
)
def test_max_pools_of_halves_ignore_their_padding(window, target, monkeypatch):
    net = Net()
    image = net.input(2, (5, 6, 7), 9, 4, dtype=np.float16, sample=lambda shape: net.sample(shape) - 9)
    pooled = net.MaxPool(net.Transpose(image, perm=[0, 3, 1, 2]), **window)
    model = net.model(net.Transpose(pooled, perm=[0, 2, 3, 1]))
    targets.pick_tactics(monkeypatch, lambda tactics: next(own for own in tactics if own.settings == "patches-1x2x4"))
    engine = targets.build_on(target, model, shapes=net.profile, precision="fp16")
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 0)
