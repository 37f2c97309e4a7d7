"""Finding weights that an exporter wrote twice, perhaps once transposed, as it may for a tied embedding."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tensorkiln.constants.tracing import assume, node_of, peek, same_bits
from tensorkiln.dtypes import Array
from tensorkiln.network.network import Network

_FEWEST_ELEMENTS = 4096
"""Smaller ones stay apart, and so can be refitted apart."""
_SAMPLED_ELEMENTS = 64


def tie_duplicates(network: Network) -> None:
    """Each duplicate becomes a view of the first. Blank matrices, such as a new LoRA's, are not duplicates."""
    alike: dict[Hashable, list[Array]] = {}
    for tensor in dict.fromkeys(network.reads):
        if (array := tensor.weights) is None or array.size < _FEWEST_ELEMENTS:
            continue
        contents = peek(array)
        sample = (contents.diagonal() if array.ndim == 2 else contents).flat[:_SAMPLED_ELEMENTS]
        if len(np.unique(sample.view(f"u{sample.itemsize}"))) == 1:
            continue
        earlier = alike.setdefault((array.dtype, array.size, sample.tobytes()), [])
        views = (view for own in earlier for view in (own, own.T)[: 1 + (own.ndim == 2)] if view.shape == array.shape)
        for view in views:
            if node_of(view) is node_of(array) or assume(same_bits(view, array), "are equal, and so stored once"):
                tensor.weights = view
                break
        else:
            earlier.append(array)
