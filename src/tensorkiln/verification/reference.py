"""The right answers, from onnxruntime or `onnx.reference`."""

from __future__ import annotations

import importlib
import logging
import os
import warnings
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError

log = logging.getLogger(__name__)


def run_reference(
    model: onnx.ModelProto, path: Path | None, inputs: Mapping[str, Array], inner: Set[str]
) -> tuple[str, dict[str, Array]]:
    """The reference's name; and the outputs, with those of the `inner` tensors that the main graph makes."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    outputs = {output.name for output in model.graph.output}
    extra = [name for node in model.graph.node for name in node.output if name in inner and name not in outputs]
    opened.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, extra))
    complaints: list[str] = []
    for run in (_onnxruntime, _onnx_reference):
        try:
            name, results = run(opened, path, dict(inputs))
        except ModuleNotFoundError as error:
            complaints.append(f"{error.name} is not installed")
        except Exception as error:
            complaints.append(f"{run.__name__.lstrip('_').replace('_', '.')} says: {str(error).strip()[:300]}")
            log.info("%s", complaints[-1])
        else:
            return name, {
                output.name: np.asarray(item) for output, item in zip(opened.graph.output, results, strict=True)
            }
    listed = "".join(f"\n  {complaint}" for complaint in complaints)
    raise ModelError(f"No reference can run the model on these inputs. If they are random, give real ones.{listed}")


def _onnxruntime(model: onnx.ModelProto, path: Path | None, inputs: dict[str, Array]) -> tuple[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if path is not None:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent.resolve())
        )
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return f"onnxruntime {onnxruntime.__version__}", session.run([output.name for output in model.graph.output], inputs)


def _onnx_reference(model: onnx.ModelProto, path: Path | None, inputs: dict[str, Array]) -> tuple[str, Any]:
    from onnx.reference import ReferenceEvaluator  # It takes a second to load.

    if path is not None:
        onnx.load_external_data_for_model(model, str(path.parent))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return f"onnx.reference {onnx.__version__}", ReferenceEvaluator(model).run(None, inputs)
