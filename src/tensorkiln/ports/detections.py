"""Padded outputs and a count for a detector with NonMaxSuppression, so that no size depends on data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.frontends.onnx.ops_vision import select_padded
from tensorkiln.interfaces import option
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value, ordered
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.row_independence import layers_that_mix_rows
from tensorkiln.network.bounds import Bound
from tensorkiln.network.lowering import needed_layers
from tensorkiln.network.missing_bounds import lower_profiles
from tensorkiln.network.names import Names
from tensorkiln.network.network import Layer, Network, Operator, Tensor
from tensorkiln.text import first_few

COUNT = "num_detections"
_NMS = "NonMaxSuppression"


def with_padded_detections(
    network: Network, limit: int, profiles: Sequence[Mapping[str, sizes.Shape]], bounds: Mapping[str, Bound]
) -> Network:
    """The layers after suppression run on `limit` rows for each image, and the outputs' spare rows are zeroed."""
    found = [layer for layer in needed_layers(network) if layer.operator.name == _NMS]
    if len(found) != 1:
        raise BuildError(
            f"{option('max_detections')} needs one {_NMS} outside any branch or loop, but the model has {len(found)}. "
            "Export it with one, or leave the option out."
        )
    (nms,) = found
    axes, *others = (_detection_axes(network, nms, limit, shapes, bounds) for shapes in profiles)
    if any(own != axes for own in others):
        raise BuildError("The profiles differ in which outputs have a row for each detection. Build them apart.")
    count = Tensor(
        Names(own.name for own in (*(entry.tensor for entry in network.inputs), *network.outputs)).fresh(COUNT)
    )
    padded = _with_lowering(network, nms, functools.partial(_padded, limit), [nms.outputs[0], count])
    outputs = [Tensor(own.name) if own.name in axes else own for own in network.outputs]
    masks = [
        Layer(f"{old.name} (padding)", Operator("Padding", _zeroed), [old, count], [new], {"axis": axes[old.name]})
        for old, new in zip(network.outputs, outputs, strict=True)
        if new is not old
    ]
    return dataclasses.replace(padded, layers=padded.layers + masks, outputs=[*outputs, count])


def _with_lowering(
    network: Network,
    layer: Layer,
    lowering: Callable[[Layer, Sequence[Value | None]], Sequence[Value]],
    outputs: list[Tensor | None],
) -> Network:
    changed = dataclasses.replace(layer, operator=Operator(layer.operator.name, lowering), outputs=outputs)
    return dataclasses.replace(network, layers=[changed if own is layer else own for own in network.layers])


def _padded(limit: int, layer: Layer, operands: Sequence[Value | None]) -> Sequence[Value]:
    return select_padded(limit, *operands, **layer.attributes)  # type: ignore[arg-type]


def _zeroed(layer: Layer, operands: Sequence[Value | None]) -> list[Value]:
    data, count = filter(None, operands)
    row = op.cast(core.positions(data.shape, layer.attributes["axis"]), count.dtype)
    return [op.where(op.less(row, views.reshape(count, ())), data, 0)]


def _detection_axes(
    network: Network, nms: Layer, limit: int, shapes: Mapping[str, sizes.Shape], bounds: Mapping[str, Bound]
) -> dict[str, int]:
    """By output, the axis that has a row for each detection. Raises BuildError if padding could change a real row.

    The model is lowered with a stand-in for the selected rows, of any number, whose independence is then proved.
    """
    stand_ins: list[Value] = []
    before: set[Value] = set()

    def stand_in(layer: Layer, operands: Sequence[Value | None]) -> list[Value]:
        most = sizes.high(_padded(limit, layer, operands)[0].shape[0])
        scores = list(filter(None, operands))[1]
        if sizes.low(sizes.product(scores.shape[1:])) < 1:
            raise BuildError(
                f"{option('max_detections')} pads with the first box, but {nms.name!r} may get none, as its scores are "
                f"{scores}. Export the model with no filter ahead of it, as its own score threshold does that work."
            )
        rows = sizes.Symbol(next(core.scope().numbers), COUNT, 0, most, most)
        stand_ins.append(Value(primitives.Input(layer.name), (), DType.INT64, (rows, 3)))
        before.update(ordered(filter(None, operands)))
        return stand_ins[-1:]

    (graph,) = lower_profiles(_with_lowering(network, nms, stand_in, nms.outputs), [shapes], bounds)
    (selected,) = stand_ins
    rows = selected.shape[0]
    if (mixing := layers_that_mix_rows(graph, selected, before)) is not None:
        raise BuildError(
            f"{option('max_detections')} pads the rows that {nms.name!r} selects, so what follows must treat each row "
            f"alone. That is not proved at {first_few(mixing or [nms.name])}. If the model keeps only its first rows, "
            "ask for no more than those. Else cut it there (onnx.utils.extract_model), or leave the option out."
        )
    return {name: value.shape.index(rows) for name, value in graph.outputs.items() if rows in value.shape}
