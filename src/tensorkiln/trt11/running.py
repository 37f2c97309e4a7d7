"""The engine and runtime of TensorRT 11."""

from __future__ import annotations

from tensorkiln.trt.error_policy import absent
from tensorkiln.trt.running import engine, runtime
from tensorkiln.trt11.enums import DROPPED_SOURCES

REMOVED = absent("TensorRT 11 has no such attribute. Use tensorkiln.trt, which is version 10.")


class ICudaEngine(engine.ICudaEngine):
    create_execution_context_without_device_memory = weight_streaming_budget = REMOVED
    device_memory_size = get_device_memory_size_for_profile = REMOVED

    @property
    def tactic_sources(self) -> int:
        return super().tactic_sources >> DROPPED_SOURCES


class Runtime(runtime.Runtime):
    _ENGINE = ICudaEngine
