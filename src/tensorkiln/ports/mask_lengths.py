"""Models that reduce a padding mask to lengths, as onnxruntime's optimised ones do, are given the mask itself."""

from __future__ import annotations

import dataclasses

from tensorkiln.interfaces import option
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import ModelGraph, Value, binding
from tensorkiln.ir.index_formulas import Formulas
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, views
from tensorkiln.ir.sizes import Shape, Size


def with_lengths_as_the_mask(graph: ModelGraph, name: str) -> ModelGraph:
    """`position < sum(mask)` becomes the mask. Exact, as a run then fails unless the padding is on the right."""
    mask, found = graph.inputs[name], list[Value]()

    def change(value: Value, _: Value) -> Value:
        if not (token := _compared_token(value, mask)):
            return value
        with core.building(*value.layers):
            found.append(views.reindex(op.equal(mask, 1), value.shape, token))
        return found[-1]

    with core.within(core.Scope()) as scope, core.building(name):
        changed = graph.transform(change)
        if not found:
            return graph
        sequence, position = mask.axes
        before = views.reindex(mask, mask.shape, (sequence, sizes.maximum(position - 1, 0)))
        advice = f"Pad on the right, or build without {option('padding_mask')}."
        message = f"The model reduces {name!r} to lengths, but a real token comes after a padded one. {advice}"
        indexing.require(op.either(op.equal(mask, 0), op.equal(before, 1)), message)
    return dataclasses.replace(changed, effects=(*changed.effects, *scope.effects))


def _compared_token(value: Value, mask: Value) -> tuple[Size, Size] | None:
    """Its sequence and position, if the value says whether that comes before the sequence's count of ones."""
    if value.function is not Function.LESS or mask.rank != 2:
        return None
    places, lengths = ((own, views.broadcast_index(own.shape, value.axes)) for own in value.operands)
    (count, row), formula = _source(*lengths), Formulas().of(*places)
    if count.primitive != primitives.Reduce(Function.ADD, (1,)) or (position := formula.size) is None or formula.reads:
        return None
    terms, index = _source(count.operands[0], mask.axes) if count.operands[0].shape == mask.shape else (count, ())
    if terms.function is Function.EQUAL and (one := terms.operands[1].array) is not None and (one == 1).all():
        terms, index = _source(terms.operands[0], views.broadcast_index(terms.operands[0].shape, index))
    is_mask = (terms, index) == (mask, mask.axes) and sizes.is_within(position, mask.shape[1])
    return (row[0], position) if is_mask else None


def _source(value: Value, index: Shape) -> tuple[Value, Shape]:
    """That element, from before any plain views, and any casts that keep every length."""
    while True:
        view = value.primitive
        if isinstance(view, primitives.Reindex) and not view.conditions and not view.lookups:
            index = sizes.reindexed(view.index, binding(value.axes, index))
        elif value.function is not Function.CAST or value.dtype.bits < 32:
            return value, index
        value = value.operands[0]
