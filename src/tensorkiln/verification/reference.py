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
from tensorkiln.frontends.onnx.reader import external_tensors
from tensorkiln.frontends.onnx.tensors import read_array
from tensorkiln.verification.plugins import PLUGINS
from tensorkiln.verification.stages import run_in_stages

log = logging.getLogger(__name__)


class Reference:
    """The first runtime that can run a model. One that fails is not tried again."""

    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self._model, self._path = model, path
        self._has_plugins = any(node.op_type in PLUGINS for node in model.graph.node)
        self._runtimes = {"onnxruntime": _onnxruntime, "onnx.reference": _onnx_reference}
        self._complaints: list[str] = []

    @property
    def name(self) -> str:
        """Of the one that ran last."""
        name = next(iter(self._runtimes))
        version = importlib.import_module(name.partition(".")[0]).__version__
        return f"{name} {version}" + " and NumPy for TensorRT's plugins" * self._has_plugins

    def run(
        self, inputs: Mapping[str, Array], inner: Set[str] = frozenset(), forced: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """The outputs, with those of the `inner` tensors that the main graph makes. Raises ModelError.

        `forced` tensors take the place of the nodes that make them.
        """
        outputs = [output.name for output in self._model.graph.output]
        extra = [
            name for node in self._model.graph.node for name in node.output if name in inner and name not in outputs
        ]
        for name, runtime in list(self._runtimes.items()):
            opened = onnx.ModelProto()
            opened.CopyFrom(self._model)
            opened.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, extra))
            for node in opened.graph.node:
                if forced and node.output and node.output[0] in forced:
                    contents = onnx.numpy_helper.from_array(forced[node.output[0]])
                    node.CopyFrom(onnx.helper.make_node("Constant", [], node.output[:1], value=contents))
            try:
                arguments = opened, self._path, dict(inputs)
                results = run_in_stages(runtime, *arguments) if self._has_plugins else runtime(*arguments)
            except ModuleNotFoundError as error:
                self._complaints.append(f"{error.name} is not installed")
            except Exception as error:
                self._complaints.append(f"{name} says: {str(error).strip()[:300]}")
                log.info("%s", self._complaints[-1])
            else:
                return dict(zip(outputs + extra, map(np.asarray, results), strict=True))
            del self._runtimes[name]
        listed = "".join(f"\n  {complaint}" for complaint in self._complaints)
        raise ModelError(f"No reference can run the model on these inputs. If they are random, give real ones.{listed}")


def _onnxruntime(model: onnx.ModelProto, path: Path | None, inputs: dict[str, Array]) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if path is not None:
        folder = _follow_links(model, path)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run([output.name for output in model.graph.output], inputs)


def _follow_links(model: onnx.ModelProto, path: Path) -> str:
    """Have the model name its data's real files, within the folder that is returned.

    onnxruntime refuses a link that leaves the model's folder, as those in a model hub's cache do.
    """
    allowed = (path.parent.resolve(), path.resolve().parent)
    entries = [entry for tensor in external_tensors(model) for entry in tensor.external_data if entry.key == "location"]
    targets = [(path.parent / entry.value).resolve() for entry in entries]
    inside = {target for target in targets if any(map(target.is_relative_to, allowed))}
    folder = os.path.commonpath([target.parent for target in inside] or allowed[:1])
    for entry, target in zip(entries, targets, strict=True):
        entry.value = target.relative_to(folder).as_posix() if target in inside else ""
    return folder


def _onnx_reference(model: onnx.ModelProto, path: Path | None, inputs: dict[str, Array]) -> Any:
    from onnx.reference import ReferenceEvaluator  # It takes a second to load.

    for tensor in external_tensors(model):  # ONNX's own loader refuses links.
        tensor.raw_data = read_array(tensor, path).tobytes()
        tensor.data_location = onnx.TensorProto.DEFAULT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(model).run(None, inputs)
