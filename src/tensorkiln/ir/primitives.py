"""The few operations that every layer is lowered to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir.functions import Function
from tensorkiln.ir.packed_weights import Encoding
from tensorkiln.ir.sizes import Axis, Shape, Size


class Primitive:
    """What a value computes from its operands. Its type and shape are on the value."""


@dataclass(frozen=True)
class Input(Primitive):
    name: str


@dataclass(frozen=True)
class Parameter(Input):
    """An input of a branch or of a loop's body."""


@dataclass(frozen=True)
class StateInput(Input):
    """An input that a context keeps, so that nobody sees its shape."""


@dataclass(frozen=True)
class State(Primitive):
    """Two uint64s that random numbers are made from: a count that no two runs share, and a random key."""


@dataclass(frozen=True)
class Aggregate(Primitive):
    """A sequence, or an optional that is absent. It only exists while a model is lowered."""

    form: Literal["listed", "stacked", "ragged", "appended", "absent"] = "listed"
    """Its operands are its elements; or one tensor that stacks them; or such a stack, padded along the elements'
    `axis`, and their lengths there; or in a loop, what this iteration has added."""
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    array: Array

    def __repr__(self) -> str:
        return f"Constant({self.array.item()})" if self.array.size == 1 else "Constant()"


@dataclass(frozen=True)
class SizeTensor(Primitive):
    """A small tensor of sizes, such as a shape; row-major. A float one holds `elements / denominator`."""

    elements: tuple[Size, ...]
    denominator: int = 1


@dataclass(frozen=True)
class Iota(Primitive):
    """Each element is `index`, an expression over the value's own axes."""

    index: Size


@dataclass(frozen=True)
class Elementwise(Primitive):
    """Operands have the result's rank; their dimensions of size 1 broadcast."""

    function: Function


@dataclass(frozen=True)
class CheckIndex(Elementwise):
    """Equal checks of different layers are one check, with the first's message."""

    function: Function = Function.CHECK_INDEX
    message: str = field(default="", compare=False)


@dataclass(frozen=True)
class Unpack(Primitive):
    """The matrix that packed weights stand for. Its operands are their constant `Parts`, and it is never folded."""

    encoding: Encoding


@dataclass(frozen=True)
class Copy(Primitive):
    """The operand, stored again: in another order, type or place."""


@dataclass(frozen=True)
class Reindex(Primitive):
    """Every view, pad, window and gather: result[axes] = source[index].

    Operand 0 is the source. Any others are integer tensors that broadcast to the result; operand n's element
    is `lookups[n - 1]` in `index`, after it is clamped into that axis's range.
    """

    index: Shape
    conditions: Shape = ()
    """Where any of these is negative, the result is `fill`."""
    fill: float = 0
    lookups: tuple[Axis, ...] = ()
    inverse: Shape | None = None
    """Where each source element goes, over the source's axes, if every result element comes from exactly one
    and none goes to two places."""
    crops: bool = False
    """Whether `inverse` takes some source elements outside the result, which drops them."""
    sequences: Sequences | None = None
    """For a mask of scores that keeps packed sequences apart, which its attention takes over."""


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int


@dataclass(frozen=True)
class Reduce(Primitive):
    """The reduced dimensions stay, with size 1."""

    function: Function
    axes: tuple[int, ...]


@dataclass(frozen=True)
class RowWise(Primitive):
    """Makes each row along `axis` from the whole of the operand's. It leads a kernel, as an anchor does."""

    axis: int


@dataclass(frozen=True)
class Scan(RowWise):
    """Each element combined with all before it."""

    function: Function


@dataclass(frozen=True)
class Sort(RowWise):
    """The least elements in order, as many as the result's rows hold. They are signed integers of up to `bits` bits."""

    bits: int


@dataclass(frozen=True)
class Search(Primitive):
    """For each element of operand 1, how many are less in a sorted row: operand 0 has one more dimension, its last."""


@dataclass(frozen=True)
class Update(Primitive):
    """Work that changes a copy of its last operand in place."""


@dataclass(frozen=True)
class Scatter(Update):
    """result[index] = operand 0, over that operand's axes, where no condition is negative.

    Operands 1 and on give the `lookups`, as for a reindex. If every element gets written, no target follows them.
    """

    index: Shape
    conditions: Shape
    lookups: tuple[Axis, ...]
    function: Function | None = None
    """Combines what is there with the new element, instead of replacing it."""
    colliding: tuple[int, ...] = ()
    """With a function, the dimensions of operand 0 along which two elements may go to one place."""


@dataclass(frozen=True)
class Suppress(Update):
    """Rounds of greedy selection, over the states [rows, count].

    In each round, a row's first WAITING element i is KEPT, and drops every j where operand 0 holds at [row, i, j].
    """

    rounds: Size
    DROPPED, WAITING, KEPT = range(3)


@dataclass(frozen=True)
class Arithmetic:
    """How an anchor multiplies."""

    operands: DType
    tf32: bool = False

    @property
    def accumulator(self) -> DType:
        return DType.INT32 if self.operands is DType.INT8 else self.operands.computed_as

    def __repr__(self) -> str:
        short = self.operands.value.replace("bfloat", "bf").replace("float", "fp").partition("_")[0]
        return "tf32" if self.tf32 else short


@dataclass(frozen=True)
class Anchor(Primitive):
    """Work heavy enough to get a kernel of its own, which the elementwise work after it joins."""

    arithmetic: Arithmetic


@dataclass(frozen=True)
class Convolution(Anchor):
    """Data [batch, channels, *space] by weights [maps, channels / groups, *window], unpadded.

    Padding is a reindex of the data, which becomes part of the kernel's loads.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class MatMul(Anchor):
    """[*batch, m, k] by [*batch, k, n], of equal rank; batch dimensions of size 1 broadcast."""


@dataclass(frozen=True, eq=False)
class Scores(Primitive):
    """A matmul of queries and keys that exists only inside one attention kernel, and so equals no other."""

    arithmetic: Arithmetic


@dataclass(frozen=True)
class Sequences:
    """Queries and keys are the tokens of `count` sequences, end to end. A query sees a run of its own one's keys.

    The score's outermost selection has the start and the stop of that run as lookups, and neither ever falls.
    """

    count: Size
    most_queries: Size
    """Of one sequence. More only take longer."""
    most_keys: Size
    """That one query sees."""
    is_whole: bool
    """Whether each query sees all of its sequence's keys."""


@dataclass(frozen=True)
class Attention(Anchor):
    """The softmax of operand 0 along its rows, by operand 1. Operand 0 is elementwise work on one `Scores`."""

    zeroes_undefined_rows: bool
    """Whether a row whose softmax is NaN, as when all of it is masked, gives zeros."""
    sequences: Sequences | None = None
    """With these, operand 2 has a row for each: the start and stop of its queries, and of its keys. Its queries never
    meet another's values, so a NaN stays in its own sequence."""


def value_number_key(primitive: Primitive) -> object:
    """Equal for primitives that compute the same. 0.0 equals -0.0, but they are different fills."""
    return (primitive, repr(primitive.fill)) if isinstance(primitive, Reindex) else primitive
