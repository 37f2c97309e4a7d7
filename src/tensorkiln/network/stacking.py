"""Proving that the rows of a batch are independent across all of an engine's optimisation profiles.

A stack may run in another profile than its members would alone, and a graph has folded away what its own range of
batch sizes decides. An exporter may also give each input's batch its own name. So the model is lowered again, with one
symbol for the batch that covers them all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.ir.row_independence import graphs_within, keeps_rows_independent
from tensorkiln.network.bounds import Bound
from tensorkiln.network.lowering import lower
from tensorkiln.network.network import Network
from tensorkiln.network.versions import Versions
from tensorkiln.plan.schema import Program


def with_cross_profile_proof(
    programs: Sequence[Program], network: Network, versions: Sequence[Versions], bounds: Mapping[str, Bound]
) -> tuple[Program, ...]:
    """With `independent_rows` settled for them all, where their own proofs can't."""
    if programs[0].state or any(each.changes_ranks for own in versions for each in own.fallbacks):
        return tuple(dataclasses.replace(program, independent_rows=False) for program in programs)
    graphs = [own.main for own in versions]
    batches = [{size for value in graph.inputs.values() for size in value.shape[:1]} for graph in graphs]
    ranges = [{(sizes.low(size), sizes.high(size)) for size in own} for own in batches]
    if all(len(own) <= 1 for own in batches) and all(own == ranges[0] for own in ranges):
        return tuple(programs)
    ends = [end for own in ranges for pair in own for end in pair]
    holds = all(len(own) == 1 for own in ranges) and all(
        _holds_between(network, graph, bounds, min(ends), max(ends)) for graph in graphs
    )
    return tuple(dataclasses.replace(program, independent_rows=holds) for program in programs)


def _holds_between(network: Network, graph: ModelGraph, bounds: Mapping[str, Bound], low: int, high: int) -> bool:
    shapes = {name: value.shape for name, value in graph.inputs.items()}
    if not all(shapes.values()):
        return False
    firsts = [shape[0] for shape in shapes.values()]
    taken = (symbol.number for shape in shapes.values() for symbol in sizes.symbols(*shape))
    batch = sizes.Symbol(max(taken, default=-1) + 1, "batch", low, sizes.typical(firsts[0]), high)
    try:
        covering = lower(network, {name: (batch, *shape[1:]) for name, shape in shapes.items()}, bounds)
    except ModelError:
        return False
    # A guard would leave out some sizes, at which a profile's own graph may compute something else.
    guards = (guard for own in graphs_within(covering) for guard in own.guards)
    return not any(batch in sizes.symbols(own.left - own.right) for own in guards) and keeps_rows_independent(covering)
