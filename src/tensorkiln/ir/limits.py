"""Limits on a model, far above what real ones need, so that a small file can't take all memory or time."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes

MOST_LAYERS = 500_000
DEEPEST_CALL = 64
DEEPEST_BODY = 16
MOST_RANK = 24
MOST_INNER_RANK = 64
"""NumPy's limit. Inside a layer, a window or a block adds dimensions."""
MOST_ELEMENTS = 2**48
MOST_SPARSE_ELEMENTS = 2**28
LONGEST_FORMULA = 20_000
"""Of a dynamic size, in characters."""
FREE_FOLDED_BYTES = 1 << 30
FOLDED_PER_STORED_BYTE = 16
FREE_FOLDING_STEPS = 1 << 32
"""A step is about a nanosecond's work."""
FOLDING_STEPS_PER_STORED_BYTE = 64
ALWAYS_FOLDED_STEPS = 1 << 16
"""Less than the rest of a layer's lowering takes. So arithmetic on shapes goes on when the steps are used up."""
TOO_DEEP = f"its branches and loops nest deeper than the limit of {DEEPEST_BODY}. Flatten some of them"


class LimitError(ModelError):
    """Nothing more of the model is looked at after it."""


def check_layers(count: int) -> None:
    if count > MOST_LAYERS:
        raise LimitError(
            f"with its functions and loops written out, the model has over {MOST_LAYERS:,} layers, which is the limit. "
            "Build it in parts"
        )


def check_nesting(bodies: int, calls: int) -> None:
    if bodies > DEEPEST_BODY:
        raise LimitError(TOO_DEEP)
    if calls > DEEPEST_CALL:
        raise LimitError(f"its functions nest deeper than the limit of {DEEPEST_CALL}. Inline some with onnx.inliner")


def check_rank(rank: int, most: int = MOST_RANK) -> None:
    if rank > most:
        raise LimitError(f"a tensor has {rank} dimensions, and the limit is {MOST_RANK}. Merge some of them")


def check_shape(shape: Sequence[sizes.Size]) -> None:
    check_rank(len(shape))
    check_formulas(shape)
    if (count := math.prod(max(sizes.high(size), 1) for size in shape)) > MOST_ELEMENTS:
        raise LimitError(
            f"a tensor can have {count:.1e} elements, and the limit is 2^48. Give smaller shapes or bounds"
        )


def check_formulas(given: Sequence[sizes.Size]) -> None:
    if any(isinstance(size, sizes.Expr) and len(size.key) > LONGEST_FORMULA for size in given):
        raise LimitError(
            f"the formula of a dynamic size has grown past the limit of {LONGEST_FORMULA:,} characters. "
            "Give the inputs fixed shapes"
        )


@dataclass
class _Spent:
    layers: int = 0
    folded_bytes: int = 0
    folding_steps: int = 0
    stored_bytes: int = 0


_spent: contextvars.ContextVar[_Spent | None] = contextvars.ContextVar("spent", default=None)


@contextlib.contextmanager
def counting() -> Iterator[None]:
    """Around the lowering of one model."""
    token = _spent.set(_Spent())
    try:
        yield
    finally:
        _spent.reset(token)


def count_stored(size_bytes: int) -> None:
    if spent := _spent.get():
        spent.stored_bytes += size_bytes


def count_layers(count: int = 1) -> None:
    if spent := _spent.get():
        spent.layers += count
        check_layers(spent.layers)


def afford_folding(steps: int, operand_bytes: int) -> bool:
    """Whether a constant may take that much work, which is then counted. If not, the engine is to compute it.

    After lowering there is no running total, and each is held to what its own operands allow.
    """
    spent = _spent.get() or _Spent(stored_bytes=operand_bytes)
    left = FREE_FOLDING_STEPS + FOLDING_STEPS_PER_STORED_BYTE * spent.stored_bytes - spent.folding_steps
    if steps > max(left, ALWAYS_FOLDED_STEPS):
        return False
    spent.folding_steps += steps
    return True


def count_folded(size_bytes: int) -> None:
    if spent := _spent.get():
        spent.folded_bytes += size_bytes
        if spent.folded_bytes > FREE_FOLDED_BYTES + FOLDED_PER_STORED_BYTE * spent.stored_bytes:
            raise LimitError(
                f"the constants that the model computes pass the limit of 1 GiB plus {FOLDED_PER_STORED_BYTE} times "
                "its weights. Make the largest an input, or store it as weights"
            )
