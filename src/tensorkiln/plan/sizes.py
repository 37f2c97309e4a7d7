"""Evaluating a program's table of sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from tensorkiln import float_ordinals
from tensorkiln.plan.schema import SizeNode

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": lambda left, right: left // right if right else 0,
    "mod": lambda left, right: left % right if right else 0,
    "min": min,
    "max": max,
    **{operation: functools.partial(float_ordinals.compute, operation) for operation in float_ordinals.OPERATIONS},
}
_LIMIT = 1 << 63
_Rows = Sequence[Sequence[int]]


class SizeTable:
    """Its methods raise OverflowError if a size needs more than 64 bits."""

    def __init__(self, nodes: Sequence[SizeNode]) -> None:
        self._nodes = nodes
        self._followers: dict[tuple[int, ...], list[int]] = {}
        self.variables = tuple(place for place, node in enumerate(nodes) if node.op == "variable")
        self._given = [(place, node) for place, node in enumerate(nodes) if node.op in ("dim", "value", "length")]

    def evaluate(self, shapes: _Rows, contents: _Rows, lengths: Sequence[int]) -> list[int]:
        """Every size, for inputs of these shapes and contents and state of these lengths, with the variables at 0."""
        sizes = [node.a * (node.op == "const") for node in self._nodes]
        for place, size in self._leaves(shapes, contents, lengths):
            sizes[place] = size
        self._compute(sizes, (place for place, node in enumerate(self._nodes) if node.op in _OPERATIONS))
        return sizes

    def updated(
        self, sizes: Sequence[int], shapes: _Rows, contents: _Rows, lengths: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """As `evaluate`, with only the work that differs from that for `sizes`. Also gives the places that differ."""
        leaves = {place: size for place, size in self._leaves(shapes, contents, lengths) if size != sizes[place]}
        new, places = list(sizes), tuple(leaves)
        self.assign(new, places, list(leaves.values()))
        return new, [place for place in (*places, *self.following(places)) if new[place] != sizes[place]]

    def _leaves(self, shapes: _Rows, contents: _Rows, lengths: Sequence[int]) -> list[tuple[int, int]]:
        given = {"dim": shapes, "value": contents}
        return [(at, lengths[own.a] if own.op == "length" else given[own.op][own.a][own.b]) for at, own in self._given]

    def assign(self, sizes: list[int], variables: tuple[int, ...], values: Sequence[int]) -> None:
        for variable, value in zip(variables, values, strict=True):
            sizes[variable] = value
        self._compute(sizes, self.following(variables))

    def following(self, variables: tuple[int, ...]) -> list[int]:
        """The nodes that are computed from these, in order."""
        if variables not in self._followers:
            found = set(variables)
            for place, node in enumerate(self._nodes):
                if node.op in _OPERATIONS and (node.a in found or node.b in found):
                    found.add(place)
            self._followers[variables] = sorted(found.difference(variables))
        return self._followers[variables]

    def _compute(self, sizes: list[int], places: Iterable[int]) -> None:
        for place in places:
            node = self._nodes[place]
            sizes[place] = _OPERATIONS[node.op](sizes[node.a], sizes[node.b])
            if not -_LIMIT <= sizes[place] < _LIMIT:
                raise OverflowError("a size does not fit in 64 bits")
