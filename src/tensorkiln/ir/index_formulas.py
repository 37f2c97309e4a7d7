"""The elements of integer tensors as index expressions, for indices and masks that are computed from an `arange`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import apply_to_sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value, binding, remembered
from tensorkiln.ir.ops.views import broadcast_index, replaced
from tensorkiln.ir.sizes import Axis, Shape, Size

_DEEPEST = 32
_LONGEST_FORMULA = 2000


@dataclass(frozen=True)
class Formula:
    size: Size | None
    """None if nothing is known of the element."""
    reads: frozenset[tuple[Value, Shape]] = frozenset()
    """The elements that it has a variable for, as only their range is known."""


@remembered
def _origin_and_steps(constant: Value) -> list[int] | None:
    assert constant.array is not None
    if max(int(constant.array.max()), -int(constant.array.min())) > DType.INT32.highest:
        return None
    array = constant.array.astype(np.int64, copy=False)
    found = [int(array.flat[0])]
    for axis in range(array.ndim):
        steps = np.diff(array, axis=axis)
        found.append(int(steps.flat[0]) if steps.size else 0)
        if (steps != found[-1]).any():
            return None
    return found


def _affine_element(constant: Value, index: Shape) -> Size | None:
    """With fixed shapes, positions have been folded into constants. This finds them again."""
    if (found := _origin_and_steps(constant)) is None:
        return None
    return sizes.total(step * position for step, position in zip(found, (1, *index), strict=True))


class Formulas:
    def __init__(self, constant: Callable[[Value, Shape], Size | None] = _affine_element) -> None:
        """`constant` may know a formula for a constant's element whose index is not a number."""
        self._constant = constant
        self._found: dict[tuple[Value, Shape], Formula] = {}

    def of(self, value: Value, index: Shape, depth: int = 0) -> Formula:
        if (value, index) not in self._found:
            found = Formula(None)
            if not value.dtype.is_float and 0 not in value.shape and depth < _DEEPEST:
                found = self._exact(value, index, depth + 1)
                found = self._ranged(value, index) if found.size is None else found
            self._found[value, index] = found
        return self._found[value, index]

    def _exact(self, value: Value, index: Shape, depth: int) -> Formula:
        match value.primitive:
            case primitives.Constant(array) if all(isinstance(position, int) for position in index):
                return Formula(int(array[tuple(map(sizes.low, index))]))
            case primitives.Constant():
                return Formula(self._constant(value, index))
            case primitives.SizeTensor(elements, 1) if isinstance(
                place := sizes.flatten_index(index, value.shape), int
            ):
                return Formula(elements[place])
            case primitives.Iota(size):
                return Formula(sizes.substitute(size, binding(value.axes, index)))
            case primitives.Reindex(positions, conditions=(), lookups=()):
                moved = tuple(sizes.substitute(position, binding(value.axes, index)) for position in positions)
                return self.of(value.operands[0], moved, depth)
            case primitives.Concat() if part := part_at(value, index):
                return self.of(*part, depth)
            case primitives.CheckIndex():
                return self.of(value.operands[0], index, depth)
            case primitives.Elementwise(function):
                parts = [self.of(operand, broadcast_index(operand.shape, index), depth) for operand in value.operands]
                ratios = [(part.size, 1) for part in parts if part.size is not None]
                if len(ratios) == len(parts) and (found := apply_to_sizes(function, value.dtype, ratios)):
                    fits = value.dtype.lowest <= sizes.low(found[0]) and sizes.high(found[0]) <= value.dtype.highest
                    if fits and len(sizes.fingerprint(found[0])) <= _LONGEST_FORMULA:
                        return Formula(found[0], frozenset().union(*(part.reads for part in parts)))
        return Formula(None)

    def _ranged(self, value: Value, index: Shape) -> Formula:
        if (limit := _limit(value, 0)) is None:
            return Formula(None)
        return Formula(Axis(f"element{len(self._found)}", limit), frozenset({(value, index)}))


def known_lookups(lookups: Sequence[Axis], positions: Sequence[Value], axes: Shape) -> dict[sizes.Atom, Size] | None:
    """A gather's or a scatter's positions as linear expressions of `axes`, if they all are such and stay in range."""
    formulas, known = Formulas(), dict[sizes.Atom, Size]()
    if len(positions) != len(lookups):
        return None
    for axis, own in zip(lookups, positions, strict=True):
        formula = formulas.of(own, broadcast_index(own.shape, axes))
        if formula.size is None or formula.reads or not sizes.is_within(formula.size, axis.extent):
            return None
        if any(isinstance(atom, sizes.BinaryAtom) and atom.variables for atom in sizes.atoms(formula.size)):
            return None
        known[axis] = formula.size
    return known


def part_at(value: Value, index: Shape) -> tuple[Value, Shape] | None:
    """If it is a concatenation and the index stays inside one of its parts, that part and the index there."""
    if isinstance(value.primitive, primitives.Concat):
        axis = value.primitive.axis
        position = index[axis]
        for part in value.operands:
            if sizes.is_within(position, part.shape[axis]):
                return part, replaced(index, axis, position)
            position -= part.shape[axis]
    return None


def _limit(value: Value, depth: int) -> Size | None:
    """A size that every element is below, if none is negative. For an ArgMax, it is the extent of its axis."""
    if value.dtype.is_float or depth > _DEEPEST // 4:
        return None
    sources = value.operands
    match value.primitive:
        case primitives.Constant(array) if array.size and np.min(array) >= 0:
            return int(np.max(array)) + 1
        case primitives.SizeTensor((element,), 1) if sizes.is_nonnegative(element):
            return element + 1
        case primitives.Iota(Axis(extent=extent)):
            return extent
        case primitives.Elementwise(Function.WHERE):
            sources = sources[1:]
        case primitives.Elementwise(Function.CAST) | primitives.Reindex(conditions=(), lookups=()):
            pass
        case primitives.Reduce(Function.MINIMUM | Function.MAXIMUM) if sizes.low(sizes.product(sources[0].shape)) > 0:
            pass
        case _:
            return None
    limit: Size = 1
    for source in sources:
        if (own := _limit(source, depth + 1)) is None:
            return None
        limit = sizes.maximum(limit, own)
    return limit if sizes.high(limit) - 1 <= value.dtype.highest else None
