"""Choosing each row's next token from its logits, on the device: greedily, or with temperature, top-k and top-p."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import branches, reductions, sorting, views
from tensorkiln.ir.sizes import Size

_FEW_CANDIDATES = 64
"""A top-k of up to this many prunes the vocabulary in place of sorting it."""


def next_tokens(logits: Value, top_k: Size, top_p: Value, temperature: Value, chance: Callable[[], Value]) -> Value:
    """From [batch, 1, vocabulary] to [batch, 1]. `chance` makes a uniform random number for each row.

    A `top_k` of 1 is greedy, and 0 draws from all tokens, whatever `top_p` is. It is a size, so the host picks the
    branch without waiting for the device, and a run pays only for its own.
    """
    vocabulary = logits.shape[2]

    def rows() -> Value:
        """Made in each branch, as a view that is passed into one would be stored."""
        return views.squeeze(logits, [1])

    def running_sums(scores: Value, largest: Value) -> Value:
        shifted = op.subtract(op.widen(scores), op.widen(largest))
        return reductions.scan(Function.ADD, op.exp(op.divide(shifted, temperature)), 1)

    def drawn(sums: Value, mass: Value) -> Value:
        """The first place whose running sum reaches a random share of `mass`."""
        is_passed = op.less(sums, op.multiply(op.subtract(1, chance()), mass))
        return op.cast(reductions.total(op.cast(is_passed, DType.INT32), [1]), DType.INT64)

    def of_all() -> Value:
        sums = running_sums(rows(), reductions.largest(rows(), [1]))
        return drawn(sums, views.narrow(sums, 1, vocabulary - 1, 1))

    def of_best(count: Size) -> Value:
        tokens = sorting.sorted_places(rows(), 1, count, descending=True)
        scores = views.take_along(rows(), tokens, 1)
        sums = running_sums(scores, views.narrow(scores, 1, 0, 1))
        wanted = op.multiply(views.narrow(sums, 1, sizes.maximum(sizes.minimum(top_k, count), 1) - 1, 1), top_p)
        nucleus = reductions.reduce(Function.MINIMUM, op.where(op.less(sums, wanted), math.inf, sums), [1])
        return views.take_along(tokens, op.minimum(drawn(sums, nucleus), op.size_like(count - 1, tokens)), 1)

    def up_to(most: int, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Callable[[], Value]:
        test = sizes.minimum(sizes.maximum(most + 1 - top_k, 0), 1)
        return lambda: branches.conditional(test, lambda: [then()], lambda: [otherwise()])[0]

    few = min(_FEW_CANDIDATES, sizes.high(vocabulary))
    truncated = up_to(few, lambda: of_best(few), lambda: of_best(vocabulary))
    return up_to(1, up_to(0, of_all, lambda: reductions.place_of(Function.MAXIMUM, rows(), 1)), truncated)()
