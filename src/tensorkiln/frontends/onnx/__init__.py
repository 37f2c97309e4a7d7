"""The ONNX front end. Importing the `ops_` modules registers their operators."""

from tensorkiln.frontends.onnx import (
    contrib,
    ops_attention,
    ops_control,
    ops_elementwise,
    ops_indexing,
    ops_linear,
    ops_plugins,
    ops_pools,
    ops_quantised,
    ops_random,
    ops_recurrent,
    ops_reductions,
    ops_resize,
    ops_sequences,
    ops_signal,
    ops_superseded,
    ops_tensors,
    ops_vision,
)
from tensorkiln.frontends.onnx.importer import import_model
from tensorkiln.frontends.onnx.reader import ModelSource, read_model

__all__ = [
    "ModelSource",
    "contrib",
    "import_model",
    "ops_attention",
    "ops_control",
    "ops_elementwise",
    "ops_indexing",
    "ops_linear",
    "ops_plugins",
    "ops_pools",
    "ops_quantised",
    "ops_random",
    "ops_recurrent",
    "ops_reductions",
    "ops_resize",
    "ops_sequences",
    "ops_signal",
    "ops_superseded",
    "ops_tensors",
    "ops_vision",
    "read_model",
]
