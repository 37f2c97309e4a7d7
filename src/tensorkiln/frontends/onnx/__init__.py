"""The ONNX front end. Importing the `ops_` modules registers their operators."""

from tensorkiln.frontends.onnx import ops_elementwise, ops_layers, ops_reductions, ops_tensors
from tensorkiln.frontends.onnx.importer import import_model
from tensorkiln.frontends.onnx.reader import ModelSource, read_model

__all__ = [
    "ModelSource",
    "import_model",
    "ops_elementwise",
    "ops_layers",
    "ops_reductions",
    "ops_tensors",
    "read_model",
]
