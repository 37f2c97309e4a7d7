"""TensorRT's layers, over the same builders and lowerings as ONNX's operators. Importing a module registers its own.

Keywords are named as the layers' attributes are, with an enumeration's member given by its name. Under
`implicit_batch`, every tensor has a first dimension that the attributes leave out: the batch, or 1 for a constant.
"""

from tensorkiln.trt.network.lowering import (
    control,
    detection,
    elementwise,
    indexing,
    linear,
    quantised,
    recurrent,
    reductions,
    tensors,
    transformer,
)

__all__ = [
    "control",
    "detection",
    "elementwise",
    "indexing",
    "linear",
    "quantised",
    "recurrent",
    "reductions",
    "tensors",
    "transformer",
]
