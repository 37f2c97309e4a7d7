"""The networks that are timed on a GPU, with random weights, and their inputs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "True", "YOLO_AUTOINSTALL": "False"}

import torch
import torchvision
import transformers
from torch import nn

from gpu_timing import write_onnx

TOKENS = 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Inputs = Callable[[int], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    """It takes the inputs in order, and returns one tensor."""
    inputs: Inputs
    batches: tuple[int, ...]
    peer: Callable[[nn.Module, torch.Tensor], torch.Tensor] = lambda network, first: network(first)
    """Runs the network on its first input."""


class FirstOutput(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.network(*inputs)[0]


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox (2015), with padding and batch norm."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        self.downs = nn.ModuleList(map(self._twice, (3, *widths), widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merges = nn.ModuleList(self._twice(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _twice(given: int, width: int) -> nn.Module:
        return nn.Sequential(*(torchvision.ops.Conv2dNormActivation(each, width) for each in (given, width)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for down in self.downs:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def text(batch: int) -> dict[str, torch.Tensor]:
    words = torch.randint(0, 30000, (batch, TOKENS), device=DEVICE)
    return {"input_ids": words, "attention_mask": torch.ones_like(words), "token_type_ids": torch.zeros_like(words)}


def images(side: int) -> Inputs:
    return lambda batch: {"x": torch.randn(batch, 3, side, side, device=DEVICE)}


def settled(network: nn.Module) -> nn.Module:
    """With batch norm statistics taken from data, so that activations have the range of a trained network's."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            # Centred on zero, each activation of a random network makes rounding errors grow.
            module.bias.fill_(1)
    network.to(DEVICE).train()(*images(224)(8).values())
    return network.eval()


def yolov8s() -> nn.Module:
    from ultralytics import settings
    from ultralytics.nn.tasks import DetectionModel

    settings.update({"sync": False})
    return FirstOutput(settled(DetectionModel("yolov8s.yaml", verbose=False)).fuse(verbose=False))


def convnext() -> nn.Module:
    """At the default scale of 1e-6, no block would show in the result."""
    return torchvision.models.convnext_tiny(layer_scale=0.5)


MODELS = {
    "bert": Model(
        lambda: FirstOutput(transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)),
        text,
        (1, 8, 128),
        lambda own, words: own.network.encoder(own.network.embeddings(words))[0],
    ),
    "vit": Model(
        lambda: FirstOutput(transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))),
        images(224),
        (1, 8, 64),
    ),
    "mobilenet": Model(lambda: settled(torchvision.models.mobilenet_v2()), images(224), (1, 8, 128)),
    "yolov8s": Model(yolov8s, images(640), (1, 8, 32)),
    "unet": Model(lambda: settled(UNet()), images(256), (1, 8)),
    "convnext": Model(convnext, images(224), (1, 64)),
    "densenet": Model(lambda: settled(torchvision.models.densenet121()), images(224), (1, 64)),
}


def export(model: Model, path: Path) -> nn.Module:
    torch.manual_seed(0)
    example, network = model.inputs(2), model.make().to(DEVICE).eval()
    write_onnx(network, example, path)
    return network
