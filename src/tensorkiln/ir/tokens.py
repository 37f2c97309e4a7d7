"""Following the two axes of a padding mask, the sequence and the position in it, through a graph.

The index of an arbitrary element of one token is put through a primitive, and the indices that it reads say where each
operand has that token. So it does not matter how an exporter has joined, split or ordered the dimensions.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.graph import ModelGraph, Value, axes_of, binding
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.sizes import Axis, Shape, Size


class Role(enum.Enum):
    SEQUENCE = "sequence"
    POSITION = "position"


K = TypeVar("K")
Factor: TypeAlias = "Size | Role"


@dataclass(frozen=True)
class TokenAxes:
    """Where a tensor has its tokens: each dimension as a product, such as sequences times heads. None is of size 1."""

    factors: tuple[tuple[Factor, ...], ...]

    def has_role(self, dimension: int) -> bool:
        return any(isinstance(factor, Role) for factor in self.factors[dimension])

    def shape(self, extents: Mapping[Role, Size]) -> Shape:
        return tuple(sizes.product(_put(own, extents)) for own in self.factors)

    def joined(self, digits: Sequence[Shape], extents: Mapping[Role, Size]) -> Shape:
        """The index that has a digit for each factor."""
        pairs = zip(digits, self.factors, strict=True)
        return tuple(sizes.flatten_index(own, _put(factors, extents)) for own, factors in pairs)

    def split(self, index: Shape, extents: Mapping[Role, Size]) -> list[Shape]:
        pairs = zip(index, self.factors, strict=True)
        return [sizes.split_index(position, _put(factors, extents)) for position, factors in pairs]

    def roles_at(self, index: Shape, extents: Mapping[Role, Size]) -> dict[Role, Size]:
        """The sequence and the position that an element is of."""
        pairs = zip(itertools.chain(*self.factors), itertools.chain(*self.split(index, extents)), strict=True)
        return dict.fromkeys(Role, 0) | {factor: digit for factor, digit in pairs if isinstance(factor, Role)}


def undivided(extent: Size) -> tuple[Factor, ...]:
    """The factors of a dimension that has no role."""
    return () if extent == 1 else (extent,)


def _put(factors: Sequence[Factor], values: Mapping[Role, Size]) -> Shape:
    return tuple(values[own] if isinstance(own, Role) else own for own in factors)


class Tokens:
    """Those of a graph that has a padding mask."""

    def __init__(self, graph: ModelGraph) -> None:
        assert graph.padding_mask is not None
        self.input, self.real = graph.inputs[graph.padding_mask.name], graph.padding_mask.real
        self._unmasked = {graph.inputs[name] for name in graph.padding_mask.unmasked}
        with core.building(graph.padding_mask.name):
            self.mask = views.reshape(self.input, (self.input.shape[0], self.input.shape[-1]))
        self.extents = dict(zip(Role, self.mask.shape, strict=True))
        self.token = dict(zip(Role, axes_of(self.mask.shape, "token"), strict=True))
        """An arbitrary one."""
        self._known: dict[tuple[Value, TokenAxes], bool] = {}
        # Layers repeat, so most questions have been asked before.
        self.element, self.axes_at = functools.cache(self._element), functools.cache(self._axes_at)
        self.candidates = functools.cache(self._candidates)

    def digits(self, axes: TokenAxes) -> list[Shape]:
        """Of an arbitrary element of the token."""
        return [
            tuple(
                self.token[own] if isinstance(own, Role) else Axis(f"digit{dimension}_{place}", own)
                for place, own in enumerate(factors)
            )
            for dimension, factors in enumerate(axes.factors)
        ]

    def _element(self, axes: TokenAxes) -> Shape:
        return axes.joined(self.digits(axes), self.extents)

    def is_in(self, *given: Size) -> bool:
        """Whether any of them depends on the token."""
        return any(not sizes.variables(size).isdisjoint(self.token.values()) for size in given)

    def _axes_at(self, shape: Shape, index: Shape) -> TokenAxes | None:
        """Those by which that element is one of the token's, if there are any."""
        factors = [self._factors(*pair) or undivided(pair[0]) for pair in zip(shape, index, strict=True)]
        roles = collections.Counter(own for own in itertools.chain(*factors) if isinstance(own, Role))
        is_whole = all(roles[role] == (self.extents[role] != 1) for role in Role)
        return TokenAxes(tuple(factors)) if is_whole else None

    def _factors(self, extent: Size, position: Size) -> tuple[Factor, ...] | None:
        """Of one dimension, if the token's axes are whole digits of that position."""
        present = {role: axis for role, axis in self.token.items() if axis in sizes.variables(position)}
        strides = {role: sizes.stride_along(position, axis) for role, axis in present.items() if isinstance(axis, Axis)}
        factors: list[Factor] = []
        for role in sorted(strides, key=lambda role: -sizes.high(strides[role] or 0)):
            stride = strides[role]
            if stride is None or (outer := sizes.divide_exactly(extent, stride * self.extents[role])) is None:
                return None
            factors, extent = [*factors, outer, role], stride
        found = tuple(own for own in (*factors, extent) if own != 1)
        digits = TokenAxes((found,)).roles_at((position,), self.extents)
        return found if all(digits[role] == axis for role, axis in present.items()) else None

    def _candidates(self, shape: Shape) -> list[TokenAxes]:
        """The ways that a shape may hold tokens in, with each role first or last in its dimension."""
        found = [TokenAxes(tuple(map(undivided, shape)))]
        for role in (role for role in Role if self.extents[role] != 1):
            found = [own for axes in found for own in self._with_role(axes, role)]
        return sorted(dict.fromkeys(found), key=lambda axes: max(map(len, axes.factors)))

    def _with_role(self, axes: TokenAxes, role: Role) -> Iterator[TokenAxes]:
        for dimension, factors in enumerate(axes.factors):
            for place, factor in enumerate(factors):
                if isinstance(factor, Role) or (rest := sizes.divide_exactly(factor, self.extents[role])) is None:
                    continue
                for parts in ((role, rest), (rest, role)):
                    own = tuple(part for part in (*factors[:place], *parts, *factors[place + 1 :]) if part != 1)
                    yield TokenAxes((*axes.factors[:dimension], own, *axes.factors[dimension + 1 :]))

    def operand_axes(self, value: Value, axes: TokenAxes) -> list[TokenAxes | None]:
        """For each operand, where it has the token, if the token's elements of the value read no others of it."""
        indices = operand_indices(value, self.element(axes))
        if indices is None:
            return [None] * len(value.operands)
        return [self.axes_at(operand.shape, index) for operand, index in zip(value.operands, indices, strict=True)]

    def axes_of(self, value: Value) -> TokenAxes | None:
        """Where it has tokens, if it does. Sizes alone don't tell, as a width may equal the length."""
        return next((axes for axes in self.candidates(value.shape) if self.leads_to_input(value, axes)), None)

    def keeps_apart(self, value: Value) -> bool:
        """Whether it has tokens, each of which is made from the same token of an operand."""
        return (axes := self.axes_of(value)) is not None and any(self.operand_axes(value, axes))

    def leads_to_input(self, value: Value, axes: TokenAxes) -> bool:
        """Whether those tokens can be followed back to an input's."""
        pending, seen = [(value, axes)], {(value, axes)}
        while pending:
            item, own = pending.pop()
            if self._known.get((item, own)) or self._start_at(item, own):
                self._known[value, axes] = True
                return True
            if (item, own) not in self._known:
                further = [pair for pair in self._sources(item, own) if pair not in seen]
                seen.update(further)
                pending += further
        self._known |= dict.fromkeys(seen, False)
        return False

    def _start_at(self, value: Value, axes: TokenAxes) -> bool:
        """They can't be followed into a body or a scatter, where a dynamic length or a loop's steps must tell."""
        match value.primitive:
            case primitives.Input():
                return value not in self._unmasked and [axes] == self.candidates(value.shape)[:1]
            case control.Result(place) if isinstance(loop := value.operands[0].primitive, control.Loop):
                return place >= loop.carried and axes.factors[0] == (Role.POSITION,)
            case control.Result() | primitives.Update():
                return not isinstance(self.extents[Role.POSITION], int)
        return False

    def _sources(self, value: Value, axes: TokenAxes) -> Iterator[tuple[Value, TokenAxes]]:
        """A scan or a padded convolution mixes tokens, but has a result for each."""
        pairs = list(zip(value.operands, self.operand_axes(value, axes), strict=True))
        if isinstance(value.primitive, primitives.Scan):
            pairs.append((value.operands[0], axes))
        if isinstance(value.primitive, primitives.Convolution):
            data = value.operands[0]
            while isinstance(view := data.primitive, primitives.Reindex) and view.conditions:
                data = data.operands[0]
            if (data.shape[:1], data.shape[2:]) == (value.shape[:1], value.shape[2:]):
                pairs.append((data, self.axes_at(data.shape, views.replaced(self.element(axes), 1, 0))))
        return ((source, found) for source, found in pairs if found)

    def is_real(self) -> Value:
        return op.equal(self.mask, self.real)

    def spread(self, flags: Value, shape: Shape, axes: TokenAxes) -> Value:
        """A tensor like the mask, as one that broadcasts to a shape with those tokens."""
        own = tuple(extent if axes.has_role(dimension) else 1 for dimension, extent in enumerate(shape))
        return views.reindex(flags, own, list(axes.roles_at(axes_of(own), self.extents).values()))

    def zeroed(self, value: Value, axes: TokenAxes | None) -> Value:
        """With zeros at its padded tokens, if it has tokens."""
        return op.where(self.spread(self.is_real(), value.shape, axes), value, 0) if axes else value


def without_padding(graph: ModelGraph, values: Mapping[K, Value]) -> dict[K, Value]:
    """With zeros at padded tokens, if the graph has a padding mask."""
    if graph.padding_mask is None:
        return dict(values)
    tokens = Tokens(graph)
    with core.within(core.Scope()), core.building(graph.padding_mask.name):
        return {name: tokens.zeroed(value, tokens.axes_of(value)) for name, value in values.items()}


def operand_indices(value: Value, at: Shape) -> list[Shape] | None:
    """For each operand, the index of any one of the elements that the result's element `at` is made from."""
    shapes = [operand.shape for operand in value.operands]

    def across(dimensions: Sequence[int], shape: Shape) -> Shape:
        return tuple(Axis(f"term{place}", shape[place]) if place in dimensions else own for place, own in enumerate(at))

    match value.primitive:
        case primitives.Elementwise() | primitives.Copy():
            indices = [at] * len(shapes)
        case primitives.Reindex(index):
            moved = sizes.reindexed(index, binding(value.axes, at))
            indices = [moved, *[at] * (len(shapes) - 1)]
        case primitives.Reduce(axes=dimensions):
            indices = [across(dimensions, shapes[0])]
        case primitives.Concat(dimension) | primitives.RowWise(dimension):
            indices = [across([dimension], shape) for shape in shapes]
        case primitives.MatMul() | primitives.Scores() | primitives.Attention(sequences=None):
            indices = [across([value.rank - 1], shapes[0]), across([value.rank - 2], shapes[1])]
        case primitives.Convolution() if set(shapes[1][2:]) == {1} and shapes[0][2:] == value.shape[2:]:
            indices = [across([1], shapes[0]), axes_of(shapes[1], "term")]
        case _:
            return None
    return list(map(views.broadcast_index, shapes, indices))
