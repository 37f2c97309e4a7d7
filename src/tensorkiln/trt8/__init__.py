"""TensorRT 8.6's Python API, over tensorkiln: `import tensorkiln.trt8 as trt`. See docs/tensorrt.md.

It is `tensorkiln.trt` with these names added or replaced. The submodules are private.
"""

import importlib
from typing import Any

from tensorkiln import trt as _newer

__version__ = "8.6.1"

_HOMES = {
    **dict.fromkeys(("BuilderFlag", "NetworkDefinitionCreationFlag", "PreviewFeature"), "enums"),
    **dict.fromkeys(("ICudaEngine", "IExecutionContext", "Runtime"), "running"),
    **dict.fromkeys(("Builder", "IBuilderConfig"), "building"),
    **dict.fromkeys(
        ("CaffeParser", "IBlobNameToTensor", "ICaffePluginFactoryV2", "shutdown_protobuf_library"), "caffe"
    ),
    "OnnxParser": "parser",
}


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def __getattr__(name: str) -> Any:
    if name == "tensorrt":
        return importlib.import_module(__name__)  # Old programs spell names so.
    if name == "__all__":
        return sorted({*_newer.__all__, *_HOMES, *_module("network").__all__})
    home = _HOMES.get(name)
    if home is None and name[:1].isupper() and name not in _newer._HOMES and name in _module("network").__all__:
        home = "network"
    is_submodule = name in ("network", *_HOMES.values())
    if home is None and (name.startswith("_") or is_submodule or not hasattr(_newer, name)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(_newer if home is None else _module(home), name))


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
