"""The user's bounds on sizes that come from data: an integer tensor's contents, or a layer's count."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.config import BoundOrRange
from tensorkiln.errors import BuildError
from tensorkiln.ir import primitives
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value, ordered
from tensorkiln.ir.ops import core, data_dependent_sizes
from tensorkiln.ir.ranges import value_range
from tensorkiln.network.network import Network
from tensorkiln.shape_names import flag_value

_FOLDED = (primitives.Constant, primitives.SizeTensor, primitives.Concat, primitives.Elementwise, primitives.Reduce)


@dataclass(frozen=True)
class Bound:
    """Each has a number for every element, or one for them all."""

    low: tuple[int, ...]
    typical: tuple[int, ...]
    high: tuple[int, ...]

    def limits(self, name: str, value: Value) -> list[core.Extent]:
        count = data_dependent_sizes.element_count(value)
        if count is None:
            raise BuildError(
                f"A bound is given for {name!r}, which is {value}. Only an integer tensor with a fixed shape and at "
                f"most {data_dependent_sizes.MOST_READ_ELEMENTS} elements can have one."
            )
        if len(self.high) not in (1, count):
            raise BuildError(f"The bound for {name!r} has {len(self.high)} numbers, but the tensor has {count}.")
        limits = list(zip(self.low, self.typical, self.high, strict=True)) * (count // len(self.high))
        least, most = int(value.dtype.lowest), int(value.dtype.highest)
        return [(max(low, least), min(max(usual, least), most), min(high, most)) for low, usual, high in limits]

    @property
    def as_option(self) -> BoundOrRange:
        """The shortest way to give it."""
        return self.high[0] if self.low == (0,) and self.typical == self.high else [self.low, self.typical, self.high]

    @property
    def extent(self) -> core.Extent:
        """For all the elements together."""
        return min(self.low), max(self.typical), max(self.high)


@dataclass(frozen=True)
class MissingBound:
    reason: str
    """The layer that needs it, and what for."""
    name: str
    """The tensor that holds the size, or else the layer."""
    is_signed: bool = False
    inputs: Mapping[str, bool] = field(default_factory=dict)
    """The inputs whose bounds would do instead, and whether each may be negative."""


def missing_bound(reason: str, error: core.UnboundedError, names: Mapping[Value, str], layer: str) -> MissingBound:
    held = (names[value] for value in error.holders if value in names and value.operands)
    sources = ordered([error.value])
    if not all(map(_could_be_size, sources)):
        return MissingBound(reason, next(held, layer), error.is_signed)
    is_signed = error.is_signed or not all(map(_keeps_sign, sources))
    inputs = {names[value]: is_signed and value.dtype.lowest < 0 for value in sources if is_input(value)}
    return MissingBound(reason, next(held, layer), error.is_signed, inputs)


def is_input(value: Value) -> bool:
    return type(value.primitive) is primitives.Input


def _could_be_size(value: Value) -> bool:
    """Whether it would fold, once the inputs' elements are sizes."""
    if is_input(value):
        return data_dependent_sizes.element_count(value) is not None
    if isinstance(value.primitive, primitives.Reindex):
        return all(positions.array is not None for positions in value.operands[1:])
    return isinstance(value.primitive, _FOLDED) and not value.dtype.is_float


def _keeps_sign(value: Value) -> bool:
    """Whether a result that is not negative comes, in practice, of inputs that are not."""
    if isinstance(value.primitive, primitives.Elementwise):
        scales = value.primitive.function in (Function.MULTIPLY, Function.DIVIDE)
        factors = (
            value_range(operand)[0] for operand in value.operands if not operand.operands and not is_input(operand)
        )
        return value.primitive.function is Function.CAST or (scales and min(factors, default=0) >= 0)
    return not isinstance(value.primitive, primitives.Reduce) or is_input(value.operands[0])


def bound_text(name: str, given: BoundOrRange) -> str:
    """As the flag --bound takes it."""
    bound = parse_bound(name, given)
    rows = [bound.high] if isinstance(bound.as_option, int) else [bound.low, bound.typical, bound.high]
    return flag_value(name, rows)


def boundable_names(network: Network) -> list[str]:
    names = [entry.tensor.name for entry in network.inputs]
    for layer in network.all_layers():
        names += [tensor.name for tensor in layer.outputs if tensor] + [layer.name]
    return names


def parse_bounds(network: Network, given: Mapping[str, BoundOrRange]) -> dict[str, Bound]:
    names = boundable_names(network) if given else []
    for name in given:
        if name not in names:
            close = "".join(f" Did you mean {other!r}?" for other in difflib.get_close_matches(str(name), names, 1))
            raise BuildError(
                f"A bound is given for {name!r}, which is neither a tensor nor a layer of the model.{close}"
            )
    return {name: parse_bound(name, bound) for name, bound in given.items()}


def parse_bound(name: str, given: Any) -> Bound:
    try:
        rows = given if hasattr(given, "__len__") else [given]
        if not hasattr(rows[0], "__len__"):
            rows = [[min(number, 0) for number in rows], rows, rows]
        bound = Bound(*(tuple(map(operator.index, row)) for row in rows))
        triples = list(zip(bound.low, bound.typical, bound.high, strict=True))
    except (TypeError, ValueError, LookupError):
        triples = []
    if not triples or not all(-(2**31) <= low <= usual <= high < 2**31 for low, usual, high in triples):
        raise BuildError(
            f"The bound given for {name!r} is {given!r}. Give the most that it can be, such as 1000 or (480, 640); "
            "or three such tuples in the order min, opt, max."
        )
    return bound
