"""A model as `.half()` would have exported it."""

import numpy as np
import onnx
from onnx import numpy_helper

_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def with_weights_as(dtype, model):
    """A copy whose float32 weights are rounded to float16, and then have that type. Resize's scales keep theirs."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = [node for graph in _graphs(model.graph) for node in graph.node]
    scales = {node.input[2] for node in nodes if node.op_type == "Resize"}
    for tensor in model.graph.initializer:
        if tensor.data_type == _FLOAT and tensor.name not in scales:
            rounded = numpy_helper.to_array(tensor).astype(np.float16).astype(dtype)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    return model


def halved(model):
    model = with_weights_as(np.float16, model)
    for graph in _graphs(model.graph):
        for kind in (port.type.tensor_type for port in graph.input):
            kind.elem_type = _HALF if kind.elem_type == _FLOAT else kind.elem_type
        for target in (node.attribute[0] for node in graph.node if node.op_type == "Cast"):
            target.i = _HALF if target.i == _FLOAT else target.i
    return model


def _graphs(graph):
    yield graph
    for attribute in (own for node in graph.node for own in node.attribute if own.type == own.GRAPH):
        yield from _graphs(attribute.g)
