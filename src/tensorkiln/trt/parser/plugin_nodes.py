"""The parser's plugin fallback: a node of unknown type becomes a plugin of the creator with that name."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import Lowering
from tensorkiln.frontends.onnx.tensors import read_array
from tensorkiln.ir.graph import Value
from tensorkiln.trt.network import plugin_layers
from tensorkiln.trt.network.core import NetworkCore
from tensorkiln.trt.plugins import lowering
from tensorkiln.trt.plugins.fields import NUMBER_TYPES, PluginField, PluginFieldCollection, PluginFieldType
from tensorkiln.trt.plugins.interfaces import (
    IPluginCreatorInterface,
    IPluginCreatorV3One,
    IPluginV2,
    IPluginV2DynamicExt,
    IPluginV3,
    TensorRTPhase,
    ask_for,
    asking,
)
from tensorkiln.trt.plugins.registry import get_plugin_registry

_SHAPE_INPUTS = "tensorrt_plugin_shape_input_indices"
_FIELD_TYPES = {dtype: kind for kind, dtype in NUMBER_TYPES.items()}


class Made(NamedTuple):
    plugin: IPluginV2 | IPluginV3
    shape_inputs: range
    """Their places among the node's inputs, to whose end they have been moved."""


def creator_of(node: onnx.NodeProto) -> IPluginCreatorInterface | None:
    texts = {attribute.name: attribute.s.decode(errors="replace") for attribute in node.attribute}
    version, namespace = texts.get("plugin_version") or "1", texts.get("plugin_namespace", "")
    return get_plugin_registry().get_creator(node.op_type, version, namespace)


def make_plugin(node: onnx.NodeProto, creator: IPluginCreatorInterface, network: NetworkCore) -> Made:
    """Change the node to stand for a new plugin."""
    plugin, (places, shape_inputs) = _create(node, creator), _input_order(node)
    node.input[:] = [node.input[place] for place in places]
    plugin_layers.stand_for(node, plugin, network, shape_inputs)
    return Made(plugin, range(len(places) - shape_inputs, len(places)))


def lowering_of(node: onnx.NodeProto) -> Lowering | None:
    """The same fallback, for a model that is built without this parser."""
    if (creator := creator_of(node)) is None:
        return None
    if not isinstance(plugin := _create(node, creator), IPluginV2DynamicExt | IPluginV3):
        raise ModelError(f"{type(plugin).__name__} must derive from IPluginV2DynamicExt or IPluginV3")
    handle, (places, shape_inputs) = lowering.PluginHandle(plugin), _input_order(node)

    def lower(*inputs: Value | None, output_count: int, **_: Any) -> list[Value]:
        operands = (value for place in places if (value := inputs[place]) is not None)
        return lowering.lower_plugin(*operands, handle=handle.key, shape_inputs=shape_inputs)[:output_count]

    return Lowering(lower, inspect.signature(lower))


def _input_order(node: onnx.NodeProto) -> tuple[list[int], int]:
    """The places of its inputs, with the shape inputs last, and how many of those there are."""
    shaping = {place for attribute in node.attribute if attribute.name == _SHAPE_INPUTS for place in attribute.ints}
    places = sorted((place for place, tensor in enumerate(node.input) if tensor), key=shaping.__contains__)
    return places, len(shaping.intersection(places))


def _create(node: onnx.NodeProto, creator: IPluginCreatorInterface) -> IPluginV2 | IPluginV3:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if any(attribute.ref_attr_name for attribute in node.attribute):
        raise ModelError("a plugin's fields can't come from a function's attributes. Inline it with onnx.inliner")
    name, fields = node.name or node.op_type, PluginFieldCollection(_fields(attributes, creator))
    plugin: IPluginV2 | IPluginV3
    with asking(ModelError):
        if isinstance(creator, IPluginCreatorV3One):
            plugin = ask_for(IPluginV3, creator.create_plugin, name, fields, TensorRTPhase.BUILD)
        else:
            plugin = ask_for(IPluginV2, creator.create_plugin, name, fields)
    if len(node.output) > (count := plugin_layers.output_count(plugin)):
        raise ModelError(f"it has {len(node.output)} outputs, but its plugin has {count}")
    return plugin


def _fields(attributes: Mapping[str, onnx.AttributeProto], creator: IPluginCreatorInterface) -> Iterator[PluginField]:
    """Those that the creator lists and the node has. Numbers take the listed type, unless that would lose some."""
    for listed in (field for field in creator.field_names if field.name in attributes):
        given = onnx.helper.get_attribute_value(attributes[listed.name])
        parts = given if isinstance(given, list) else [given]
        if parts and isinstance(parts[0], bytes):
            yield PluginField(listed.name, b"".join(part + b"\0" for part in parts), PluginFieldType.CHAR)
            continue
        if isinstance(given, onnx.TensorProto):
            array = read_array(given, None)
        elif all(isinstance(part, int | float) for part in parts):
            array = np.array(parts, np.float32 if parts and isinstance(parts[0], float) else np.int64)
        else:
            raise ModelError(f"attribute {listed.name!r} can't be a plugin's field, which holds numbers or text")
        fits = listed.type in NUMBER_TYPES and (
            NUMBER_TYPES[listed.type].kind == "f" or np.array_equal(array.astype(NUMBER_TYPES[listed.type]), array)
        )
        yield PluginField(
            listed.name, array, listed.type if fits else _FIELD_TYPES.get(array.dtype, PluginFieldType.UNKNOWN)
        )
