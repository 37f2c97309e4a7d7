"""The classes of layers. Each attribute is a keyword or an input of the lowering that has the name in its `Kind`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from tensorkiln.errors import ModelError
from tensorkiln.trt.enums import WeightsRole
from tensorkiln.trt.network import enums, inference
from tensorkiln.trt.network.enums import LayerType
from tensorkiln.trt.network.handles import ILayer, ITensor, tensor_in
from tensorkiln.trt.network.lowering.common import channel_axis
from tensorkiln.trt.network.lowering.elementwise import USUAL_PARAMETERS
from tensorkiln.trt.network.settings import (
    Attribute,
    Fixed,
    Held,
    choice,
    defaults_of,
    dims,
    integer,
    number,
    permutation,
    real,
    reals,
    switch,
    text,
)
from tensorkiln.trt.network.state import Kind, LayerState, NetworkState
from tensorkiln.trt.values import DataType

Handle = TypeVar("Handle", bound=ILayer)


def add_layer(
    graph: NetworkState,
    handle_class: type[Handle],
    inputs: Sequence[ITensor],
    attributes: Mapping[str, Any],
    fixed: Mapping[str, Any] | None = None,
    kind: Kind | None = None,
) -> Handle:
    """Nothing is added unless all the arguments are good. `fixed` are settings that the class has no setter for."""
    handle_class = cast("type[Handle]", graph.classes.get(handle_class.__name__, handle_class))
    kind = kind or handle_class._kind
    assert kind is not None
    if graph.has_implicit_batch and not kind.takes_implicit_batch:
        raise ModelError(f"A layer of type {kind.type.name} needs a network with the EXPLICIT_BATCH flag.")
    tensors = [tensor_in(graph, tensor) for tensor in inputs]
    if kind.most_inputs < 0 and not tensors:
        raise ModelError(f"A layer of type {kind.type.name} needs at least one input.")
    descriptors: dict[str, Attribute[Any]] = {name: getattr(handle_class, name) for name in attributes}
    stored = {name: descriptors[name].checked(given) for name, given in attributes.items()}
    layer = graph.add_layer(kind, tensors, {**defaults_of(handle_class), **(fixed or {})})
    for name, descriptor in descriptors.items():
        descriptor.write(layer, stored[name])
    return handle_class(layer)


def class_of(graph: NetworkState, layer_type: LayerType) -> type[ILayer]:
    def descendants(parent: type[ILayer]) -> Iterator[type[ILayer]]:
        for child in parent.__subclasses__():
            yield from (child, *descendants(child))

    found = next((item for item in descendants(ILayer) if item._kind and item._kind.type is layer_type), ILayer)
    return graph.classes.get(found.__name__, found)


def warn_of_guesses(graph: NetworkState) -> None:
    """TensorRT does not document what an activation's parameters are until they are set."""
    for layer in graph.layers:
        if layer.kind.type is LayerType.ACTIVATION and layer.node is None:
            for name, usual in USUAL_PARAMETERS.get(layer.settings["type"].name, {}).items():
                if name not in layer.settings:
                    graph.warn(f"Layer {layer.name!r} has no {name} set, so it is {usual:g}. Set it to be sure.")


def _input_rank(layer: LayerState) -> int:
    tensor = layer.input(0)
    return len((tensor and inference.shape_of(tensor)) or ())


def _output_type(layer: LayerState) -> DataType:
    return inference.type_of(next(filter(None, layer.outputs)))


def _output_shape(layer: LayerState) -> Sequence[int]:
    return inference.shape_of(next(filter(None, layer.outputs))) or ()


def _each(usual: int) -> Callable[[LayerState], Sequence[int]]:
    """For each dimension of the layer's window."""
    return lambda layer: [usual] * len(layer.settings.get("kernel_size_nd", layer.settings.get("window_size_nd", ())))


def _usual(name: str) -> Callable[[LayerState], float]:
    return lambda layer: USUAL_PARAMETERS.get(getattr(layer.settings.get("type"), "name", ""), {}).get(name, 0.0)


class _Sliding(ILayer):
    stride_nd = dims(shown=_each(1))
    pre_padding = dims(shown=_each(0))
    post_padding = dims(shown=_each(0))
    padding_nd = dims(shown=_each(0), name="pre_padding", also=["post_padding"])
    padding_mode = choice(enums.PaddingMode.EXPLICIT_ROUND_DOWN)


class _Convolving(_Sliding):
    num_output_maps = integer()
    num_groups = integer(1)
    kernel_size_nd = dims()
    dilation_nd = dims(shown=_each(1))
    kernel = Held(1, WeightsRole.KERNEL)
    bias = Held(2, WeightsRole.BIAS)


class IConvolutionLayer(_Convolving):
    _kind = Kind(LayerType.CONVOLUTION, "Convolution", 3)


class IDeconvolutionLayer(_Convolving):
    _kind = Kind(LayerType.DECONVOLUTION, "Deconvolution", 3)


class IPoolingLayer(_Sliding):
    _kind = Kind(LayerType.POOLING, "Pooling")
    type = choice(enums.PoolingType.MAX)
    window_size_nd = dims()
    blend_factor = real()
    average_count_excludes_padding = switch(True)


class ILRNLayer(ILayer):
    _kind = Kind(LayerType.LRN, "LRN")
    window_size = integer()
    alpha = real()
    beta = real()
    k = real()


class IMatrixMultiplyLayer(ILayer):
    _kind = Kind(LayerType.MATRIX_MULTIPLY, "Matrix Multiply", 2)
    op0 = choice(enums.MatrixOperation.NONE)
    op1 = choice(enums.MatrixOperation.NONE)


class IEinsumLayer(ILayer):
    _kind = Kind(LayerType.EINSUM, "Einsum", -1, takes_implicit_batch=False)
    equation = text()


class IActivationLayer(ILayer):
    _kind = Kind(LayerType.ACTIVATION, "Activation")
    type = choice(enums.ActivationType.RELU)
    alpha = real(None, shown=_usual("alpha"))
    beta = real(None, shown=_usual("beta"))


class IParametricReLULayer(ILayer):
    _kind = Kind(LayerType.PARAMETRIC_RELU, "Parametric ReLU", 2)


class IScaleLayer(ILayer):
    _kind = Kind(LayerType.SCALE, "Scale")
    mode = choice(enums.ScaleMode.UNIFORM)
    channel_axis = integer(None, shown=lambda layer: channel_axis(_input_rank(layer)))
    shift = Held(1, WeightsRole.SHIFT)
    scale = Held(2, WeightsRole.SCALE)
    power = Held(3, None)


class IElementWiseLayer(ILayer):
    _kind = Kind(LayerType.ELEMENTWISE, "ElementWise", 2)
    op = choice(enums.ElementWiseOperation.SUM)


class IUnaryLayer(ILayer):
    _kind = Kind(LayerType.UNARY, "Unary")
    op = choice(enums.UnaryOperation.EXP)


class ISelectLayer(ILayer):
    _kind = Kind(LayerType.SELECT, "Select", 3)


class IIdentityLayer(ILayer):
    _kind = Kind(LayerType.IDENTITY, "Identity")


class ICastLayer(ILayer):
    _kind = Kind(LayerType.CAST, "Cast")
    to_type = choice(DataType.FLOAT, is_optional=True, shown=_output_type)


class _Quantising(ILayer):
    axis = integer(None, shown=lambda _: -1)
    to_type = choice(DataType.INT8, is_optional=True, shown=_output_type)
    block_shape = dims()


class IQuantizeLayer(_Quantising):
    _kind = Kind(LayerType.QUANTIZE, "Quantize", 3, takes_implicit_batch=False)


class IDequantizeLayer(_Quantising):
    _kind = Kind(LayerType.DEQUANTIZE, "Dequantize", 3, takes_implicit_batch=False)


class IDynamicQuantizeLayer(ILayer):
    _kind = Kind(LayerType.DYNAMIC_QUANTIZE, "DynamicQuantize", 2, 2, takes_implicit_batch=False, second_output="_1")
    axis = integer(-1)
    block_size = integer(None, shown=lambda _: -1, clears="block_shape")
    block_shape = dims(clears="block_size")
    to_type = choice(DataType.FP4)
    scale_type = choice(DataType.FP8)


class IReduceLayer(ILayer):
    _kind = Kind(LayerType.REDUCE, "Reduce")
    op = choice(enums.ReduceOperation.SUM)
    axes = integer()
    keep_dims = switch()


class ICumulativeLayer(ILayer):
    _kind = Kind(LayerType.CUMULATIVE, "Cumulative", 2, takes_implicit_batch=False)
    op = choice(enums.CumulativeOperation.SUM)
    exclusive = switch()
    reverse = switch()


class ISoftMaxLayer(ILayer):
    _kind = Kind(LayerType.SOFTMAX, "Softmax")
    axes = integer(None, shown=lambda layer: 1 << channel_axis(_input_rank(layer)))


class IRaggedSoftMaxLayer(ILayer):
    _kind = Kind(LayerType.RAGGED_SOFTMAX, "Ragged Softmax", 2, label="Ragged SoftMax")


class INormalizationLayer(ILayer):
    _kind = Kind(LayerType.NORMALIZATION, "Normalization", 3, takes_implicit_batch=False)
    axes = integer()
    epsilon = real(1e-5)
    num_groups = integer(1)
    compute_precision = choice(DataType.FLOAT)

    @property
    def is_v2(self) -> bool:
        return self._layer.kind.label == NORMALIZATION_V2.label


NORMALIZATION_V2 = Kind(LayerType.NORMALIZATION, "Normalization", 3, label="NormalizationV2")


class _Indexing(ILayer):
    indices_type = choice(DataType.INT32)


class ITopKLayer(_Indexing):
    _kind = Kind(LayerType.TOPK, "TopK", 2, outputs=2, shape_inputs=[1], second_output=" (1)")
    op = choice(enums.TopKOperation.MAX)
    k = integer()
    axes = integer()


class IConstantLayer(ILayer):
    _kind = Kind(LayerType.CONSTANT, "Constant", 0)
    shape = dims(shown=_output_shape)
    weights = Held(0, WeightsRole.CONSTANT)


class IFillLayer(ILayer):
    _kind = Kind(LayerType.FILL, "Fill", 3, shape_inputs=[0], takes_implicit_batch=False)
    shape = dims(shown=_output_shape)
    operation = choice(enums.FillOperation.LINSPACE)
    alpha = number(0.0)
    beta = number(1.0)
    to_type = choice(DataType.FLOAT, is_optional=True, shown=_output_type)

    def is_alpha_beta_int64(self) -> bool:
        return isinstance(self.alpha, int) and isinstance(self.beta, int)


class IShapeLayer(ILayer):
    _kind = Kind(LayerType.SHAPE, "Shape", takes_implicit_batch=False)


class IAssertionLayer(ILayer):
    _kind = Kind(LayerType.ASSERTION, "Assertion", outputs=0, shape_inputs=[0], takes_implicit_batch=False)
    message = text()


class IShuffleLayer(ILayer):
    _kind = Kind(LayerType.SHUFFLE, "Shuffle", 2, shape_inputs=[1])
    first_transpose = permutation()
    reshape_dims = dims()
    second_transpose = permutation()
    zero_is_placeholder = switch(True)


class ISqueezeLayer(ILayer):
    _kind = Kind(LayerType.SQUEEZE, "Squeeze", 2, shape_inputs=[1], takes_implicit_batch=False)


class IUnsqueezeLayer(ILayer):
    _kind = Kind(LayerType.UNSQUEEZE, "Unsqueeze", 2, shape_inputs=[1], takes_implicit_batch=False)


class IConcatenationLayer(ILayer):
    _kind = Kind(LayerType.CONCATENATION, "Concatenation", -1)
    axis = integer(None, shown=lambda layer: channel_axis(_input_rank(layer)))


class ISliceLayer(ILayer):
    _kind = Kind(LayerType.SLICE, "Slice", 6, shape_inputs=[1, 2, 3, 5])
    start = dims()
    shape = dims()
    stride = dims()
    axes = dims()
    mode = choice(enums.SampleMode.STRICT_BOUNDS)


class IPaddingLayer(ILayer):
    _kind = Kind(LayerType.PADDING, "Padding")
    pre_padding_nd = dims()
    post_padding_nd = dims()


class IResizeLayer(ILayer):
    _kind = Kind(LayerType.RESIZE, "Resize", 2, shape_inputs=[1])
    shape = dims(clears="scales")
    scales = reals(clears="shape")
    resize_mode = choice(enums.InterpolationMode.NEAREST)
    coordinate_transformation = choice(enums.ResizeCoordinateTransformation.ASYMMETRIC)
    selector_for_single_pixel = choice(enums.ResizeSelector.FORMULA)
    nearest_rounding = choice(enums.ResizeRoundMode.FLOOR)
    cubic_coeff = real(-0.75)
    exclude_outside = switch()


class IGridSampleLayer(ILayer):
    _kind = Kind(LayerType.GRID_SAMPLE, "GridSample", 2, takes_implicit_batch=False)
    interpolation_mode = choice(enums.InterpolationMode.LINEAR)
    align_corners = switch()
    sample_mode = choice(enums.SampleMode.FILL)


class IGatherLayer(ILayer):
    _kind = Kind(LayerType.GATHER, "Gather", 2)
    axis = integer()
    num_elementwise_dims = integer()
    mode = choice(enums.GatherMode.DEFAULT)


class IScatterLayer(ILayer):
    _kind = Kind(LayerType.SCATTER, "Scatter", 3, takes_implicit_batch=False)
    axis = integer()
    mode = choice(enums.ScatterMode.ELEMENT)


class IOneHotLayer(ILayer):
    _kind = Kind(LayerType.ONE_HOT, "OneHot", 3, shape_inputs=[2], takes_implicit_batch=False)
    axis = integer(-1)


class IReverseSequenceLayer(ILayer):
    _kind = Kind(LayerType.REVERSE_SEQUENCE, "ReverseSequence", 2, takes_implicit_batch=False)
    batch_axis = integer(1)
    sequence_axis = integer(0)


class INonZeroLayer(_Indexing):
    _kind = Kind(LayerType.NON_ZERO, "NonZero", takes_implicit_batch=False)


class INMSLayer(_Indexing):
    _kind = Kind(LayerType.NMS, "NMS", 5, outputs=2, takes_implicit_batch=False, second_output=" (1)")
    bounding_box_format = choice(enums.BoundingBoxFormat.CORNER_PAIRS)
    topk_box_limit = integer(5000)


class IPluginV2Layer(ILayer):
    _kind = Kind(LayerType.PLUGIN_V2, "PluginV2")
    plugin = Fixed()


class IPluginV3Layer(ILayer):
    _kind = Kind(LayerType.PLUGIN_V3, "PluginV3")
    plugin = Fixed()
