"""Reporting the share of a model's MACs that are quantised, and why the rest are not."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.fold import is_fixed
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.steps import Call
from tensorkiln.linker.descriptions import precision_of
from tensorkiln.passes.graph.weights import WeightAxes, reads_quantised
from tensorkiln.quantisation.constraints import listed
from tensorkiln.quantisation.qdq_placement import count_of


def share_of(graph: Graph, quantised: Collection[str]) -> float:
    """Of the multiply-adds with weights, that of those layers and of what the model quantises. A body counts once."""
    outer = list(_gemms(graph.values()))
    work = {own: _work(own) for own in (*outer, *inner_gemms(graph)) if any(map(is_fixed, own.operands))}
    done = (work.get(own, 0) for own in outer if reads_quantised(own) or (own.layers and own.layers[0] in quantised))
    return sum(done) / max(sum(work.values()), 1)


def inner_gemms(graph: Graph) -> Iterator[Value]:
    """Those inside branches and loops."""
    for primitive in (value.primitive for value in graph.values()):
        bodies = primitive.branches if isinstance(primitive, control.Conditional) else ()
        for body in [primitive.body] if isinstance(primitive, control.Loop) else bodies:
            yield from _gemms(body.graph.values())
            yield from inner_gemms(body.graph)


def unmet_quantising(graph: Graph, calls: Sequence[Call]) -> list[str]:
    """A note on the GEMMs that the model's own Q/DQ nodes feed, but that have no 8-bit kernel."""
    asked = [layer for own in _gemms(graph.values()) if reads_quantised(own) for layer in own.layers[:1]]
    in_8_bits = {layer for call in calls if precision_of(call.kernel) in ("int8", "fp8") for layer in call.layers}
    if not (unmet := listed(layer for layer in asked if layer not in in_8_bits)):
        return []
    note = (
        "Not in 8 bits, although the model quantises their data. That takes a type that the device multiplies, one "
        f"scale for the data, and constant 8-bit weights with a scale for each output channel or for all: {unmet}."
    )
    return [note]


def _gemms(values: Iterable[Value]) -> Iterator[Value]:
    return (value for value in values if isinstance(value.primitive, primitives.Convolution | primitives.MatMul))


def _work(gemm: Value) -> int:
    is_convolution = isinstance(gemm.primitive, primitives.Convolution)
    return count_of(gemm) * (WeightAxes(gemm).depth if is_convolution else sizes.typical(gemm.operands[0].shape[-1]))
