"""The user's bounds on sizes that come from data: an integer tensor's contents, or a layer's count."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.config import BoundOrRange
from tensorkiln.errors import BuildError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import data_dependent_sizes
from tensorkiln.network.network import Network


@dataclass(frozen=True)
class Bound:
    """Each has a number for every element, or one for them all."""

    low: tuple[int, ...]
    typical: tuple[int, ...]
    high: tuple[int, ...]

    def limits(self, name: str, value: Value) -> list[data_dependent_sizes.Extent]:
        count = data_dependent_sizes.element_count(value)
        if count is None:
            raise BuildError(
                f"A bound is given for {name!r}, which is {value}. Only an integer tensor with a fixed shape and at "
                f"most {data_dependent_sizes.MOST_READ_ELEMENTS} elements can have one."
            )
        if len(self.high) not in (1, count):
            raise BuildError(f"The bound for {name!r} has {len(self.high)} numbers, but the tensor has {count}.")
        limits = list(zip(self.low, self.typical, self.high, strict=True)) * (count // len(self.high))
        return [
            (max(low, int(value.dtype.lowest)), usual, min(high, int(value.dtype.highest)))
            for low, usual, high in limits
        ]


def boundable_names(network: Network) -> list[str]:
    names = [entry.tensor.name for entry in network.inputs]
    for layer in network.all_layers():
        names += [tensor.name for tensor in layer.outputs if tensor] + [layer.name]
    return names


def parse_bounds(network: Network, given: Mapping[str, BoundOrRange]) -> dict[str, Bound]:
    names = boundable_names(network) if given else []
    for name in given:
        if name not in names:
            close = "".join(f" Did you mean {other!r}?" for other in difflib.get_close_matches(str(name), names, 1))
            raise BuildError(
                f"A bound is given for {name!r}, which is neither a tensor nor a layer of the model.{close}"
            )
    return {name: parse_bound(name, bound) for name, bound in given.items()}


def parse_bound(name: str, given: Any) -> Bound:
    try:
        rows = given if hasattr(given, "__len__") else [given]
        if not hasattr(rows[0], "__len__"):
            rows = [[min(number, 0) for number in rows], rows, rows]
        bound = Bound(*(tuple(map(operator.index, row)) for row in rows))
        triples = list(zip(bound.low, bound.typical, bound.high, strict=True))
    except (TypeError, ValueError, LookupError):
        triples = []
    if not triples or not all(-(2**31) <= low <= usual <= high < 2**31 for low, usual, high in triples):
        raise BuildError(
            f"The bound given for {name!r} is {given!r}. Give the most that it can be, such as 1000 or (480, 640); "
            "or three such tuples in the order min, opt, max."
        )
    return bound
