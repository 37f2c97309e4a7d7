"""A network definition as plain data, an ONNX graph and weights, for the builder and for refitting."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from tensorkiln.dtypes import Array
from tensorkiln.trt.enums import WeightsRole
from tensorkiln.trt.values import DataType

DOMAIN = "tensorrt"
"""Of the nodes that stand for TensorRT's layers."""
BATCH = "implicit batch"
"""The name of the dimension that an implicit batch adds to the front of every input and output."""


@dataclass(frozen=True)
class Blueprint:
    model: onnx.ModelProto
    """A node for each layer, with its name. The initializers have names but no data."""
    weights: Mapping[str, Array]
    """The contents of each initializer."""
    roles: Mapping[tuple[str, WeightsRole], str] = field(default_factory=dict)
    """By layer and role, the initializer that a refit would replace."""
    named_weights: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The same by the name that the user or the parsed model gave them."""
    shape_inputs: Sequence[str] = ()
    """The inputs whose elements are sizes."""
    precisions: Mapping[str, DataType] = field(default_factory=dict)
    """By layer, the precision or output type that has been asked for."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By tensor, its dynamic range."""
    formats: Mapping[str, int] = field(default_factory=dict)
    """By input and output, the mask of the formats that it allows."""
    most_iterations: Mapping[str, int] = field(default_factory=dict)
    """By layer, a bound for a parsed loop whose results grow and that has none of its own."""
    shape_outputs: Sequence[str] = ()
    """The outputs whose elements are sizes, and which the host is to know."""
    is_strongly_typed: bool = False
    is_parsed: bool = False
    """Whether it has layers from an ONNX model."""
    missing: Collection[str] = ()
    """The weights that a stripped engine lacks. Zeros stand for them."""
