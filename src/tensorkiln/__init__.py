"""tensorkiln turns a trained network into a fused, tuned engine for an NVIDIA GPU or the CPU.

The names in `__all__` are the public interface; every submodule is private.
"""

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
    ShapeError,
)
from tensorkiln.runtime.context import Context
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.engine import Engine, TensorInfo, load

if TYPE_CHECKING:
    from tensorkiln.builder import build

__all__ = [
    "BuildError",
    "Context",
    "DeviceArray",
    "DeviceError",
    "Engine",
    "EngineError",
    "Error",
    "InputError",
    "ModelError",
    "OutOfMemoryError",
    "ShapeError",
    "TensorInfo",
    "__version__",
    "build",
    "load",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Load the compiler on first use, so that running an engine needs only NumPy."""
        if name != "build":
            raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
        try:
            from tensorkiln.builder import build
        except ModuleNotFoundError as error:
            raise BuildError(
                f"Building needs the package {error.name}, which is not installed. "
                "Install tensorkiln with its dependencies."
            ) from None
        return build

    def __dir__() -> list[str]:
        return __all__
