"""Proving which tensors' padded tokens are dead: no output changes, whatever they hold.

Liveness goes backwards from the outputs, where every element is live. Padded tokens die where the mask selects other
values in their place, multiplies them by zero or hides them from a softmax, and stay dead back through all work that
keeps tokens apart. Whatever has no rule keeps all of its operands' elements live.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import ModelGraph, Value, ordered
from tensorkiln.ir.ops import views
from tensorkiln.ir.sizes import Shape, Size
from tensorkiln.ir.tokens import Role, TokenAxes, Tokens, operand_indices
from tensorkiln.passes.graph.attention import MILDEST_FILL, score_values
from tensorkiln.passes.graph.attention_masks import Band, band_of, is_masked
from tensorkiln.passes.graph.score_regions import Region, number_in

_MOST_STEPS_TO_ZERO = 10


@dataclass(frozen=True)
class HiddenKeys:
    """What is proved of a softmax that gives no weight to padded keys."""

    keys: TokenAxes
    """In the scores."""
    band: Band
    scores: Value
    """Those of real queries and real keys, inside the band."""
    masks_queries: bool
    """Whether a padded query's scores are different."""

    def holds(self, are_queries_real: bool) -> bool:
        """A padded query may see no real key, and then takes the padded ones."""
        return are_queries_real or (self.band == (None, None) and not self.masks_queries)


class _Assumption:
    """That some tokens of a tensor are real or padded. It notes the other elements of the mask that are asked for."""

    def __init__(self, tokens: Tokens, value: Value, are_real: dict[TokenAxes, bool]) -> None:
        self._mask, self.others = tokens.input, dict[Shape, None]()
        self._numbers = {
            tuple(axes.roles_at(value.axes, tokens.extents).values()): tokens.real if is_real else 1 - tokens.real
            for axes, is_real in are_real.items()
        }

    def __call__(self, value: Value, index: Shape) -> float | None:
        if value is not self._mask:
            return None
        if (token := (index[0], index[-1])) not in self._numbers:
            self.others[token] = None
        return self._numbers.get(token)


def _masked_axes(tokens: Tokens, value: Value) -> list[TokenAxes]:
    """Those at which it reads the mask."""
    Region(value, given=(asked := _Assumption(tokens, value, {})))
    candidates = tokens.candidates(value.shape) if asked.others else ()
    return [axes for axes in candidates if tuple(axes.roles_at(value.axes, tokens.extents).values()) in asked.others]


def hidden_keys(tokens: Tokens, scores: Value, along: int = -1) -> HiddenKeys | None:
    """For the scores of a softmax along that dimension.

    A key that is masked by a finite number has no weight, as long as another is not. A query's own key is that.
    """
    read = _masked_axes(tokens, scores) if scores.rank > 1 else []
    keys = next((axes for axes in read if axes.factors[along] == (Role.POSITION,)), None)
    if keys is None or any(not value.dtype.is_float for value in score_values(scores)):
        return None
    is_square = along % scores.rank == scores.rank - 1 and scores.shape[-2] == scores.shape[-1]
    queries = [axes for axes in read if is_square and axes.factors[-2] == (Role.POSITION,)]
    first, last = band = band_of(scores, Region(scores)) if is_square else (None, None)

    def assuming(is_real: bool, band: Band) -> Value:
        given = _Assumption(tokens, scores, {keys: is_real} | dict.fromkeys(queries, True))
        return Region(scores, *band, given=given).scores

    padded, inside = assuming(False, band), assuming(True, band)
    sees_itself = sizes.high(first or 0) <= 0 <= sizes.low(last or 0)
    has_a_key = sees_itself and not _may_mask(assuming(True, (0, 0)) if is_square else inside)
    if is_masked(padded) and (has_a_key or (number_in(padded) == -math.inf and band == (None, None))):
        return HiddenKeys(keys, band, inside, bool(queries))
    return None


def _may_mask(scores: Value) -> bool:
    """Whether it selects or adds a mask's fill anywhere."""
    light = primitives.Elementwise | primitives.Reindex | primitives.Constant
    terms = ordered([scores], stop=lambda own: not (own.dtype.is_float and isinstance(own.primitive, light)))
    return any((number_in(own) or 0) <= MILDEST_FILL for own in terms)


def _keeping_zeros(value: Value) -> tuple[int, ...]:
    """The places of the operands of which any one being zero makes it zero, as long as the others are finite."""
    match value.function:
        case Function.MULTIPLY:
            return 0, 1
        case Function.CAST | Function.DIVIDE:
            return (0,)
        case Function.WHERE if number_in(value.operands[1]) == 0:
            return (2,)
    return (0,) if isinstance(value.primitive, primitives.Reindex) and value.primitive.fill == 0 else ()


class Liveness:
    def __init__(self, graph: ModelGraph, tokens: Tokens) -> None:
        self._tokens, self._users = tokens, graph.users()
        roots = (*graph.outputs.values(), *graph.effects)
        self.dead: dict[Value, frozenset[TokenAxes]] = dict.fromkeys(roots, frozenset())
        """For each value, the axes along which its padded tokens are dead, but for those at the `ends`."""
        self.ends: set[Size] = set()
        """The first position or the last, if the model takes it whatever the mask says, as a pooler does."""
        self.picks: dict[Value, TokenAxes] = {}
        """The views that take other single tokens, which must be real, with their sources' axes."""
        self.softmaxes: dict[Value, HiddenKeys] = {}
        """By the attention, or where none was recognised by the scores less their maximum."""
        self.readers: dict[Value, Value] = {}
        """For a value whose padded tokens are live, the last user that makes them so."""
        self.heavy = set[Value]()
        """The values that come from an anchor."""
        self._masked = {tokens.input}
        """Those that come from the mask, with no anchor in between."""
        for value in self._users:
            is_anchor = isinstance(value.primitive, primitives.Anchor | primitives.Scores)
            if is_anchor or not self.heavy.isdisjoint(value.operands):
                self.heavy.add(value)
            if not is_anchor and not self._masked.isdisjoint(value.operands):
                self._masked.add(value)
            if hidden := self._hidden_keys(value):
                self.softmaxes[value] = hidden
        all_scores = (softmax.operands[0] for softmax in self.softmaxes)
        self.fills = set(ordered(all_scores, stop=lambda value: value not in self._masked))
        """Those that take the mask to a softmax. At padded tokens they may hold anything that is as well masked."""
        for value in reversed(self._users):
            for operand, own in zip(value.operands, self._dead_in_operands(value), strict=True):
                self.dead[operand] = self.dead.get(operand, own) & own
                if not self.dead[operand]:
                    self.readers.setdefault(operand, value)

    def _hidden_keys(self, value: Value) -> HiddenKeys | None:
        if isinstance(value.primitive, primitives.Attention):
            return hidden_keys(self._tokens, value.operands[0])
        if value.function is not Function.SUBTRACT or [own.function for own in self._users[value]] != [Function.EXP]:
            return None
        scores, largest = value.operands
        match largest.primitive:
            case primitives.Reduce(Function.MAXIMUM, (along,)) if largest.operands[0] is scores:
                return hidden_keys(self._tokens, scores, along) if self._users[largest] == [value] else None
        return None

    def _dead_in_operands(self, value: Value) -> list[frozenset[TokenAxes]]:
        tokens = self._tokens
        found: list[set[TokenAxes | None]] = [set() for _ in value.operands]
        for axes in self.dead[value]:
            for own, moved in zip(found, tokens.operand_axes(value, axes), strict=True):
                own.add(moved)
        is_maximum = isinstance(value.primitive, primitives.Reduce) and len(self._users[value]) == 1
        softmax = self._users[value][0] if is_maximum else value
        has_real_rows = any(axes and axes.factors[-2:-1] == ((Role.POSITION,),) for own in found[:1] for axes in own)
        hidden = self.softmaxes.get(softmax)
        if hidden and hidden.holds(has_real_rows) and softmax.operands[0] is value.operands[0]:
            found[0].add(hidden.keys)
            if isinstance(value.primitive, primitives.Attention):
                found[1].add(self._along_depth(value, hidden.keys))
        if isinstance(value.primitive, primitives.MatMul) and (left := value.operands[0]) in self._masked:
            for axes in tokens.candidates(left.shape):
                if self._is_zero(left, tokens.element(axes), has_real_rows):
                    found[1].add(self._along_depth(value, axes))
        elif value.function in (Function.WHERE, Function.MULTIPLY) and value in self.heavy and value in self._masked:
            for axes in tokens.candidates(value.shape):
                for place in self._dropped(value, tokens.element(axes)):
                    found[place].add(tokens.operand_axes(value, axes)[place])
        elif isinstance(value.primitive, primitives.Reindex) and value.operands[0] in self.heavy and not any(found[0]):
            found[0].add(self._picked_axes(value, value.primitive))
        return [frozenset(filter(None, own)) for own in found]

    def _along_depth(self, matmul: Value, axes: TokenAxes) -> TokenAxes | None:
        """The right operand's, given the left's."""
        (*outer, _, depth), right = self._tokens.element(axes), matmul.operands[1]
        return self._tokens.axes_at(right.shape, views.broadcast_index(right.shape, (*outer, depth, 0)))

    def _dropped(self, value: Value, index: Shape) -> list[int]:
        """The places of the operands that a selection or a product drops, at that element of a padded token."""
        indices = operand_indices(value, index) or []
        if value.function is Function.MULTIPLY:
            return [1 - place for place in (0, 1) if self._is_zero(value.operands[place], indices[place])]
        holds = self._number_at(value.operands[0], indices[0])
        return [] if holds is None else [2 if holds else 1]

    def _number_at(self, value: Value, index: Shape) -> float | None:
        """That element of a padded token, if the mask alone settles it."""
        is_light = value in self._masked and value not in self.heavy and value.rank > 1
        axes = self._tokens.axes_at(value.shape, index) if is_light else None
        return number_in(Region(value, given=_Assumption(self._tokens, value, {axes: False})).scores) if axes else None

    def _is_zero(self, value: Value, index: Shape, is_row_real: bool = False, steps: int = _MOST_STEPS_TO_ZERO) -> bool:
        """That element of a padded token. Its row may be known to be another token's, which is real."""
        if value not in self._masked or steps == 0:
            return False
        if self._number_at(value, index) == 0:
            return True
        function, source = value.function, next(iter(value.operands), value)
        if function is Function.EXP and (hidden := self.softmaxes.get(source)):
            return hidden.holds(is_row_real) and self._tokens.axes_at(value.shape, index) == hidden.keys
        if function is Function.DEQUANTISE and source.function is Function.QUANTISE:
            is_undone = source.operands[2] is value.operands[2]
            return is_undone and self._is_zero(source.operands[0], index, is_row_real, steps - 1)
        indices = operand_indices(value, index) or []
        factors = ((value.operands[place], indices[place]) for place in _keeping_zeros(value))
        return any(self._is_zero(own, at, is_row_real and at[-2:] == index[-2:], steps - 1) for own, at in factors)

    def _picked_axes(self, value: Value, view: primitives.Reindex) -> TokenAxes | None:
        """A gather of most of the tokens is sure to take padded ones, so it picks none."""
        tokens, source = self._tokens, value.operands[0]
        taken, given = (sizes.typical(sizes.product(own.shape)) for own in (value, source))
        for axes in tokens.candidates(source.shape) if 2 * taken <= given or not view.lookups else ():
            position = axes.roles_at(view.index, tokens.extents)[Role.POSITION]
            if sizes.variables(position).isdisjoint(value.axes) and tokens.leads_to_input(source, axes):
                if position in (0, tokens.extents[Role.POSITION] - 1):
                    self.ends.add(position)
                else:
                    self.picks[value] = axes
                return axes
        return None
