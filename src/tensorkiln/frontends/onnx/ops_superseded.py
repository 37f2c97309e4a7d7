"""The forms that ONNX's operators had before opset 7, each in terms of the one that took its place.

onnx.version_converter can't stand in for these: it refuses dynamic sizes and broadcasting from an axis, and moves
PRelu's slopes from the channels to the last dimension.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import onnx

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import (
    ops_elementwise,
    ops_linear,
    ops_pools,
    ops_recurrent,
    ops_reductions,
    ops_resize,
    ops_tensors,
    registry,
)
from tensorkiln.frontends.onnx.geometry import Integers
from tensorkiln.frontends.onnx.registry import lowers, lowers_before, with_attributes_of
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, linear, views

_HINTS = ("consumed_inputs", "is_test", "output_sequence")
"""Which inputs may be overwritten, whether it is inference, and whether an output may be left out."""
_IN_PLACE = """Abs Ceil Clip Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log Max Mean Min Neg
    Reciprocal Relu Selu Sigmoid Sqrt Sum Tanh"""
_BROADCASTING = "Add And Div Equal Greater Less Mul Or Pow Sub Xor"


def _register(op_type: str, opset: int, function: Callable[..., Any]) -> None:
    """`function` lowers it before `opset`, once those hints that its schema allows are taken off."""
    schema = onnx.defs.get_schema(op_type, 1)

    def lower(*inputs: Value | None, **attributes: Any) -> Any:
        if not attributes.get("is_test", 1):
            raise ModelError("training mode is not supported; export the model in evaluation mode")
        return function(*inputs, **{name: given for name, given in attributes.items() if name not in _HINTS})

    hints = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in _HINTS if name in schema.attributes]
    vars(lower)["__signature__"] = inspect.Signature([*inspect.signature(function).parameters.values(), *hints])
    lowers_before(op_type, opset)(lower)


def _broadcasting(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lower(left: Value, right: Value, *, axis: int | None = None, broadcast: int = 0) -> Value:
        if broadcast and axis is not None:
            trailing = left.rank - core.normalise_axis(axis, left.rank) - right.rank
            right = views.reshape(right, (*right.shape, *[1] * trailing))
        return function(left, right)

    return lower


def _prelu(data: Value, slope: Value) -> Value:
    by_channel = slope.rank == 1 < data.rank and slope.shape != (1,)
    return ops_elementwise.lower_prelu(data, linear.per_channel(slope, data) if by_channel else slope)


def _reshape(data: Value, *, shape: Integers) -> Value:
    return ops_tensors.lower_reshape(data, core.size_vector(shape))


for _op_type in _IN_PLACE.split():
    _register(_op_type, 6, registry.standard(_op_type, 7))
for _op_type in _BROADCASTING.split():
    _register(_op_type, 7, _broadcasting(registry.standard(_op_type, 7)))
_register("BatchNormalization", 7, ops_reductions.lower_batch_normalization)
_register("Dropout", 7, ops_tensors.lower_dropout)
_register("GRU", 7, ops_recurrent.lower_gru)
_register("LSTM", 7, ops_recurrent.lower_lstm)
_register("PRelu", 7, _prelu)
_register("Reshape", 5, _reshape)
_register("RNN", 7, ops_recurrent.lower_rnn)


@lowers_before("Gemm", 7)
@with_attributes_of(ops_linear.lower_gemm)
def lower_gemm(left: Value, right: Value, addend: Value | None = None, *, broadcast: int = 0, **others: Any) -> Value:
    """Caffe2's exporter left a fully connected layer's operands to be flattened."""
    del broadcast  # An addend that needs it always gets it.
    left, right = (ops_tensors.lower_flatten(own) if own.rank > 2 else own for own in (left, right))
    return ops_linear.lower_gemm(left, right, addend, **others)


@lowers_before("Cast", 6)
def lower_cast(data: Value, *, to: str) -> Value:
    if to not in onnx.TensorProto.DataType.keys():  # noqa: SIM118  (It is no mapping.)
        raise ModelError(f"element type {to!r} is not supported")
    return ops_elementwise.lower_cast(data, to=onnx.TensorProto.DataType.Value(to))


@lowers_before("Concat", 4)
def lower_concat(first: Value, *others: Value, axis: int = 1) -> Value:
    return ops_tensors.lower_concat(first, *others, axis=axis)


@lowers_before("Pad", 2)
def lower_pad(data: Value, *, paddings: Integers, mode: str = "constant", value: float = 0.0) -> Value:
    return ops_tensors.lower_pad_by_attributes(data, pads=paddings, mode=mode, value=value)


@lowers_before("Tile", 6)
def lower_tile(data: Value, repeats: Value, axis: Value | None = None) -> Value:
    """Exporters wrote the later form, with no axis, before ONNX had it."""
    if axis is None:
        return ops_tensors.lower_tile(data, repeats)
    count, place = (core.known_integer(op.cast(own, DType.INT64), "the count and the axis") for own in (repeats, axis))
    core.require_at_least(count, 0, "it is repeated {left} times")
    return views.tile(data, views.replaced([1] * data.rank, core.normalise_axis(place, data.rank), count))


@lowers_before("Upsample", 7)
def lower_upsample(data: Value, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Value:
    return ops_resize.lower_upsample(data, mode=mode, scales=(1.0, 1.0, height_scale, width_scale))


def _with_whole_order(function: Callable[..., Value]) -> Callable[..., Value]:
    """The order of a norm was a float."""

    @functools.wraps(function)
    def lower(data: Value, *, p: float = 2.0, **window: Any) -> Value:
        if not p.is_integer():
            raise ModelError(f"a norm's order must be a whole number, not {p}")
        return function(data, p=int(p), **window)

    return lower


lowers_before("LpPool", 2)(_with_whole_order(ops_pools.lower_lp_pool))
lowers_before("GlobalLpPool", 2)(_with_whole_order(ops_reductions.lower_global_lp_pool))


@lowers("Crop")
def lower_crop(data: Value, *, border: Integers, scale: Integers = ()) -> Value:
    """Experimental until opset 10. `border` is left, top, right and bottom, and `scale` a height and width."""
    if data.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ModelError("it takes images, four borders and perhaps two sizes, none of them negative")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        count = scale[axis - 2] if scale else data.shape[axis] - before - after
        core.require_at_least(
            data.shape[axis], before + (count if scale else after), "it needs {right} of {left} pixels"
        )
        data = views.narrow(data, axis, before, count)
    return data


lowers("DynamicSlice")(ops_tensors.lower_slice)
