"""Shapes and types before the build, from running each layer's own lowering on symbolic inputs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import Error, ModelError
from tensorkiln.frontends.onnx.importer import lower_graph
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import branches, core, data_dependent_sizes
from tensorkiln.trt.blueprint import BATCH
from tensorkiln.trt.network import foreign
from tensorkiln.trt.network.enums import LayerType
from tensorkiln.trt.network.lowering.common import alike
from tensorkiln.trt.network.state import LayerState, NetworkState, TensorState, WeightsSlot
from tensorkiln.trt.values import NEAREST_TYPES, DataType, data_type_of, own_type

# Contents matter to shapes only in small tensors, and folding large ones would be work done twice.
_MOST_FOLLOWED_ELEMENTS = 256
_TYPICAL_SIZE, _LARGEST_SIZE = 64, 1 << 24
_ANY_COUNT = (0, _TYPICAL_SIZE, (1 << 31) - 1)
_OPAQUE_TO_SHAPES = (LayerType.SHAPE, LayerType.NON_ZERO, LayerType.NMS, LayerType.PLUGIN_V2, LayerType.PLUGIN_V3)


def value_of(tensor: TensorState) -> Value | None:
    """None if its layer, or one before it, has a problem."""
    if tensor.producer is not None:
        infer(tensor.producer)
    elif tensor.value is None:
        tensor.value = _input(tensor) if tensor.weights is None else _weights(tensor.weights)
    return tensor.value


def shape_of(tensor: TensorState) -> tuple[int, ...] | None:
    """As the user sees it."""
    if (value := value_of(tensor)) is None:
        return None
    return tuple(size if isinstance(size, int) else -1 for size in value.shape[tensor.graph.has_implicit_batch :])


def type_of(tensor: TensorState) -> DataType:
    """As the user sees it."""
    if tensor.outer_type is not None and (tensor.declared or tensor.is_output):
        return tensor.outer_type
    if (value := value_of(tensor)) is None:
        return DataType.FLOAT
    if value.dtype.is_float and tensor.producer is not None and tensor.producer.code_scale:
        return DataType.INT8
    quantised = tensor.producer and tensor.producer.quantised_type(tensor)
    is_narrow = value.dtype is DType.FLOAT8 or quantised in (DataType.INT4, DataType.E8M0)
    if is_narrow and tensor.is_output and not tensor.graph.is_strongly_typed:
        return DataType.FLOAT
    return quantised or data_type_of(NEAREST_TYPES.get(value.dtype, value.dtype))


def infer(last: LayerState) -> ModelError | None:
    """Bring a layer up to date, after those before it. Returns why its outputs are unknown, if they are."""
    pending, waiting = [last], set[LayerState]()
    while pending:
        layer = pending[-1]
        stale = [source for source in _sources(layer) if source.is_stale] if layer.is_stale else []
        if stale and layer not in waiting:
            waiting.add(layer)
            pending += stale
            continue
        pending.pop()
        if layer.is_stale:
            cycle = ModelError(f"Layer {layer.name!r} needs its own output. Only a recurrence can close a cycle.")
            _update(layer, cycle if stale else next(filter(None, (item.problem for item in _sources(layer))), None))
    return last.problem


def shape_tensors(graph: NetworkState) -> set[TensorState]:
    """Those whose elements are needed to work out some shape."""
    if graph.shape_tensors is None:
        found: set[TensorState] = set()
        pending = [layer.input(place) for layer in graph.layers for place in layer.kind.shape_inputs]
        pending += (tensor for tensor in graph.outputs if tensor.is_shape_output)
        while pending:
            tensor = pending.pop()
            if tensor is not None and tensor not in found and _could_be_shape(tensor):
                found.add(tensor)
                pending += tensor.producer.inputs if tensor.producer and _passes_on(tensor.producer) else ()
        graph.shape_tensors = found
    return graph.shape_tensors


def _passes_on(layer: LayerState) -> bool:
    """Whether its inputs' elements are needed on the host if its outputs' are."""
    measures = layer.node is not None and layer.node.op_type in ("Shape", "Size")
    return not measures and layer.kind.type not in _OPAQUE_TO_SHAPES


def _could_be_shape(tensor: TensorState) -> bool:
    value = value_of(tensor)
    if value is None or sizes.high(sizes.product(value.shape)) > data_dependent_sizes.MOST_READ_ELEMENTS:
        return False
    return tensor.declared is None or value.dtype in (DType.INT32, DType.INT64)


def _deciding_inputs(layer: LayerState) -> Sequence[TensorState | None]:
    """A recurrence keeps the shape that it starts with, which is what breaks a loop's cycle."""
    return layer.inputs[:1] if layer.is_entry and layer.node is None else layer.inputs


def _sources(layer: LayerState) -> list[LayerState]:
    return [tensor.producer for tensor in _deciding_inputs(layer) if tensor and tensor.producer]


def _update(layer: LayerState, problem: ModelError | None) -> None:
    results: Sequence[Value] = ()
    if problem is None:
        given = _deciding_inputs(layer) if layer.node or layer.construct else layer.operands()
        operands = list(map(_operand, given))
        # Dynamic sizes have no profile yet, so a count such as NonZero's would otherwise be bounded beyond 64 bits.
        bounds = {} if layer.node is not None and foreign.bodies(layer.node) else {layer.name: _ANY_COUNT}
        scope = core.Scope(layer.graph.numbers, bounds, may_be_skipped=True, reads=layer.graph.reads)
        try:
            with core.within(scope), core.building(layer.name), core.sketched():
                results = _lower(layer, operands)
        except Error as error:
            op_type, shown = layer.kind.op_type, ", ".join(map(str, filter(None, operands)))
            problem = ModelError(f"Layer {layer.name!r} ({op_type} of {shown}): {str(error).removesuffix('.')}.")
            problem.__cause__ = error
    for place, tensor in enumerate(filter(None, layer.outputs)):
        tensor.value = _cut_off(results[place]) if results else None
    layer.problem, layer.is_stale = problem, False


def _operand(item: TensorState | WeightsSlot | None) -> Value | None:
    return value_of(item) if isinstance(item, TensorState) else None if item is None else _weights(item.array)


def _lower(layer: LayerState, operands: list[Value | None]) -> Sequence[Value]:
    if layer.node is not None:
        return _lower_foreign(layer, layer.node, operands)
    if layer.construct is not None:
        if not layer.outputs:
            return ()
        operands = _boundary_operands(layer, list(filter(None, operands)))
    results = layer.lowering.function(*operands, **layer.attributes())
    return [results] if isinstance(results, Value) else results


def _lower_foreign(layer: LayerState, node: onnx.NodeProto, operands: list[Value | None]) -> Sequence[Value]:
    inputs = [f"input {place}" if value else "" for place, value in enumerate(operands)]
    outputs = [f"output {place}" if tensor else "" for place, tensor in enumerate(layer.outputs)]
    graph = foreign.body([foreign.rewired(node, inputs, outputs, inputs)], layer.name, inputs, outputs)
    return lower_graph(graph, layer.graph.opsets, list(filter(None, operands)), layer.graph.functions)


def _boundary_operands(layer: LayerState, given: list[Value]) -> list[Value | None]:
    """Stand-ins for what the loop or conditional will give the boundary's node."""
    first, *others = given
    count = core.unknown(layer.name, 0, 1, _LARGEST_SIZE)
    if layer.kind.type is LayerType.ITERATOR:
        return [_opaque(first.dtype, first.shape), core.size_scalar(count)]
    if layer.kind.type is LayerType.CONDITIONAL_OUTPUT:
        one, other = alike(given, layer.graph.is_strongly_typed)
        return [*branches.conditional(core.unknown(layer.name, 0, 1, 1), lambda: [one], lambda: [other])]
    if layer.kind.type is LayerType.CONDITIONAL_INPUT:
        return [first]
    is_stacked = layer.is_exit and layer.settings["kind"].name != "LAST_VALUE"
    return [_opaque(first.dtype, (count,) * is_stacked + first.shape), *others]


def _opaque(dtype: DType, shape: sizes.Shape) -> Value:
    return Value(primitives.Input(""), (), dtype, shape)


def _cut_off(value: Value) -> Value:
    """Without its history, unless a shape could come of that."""
    is_known = isinstance(value.primitive, primitives.Constant | primitives.SizeTensor)
    is_small = sizes.high(sizes.product(value.shape)) <= _MOST_FOLLOWED_ELEMENTS
    is_kept = isinstance(value.primitive, primitives.Aggregate) or (is_small and (is_known or value.dtype.is_integer))
    return value if is_kept else _opaque(value.dtype, value.shape)


def _weights(array: Array) -> Value:
    return _cut_off(core.constant(array))


def _input(tensor: TensorState) -> Value:
    graph, declared = tensor.graph, tensor.declared
    assert declared is not None

    def symbol(key: object, label: str) -> sizes.Symbol:
        if key not in graph.symbols:
            graph.symbols[key] = sizes.Symbol(next(graph.numbers), label, 1, _TYPICAL_SIZE, _LARGEST_SIZE)
        return graph.symbols[key]

    shape: list[sizes.Size] = [symbol(BATCH, "N")] if graph.has_implicit_batch else []
    for axis, size in enumerate(declared.shape):
        name = declared.names.get(axis)
        shape.append(size if size >= 0 else symbol(name or (tensor, axis), name or f"{tensor.name}[{axis}]"))
    return _opaque(inner_type(tensor), tuple(shape))


def inner_type(tensor: TensorState) -> DType:
    """Of an input, as the layers see it."""
    assert tensor.declared is not None
    is_quantised = tensor.declared.dtype is DataType.INT8 and code_scale(tensor) is not None
    return DType.FLOAT32 if is_quantised else own_type(tensor.declared.dtype)


def code_scale(tensor: TensorState) -> float | None:
    """Under weak typing, an INT8 input or output with a dynamic range holds quantised values of this scale."""
    if tensor.dynamic_range is None or tensor.graph.is_strongly_typed:
        return None
    is_cast = tensor.producer is not None and tensor.producer.code_scale is not None
    return tensor.code_scale if (type_of(tensor) if is_cast else tensor.outer_type) is DataType.INT8 else None
