"""OnnxParserRefitter, which gives a refitter the weights of an ONNX model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx

from tensorkiln.errors import Error, ModelError
from tensorkiln.frontends.onnx import read_model
from tensorkiln.frontends.onnx.tensors import read_array
from tensorkiln.text import first_few
from tensorkiln.trt.error_policy import expect
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.parser.errors import ErrorCode, ParserError, ParserErrors
from tensorkiln.trt.refitter import Refitter


class OnnxParserRefitter(ParserErrors):
    """The engine changes only at the refitter's `refit_cuda_engine`."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = expect(refitter, Refitter, "The refitter")

    def refit_from_bytes(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        """Weights in other files are found beside `path`."""
        return self._refit(model if isinstance(model, bytes) else memoryview(model), path)

    def refit_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._refit(os.fsdecode(model), model)

    def _refit(self, source: str | bytes | memoryview, path: str | os.PathLike[str] | None) -> bool:
        try:
            self._give(_tensors(read_model(source)[0].graph), Path(path) if path else None)
        except Error as error:
            self._errors.append(ParserError(ErrorCode.REFIT_FAILED, str(error)))
            self._complain("refit", error)
            return False
        return True

    def _give(self, tensors: dict[str, onnx.TensorProto], path: Path | None) -> None:
        refitter = self._refitter
        wanted = refitter.get_all_weights()
        if absent := [name for name in wanted if name not in tensors]:
            if len(absent) == len(wanted):
                raise ModelError("The model has none of the engine's weights. Give the one that it was built from.")
            self._warn(f"The model lacks these weights, so the engine keeps its own: {first_few(absent)}.")
        for name in filter(tensors.__contains__, wanted):
            array, slots = read_array(tensors[name], path), refitter._named(name)
            kept = refitter._blueprint.weights[slots[0]].dtype
            refitter._set(slots, repr(name), array.astype(kept, copy=False) if array.dtype.kind == kept.kind else array)


def _tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    held = {node.output[0]: own.t for node in constants for own in node.attribute if own.name == "value"}
    return held | {tensor.name: tensor for tensor in graph.initializer}
