"""Input dimensions that have different names, or none, but that the model's guards make equal.

Each has its own symbol, and mostly that costs nothing: a view respells one where they meet. But such a view between
attention's two matmuls has the scores stored, and a Reshape's -1 does not cancel, so it is planned for too much memory.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Guard, ModelGraph, Value
from tensorkiln.ir.ops import views
from tensorkiln.ir.sizes import Shape, Symbol


def equalities(graph: ModelGraph) -> list[Guard]:
    """Its guards that one input dimension is another. State keeps its own symbols, so that it is changed in place."""
    state = [own for own in graph.inputs.values() if isinstance(own.primitive, primitives.StateInput)]
    free = {size for own in graph.inputs.values() for size in own.shape if isinstance(size, Symbol)}
    free -= {size for own in state for size in own.shape}
    return [
        own for own in graph.guards if own.relation == "==" and own.holds_typically and {own.left, own.right} <= free
    ]


def representatives(guards: list[Guard]) -> dict[Symbol, Symbol]:
    """For each of their symbols, the one with the least max among those that are equal to it."""
    classes: dict[Symbol, set[Symbol]] = {}
    for guard in guards:
        members = {member for own in sizes.symbols(guard.left, guard.right) for member in classes.get(own, {own})}
        classes |= dict.fromkeys(members, members)
    return {symbol: min(members, key=lambda own: (own.high, own.number)) for symbol, members in classes.items()}


def respelled(shape: Shape, same: Mapping[Symbol, Symbol]) -> Shape:
    return tuple(sizes.with_symbols(size, same) for size in shape)


def would_gain(graph: ModelGraph, same: Mapping[Symbol, Symbol]) -> bool:
    return any(_respells_scores(value, same) or _has_needless_division(value, same) for value in graph.values())


def _respells_scores(value: Value, same: Mapping[Symbol, Symbol]) -> bool:
    if not isinstance(value.primitive, primitives.Reindex):
        return False
    matrix = (source := value.operands[0]).shape[-2:]
    if matrix == value.shape[-2:] or respelled(matrix, same) != respelled(value.shape[-2:], same):
        return False
    while isinstance(source.primitive, primitives.Reindex) and source.operands[0].shape[-2:] == matrix:
        source = source.operands[0]
    return views.is_scores(source)


def _has_needless_division(value: Value, same: Mapping[Symbol, Symbol]) -> bool:
    quotients = (atom for size in value.shape for atom in sizes.atoms(size) if isinstance(atom, sizes.Quotient))
    return any(
        isinstance(own.right, sizes.Expr) and sizes.divide_exactly(*respelled((own.left, own.right), same)) is not None
        for own in quotients
    )
