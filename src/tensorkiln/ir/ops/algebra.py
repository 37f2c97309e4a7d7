"""Einsum and determinants."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, linear, loops, reductions, views
from tensorkiln.ir.ops.broadcasting import broadcast_shape
from tensorkiln.ir.sizes import Shape, Size

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True)
class _Labelled:
    value: Value
    labels: tuple[str, ...]

    def arranged(self, *groups: Sequence[str]) -> Value:
        return views.transpose(self.value, [self.labels.index(label) for group in groups for label in group])

    def keeping(self, wanted: set[str]) -> _Labelled:
        """Summed over its other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        summed = views.squeeze(reductions.total(self.value, axes), axes)
        return _Labelled(summed, tuple(label for label in self.labels if label in wanted))


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """From left to right, each pair as one matmul."""
    terms, result = _parse(equation, operands)
    met = collections.defaultdict[str, list[Shape]](list)
    for term, operand in zip(terms, operands, strict=True):
        for label, extent in zip(term, operand.shape, strict=True):
            met[label].append((extent,))
    extents = {label: broadcast_shape(*own)[0] for label, own in met.items()}
    aligned = (views.align(own, [extents[label] for label in term]) for term, own in zip(terms, operands, strict=True))
    items = [_labelled(operand, term, extents) for term, operand in zip(terms, aligned, strict=True)]
    total = items.pop(0)
    while items:
        other = items.pop(0)
        total = _contract(total, other, {*result, *(label for item in items for label in item.labels)}, extents)
    total = total.keeping(set(result))
    ordered = total.arranged([label for label in result if label in total.labels])
    return views.reshape(ordered, [extents[label] for label in result])


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. The dimensions of an ellipsis get numbers, from the right."""
    match = re.fullmatch(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", equation.replace(" ", ""))
    if match is None or match[1].count(",") + 1 != len(operands):
        raise ModelError(f"{equation!r} is not an equation for {len(operands)} operands")

    def spelled(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(number) for number in range(hidden, 0, -1) if dots), *after]

    pairs = list(zip(match[1].split(","), operands, strict=True))
    hidden = [operand.rank - len(term.replace("...", "")) for term, operand in pairs]
    terms = [spelled(term, count) for (term, _), count in zip(pairs, hidden, strict=True)]
    counts = collections.Counter(label for term in terms for label in term)
    implied = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    result = spelled(implied if match[2] is None else match[2], max(hidden))
    fits = all(len(term) == operand.rank for term, operand in zip(terms, operands, strict=True))
    if not fits or len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise ModelError(f"{equation!r} does not fit the operands")
    return terms, result


def _labelled(operand: Value, term: Sequence[str], extents: dict[str, Size]) -> _Labelled:
    """With each label once, which takes diagonals, and without the dimensions of size 1."""
    labels = tuple(dict.fromkeys(label for label, extent in zip(term, operand.shape, strict=True) if extent != 1))
    shape = [extents[label] for label in labels]
    axes = dict(zip(labels, axes_of(shape), strict=True))
    index = [0 if extent == 1 else axes[label] for label, extent in zip(term, operand.shape, strict=True)]
    is_reshape = len(labels) == sum(extent != 1 for extent in operand.shape)
    return _Labelled(views.reshape(operand, shape) if is_reshape else views.reindex(operand, shape, index), labels)


def _contract(left: _Labelled, right: _Labelled, later: set[str], extents: dict[str, Size]) -> _Labelled:
    left, right = left.keeping(later | set(right.labels)), right.keeping(later | set(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in later]
    summed = [label for label in left.labels if label not in later]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def matrices(item: _Labelled, *groups: Sequence[str]) -> Value:
        joined = [sizes.product(extents[label] for label in group) for group in groups]
        return views.reshape(item.arranged(batch, *groups), [*(extents[label] for label in batch), *joined])

    combine = linear.matmul if summed else op.multiply
    product = combine(matrices(left, rows, summed), matrices(right, summed, columns))
    labels = (*batch, *rows, *columns)
    return _Labelled(views.reshape(product, [extents[label] for label in labels]), labels)


def determinant(matrices: Value) -> Value:
    """By Gaussian elimination, with the largest pivot in each column."""
    core.keep_precision()
    if matrices.rank < 2:
        raise ModelError("the input must be matrices")
    *outer, rows, columns = matrices.shape
    order = core.require_equal(rows, columns, "the matrices are {left} by {right}, not square")
    wide = op.widen(views.relabel(matrices, (*outer, order, order)))
    row = core.positions(wide.shape, -2)

    def eliminate(number: Size, carried: list[Value]) -> loops.Iteration:
        matrix, product = carried
        here = core.size_scalar(number)
        size = op.where(op.less(row, here), -1, op.absolute(views.narrow(matrix, -1, number, 1)))
        best = reductions.place_of(Function.MAXIMUM, size, -2)
        pivot_row = views.take_along(matrix, views.expand(best, (*outer, 1, order)), -2)
        pivot = views.narrow(pivot_row, -1, number, 1)
        rest = op.where(op.equal(row, best), views.narrow(matrix, -2, number, 1), matrix)
        factor = op.where(op.equal(pivot, 0), 0, op.divide(views.narrow(rest, -1, number, 1), pivot))
        signed = op.where(op.equal(best, here), pivot, op.negate(pivot))
        return loops.Iteration([op.subtract(rest, op.multiply(factor, pivot_row)), op.multiply(product, signed)])

    _, result = loops.loop(order, [wide, views.expand(core.constant(1, wide.dtype), (*outer, 1, 1))], eliminate)
    return op.cast(views.reshape(result, outer), matrices.dtype)
