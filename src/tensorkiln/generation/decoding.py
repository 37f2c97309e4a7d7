"""The decode loop: prefill in chunks, and then one run for each token, submitted ahead of the device."""

from __future__ import annotations

import collections
import itertools
import math
import numbers
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.generation import interface as names
from tensorkiln.generation.interface import Description
from tensorkiln.interfaces import check_count, option
from tensorkiln.runtime.context import Context

_COLDEST = 1e-5
"""A temperature below this is greedy."""


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        temperature, top_p = self.temperature, self.top_p
        if temperature is not None and not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
            raise InputError(f"{option('temperature')} must be a number from 0 up, not {temperature!r}.")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
            raise InputError(f"{option('top_p')} must be above 0 and at most 1, not {top_p!r}.")
        check_count("top_k", self.top_k, 1, InputError)
        check_count("seed", self.seed, 0, InputError)

    def inputs(self, vocabulary_size: int, first_row: int) -> dict[str, Array]:
        """The engine numbers its own rows, so each batch of a longer list gets another seed."""
        is_unset = self.temperature is None and self.top_k is None and self.top_p is None
        temperature = 1.0 if self.temperature is None else self.temperature
        top_p = self.top_p or 1.0
        if is_unset or temperature < _COLDEST:
            top_k = 1
        else:
            top_k = min(self.top_k or vocabulary_size * (top_p < 1), vocabulary_size)
        seed = secrets.randbits(63) if self.seed is None else int(self.seed) + (first_row << 40)
        return {
            names.TOP_K: np.array(top_k, np.int64),
            names.TOP_P: np.array(top_p, np.float32),
            names.TEMPERATURE: np.array(temperature, np.float32),
            names.SEED: np.array(seed % 2**63, np.int64),
        }


def runs(description: Description, prompts: Sequence[Sequence[int]]) -> Iterator[dict[str, Array]]:
    """The tokens of each run: the prompts in chunks, padded on the left, and from then on none."""
    length = max(map(len, prompts))
    padding = np.array([length - len(prompt) for prompt in prompts], np.int32)
    ids = np.array([[*[0] * count, *prompt] for count, prompt in zip(padding, prompts, strict=True)], np.int64)
    rows = {names.PADDING: padding} if description.max_batch > 1 else {}
    for start in itertools.count(0, description.chunk):
        yield rows | {names.INPUT_IDS: np.ascontiguousarray(ids[:, start : start + description.chunk])}


def continuations(
    context: Context,
    description: Description,
    prompts: Sequence[Sequence[int]],
    settings: dict[str, Array],
    count: int,
    stop_tokens: Collection[int],
    ahead: int,
) -> Iterator[tuple[int, int]]:
    """Up to `count` tokens for each prompt, each with its row. `ahead` runs are submitted before their turn."""
    context.reset()
    settings = settings | {names.LOGITS_TO_KEEP: np.array(0, np.int64)}
    submitted = (context.submit(tokens | settings) for tokens in runs(description, prompts))
    earlier_chunks = (max(map(len, prompts)) - 1) // description.chunk
    wanted = itertools.islice(submitted, earlier_chunks, earlier_chunks + count)
    pending, going = collections.deque(itertools.islice(wanted, ahead)), list(range(len(prompts)))
    for _ in range(count):
        pending.extend(itertools.islice(wanted, 1))
        tokens = pending.popleft().result()[names.TOKEN].ravel().tolist()
        going = [row for row in going if tokens[row] not in stop_tokens]
        if not going:
            return
        yield from ((row, tokens[row]) for row in going)
