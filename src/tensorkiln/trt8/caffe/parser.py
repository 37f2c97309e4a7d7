"""The Caffe parser's API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln import files
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.trt.enums import Severity
from tensorkiln.trt.error_policy import Scoped, expect
from tensorkiln.trt.logger import ILogger, Logger, tell
from tensorkiln.trt.network import INetworkDefinition, ITensor
from tensorkiln.trt.values import DataType, Weights
from tensorkiln.trt8.caffe import reader
from tensorkiln.trt8.caffe.translation import Translation


class IBlobNameToTensor:
    def __init__(self, tensors: Mapping[str, ITensor]) -> None:
        self._tensors = tensors

    def find(self, name: str) -> ITensor | None:
        return self._tensors.get(name)


class ICaffePluginFactoryV2:
    """It is asked about every layer but the inputs, by the layer's name."""

    def is_plugin_v2(self, layer_name: str) -> bool:
        raise NotImplementedError

    def create_plugin(self, layer_name: str, weights: Sequence[Weights]) -> Any:
        raise NotImplementedError


class CaffeParser(Scoped):
    """It logs to the network's logger."""

    def __init__(self) -> None:
        self.plugin_factory_v2: ICaffePluginFactoryV2 | None = None
        self.plugin_namespace = ""
        self.protobuf_buffer_size = 0
        self.error_recorder: Any = None
        self._logger: ILogger = Logger()

    def parse(
        self, deploy: files.PathLike, model: files.PathLike | None, network: INetworkDefinition, dtype: DataType
    ) -> IBlobNameToTensor | None:
        """Without a `model`, the weights are random. `dtype` is that of convolutions' and inner products' weights."""
        return self._parse(deploy, model or None, network, dtype)

    def parse_buffer(
        self, deploy_buffer: Any, model_buffer: Any, network: INetworkDefinition, dtype: DataType
    ) -> IBlobNameToTensor | None:
        model = None if model_buffer is None else memoryview(model_buffer)
        return self._parse(memoryview(deploy_buffer), model, network, dtype)

    def parse_binary_proto(self, filename: files.PathLike) -> Array | None:
        """The numbers of a blob, such as a mean image, flat."""
        try:
            return reader.read_blob(filename)
        except ModelError as error:
            tell(self._logger, Severity.ERROR, f"CaffeParser.parse_binary_proto: {error}")
            return None

    def _parse(
        self, deploy: reader.Source, model: reader.Source | None, network: INetworkDefinition, dtype: DataType
    ) -> IBlobNameToTensor | None:
        self._logger = expect(network, INetworkDefinition, "The network")._logger
        try:
            layers = reader.read_deploy(deploy)
            weights = None if model is None else reader.read_weights(model)
            translation = Translation(network, weights, expect(dtype, DataType, "The type"), self._plugin_for)
            translation.run(layers)
        except ModelError as error:
            tell(self._logger, Severity.ERROR, f"CaffeParser.parse: {error}")
            return None
        if model is None:
            tell(self._logger, Severity.WARNING, "No caffemodel is given, so the weights are random.")
        return IBlobNameToTensor({name: blob.tensor for name, blob in translation.blobs.items()})

    def _plugin_for(self, name: str, weights: Sequence[Array]) -> Any:
        if self.plugin_factory_v2 is None or not self.plugin_factory_v2.is_plugin_v2(name):
            return None
        if (plugin := self.plugin_factory_v2.create_plugin(name, list(map(Weights, weights)))) is None:
            raise ModelError("the plugin factory claims it, but made no plugin")
        return plugin


def shutdown_protobuf_library() -> None:
    """There is nothing to free."""
