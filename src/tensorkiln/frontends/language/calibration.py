"""Calibration text for a language model, as batches of its generation step's inputs."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln import files
from tensorkiln.dtypes import Array
from tensorkiln.errors import BuildError
from tensorkiln.generation import interface as names
from tensorkiln.generation.interface import Description
from tensorkiln.network.network import Network, NetworkInput

_WINDOW = 512
"""Tokens of a batch."""


def text_batches(data: Any, tokeniser: Any, network: Network, description: Description) -> Iterator[dict[str, Array]]:
    """From a file of text, or from texts or lists of tokens. Each window starts with an empty cache."""
    blank = {entry.tensor.name: _blank(entry) for entry in network.inputs}
    window = min(_WINDOW, description.chunk)
    documents = [_tokens(document, tokeniser, description) for document in _documents(data)]
    windows = (tokens[None, first : first + window] for tokens in documents for first in range(0, len(tokens), window))
    return (blank | {names.INPUT_IDS: own} for own in windows)


def _blank(entry: NetworkInput) -> Array:
    """Zeros, for a batch of one and no tokens."""
    shape = [own if isinstance(own, int) else int(axis == 0) for axis, own in enumerate(entry.dimensions or ())]
    return np.zeros(shape, entry.dtype.numpy)


def _documents(data: Any) -> Iterable[Any]:
    if not isinstance(data, str | os.PathLike):
        return data if isinstance(data, Iterable) else [data]
    try:
        return [Path(data).read_text(encoding="utf-8")]
    except (OSError, ValueError) as error:
        reason = files.explain(error) if isinstance(error, OSError) else "it is not UTF-8"
        raise BuildError(
            f"Can't read the calibration text {os.fspath(data)[:200]!r}: {reason}. Name a file of text."
        ) from None


def _tokens(document: Any, tokeniser: Any, description: Description) -> Array:
    if isinstance(document, str):
        if tokeniser is None:
            raise BuildError("The model has no tokeniser here, so calibrate it with lists of tokens instead of text.")
        return np.array(tokeniser(document, verbose=False).input_ids, np.int64)
    tokens, size = document.tolist() if hasattr(document, "tolist") else document, description.vocabulary.size
    if not isinstance(tokens, list | tuple) or not all(
        isinstance(own, numbers.Integral) and 0 <= int(own) < size for own in tokens
    ):
        raise BuildError(f"A language model is calibrated with texts, or with lists of tokens from 0 to {size - 1}.")
    return np.array(tokens, np.int64)
