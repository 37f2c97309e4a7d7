"""Skipping padding: the real tokens of all sequences are packed into one sequence, whose length comes from the mask.

A tensor whose padded tokens are dead is computed in that form. Attention takes each sequence apart, with a range of
keys for each query. Tensors are gathered into that form and out of it where they meet the rest of the graph.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.dtypes import DType
from tensorkiln.interfaces import option
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import is_fixed
from tensorkiln.ir.graph import Graph, ModelGraph, Value, axes_of, binding, ordered
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, views
from tensorkiln.ir.sizes import Atom, Axis, Shape, Size
from tensorkiln.ir.tokens import Role, TokenAxes, Tokens, operand_indices, undivided
from tensorkiln.passes.graph.attention import score_values
from tensorkiln.passes.graph.simplify import share_equal_values
from tensorkiln.passes.graph.token_liveness import Liveness
from tensorkiln.passes.graph.token_rows import WHOLE, Rows, row_count
from tensorkiln.passes.target_info import TargetInfo


def pack_tokens(graph: Graph, target_info: TargetInfo) -> Graph:
    """Changes rounding, as attention takes its keys in other blocks."""
    if not isinstance(graph, ModelGraph) or graph.padding_mask is None or (tokens := Tokens(graph)).mask.shape[1] == 1:
        return graph
    name, liveness = graph.padding_mask.name, Liveness(graph, tokens)
    chosen = _chosen(graph, tokens, liveness)
    graph = dataclasses.replace(graph, notes=(*graph.notes, *_notes(graph, tokens, liveness, chosen)))
    if not any(isinstance(value.primitive, primitives.Anchor) for value in chosen):
        return graph
    with core.within(core.Scope()) as scope, core.building(name):
        packer = _Packer(
            tokens, liveness, Rows(tokens, liveness.ends, row_count(graph, tokens.mask, target_info)), chosen
        )
        for value in graph.values():
            with core.building(*value.layers):
                packer.visit(value)
        packer.check_picks()
        outputs = {name: packer.padded(value) for name, value in graph.outputs.items()}
    assert not scope.guards
    read, *checks = scope.effects
    effects = (read, *map(packer.padded, graph.effects), *checks)
    names = {packer.padded(old): name for old, name in graph.names.items() if old in packer.whole}
    return share_equal_values(dataclasses.replace(graph, outputs=outputs, effects=effects, names=names))


def _chosen(graph: ModelGraph, tokens: Tokens, liveness: Liveness) -> dict[Value, TokenAxes]:
    """The values to pack: GEMMs and attention, what follows from those, and what only those need."""
    users, chosen = graph.users(), dict[Value, TokenAxes]()
    able = {
        value: axes
        for value in users
        for axes in liveness.dead[value]
        if len(liveness.dead[value]) == 1 and value not in liveness.fills and _can_pack(value, axes, tokens, liveness)
    }
    for value, axes in able.items():
        if isinstance(value.primitive, primitives.Anchor) or not chosen.keys().isdisjoint(value.operands):
            chosen[value] = axes
    for value, axes in reversed(able.items()):
        if all(user in chosen for user in users[value]):
            chosen[value] = axes
    return chosen


def _can_pack(value: Value, axes: TokenAxes, tokens: Tokens, liveness: Liveness) -> bool:
    match value.primitive:
        case primitives.Elementwise() | primitives.Copy() | primitives.Reindex() | primitives.Reduce():
            return not is_fixed(value)
        case primitives.Concat(dimension) | primitives.RowWise(dimension):
            return not axes.has_role(dimension)
        case primitives.MatMul() | primitives.Convolution():
            indices = operand_indices(value, tokens.element(axes))
            is_in_maps = isinstance(value.primitive, primitives.Convolution) and axes.has_role(1)
            return indices is not None and not (tokens.is_in(*indices[1]) or is_in_maps)
        case primitives.Attention() if hidden := liveness.softmaxes.get(value):
            is_own = axes.factors[-2] == (Role.POSITION,) and axes.factors[:-2] == hidden.keys.factors[:-2]
            work = score_values(hidden.scores)
            # A bias that is itself made from queries or keys has to be computed in the padded form.
            terms = {own for item in work[1:] for own in item.operands}.difference(work)
            return is_own and bool(work) and liveness.heavy.isdisjoint(ordered(terms))
    return False


def _notes(graph: ModelGraph, tokens: Tokens, liveness: Liveness, chosen: Mapping[Value, TokenAxes]) -> Iterator[str]:
    """Which layer keeps the padded tokens of any GEMMs by weights live."""
    anchors = [value for value in graph.values() if isinstance(value.primitive, primitives.Anchor)]
    gemms = [value for value in anchors if is_fixed(value.operands[1])]
    if live := [value for value in gemms if not liveness.dead[value] and tokens.axes_of(value)]:
        reader = liveness.readers.get(live[-1], live[-1])
        while reader in liveness.readers and reader not in anchors and tokens.keeps_apart(reader):
            reader = liveness.readers[reader]
        yield (
            f"Padded tokens still take work in {len(live)} of the {len(live) + len(chosen.keys() & gemms)} GEMMs, as "
            f"the result of layer {next(iter(reader.layers), '')!r} may depend on them."
        )
    elif chosen.keys().isdisjoint(anchors):
        yield f"{option('padding_mask')} saves no work, as no GEMM has the mask's sequences and positions as its rows."


def _spread(source: Value, index: Shape, shape: Shape) -> Value:
    """`source[index]`, which is over the axes of a shape, as the least tensor that broadcasts to it."""
    moving = frozenset().union(*map(sizes.variables, index))
    extents = [axis.extent if isinstance(axis, Axis) and axis in moving else 1 for axis in axes_of(shape)]
    return views.reindex(source, extents, index)


class _Packer:
    """Formulas for a packed tensor are first written for `Tokens.element`, and then moved to its own axes."""

    def __init__(self, tokens: Tokens, liveness: Liveness, rows: Rows, chosen: Mapping[Value, TokenAxes]) -> None:
        self._tokens, self._liveness, self._rows, self._chosen = tokens, liveness, rows, chosen
        self._extents: dict[Role, Size] = {Role.SEQUENCE: 1, Role.POSITION: rows.count}
        self._row, self._key = Axis("packed", rows.count), Axis("key", tokens.extents[Role.POSITION])
        self._packed: dict[Value, Value] = {}
        self._padded: dict[Value, Value] = {}
        self.whole: set[Value] = set()
        """The values that still have the model's numbers in all of their elements."""

    def visit(self, value: Value) -> None:
        if (axes := self._chosen.get(value)) is None:
            self.padded(value)
            if not self._liveness.dead[value] or self.whole.issuperset(value.operands):
                self.whole.add(value)
        elif isinstance(value.primitive, primitives.Attention):
            self._packed[value] = self._attention(value, value.primitive, axes)
        elif isinstance(value.primitive, primitives.Reindex):
            self._packed[value] = self._view(value, value.primitive, axes)
        else:
            count = 1 if isinstance(value.primitive, primitives.Anchor) else len(value.operands)
            data, weights = value.operands[:count], value.operands[count:]
            operands = (*(self._operand(own, axes) for own in data), *map(self.padded, weights))
            self._packed[value] = dataclasses.replace(value, operands=operands, shape=axes.shape(self._extents))

    def padded(self, value: Value) -> Value:
        """In the model's own form. If it has been packed, it has zeros for the tokens that were left out."""
        if value not in self._padded and value not in self._chosen:
            self._padded[value] = value.with_operands(list(map(self.padded, value.operands)))
        if value not in self._padded:
            axes, rows, lookup = self._chosen[value], self._rows, Axis("lookup0", self._rows.count)
            view = primitives.Reindex(self._packed_index(axes, value.axes, lookup), lookups=(lookup,))
            with core.building(*value.layers[-1:]):
                places, is_kept = (self._tokens.spread(own, value.shape, axes) for own in (rows.places, rows.is_kept))
                gathered = Value(view, (self._packed[value], places), value.dtype, value.shape, core.layers())
                self._padded[value] = op.where(is_kept, gathered, 0)
        return self._padded[value]

    def check_picks(self) -> None:
        """Fail a run that takes a single token whose result is not the model's."""
        liveness, rows = self._liveness, self._rows
        complaint = "The model takes the result of a token that the mask marks as padding"
        advice = f"Pad on the other side, or build without {option('padding_mask')}."
        for pick, axes in liveness.picks.items():
            source, *lookups = pick.operands
            if source not in self.whole and isinstance(pick.primitive, primitives.Reindex):
                flags = views.expand(self._tokens.spread(rows.or_empty(rows.is_kept), source.shape, axes), source.shape)
                view = dataclasses.replace(pick.primitive, fill=1, inverse=None, crops=False)
                picked = Value(view, (flags, *map(self.padded, lookups)), DType.BOOL, pick.shape, pick.layers)
                indexing.require(picked, f"{complaint}, at layer {next(iter(pick.layers), '')!r}. {advice}")
        if any(hidden.masks_queries for hidden in liveness.softmaxes.values()):
            for end in sorted(liveness.ends, key=sizes.high):
                indexing.require(views.narrow(rows.or_empty(rows.is_real), 1, end, 1), f"{complaint}. {advice}")

    def _packed_index(self, axes: TokenAxes, index: Shape, row: Size) -> Shape:
        """Where an element is once it is packed, given its token's row."""
        roles = {Role.SEQUENCE: 0, Role.POSITION: row}
        digits = [
            tuple(roles[factor] if isinstance(factor, Role) else digit for factor, digit in zip(*pair, strict=True))
            for pair in zip(axes.factors, axes.split(index, self._tokens.extents), strict=True)
        ]
        return axes.joined(digits, self._extents)

    def _frame(self, axes: TokenAxes) -> dict[Atom, Size]:
        """The row, and the digits that are not the token's, over the packed tensor's axes."""
        named = itertools.chain(*self._tokens.digits(axes))
        found = itertools.chain(*axes.split(index := axes_of(axes.shape(self._extents)), self._extents))
        frame = {own: digit for own, digit in binding(list(named), list(found)).items() if not self._tokens.is_in(own)}
        return frame | {self._row: axes.roles_at(index, self._extents)[Role.POSITION]}

    def _by_row(self, vector: Value, axes: TokenAxes) -> Value:
        return _spread(vector, (self._frame(axes)[self._row],), axes.shape(self._extents))

    def _operand(self, source: Value, user: TokenAxes) -> Value:
        """With the user's tokens, unless it is the same for all of them."""
        pairs = enumerate(zip(user.factors, source.shape, strict=True))
        axes = TokenAxes(tuple(own if user.has_role(at) else undivided(extent) for at, (own, extent) in pairs))
        view = primitives.Reindex(views.broadcast_index(source.shape, self._tokens.element(axes)))
        return self._gathered(source, view, axes) if self._tokens.is_in(*view.index) else self.padded(source)

    def _view(self, value: Value, view: primitives.Reindex, axes: TokenAxes) -> Value:
        (source, *lookups), tokens, inverse = value.operands, self._tokens, None
        if view.inverse is not None and (before := self._chosen.get(source)):
            moved = sizes.reindexed(view.inverse, binding(source.axes, tokens.element(before)))
            if tokens.axes_at(value.shape, moved) == axes:
                inverse = sizes.reindexed(self._packed_index(axes, moved, self._row), self._frame(before))
        here = binding(value.axes, tokens.element(axes))
        index, conditions = sizes.reindexed(view.index, here), sizes.reindexed(view.conditions, here)
        view = primitives.Reindex(index, conditions, view.fill, view.lookups, inverse, view.crops and bool(inverse))
        return self._gathered(source, view, axes, [self._operand(own, axes) for own in lookups])

    def _gathered(
        self, source: Value, view: primitives.Reindex, axes: TokenAxes, lookups: Sequence[Value] = ()
    ) -> Value:
        """The view as a packed tensor with those axes."""
        tokens, frame, shape, index = self._tokens, self._frame(axes), axes.shape(self._extents), view.index
        if source in self._chosen and tokens.axes_at(source.shape, index) == self._chosen[source]:
            index, source = self._packed_index(self._chosen[source], index, self._row), self._packed[source]
        else:
            source = self.padded(source)
        if tokens.is_in(*index, *view.conditions):
            place = Axis(f"lookup{len(lookups)}", sizes.product(tokens.mask.shape))
            frame |= binding(list(tokens.token.values()), sizes.split_index(place, tokens.mask.shape))
            view = dataclasses.replace(view, lookups=(*view.lookups, place), inverse=None, crops=False)
            lookups = [*lookups, self._by_row(self._rows.sources, axes)]
        index, conditions = sizes.reindexed(index, frame), sizes.reindexed(view.conditions, frame)
        if (source.shape, source.axes) == (shape, index) and not conditions:
            return source
        view = dataclasses.replace(view, index=index, conditions=conditions)
        return Value(view, (source, *lookups), source.dtype, shape, core.layers())

    def _attention(self, value: Value, attention: primitives.Attention, axes: TokenAxes) -> Value:
        tokens, hidden, count = self._tokens, self._liveness.softmaxes[value], self._rows.count
        index = views.broadcast_index(hidden.scores.shape, (*tokens.element(axes)[:-1], self._key))
        scores = self._score(hidden.scores, index, score_values(hidden.scores), axes)
        key, (start, stop) = scores.axes[-1], (Axis(f"lookup{place}", count + 1) for place in range(2))
        ends = zip((start, stop), self._rows.key_range(hidden.band), strict=True)
        with core.building(*tokens.mask.layers):  # All layers come to share it.
            lookups = {lookup: self._by_row(own, axes) for lookup, own in ends}
        scores = op.where(views.where_all_hold(scores, [key - start, stop - 1 - key], lookups), scores, -math.inf)
        (first, last), (number, length) = hidden.band, tokens.mask.shape
        seen = length if first is None or last is None else sizes.minimum(length, last - first + 1)
        sequences = primitives.Sequences(number, length, seen, is_whole=hidden.band == WHOLE)
        values = self._matrices(value.operands[1], tokens.element(axes)[:-2], axes)
        packed, spans = primitives.Attention(attention.arithmetic, False, sequences), self._rows.spans(hidden.band)
        return Value(packed, (scores, values, spans), value.dtype, axes.shape(self._extents), value.layers)

    def _score(self, value: Value, index: Shape, work: Sequence[Value], axes: TokenAxes) -> Value:
        """A part of the scores, over the packed attention's own batch."""
        shape = (*axes.shape(self._extents)[:-1], self._rows.count)
        if value not in work:
            return self._bias(value, index, axes, shape)
        if isinstance(value.primitive, primitives.Scores):
            queries, keys = value.operands
            operands = [self._matrices(queries, index[:-2], axes), self._matrices(keys, index[:-2], axes, turned=True)]
        else:
            pairs = zip(value.operands, operand_indices(value, index) or (), strict=True)
            operands = [self._score(*pair, work, axes) for pair in pairs]
        if isinstance(value.primitive, primitives.Reindex):
            return operands[0]
        return dataclasses.replace(value, operands=tuple(operands), shape=shape)

    def _bias(self, value: Value, index: Shape, axes: TokenAxes, shape: Shape) -> Value:
        """One that differs from token to token is stored in the model's form, and attention gathers from that."""
        rows, token, frame = self._rows, self._tokens.token, self._frame(axes)
        query, key = frame[self._row], axes_of(shape)[-1]
        places = [(token[role], role, query) for role in Role] + [(self._key, Role.POSITION, key)]
        used = [place for place in places if any(place[0] in sizes.variables(own) for own in index)]
        if not used:
            return _spread(self.padded(value), sizes.reindexed(index, frame), shape)
        lookups = [Axis(f"lookup{at}", self._tokens.extents[role]) for at, (_, role, _) in enumerate(used)]
        frame |= binding([own for own, _, _ in used], lookups)
        view = primitives.Reindex(
            sizes.reindexed([sizes.flatten_index(index, value.shape)], frame), lookups=tuple(lookups)
        )
        operands = (
            core.stored(views.flatten(self.padded(value))),
            *(_spread(rows.roles[r], (at,), shape) for _, r, at in used),
        )
        return Value(view, operands, value.dtype, shape, core.layers())

    def _matrices(self, source: Value, batch: Shape, attention: TokenAxes, *, turned: bool = False) -> Value:
        """Queries, keys or values, with a row for each token, or if they are `turned` a column."""
        matrix = [(Role.POSITION,), undivided(source.shape[-2 if turned else -1])]
        axes = TokenAxes((*attention.factors[:-2], *(matrix[::-1] if turned else matrix)))
        index = views.broadcast_index(source.shape, (*batch, *self._tokens.element(axes)[-2:]))
        return self._gathered(source, primitives.Reindex(index), axes)
