"""A GEMM's constant weights: which dimension is which, and their quantised values and scales."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import primitives
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.fold import is_dequantised, is_fixed
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core
from tensorkiln.ir.ops.quantising import is_always


@dataclass(frozen=True)
class WeightAxes:
    """Of a convolution or a matmul. A channel is a position along the data's summed axis."""

    anchor: Value

    @property
    def groups(self) -> int | None:
        """None for a matmul."""
        return self.anchor.primitive.groups if isinstance(self.anchor.primitive, primitives.Convolution) else None

    @property
    def shape(self) -> tuple[int, ...]:
        return core.static(self.anchor.operands[1].shape, "the weights' shape")

    @property
    def channel_axis(self) -> int:
        """Of the data; the result has its maps there."""
        return 1 if self.groups else self.anchor.rank - 1

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(range(1, self.anchor.rank)) if self.groups else (self.anchor.rank - 2,)

    @property
    def depth(self) -> int:
        return math.prod(self.shape[axis] for axis in self.summed)

    def spread(self, by_channel: Array) -> Array:
        """One number for each channel, or for all, shaped so that each weight meets that of its own channel."""
        if by_channel.size == 1:
            return by_channel.reshape(())
        if self.groups is None:
            return by_channel.reshape(-1, 1)
        maps, channels, *taps = self.shape
        return by_channel.reshape(self.groups, channels, *[1] * len(taps)).repeat(maps // self.groups, 0)

    def by_map(self, reduced: Array) -> Array:
        """What the summed dimensions have been reduced from, shaped to broadcast over the result."""
        return reduced.swapaxes(0, 1) if self.groups else reduced

    def response(self, weights: Array, by_channel: Array) -> Array:
        """The result where each channel of the data is one number throughout."""
        return self.by_map((weights * self.spread(by_channel)).sum(self.summed, keepdims=True))


@dataclass(frozen=True)
class QuantisedWeights:
    """Weights as quantised * scales. Integers are int16, as their zero points have been taken off."""

    quantised: Array
    scales: Array
    """For each map, with the summed dimensions of size 1."""


def quantised_weights(axes: WeightAxes) -> QuantisedWeights | None:
    """The weights, if they are dequantised from constants with one scale for each map."""
    if (found := _quantised_and_scales(axes.anchor.operands[1])) is None:
        return None
    quantised, scales = found
    scales = scales[tuple(slice(None if stride else 1) for stride in scales.strides)]
    largest = scales.max(axes.summed, keepdims=True)
    differs = scales != largest
    return None if differs.any() and (differs & (quantised != 0)).any() else QuantisedWeights(quantised, largest)


def _quantised_and_scales(value: Value) -> tuple[Array, Array] | None:
    """Both go through the same views and concatenations. Padding has the scale 0."""
    if is_dequantised(value):
        quantised, scale, zero = (operand.array for operand in value.operands)
        if quantised is None or scale is None or zero is None:
            return None
        centred = quantised if value.operands[0].dtype.is_float else quantised.astype(np.int16) - zero.astype(np.int16)
        spread_quantised, spread_scales = np.broadcast_arrays(centred, scale)
        return spread_quantised, spread_scales
    if is_retyping(value):
        return _quantised_and_scales(value.operands[0])
    if not (is_plain_view(value) or isinstance(value.primitive, primitives.Concat)):
        return None
    parts = [part for part in map(_quantised_and_scales, value.operands) if part is not None]
    if len(parts) < len(value.operands) or len({quantised.dtype for quantised, _ in parts}) > 1:
        return None
    moved_quantised, moved_scales = (
        evaluate(dataclasses.replace(value, dtype=DType.of(arrays[0].dtype)), arrays, {})
        for arrays in zip(*parts, strict=True)
    )
    return moved_quantised, moved_scales


def reads_quantised(anchor: Value) -> bool:
    """Whether the model's own Q/DQ nodes quantise its data."""
    data = anchor.operands[0]
    while isinstance(data.primitive, primitives.Reindex) or is_retyping(data):
        data = data.operands[0]
    return is_dequantised(data) and not is_fixed(data)


def is_plain_view(value: Value) -> bool:
    return isinstance(value.primitive, primitives.Reindex) and value.primitive.fill == 0 and not value.primitive.lookups


def is_retyping(value: Value) -> bool:
    """Whether it gives dequantised numbers another type, and changes them by no more than its rounding."""
    if value.primitive != primitives.Elementwise(Function.CAST) or not is_dequantised(source := value.operands[0]):
        return False
    is_whole = is_always(source.operands[1], 1) and source.operands[0].dtype.is_integer
    return value.dtype.is_half or (value.dtype is DType.INT32 and is_whole)
