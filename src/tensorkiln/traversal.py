"""Topological order, for any graph whose nodes have operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar


class _HasOperands(Protocol):
    @property
    def operands(self) -> Sequence[Any]: ...


N = TypeVar("N", bound=_HasOperands)


def post_order(roots: Iterable[N], is_leaf: Callable[[N], bool] = lambda _: False) -> list[N]:
    """The roots and what they depend on, each once and operands first. It does not look below a leaf."""
    result: list[N] = []
    seen: set[N] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            result.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not is_leaf(node):
                stack.extend((operand, False) for operand in reversed(node.operands))
    return result
