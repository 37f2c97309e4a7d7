"""Variable-length attention: each of the packed sequences is a problem of its own.

No tile holds the tokens of two, as a weight of zero would not cancel a NaN among the other's values.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.ir.scalars import Apply, Lookup, Substitution
from tensorkiln.ir.sizes import Atom, Axis, Size, ceil_divide


def sequence_count(kernel: AttentionKernel) -> Size:
    """Some may be empty."""
    return kernel.slots[kernel.spans[0].buffer].shape[0] if kernel.spans else 1


def expected_tiles(kernel: AttentionKernel, block_m: int) -> Size:
    """Of one sequence's queries. A packed one usually has fewer, and may have more."""
    return ceil_divide(
        sizes.maximum(kernel.sequences.most_queries, 1) if kernel.sequences else kernel.m.extent, block_m
    )


def turns(own: AttentionKernel, block_m: int, share: Size, shares: Size) -> Size:
    """How many of one sequence's tiles fall to a share, where that many shares take them in turn."""
    return ceil_divide(sizes.maximum(ceil_divide(own.m.extent, block_m) - share, 0), shares) if own.sequences else 1


def typical_tiles(kernel: AttentionKernel, block_m: int) -> int:
    """Of all the queries, for cost models. A sequence's last tile is half full."""
    count, queries = sizes.typical(kernel.sequences.count) if kernel.sequences else 1, kernel.typical_extents[1]
    return max(math.ceil(queries / block_m + count // 2), min(count, queries))


@dataclass(frozen=True)
class Span:
    """A sequence's queries or keys, as an axis of its own on which they come after `lead` empty places."""

    start: Size
    length: Size
    lead: Size

    def place(self, axis: Size) -> Size:
        return self.start + axis - self.lead


@dataclass(frozen=True)
class OneSequence:
    kernel: AttentionKernel
    """Its extents are the sequence's, and its score has every edge."""
    queries: Span
    keys: Span
    moved: Substitution
    """From the axes of the whole."""


def one_sequence(whole: AttentionKernel, number: Size, grains: tuple[int, int] = (1, 1)) -> OneSequence:
    """Empty places come first, until the queries and the keys are whole `grains`. Unpacked attention has one."""
    if whole.sequences is None:
        return OneSequence(whole, Span(0, whole.m.extent, 0), Span(0, whole.key.extent, 0), Substitution({}))
    ends = [Substitution(dict.fromkeys(load.variables, number)).load(load) for load in whole.spans]

    def span(axis: Axis, at: int, grain: int, least: int) -> tuple[Span, Axis]:
        start, stop = (Lookup(end, axis.extent + 1) for end in ends[at : at + 2])
        length = sizes.maximum(stop - start, 0)
        own = Span(start, length, sizes.maximum(-length % grain, least - length))
        return own, Axis(axis.name, sizes.maximum(own.lead + length, 0))

    # With no keys there is still a block, all of it empty places.
    (queries, m), (keys, key) = (
        span(whole.m, 0, grains[0], 0),
        span(whole.key, 2, grains[1], grains[1] * (grains[1] > 1)),
    )
    places: dict[Atom, Size] = {whole.m: queries.place(m), whole.key: keys.place(key)}
    moved = Substitution(places, {whole.m: m - queries.lead, whole.key: key - keys.lead})
    stored = Substitution(places, {whole.m: m - queries.lead})
    # Rows that overhang take the nearest one's range of keys.
    row = queries.start + sizes.clamp(m - queries.lead, 0, sizes.maximum(queries.length - 1, 0))
    nearest = Substitution(places | {whole.m: row}, {whole.key: key - keys.lead})
    score, key_range = whole.score, None
    if whole.key_range and not whole.sequences.is_whole:
        start, stop = (nearest.size(bound) - keys.place(0) for bound in whole.key_range)
        score, key_range = nearest.scalar(score), (start, stop)
    else:
        inside = score.arguments[1] if whole.key_range and isinstance(score, Apply) else score
        edge = key - keys.lead if grains[1] > 1 else keys.length - 1 - key
        score = scalars.choose([edge], nearest.scalar(inside), scalars.literal(-math.inf, score.dtype))
    kernel = dataclasses.replace(
        whole, store=stored.store(whole.store), m=m, key=key, queries=moved.load(whole.queries),
        keys=moved.load(whole.keys), values=moved.load(whole.values), score=score, key_range=key_range, spans=(),
    )  # fmt: skip
    return OneSequence(kernel, queries, keys, stored)
