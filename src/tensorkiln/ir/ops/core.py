"""Making values: leaves, the layer that they belong to, and guards on their sizes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import fold, size_tensor
from tensorkiln.ir.graph import Guard, Value
from tensorkiln.ir.sizes import Shape, Size


@dataclass
class Origin:
    """The layers that new values are made for, and the guards that they turn out to need."""

    layers: tuple[str, ...]
    guards: list[Guard] = field(default_factory=list)


_origin: contextvars.ContextVar[Origin] = contextvars.ContextVar("origin")


@contextlib.contextmanager
def building(*layers: str) -> Iterator[Origin]:
    """Attribute the values made inside the block to `layers`."""
    origin = Origin(layers)
    token = _origin.set(origin)
    try:
        yield origin
    finally:
        _origin.reset(token)


def make(primitive: primitives.Primitive, operands: Sequence[Value], dtype: DType, shape: Sequence[Size]) -> Value:
    """A new value; a constant straight away if it can be."""
    layers = _origin.get(Origin(())).layers
    return fold(Value(primitive, tuple(operands), dtype, tuple(shape), layers))


def constant(contents: ArrayLike, dtype: DType | None = None) -> Value:
    with np.errstate(over="ignore"):
        array = np.asarray(contents, dtype and dtype.numpy)
    return Value(primitives.Constant(array), (), DType.of(array.dtype), array.shape)


def size_scalar(size: Size, dtype: DType = DType.INT64) -> Value:
    return size_tensor([size], (), dtype)


def size_vector(elements: Sequence[Size]) -> Value:
    return size_tensor(elements, (len(elements),), DType.INT64)


def iota(index: Size, shape: Shape) -> Value:
    """The int64 tensor whose elements are `index`, an expression over `axes_of(shape)`."""
    return make(primitives.Iota(index), (), DType.INT64, shape)


def known_sizes(value: Value, role: str) -> Shape:
    """The elements of an integer tensor that follows from constants and input shapes alone."""
    if not value.dtype.is_integer:
        raise ModelError(f"{role} must be integers, not {value.dtype}")
    if isinstance(value.primitive, primitives.SizeTensor):
        return value.primitive.elements
    if value.array is None:
        raise ModelError(f"{role} must follow from constants and input shapes, not from the contents of a tensor")
    return tuple(value.array.ravel().tolist())


def known_integers(value: Value, role: str) -> tuple[int, ...]:
    return static(known_sizes(value, role), role)


def known_floats(value: Value, role: str) -> tuple[float, ...]:
    if value.array is None:
        raise ModelError(f"{role} must be constant")
    return tuple(float(element) for element in value.array.flat)


def static(extents: Sequence[Size], role: str) -> tuple[int, ...]:
    """Sizes that have to be numbers, such as those of weights."""
    numbers = tuple(extent for extent in extents if isinstance(extent, int))
    if len(numbers) < len(extents):
        raise ModelError(f"{role} can't be dynamic, but is {sizes.show(extents)}; give the input one size there")
    return numbers


def normalise_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of {rank} dimensions")
    return axis % rank


def normalise_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    result = tuple(normalise_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ModelError(f"axes {list(axes)} name a dimension twice")
    return result


def require_equal(left: Size, right: Size, message: str) -> Size:
    """Make sure of `left == right`, now or before each run. Returns the simpler of the two."""
    if left != right:
        _guard(left, "==", right, message, holds=sizes.typical(left) == sizes.typical(right))
    return min(left, right, key=lambda size: (isinstance(size, sizes.Expr), sizes.high(size)))


def require_at_least(left: Size, right: Size, message: str) -> None:
    """Make sure of `left >= right`, now or before each run."""
    if not sizes.is_nonnegative(left - right):
        _guard(left, ">=", right, message, holds=sizes.typical(left) >= sizes.typical(right))


def _guard(left: Size, relation: str, right: Size, message: str, *, holds: bool) -> None:
    if not holds:
        complaint = message.format(left=sizes.typical(left), right=sizes.typical(right))
        dynamic = isinstance(left - right, sizes.Expr)
        raise ModelError(complaint + (" at the profile's middle (opt) shape" if dynamic else ""))
    origin = _origin.get()
    origin.guards.append(Guard(left, relation, right, message, origin.layers[0]))
