"""Recipes: how an engine's regions are made from named weights, and their form in the file.

`docs/engine-format.md` describes it. Beside the graph, it holds the small weights that were folded with others.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln._version import __version__
from tensorkiln.constants import moves, nodes, operations
from tensorkiln.constants.inverses import INVERSES
from tensorkiln.constants.nodes import Applied, Guard, Node, Weight
from tensorkiln.constants.packing import Packing, packed_strips
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import EngineError
from tensorkiln.traversal import post_order

INDEX, _VALUES = "recipes/index.json", "recipes/values.bin"
_MOST_KEPT_BYTES, _MOST_KEPT_VECTOR_BYTES = 16 << 10, 256 << 10
_LITERAL_SHARE = 8
"""A recipe may hold other constants of up to one part in this many of what it makes."""
_TOO_LARGE = "have the values that were folded with a large constant"


@dataclass(frozen=True)
class Recipe:
    """A region holds this node, which has that type, packed."""

    node: Node
    dtype: DType
    packing: Packing | None

    @property
    def can_be_read_back(self) -> bool:
        return self.packing is None or self.packing.only_moves

    def strips(self, given: Mapping[Node, Array] = {}) -> Iterator[Array]:
        source = moves.under(self.node, "astype")
        return packed_strips(nodes.evaluate(source, given), self.dtype, self.packing)


@dataclass(frozen=True)
class Recipes:
    weights: Mapping[str, Weight]
    aliases: Mapping[str, str | None]
    """The model's other names for weights, and with None those of weights that it does not use."""
    regions: Mapping[int, Recipe]
    """By offset."""
    guards: Mapping[Node, Guard]
    kept: Mapping[Node, Array]
    """The contents of weights that a refit of others needs."""


def gathered(weights: Sequence[Weight], aliases: Mapping[str, str | None], regions: Mapping[int, Recipe]) -> Recipes:
    """At the end of a build. It takes the guards off the weights, so that no cycle keeps those in memory."""
    guards = {node: guard for weight in weights for node, guard in weight.guards.items()}
    every = dict.fromkeys(own for own in post_order([*weights, *guards]) if isinstance(own, Weight))
    for weight in every:
        weight.guards.clear()
    too_large = [root for root in (*guards, *(own.node for own in regions.values())) if _needs_large_literals(root)]
    for weight in (own for own in post_order(too_large) if isinstance(own, Weight)):
        guards[weight] = Guard(nodes.checksum(nodes.evaluate(weight)), _TOO_LARGE)
    guards = {node: guard for node, guard in guards.items() if node not in too_large}
    regions = {offset: own for offset, own in regions.items() if own.node not in too_large}
    readable = {own.node.weights for own in regions.values() if own.can_be_read_back}
    mixed = [
        *(node for node in guards if node.weights not in readable),
        *(node for own in regions.values() for node in _mixed(own)),
    ]
    wanted = post_order(node for node in mixed if len(node.weights) > 1)
    kept = {own: nodes.evaluate(own) for own in wanted if isinstance(own, Weight) and _is_small(own)}
    return Recipes({weight.name: weight for weight in every}, aliases, regions, guards, dict(kept.items()))


def _needs_large_literals(root: Node) -> bool:
    below = post_order([root])
    literal_bytes = sum(own.nbytes for own in below if type(own) is Node)
    return literal_bytes > max(_MOST_KEPT_BYTES, sum(own.nbytes for own in root.weights) // _LITERAL_SHARE)


def _mixed(recipe: Recipe) -> Iterator[Node]:
    """The nodes whose operands can't be read back from the region."""

    def is_mixed(node: Node) -> bool:
        return not (recipe.can_be_read_back and isinstance(node, Applied) and node.operation in INVERSES)

    return filter(is_mixed, post_order([recipe.node], is_mixed))


def _is_small(weight: Weight) -> bool:
    is_vector = max(weight.shape, default=1) == math.prod(weight.shape)
    return weight.nbytes <= (_MOST_KEPT_VECTOR_BYTES if is_vector else _MOST_KEPT_BYTES)


def encode(recipes: Recipes) -> dict[str, bytes]:
    """As an engine's extras."""
    if not recipes.weights:
        return {}
    roots = [*recipes.weights.values(), *(own.node for own in recipes.regions.values()), *recipes.guards]
    numbers, values = {node: number for number, node in enumerate(post_order(roots))}, bytearray()

    def entry(node: Node) -> dict[str, Any]:
        own: dict[str, Any] = {"shape": node.shape, "dtype": node.dtype.name}
        if isinstance(node, Applied):
            keywords = {name: _encoded(item, numbers) for name, item in node.keywords.items()}
            return own | {"apply": [node.operation, _encoded(node.arguments, numbers), keywords]}
        if (contents := recipes.kept.get(node) if isinstance(node, Weight) else node.value) is not None:
            own["at"] = len(values)
            values.extend(contents.tobytes())
        return own | {"name": node.name} if isinstance(node, Weight) else own

    def packing(own: Packing) -> list[Any]:
        fields = tuple(getattr(own, field.name) for field in dataclasses.fields(own))
        return [None if type(own) is Packing else operations.name_of(type(own)), _encoded(fields, numbers)]

    index = {
        "version": __version__,
        "nodes": list(map(entry, numbers)),
        "aliases": dict(recipes.aliases),
        "regions": [
            [offset, numbers[own.node], own.dtype.value, own.packing and packing(own.packing)]
            for offset, own in recipes.regions.items()
        ],
        "guards": [[numbers[node], guard.checksum, guard.reason] for node, guard in recipes.guards.items()],
    }
    return {INDEX: json.dumps(index, separators=(",", ":")).encode(), _VALUES: bytes(values)}


def _encoded(item: Any, numbers: Mapping[Node, int]) -> Any:
    match item:
        case Node():
            return {"node": numbers[item]}
        case tuple():
            return [_encoded(part, numbers) for part in item]
        case slice():
            return {"slice": [item.start, item.stop, item.step]}
        case np.dtype():
            return {"dtype": item.name}
        case DType():
            return {"type": item.value}
    return {"ellipsis": None} if item is ... else item


def decode(extras: Mapping[str, bytes]) -> Recipes:
    """Raises EngineError."""
    try:
        return _decode(json.loads(extras[INDEX]), extras[_VALUES])
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        raise EngineError(
            "What the engine keeps for refitting is damaged, or needs the release that built it. Build it again."
        ) from None


def _decode(index: Mapping[str, Any], values: bytes) -> Recipes:
    found, kept = list[Node](), dict[Node, Array]()

    def known(name: str) -> str:
        if operations.is_own(name) and index["version"] != __version__:
            raise LookupError(name)
        return name

    def packing(name: str | None, fields: list[Any]) -> Packing:
        operations.import_owner(known(name or ""))
        return (Packing if name is None else _packing_kinds(Packing)[name])(*_decoded(fields, found))

    for entry in index["nodes"]:
        shape, dtype = tuple(entry["shape"]), _dtype(entry["dtype"])
        at = entry.get("at")
        contents = None if at is None else np.frombuffer(values, dtype, math.prod(shape), at).reshape(shape).copy()
        if "apply" in entry:
            operation, arguments, keywords = entry["apply"]
            operations.find(known(operation))
            keywords = {name: _decoded(item, found) for name, item in keywords.items()}
            found.append(Applied(shape, dtype, operation, _decoded(arguments, found), keywords))
        elif "name" in entry:
            found.append(Weight(shape, dtype, entry["name"]))
            kept |= {} if contents is None else {found[-1]: contents}
        else:
            found.append(Node(shape, dtype, value=contents[...]))  # type: ignore[index]
    return Recipes(
        {node.name: node for node in found if isinstance(node, Weight)},
        dict(index["aliases"]),
        {at: Recipe(found[node], DType(dtype), own and packing(*own)) for at, node, dtype, own in index["regions"]},
        {found[node]: Guard(checksum, reason) for node, checksum, reason in index["guards"]},
        kept,
    )


def _packing_kinds(kind: type[Packing]) -> dict[str, type[Packing]]:
    below = (pair for own in kind.__subclasses__() for pair in _packing_kinds(own).items())
    return {operations.name_of(kind): kind, **dict(below)}


def _dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        _ = DType.BFLOAT16.numpy  # It teaches NumPy the other names too.
    return np.dtype(name)


def _decoded(item: Any, found: Sequence[Node]) -> Any:
    match item:
        case list():
            return tuple(_decoded(part, found) for part in item)
        case {"node": number}:
            return found[number]
        case {"slice": ends}:
            return slice(*ends)
        case {"dtype": name}:
            return _dtype(name)
        case {"type": name}:
            return DType(name)
    return ... if isinstance(item, dict) else item
