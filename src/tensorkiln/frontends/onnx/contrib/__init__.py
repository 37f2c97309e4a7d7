"""onnxruntime's contrib operators, which its optimisers and quantisers write, mostly in the domain com.microsoft.

Each lowers to the primitives of the nodes that it replaced, so the passes fuse it as they would those.
"""

from tensorkiln.frontends.onnx.contrib import (
    attention,
    block_quantised,
    fused,
    group_query_attention,
    normalisations,
    quantised,
)

__all__ = ["attention", "block_quantised", "fused", "group_query_attention", "normalisations", "quantised"]
