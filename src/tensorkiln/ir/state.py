"""State: pairs of an input and an output that a context keeps from run to run, such as a KV cache."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.ir.sizes import Shape, Size, Symbol


@dataclass(frozen=True)
class StateTensor:
    input: str
    output: str
    dtype: DType
    """In memory, which may be the type that its readers multiply in rather than the model's."""
    extents: Shape
    """It is row-major with these, so no stride changes as it grows."""
    axis: int | None
    """The one that grows."""
    capacity: int
    """Of that axis. This and the rest are the same in every profile."""
    offset_bytes: int
    size_bytes: int
    is_cleared: bool
    """Whether a reset fills it with zeros, which then lie beyond its length too."""


@dataclass(frozen=True)
class Length:
    """The size of a growing axis, for all the tensors that grow alike."""

    tensors: tuple[str, ...]
    axis: int
    before: Size
    after: Size


@dataclass(frozen=True)
class HeldSize:
    """A dimension of an ordinary input that the state has too, such as the batch. Only a reset lets it change."""

    input: str
    axis: int
    symbols: frozenset[Symbol]
    """What the state's inputs call it."""


@dataclass(frozen=True)
class ModelState:
    tensors: tuple[StateTensor, ...] = ()
    lengths: tuple[Length, ...] = ()
    held: tuple[HeldSize, ...] = ()
