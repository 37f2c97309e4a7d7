"""What mmdeploy's exports for TensorRT have in place of standard operators, around its NMS and samplers."""

from __future__ import annotations

from tensorkiln.frontends.onnx.ops_indexing import lower_gather_nd, lower_scatter_nd
from tensorkiln.frontends.onnx.ops_reductions import lower_instance_normalization
from tensorkiln.frontends.onnx.ops_vision import check_ranks
from tensorkiln.frontends.onnx.registry import lowers
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views

_DOMAIN = "mmdeploy"

lowers("TRTInstanceNormalization", domain=_DOMAIN)(lower_instance_normalization)
lowers("ScatterND", domain=_DOMAIN)(lower_scatter_nd)


@lowers("GatherTopk", domain=_DOMAIN)
def lower_gather_topk(data: Value, places: Value) -> Value:
    """Along the last axis of `places`. Those before it are batches."""
    return lower_gather_nd(data, views.unsqueeze(places, [places.rank]), batch_dims=places.rank - 1)


@lowers("GridPriorsTRT", domain=_DOMAIN)
def lower_grid_priors(anchors: Value, rows: Value, columns: Value, *, stride_h: int, stride_w: int) -> Value:
    """The anchors, moved to each cell. Of `rows` and `columns`, only the lengths matter."""
    check_ranks(anchors=(anchors, 2), rows=(rows, 1), columns=(columns, 1))
    shape = (*rows.shape, *columns.shape, anchors.shape[0])
    down, across = (
        views.broadcast_to(op.cast(op.multiply(core.positions(shape, axis), stride), anchors.dtype), shape)
        for axis, stride in enumerate((stride_h, stride_w))
    )
    moved = op.add(views.stack([across, down, across, down], 3), anchors)
    return views.reshape(moved, (shape[0] * shape[1] * shape[2], 4))
