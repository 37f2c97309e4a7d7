"""Evaluating a program's table of sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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


class RunSizes(NamedTuple):
    """What a run's sizes follow from."""

    shapes: tuple[tuple[int, ...], ...]
    contents: tuple[tuple[int, ...], ...]
    """The elements of each input that holds sizes."""
    lengths: tuple[int, ...] = ()
    """Of the state."""
    shared: frozenset[tuple[int, int]] = frozenset()
    """The numbers of each input and output that are bound to the same memory."""

    def leaf(self, node: SizeNode) -> int:
        if node.op == "length":
            return self.lengths[node.a]
        if node.op == "shared":
            return int((node.a, node.b) in self.shared)
        return (self.shapes if node.op == "dim" else self.contents)[node.a][node.b]


class SizeTable:
    """Its methods raise OverflowError if a size needs more than 64 bits."""

    def __init__(self, nodes: Sequence[SizeNode]) -> None:
        self._nodes = nodes
        self._followers: dict[tuple[int, ...], list[int]] = {}
        self.variables = tuple(place for place, node in enumerate(nodes) if node.op == "variable")
        self._leaves = [own for own in enumerate(nodes) if own[1].op in ("dim", "value", "length", "shared")]
        self.shareable = frozenset((node.a, node.b) for node in nodes if node.op == "shared")

    def evaluate(self, given: RunSizes) -> list[int]:
        """Every size, with the variables at zero."""
        sizes = [node.a * (node.op == "const") for node in self._nodes]
        for place, node in self._leaves:
            sizes[place] = given.leaf(node)
        self._compute(sizes, (place for place, node in enumerate(self._nodes) if node.op in _OPERATIONS))
        return sizes

    def updated(self, sizes: Sequence[int], given: RunSizes) -> tuple[list[int], list[int]]:
        """As `evaluate`, with only the work that differs from that for `sizes`. Also gives the places that differ."""
        leaves = {place: size for place, node in self._leaves if (size := given.leaf(node)) != sizes[place]}
        new, places = list(sizes), tuple(leaves)
        self.assign(new, places, list(leaves.values()))
        return new, [place for place in (*places, *self.following(places)) if new[place] != sizes[place]]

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
