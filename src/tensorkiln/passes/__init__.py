"""From a graph of primitives to fused kernels."""

from __future__ import annotations

from tensorkiln.ir.graph import Graph
from tensorkiln.ir.kernels import Call
from tensorkiln.passes.decompose import decompose
from tensorkiln.passes.fusion import fuse
from tensorkiln.passes.kernelise import kernelise
from tensorkiln.passes.layout import lay_out
from tensorkiln.passes.placement import place
from tensorkiln.passes.precision import choose_arithmetic
from tensorkiln.passes.simplify import simplify
from tensorkiln.passes.traits import Traits

GRAPH_PASSES = (simplify, choose_arithmetic, decompose)


def compile_graph(graph: Graph, traits: Traits) -> list[Call]:
    """The kernels that compute the graph's outputs, in an order that they can run in."""
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph, traits)
    layout = lay_out(graph, traits)
    groups, placements = place(layout, fuse(layout))
    return kernelise(groups, placements, layout)
