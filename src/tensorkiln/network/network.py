"""The network: layers joined by named tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorkiln.constants.nodes import Weight
from tensorkiln.constants.tracing import node_of
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir.graph import Value
from tensorkiln.traversal import post_order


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
    is_state: bool = False


@dataclass(frozen=True)
class Operator:
    """A kind of layer. `lower` gets the layer and its inputs' values, and returns its outputs' values."""

    name: str
    lower: Callable[[Layer, Sequence[Value | None]], Sequence[Value]]
    has_effects: bool = False
    """Whether its layers run even if nothing reads their outputs."""


@dataclass(eq=False)
class Layer:
    name: str
    operator: Operator
    inputs: list[Tensor | None]
    """None stands for an optional input that is left out; the same goes for outputs."""
    outputs: list[Tensor | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    """One that is a Network, such as a loop's body, reaches the operator as a `Body`."""

    @property
    def bodies(self) -> list[Network]:
        return [item for item in self.attributes.values() if isinstance(item, Network)]

    @property
    def reads(self) -> list[Tensor]:
        """Its inputs, and the tensors that its bodies use."""
        return [*filter(None, self.inputs), *(tensor for body in self.bodies for tensor in body.reads)]


@dataclass(eq=False)
class Network:
    inputs: list[NetworkInput] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)
    """What a body has in the place of inputs. It may also read the tensors of the networks around it."""
    metadata: dict[str, str] = field(default_factory=dict)
    """What the model says of itself, such as the names of its classes."""
    weight_aliases: dict[str, str | None] = field(default_factory=dict)
    """Other names that a refit may give a weight by, and with None those of weights that nothing uses."""

    @property
    def weights(self) -> list[Weight]:
        found = (node_of(tensor.weights) for tensor in dict.fromkeys(self.reads))
        return [node for node in post_order(filter(None, found)) if isinstance(node, Weight)]

    @property
    def reads(self) -> list[Tensor]:
        return [*self.outputs, *(tensor for layer in self.layers for tensor in layer.reads)]

    def all_layers(self) -> Iterator[Layer]:
        """Those in bodies too."""
        for layer in self.layers:
            yield layer
            for body in layer.bodies:
                yield from body.all_layers()


Body: TypeAlias = Callable[..., list[Value]]
"""Lowers a network in place, from its parameters' values to its outputs'."""
