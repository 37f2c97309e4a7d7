"""onnxruntime's static quantiser as its manual advises for x86: Q/DQ, unsigned data, and weights by channel."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from onnxruntime import quantization

from catalogue import Tensors

# The first with a scale for each channel.
LEAST_OPSET = 13


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Tensors]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Tensors | None:
        return next(self._batches, None)


def quantise(path: Path, batches: Sequence[Tensors], folder: Path, *, products_only: bool = False) -> Path:
    logging.getLogger().setLevel(logging.ERROR)
    model, prepared, result = onnx.load(path), folder / "prepared.onnx", folder / "quantised.onnx"
    if model.opset_import[0].version < LEAST_OPSET:
        model = onnx.version_converter.convert_version(model, LEAST_OPSET)
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [item for item in model.graph.input if item.name not in weights]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
        model.ir_version = max(model.ir_version, 7)
        onnx.save(model, path := folder / "converted.onnx")

    def attempt(*, optimised: bool) -> None:
        quantization.quant_pre_process(path, prepared, skip_optimization=not optimised, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            result,
            Reader(batches),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["Conv", "Gemm", "MatMul"] if products_only else None,
        )

    try:
        attempt(optimised=True)
    except ValueError:
        attempt(optimised=False)  # Its optimiser can make a Gemm whose bias its quantiser then fails on.
    return result
