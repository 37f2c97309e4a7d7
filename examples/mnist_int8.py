"""Calibrate a digit classifier that has a depthwise layer, with a selector attached; then rebuild it from its caches.

    python examples/mnist_int8.py mnist.npz

The file has MNIST's 28x28 bytes and their digits, as `images` and `labels` or as Keras's `x_train` and `y_train`.
The network's filters are random, and its last layer is fitted here by least squares.
"""

import collections
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tensorkiln as tk

BATCH, MOST_DIGITS, CHANNELS = 50, 10_000, 32
SHAPES = {"digits": [(batch, 1, 28, 28) for batch in (1, BATCH, BATCH)]}


class BestThree(tk.Selector):
    """Has the three best-ranked tactics of each kernel tried, and shows what became of the depthwise layer."""

    def __init__(self) -> None:
        self.fewest: dict[str, int] = collections.defaultdict(lambda: sys.maxsize)

    def select(self, kernel: tk.KernelInfo, tactics: Sequence[tk.TacticInfo]) -> Sequence[int]:
        self.fewest[kernel.phase] = min(self.fewest[kernel.phase], len(tactics))
        return range(min(len(tactics), 3))

    def report(self, kernels: Sequence[tk.KernelInfo], winners: Sequence[tk.TacticInfo]) -> None:
        phase = kernels[0].phase
        print(f"The {phase} phase has {len(kernels)} kernels, each with {self.fewest[phase]} or more tactics.")
        for kernel, winner in zip(kernels, winners, strict=True):
            if "depthwise" in kernel.layers:
                print(f"  {kernel.name}: {kernel.precision}, {winner.id}")


def network(classifier: np.ndarray | None = None) -> onnx.ModelProto:
    """Without a classifier, it gives the features."""
    random = np.random.default_rng(0)
    shapes = {"stem": (CHANNELS, 1, 5, 5), "depthwise": (CHANNELS, 1, 3, 3), "pointwise": (CHANNELS, CHANNELS, 1, 1)}
    attributes = {"stem": {"strides": [2, 2], "pads": [2] * 4}, "depthwise": {"group": CHANNELS}, "pointwise": {}}
    nodes, weights, last = [], {}, "digits"
    for name, shape in shapes.items():
        filters = random.standard_normal(shape)
        weights[f"{name}.w"] = (filters - filters.mean((1, 2, 3), keepdims=True)) * (2 / filters[0].size) ** 0.5
        nodes.append(helper.make_node("Conv", [last, f"{name}.w"], [f"{name}.sums"], name, **attributes[name]))
        nodes.append(helper.make_node("Relu", [f"{name}.sums"], [last := f"{name}.out"], f"{name}.relu"))
    nodes.append(helper.make_node("MaxPool", [last], ["pooled"], "pool", kernel_shape=[3, 3], strides=[3, 3]))
    nodes.append(helper.make_node("Flatten", ["pooled"], [last := "features"], "flatten"))
    if classifier is not None:
        weights["classifier.w"] = classifier
        nodes.append(helper.make_node("MatMul", [last, "classifier.w"], [last := "scores"], "classifier"))
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("digits", onnx.TensorProto.FLOAT, ["batch", 1, 28, 28])],
        [helper.make_empty_tensor_value_info(last)],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])


def batches(images: np.ndarray) -> list[dict[str, np.ndarray]]:
    pixels = (images[:, None] / 255).astype(np.float32)
    return [{"digits": pixels[start : start + BATCH]} for start in range(0, len(pixels), BATCH)]


def outputs(engine: tk.Engine, images: np.ndarray) -> np.ndarray:
    return np.concatenate([array for batch in batches(images) for array in engine.run(batch).values()])


def trained(images: np.ndarray, labels: np.ndarray) -> onnx.ModelProto:
    features = outputs(tk.build(network(), shapes=SHAPES, optimization_level=0), images).astype(np.float64)
    products = features.T @ features
    damping = 1e-3 * products.diagonal().mean() * np.eye(len(products))
    return network(np.linalg.solve(products + damping, features.T @ np.eye(10)[labels]))


def main(path: str) -> None:
    with np.load(path) as data:
        names = ("images", "labels") if "images" in data else ("x_train", "y_train")
        images, labels = (data[name][:MOST_DIGITS] for name in names)
    split = len(images) * 4 // 5
    model = trained(images[:split], labels[:split])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        int8 = {"precision": "int8", "shapes": SHAPES, "calibration_cache": folder / "ranges.cache"}
        engines = {
            "FP32": tk.build(model, shapes=SHAPES, optimization_level=0),
            "INT8": tk.build(
                model,
                calibration=batches(images[: min(split, 500)]),
                selector=BestThree(),
                strict_selector=True,
                save_tactics=folder / "tactics.json",
                **int8,
            ),
            "Rebuilt": tk.build(model, load_tactics=folder / "tactics.json", **int8),
        }
        for title, engine in engines.items():
            engine.save(folder / title)
            right = (outputs(engine, images[split:]).argmax(1) == labels[split:]).sum()
            print(f"{title}: {right} of {len(images) - split} unseen digits right.", *engine.inspect()["notes"])
        same = (folder / "INT8").read_bytes() == (folder / "Rebuilt").read_bytes()
    print(f"With no data and no timing, the rebuilt engine is {'the same, byte for byte' if same else 'different'}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(sys.argv[1])
