"""Value-range analysis: bounds on a tensor's elements, from the operations that compute it."""

from __future__ import annotations

import math
from typing import TypeAlias

from tensorkiln.constants.tracing import assume, magnitude, node_of, peek
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value

Range: TypeAlias = tuple[float, float]

_ROOM_TO_GROW = 2
_DEEPEST = 12
_ROUNDING = (Function.CAST, Function.ADD, Function.SUBTRACT, Function.MULTIPLY, Function.DIVIDE)


def value_range(value: Value) -> Range:
    """It overlooks NaN and the rounding of half-precision builds, so it is only fit for a bound that is checked."""
    known: dict[Value, Range] = {}

    def visit(item: Value, depth: int) -> Range:
        if item not in known:
            whole = (item.dtype.lowest, item.dtype.highest)
            found = _range(item, [visit(operand, depth + 1) for operand in item.operands]) if depth < _DEEPEST else None
            if found and item.dtype.is_float and getattr(item.primitive, "function", None) in _ROUNDING:
                slack = 2.0**-6 if item.dtype.is_half else 2.0**-20
                found = found[0] - slack * abs(found[0]), found[1] + slack * abs(found[1])
            # An integer that leaves its type wraps around.
            known[item] = found if found and whole[0] <= found[0] <= found[1] <= whole[1] else whole
        return known[item]

    return visit(value, 0)


def constant_range(array: Array) -> Range:
    """Weights of both signs get room to grow, so that a refit can change them."""
    if not DType.of(array.dtype).is_float:
        return int(array.min()), int(array.max())
    if node_of(array) and peek(array).min() < 0 < peek(array).max():
        bound = _ROOM_TO_GROW * float(peek(magnitude(array)))
        assume(magnitude(array) <= bound, f"are within {bound:g} of zero")
        return -bound, bound
    return float(array.min()), float(array.max())


def _range(value: Value, operands: list[Range]) -> Range | None:
    match value.primitive:
        case primitives.Constant(array) if 0 < array.size <= 1 << 16:
            return constant_range(array)
        case primitives.SizeTensor(elements, 1):
            return min(map(sizes.low, elements)), max(map(sizes.high, elements))
        case primitives.Iota(index):
            return sizes.low(index), sizes.high(index)
        case primitives.Reindex(conditions=conditions, fill=fill):
            return _union(operands[0], *[(fill, fill)] * bool(conditions))
        case primitives.Concat() | primitives.Copy() | primitives.Sort():
            return _union(*operands)
        case primitives.Search():
            return 0, sizes.high(value.operands[0].shape[-1])
        case primitives.Scan(axis, Function.ADD):
            return _product(operands[0], (1, sizes.high(value.shape[axis])))
        case primitives.Reduce(function, axes):
            count = sizes.product(value.operands[0].shape[axis] for axis in axes)
            if function is Function.ADD:
                return _product(operands[0], (sizes.low(count), sizes.high(count)))
            return operands[0] if function is not Function.MULTIPLY and sizes.low(count) > 0 else None
        case primitives.Elementwise(function):
            return _applied(function, value.dtype, operands)
    return None


def _applied(function: Function, dtype: DType, operands: list[Range]) -> Range | None:
    (least, most), last = operands[0], operands[-1]
    match function:
        case Function.CAST if dtype.is_float:
            return least, most
        case Function.CAST if dtype.is_integer and math.isfinite(most):
            return dtype.lowest if least == -math.inf else math.trunc(least), math.trunc(most)
        case Function.FLOOR | Function.CEIL | Function.ROUND:
            return (math.floor(least), math.ceil(most)) if math.isfinite(most - least) else (least, most)
        case Function.ADD:
            return least + last[0], most + last[1]
        case Function.SUBTRACT:
            return least - last[1], most - last[0]
        case Function.MULTIPLY:
            return _product((least, most), last)
        case Function.DIVIDE if least >= 0 and last[0] > 0:
            return 0, most / last[0] if dtype.is_float else most // last[0]
        case Function.MINIMUM:
            return min(least, last[0]), min(most, last[1])
        case Function.MAXIMUM:
            return max(least, last[0]), max(most, last[1])
        case Function.AND if last[0] >= 0:
            return 0, last[1]
        case Function.CHECK_INDEX:
            return least, most
        case Function.WHERE:
            return _union(*operands[1:])
    return None


def _union(*ranges: Range) -> Range:
    return min(least for least, _ in ranges), max(most for _, most in ranges)


def _product(left: Range, right: Range) -> Range:
    corners = [one * other if one and other else 0 for one in left for other in right]
    return min(corners), max(corners)
