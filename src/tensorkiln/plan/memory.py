"""Planning one arena for all intermediate tensors.

Blocks are placed in turn in the tightest gap among those that are alive at the same time (Pisarchyk and Lee,
"Efficient Memory Management for Deep Neural Net Inference", 2020). No one order of placing is always best,
so a few are tried.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.plan.schema import BUFFER_ALIGNMENT


@dataclass(frozen=True)
class Block:
    """Memory that is needed from step `first` to step `last`, inclusive."""

    bytes: int
    first: int
    last: int


def through_loops(block: Block, loops: Sequence[tuple[int, int]]) -> Block:
    """What is needed both inside a loop and outside it is needed in all of it. Inner loops come first."""
    for start, end in loops:
        if block.first < start <= block.last or block.first <= end < block.last:
            block = Block(block.bytes, min(block.first, start), max(block.last, end))
    return block


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT


def aligned_bytes(count: int) -> Array:
    """Uninitialised host memory that starts on a BUFFER_ALIGNMENT boundary."""
    spare = np.empty(count + BUFFER_ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % BUFFER_ALIGNMENT
    return spare[start : start + count]


def peak_live_bytes(blocks: Sequence[Block]) -> int:
    """The least that any arena could be."""
    changes = [(block.first, aligned(block.bytes)) for block in blocks]
    changes += [(block.last + 1, -aligned(block.bytes)) for block in blocks]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def plan_arena(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Each block's offset, and the arena's size."""
    places = range(len(blocks))
    orders = (
        sorted(places, key=lambda place: -blocks[place].bytes),
        sorted(places, key=lambda place: -blocks[place].bytes * (blocks[place].last - blocks[place].first + 1)),
        sorted(places, key=lambda place: blocks[place].first),
    )
    floor = peak_live_bytes(blocks)
    best = _place(blocks, orders[0])
    for order in orders[1:]:
        if best[1] > floor:
            best = min(best, _place(blocks, order), key=lambda result: result[1])
    return best


def _place(blocks: Sequence[Block], order: Sequence[int]) -> tuple[list[int], int]:
    offsets = [0] * len(blocks)
    taken_at: dict[int, list[tuple[int, int]]] = {}
    arena = 0
    for place in order:
        block = blocks[place]
        size, steps = aligned(block.bytes), range(block.first, block.last + 1)
        gaps: list[tuple[int, int]] = []
        end = 0
        for start, stop in sorted({span for step in steps for span in taken_at.get(step, ())}):
            if start - end >= size:
                gaps.append((start - end, end))
            end = max(end, stop)
        offsets[place] = min(gaps)[1] if gaps else end
        for step in steps:
            taken_at.setdefault(step, []).append((offsets[place], offsets[place] + size))
        arena = max(arena, offsets[place] + size)
    return offsets, arena
