"""Q/DQ propagation between quantised GEMMs, so that only 8-bit values go through memory."""

from __future__ import annotations

import dataclasses

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives
from tensorkiln.ir.evaluate import cast
from tensorkiln.ir.fold import is_dequantised
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.ops.broadcasting import broadcast_shape
from tensorkiln.ir.ops.quantising import dequantise, is_always, quantise, uniform
from tensorkiln.passes.graph.rewriting import RewriteContext

_SIGN_BIT = 128
_DEEPEST_ABSORPTION = 8


def _is(value: Value, *functions: Function) -> bool:
    return isinstance(value.primitive, primitives.Elementwise) and value.primitive.function in functions


def make_signed(value: Value, _: RewriteContext) -> Value | None:
    """UINT8 is INT8 with a zero point that is 128 more, and GEMMs take INT8. Exact."""
    if _is(value, Function.QUANTISE) and value.dtype is DType.UINT8:
        real, scale, zero = value.operands
        quantised = quantise(real, scale, op.subtract(zero, _SIGN_BIT), DType.INT8)
        return op.cast(op.differ(quantised, -_SIGN_BIT), DType.UINT8)
    if is_dequantised(value) and _signed_source(value.operands[0]):
        quantised, zero = signed(value.operands[0], value.operands[2])
        return dequantise(quantised, value.operands[1], zero)
    return None


def signed(quantised: Value, zero: Value) -> tuple[Value, Value]:
    if quantised.dtype is not DType.UINT8:
        return quantised, zero
    shifted = _signed_source(quantised) or op.cast(op.differ(quantised, _SIGN_BIT), DType.INT8)
    return shifted, op.subtract(zero, _SIGN_BIT)


def _signed_source(quantised: Value) -> Value | None:
    if (
        quantised.dtype is DType.UINT8
        and _is(quantised, Function.CAST)
        and _is(flipped := quantised.operands[0], Function.XOR)
    ):
        source, mask = flipped.operands
        if source.dtype is DType.INT8 and source.shape == quantised.shape and is_always(mask, -_SIGN_BIT):
            return source
    return None


def quantise_early(value: Value, context: RewriteContext) -> Value | None:
    """Quantising commutes with views, concatenations and maxima, which then work on 8-bit values. Exact."""
    if not _is(value, Function.QUANTISE):
        return None
    real, scale, zero = value.operands
    if scale.array is None or zero.array is None or scale.array.size * zero.array.size != 1 or not _is_positive(scale):
        return None
    if not (is_dequantised(real) or context.is_exclusive(real)) or real.shape != value.shape:
        return None
    return _requantised(real, scale.array.item(), zero.array.item(), value.dtype)


def _requantised(real: Value, scale: float, zero: float, dtype: DType) -> Value:
    if is_dequantised(real):
        quantised, *parameters = real.operands
        if (quantised.dtype, quantised.shape) == (dtype, real.shape) and all(map(is_always, parameters, (scale, zero))):
            return quantised
    elif isinstance(real.primitive, primitives.Concat) or (moves_elements(real) and _comes_from_quantised(real)):
        fill = quantise(core.constant(getattr(real.primitive, "fill", 0), DType.FLOAT32), scale, zero, dtype)
        parts = [_requantised(part, scale, zero, dtype) for part in real.operands]
        return moved(real, parts, core.known_floats(fill, "a fill")[0])
    return quantise(real, scale, zero, dtype)


def moves_elements(value: Value) -> bool:
    """Whether each element is one of its operands', or a fill, and would be the same one if they were all scaled."""
    primitive = value.primitive
    if isinstance(primitive, primitives.Reduce):
        return primitive.function is Function.MAXIMUM
    return isinstance(primitive, primitives.Concat) or (
        isinstance(primitive, primitives.Reindex) and not primitive.lookups
    )


def moved(move: Value, quantised: list[Value], fill: float) -> Value:
    """What `move` does to real numbers, done to their quantised values."""
    primitive, dtype = move.primitive, quantised[0].dtype
    if isinstance(primitive, primitives.Reindex) and primitive.conditions:
        primitive = dataclasses.replace(primitive, fill=cast(np.array(fill, np.float32), dtype).item())
    return dataclasses.replace(move, primitive=primitive, operands=tuple(quantised), dtype=dtype)


def _comes_from_quantised(value: Value) -> bool:
    while moves_elements(value):
        value = value.operands[0]
    return is_dequantised(value)


def _is_positive(scale: Value) -> bool:
    return scale.array is not None and bool(((scale.array > 1e-30) & (scale.array < 1e30)).all())


def absorb_scale(value: Value, context: RewriteContext) -> Value | None:
    """Dividing by the scale goes into the constants before it, or else becomes a multiplication. Changes rounding.

    Numbers that nothing has been computed from are still divided, as they may be exact ties.
    """
    if not _is(value, Function.QUANTISE):
        return None
    real, scale, zero = value.operands
    if not _is_positive(scale) or is_always(scale, 1) or real.shape != value.shape:
        return None
    steps = _divided(real, scale, context, _DEEPEST_ABSORPTION)
    if steps is None and _is_computed(real):
        steps = op.multiply(real, op.divide(1, scale))
    return steps and quantise(steps, 1, zero, value.dtype)


def _is_computed(value: Value) -> bool:
    while value.operands and (moves_elements(value) or _is(value, Function.CAST)):
        value = value.operands[0]
    return bool(value.operands)


def _divided(value: Value, scale: Value, context: RewriteContext, depth: int) -> Value | None:
    """`value / scale` with no more arithmetic than `value` takes."""
    if value.array is not None:
        quotient = op.divide(value, scale)
        return uniform(quotient) if quotient.array is not None and np.isfinite(quotient.array).all() else None
    if not depth or not (is_dequantised(value) or context.is_exclusive(value)):
        return None
    operands: list[Value | None] = list(value.operands)
    if _is(value, Function.DEQUANTISE, Function.MULTIPLY) and value.operands[1].array is not None:
        operands[1] = _divided(value.operands[1], scale, context, depth)
    elif _is(value, Function.ADD, Function.MAXIMUM, Function.MINIMUM):
        operands = [_divided(operand, scale, context, depth - 1) for operand in value.operands]
    else:
        return None
    done = [operand for operand in operands if operand is not None]
    if len(done) < len(operands) or broadcast_shape(*(operand.shape for operand in done)) != value.shape:
        return None
    return value.with_operands([views.align(operand, value.shape) for operand in done])
