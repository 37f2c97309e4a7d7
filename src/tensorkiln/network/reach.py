"""Profiles that go beyond the sizes that the model takes: a min is raised, and a max is warned of."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.interfaces import option
from tensorkiln.ir import sizes
from tensorkiln.ir.evaluate import evaluate_on_grid
from tensorkiln.ir.graph import Graph, Guard
from tensorkiln.ir.sizes import Shape, Size, Symbol
from tensorkiln.network.network import Network

log = logging.getLogger(__name__)

_MOST_SAMPLES = 1 << 16


def with_reachable_mins(network: Network, shapes: Mapping[str, Shape], guards: Sequence[Guard]) -> dict[str, Shape]:
    """Each dimension starts at the least size that those of `Scope.minimums` take. State starts where it is told to."""
    state = sizes.symbols(*(size for own in network.inputs if own.is_state for size in shapes[own.tensor.name]))
    dimensions = dict.fromkeys(size for shape in shapes.values() for size in shape)
    raised: dict[Size, Size] = {
        own: _with_reachable_min(own, guards) for own in dimensions if isinstance(own, Symbol) and own not in state
    }
    return {name: tuple(raised.get(size, size) for size in shape) for name, shape in shapes.items()}


def _with_reachable_min(symbol: Symbol, guards: Sequence[Guard]) -> Size:
    tried = np.arange(symbol.low, min(symbol.typical + 1, symbol.high, symbol.low + _MOST_SAMPLES))
    fits, culprit = np.ones(len(tried), bool), None
    for guard in (own for own in guards if sizes.symbols(own.left, own.right) == {symbol}):
        (excess,) = evaluate_on_grid([guard.left - guard.right], {symbol: tried})
        first = fits.argmax()
        fits &= excess >= 0
        culprit = culprit if fits[first] else guard
    if culprit is None or not fits.any():
        return symbol
    least = int(tried[fits][0])
    log.warning(
        "Layer %r needs %s to be at least %d, so that is the profile's min.", culprit.layer, symbol.label, least
    )
    return Symbol(symbol.number, symbol.label, least, symbol.typical, symbol.high)


def warn_of_unreachable_maxes(graph: Graph) -> None:
    """As for a length beyond a table of positions. Guards on several sizes, such as a cache's, are meant to bind."""
    guards = [own for own in graph.guards if own.holds_typically and not sizes.unknowns(own.left, own.right)]
    for symbol in dict.fromkeys(own for guard in guards for own in sizes.symbols(guard.left, guard.right)):
        tried = np.arange(max(symbol.typical, symbol.high - _MOST_SAMPLES), symbol.high + 1)
        fits, culprit = np.ones(len(tried), bool), None
        for guard in (own for own in guards if {*sizes.symbols(own.left, own.right)} == {symbol}):
            (excess,) = evaluate_on_grid([guard.left - guard.right], {symbol: tried})
            fits &= excess == 0 if guard.relation == "==" else excess >= 0
            culprit = culprit or (None if fits[-1] else guard)
        if culprit is not None:
            log.warning(
                "Layer %r refuses %s=%d, the profile's max. Lower that in %s%s, which may also save time and memory.",
                *(culprit.layer, symbol.label, symbol.high, option("shapes")),
                f" to {tried[fits][-1]}" if fits.any() else "",
            )
