"""Networks and data for the tests of calibration."""

import numpy as np

from tests.support import targets
from tests.support.onnx_models import Net, reference, relative_error


def mobile_network():
    """A stem, a depthwise layer, a shortcut, a pool and a classifier, with a dynamic batch."""
    net = Net()
    image = net.input(("batch", 1, 4, 4), 3, 12, 12, name="image")
    x = net.Relu(net.conv(image, 3, 32, 3, 3, pads=[1] * 4, name="stem"), name="features")
    y = net.Relu(net.conv(x, 32, 32, 3, 3, group=32, pads=[1] * 4, name="depthwise"))
    x = net.MaxPool(net.Add(net.conv(y, 32, 32, 1, 1, name="pointwise"), x), kernel_shape=[2, 2], strides=[2, 2])
    return net, net.model(net.Gemm(net.Flatten(x), net.weights(64, 1152), transB=1, name="head"))


def batches(net, count=4):
    """Random inputs of the opt shapes."""
    return [{name: net.sample(bounds[1]) for name, bounds in net.profile.items()} for _ in range(count)]


def build_int8(net, model, target="cpu", **options):
    return targets.build_on(target, model, **{"precision": "int8", "shapes": net.profile} | options)


def error_of(engine, model, data):
    """The worst output's, over all of the batches."""
    right_answers = reference(model)
    both = [list(map(run, data)) for run in (engine.run, right_answers)]
    return max(
        relative_error(*(np.nan_to_num(np.concatenate([outputs[name].ravel() for outputs in own])) for own in both))
        for name in both[0][0]
    )


def precisions(engine):
    """By layer, that of its last kernel."""
    return {layer: kernel["precision"] for kernel in engine.inspect()["kernels"] for layer in kernel["layers"]}


def notes(engine):
    return "\n".join(engine.inspect()["notes"])


def saved(engine, folder):
    engine.save(path := folder / "saved.engine")
    return path.read_bytes()
