"""The graph of how constants follow from weights. It is lazy, so a build holds no copy of what it only rearranges.

Equal computations are one node, in all of a build's profiles. That is how their constants are known to be equal
without comparing them.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import hashlib
import math
import weakref
import zlib
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.constants import operations
from tensorkiln.dtypes import Array
from tensorkiln.traversal import post_order

_MOST_REMEMBERED_BYTES = 64 << 10


@dataclass(eq=False, repr=False)
class Node:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    value: Any = field(default=None, kw_only=True)
    """Its contents, if they are kept."""

    @property
    def operands(self) -> Sequence[Node]:
        return ()

    @property
    def weights(self) -> frozenset[Weight]:
        """Those that it depends on."""
        return frozenset()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Guard:
    """The build relied on a node's contents. `reason` completes "The engine was built for weights that"."""

    checksum: int
    reason: str


@dataclass(eq=False, repr=False)
class Weight(Node):
    """One of the model's named tensors."""

    name: str
    read: Callable[[], Array] | None = None
    """Unless its value is kept."""
    guards: dict[Node, Guard] = field(default_factory=dict)

    @property
    def weights(self) -> frozenset[Weight]:
        return frozenset([self])


@dataclass(eq=False, repr=False)
class Applied(Node):
    """An operation's result. Operands are the nodes among its arguments, which may be in tuples."""

    operation: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._operands = list(nodes_in((self.arguments, *self.keywords.values())))
        self._weights = frozenset[Weight]().union(*(operand.weights for operand in self._operands))

    @property
    def operands(self) -> Sequence[Node]:
        return self._operands

    @property
    def weights(self) -> frozenset[Weight]:
        return self._weights


_interned: MutableMapping[Hashable, Node] = weakref.WeakValueDictionary()
is_guarding = contextvars.ContextVar("is_guarding", default=True)


def nodes_in(item: Any) -> Iterator[Node]:
    if isinstance(item, Node):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from nodes_in(part)


def literal(array: Array) -> Node:
    """A constant that follows from no weight. It is copied, but for its repetitions."""
    if 0 in array.strides and array.size > 1:
        once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if once.size < array.size:
            return apply("broadcast_to", literal(once), array.shape)
    own = np.array(array, order="C")
    key = own.dtype, own.shape, hashlib.sha256(_bytes_of(own)).digest()
    return _interned.setdefault(key, Node(own.shape, own.dtype, value=own))


def apply(operation: str, *arguments: Any, **keywords: Any) -> Node:
    """It is only computed now if its shape can't be known otherwise, and is then kept."""
    key = operation, _key(arguments), _key(tuple(sorted(keywords.items())))
    if (known := _interned.get(key)) is not None:
        return known
    node = Applied((), np.dtype(bool), operation, arguments, keywords)
    if (like := _without_computing(node)) is None:
        like = node.value = _run(node, _evaluate_all(node.operands, {}))
    if not isinstance(like, tuple):
        node.shape, node.dtype = like.shape, like.dtype
    return _interned.setdefault(key, node)


def _key(item: Any) -> Hashable:
    """1, 1.0 and True differ, as do 0.0 and -0.0. A node is alive for as long as those that were made from it."""
    if isinstance(item, tuple):
        return tuple(map(_key, item))
    return id(item) if isinstance(item, Node) else repr(item)


def phantom(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array of that shape that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _without_computing(node: Applied) -> Array | None:
    operands = node.operands
    if node.operation in operations.MOVES and len(operands) == 1 and not isinstance(operands[0].value, tuple):
        result: Array = _run(node, {operands[0]: phantom(operands[0].shape, operands[0].dtype)})
        return result
    if node.operation == "view" and operands[0].shape:
        (*rows, last), dtype = operands[0].shape, node.arguments[1]
        return phantom((*rows, last * operands[0].dtype.itemsize // dtype.itemsize), dtype)
    if node.operation == "concatenate":
        parts, axis = node.arguments
        shape = [sum(part.shape[at] for part in parts) if at == axis else own for at, own in enumerate(parts[0].shape)]
        return phantom(shape, np.result_type(*(part.dtype for part in parts)))
    if operations.is_elementwise(node.operation):
        dtype = _run(node, {operand: np.zeros(0, operand.dtype) for operand in operands}).dtype
        return phantom(np.broadcast_shapes(*(operand.shape for operand in operands)), dtype)
    return None


def _filled(item: Any, values: Mapping[Node, Any]) -> Any:
    if isinstance(item, tuple):
        return tuple(_filled(part, values) for part in item)
    return values[item] if isinstance(item, Node) else item


def _run(node: Applied, values: Mapping[Node, Any]) -> Any:
    keywords = {name: _filled(item, values) for name, item in node.keywords.items()}
    with np.errstate(all="ignore"):
        result = operations.find(node.operation)(*_filled(node.arguments, values), **keywords)
    return result if isinstance(result, tuple) else np.asarray(result)


def needed(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    return post_order(roots, lambda node: node in given or node.value is not None)


def evaluate(node: Node, given: Mapping[Node, Array] = {}) -> Array:
    """Its contents, with `given` in the place of those nodes'. Nothing else that is large stays in memory."""
    result: Array = _evaluate_all([node], given)[node]
    return result


def _evaluate_all(roots: Sequence[Node], given: Mapping[Node, Array]) -> dict[Node, Any]:
    order, values = needed(roots, given), dict[Node, Any]()
    uses = collections.Counter([*roots, *(operand for node in order for operand in node.operands)])
    for node in order:
        if node in given or node.value is not None:
            values[node] = given.get(node, node.value)
            continue
        if isinstance(node, Applied):
            values[node] = _conformed(node, _run(node, values))
            uses.subtract(node.operands)
            for operand in node.operands:
                if not uses[operand]:
                    values.pop(operand, None)
        else:
            assert isinstance(node, Weight)
            assert node.read is not None
            values[node] = node.read()
        if not given and node.nbytes <= _MOST_REMEMBERED_BYTES and all(getattr(values[node], "strides", [0])):
            node.value = np.array(values[node])  # A view would keep all of its base.
    return values


def _conformed(node: Node, result: Any) -> Any:
    """A step that picks its result's type by the values, as a quantiser may for scales, keeps its first choice."""
    return result if isinstance(result, tuple) else result.astype(node.dtype, copy=False)


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checksum(array: Array) -> int:
    return zlib.crc32(_bytes_of(array))


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Around work whose result is thrown away, or is right whatever the weights are."""
    token = is_guarding.set(False)
    try:
        yield
    finally:
        is_guarding.reset(token)


def rely_on(node: Node, contents: Array, reason: str) -> None:
    """Have every refit check that the node keeps these contents."""
    if is_guarding.get() and (weights := [own for own in node.weights if node not in own.guards]):
        guard = Guard(checksum(contents), reason)
        for weight in weights:
            weight.guards[node] = guard
