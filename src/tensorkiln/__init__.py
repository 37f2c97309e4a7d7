"""tensorkiln turns a trained network into a fused, tuned engine for an NVIDIA GPU or the CPU.

The names in `__all__` are the public interface; so are those of `tensorkiln.ops`, `tensorkiln.backend`,
`tensorkiln.trt`, `tensorkiln.trt8` and `tensorkiln.trt11`. Every other submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln._version import __version__
from tensorkiln.errors import (
    BuildError,
    DeviceError,
    EngineError,
    Error,
    InputError,
    ModelError,
    OutOfMemoryError,
    PluginError,
    ShapeError,
)

if TYPE_CHECKING:
    from tensorkiln.builder import build
    from tensorkiln.generation.generate import generate
    from tensorkiln.model_report import inspect
    from tensorkiln.ops import register_op
    from tensorkiln.runtime.context import Context
    from tensorkiln.runtime.cuda.array import DeviceArray
    from tensorkiln.runtime.engine import Engine, TensorInfo, load
    from tensorkiln.runtime.pending import PendingRun
    from tensorkiln.runtime.plugins import register_plugin
    from tensorkiln.runtime.tensors import TensorView
    from tensorkiln.selector import KernelInfo, OperandInfo, Selector, TacticInfo
    from tensorkiln.verification import Finding, Verification, verify

__all__ = [
    "BuildError",
    "Context",
    "DeviceArray",
    "DeviceError",
    "Engine",
    "EngineError",
    "Error",
    "Finding",
    "InputError",
    "KernelInfo",
    "ModelError",
    "OperandInfo",
    "OutOfMemoryError",
    "PendingRun",
    "PluginError",
    "Selector",
    "ShapeError",
    "TacticInfo",
    "TensorInfo",
    "TensorView",
    "Verification",
    "__version__",
    "build",
    "generate",
    "inspect",
    "load",
    "register_op",
    "register_plugin",
    "verify",
]

_LAZY = {
    "build": "builder",
    "generate": "generation.generate",
    "inspect": "model_report",
    "register_op": "ops",
    "Context": "runtime.context",
    "DeviceArray": "runtime.cuda.array",
    **dict.fromkeys(("Engine", "TensorInfo", "load"), "runtime.engine"),
    "PendingRun": "runtime.pending",
    "register_plugin": "runtime.plugins",
    "TensorView": "runtime.tensors",
    **dict.fromkeys(("KernelInfo", "OperandInfo", "Selector", "TacticInfo"), "selector"),
    **dict.fromkeys(("Finding", "Verification", "verify"), "verification"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Load each part on first use, so that running an engine needs only NumPy, and compiling not even that."""
        if name not in _LAZY and name not in ("ops", "backend"):
            raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
        try:
            module = importlib.import_module(f"tensorkiln.{_LAZY.get(name, name)}")
        except ModuleNotFoundError as error:
            raise BuildError(
                f"Building needs the package {error.name}, which is not installed. "
                "Install tensorkiln with its dependencies."
            ) from None
        return getattr(module, name) if name in _LAZY else module

    def __dir__() -> list[str]:
        return __all__
