"""Tight bounds on a size in which a symbol recurs, as in h * (800 / h): interval arithmetic on cells of the profile."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.ir import sizes
from tensorkiln.ir.evaluate import SIZE_FUNCTIONS
from tensorkiln.ir.sizes import Size

_MOST_CELLS = 1 << 14

_Intervals: TypeAlias = tuple[Any, Any]
"""The least and the most in each cell."""


@sizes.memoised
def tightened(size: Size) -> Size:
    """The same number in each run, but with closer bounds if its own are far too wide."""
    if not all(map(sizes.fits_64_bits, _parts(size))):
        return size
    symbols = list(sizes.symbols(size))
    edges = [_edges(own, int(_MOST_CELLS ** (1 / len(symbols)))) for own in symbols]
    ends = zip(np.ix_(*(own[:-1] for own in edges)), np.ix_(*(own[1:] - 1 for own in edges)), strict=True)
    cells: dict[Size, _Intervals] = dict(zip(symbols, ends, strict=True))

    @functools.cache
    def visit(own: Size) -> _Intervals:
        whole = sizes.low(own), sizes.high(own)
        if own in cells or isinstance(own, int | sizes.Remainder):
            return cells.get(own, whole)
        if isinstance(own, sizes.BinaryAtom):
            if isinstance(own, sizes.Quotient) and sizes.low(own.right) < 1:
                return whole
            return _at_corners(SIZE_FUNCTIONS[own.operation], visit(own.left), visit(own.right))
        multiply = functools.partial(_at_corners, np.multiply)
        terms = [functools.reduce(multiply, map(visit, (factor, *atoms))) for atoms, factor in sizes.terms(own).items()]
        return np.maximum(sum(least for least, _ in terms), whole[0]), np.minimum(
            sum(most for _, most in terms), whole[1]
        )

    least, most = int(np.min(visit(size)[0])), int(np.max(visit(size)[1]))
    return sizes.clamp(size, least, most) if 8 * (most - least) < 7 * (sizes.high(size) - sizes.low(size)) else size


def _parts(size: Size) -> Sequence[Size]:
    operations = [atom for atom in sizes.atoms(size) if isinstance(atom, sizes.BinaryAtom)]
    return [size, *(own for atom in operations for own in (atom, atom.left, atom.right))]


def _edges(symbol: sizes.Symbol, count: int) -> Any:
    """Cells grow in proportion, as it is the ratio of a cell's ends that loosens a quotient."""
    span = symbol.high + 1 - symbol.low
    start = max(symbol.low, 1)
    inner = (np.geomspace(start, start + span, count + 1)[1:-1] - start).astype(np.int64)
    return symbol.low + np.unique([0, *inner, span])


def _at_corners(function: Callable[[Any, Any], Any], left: _Intervals, right: _Intervals) -> _Intervals:
    corners = list(itertools.starmap(function, itertools.product(left, right)))
    return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
