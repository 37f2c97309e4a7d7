"""The network: layers joined by named tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir.graph import Value


@dataclass(eq=False)
class Tensor:
    name: str
    weights: Array | None = None
    """The contents, if this is a constant."""


@dataclass(eq=False)
class NetworkInput:
    tensor: Tensor
    dtype: DType
    dimensions: tuple[int | str | None, ...] | None
    """A size, a name shared with other inputs, or None for a nameless dynamic one. None if the rank is open."""


@dataclass(frozen=True)
class Operator:
    """A kind of layer. `lower` gets the layer and its inputs' values, and returns its outputs' values."""

    name: str
    lower: Callable[[Layer, Sequence[Value | None]], Sequence[Value]]


@dataclass(eq=False)
class Layer:
    name: str
    operator: Operator
    inputs: list[Tensor | None]
    """None stands for an optional input that is left out; the same goes for outputs."""
    outputs: list[Tensor | None]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Network:
    inputs: list[NetworkInput] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
