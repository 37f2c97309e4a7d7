"""Transformers and vision models in FP16 on a GPU, against torch and torch.compile, each in a CUDA graph.

Needs torch, torchvision and transformers, and ultralytics for yolov8s. The weights are random. BERT's peer runs
without a mask, which lets it use its fastest attention, and images come to the peers in FP16 with their channels last.
tensorkiln runs the exported model as it is, with a mask of ones, and FP32 inputs and outputs.
"""

import argparse
import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from gpu_timing import Runner, bound, build, compare, in_cuda_graph
from networks import MODELS, Model, export

# Freezing the weights lets torch.compile join and fold them, but does not always make it faster.
PEERS = {
    "torch": None,
    "torch.compile": {},
    "frozen": {"freezing": True},
    "max-autotune": {"freezing": True, "max_autotune": True},
}


def peers(names: Sequence[str], model: Model, halved: torch.nn.Module, first: torch.Tensor) -> dict[str, Runner]:
    given = first.half().contiguous(memory_format=torch.channels_last) if first.is_floating_point() else first
    # Past a few compilations of one function, torch would run it eagerly.
    torch.compiler.reset()

    def run(x: torch.Tensor) -> torch.Tensor:
        return model.peer(halved, x)

    functions = {
        name: run if PEERS[name] is None else torch.compile(run, dynamic=False, options=PEERS[name]) for name in names
    }
    return {name: in_cuda_graph(function, given) for name, function in functions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in options.models:
        model = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}.onnx")
            network = export(model, path)
            halved = copy.deepcopy(network).half().to(memory_format=torch.channels_last)
            for batch in options.batches or model.batches:
                inputs, title = model.inputs(batch), f"{name}, batch {batch}"
                engine = build(path, {key: tuple(tensor.shape) for key, tensor in inputs.items()}, title)
                others = peers(options.peers, model, halved, next(iter(inputs.values())))
                compare(title, {"tensorkiln": bound(engine, inputs)}, others, network(*inputs.values()))


if __name__ == "__main__":
    main()
