"""Finding a graph's growing KV caches: the arguments that it returns with more rows appended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

_LEAST_ROOM = 4096
_GROWTH = 4


class Cache(NamedTuple):
    axis: int
    longer: torch.Tensor
    """The fake tensor that it becomes."""


def growing_caches(module: torch.fx.GraphModule, results: Sequence[Any]) -> dict[int, Cache]:
    """By place among the arguments. There is at least one for keys and one for values, or else none."""
    places = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    returned = [value.untyped_storage() for value in results if isinstance(value, torch.Tensor)]
    found = {}
    for node in module.graph.nodes:
        if node.target in (torch.cat, torch.concat) and node.args and (first := node.args[0][0]) in places:
            longer = node.meta["example_value"]
            axis = (node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)) % longer.ndim
            if longer.ndim >= 3 and axis == longer.ndim - 2 and longer.untyped_storage() in returned:
                found[places[first]] = Cache(axis, longer)
    return found if len(found) > 1 else {}


def room_for(length: int) -> int:
    """Torch owns a cache's memory, so a long one costs the engine little."""
    return max(_GROWTH << length.bit_length(), _LEAST_ROOM)
