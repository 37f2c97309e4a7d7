"""Choosing the type that each anchor multiplies in. Types of stored tensors follow, in the layout pass."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Container

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import TRANSCENDENTAL, Function
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.passes.rewriting import Context, rewrite
from tensorkiln.passes.traits import Traits

log = logging.getLogger(__name__)

_LARGEST_FLOAT16, _SMALLEST_NORMAL_FLOAT16 = 65504.0, 2.0**-14
_MOST_COORDINATES, _FEWEST_POINTS = 4, 64


def choose_arithmetic(graph: Graph, traits: Traits) -> Graph:
    return rewrite(graph, (functools.partial(set_arithmetic, positions=_positions(graph)),), traits)


def _positions(graph: Graph) -> set[Value]:
    """The floats that are made from integers by plain arithmetic with constants, such as a Range's."""
    positions, constants = set[Value](), set[Value]()
    for value in graph.values():
        primitive = value.primitive
        if isinstance(primitive, primitives.Constant | primitives.SizeTensor):
            constants.add(value)
        elif isinstance(primitive, primitives.Elementwise | primitives.Reindex | primitives.Concat):
            function = primitive.function if isinstance(primitive, primitives.Elementwise) else None
            if constants.issuperset(value.operands):
                constants.add(value)
            elif value.dtype.is_float and function not in TRANSCENDENTAL:
                counts = function is Function.CAST and value.operands[0].dtype in (DType.INT32, DType.INT64)
                if counts or all(own in positions or own in constants for own in value.operands):
                    positions.add(value)
    return positions


def _multiplies_positions(value: Value, positions: Container[Value]) -> bool:
    """Whether it is a thin product of positions, such as rotary angles, or transforms points, as an affine grid does.

    Half precision would misplace those, and tensor cores would gain little on such a product.
    """
    if not isinstance(value.primitive, primitives.MatMul) or value.dtype is not DType.FLOAT32:
        return False
    depth, (shorter, longer) = sizes.high(value.operands[0].shape[-1]), sorted(map(sizes.high, value.shape[-2:]))
    if any(operand in positions for operand in value.operands):
        return min(depth, shorter) <= _MOST_COORDINATES
    return 1 < shorter <= depth <= _MOST_COORDINATES and longer >= _FEWEST_POINTS


def set_arithmetic(value: Value, context: Context, positions: Container[Value] = ()) -> Value | None:
    """Narrow float32 operands as the build asks; widen those that the target can't multiply. Changes rounding."""
    if not isinstance(value.primitive, primitives.Anchor):
        return None
    traits, operands = context.traits, value.dtype
    chosen = traits.chosen_type(value.layers) or (DType.FLOAT32 if _multiplies_positions(value, positions) else None)
    if chosen is DType.FLOAT32:
        operands = operands.computed_as
    elif operands is DType.FLOAT32:
        operands = chosen if chosen in traits.half_types else traits.float_type
        if operands is DType.FLOAT16 and any(map(_is_lost_in_float16, value.operands)):
            log.warning("Layer %r stays in FP32, as its weights are outside FP16's range.", value.layers[0])
            operands = DType.FLOAT32
    elif operands.is_half and operands not in traits.half_types:
        operands = DType.FLOAT32
    arithmetic = primitives.Arithmetic(operands, traits.tf32 and operands is DType.FLOAT32 and chosen is not operands)
    return dataclasses.replace(value, primitive=dataclasses.replace(value.primitive, arithmetic=arithmetic))


def overflows_float16(array: Array) -> bool:
    return _magnitude(array) > _LARGEST_FLOAT16


def _is_lost_in_float16(value: Value) -> bool:
    array = value.array
    return array is not None and (overflows_float16(array) or 0 < _magnitude(array) < _SMALLEST_NORMAL_FLOAT16)


def _magnitude(array: Array) -> float:
    return max(float(np.max(array, initial=0)), -float(np.min(array, initial=0)))
