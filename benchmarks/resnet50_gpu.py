"""ResNet-50 in FP16 on a GPU, against cuDNN's fused convolutions and torch.compile, each in a CUDA graph.

Needs torch and torchvision. The weights are random. The peers are handed FP16 input with its channels last;
tensorkiln gets the model's own FP32 NCHW input, and converts it inside the timed run.
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch.fx.experimental.optimization import fuse

import tensorkiln as tk

TOLERANCE = 1e-2
ROUNDS, RUNS_A_ROUND = 7, 30

Runner = tuple[Callable[[], object], torch.Tensor]
"""Something that queues one inference on the current stream, and the tensor that it fills."""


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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = torch.randn(2, 3, 224, 224, device="cuda")
        torch.onnx.export(
            network,
            (example,),
            path,
            dynamo=False,
            opset_version=17,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch"}},
        )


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


def in_cuda_graph(function: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor) -> Runner:
    x = images.half().contiguous(memory_format=torch.channels_last)
    for _ in range(3):
        function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x)
    return (lambda keep=(x, function): graph.replay()), result


def bound(engine: tk.Engine, images: torch.Tensor) -> Runner:
    context, stream = engine.context(), torch.cuda.current_stream()
    result = torch.empty(len(images), 1000, device="cuda")
    context.bind({"x": images}, {"y": result})
    return (lambda: context.enqueue(stream)), result


def median_ms(runners: dict[str, Runner]) -> dict[str, float]:
    """The contestants take turns, so that all see the same clocks and temperature."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, (run, _result) in runners.items():
            events = [torch.cuda.Event(enable_timing=True) for _ in range(RUNS_A_ROUND + 1)]
            for event in events:
                run()
                event.record()
            torch.cuda.synchronize()
            times[name] += [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]
    return {name: statistics.median(samples) for name, samples in times.items()}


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

        def build(*batches: int) -> tk.Engine:
            started = time.perf_counter()
            engine = tk.build(
                path, device="cuda", precision="fp16", shapes={"x": [(batch, 3, 224, 224) for batch in batches]}
            )
            print(f"built for batch {':'.join(map(str, batches))} in {time.perf_counter() - started:.1f} s", flush=True)
            return engine

        engines = {batch: build(batch, batch, batch) for batch in options.batches}
        dynamic = build(1, 8, 128)

    for batch, engine in engines.items():
        images = torch.randn(batch, 3, 224, 224, device="cuda")
        torch.backends.cudnn.benchmark = False
        wanted = network(images)
        torch.backends.cudnn.benchmark = True
        peers = {"cuDNN fused": in_cuda_graph(with_fused_cudnn(halved), images)}
        if not options.no_compile:
            peers["torch.compile"] = in_cuda_graph(
                torch.compile(halved, dynamic=False, options={"freezing": True}), images
            )
        runners = {"tensorkiln": bound(engine, images), "tensorkiln 1:8:128": bound(dynamic, images), **peers}
        times = median_ms(runners)
        fastest_peer = min(times[name] for name in peers)
        for name, (_, result) in runners.items():
            error = ((result.float() - wanted).norm() / wanted.norm()).item()
            if not error <= TOLERANCE:
                raise SystemExit(f"{name} is wrong at batch {batch}: its relative error is {error:.1e}")
            ratio = fastest_peer / times[name]
            print(f"batch {batch:<4}{name:<20}{times[name]:7.3f} ms{ratio:6.2f}x   error {error:.1e}", flush=True)


if __name__ == "__main__":
    main()
