"""ONNX's constants, shapes, and the operators that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import choice, element_type, lowers
from tensorkiln.ir import limits, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, data_dependent_sizes, views
from tensorkiln.ir.sizes import Size

Integers = Sequence[int]


@lowers("Constant")
def lower_constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Integers | None = None,
) -> Value:
    forms = (value, sparse_value, value_float, value_floats, value_int, value_ints)
    types = (None, None, DType.FLOAT32, DType.FLOAT32, DType.INT64, DType.INT64)
    given = [core.constant(form, dtype) for form, dtype in zip(forms, types, strict=True) if form is not None]
    if len(given) != 1:
        raise ModelError(f"a constant needs one value, not {len(given)}")
    limits.count_stored(0 if value is None else value.nbytes)
    return given[0]


@lowers("ConstantOfShape")
def lower_constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    element = core.constant(np.float32(0) if value is None else value)
    return views.expand(views.reshape(element, ()), data_dependent_sizes.extents(shape))


@lowers("Range")
def lower_range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    del stash_type  # It is never computed in less than float32.
    dtype = start.dtype
    start, limit, delta = (op.widen(views.reshape(item, ())) for item in (start, limit, delta))
    if delta.array is not None and delta.array == 0:
        raise ModelError("a range's step can't be 0")
    if dtype.is_float:
        first, last, step = (op.cast(item, DType.FLOAT64) for item in (start, limit, delta))
        steps = op.ceil(op.divide(op.subtract(last, first), step))
        if steps.array is not None and not np.isfinite(steps.array):
            raise ModelError("a range's ends and step must be finite")
        count = data_dependent_sizes.one_size(op.maximum(op.cast(steps, DType.INT64), 0), "a range's length")
    else:
        begin, stride = (data_dependent_sizes.one_size(item, "a range", signed=True) for item in (start, delta))
        end = data_dependent_sizes.one_size(limit, "a range", signed=min(sizes.low(begin), sizes.low(stride)) < 0)
        count = sizes.maximum(-sizes.floor_divide(begin - end, stride), 0)
        if isinstance(stride, int):
            count = sizes.maximum(sizes.ceil_divide(end - begin if stride > 0 else begin - end, abs(stride)), 0)
    return op.cast(op.add(op.multiply(op.cast(core.positions((count,), 0), start.dtype), delta), start), dtype)


@lowers("EyeLike")
def lower_eye_like(like: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if like.rank != 2:
        raise ModelError("the input must be a matrix")
    diagonal = op.equal(op.add(core.positions(like.shape, 0), k), core.positions(like.shape, 1))
    return op.cast(diagonal, like.dtype if dtype is None else element_type(dtype))


@lowers("Trilu")
def lower_trilu(data: Value, shift: Value | None = None, *, upper: int = 1) -> Value:
    if data.rank < 2:
        raise ModelError("the input must be matrices")
    above = op.subtract(core.positions(data.shape, -1), core.positions(data.shape, -2))
    edge = 0 if shift is None else views.reshape(shift, ())
    return op.where(op.less_equal(edge, above) if upper else op.less_equal(above, edge), data, 0)


@lowers("Shape")
def lower_shape(data: Value, *, start: int = 0, end: int | None = None) -> Value:
    return core.size_vector(data.shape[start:end])


@lowers("Size")
def lower_size(data: Value) -> Value:
    return core.size_scalar(sizes.product(data.shape))


@lowers("Dropout")
def lower_dropout(
    data: Value, given_ratio: Value | None = None, training: Value | None = None, *, ratio: float = 0.5, seed: int = 0
) -> list[Value]:
    del ratio, seed  # Nothing is dropped outside training.
    is_training = training is not None and any(core.known_floats(training, "the training mode"))
    if is_training and (given_ratio is None or any(core.known_floats(given_ratio, "in training mode, the ratio"))):
        raise ModelError("training mode is not supported; export the model in evaluation mode")
    return [data, views.expand(core.constant(True), data.shape)]


@lowers("Reshape")
def lower_reshape(data: Value, shape: Value, *, allowzero: int = 0) -> Value:
    extents = list(data_dependent_sizes.known_sizes(shape, "the new shape"))
    whole, inferred = sizes.product(data.shape), dict[int, Size]()
    for axis, extent in enumerate(extents):
        copied = data.shape[axis] if axis < data.rank and not allowzero else 0
        if extent == 0:
            extents[axis] = copied
        elif isinstance(extent, sizes.Symbol) and extent.low < 0 and -1 not in extents:
            core.require_at_least(extent, -1, "a size of {left} is asked for")
            inferred[axis] = sizes.clamp(-extent, 0, 1)
            extents[axis] = sizes.maximum(sizes.maximum(extent, inferred[axis]), sizes.is_equal(extent, 0) * copied)
        elif extent not in (-1, copied):
            core.require_at_least(extent, 0 if copied == 0 else 1, "a size of {left} is asked for")
    if extents.count(-1) > 1:
        raise ModelError("the new shape has more than one -1")
    if -1 in extents:
        rest = sizes.product(extent for extent in extents if extent != -1)
        exact = sizes.divide_exactly(whole, rest)
        extents[extents.index(-1)] = sizes.floor_divide(whole, rest) if exact is None else exact
    return views.reshape(data, _with_inferred(extents, inferred, whole) if inferred else extents)


def _with_inferred(extents: Sequence[Size], inferred: Mapping[int, Size], whole: Size) -> list[Size]:
    """`inferred` has a test, by axis, for each size that data may make -1. Its extent is then 1 so far."""
    result, left_over = list(extents), whole // sizes.maximum(sizes.product(extents), 1)
    core.require_at_least(1, sizes.total(inferred.values()), "the new shape has more than one -1")
    for axis, test in inferred.items():
        found = sizes.maximum(extents[axis] - test, test * left_over)
        # Memory is planned for every size at its largest at once.
        most = sizes.high(extents[axis] if len(inferred) > 1 else found)
        core.require_at_least(most, found, "a -1 in the new shape comes to {right}, past its bound of {left}")
        result[axis] = sizes.clamp(found, 0, most)
    return result


@lowers("Flatten")
def lower_flatten(data: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == data.rank else core.normalise_axis(axis, data.rank)
    return views.reshape(data, (sizes.product(data.shape[:axis]), sizes.product(data.shape[axis:])))


@lowers("Squeeze")
def lower_squeeze(data: Value, given_axes: Value | None = None, *, axes: Integers = ()) -> Value:
    if given_axes is not None:
        axes = core.known_integers(given_axes, "the axes")
    if not axes:
        axes = [axis for axis, extent in enumerate(data.shape) if _is_squeezed(extent)]
    return views.squeeze(data, axes)


def _is_squeezed(extent: Size) -> bool:
    if not sizes.unknowns(extent):
        return core.decide_rank(sizes.is_equal(extent, 1), "the squeezed tensor")
    core.require_equal(sizes.is_equal(extent, 1), 0, "without axes, a size that comes from data must not be 1")
    return False


@lowers("Unsqueeze")
def lower_unsqueeze_by_attribute(data: Value, *, axes: Integers) -> Value:
    return views.unsqueeze(data, axes)


@lowers("Unsqueeze", since=13)
def lower_unsqueeze(data: Value, axes: Value) -> Value:
    return views.unsqueeze(data, core.known_integers(axes, "the axes"))


@lowers("Transpose")
def lower_transpose(data: Value, *, perm: Integers = ()) -> Value:
    return views.transpose(data, perm or range(data.rank)[::-1])


@lowers("Expand")
def lower_expand(data: Value, shape: Value) -> Value:
    return views.expand(data, data_dependent_sizes.extents(shape))


@lowers("Tile")
def lower_tile(data: Value, repeats: Value) -> Value:
    if repeats.shape != (data.rank,):
        raise ModelError("there must be one repeat count for each dimension")
    return views.tile(data, data_dependent_sizes.extents(repeats, "the repeats"))


@lowers("Concat")
def lower_concat(first: Value, *others: Value, axis: int) -> Value:
    parts = [first, *others]
    # torch.cat promotes floats of mixed types, and its exporter adds no Cast.
    if all(part.dtype.is_float for part in parts) and any(part.dtype is not first.dtype for part in others):
        widest = max((part.dtype.computed_as for part in parts), key=lambda dtype: dtype.bits)
        parts = [op.cast(part, widest) for part in parts]
    return views.concat(parts, axis)


@lowers("Split")
def lower_split(
    data: Value,
    given_split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    split: Integers = (),
    output_count: int,
) -> list[Value]:
    axis = core.normalise_axis(axis, data.rank)
    whole = data.shape[axis]
    lengths: Sequence[Size] = (
        split if given_split is None else data_dependent_sizes.known_sizes(given_split, "the lengths")
    )
    if not lengths:
        count = num_outputs or output_count
        limits.check_layers(count)
        share = sizes.ceil_divide(whole, count)
        lengths = [*[share] * (count - 1), whole - share * (count - 1)]
    if len(lengths) != output_count:
        raise ModelError(f"it makes {len(lengths)} parts, but has {output_count} outputs")
    for length in lengths:
        core.require_at_least(length, 0, "a part would have length {left}")
    core.require_equal(sizes.total(lengths), whole, "the parts add up to {left}, not {right}")
    starts = itertools.accumulate(lengths, initial=0)
    return [views.narrow(data, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowers("Slice")
def lower_slice_by_attributes(data: Value, *, starts: Integers, ends: Integers, axes: Integers = ()) -> Value:
    return _slice(data, starts, ends, axes, ())


@lowers("Slice", since=10)
def lower_slice(
    data: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    (count,) = core.static(views.flatten(starts).shape, "the number of starts")
    chosen = range(count) if axes is None else core.known_integers(axes, "the axes")
    strides = [1] * count if steps is None else core.known_integers(steps, "the steps")
    extents = [data.shape[axis] for axis in core.normalise_axes(chosen, data.rank)]

    def ends_of(given: Value, role: str, *, far: bool) -> sizes.Shape:
        limits = [
            (-sizes.high(extent) - 1, sizes.typical(extent) * (far == (stride > 0)), sizes.high(extent))
            for extent, stride in zip(extents, strides, strict=False)
        ]
        return data_dependent_sizes.clamped_sizes(given, role, limits)

    return _slice(data, ends_of(starts, "the starts", far=False), ends_of(ends, "the ends", far=True), chosen, strides)


def _slice(data: Value, starts: Sequence[Size], ends: Sequence[Size], axes: Integers, steps: Integers) -> Value:
    axes, steps = core.normalise_axes(axes or range(len(starts)), data.rank), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ModelError("starts, ends, axes and steps must be equally long, and no step may be 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = data.shape[axis]
        first, last = views.from_end(start, extent), views.from_end(end, extent)
        if step > 0:
            first, last = sizes.clamp(first, 0, extent), sizes.clamp(last, 0, extent)
        else:
            first = sizes.minimum(sizes.maximum(first, 0), extent - 1)
            last = sizes.clamp(last, -1, extent - 1)
        count = sizes.maximum(sizes.ceil_divide(last - first if step > 0 else first - last, abs(step)), 0)
        data = views.narrow(data, axis, first, sizes.minimum(count, sizes.high(extent)), step)
    return data


@lowers("Pad")
def lower_pad_by_attributes(data: Value, *, pads: Integers, mode: str = "constant", value: float = 0.0) -> Value:
    return _pad(data, pads, range(data.rank), mode, value)


@lowers("Pad", since=11)
def lower_pad(
    data: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    amounts = data_dependent_sizes.known_sizes(pads, "the pads", signed=True)
    chosen = range(data.rank) if axes is None else core.known_integers(axes, "the axes")
    if fill is None or mode != "constant" or 0 in fill.shape:
        return _pad(data, amounts, chosen, mode, 0)
    fill = views.reshape(fill, ())
    if fill.array is not None:
        return _pad(data, amounts, chosen, mode, fill.array.item())
    inside = _pad(views.expand(core.constant(True), data.shape), amounts, chosen, mode, 0)
    return op.where(inside, _pad(data, amounts, chosen, mode, 0), fill)


def _pad(data: Value, amounts: Sequence[Size], axes: Integers, mode: str, fill: float) -> Value:
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"{2 * len(axes)} pads are needed, not {len(amounts)}")
    before: list[Size] = [0] * data.rank
    after: list[Size] = [0] * data.rank
    for place, axis in enumerate(core.normalise_axes(axes, data.rank)):
        before[axis], after[axis] = amounts[place], amounts[place + len(axes)]
    return views.pad(data, before, after, choice(views.Border, "mode", mode), fill)


@lowers("DepthToSpace")
def lower_depth_to_space(data: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _image_shape(data, blocksize)
    maps = sizes.floor_divide(channels, blocksize**2)
    split: sizes.Shape
    if mode == "DCR":
        split, order = (blocksize, blocksize, maps), (0, 3, 4, 1, 5, 2)
    elif mode == "CRD":
        split, order = (maps, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    else:
        raise ModelError(f"mode {mode!r} is not one of DCR, CRD")
    blocks = views.transpose(views.reshape(data, (batch, *split, height, width)), order)
    return views.reshape(blocks, (batch, maps, height * blocksize, width * blocksize))


@lowers("SpaceToDepth")
def lower_space_to_depth(data: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _image_shape(data, blocksize)
    if mode not in ("DCR", "CRD"):
        raise ModelError(f"mode {mode!r} is not one of DCR, CRD")
    rows, columns = height // blocksize, width // blocksize
    blocks = views.reshape(data, (batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return views.reshape(views.transpose(blocks, order), (batch, channels * blocksize**2, rows, columns))


def _image_shape(data: Value, blocksize: int) -> sizes.Shape:
    if data.rank != 4 or blocksize < 1:
        raise ModelError("the input must have 4 dimensions, and blocksize be positive")
    return data.shape
