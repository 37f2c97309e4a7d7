"""Draw simple shapes, and train the tiny network in shapes.onnx to name them.

The demo runs that network when the model hub is out of reach. To train it again, with NumPy alone:

    python examples/shapes.py
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper

MODEL_PATH = Path(__file__).with_name("shapes.onnx")
INPUT_NAME = "pixel_values"
OUTPUT_NAME = "logits"
IMAGE_SIZE = 32
LABELS = ("circle", "triangle", "square", "star", "cross")

_CONVOLUTIONS = ((5, 1, 12), (3, 12, 24), (3, 24, 32))  # Kernel size, channels in, channels out.
_STRIDE = 2
_STEPS = 3000
_BATCH_SIZE = 32
_PEAK_LEARNING_RATE = 0.01


def draw(label: str, random: np.random.Generator) -> np.ndarray:
    """Draw a noisy shape of random size, place, angle and brightness, as float32 shaped (1, 32, 32)."""
    radius = random.uniform(8, 13)
    centre = random.uniform(radius, IMAGE_SIZE - 1 - radius, size=2)
    rows, columns = np.indices((IMAGE_SIZE, IMAGE_SIZE)) - centre[:, np.newaxis, np.newaxis]
    angle = np.arctan2(rows, columns) + random.uniform(0, 2 * np.pi)
    coverage = np.clip(radius * _outline(label, angle) - np.hypot(rows, columns) + 0.5, 0, 1)
    image = coverage * random.uniform(0.6, 1) + random.normal(0, 0.05, coverage.shape)
    return image[np.newaxis].astype(np.float32)


def _outline(label: str, angle: np.ndarray) -> np.ndarray:
    """The distance from the centre to the shape's edge in each direction, about 1 at most."""

    def from_nearest_axis(axis_count: int) -> np.ndarray:
        return np.abs(angle % (2 * np.pi / axis_count) - np.pi / axis_count)

    match label:
        case "circle":
            return np.ones_like(angle)
        case "triangle" | "square":
            sides = 3 if label == "triangle" else 4
            return np.cos(np.pi / sides) / np.cos(from_nearest_axis(sides))
        case "star":
            half_tip = np.pi / 10
            return np.sin(half_tip) / np.sin(from_nearest_axis(5) + half_tip)
        case "cross":
            turn, half_width = from_nearest_axis(4), 0.25
            return 1 / np.maximum(np.cos(turn), np.sin(turn) / half_width)
    raise ValueError(f"Cannot draw {label!r}; the shapes are {', '.join(LABELS)}.")


def draw_batch(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return random drawings, shaped (count, 1, 32, 32), and their indices into LABELS."""
    classes = random.integers(len(LABELS), size=count)
    return np.stack([draw(LABELS[index], random) for index in classes]), classes


@dataclass(frozen=True)
class _Layer:
    """A weight in ONNX's order, outputs first, and its bias. The last layer is dense; the rest convolve."""

    weight: np.ndarray
    bias: np.ndarray


def _forward(layers: list[_Layer], images: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the logits, and the channels-last input of every layer."""
    *convolutions, dense = layers
    values = [images.transpose(0, 2, 3, 1)]
    for layer in convolutions:
        windows = _windows(values[-1], layer.weight.shape[-1])
        values.append(np.maximum(np.tensordot(windows, layer.weight, ([3, 4, 5], [1, 2, 3])) + layer.bias, 0))
    return values[-1].mean(axis=(1, 2)) @ dense.weight.T + dense.bias, values


def _windows(value: np.ndarray, size: int) -> np.ndarray:
    """What a convolution reads, shaped (batch, rows, columns, channels, size, size)."""
    margin = (size // 2, size // 2)
    padded = np.pad(value, ((0, 0), margin, margin, (0, 0)))
    return sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::_STRIDE, ::_STRIDE]


def _input_gradient(gradient: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Carry a gradient back through a convolution, one kernel position at a time."""
    batch, side = len(gradient), gradient.shape[1] * _STRIDE
    _, channels, size, _ = weight.shape
    margin = size // 2
    padded = np.zeros((batch, side + 2 * margin, side + 2 * margin, channels), np.float32)
    for row, column in np.ndindex(size, size):
        reached = padded[:, row : row + side : _STRIDE, column : column + side : _STRIDE]
        reached += np.tensordot(gradient, weight[:, :, row, column], 1)
    return padded[:, margin : margin + side, margin : margin + side]


def _gradients(layers: list[_Layer], images: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    """The mean cross-entropy's gradient for each layer's weight and then its bias."""
    *convolutions, dense = layers
    logits, values = _forward(layers, images)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    gradient = odds / odds.sum(axis=1, keepdims=True)
    gradient[np.arange(len(classes)), classes] -= 1
    gradient /= len(classes)
    gradients = [gradient.T @ values[-1].mean(axis=(1, 2)), gradient.sum(axis=0)]
    gradient = (gradient @ dense.weight)[:, np.newaxis, np.newaxis] / values[-1].shape[1] ** 2
    for index, layer in reversed(list(enumerate(convolutions))):
        gradient = gradient * (values[index + 1] > 0)
        windows = _windows(values[index], layer.weight.shape[-1])
        gradients[:0] = np.tensordot(gradient, windows, ([0, 1, 2], [0, 1, 2])), gradient.sum(axis=(0, 1, 2))
        if index > 0:
            gradient = _input_gradient(gradient, layer.weight)
    return gradients


def _train(random: np.random.Generator) -> list[_Layer]:
    """Run Adam on fresh drawings, with a learning rate that falls to zero."""
    weight_shapes = [(outputs, inputs, size, size) for size, inputs, outputs in _CONVOLUTIONS]
    weight_shapes.append((len(LABELS), weight_shapes[-1][0]))
    layers = []
    for shape in weight_shapes:
        weight = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        layers.append(_Layer(weight.astype(np.float32), np.zeros(shape[0], np.float32)))

    parameters = [array for layer in layers for array in (layer.weight, layer.bias)]
    moments = [(np.zeros_like(array), np.zeros_like(array)) for array in parameters]
    for step in range(1, _STEPS + 1):
        rate = _PEAK_LEARNING_RATE * (1 - step / _STEPS)
        gradients = _gradients(layers, *draw_batch(_BATCH_SIZE, random))
        for parameter, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            parameter -= rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return layers


def _to_onnx(layers: list[_Layer]) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    initializers: list[onnx.TensorProto] = []

    def append(op: str, name: str, layer: _Layer | None = None, **attributes: int | list[int]) -> None:
        inputs = [nodes[-1].output[0] if nodes else INPUT_NAME]
        if layer is not None:
            for field, array in (("weight", layer.weight), ("bias", layer.bias)):
                inputs.append(f"{name}.{field}")
                initializers.append(numpy_helper.from_array(array, inputs[-1]))
        nodes.append(helper.make_node(op, inputs, [f"{name}.output"], name, **attributes))

    *convolutions, dense = layers
    for index, layer in enumerate(convolutions):
        margin = layer.weight.shape[-1] // 2
        append("Conv", f"convolution{index}", layer, strides=[_STRIDE] * 2, pads=[margin] * 4)
        append("Relu", f"activation{index}")
    append("GlobalAveragePool", "pool")
    append("Flatten", "flatten")
    append("Gemm", "classifier", dense, transB=1)
    nodes[-1].output[0] = OUTPUT_NAME
    graph = helper.make_graph(
        nodes,
        "shapes",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", 1, IMAGE_SIZE, IMAGE_SIZE])],
        [helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ["batch", len(LABELS)])],
        initializers,
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo's bundled shape classifier.")
    parser.add_argument("-o", "--output", type=Path, default=MODEL_PATH, help="default: the bundled model")
    output = parser.parse_args().output
    random = np.random.default_rng(0)
    layers = _train(random)
    images, classes = draw_batch(2000, random)
    logits, _ = _forward(layers, images)
    onnx.save(_to_onnx(layers), output)
    print(f"Wrote {output}. It names {np.mean(logits.argmax(axis=1) == classes):.1%} of unseen drawings.")


if __name__ == "__main__":
    main()
