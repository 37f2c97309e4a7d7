"""The peers: each network in FP16, in the form that torch runs fastest."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch.fx.experimental.optimization import fuse

from .jobs import Turns
from .sharing import holding_card
from .timing import Runner, in_cuda_graph

Function = Callable[[torch.Tensor], torch.Tensor]

# Freezing the weights lets torch.compile join and fold them, but does not always make it faster.
_OPTIONS = {
    "torch.compile": {},
    "frozen": {"freezing": True},
    "max-autotune": {"freezing": True, **torch._inductor.list_mode_options("max-autotune-no-cudagraphs")},
}


class _Bert(nn.Module):
    """With no mask, which lets it use its fastest attention."""

    def __init__(self, exported: nn.Module) -> None:
        super().__init__()
        self.bert = exported.network

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.bert.encoder(self.bert.embeddings(words))[0]


class _Vit(nn.Module):
    """With no mask, and with its patches as one product.

    Under torch.compile or a graph capture, transformers makes a dense mask of ones, which rules out flash attention.
    """

    def __init__(self, exported: nn.Module) -> None:
        super().__init__()
        self.vit, self.classifier = exported.network.vit, exported.network.classifier
        convolution = self.vit.embeddings.patch_embeddings.projection
        self.side = convolution.kernel_size[0]
        self.patches = nn.Linear(convolution.weight[0].numel(), convolution.out_channels)
        self.patches.weight.copy_(convolution.weight.permute(0, 2, 3, 1).flatten(1))
        self.patches.bias.copy_(convolution.bias)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        squares = images.unfold(2, self.side, self.side).unfold(3, self.side, self.side)
        x = self.patches(squares.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2))
        x = torch.cat([self.vit.embeddings.cls_token.expand(len(x), -1, -1), x], 1)
        x = x + self.vit.embeddings.position_embeddings
        for layer in self.vit.layers:
            x = layer(x, None)
        return self.classifier(self.vit.layernorm(x[:, 0]))


_FORMS = {"bert": _Bert, "vit": _Vit, "resnet50": fuse, "mobilenet": fuse, "unet": fuse, "densenet": fuse}


def halved(name: str, network: nn.Module, device: torch.device) -> nn.Module:
    """A copy that takes only the first input, with batch norms folded into convolutions."""
    form = _FORMS.get(name, lambda same: same)(copy.deepcopy(network))
    return form.eval().half().to(device, memory_format=torch.channels_last)


def argument(first: torch.Tensor) -> torch.Tensor:
    return first.half().contiguous(memory_format=torch.channels_last) if first.is_floating_point() else first


def compiled(network: nn.Module, peer: str, examples: Sequence[torch.Tensor], turns: Turns) -> Function:
    """With dynamic shapes if there are several examples.

    It compiles without the card. A first run tunes cuDNN and torch's simple kernels, so it holds the card.
    """
    # torch gives its own assembler only to its workers. With another one here, max-autotune would miss all that they
    # have compiled, and compile each candidate again, one at a time.
    _set_triton_ptxas_path()
    is_tuning = True
    with turns.card():  # A network that keeps something from its first run would be compiled twice.
        network(examples[0])

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        function = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        held = holding_card(turns, function)
        return lambda *given: held(*given) if is_tuning else function(*given)

    # Dynamo reads `freezing` too, so giving it to the back end alone would not do.
    with torch._inductor.config.patch(_OPTIONS[peer]):
        function = torch.compile(network, backend=backend, dynamic=len(examples) > 1)
        for example in examples:
            function(example)
    is_tuning = False
    return function


def runner(peer: str, network: nn.Module, given: torch.Tensor, turns: Turns) -> Runner:
    makers = {"torch": lambda: network, "cuDNN fused": functools.partial(_with_fused_cudnn, network)}
    function = makers[peer]() if peer in makers else compiled(network, peer, [given], turns)
    with turns.card(), torch.compiler.set_stance("fail_on_recompile"):
        return in_cuda_graph(function, given)


def _with_fused_cudnn(network: nn.Module) -> Function:
    """A ResNet with one cuDNN call for each convolution with its bias, residual and ReLU."""

    def geometry(conv: nn.Conv2d) -> tuple[object, ...]:
        return conv.stride, conv.padding, conv.dilation, conv.groups

    def conv_relu(conv: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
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
            skip = x if shortcut is None else nn.functional.conv2d(x, shortcut.weight, None, shortcut.stride)
            inner = conv_relu(block.conv2, conv_relu(block.conv1, x))
            x = torch.cudnn_convolution_add_relu(inner, block.conv3.weight, skip, 1.0, bias, *geometry(block.conv3))
        return network.fc(x.mean((2, 3)))

    return forward
