"""Sizes from the contents of tensors. Unless they follow from shapes, the host reads them during the run."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from tensorkiln.constants.tracing import node_of
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.fold import fold, size_elements, size_tensor, sketching
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core, views
from tensorkiln.ir.ops.core import Extent
from tensorkiln.ir.ranges import value_range
from tensorkiln.ir.sizes import Shape, Size

MOST_READ_ELEMENTS = 64
WIDER_BOUND = "Rebuild with a wider bound for that name. One with a min, opt and max can be negative."
_LARGEST_SIZE = 2**30
_MOST_COMPARED_READS = 32
_MOST_COMPARED_STEPS = 64
_PURE = primitives.Reindex, primitives.Elementwise, primitives.Reduce, primitives.SizeTensor, primitives.Iota


def known_sizes(value: Value, role: str, *, signed: bool = False) -> Shape:
    """The elements of an integer tensor. Raises NotKnownError if they depend on data and have no bound.

    If they are `signed`, as pads are, the bound that is asked for takes negative numbers too.
    """
    _check_integers(value, role)
    return size_elements(_resolved(value, role, signed=signed))


def extents(shape: Value, role: str = "the shape") -> Shape:
    """Known sizes that can't be negative."""
    found = known_sizes(shape, role)
    for extent in found:
        core.require_at_least(extent, 0, "a size of {left} is asked for")
    return found


def one_size(value: Value, role: str, *, signed: bool = False) -> Size:
    return known_sizes(views.reshape(value, ()), role, signed=signed)[0]


def clamped_sizes(value: Value, role: str, limits: Sequence[Extent]) -> Shape:
    """The elements, where any beyond its limits would have the same effect as the limit. They need no bound."""
    _check_integers(value, role)
    value = core.scope().reads.get(value, value)
    if _is_known(value):
        return size_elements(value)
    flat = views.reshape(arithmetic.cast(value, DType.INT64), (len(limits),))
    if isinstance(value.primitive, primitives.Concat) and all(part.rank == 1 for part in value.operands):
        starts = itertools.accumulate((sizes.low(part.shape[0]) for part in value.operands), initial=0)
        spans = zip(value.operands, itertools.pairwise(starts), strict=True)
        return tuple(size for part, (start, stop) in spans for size in clamped_sizes(part, role, limits[start:stop]))
    least, most = (core.constant([limit[end] for limit in limits], DType.INT64) for end in (0, 2))
    clipped = arithmetic.clip(flat, least, most)
    # Exporters count a mask's elements again for each tensor that it indexes.
    for earlier, found in itertools.islice(reversed(core.scope().reads.items()), _MOST_COMPARED_READS):
        if _is_same_work(earlier, clipped):
            return size_elements(found)
    return size_elements(read(clipped, limits, core.layer_name()))


def _is_same_work(one: Value, other: Value) -> bool:
    """Whether a few equal steps make both from the same values."""
    pending = [(one, other)]
    for left, right in itertools.islice(pending, _MOST_COMPARED_STEPS):
        if left is not right:
            if (step := _step_of(left)) is None or step != _step_of(right):
                return False
            pending += zip(left.operands, right.operands, strict=True)
    return len(pending) <= _MOST_COMPARED_STEPS


def _step_of(value: Value) -> object:
    """None for what the runtime does, and for a constant that is large or that a refit may change."""
    match value.primitive:
        case primitives.Constant(array) if array.size <= MOST_READ_ELEMENTS and node_of(array) is None:
            return array.tobytes(), value.dtype, value.shape
        case own if isinstance(own, _PURE):
            return primitives.value_number_key(own), value.dtype, value.shape, len(value.operands)
    return None


def trip_count(value: Value, typical: int, unlimited: int) -> Size:
    value = views.reshape(value, ())
    if _is_known(core.scope().reads.get(value, value)):
        return one_size(value, "the trip count")
    _check_integers(value, "the trip count")
    most = int(min(max(value_range(value)[1], 0), unlimited))
    clipped = arithmetic.clip(arithmetic.cast(value, DType.INT64), 0, unlimited)
    return size_elements(read(clipped, [(0, typical, most)], core.layer_name()))[0]


def selected_count(value: Value, most: Size) -> Size:
    """Like `count`, for the size of a layer's result, which the user may bound."""
    bound = core.layer_bound()
    if bound is None or _is_known(value):
        return count(value, most)
    return size_elements(
        read(value, [(0, sizes.typical(most), min(bound[2], sizes.high(most)))], core.layer_name(), WIDER_BOUND)
    )[0]


def count(value: Value, most: Size, typical: int | None = None) -> Size:
    """A number from 0 to `most` that has been computed, such as how many elements pass a test."""
    # With no profile yet, a product of dynamic sizes may have a bound beyond 64 bits.
    high = min(sizes.high(most), _LARGEST_SIZE) if sketching.get() else sizes.high(most)
    (found,) = clamped_sizes(
        value, "a count", [(0, sizes.typical(most) if typical is None else min(typical, high), high)]
    )
    return found


def flag(value: Value) -> Size:
    """A condition as 0 or 1."""
    if value.dtype is not DType.BOOL:
        raise ModelError(f"a condition must be bool, not {value.dtype}")
    parts = _conjuncts(views.reshape(value, ()))
    known, from_data = list(filter(_is_known, parts)), [part for part in parts if not _is_known(part)]
    # Kept apart, a test of a counter still bounds a loop that data may end sooner.
    tests = [*known, functools.reduce(arithmetic.both, from_data)] if known and from_data else [value]
    flags = (count(views.reshape(arithmetic.cast(test, DType.INT64), ()), 1) for test in tests)
    return functools.reduce(sizes.minimum, flags)


def _conjuncts(value: Value) -> list[Value]:
    found: list[Value] = []
    pending = [value]
    for item in pending:
        if views.is_reshape(item) or item.primitive == primitives.Elementwise(Function.AND):
            pending += [operand for operand in item.operands if operand not in pending]
        else:
            found.append(item)
    return found


def read(value: Value, limits: Sequence[Extent], label: str, advice: str = "") -> Value:
    """`value` as a tensor of sizes. A run in which an element is outside its limits fails, with the advice."""
    labels = [label] if len(limits) == 1 else [f"{label}[{place}]" for place in range(len(limits))]
    symbols = tuple(core.unknown(name, *limit) for name, limit in zip(labels, limits, strict=True))
    core.perform(control.Read((), symbols, advice), [arithmetic.cast(value, DType.INT64)])
    elements = [symbol.low if symbol.low == symbol.high else symbol for symbol in symbols]
    core.scope().reads[value] = size_tensor(elements, value.shape, value.dtype)
    return core.scope().reads[value]


def element_count(value: Value) -> int | None:
    """How many sizes a tensor holds, if it is an integer one that is small enough to hold sizes."""
    total = sizes.product(value.shape)
    return total if value.dtype.is_integer and isinstance(total, int) and total <= MOST_READ_ELEMENTS else None


def _check_integers(value: Value, role: str) -> None:
    if not value.dtype.is_integer:
        raise ModelError(f"{role} must be integers, not {value.dtype}")


def _is_known(value: Value) -> bool:
    return isinstance(value.primitive, primitives.Constant | primitives.SizeTensor) or 0 in value.shape


def _resolved(value: Value, role: str, *, signed: bool) -> Value:
    value = core.scope().reads.get(value, value)
    if _is_known(value):
        return value
    total = element_count(value)
    if total is None:
        raise core.NotKnownError(f"{role} must be at most {MOST_READ_ELEMENTS} numbers, and always as many", value)
    # Only the parts of a shape that come from data are read, so the others keep their meaning.
    if parts := _parts(value):
        try:
            folded = _refolded(value, {part: _resolved(part, role, signed=signed) for part in parts})
        except core.UnboundedError as error:
            if (element_count(parts[0]) or 0) > total:
                error.holders = [value]  # The elements that are not picked could be anything.
            elif parts == error.holders[-1:] and not getattr(value.primitive, "conditions", ()):
                error.holders.append(value)
            raise
        if _is_known(folded):
            return folded
    return read(value, [_limits(value, role, signed=signed)] * total, core.layer_name(), WIDER_BOUND)


def _parts(value: Value) -> list[Value]:
    """The tensors whose elements it passes on, if it does no more than that."""
    parts: Sequence[Value] = ()
    match value.primitive, value.operands:
        case primitives.Concat(), operands:
            parts = operands
        case primitives.Reindex(), (source, *positions) if all(map(_is_known, positions)):
            parts = [source]
        case primitives.Elementwise(Function.CAST), (source,) if source.dtype.bits <= value.dtype.bits:
            parts = [source]
        case primitives.Elementwise(Function.WHERE), (test, stand_in, source) if _is_known(stand_in):
            # PyTorch exports expand with where(shape == -1, 1, shape).
            is_equality = test.primitive == primitives.Elementwise(Function.EQUAL)
            parts = [source] * (is_equality and test.operands[0] is source and _is_known(test.operands[1]))
    return list(parts) if all(element_count(part) is not None for part in parts) else []


def _refolded(value: Value, known: Mapping[Value, Value]) -> Value:
    if value in known or _is_known(value):
        return known.get(value, value)
    return fold(value.with_operands([_refolded(operand, known) for operand in value.operands]))


def _limits(value: Value, role: str, *, signed: bool) -> Extent:
    least, most = value_range(value)
    if sketching.get():
        most = min(most, _LARGEST_SIZE)
    elif max(-least, abs(most)) > _LARGEST_SIZE and (bound := core.layer_bound()):
        return bound
    if not abs(most) <= _LARGEST_SIZE:
        raise core.UnboundedError(role, value, is_signed=signed and least < 0)
    high = math.ceil(most)
    return math.floor(least) if least >= -_LARGEST_SIZE else min(0, high), high, high
