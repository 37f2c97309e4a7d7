"""Q/DQ placement: which tensors are quantised for a given set of GEMMs, and how they reach their consumers.

A tensor is quantised once, where it is computed, with a scale for each channel. It stays quantised through views,
concatenations and max pools, and its scales are folded into each consumer's weights.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.evaluate import evaluate_size
from tensorkiln.ir.fold import is_fixed
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import ModelGraph, Value
from tensorkiln.ir.ops.packing import packed_source
from tensorkiln.passes.graph.qdq_fusion import LONGEST_SUM
from tensorkiln.passes.graph.requantising import moves_elements
from tensorkiln.passes.graph.weights import WeightAxes, reads_quantised

_LONGEST_ROUTE = 64
_PIECEWISE_LINEAR = frozenset({Function.ADD, Function.MAXIMUM, Function.MINIMUM})
_FORGIVING = _PIECEWISE_LINEAR | {Function.SUBTRACT, Function.MULTIPLY, Function.NEGATE, Function.CAST, Function.WHERE}
"""The functions that make no more of their operands' rounding than a GEMM would."""


@dataclass(frozen=True)
class Site:
    """A tensor, and which of its dimensions are the channels."""

    value: Value
    axis: int

    @property
    def channels(self) -> int:
        return sizes.high(self.value.shape[self.axis])


@dataclass(frozen=True, eq=False)
class Route:
    """How a tensor is made of others by moving elements alone. One with no parts is a source."""

    site: Site
    parts: tuple[Route, ...] = ()
    picks: Array | None = None
    """Which of the parts' channels, laid end to end, it has; None for all."""

    @functools.cached_property
    def steps(self) -> dict[Route, None]:
        """It and every route that it is made of, parts first."""
        return {step: None for part in self.parts for step in part.steps} | {self: None}

    @property
    def sources(self) -> list[Site]:
        return [step.site for step in self.steps if not step.parts]

    @property
    def selects(self) -> bool:
        """Whether this step leaves elements out, so that its range may be far narrower than its sources'."""
        value = self.site.value
        if not self.parts or isinstance(value.primitive, primitives.Concat) or self.has_holes:
            return False
        return count_of(value) < count_of(value.operands[0]) or isinstance(value.primitive, primitives.Reduce)

    @property
    def has_holes(self) -> bool:
        """Whether it is on its way into a max pool, with padding that no quantised value stands for."""
        primitive = self.site.value.primitive
        if isinstance(primitive, primitives.Reduce) or not self.parts:
            return False
        return getattr(primitive, "fill", 0) != 0 or any(part.has_holes for part in self.parts)

    @property
    def pads_with_zeros(self) -> bool:
        views = (step.site.value.primitive for step in self.steps if step.parts)
        return any(isinstance(view, primitives.Reindex) and view.conditions and view.fill == 0 for view in views)

    def gather(self, by_channel: Callable[[Site], Array]) -> Array:
        """Numbers for its own channels, from those for its sources'."""
        found: dict[Route, Array] = {}
        for step in self.steps:
            own = [found[part] for part in step.parts]
            found[step] = np.concatenate(own) if own else by_channel(step.site)
            if step.picks is not None:
                found[step] = found[step][step.picks]
        return found[self]


def count_of(value: Value) -> int:
    return math.prod(map(sizes.typical, value.shape))


def obstacle(anchor: Value) -> str | None:
    """Why calibration can't quantise this anchor."""
    data, weights = anchor.operands
    if anchor.dtype.computed_as is not DType.FLOAT32:
        return f"the model's type there is {anchor.dtype}"
    if is_fixed(data) or not is_fixed(weights):
        return "the second operand is not constant weights"
    if packed_source(weights):
        return "its weights are packed"
    if 0 in anchor.shape or not 0 < WeightAxes(anchor).depth <= LONGEST_SUM:
        return "the sums are empty, or too long for 32 bits"
    return None


class QdqRoutes:
    def __init__(self, graph: ModelGraph, cuts: Collection[Value] = ()) -> None:
        """The `cuts` are quantised themselves, however they are made."""
        self.graph, self._cuts = graph, cuts
        self.users = graph.users()
        self._routes: dict[Site, Route] = {}
        anchors = [value for value in self.users if isinstance(value.primitive, primitives.Anchor)]
        self.anchors = [anchor for anchor in anchors if not reads_quantised(anchor)]
        """Those that the model has not quantised itself."""
        self.is_prequantised = len(self.anchors) < len(anchors)
        self.candidates = [anchor for anchor in self.anchors if obstacle(anchor) is None]

    def cut(self, is_apart: Callable[[Route], bool]) -> QdqRoutes:
        """The routes that start afresh at each step that has lost elements, and whose range then stands apart."""
        steps = (step for step in self.observed if any(own.selects for own in step.steps) and not step.has_holes)
        routes = QdqRoutes(self.graph, {step.site.value for step in steps if is_apart(step)})
        routes.names = self.names
        return routes

    def to(self, gemm: Value) -> Route:
        return self._route(Site(gemm.operands[0], WeightAxes(gemm).channel_axis))

    def _route(self, site: Site, depth: int = 0) -> Route:
        if site not in self._routes:
            goes_on = moves_elements(site.value) and depth < _LONGEST_ROUTE and site.value not in self._cuts
            moved = _moved_channels(site) if goes_on else None
            parts = (
                () if moved is None else [self._route(Site(part, moved[0]), depth + 1) for part in site.value.operands]
            )
            self._routes[site] = Route(site) if moved is None else Route(site, tuple(parts), moved[1])
        return self._routes[site]

    def between(self, gemms: Collection[Value]) -> list[Route]:
        """The other tensors that are stored between a convolution and a later GEMM: shortcuts, and pools' data."""
        routes = list(map(self.to, gemms))
        in_8_bits = {step.site.value for route in routes for step in route.steps}
        depths: dict[Value, int] = {}
        convolved: set[Value] = set()
        activated: set[Value] = set()
        for value in self.users:
            depths[value] = max(map(depths.__getitem__, value.operands), default=0)
            depths[value] += isinstance(value.primitive, primitives.Anchor)
            if value in gemms and WeightAxes(value).groups:
                convolved.add(value)
                activated.add(value)
            elif _is_arithmetic(value) and any(
                item in convolved and item.shape == value.shape for item in value.operands
            ):
                # Anything else that is added, such as a mask, may have a range of another order.
                is_alike = all(
                    item in convolved or item in in_8_bits or item.array is not None for item in value.operands
                )
                if is_alike or value.function is Function.MULTIPLY:
                    convolved.add(value)
                if is_alike and value.function in _PIECEWISE_LINEAR and not activated.isdisjoint(value.operands):
                    activated.add(value)
        found = []
        feeding = self.feeding(site.value for route in routes for site in route.sources)
        for value in filter(feeding.__contains__, reversed(self.users)):
            if value.function is Function.ADD:
                if all(item in convolved and item.shape == value.shape for item in value.operands):
                    found.append(self._route(Site(min(reversed(value.operands), key=depths.__getitem__), 1)))
            elif isinstance(value.primitive, primitives.Reduce) and value.rank > 2 and min(value.primitive.axes) > 1:
                # The reductions of a norm or a softmax are not the only users of their data.
                route = self._route(Site(value.operands[0], 1))
                is_pool = all(len(self.users[step.site.value]) == 1 for step in route.steps)
                found += [route] * all(is_pool and site.value in activated and site.axis == 1 for site in route.sources)
        return found

    def feeding(self, values: Iterable[Value]) -> set[Value]:
        """Those, and what they are computed from, as far back as the nearest anchors."""
        found = set(values)
        for value in reversed(self.users):
            if value in found and not isinstance(value.primitive, primitives.Anchor):
                found.update(value.operands)
        return found

    def needed_as_floats(self, gemms: Collection[Value], is_promoted: Callable[[Value], bool]) -> set[Value]:
        """The values that are in memory as real numbers whether they are quantised or not."""
        needed = {*self.graph.inputs.values(), *self.graph.outputs.values()}
        feeding = self.feeding(site.value for gemm in gemms for site in self.to(gemm).sources)
        magnified: set[Value] = set()
        """On side branches, by such functions as a sine or a floor."""
        for value in reversed(self.users):
            passes_on = moves_elements(value) or isinstance(value.primitive, primitives.Reindex)
            is_apart = value in needed or value in self._cuts
            if value not in gemms and (
                is_apart if passes_on else is_promoted(value) or not _is_arithmetic(value, primitives.Reduce)
            ):
                needed.update(value.operands)
            function = value.function
            if value in magnified and (function or passes_on):
                magnified.update(value.operands)
            elif function and value not in feeding and (function not in _FORGIVING or not value.dtype.is_float):
                magnified.update(value.operands[function is Function.DIVIDE :])
        return needed | magnified

    @functools.cached_property
    def names(self) -> dict[Value, str]:
        """The model's, and for a tensor inside a layer, one made from the layer's."""
        names, counts = dict(self.graph.names), collections.Counter[str]()
        for route in self.observed:
            if (value := route.site.value) not in names and (route.selects or not route.parts):
                layer = value.layers[-1] if value.layers else "constant"
                names[value] = f"{layer} (inner {counts[layer]})"
                counts[layer] += 1
        return names

    @functools.cached_property
    def observed(self) -> list[Route]:
        """Every step that any choice of GEMMs can involve, in the graph's order."""
        routes = [*map(self.to, self.candidates), *self.between(set(self.candidates))]
        places = {value: place for place, value in enumerate(self.users)}
        steps = dict.fromkeys(step for route in routes for step in route.steps)
        return sorted(steps, key=lambda step: places[step.site.value])


def _is_arithmetic(value: Value, *others: type) -> bool:
    return isinstance(value.primitive, (primitives.Elementwise, *others)) and value.dtype.is_float


def _moved_channels(site: Site) -> tuple[int, Array | None] | None:
    """The operands' channel axis and which of their channels are taken, if every channel stays whole and apart."""
    value, primitive = site.value, site.value.primitive
    if any(map(is_fixed, value.operands)):
        return None
    if isinstance(primitive, primitives.Reindex):
        own = value.axes[site.axis]
        moving = [axis for axis, position in enumerate(primitive.index) if own in sizes.variables(position)]
        if not isinstance(own, sizes.Axis):
            is_lone = site.axis < value.operands[0].rank and value.operands[0].shape[site.axis] == 1
            moving = [site.axis] * is_lone
        if len(moving) != 1 or primitive.fill not in (0, -np.inf):
            return None
        position = primitive.index[moving[0]]
        is_masked = any(own in sizes.variables(condition) for condition in primitive.conditions)
        if (
            is_masked
            or sizes.variables(position) - {own}
            or sizes.symbols(position, value.operands[0].shape[moving[0]])
        ):
            return None
        known: dict[sizes.Atom, Array] = {own: np.arange(site.channels)} if isinstance(own, sizes.Axis) else {}
        return moving[0], np.atleast_1d(evaluate_size(position, known))
    if isinstance(primitive, primitives.Reduce):
        return None if site.axis in primitive.axes else (site.axis, None)
    return (site.axis, None) if primitive == primitives.Concat(site.axis) else None
