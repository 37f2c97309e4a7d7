"""ResNet-50 in FP16 on a GPU, against cuDNN's fused convolutions and torch.compile, each in a CUDA graph.

Needs torch and torchvision. The weights are random. The peers are handed FP16 input with its channels last;
tensorkiln gets the model's own FP32 NCHW input, and converts it inside the timed run.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch.fx.experimental.optimization import fuse

import tensorkiln as tk
from gpu_timing import bound, build, compare, in_cuda_graph, write_onnx


def random_resnet50() -> torch.nn.Module:
    """With batch norm statistics taken from data, so that activations have the range of a trained network's."""
    torch.manual_seed(0)
    network = torchvision.models.resnet50().cuda()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
        if isinstance(module, torchvision.models.resnet.Bottleneck):
            module.bn3.weight.fill_(0.2)
    network(torch.randn(32, 3, 224, 224, device="cuda"))
    return network.eval()


def export(network: torch.nn.Module, path: Path) -> None:
    write_onnx(network, {"x": torch.randn(2, 3, 224, 224, device="cuda")}, path)


def with_fused_cudnn(network: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """One cuDNN call for each convolution with its bias, residual and ReLU."""

    def geometry(conv: torch.nn.Conv2d) -> tuple[object, ...]:
        return conv.stride, conv.padding, conv.dilation, conv.groups

    def conv_relu(conv: torch.nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *geometry(conv))

    blocks = []
    for stage in (network.layer1, network.layer2, network.layer3, network.layer4):
        for block in stage.children():
            shortcut = next(block.downsample.children()) if hasattr(block, "downsample") else None
            # A shortcut's bias would be a kernel of its own, so it joins the bias that it is added to.
            blocks.append((block, shortcut, block.conv3.bias + (0 if shortcut is None else shortcut.bias)))

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = network.maxpool(conv_relu(network.conv1, x))
        for block, shortcut, bias in blocks:
            skip = x if shortcut is None else torch.nn.functional.conv2d(x, shortcut.weight, None, shortcut.stride)
            inner = conv_relu(block.conv2, conv_relu(block.conv1, x))
            x = torch.cudnn_convolution_add_relu(inner, block.conv3.weight, skip, 1.0, bias, *geometry(block.conv3))
        return network.fc(x.mean((2, 3)))

    return forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 128])
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    network = random_resnet50()
    halved = fuse(copy.deepcopy(network)).half().to(memory_format=torch.channels_last)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.onnx")
        export(network, path)

        def build_for(*batches: int) -> tk.Engine:
            shapes = {"x": [(batch, 3, 224, 224) for batch in batches]}
            return build(path, shapes, "batch " + ":".join(map(str, batches)))

        engines = {batch: build_for(batch, batch, batch) for batch in options.batches}
        dynamic = build_for(1, 8, 128)

    for batch, engine in engines.items():
        images = torch.randn(batch, 3, 224, 224, device="cuda")
        torch.backends.cudnn.benchmark = False
        wanted = network(images)
        torch.backends.cudnn.benchmark = True
        halves = images.half().contiguous(memory_format=torch.channels_last)
        peers = {"cuDNN fused": in_cuda_graph(with_fused_cudnn(halved), halves)}
        if not options.no_compile:
            compiled = torch.compile(halved, dynamic=False, options={"freezing": True})
            peers["torch.compile"] = in_cuda_graph(compiled, halves)
        ours = {"tensorkiln": bound(engine, {"x": images}), "tensorkiln 1:8:128": bound(dynamic, {"x": images})}
        compare(f"batch {batch}", ours, peers, wanted)


if __name__ == "__main__":
    main()
