"""Evaluating a program's table of sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tensorkiln.plan.schema import SizeNode

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": lambda left, right: left // right if right else 0,
    "mod": lambda left, right: left % right if right else 0,
    "min": min,
    "max": max,
}
_LIMIT = 1 << 63


def evaluate_sizes(nodes: Sequence[SizeNode], input_shapes: Sequence[Sequence[int]]) -> list[int]:
    """Every size, for inputs of these shapes. Raises OverflowError if one needs more than 64 bits."""
    values: list[int] = []
    for node in nodes:
        if node.op == "const":
            value = node.a
        elif node.op == "dim":
            value = input_shapes[node.a][node.b]
        else:
            value = _OPERATIONS[node.op](values[node.a], values[node.b])
        if not -_LIMIT <= value < _LIMIT:
            raise OverflowError("a size does not fit in 64 bits")
        values.append(value)
    return values
