"""Constant folding: computing a value at build time, when its operands are constants or sizes."""

from __future__ import annotations

import contextvars
import dataclasses
import itertools
import math
from collections.abc import Sequence

from tensorkiln.constants.tracing import node_of, peek
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import float_sizes, limits, primitives, sizes
from tensorkiln.ir.evaluate import evaluate, has_fixed_sizes, source_elements
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.sizes import Shape, Size

# A constant that is much larger than what it is made from is cheaper to compute than to store and read.
_ALWAYS_FOLDED_ELEMENTS = 1 << 16
_MOST_GROWTH = 8
_MOST_SIZE_ELEMENTS = 256
# Floats join size arithmetic only as multiples of 1/64, where float32 arithmetic on sizes is exact.
_FLOAT_GRAIN = 64
_EXACT_IN_FLOAT32 = 1 << 24

# The evaluator's costs, in the steps that `limits` counts.
_PYTHON_TURN_STEPS = 4096
_PYTHON_ELEMENT_STEPS = 128
_BLAS_PRODUCTS_PER_STEP = 16

_DEFERRED = (primitives.Elementwise, primitives.Reindex, primitives.Concat, primitives.Unpack)
_MOST_DEFERRED_VALUES = 64
_ALWAYS_DEFERRED_ELEMENTS = 1 << 24

_Ratio = tuple[Size, int]

sketching = contextvars.ContextVar("sketching", default=False)
"""Whether lowering is only for its shapes, with no profile yet. Sizes then need no bounds, and fit any type."""


def fold(value: Value) -> Value:
    """A constant or size tensor with the contents of `value` if they can be known now; else `value`."""
    leaves = (primitives.Constant, primitives.SizeTensor)
    if isinstance(value.primitive, (primitives.Input, primitives.State, *leaves)) or not has_fixed_sizes(value):
        return value
    if not all(isinstance(operand.primitive, leaves) for operand in value.operands):
        return _fold_floats(value) or value
    if _is_quantised_weights(value) and value.rank > 1:
        return value  # Quantised weights stay as they are, for the anchors that can multiply them so.
    count = math.prod(map(sizes.low, value.shape))
    arrays = [operand.array for operand in value.operands if operand.array is not None]
    if len(arrays) < len(value.operands):
        return (_fold_sizes(value) if count <= _MOST_SIZE_ELEMENTS else None) or _fold_floats(value) or value
    if isinstance(value.primitive, primitives.CheckIndex) and ((arrays[0] < 0) | (arrays[0] >= arrays[1])).any():
        return value  # It must fail the runs that reach it.
    if count > max(_ALWAYS_FOLDED_ELEMENTS, _MOST_GROWTH * sum(array.size for array in arrays)):
        return value
    if not limits.afford_folding(_steps(value), sum(array.nbytes for array in arrays)):
        return value
    limits.count_folded(count * value.dtype.itemsize)
    return Value(primitives.Constant(evaluate(value, arrays, {})), (), value.dtype, value.shape)


def _elements(value: Value) -> int:
    return math.prod(map(sizes.high, value.shape))


def _steps(value: Value) -> int:
    """About how much work the evaluator has with it."""
    count, operands = _elements(value), value.operands
    steps = count + sum(map(_elements, operands))
    at_once = _BLAS_PRODUCTS_PER_STEP if value.dtype.is_float else 1
    match value.primitive:
        case primitives.MatMul():
            return steps + count * sizes.high(operands[0].shape[-1]) // at_once
        case primitives.Convolution(groups=groups):
            maps, channels, *window = map(sizes.high, operands[1].shape)
            pixels = count // max(maps, 1) * groups * channels
            return steps + math.prod(window) * (_PYTHON_TURN_STEPS + pixels + count + count * channels // at_once)
        case primitives.Sort(axis):
            return steps * sizes.high(operands[0].shape[axis]).bit_length()
        case primitives.Search():
            return steps + count * _PYTHON_TURN_STEPS
        case primitives.Suppress(rounds):
            return steps + sizes.high(rounds) * (count + sizes.high(value.shape[0]) * _PYTHON_TURN_STEPS)
        case primitives.Elementwise(Function.ERF):
            return count * _PYTHON_ELEMENT_STEPS
        case primitives.Reindex() if (array := operands[0].array) is not None and (
            node_of(array) or array.flags.c_contiguous
        ):
            return count  # Only what is picked is read.
    return steps


def is_dequantised(value: Value) -> bool:
    """Whether it is the real numbers that a tensor of quantised values stands for."""
    return value.primitive == primitives.Elementwise(Function.DEQUANTISE) and value.operands[0].dtype.bits == 8


def _is_quantised_weights(value: Value) -> bool:
    return is_dequantised(value) or isinstance(value.primitive, primitives.Unpack)


def is_weight(value: Value) -> bool:
    """Whether a refit is likely to change it, so that no small gain should depend on its values."""
    is_learned = value.dtype.is_float or value.dtype.bits <= 8
    return is_learned and value.array is not None and value.array.size > 1 and node_of(value.array) is not None


def is_fixed(value: Value) -> bool:
    """Whether it is a constant, or one that is only not folded because it comes from quantised weights."""
    pending = [value]
    for item in itertools.islice(pending, _MOST_DEFERRED_VALUES):
        if item.array is None and not (isinstance(item.primitive, _DEFERRED) and has_fixed_sizes(item)):
            return False
        pending += item.operands
    if value.array is not None:
        return True
    if len(pending) > _MOST_DEFERRED_VALUES or not any(map(_is_quantised_weights, pending)):
        return False
    stored = sum(item.array.size for item in pending if item.array is not None)
    return max(map(_elements, pending)) <= max(_ALWAYS_DEFERRED_ELEMENTS, _MOST_GROWTH * stored)


def fixed_contents(value: Value) -> Array:
    return evaluate(value, [fixed_contents(operand) for operand in value.operands], {})


def size_tensor(elements: Sequence[Size], shape: Shape, dtype: DType, denominator: int = 1) -> Value:
    limits.check_formulas(elements)
    value = Value(primitives.SizeTensor(tuple(elements), denominator), (), dtype, shape)
    if all(isinstance(element, int) for element in elements):
        return dataclasses.replace(value, primitive=primitives.Constant(evaluate(value, (), {})))
    return value


def size_elements(value: Value) -> Shape:
    """Those of an integer constant or size tensor, and none of any other value."""
    if isinstance(value.primitive, primitives.SizeTensor):
        return value.primitive.elements
    return () if value.array is None else tuple(value.array.ravel().tolist())


def _ratios(value: Value) -> list[_Ratio] | None:
    if isinstance(value.primitive, primitives.SizeTensor):
        return [(element, value.primitive.denominator) for element in value.primitive.elements]
    if value.array is None or value.array.size > _MOST_SIZE_ELEMENTS:
        return None
    if not value.dtype.is_float:
        return [(int(element), 1) for element in value.array.flat]
    if not all(
        math.isfinite(element) and float(element * _FLOAT_GRAIN).is_integer() for element in peek(value.array).flat
    ):
        return None
    return [float(element).as_integer_ratio() for element in value.array.flat]


def _fold_sizes(value: Value) -> Value | None:
    if value.dtype.is_narrow_float or (rows := source_elements(value, _ratios)) is None:
        return None
    match value.primitive:
        case primitives.Elementwise(function):
            return _gather_results(value, [apply_to_sizes(function, value.dtype, row) for row in rows])
        case primitives.Reduce(function):
            return _gather_results(value, [_reduce(function, value.dtype, row) for row in rows])
    return _gather_results(value, [ratio for (ratio,) in rows])


def _fold_floats(value: Value) -> Value | None:
    found = float_sizes.as_sizes(value)
    return None if found is None else _gather_results(value, [(size, 1) for size in found])


def _gather_results(value: Value, results: Sequence[_Ratio | None]) -> Value | None:
    ratios = [ratio for ratio in results if ratio is not None]
    if len(ratios) < len(results):
        return None
    denominator = math.lcm(*(below for _, below in ratios))
    elements = [above * (denominator // below) for above, below in ratios]
    if sketching.get() and sizes.symbols(*elements):
        return size_tensor(elements, value.shape, value.dtype, denominator)
    if value.dtype.is_float:
        least, most = -_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT32
    else:
        least, most = int(value.dtype.lowest), int(value.dtype.highest)
    if any(sizes.low(element) < least or sizes.high(element) > most for element in elements):
        return None
    if not all(sizes.fits_64_bits(element) for element in elements if not isinstance(element, int)):
        return None
    return size_tensor(elements, value.shape, value.dtype, denominator)


def _reduce(function: Function, dtype: DType, row: Sequence[_Ratio]) -> _Ratio | None:
    result: _Ratio | None = row[0]
    for ratio in row[1:]:
        result = result and apply_to_sizes(function, dtype, [result, ratio])
    return result


def apply_to_sizes(function: Function, dtype: DType, operands: Sequence[_Ratio]) -> _Ratio | None:
    below = math.lcm(*(denominator for _, denominator in operands))
    above = [numerator * (below // denominator) for numerator, denominator in operands]
    first, last = above[0], above[-1]
    match function:
        case Function.CAST if dtype.is_float:
            return first, below
        case Function.CAST if dtype is DType.BOOL:
            return sizes.minimum(sizes.absolute(first), 1), 1
        case Function.CAST:
            return _truncated(first, below)
        case Function.ADD:
            return first + last, below
        case Function.SUBTRACT:
            return first - last, below
        case Function.MULTIPLY:
            return operands[0][0] * operands[1][0], operands[0][1] * operands[1][1]
        case Function.DIVIDE if dtype.is_integer:
            return _truncated(first, last)
        case Function.DIVIDE if isinstance(last, int) and last > 0 and last.bit_count() == 1:
            return first, last
        case Function.REMAINDER if sizes.low(last) > 0:
            return sizes.maximum(first, 0) % last - sizes.maximum(-first, 0) % last, below
        case Function.MINIMUM:
            return sizes.minimum(first, last), below
        case Function.MAXIMUM:
            return sizes.maximum(first, last), below
        case Function.AND if dtype is DType.BOOL:
            return sizes.minimum(first, last), 1
        case Function.OR if dtype is DType.BOOL:
            return sizes.maximum(first, last), 1
        case Function.XOR if dtype is DType.BOOL:
            return sizes.absolute(first - last), 1
        case Function.NEGATE:
            return -first, below
        case Function.ABSOLUTE:
            return sizes.absolute(first), below
        case Function.FLOOR:
            return first // below, 1
        case Function.CEIL:
            return sizes.ceil_divide(first, below), 1
        case Function.LESS:
            return sizes.clamp(last - first, 0, 1), 1
        case Function.LESS_EQUAL:
            return sizes.clamp(last - first + 1, 0, 1), 1
        case Function.EQUAL:
            return sizes.is_equal(first, last), 1
        case Function.WHERE:
            return last + operands[0][0] * (above[1] - last), below
    return None


def _truncated(numerator: Size, denominator: Size) -> _Ratio | None:
    if sizes.low(denominator) < 0:
        return None
    return sizes.maximum(numerator, 0) // denominator - sizes.maximum(-numerator, 0) // denominator, 1
