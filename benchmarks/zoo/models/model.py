"""What every maker of a zoo model returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

Inputs = Callable[[int], dict[str, torch.Tensor]]


class Varying(NamedTuple):
    """A dimension's range, where the entry is dynamic."""

    label: str
    low: int
    high: int


class Flat(nn.Module):
    """Takes tensors in order, and returns a tuple of them. `call` is given the network first."""

    def __init__(self, network: nn.Module, call: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.network, self.call = network, call
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.call(self.network, *inputs) if self.call else self.network(*inputs)
        return tuple(pytree.tree_leaves(result))


@dataclass(frozen=True)
class Model:
    module: Flat
    inputs: Inputs
    """Random ones for a batch size. Each has the batch first, if the entry is dynamic."""
    axes: Mapping[str, Mapping[int, Varying]] = field(default_factory=dict)
    """By input, the dimensions beside the batch that a user would leave dynamic."""
    fastest: Callable[[nn.Module], nn.Module] | None = None
    """Makes the peers' form of the network, which takes only the first input, channels last."""


def first_output(network: nn.Module) -> Flat:
    return Flat(network, lambda own, *tensors: own(*tensors)[0])


def image_sizes(low: int, high: int) -> dict[str, dict[int, Varying]]:
    """For the input that `noise` makes."""
    return {"x": {2: Varying("height", low, high), 3: Varying("width", low, high)}}


def noise(*shape: int) -> Inputs:
    return lambda batch: {"x": torch.randn(batch, *shape)}
