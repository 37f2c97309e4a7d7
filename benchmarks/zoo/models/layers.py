"""Attention, norms and reductions alone, over the sizes that decide their speed. An entry's name gives its form."""

import functools

import torch
from torch import nn
from torch.nn import functional

from .model import Flat, Model, noise

_HIDDEN = 2048
# Each is 16 MiB in half precision, for a batch of 1.
_ROWS = {"long": (4, 1 << 21), "short": (1 << 15, 256)}
_IMAGES = {"long": (32, 512, 512), "short": (1 << 13, 32, 32)}
_CHANNELS_IN_GROUP = 8


class _RmsNorm(nn.RMSNorm):
    """As language models spell it, since TorchScript's exporter lacks torch's own."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


_ALONG_ROWS = {
    "layer_norm": nn.LayerNorm,
    "rms_norm": _RmsNorm,
    "softmax": lambda _: nn.Softmax(-1),
    "mean": lambda _: Flat(nn.Identity(), lambda _, x: x.mean(-1, keepdim=True)),
    "argmax": lambda _: Flat(nn.Identity(), lambda _, x: x.gather(-1, x.argmax(-1, keepdim=True))),
}
"""Ties make arg-max's own result differ between precisions, so the elements that it finds are compared."""
_OF_IMAGES = {
    "group_norm": lambda channels: nn.GroupNorm(channels // _CHANNELS_IN_GROUP, channels),
    "instance_norm": lambda channels: nn.InstanceNorm2d(channels, affine=True),
}


def make(architecture: str, task: str) -> Model:
    form = architecture.split("-")[1:]
    return _attention(*form) if task == "attention" else _reduction(task, *form)


def _attention(mask: str, depth: str, tokens: str) -> Model:
    shape = _HIDDEN // int(depth), int(tokens), int(depth)
    attend = functools.partial(functional.scaled_dot_product_attention, is_causal=mask == "causal")
    return Model(
        Flat(nn.Identity(), lambda _, *heads: attend(*heads)),
        lambda batch: {name: torch.randn(batch, *shape) for name in ("queries", "keys", "values")},
    )


def _reduction(kind: str, rows: str, layout: str) -> Model:
    """In the `outer` layout, the first axis after the batch is innermost in memory: for an image, channels last."""
    shape = (_IMAGES if kind in _OF_IMAGES else _ROWS)[rows]
    layer = _OF_IMAGES[kind](shape[0]) if kind in _OF_IMAGES else _ALONG_ROWS[kind](shape[-1])
    if layout == "inner":
        return Model(Flat(layer), noise(*shape))
    last = len(shape)
    module = Flat(Flat(layer), lambda own, x: own(x.movedim(last, 1))[0].movedim(1, last))
    return Model(module, noise(*shape[1:], shape[0]))
