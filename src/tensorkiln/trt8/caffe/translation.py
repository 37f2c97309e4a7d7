"""Adding a Caffe model to a network, layer by layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.text import first_few
from tensorkiln.trt.network import INetworkDefinition, layers, plugin_layers
from tensorkiln.trt.values import DataType, Dims
from tensorkiln.trt8.caffe import detection, standard  # noqa: F401  They fill RULES.
from tensorkiln.trt8.caffe.reader import Deploy, Layer
from tensorkiln.trt8.caffe.site import RULES, Blob, Site

_DEPLOY = "Give the deploy file, which has an Input layer in place of data layers"


class Translation:
    """`weights` are made up if they are None. `plugin_for` gives a layer's plugin, if it is to be one."""

    def __init__(
        self,
        network: INetworkDefinition,
        weights: Mapping[str, Sequence[Array]] | None,
        weights_type: DataType = DataType.FLOAT,
        plugin_for: Callable[[str, Sequence[Array]], Any] = lambda _name, _weights: None,
    ) -> None:
        self._network, self._weights, self._plugin_for = network, weights, plugin_for
        self._weights_type = np.float16 if weights_type is DataType.HALF else np.float32
        self._batch = 1
        self.blobs: dict[str, Blob] = {}
        self.unread: dict[str, None] = {}
        """The blobs that no later layer reads, in order, which are the outputs in Caffe."""

    def run(self, deploy: Deploy) -> None:
        """Raises ModelError."""
        for name, shape in deploy.inputs:
            self._add_input(name, shape)
        for layer in deploy.layers:
            try:
                self._add_layer(layer)
            except (ModelError, ValueError) as error:
                raise ModelError(f"Layer {layer.message.name!r} ({layer.type}): {str(error).rstrip('.')}.") from None
        for name, blob in self.blobs.items():
            blob.tensor.name = name

    def _add_input(self, name: str, shape: Sequence[int]) -> None:
        """As in TensorRT, an explicit batch is 1 until the program changes it."""
        is_implicit = self._network.has_implicit_batch_dimension
        if not 0 < len(shape) <= Dims.MAX_DIMS or min(shape) < 1:
            raise ModelError(f"The input {name!r} needs 1 to {Dims.MAX_DIMS} positive sizes, not {list(shape)}.")
        tensor = self._network.add_input(name, DataType.FLOAT, (1, *shape[1:])[is_implicit:])
        if tensor is None:
            raise ModelError(f"The input {name!r} can't be added.")
        self._batch = self._batch if self.blobs else shape[0]
        self.blobs[name] = Blob(tensor, len(shape), -is_implicit)

    def _add_layer(self, layer: Layer) -> None:
        message, name = layer.message, layer.message.name
        if layer.type == "Input":
            shapes = list(message.input_param.shape)
            if len(shapes) not in (1, len(message.top)):
                raise ModelError("its input_param needs a shape, or one for each top")
            for place, top in enumerate(message.top):
                self._add_input(top, shapes[place % len(shapes)].dim)
            return
        if absent := [bottom for bottom in message.bottom if bottom not in self.blobs]:
            advice = f"There are {first_few(list(self.blobs))}" if self.blobs else _DEPLOY
            raise ModelError(f"no earlier layer makes its bottom {absent[0]!r}. {advice}")
        bottoms = [self.blobs[bottom] for bottom in message.bottom]
        stored = None if self._weights is None else list(self._weights.get(name, ()))
        site = Site(self._network, name, bottoms, len(message.top), stored, self._weights_type, self._batch)
        plugin = self._plugin_for(name, stored or [])
        tops = _translate(site, layer) if plugin is None else _add_plugin(site, plugin)
        if len(tops) != len(message.top):
            raise ModelError(f"it has {len(message.top)} tops, but makes {len(tops)}")
        for bottom in message.bottom:
            self.unread.pop(bottom, None)
        for top, blob in zip(message.top, tops, strict=True):
            # A tensor has one name, so a blob that only stands for another needs its own.
            is_alias = blob in bottoms and self.blobs.get(top) != blob
            self.blobs[top], self.unread[top] = site.add(layers.IIdentityLayer, blob) if is_alias else blob, None
        _name(site)


def _translate(site: Site, layer: Layer) -> Sequence[Blob]:
    if layer.type == "NONE":
        raise ModelError("it has no type, as in Caffe's oldest format. Convert it with upgrade_net_proto_text")
    if (rule := RULES.get(layer.type)) is None:
        advice = "Replace it, or have the parser's plugin factory make it" if site.bottoms else _DEPLOY
        raise ModelError(f"this type is not supported. {advice}")
    # Caffe does not look at the parameters of other types, if it knows them.
    for path in layer.unknown:
        if "." not in path or path.partition(".")[0] in (*rule.parameters, "include", "exclude"):
            raise ModelError(f"the field {path} is not supported. If it changes no result, remove it")
    arguments = (site, *(getattr(layer.message, name) for name in rule.parameters), *site.bottoms)
    if not site.bottoms or not _accepts(rule.translate, arguments):
        raise ModelError(f"it can't have {len(site.bottoms)} bottoms")
    tops = rule.translate(*arguments)
    if site.stored:
        raise ModelError("the caffemodel has more weights for it than it takes. Check its bias_term")
    return [tops] if isinstance(tops, Blob) else tops


def _accepts(function: Callable[..., object], arguments: Sequence[object]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def _add_plugin(site: Site, plugin: Any) -> list[Blob]:
    layer = plugin_layers.add_plugin_v2(site.network, [blob.tensor for blob in site.bottoms], plugin)
    start = -site.network.has_implicit_batch_dimension
    return [Blob(tensor, len(tensor.shape) - start, start) for tensor in site.outputs(layer)]


def _name(site: Site) -> None:
    """The last layer that does more than reshape gets Caffe's name, for refits and precisions to find it by."""
    ranked = sorted(site.added, key=lambda layer: not isinstance(layer, layers.IShuffleLayer))
    for place, layer in enumerate(reversed(ranked)):
        layer.name = f"{site.name}/{place}" if place else site.name or layer.name
