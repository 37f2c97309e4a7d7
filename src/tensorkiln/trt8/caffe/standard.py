"""Caffe's standard layers, as TensorRT's."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.trt.network import ILayer, enums, layers
from tensorkiln.trt8.caffe.schema import member
from tensorkiln.trt8.caffe.site import Blob, Site, translates
from tensorkiln.trt8.layer_enums import PaddingMode
from tensorkiln.trt8.network import IFullyConnectedLayer


def activation(site: Site, data: Blob, kind: str, **numbers: Any) -> Blob:
    return site.add(layers.IActivationLayer, data, type=enums.ActivationType[kind], **numbers)


def elementwise(site: Site, operation: str, left: Blob, right: Blob) -> Blob:
    return site.add(layers.IElementWiseLayer, left, right, op=enums.ElementWiseOperation[operation])


def reduce(site: Site, operation: str, data: Blob, axes: Sequence[int], rank: int | None = None) -> Blob:
    mask = sum(1 << data.tensor_axis(axis) for axis in axes)
    return site.add(
        layers.IReduceLayer, data, rank=rank, op=enums.ReduceOperation[operation], axes=mask, keep_dims=True
    )


def power(site: Site, data: Blob, *, scale: float = 1, shift: float = 0, exponent: float = 1) -> Blob:
    numbers = {"scale": scale, "shift": shift, "power": exponent}
    weights: dict[str, Any] = {role: np.array([number], np.float32) for role, number in numbers.items()}
    return site.add(layers.IScaleLayer, data, mode=enums.ScaleMode.UNIFORM, **weights)


def affine(site: Site, data: Blob, axis: int, shape: Sequence[int], scale: Array | None, shift: Array | None) -> Blob:
    """The weights have `shape`, from Caffe's `axis` on."""
    if len(shape) == 1:
        place = data.tensor_axis(axis)
        return site.add(
            layers.IScaleLayer, data, mode=enums.ScaleMode.CHANNEL, channel_axis=place, scale=scale, shift=shift
        )
    for operation, numbers in (("PROD", scale), ("SUM", shift)):
        if numbers is not None:
            data = elementwise(site, operation, data, site.constant(data, axis, shape, numbers))
    return data


def _window(given: Any, name: str, default: int, count: int) -> list[int]:
    """For each spatial axis: from the field with _h or _w, or else from one number for all, or one for each."""
    numbers = getattr(given, name)
    numbers = [numbers] if isinstance(numbers, int) else list(numbers) or [default]
    if len(numbers) not in (1, count):
        raise ModelError(f"it has {len(numbers)} of {name}, for {count} spatial axes")
    sides = [f"{name.removesuffix('_size')}_{side}" for side in "hw"]
    own = {
        place: getattr(given, side) for place, side in enumerate(sides) if name != "dilation" and given.HasField(side)
    }
    if own and count != 2:
        raise ModelError(f"{sides[0]} and {sides[1]} are for 2 spatial axes, but it has {count}")
    return [own.get(place, numbers[place % len(numbers)]) for place in range(count)]


def _sliding(given: Any, data: Blob) -> tuple[list[int], dict[str, list[int]]]:
    """The window's size, and the attributes that move it."""
    if (count := len(data.shape) - 2) < 1:
        raise ModelError(f"it needs an input with spatial axes, not {list(data.shape)}")
    size, stride, pad = (_window(given, *pair, count) for pair in (("kernel_size", 0), ("stride", 1), ("pad", 0)))
    if not all(size) or not all(stride):
        raise ModelError(f"its kernel_size and stride must be positive, not {size} and {stride}")
    return size, {"stride_nd": stride, "padding_nd": pad}


def _gemm_weights(site: Site, given: Any, shape: Sequence[int], fan_in: int) -> dict[str, Array]:
    if not given.num_output:
        raise ModelError("it needs a num_output")
    weights = {"kernel": site.take(*shape, fan_in=fan_in)}
    weights |= {"bias": site.take(given.num_output, fan_in=fan_in)} if given.bias_term else {}
    return {role: numbers.astype(site.weights_type, copy=False) for role, numbers in weights.items()}


def _convolve(kind: type[ILayer], site: Site, given: Any, *bottoms: Blob) -> list[Blob]:
    """Each bottom has its own top."""
    data, maps, groups = bottoms[0], given.num_output, given.group
    if data.axis(given.axis) != 1:
        raise ModelError(f"its channels must be axis 1, not {given.axis}")
    (size, attributes), channels = _sliding(given, data), data.shape[1]
    if not groups or channels % groups or maps % groups:
        raise ModelError(f"{channels} channels and {maps} outputs can't be split into {groups} groups")
    sides = (maps, channels // groups) if kind is layers.IConvolutionLayer else (channels, maps // groups)
    settings: dict[str, Any] = {
        "num_output_maps": maps,
        "num_groups": groups,
        "kernel_size_nd": size,
        "dilation_nd": _window(given, "dilation", 1, len(size)),
        **attributes,
        **_gemm_weights(site, given, (*sides, *size), channels // groups * math.prod(size)),
    }
    return [site.add(kind, bottom, rank=len(data.shape), **settings) for bottom in bottoms]


translates("Convolution DepthwiseConvolution CONVOLUTION", "convolution_param")(
    functools.partial(_convolve, layers.IConvolutionLayer)
)
translates("Deconvolution DECONVOLUTION", "convolution_param")(functools.partial(_convolve, layers.IDeconvolutionLayer))


@translates("InnerProduct INNER_PRODUCT", "inner_product_param")
def _inner_product(site: Site, given: Any, data: Blob) -> Blob:
    axis, maps = data.axis(given.axis), given.num_output
    depth = math.prod(data.shape[axis:])
    if len(data.shape) != axis + 3 or not axis:
        data = site.reshape(data, axis, (depth, 1, 1), axis + 1)
    weights = _gemm_weights(site, given, (maps, depth), depth)
    if given.transpose:
        weights["kernel"] = weights["kernel"].reshape(depth, maps).T.ravel()
    return site.add(IFullyConnectedLayer, data, rank=axis + 1, num_output_channels=maps, **weights)


def _pool(site: Site, data: Blob, method: str, size: Sequence[int], *, rounds_up: bool, **attributes: Any) -> Blob:
    return site.add(
        layers.IPoolingLayer,
        data,
        type=enums.PoolingType[method],
        window_size_nd=size,
        padding_mode=PaddingMode.CAFFE_ROUND_UP if rounds_up else PaddingMode.CAFFE_ROUND_DOWN,
        average_count_excludes_padding=False,
        **attributes,
    )


@translates("Pooling POOLING", "pooling_param")
def _pooling(site: Site, given: Any, data: Blob) -> Blob:
    if (method := member(given, "pool")) == "STOCHASTIC":
        raise ModelError("its pool must be MAX or AVE, not STOCHASTIC")
    if given.global_pooling:
        return reduce(site, "MAX" if method == "MAX" else "AVG", data, range(2, len(data.shape)))
    size, attributes = _sliding(given, data)
    rounds_up = given.ceil_mode and member(given, "round_mode") == "CEIL" and not given.torch_pooling
    return _pool(site, data, "MAX" if method == "MAX" else "AVERAGE", size, rounds_up=rounds_up, **attributes)


@translates("LRN", "lrn_param")
def _response_norm(site: Site, given: Any, data: Blob) -> Blob:
    size = given.local_size
    if len(data.shape) != 4 or size % 2 == 0:
        raise ModelError(f"it needs 4 axes and an odd local_size, not {len(data.shape)} and {size}")
    if member(given, "norm_region") == "ACROSS_CHANNELS":
        return site.add(layers.ILRNLayer, data, window_size=size, alpha=given.alpha, beta=given.beta, k=given.k)
    squares = elementwise(site, "PROD", data, data)
    means = _pool(site, squares, "AVERAGE", [size] * 2, rounds_up=True, padding_nd=[size // 2] * 2)
    return elementwise(site, "PROD", data, power(site, means, scale=given.alpha, shift=1, exponent=-given.beta))


@translates("BatchNorm", "batch_norm_param")
def _batch_norm(site: Site, given: Any, data: Blob) -> Blob:
    """Caffe stores sums and their count. NVCaffe stores the averages, and then a scale and a bias."""
    if not given.use_global_stats:
        raise ModelError("it would use the statistics of each batch. Set use_global_stats: true")
    channels = data.shape[data.axis(1)]
    mean, variance, count = (site.take(size).astype(np.float64) for size in (channels, channels, 1))
    if given.scale_bias or site.stored:
        factor, gain, bias = 1.0, site.take(channels), site.take(channels)
    else:
        factor, gain, bias = 1 / count[0] if count[0] else 0.0, np.ones(1), np.zeros(1)
    if not ((variance := variance * factor + given.eps) > 0).all():
        raise ModelError("its variances, with eps, must be positive")
    scale = gain / np.sqrt(variance)
    return affine(
        site, data, 1, [channels], scale.astype(np.float32), (bias - mean * factor * scale).astype(np.float32)
    )


def _span(given: Any, data: Blob, other: Blob | None) -> tuple[int, tuple[int, ...]]:
    """The first axis and the shape of a Scale's or a Bias's operand."""
    axis = data.axis(given.axis)
    if other is not None:
        return axis, other.shape[: other.rank]
    return axis, data.shape[axis : data.rank if given.num_axes < 0 else axis + given.num_axes]


def _broadcast(site: Site, operation: str, data: Blob, other: Blob, axis: int) -> Blob:
    if axis:
        raise ModelError("with two bottoms, its axis must be 0")
    return elementwise(site, operation, *site.alike([data, other]))


@translates("Scale", "scale_param")
def _scale(site: Site, given: Any, data: Blob, factors: Blob | None = None) -> Blob:
    axis, shape = _span(given, data, factors)
    scale = None if factors else site.take(*shape)
    data = _broadcast(site, "PROD", data, factors, axis) if factors else data
    return affine(site, data, axis, shape, scale, site.take(*shape) if given.bias_term else None)


@translates("Bias", "bias_param")
def _bias(site: Site, given: Any, data: Blob, terms: Blob | None = None) -> Blob:
    axis, shape = _span(given, data, terms)
    return (
        _broadcast(site, "SUM", data, terms, axis)
        if terms
        else affine(site, data, axis, shape, None, site.take(*shape))
    )


@translates("Power POWER", "power_param")
def _power(site: Site, given: Any, data: Blob) -> Blob:
    return power(site, data, scale=given.scale, shift=given.shift, exponent=given.power)


@translates("Eltwise ELTWISE", "eltwise_param")
def _eltwise(site: Site, given: Any, *bottoms: Blob) -> Blob:
    operation = member(given, "operation")
    if len(bottoms) < 2 or (given.coeff and (len(given.coeff) != len(bottoms) or operation != "SUM")):
        raise ModelError("it needs 2 or more bottoms, and only a SUM may have a coeff, one for each")
    pairs = itertools.zip_longest(site.alike(bottoms), given.coeff)
    terms = [blob if factor in (None, 1) else power(site, blob, scale=factor) for blob, factor in pairs]
    return functools.reduce(functools.partial(elementwise, site, operation), terms)


@translates("ReLU RELU", "relu_param")
def _relu(site: Site, given: Any, data: Blob) -> Blob:
    slope = given.negative_slope
    return activation(site, data, "LEAKY_RELU", alpha=slope) if slope else activation(site, data, "RELU")


@translates("PReLU", "prelu_param")
def _parametric_relu(site: Site, given: Any, data: Blob) -> Blob:
    shape = [] if given.channel_shared else [data.shape[data.axis(1)]]
    return site.add(layers.IParametricReLULayer, data, site.constant(data, 1, shape, site.take(*shape)))


translates("Sigmoid SIGMOID")(lambda site, data: activation(site, data, "SIGMOID"))
translates("TanH TANH")(lambda site, data: activation(site, data, "TANH"))
translates("BNLL")(lambda site, data: activation(site, data, "SOFTPLUS", alpha=1, beta=1))
translates("ELU", "elu_param")(lambda site, given, data: activation(site, data, "ELU", alpha=given.alpha))
translates("Silence SILENCE")(lambda _site, *_bottoms: [])


@translates("Clip", "clip_param")
def _clip(site: Site, given: Any, data: Blob) -> Blob:
    if not (given.HasField("min") and given.HasField("max")):
        raise ModelError("it needs a min and a max")
    return activation(site, data, "CLIP", alpha=given.min, beta=given.max)


@translates("AbsVal ABSVAL")
def _absolute(site: Site, data: Blob) -> Blob:
    return site.add(layers.IUnaryLayer, data, op=enums.UnaryOperation.ABS)


@translates("Softmax SoftmaxWithLoss SOFTMAX SOFTMAX_LOSS", "softmax_param")
def _softmax(site: Site, given: Any, data: Blob) -> Blob:
    return site.add(layers.ISoftMaxLayer, data, axes=1 << data.tensor_axis(given.axis))


@translates("Reduction", "reduction_param")
def _reduction(site: Site, given: Any, data: Blob) -> Blob:
    operation, axis = member(given, "operation"), data.axis(given.axis)
    if operation == "ASUM":
        data = site.add(layers.IUnaryLayer, data, op=enums.UnaryOperation.ABS)
    elif operation == "SUMSQ":
        data = elementwise(site, "PROD", data, data)
    result = reduce(site, "AVG" if operation == "MEAN" else "SUM", data, range(axis, len(data.shape)), rank=axis)
    return result if given.coeff == 1 else power(site, result, scale=given.coeff)


@translates("Dropout DROPOUT", "dropout_param")
def _dropout(site: Site, given: Any, data: Blob) -> Blob:
    return data if given.scale_train else power(site, data, scale=1 - given.dropout_ratio)


@translates("Split SPLIT")
def _split(site: Site, data: Blob) -> list[Blob]:
    return [data] * site.top_count


@translates("Concat CONCAT", "concat_param")
def _concat(site: Site, given: Any, *bottoms: Blob) -> Blob:
    axis = bottoms[0].tensor_axis(given.axis if given.HasField("axis") else given.concat_dim)
    return site.add(layers.IConcatenationLayer, *site.alike(bottoms), axis=axis)


def _cut(site: Site, data: Blob, axes: Sequence[int], starts: Sequence[int], sizes: Sequence[int]) -> Blob:
    """The other axes may be dynamic."""
    places = [data.tensor_axis(axis) + site.network.has_implicit_batch_dimension for axis in axes]
    return site.add(layers.ISliceLayer, data, axes=places, start=starts, shape=sizes, stride=[1] * len(places))


@translates("Slice SLICE", "slice_param")
def _slice(site: Site, given: Any, data: Blob) -> list[Blob]:
    axis, count = data.axis(given.axis if given.HasField("axis") else given.slice_dim), site.top_count
    size = data.shape[axis]
    ends = [0, *(given.slice_point or (size // count * place for place in range(1, count))), size]
    if ends != sorted(set(ends)) or (not given.slice_point and size % max(count, 1)):
        raise ModelError(f"an axis of {size} can't be cut into {count} parts at {ends[1:-1]}")
    return [_cut(site, data, [axis], [start], [stop - start]) for start, stop in itertools.pairwise(ends)]


@translates("Crop CROP", "crop_param")
def _crop(site: Site, given: Any, data: Blob, reference: Blob) -> Blob:
    data, reference = site.alike([data, reference])
    axes, offsets = range(data.axis(given.axis), len(data.shape)), list(given.offset) or [0]
    if len(offsets) not in (1, len(axes)):
        raise ModelError(f"it has {len(offsets)} offsets for {len(axes)} axes")
    return _cut(site, data, axes, offsets * (len(axes) // len(offsets)), reference.shape[axes.start :])


@translates("Flatten FLATTEN", "flatten_param")
def _flatten(site: Site, given: Any, data: Blob) -> Blob:
    first, last = data.axis(given.axis), data.axis(given.end_axis)
    sizes = (-1, *data.shape[last + 1 : data.rank])
    rank = first + len(sizes)
    return site.reshape(data, first, (*sizes, *[1] * (4 - rank)), rank)


@translates("Reshape", "reshape_param")
def _reshape(site: Site, given: Any, data: Blob) -> Blob:
    first = given.axis if given.axis >= 0 else data.rank + given.axis + 1
    last = max(first, data.rank) if given.num_axes == -1 else first + given.num_axes
    if not 0 <= first <= last <= len(data.shape):
        raise ModelError(f"its axis and num_axes don't fit the shape {list(data.shape[: data.rank])}")
    sizes = [*[0] * first, *given.shape.dim, *data.shape[last : data.rank]]
    # The batch is often spelled as the prototxt's own, or as what the other sizes leave.
    others = [size or own for size, own in zip(sizes[1:], (*data.shape[1:], *[1] * len(sizes)), strict=False)]
    is_left = sizes[:1] == [-1] and math.prod(others) == math.prod(data.shape[1:])
    kept = sizes[:1] == [0] or is_left or (sizes[:1] == [site.batch] and data.shape[0] == 1)
    return site.reshape(data, kept, sizes[kept:], len(sizes))


@translates("Permute", "permute_param")
def _permute(site: Site, given: Any, data: Blob) -> Blob:
    order = [*given.order, *(axis for axis in range(len(data.shape)) if axis not in given.order)]
    if order[0]:
        data.tensor_axis(0)
    moved = [*range(data.start), *(axis + data.start for axis in order[data.start < 0 :])]
    return site.add(layers.IShuffleLayer, data, rank=max(data.rank, len(given.order)), first_transpose=moved)
