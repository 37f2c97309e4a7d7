"""Telling the user at build time that a profile goes beyond the sizes that the model takes."""

from __future__ import annotations

import logging

import numpy as np

from tensorkiln.interfaces import option
from tensorkiln.ir import sizes
from tensorkiln.ir.evaluate import evaluate_on_grid
from tensorkiln.ir.graph import Graph

log = logging.getLogger(__name__)

_MOST_SAMPLES = 1 << 16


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
