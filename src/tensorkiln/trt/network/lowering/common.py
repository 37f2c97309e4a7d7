"""What the lowerings of several layers share: typing, axes and weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import registry
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core, views
from tensorkiln.ir.ops.broadcasting import broadcast_shape
from tensorkiln.trt.blueprint import DOMAIN
from tensorkiln.trt.values import DataType, own_type

Integers: TypeAlias = Sequence[int]

_OPSET = 21

lowers = functools.partial(registry.lowers, domain=DOMAIN)


def onnx_op(op_type: str) -> Callable[..., Any]:
    """The lowering of one of ONNX's operators."""
    lowering = registry.find("", op_type, _OPSET)
    assert lowering is not None, op_type
    return lowering.function


def named_type(name: str) -> DType:
    return own_type(DataType[name])


def as_indices(places: Value, indices_type: str) -> Value:
    if indices_type not in ("INT32", "INT64"):
        raise ModelError(f"its indices_type must be INT32 or INT64, not {indices_type}")
    return arithmetic.cast(places, named_type(indices_type))


def alike(values: Sequence[Value], strongly_typed: int) -> list[Value]:
    """In one type. Under weak typing, floats of different widths meet in float32, and integers in the widest."""
    types = list(dict.fromkeys(value.dtype for value in values))
    if len(types) == 1:
        return list(values)
    if not strongly_typed and all(dtype.is_float for dtype in types):
        return [arithmetic.cast(value, DType.FLOAT32) for value in values]
    if not strongly_typed and all(dtype.is_signed for dtype in types):
        return [arithmetic.cast(value, max(types, key=lambda dtype: dtype.bits)) for value in values]
    raise ModelError(f"its inputs must have one type, but are {' and '.join(map(str, types))}; use add_cast")


def typed_like(value: Value, data: Value, strongly_typed: int) -> Value:
    """A parameter in the type of the data that it applies to."""
    alike([data, value], strongly_typed)
    return arithmetic.cast(value, data.dtype)


def check_equal_ranks(*values: Value) -> None:
    if len({value.rank for value in values}) > 1:
        raise ModelError("its inputs must have equally many dimensions; add some of size 1 with add_shuffle")


def check_floats(data: Value) -> None:
    if not data.dtype.is_float:
        raise ModelError(f"it works on floats, not {data.dtype}; use add_cast")


def channel_axis(rank: int) -> int:
    """Where the channels are unless a layer is told otherwise."""
    return max(0, rank - 3)


def own_axis(axis: int | None, data: Value, implicit_batch: int) -> int:
    rank = data.rank - implicit_batch
    return core.normalise_axis(channel_axis(rank) if axis is None else axis, rank) + implicit_batch


def axes_in(mask: int, data: Value, implicit_batch: int = 0) -> list[int]:
    rank = data.rank - implicit_batch
    if not 0 <= mask < 1 << rank:
        raise ModelError(f"axes is {mask:#b}, but must be a mask with a bit for each of {rank} dimensions")
    return [axis + implicit_batch for axis in range(rank) if mask >> axis & 1]


def axis_in(mask: int, data: Value, implicit_batch: int) -> int:
    axes = axes_in(mask, data, implicit_batch)
    if len(axes) != 1:
        raise ModelError(f"axes is {mask:#b}, but must have one bit set, such as 1 << axis")
    return axes[0]


def shaped(weights: Value | None, shape: Sequence[sizes.Size], role: str) -> Value:
    """Flat weights in the shape that the layer needs, with no copy."""
    given, needed = sizes.product(weights.shape) if weights else 0, sizes.product(shape)
    excess = given - needed
    if weights is None or (isinstance(excess, int) and excess):
        factors = f" ({' x '.join(map(str, shape))})" * (len(shape) > 1)
        raise ModelError(f"the count of weights is wrong: {given} are given, but its {role} needs {needed}{factors}")
    if weights.array is None or sizes.symbols(*shape):
        return views.reshape(weights, shape)
    return core.constant(weights.array.reshape(core.static(shape, "the shape of weights")))


def in_one_batch(values: Sequence[Value], dimensions: int) -> list[Value]:
    """With their first dimensions broadcast against each other's."""
    batch = broadcast_shape(*(value.shape[:dimensions] for value in values))
    return [views.expand(value, (*batch, *value.shape[dimensions:])) for value in values]
