"""TensorRT 11's Python API, over tensorkiln: `import tensorkiln.trt11 as trt`. See docs/tensorrt.md.

It is `tensorkiln.trt` with these names replaced or removed. The submodules are private.
"""

import importlib
from typing import Any

from tensorkiln import trt as _older

__version__ = "11.1.0"

_HOMES = {
    **dict.fromkeys(("BuilderFlag", "NetworkDefinitionCreationFlag", "PreviewFeature", "TacticSource"), "enums"),
    **dict.fromkeys(("ICudaEngine", "Runtime"), "running"),
    **dict.fromkeys(("Builder", "IBuilderConfig", "INetworkDefinition"), "building"),
}
_REMOVED = {
    *_older._NAMES["building.calibrators"].split(),
    *_older._NAMES["building.algorithms"].split(),
    *("CalibrationAlgoType", "IStreamReader", "QuantizationFlag"),
}


def __getattr__(name: str) -> Any:
    if name == "tensorrt":
        return importlib.import_module(__name__)  # Old programs spell names so.
    if name == "__all__":
        return sorted(set(_older.__all__) - _REMOVED)
    if name in _REMOVED:
        raise AttributeError(f"TensorRT 11 has no {name}. Use tensorkiln.trt, which is version 10.")
    if name in _HOMES:
        return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name))
    if name.startswith("_") or name in _HOMES.values() or not hasattr(_older, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(_older, name))


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
