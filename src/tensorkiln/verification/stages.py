"""Running a model with TensorRT's plugins: the nodes between them in an ONNX runtime, and the plugins in NumPy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from tensorkiln.dtypes import Array
from tensorkiln.frontends.onnx.importer import initializers, needed_nodes
from tensorkiln.frontends.onnx.tensors import read_array
from tensorkiln.verification.plugins import PLUGINS

Runtime: TypeAlias = Callable[[onnx.ModelProto, Path | None, dict[str, Array]], Sequence[Any]]
"""Gives a model's outputs in order. It may change the model."""

_STANDARD_OPSET = 16


def run_in_stages(
    runtime: Runtime, model: onnx.ModelProto, path: Path | None, inputs: Mapping[str, Array]
) -> list[Array]:
    wanted, stored, known = [output.name for output in model.graph.output], initializers(model.graph), dict(inputs)
    left = [node for _, node in needed_nodes(model.graph.node, wanted)[0]]

    def contents(name: str) -> Array:
        return known[name] if name in known else read_array(stored[name], path)

    while left:
        if nodes := list(itertools.takewhile(lambda node: node.op_type not in PLUGINS, left)):
            left = left[len(nodes) :]
            later = needed_nodes(left, wanted)[1]
            names = [name for node in nodes for name in node.output if name and name in later]
            read = needed_nodes(nodes, names)[1]
            feeds = {name: array for name, array in known.items() if name in read}
            stage = _model(nodes, feeds, names, model.opset_import)
            stage.functions.extend(model.functions)
            stage.graph.initializer.extend(own for own in model.graph.initializer if own.name in read)
            stage.graph.sparse_initializer.extend(
                own for own in model.graph.sparse_initializer if own.values.name in read
            )
            results = runtime(stage, path, feeds)
        else:
            node = left.pop(0)
            names, settings = list(node.output), {own.name: _setting(own, path) for own in node.attribute}
            operands = list(map(contents, filter(None, node.input)))
            with np.errstate(all="ignore"):
                results = PLUGINS[node.op_type](operands, settings, functools.partial(_standard, runtime))
        known.update(zip(names, map(np.asarray, results), strict=False))
    return list(map(contents, wanted))


def _setting(attribute: onnx.AttributeProto, path: Path | None) -> Any:
    return read_array(attribute.t, path) if attribute.HasField("t") else helper.get_attribute_value(attribute)


def _standard(runtime: Runtime, op_type: str, *inputs: Array, **attributes: Any) -> Array:
    feeds = {f"x{place}": array for place, array in enumerate(inputs)}
    node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
    return np.asarray(runtime(_model([node], feeds, ["y"], [helper.make_opsetid("", _STANDARD_OPSET)]), None, feeds)[0])


def _model(
    nodes: Sequence[onnx.NodeProto],
    feeds: Mapping[str, Array],
    outputs: Sequence[str],
    opsets: Sequence[onnx.OperatorSetIdProto],
) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph(nodes, "stage", inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
    version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), onnx.IR_VERSION_2021_7_30)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)
