"""The networks that are timed, with random weights. They are made on the CPU, which leaves the card to others."""

import fcntl
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from torch import nn

TOKENS = 128

Inputs = Callable[[int], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Network:
    make: Callable[[], nn.Module]
    """It takes the inputs in order, and returns one tensor."""
    inputs: Inputs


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


def text(batch: int, length: int = TOKENS) -> dict[str, torch.Tensor]:
    words = torch.randint(0, 30000, (batch, length))
    return {"input_ids": words, "attention_mask": torch.ones_like(words), "token_type_ids": torch.zeros_like(words)}


def images(side: int) -> Inputs:
    return lambda batch: {"x": torch.randn(batch, 3, side, side)}


def settled(network: nn.Module) -> nn.Module:
    """With batch norm statistics taken from data, so that activations have the range of a trained network's.

    In a random network, activations centred on zero and residual branches of full size make rounding errors grow.
    """
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            module.bias.fill_(0 if isinstance(network, torchvision.models.ResNet) else 1)
    for module in network.modules():
        if isinstance(module, torchvision.models.resnet.Bottleneck):
            module.bn3.weight.fill_(0.2)
    network.train()(*images(224)(4).values())
    return network.eval()


def bert() -> nn.Module:
    from transformers import BertConfig, BertModel

    return FirstOutput(BertModel(BertConfig(), add_pooling_layer=False))


def vit() -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    return FirstOutput(ViTForImageClassification(ViTConfig(num_labels=1000)))


def yolov8s() -> nn.Module:
    from ultralytics import settings
    from ultralytics.nn.tasks import DetectionModel

    settings.update({"sync": False})
    return FirstOutput(settled(DetectionModel("yolov8s.yaml", verbose=False)).fuse(verbose=False))


def convnext() -> nn.Module:
    """At the default scale of 1e-6, no block would show in the result."""
    return torchvision.models.convnext_tiny(layer_scale=0.5)


NETWORKS = {
    "resnet50": Network(lambda: settled(torchvision.models.resnet50()), images(224)),
    "bert": Network(bert, text),
    "vit": Network(vit, images(224)),
    "mobilenet": Network(lambda: settled(torchvision.models.mobilenet_v2()), images(224)),
    "yolov8s": Network(yolov8s, images(640)),
    "unet": Network(lambda: settled(UNet()), images(256)),
    "convnext": Network(convnext, images(224)),
    "densenet": Network(lambda: settled(torchvision.models.densenet121()), images(224)),
}


@torch.no_grad()
def export(name: str, path: Path, axes: Mapping[int, str]) -> nn.Module:
    """`axes` names the inputs' dynamic dimensions. Of the processes that ask for one path, the first writes it."""
    torch.manual_seed(0)
    example, network = NETWORKS[name].inputs(2), NETWORKS[name].make().eval()
    arguments = {"input_names": list(example), "output_names": ["out"], "dynamic_axes": dict.fromkeys(example, axes)}
    with path.with_suffix(".lock").open("w") as lock, warnings.catch_warnings(action="ignore"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            torch.onnx.export(network, tuple(example.values()), partial, dynamo=False, opset_version=17, **arguments)
            partial.replace(path)
    return network
