"""The base of the op builders: inputs, constants, the current layer and graph, and shape guards."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.constants.tracing import as_array
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.assumptions import Assumptions
from tensorkiln.ir.fold import fixed_contents, fold, is_fixed, size_tensor, sketching
from tensorkiln.ir.graph import Guard, Value, axes_of
from tensorkiln.ir.sizes import Shape, Size

T = TypeVar("T")
Extent = tuple[int, int, int]
"""The least, the typical and the most."""


class MismatchError(ModelError):
    """Sizes don't fit together."""


class NotKnownError(ModelError):
    """The contents of `value` decide a size, and the build would have to know them."""

    def __init__(self, message: str, value: Value) -> None:
        super().__init__(message)
        self.value = value


class UnboundedError(NotKnownError):
    """A bound would do, on any of the `holders`: tensors with just those contents, from `value` on."""

    def __init__(self, role: str, value: Value, *, is_signed: bool) -> None:
        super().__init__(f"{role} depends on data, and nothing bounds it", value)
        self.is_signed = is_signed
        self.holders = [value]


@dataclass
class Scope:
    """What lowering gathers for one graph: the model's own, a branch or a loop's body."""

    numbers: Iterator[int] = field(default_factory=itertools.count)
    """For new symbols."""
    layer_bounds: Mapping[str, Extent] = field(default_factory=dict)
    """By layer, the user's bound on a loop's iterations, on how many elements it selects, or on sizes that it reads."""
    used_bounds: set[str] = field(default_factory=set)
    draws: collections.Counter[str] = field(default_factory=collections.Counter)
    """How many random tensors each layer has made."""
    wide_layers: set[str] = field(default_factory=set)
    """The layers whose formulas need all of float32's precision."""
    assumptions: Assumptions = field(default_factory=Assumptions)
    counters: Shape = ()
    """Of the loops around it."""
    may_be_skipped: bool = False
    guards: dict[object, Guard] = field(default_factory=dict)
    minimums: list[Guard] = field(default_factory=list)
    """The guards that a size is at least another, and that every version of the graph has."""
    effects: list[Value] = field(default_factory=list)
    reads: dict[Value, Value] = field(default_factory=dict)
    """For each tensor that has been read, the sizes that it holds."""


_layers: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("layers", default=())
_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope")
scope = _scope.get


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def building(*layers: str) -> contextlib.AbstractContextManager[object]:
    """Attribute the values made inside the block to `layers`."""
    return _setting(_layers, layers)


def within(inner: Scope) -> contextlib.AbstractContextManager[Scope]:
    return _setting(_scope, inner)


def sketched() -> contextlib.AbstractContextManager[object]:
    return _setting(sketching, True)


def layers() -> tuple[str, ...]:
    return _layers.get()


def layer_name() -> str:
    return next(iter(_layers.get()), "")


def layer_bound() -> Extent | None:
    """The user's, for the layer that is being lowered."""
    if layer_name() in scope().layer_bounds:
        scope().used_bounds.add(layer_name())
    return scope().layer_bounds.get(layer_name())


def assumptions() -> Assumptions:
    return _scope.get(Scope()).assumptions


def decide_rank(test: Size, subject: str) -> bool:
    """The outcome, in this version of the graph, of a test on the input shapes that decides a tensor's rank."""
    complaint = (
        f"{subject} has another rank than at the opt shape, which changes an output's rank or does not fit the "
        "layers after it; build an engine for such shapes alone"
    )
    return decide(test, complaint)


def decide(test: Size, complaint: str) -> bool:
    """Its outcome in this version. The `complaint` is for the other outcome's runs, if they get no version."""
    if isinstance(test, int):
        return bool(test)
    outcome = assumptions().outcomes[test] = assumptions().forced.get(test, bool(sizes.typical(test)))
    require_equal(test, int(outcome), complaint)
    return outcome


def keep_precision() -> None:
    """Exempt the layer that is being lowered from half precision and TF32."""
    scope().wide_layers.add(layer_name())


def make(primitive: primitives.Primitive, operands: Sequence[Value], dtype: DType, shape: Sequence[Size]) -> Value:
    """A new value; a constant straight away if it can be."""
    return fold(Value(primitive, tuple(operands), dtype, tuple(shape), _layers.get()))


def stored(value: Value) -> Value:
    """The same, but kept in memory, so that its readers don't compute it again."""
    return Value(primitives.Copy(), (value,), value.dtype, value.shape, _layers.get())


def perform(primitive: control.Control, operands: Sequence[Value]) -> list[Value]:
    """The results of a step of the runtime's."""
    effect = Value(primitive, tuple(operands), DType.BOOL, (), _layers.get())
    scope().effects.append(effect)
    return [
        Value(control.Result(place), (effect,), dtype, shape, effect.layers)
        for place, (dtype, shape) in enumerate(primitive.results)
    ]


def unknown(label: str, low: int, typical: int, high: int) -> sizes.Symbol:
    return sizes.Unknown(next(scope().numbers), label, low, min(max(typical, low), high), high)


def constant(contents: ArrayLike, dtype: DType | None = None) -> Value:
    with np.errstate(over="ignore"):
        array = as_array(contents, dtype and dtype.numpy)
    return Value(primitives.Constant(array), (), DType.of(array.dtype), array.shape)


def size_scalar(size: Size, dtype: DType = DType.INT64) -> Value:
    return size_tensor([size], (), dtype)


def size_vector(elements: Sequence[Size]) -> Value:
    return size_tensor(elements, (len(elements),), DType.INT64)


def iota(index: Size, shape: Shape) -> Value:
    """The int64 tensor whose elements are `index`, an expression over `axes_of(shape)`."""
    return make(primitives.Iota(index), (), DType.INT64, shape)


def positions(shape: Sequence[Size], axis: int) -> Value:
    """0, 1, 2 and so on along one dimension of `shape`, and of size 1 in the others."""
    own = tuple(extent if place == axis % len(shape) else 1 for place, extent in enumerate(shape))
    return iota(axes_of(own)[axis], own)


def known_integers(value: Value, role: str) -> tuple[int, ...]:
    if not value.dtype.is_integer:
        raise ModelError(f"{role} must be integers, not {value.dtype}")
    return tuple(known_array(value, role).ravel().tolist())


def known_integer(value: Value, role: str) -> int:
    numbers = known_integers(value, role)
    if len(numbers) != 1:
        raise ModelError(f"{role} must be one number, not {len(numbers)}")
    return numbers[0]


def known_floats(value: Value, role: str) -> tuple[float, ...]:
    return tuple(float(element) for element in known_array(value, role).flat)


def known_array(value: Value, role: str) -> Array:
    if not is_fixed(value):
        raise NotKnownError(f"{role} must be constant", value)
    return fixed_contents(value)


def static(extents: Sequence[Size], role: str) -> tuple[int, ...]:
    """Sizes that have to be numbers, such as those of weights."""
    numbers = tuple(extent for extent in extents if isinstance(extent, int))
    if len(numbers) < len(extents):
        raise ModelError(f"{role} can't be dynamic, but is {sizes.show(extents)}; give the input one size there")
    return numbers


def normalise_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of {rank} dimensions")
    return axis % rank


def normalise_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    result = tuple(normalise_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ModelError(f"axes {list(axes)} name a dimension twice")
    return result


def require_equal(left: Size, right: Size, message: str) -> Size:
    """Make sure of `left == right`, now or before each run. Returns the simpler of the two."""
    if left != right:
        _guard(left, "==", right, message)
    return min(left, right, key=lambda size: (isinstance(size, sizes.Expr), sizes.high(size)))


def require_at_least(left: Size, right: Size, message: str) -> None:
    """Make sure of `left >= right`, now or before each run."""
    if not sizes.is_nonnegative(left - right):
        _guard(left, ">=", right, message)


def _guard(left: Size, relation: str, right: Size, message: str) -> None:
    guard, excess = Guard(left, relation, right, message, layer_name()), left - right
    if not guard.holds_typically:
        possible = sizes.high(excess) >= 0 and (relation == ">=" or sizes.low(excess) <= 0)
        if not (possible and (scope().may_be_skipped or sizes.unknowns(excess))):
            complaint = message.replace("{left}", str(sizes.typical(left))).replace(
                "{right}", str(sizes.typical(right))
            )
            raise MismatchError(complaint + " at the profile's middle (opt) shape" * isinstance(excess, sizes.Expr))
    is_new = scope().guards.setdefault((relation, excess), guard) is guard
    if is_new and relation == ">=" and not assumptions().may_affect(excess):
        scope().minimums.append(guard)
