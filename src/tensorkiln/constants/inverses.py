"""The operations whose operands can be read back from their result, as closely as making it again needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.constants.nodes import Applied
from tensorkiln.dtypes import Array


def _parts(node: Applied, whole: Array) -> Sequence[Array]:
    parts, axis = node.arguments
    pieces = np.split(whole, list(itertools.accumulate(part.shape[axis] for part in parts[:-1])), axis)
    return [piece.astype(part.dtype, copy=False) for piece, part in zip(pieces, parts, strict=True)]


INVERSES: dict[str, Callable[[Applied, Array], Sequence[Array]]] = {
    "astype": lambda node, result: [result.astype(node.operands[0].dtype)],
    "concatenate": _parts,
    "reshape": lambda node, result: [result.reshape(node.operands[0].shape)],
    "transpose": lambda node, result: [result.transpose(np.argsort(node.arguments[1]))],
}
