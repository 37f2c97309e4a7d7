"""The ONNX parser."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import onnx

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import composites, custom, read_model, registry
from tensorkiln.interfaces import Interface, using
from tensorkiln.runtime.plugins import registrations, split_name
from tensorkiln.text import first_few
from tensorkiln.trt.devices import NO_DLA
from tensorkiln.trt.enums import Enum, mask_of
from tensorkiln.trt.error_policy import expect, pick
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.network.core import NetworkCore
from tensorkiln.trt.network.handles import ILayer, ITensor
from tensorkiln.trt.parser.errors import ErrorCode, ParserError, ParserErrors
from tensorkiln.trt.parser.translation import Translation
from tensorkiln.trt.plugins.registry import get_plugin_registry
from tensorkiln.trt.values import NEAREST_TYPES


class OnnxParserFlag(Enum):
    NATIVE_INSTANCENORM = 0
    ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA = 1
    REPORT_CAPABILITY_DLA = 2
    ENABLE_PLUGIN_OVERRIDE = 3
    ADJUST_FOR_DLA = 4


class OnnxParser(ParserErrors):
    _OUTER_TYPES: ClassVar[Mapping[DType, DType]] = NEAREST_TYPES

    def __init__(self, network: NetworkCore, logger: ILogger) -> None:
        super().__init__(logger)
        self._network = expect(network, NetworkCore, "The network")
        self._subgraphs: list[tuple[list[int], bool]] = []
        self._layers: dict[str, ILayer] = {}
        self.flags = mask_of([OnnxParserFlag.NATIVE_INSTANCENORM])

    def set_flag(self, flag: OnnxParserFlag) -> None:
        self.flags |= mask_of([expect(flag, OnnxParserFlag, "A flag")])

    def clear_flag(self, flag: OnnxParserFlag) -> None:
        self.flags &= ~mask_of([expect(flag, OnnxParserFlag, "A flag")])

    def get_flag(self, flag: OnnxParserFlag) -> bool:
        return bool(self.flags & mask_of([expect(flag, OnnxParserFlag, "A flag")]))

    def parse(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        """`model` is its bytes. Weights in other files are found beside `path`."""
        return self._parse(model if isinstance(model, bytes) else memoryview(model), path)

    parse_with_weight_descriptors = parse

    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._parse(os.fsdecode(model), model)

    def supports_model_v2(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        """It is parsed, into the network."""
        return self.parse(model, path)

    def supports_model(
        self, model: Any, path: str | os.PathLike[str] | None = None
    ) -> tuple[bool, list[tuple[list[int], bool]]]:
        """With each run of supported nodes, and whether that is the whole model."""
        return self.parse(model, path), list(self._subgraphs)

    @property
    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_subgraph_nodes(self, index: int) -> list[int]:
        return list(pick(self._subgraphs, index, "subgraph")[0])

    def is_subgraph_supported(self, index: int) -> bool:
        return pick(self._subgraphs, index, "subgraph")[1]

    def supports_operator(self, op_name: str) -> bool:
        """Whether some nodes of this type can be parsed."""
        own = (*custom.formulas, *map(split_name, registrations))
        newest = onnx.defs.onnx_opset_version()
        return (
            op_name in registry.op_types()
            or composites.is_composite(composites.schema_of(onnx.NodeProto(op_type=op_name), newest))
            or any(op_type == op_name for _, op_type in own)
            or any(creator.name == op_name for creator in get_plugin_registry().all_creators)
        )

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        """Of the layer that the node of that name has become."""
        layer = self._layers.get(name)
        return layer.get_output(i) if layer and 0 <= i < layer.num_outputs else None

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def _parse(self, source: str | bytes | memoryview, path: str | os.PathLike[str] | None) -> bool:
        self._warn_of_flags()
        self._subgraphs = []
        try:
            model, _ = read_model(source)
        except ModelError as error:
            return self._report([ParserError(ErrorCode.MODEL_DESERIALIZE_FAILED, str(error))])
        if self._network.has_implicit_batch_dimension:
            advice = "An ONNX model needs a network that is created with NetworkDefinitionCreationFlag.EXPLICIT_BATCH."
            return self._report([ParserError(ErrorCode.INVALID_VALUE, advice)])
        translation = Translation(model, Path(path) if path else None, self._network, self._OUTER_TYPES)
        try:
            with using(Interface.TENSORRT):
                translation.run()
        except ModelError as error:
            return self._report([*translation.errors, ParserError(ErrorCode.INVALID_GRAPH, str(error))])
        kept = source if isinstance(source, str) else bytes(source)
        self._network._graph.parsed = kept, Path(path) if path else None
        for warning in translation.warnings:
            self._warn(warning)
        self._layers |= translation.layers
        failed = {error.node() for error in translation.errors}
        runs = itertools.groupby(range(len(model.graph.node)), failed.__contains__)
        self._subgraphs = [(list(places), not failed) for has_failed, places in runs if not has_failed]
        return self._report(translation.errors)

    def _warn_of_flags(self) -> None:
        if not self.get_flag(OnnxParserFlag.NATIVE_INSTANCENORM):
            self._warn("Clearing OnnxParserFlag.NATIVE_INSTANCENORM has no effect: the plugin is the same code.")
        if self.get_flag(OnnxParserFlag.ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA):
            self._warn(
                "OnnxParserFlag.ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA has no effect: both are always taken."
            )
        for flag in (OnnxParserFlag.REPORT_CAPABILITY_DLA, OnnxParserFlag.ADJUST_FOR_DLA):
            if self.get_flag(flag):
                self._warn(f"{flag} has no effect, as {NO_DLA}.")
        if self.get_flag(OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE):
            self._warn(f"{OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE} has no effect: a standard operator is never a plugin.")

    def _report(self, errors: list[ParserError]) -> bool:
        """Each error is kept, but those that differ only in their node are logged as one."""
        alike: dict[tuple[str, str], list[ParserError]] = {}
        for error in errors:
            alike.setdefault((error.node_operator(), error.desc()), []).append(error)
        for (operator, _), group in alike.items():
            names = first_few([error.node_name() or str(error.node()) for error in group])
            self._complain("parse", f"{group[0]}" + f" ({len(group)} x {operator}: {names})" * (len(group) > 1))
        self._errors += errors
        return not errors
