"""Casts and rearrangements in a canonical form, so that a matrix is one node however it was turned and turned back.

A cast is the outermost node, where packing does it a strip at a time. Transposes leave out dimensions of size 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.constants.nodes import Applied, Node, apply


def under(node: Node, operation: str) -> Node:
    """Its operand if it is that operation's result, and else itself."""
    return node.operands[0] if isinstance(node, Applied) and node.operation == operation else node


def narrowest(node: Node) -> Node:
    """Without a cast that only widens floats."""
    source = under(node, "astype")
    is_widened = (
        source.dtype.kind not in "iub" and node.dtype.kind == "f" and node.dtype.itemsize > source.dtype.itemsize
    )
    return source if is_widened else node


def astype(node: Node, dtype: np.dtype[Any]) -> Node:
    source = node if node.dtype == dtype else narrowest(node)
    return source if source.dtype == dtype else apply("astype", source, dtype)


def reshape(node: Node, shape: tuple[int, ...]) -> Node:
    if (source := under(node, "astype")) is not node:
        return apply("astype", reshape(source, shape), node.dtype)
    source = under(node, "reshape")
    return source if source.shape == shape else apply("reshape", source, shape)


def transpose(node: Node, order: Sequence[int]) -> Node:
    if (source := under(node, "astype")) is not node:
        return apply("astype", transpose(source, order), node.dtype)
    kept = [axis for axis, extent in enumerate(node.shape) if extent != 1]
    source, own = reshape(node, tuple(node.shape[axis] for axis in kept)), [kept.index(a) for a in order if a in kept]
    if isinstance(source, Applied) and source.operation == "transpose":
        source, earlier = source.arguments
        own = [earlier[axis] for axis in own]
    moved = source if own == sorted(own) else apply("transpose", source, tuple(own))
    return reshape(moved, tuple(node.shape[axis] for axis in order))


def getitem(node: Node, index: Any) -> Node:
    if (source := under(node, "astype")) is not node:
        return apply("astype", getitem(source, index), node.dtype)
    part = apply("getitem", node, index)
    steps = index if isinstance(index, tuple) else (index,)
    is_whole = part.nbytes == node.nbytes and all(
        own is None or own is ... or isinstance(own, int) or (isinstance(own, slice) and own.step in (None, 1))
        for own in steps
    )
    return reshape(node, part.shape) if is_whole else part


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    sources = [under(part, "astype") for part in parts]
    if len({(source.dtype, part.dtype) for source, part in zip(sources, parts, strict=True)}) == 1:
        return astype(apply("concatenate", tuple(sources), axis), parts[0].dtype)
    return apply("concatenate", tuple(parts), axis)
