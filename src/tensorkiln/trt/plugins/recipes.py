"""Serialising a plugin into an engine, and recreating it through its creator."""

from __future__ import annotations

import base64
from typing import Any, NotRequired, TypeAlias, TypedDict

from tensorkiln.errors import PluginError
from tensorkiln.trt.plugins.fields import PluginField, PluginFieldCollection, PluginFieldType
from tensorkiln.trt.plugins.interfaces import (
    IPluginCreator,
    IPluginCreatorInterface,
    IPluginCreatorV3One,
    IPluginV2DynamicExt,
    IPluginV3,
    TensorRTPhase,
    ask,
    ask_for,
    core_of,
    runtime_of,
)
from tensorkiln.trt.plugins.registry import describe, get_plugin_registry

PythonPlugin: TypeAlias = IPluginV2DynamicExt | IPluginV3

FAMILY = "tensorrt"
"""The domain of the names of these plugins' steps."""


class PluginRecipe(TypedDict):
    """It is stored as JSON, with bytes in base 64."""

    name: str
    version: str
    namespace: str
    state: NotRequired[str]
    """What a version 2 plugin serialises."""
    fields: NotRequired[list[tuple[str, str, str]]]
    """The name, type and data of each that a version 3 plugin does."""


class PluginCall(TypedDict):
    """The attributes of a plugin step. Its last output is the workspace."""

    recipe: PluginRecipe
    tactic: int
    open_axes: list[list[int]]
    """For each output, those whose sizes the plugin finds. The step has their bounds."""
    aliases: NotRequired[list[int]]
    """For each output, the input that the plugin changes in place, or -1. It is given a copy, in the output."""


def recipe_of(plugin: PythonPlugin) -> PluginRecipe:
    if isinstance(plugin, IPluginV2DynamicExt):
        state = ask(plugin.serialize)
        return PluginRecipe(
            name=plugin.plugin_type,
            version=plugin.plugin_version,
            namespace=plugin.plugin_namespace,
            state=_encoded(state.encode() if isinstance(state, str) else state),
        )
    core, fields = core_of(plugin), ask_for(list, runtime_of(plugin).get_fields_to_serialize)
    if not all(isinstance(field, PluginField) for field in fields):
        raise PluginError(f"get_fields_to_serialize must return PluginFields, not {fields!r}")
    return PluginRecipe(
        name=core.plugin_name,
        version=core.plugin_version,
        namespace=core.plugin_namespace,
        fields=[(field.name, field.type.name, _encoded(field.data)) for field in fields],
    )


def _encoded(buffer: Any) -> str:
    try:
        return base64.b64encode(buffer).decode()
    except TypeError:
        raise PluginError(f"serialize must return bytes, not {buffer!r}") from None


def creator_for(recipe: PluginRecipe) -> IPluginCreatorInterface:
    key = (recipe["name"], recipe["version"], recipe["namespace"])
    kind = IPluginCreator if "state" in recipe else IPluginCreatorV3One
    if isinstance(creator := get_plugin_registry().get_creator(*key), kind):
        return creator
    raise PluginError(
        f"there is no {kind.__name__} for {describe(*key)}. Give one to get_plugin_registry().register_creator() "
        "first, or load its library, which must be compiled against tensorkiln's headers. On the command line, give "
        "either file with --plugins"
    )


def recreate(recipe: PluginRecipe, layer: str, phase: TensorRTPhase) -> PythonPlugin:
    creator = creator_for(recipe)
    if "state" in recipe and isinstance(creator, IPluginCreator):
        return ask_for(IPluginV2DynamicExt, creator.deserialize_plugin, layer, base64.b64decode(recipe["state"]))
    fields = PluginFieldCollection(
        PluginField(name, base64.b64decode(data), PluginFieldType[kind]) for name, kind, data in recipe["fields"]
    )
    return ask_for(IPluginV3, creator.create_plugin, layer, fields, phase)
