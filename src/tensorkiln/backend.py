"""tensorkiln as an `onnx.backend.base.Backend`. The module itself serves as one: `BackendTest(tensorkiln.backend)`."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from tensorkiln.builder import build
from tensorkiln.dtypes import Array
from tensorkiln.errors import DeviceError, InputError, ModelError
from tensorkiln.frontends.onnx import import_model
from tensorkiln.network.lowering import LoweringError
from tensorkiln.runtime.cuda import driver
from tensorkiln.runtime.engine import Engine

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_MOST_ENGINES = 16


class BackendRep(base.BackendRep):
    """It builds an engine when it sees new input shapes, or new values of an input that decides a size."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = model
        self._options = options
        self._names = [entry.tensor.name for entry in import_model(model, None).inputs]
        self._deciding: set[str] = set()
        self._engines: dict[object, Engine] = {}
        self._lock = threading.Lock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by place or by name, for a list or dict of arrays, or a lone array."""
        if kwargs:
            raise InputError(f"run() takes no options, but got {', '.join(kwargs)}. Give them to prepare().")
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip(self._names, inputs, strict=True)) if len(inputs) == len(self._names) else {}
        if inputs.keys() != set(self._names):
            raise InputError(f"The model takes the inputs {', '.join(map(repr, self._names)) or 'none'}.")
        arrays = {
            name: numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)
            for name, item in inputs.items()
        }
        with self._lock:
            engine = self._engine(arrays)
        outputs = engine.run({info.name: arrays[info.name] for info in engine.inputs})
        names = [output.name for output in self._model.graph.output]
        results: tuple[Any, ...] = base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))
        return results

    def _engine(self, arrays: Mapping[str, Array]) -> Engine:
        while (key := self._key(arrays)) not in self._engines:
            fixed = onnx.ModelProto()
            fixed.CopyFrom(self._model)
            fixed.graph.initializer.extend(
                numpy_helper.from_array(arrays[name], name) for name in sorted(self._deciding)
            )
            shapes = {name: arrays[name].shape for name in self._names if name not in self._deciding}
            try:
                self._engines[key] = build(fixed, shapes=shapes, **self._options)
            except LoweringError as error:
                if not error.deciding_inputs:
                    raise
                self._deciding |= error.deciding_inputs
        self._engines[key] = self._engines.pop(key)
        if len(self._engines) > _MOST_ENGINES:
            del self._engines[next(iter(self._engines))]
        return self._engines[key]

    def _key(self, arrays: Mapping[str, Array]) -> object:
        return tuple((arrays[name].shape, name in self._deciding and arrays[name].tobytes()) for name in self._names)


class Backend(base.Backend):
    """`device` is "CPU", "CUDA" or "CUDA:N". Other keywords go to `tensorkiln.build`, with TF32 off by default."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            import_model(model, None)
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Raises ModelError if the model has an operator or a type that is not supported."""
        # ONNX's test runner passes a case's tolerances along with the model.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(model, {"device": device.lower(), "tf32": False} | options)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=False))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, ordinal = device.upper().partition(":")
        try:
            return kind == "CPU" or (kind == "CUDA" and int(ordinal or 0) in range(len(driver.cards())))
        except (DeviceError, ValueError):
            return False


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
