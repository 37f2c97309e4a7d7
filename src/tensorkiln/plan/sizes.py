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


class SizeTable:
    """Its methods raise OverflowError if a size needs more than 64 bits."""

    def __init__(self, nodes: Sequence[SizeNode]) -> None:
        self._nodes = nodes
        self._followers: dict[tuple[int, ...], list[int]] = {}
        self.variables = tuple(place for place, node in enumerate(nodes) if node.op == "variable")

    def evaluate(self, shapes: Sequence[Sequence[int]], contents: Sequence[Sequence[int]]) -> list[int]:
        """Every size, for inputs of these shapes and contents, with the variables at zero."""
        given = {"dim": shapes, "value": contents}
        sizes = [
            given[node.op][node.a][node.b] if node.op in given else node.a * (node.op == "const")
            for node in self._nodes
        ]
        self._compute(sizes, (place for place, node in enumerate(self._nodes) if node.op in _OPERATIONS))
        return sizes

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
