"""The tensor graph: immutable values, each a primitive applied to other values."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

from tensorkiln.constants.nodes import is_guarding
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import limits, sizes
from tensorkiln.ir.assumptions import Assumptions
from tensorkiln.ir.functions import Function
from tensorkiln.ir.primitives import Aggregate, Constant, Elementwise, Primitive
from tensorkiln.ir.sizes import Axis, Shape, Size
from tensorkiln.ir.state import ModelState
from tensorkiln.traversal import post_order

next_serial = itertools.count().__next__


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, and how it is computed. Values are compared by identity."""

    primitive: Primitive
    operands: tuple[Value, ...]
    dtype: DType
    shape: Shape
    layers: tuple[str, ...] = ()
    """The names of the model's layers that this value does the work of."""
    serial: int = field(init=False, default_factory=next_serial)
    """Later values have higher ones, which tells a body's own values from those that it captures."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> Shape:
        return axes_of(self.shape)

    @property
    def array(self) -> Array | None:
        """The contents, if this is a constant."""
        return self.primitive.array if isinstance(self.primitive, Constant) else None

    @property
    def function(self) -> Function | None:
        """What it applies, if it is elementwise."""
        return self.primitive.function if isinstance(self.primitive, Elementwise) else None

    def with_operands(self, operands: Sequence[Value]) -> Value:
        if all(new is old for new, old in zip(operands, self.operands, strict=True)):
            return self
        return dataclasses.replace(self, operands=tuple(operands))

    def __repr__(self) -> str:
        if isinstance(self.primitive, Aggregate):
            return "a sequence"
        return f"{self.dtype}{sizes.show(self.shape)}"


def axes_of(shape: Sequence[Size], prefix: str = "i") -> Shape:
    """The index of an arbitrary element, as primitives spell it: an axis a dimension, or 0 for size 1."""
    limits.check_rank(len(shape), limits.MOST_INNER_RANK)
    return tuple(0 if extent == 1 else Axis(f"{prefix}{place}", extent) for place, extent in enumerate(shape))


def binding(axes: Sequence[Size], index: Sequence[Size]) -> dict[sizes.Atom, Size]:
    """The substitution that moves `axes` to `index`."""
    return {axis: position for axis, position in zip(axes, index, strict=True) if isinstance(axis, Axis)}


@dataclass(frozen=True)
class Guard:
    """A relation between sizes that could not be proved, and so is checked before each run."""

    left: Size
    relation: str
    """Either == or >=."""
    right: Size
    message: str
    """The complaint; {left} and {right} stand for the values."""
    layer: str
    """Empty if it is the whole model's."""
    advice: str = ""

    @property
    def holds_typically(self) -> bool:
        excess = sizes.typical(self.left - self.right)
        return excess == 0 if self.relation == "==" else excess >= 0


@dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    guards: tuple[Guard, ...] = ()
    effects: tuple[Value, ...] = ()
    """The values that give unknown sizes theirs. They run in this order, each before anything uses its sizes."""
    names: Mapping[Value, str] = field(default_factory=dict)
    """The model's names for its tensors."""

    def values(self) -> list[Value]:
        """Every value that the effects and outputs need, in an order that they can be computed in."""
        return ordered([*self.effects, *self.outputs.values()])

    def users(self) -> dict[Value, list[Value]]:
        """The distinct users of each value, both in the order of `values`."""
        users: dict[Value, list[Value]] = {value: [] for value in self.values()}
        for value in users:
            for operand in dict.fromkeys(value.operands):
                users[operand].append(value)
        return users

    def transform(self, change: Callable[[Value, Value], Value]) -> Self:
        """Rebuild the graph. `change` gets each value with its new operands, and then as it was."""
        replaced: dict[Value, Value] = {}
        for value in self.values():
            replaced[value] = change(value.with_operands([replaced[old] for old in value.operands]), value)
        return dataclasses.replace(
            self,
            outputs={name: replaced[old] for name, old in self.outputs.items()},
            effects=tuple(replaced[old] for old in self.effects),
            names={replaced[old]: name for old, name in self.names.items() if old in replaced},
        )

    def with_input(self, name: str, port: Value, computed: Value) -> Self:
        """The input becomes `port`, and its users read what is `computed` from that."""
        graph = self.transform(lambda value, _: computed if value is self.inputs[name] else value)
        return dataclasses.replace(graph, inputs={**self.inputs, name: port})

    def __str__(self) -> str:
        numbers = {value: f"%{number}" for number, value in enumerate(self.values())}
        lines = [
            f"{number}: {value} = {value.primitive} {' '.join(numbers[operand] for operand in value.operands)}"
            for value, number in numbers.items()
        ]
        lines += [f"output {name!r} = {numbers[value]}" for name, value in self.outputs.items()]
        return "\n".join(line.rstrip() for line in lines)


@dataclass(frozen=True)
class PaddingMask:
    """An input of zeros and ones. Its first dimension is the sequence, its last the position, and any others are 1."""

    name: str
    real: int = 1
    """What it holds for the tokens that are not padding."""
    unmasked: frozenset[str] = frozenset()
    """The inputs whose tokens are not its own, whatever their shapes, such as a decoder's beside an encoder's mask."""


@dataclass(frozen=True)
class ModelGraph(Graph):
    """The graph of a whole model, rather than of a branch or a loop's body."""

    input_sizes: Mapping[str, tuple[sizes.Symbol, ...]] = field(default_factory=dict)
    """For each input whose contents are sizes, a symbol an element."""
    wide_layers: frozenset[str] = frozenset()
    """The layers whose formulas need all of float32's precision."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For a tensor that is another unchanged, such as an Identity's result, the name that both go by."""
    assumptions: Assumptions = field(default_factory=Assumptions)
    state: ModelState = field(default_factory=ModelState)
    """Those of its inputs and outputs that a context keeps."""
    padding_mask: PaddingMask | None = None
    notes: tuple[str, ...] = ()
    """What the passes warn the user of."""

    @property
    def given_inputs(self) -> dict[str, Value]:
        kept = {tensor.input for tensor in self.state.tensors}
        return {name: value for name, value in self.inputs.items() if name not in kept}

    @property
    def returned_outputs(self) -> dict[str, Value]:
        kept = {tensor.output for tensor in self.state.tensors}
        return {name: value for name, value in self.outputs.items() if name not in kept}


T = TypeVar("T")
AnyGraph = TypeVar("AnyGraph", bound=Graph)


def remembered(function: Callable[[Value], T]) -> Callable[[Value], T]:
    """Keeps each result for as long as its value exists. One that left no guards serves only work that needs none."""
    caches = {is_guarded: weakref.WeakKeyDictionary[Value, T]() for is_guarded in (False, True)}

    def result(value: Value) -> T:
        known = caches[is_guarding.get()]
        return known[value] if value in known else known.setdefault(value, function(value))

    return result


def ordered(roots: Iterable[Value], *, stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """The roots and what they depend on, operands first, leaving out the values that `stop` holds for."""
    return [value for value in post_order(roots, stop) if not stop(value)]
