"""BERT-base at 128 tokens and ViT-B/16 in FP16 on a GPU, against torch and torch.compile, each in a CUDA graph.

Needs torch and transformers. The weights are random. BERT's peer runs without a mask, which lets it use its
fastest attention; tensorkiln runs the exported model as it is, with a mask of ones, and FP32 inputs and outputs.
"""

import argparse
import copy
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from gpu_timing import Runner, bound, build, compare, in_cuda_graph

TOKENS = 128


class FirstOutput(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


@dataclass(frozen=True)
class Model:
    make: Callable[[], torch.nn.Module]
    inputs: Callable[[int], dict[str, torch.Tensor]]
    peer: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]
    """Runs the network on its first input."""
    batches: tuple[int, ...]


def text(batch: int) -> dict[str, torch.Tensor]:
    words = torch.randint(0, 30000, (batch, TOKENS), device="cuda")
    return {"input_ids": words, "attention_mask": torch.ones_like(words), "token_type_ids": torch.zeros_like(words)}


MODELS = {
    "bert": Model(
        lambda: transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False),
        text,
        lambda network, words: network.encoder(network.embeddings(words))[0],
        (1, 128),
    ),
    "vit": Model(
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
        lambda batch: {"pixel_values": torch.randn(batch, 3, 224, 224, device="cuda")},
        lambda network, images: network(images)[0],
        (1, 64),
    ),
}


def export(model: Model, path: Path) -> FirstOutput:
    torch.manual_seed(0)
    example = model.inputs(2)
    with torch.device("cuda"):
        network = FirstOutput(model.make(), list(example)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = {name: {0: "batch"} for name in example}
        arguments = {"input_names": list(example), "output_names": ["out"], "dynamic_axes": axes}
        torch.onnx.export(network, tuple(example.values()), path, dynamo=False, opset_version=17, **arguments)
    return network


def peers(model: Model, halved: torch.nn.Module, first: torch.Tensor) -> dict[str, Runner]:
    """Freezing the weights lets torch.compile join and fold them, but does not always make it faster."""
    given = first.half() if first.is_floating_point() else first
    functions = {
        "torch": lambda x: model.peer(halved, x),
        "torch.compile": torch.compile(lambda x: model.peer(halved, x), dynamic=False),
        "frozen": torch.compile(lambda x: model.peer(halved, x), dynamic=False, options={"freezing": True}),
    }
    return {name: in_cuda_graph(function, given) for name, function in functions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in options.models:
        model = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}.onnx")
            network = export(model, path)
            halved = copy.deepcopy(network.network).half()
            for batch in model.batches:
                inputs, title = model.inputs(batch), f"{name}, batch {batch}"
                engine = build(path, {key: tuple(tensor.shape) for key, tensor in inputs.items()}, title)
                others = peers(model, halved, next(iter(inputs.values())))
                compare(title, {"tensorkiln": bound(engine, inputs)}, others, network(*inputs.values()))


if __name__ == "__main__":
    main()
