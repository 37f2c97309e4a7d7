"""Fetch the pretrained ResNet-50 from the model hub and write it as ONNX, without torch.

    python examples/resnet50.py -o resnet50.onnx

Importing this module needs only NumPy and onnx, so `to_onnx` works where the hub client is not installed.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

if TYPE_CHECKING:
    from PIL.Image import Image

REPOSITORY = "microsoft/resnet-50"
INPUT_NAME = "pixel_values"
OUTPUT_NAME = "logits"
IMAGE_SIZE = 224

_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_RESIZED_SHORT_SIDE = 256
_CHANNEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_CHANNEL_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class HubUnavailableError(Exception):
    """A file is not in the local cache and the model hub did not supply it."""


def fetch_weights() -> dict[str, np.ndarray]:
    """Return the checkpoint's tensors by name (102 MB, downloaded once). Raises HubUnavailableError."""
    from safetensors.numpy import load_file

    return load_file(_fetch("model.safetensors"))


def fetch_labels() -> list[str]:
    """Return the 1000 ImageNet class names in the order of the logits. Raises HubUnavailableError."""
    names = json.loads(_fetch("config.json").read_text(encoding="utf-8"))["id2label"]
    return [names[str(index)] for index in range(len(names))]


def _fetch(filename: str) -> Path:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(REPOSITORY, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        # A download retries an unreachable hub for a long time. This request is tried once.
        hub.get_hf_file_metadata(hub.hf_hub_url(REPOSITORY, filename))
        return Path(hub.hf_hub_download(REPOSITORY, filename))
    except Exception as error:  # The client lets its HTTP library's errors through, and that library varies.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise HubUnavailableError(f"Could not fetch {filename} of {REPOSITORY} from the model hub: {reason}") from error


def preprocess(image: Image) -> np.ndarray:
    """Turn a photo into a normalised float32 batch of one, shaped (1, 3, 224, 224).

    The short side is scaled to 256 and the centre cut out. A 224 x 224 image counts as already cut.
    """
    from PIL.Image import Resampling

    image = image.convert("RGB")
    if image.size != (IMAGE_SIZE, IMAGE_SIZE):
        width, height = (side * _RESIZED_SHORT_SIDE // min(image.size) for side in image.size)
        left, top = (width - IMAGE_SIZE) // 2, (height - IMAGE_SIZE) // 2
        image = image.resize((width, height), Resampling.BICUBIC)
        image = image.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE))
    pixels = (np.asarray(image, np.float32) / 255 - _CHANNEL_MEAN) / _CHANNEL_DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis])


def to_onnx(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Write the checkpoint as a float32 model with a dynamic batch, whatever type its weights are stored in.

    Batch normalisation is left unfolded, and nodes are named after the checkpoint's modules.
    """
    writer = _GraphWriter(weights)
    value = writer.convolution_layer("resnet.embedder.embedder", INPUT_NAME, stride=2)
    value = writer.node("MaxPool", "resnet.embedder.pooler", [value], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, block_count in enumerate(_BLOCKS_PER_STAGE):
        for block in range(block_count):
            stride = 2 if stage > 0 and block == 0 else 1
            value = writer.bottleneck(f"resnet.encoder.stages.{stage}.layers.{block}", value, stride=stride)
    value = writer.node("GlobalAveragePool", "resnet.pooler", [value])
    value = writer.node("Flatten", "classifier.0", [value])
    dense = writer.parameters("classifier.1", "weight", "bias")
    writer.node("Gemm", "classifier.1", [value, *dense], output=OUTPUT_NAME, transB=1)

    class_count = len(weights["classifier.1.bias"])
    graph = helper.make_graph(
        writer.nodes,
        "resnet50",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", 3, IMAGE_SIZE, IMAGE_SIZE])],
        [helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ["batch", class_count])],
        writer.initializers,
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


class _GraphWriter:
    """Collects nodes and the weights they use. Each layer method returns the name of its output."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def parameters(self, module: str, *fields: str) -> list[str]:
        names = [f"{module}.{field}" for field in fields]
        for name in names:
            self.initializers.append(numpy_helper.from_array(self.weights[name].astype(np.float32), name))
        return names

    def node(self, op: str, name: str, inputs: list[str], *, output: str = "", **attributes: Any) -> str:
        output = output or f"{name}.output"
        self.nodes.append(helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def convolution_layer(self, module: str, value: str, *, stride: int = 1, activate: bool = True) -> str:
        convolution, normalization = f"{module}.convolution", f"{module}.normalization"
        size = self.weights[f"{convolution}.weight"].shape[-1]
        value = self.node(
            "Conv",
            convolution,
            [value, *self.parameters(convolution, "weight")],
            kernel_shape=[size] * 2,
            strides=[stride] * 2,
            pads=[size // 2] * 4,
        )
        statistics = self.parameters(normalization, "weight", "bias", "running_mean", "running_var")
        value = self.node("BatchNormalization", normalization, [value, *statistics], epsilon=1e-5)
        return self.node("Relu", f"{module}.activation", [value]) if activate else value

    def bottleneck(self, module: str, value: str, *, stride: int) -> str:
        branch = self.convolution_layer(f"{module}.layer.0", value)
        branch = self.convolution_layer(f"{module}.layer.1", branch, stride=stride)
        branch = self.convolution_layer(f"{module}.layer.2", branch, activate=False)
        if f"{module}.shortcut.convolution.weight" in self.weights:
            value = self.convolution_layer(f"{module}.shortcut", value, stride=stride, activate=False)
        total = self.node("Add", f"{module}.residual", [branch, value])
        return self.node("Relu", f"{module}.activation", [total])


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the pretrained ResNet-50 as ONNX.")
    parser.add_argument("-o", "--output", type=Path, default="resnet50.onnx", help="default: %(default)s")
    output = parser.parse_args().output
    try:
        output.write_bytes(to_onnx(fetch_weights()).SerializeToString())
    except (HubUnavailableError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB)")


if __name__ == "__main__":
    main()
