"""Outputs that may be bound to an input's memory: those that start as a copy of it, as a scatter's result does."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.ir import sizes
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.steps import Call, Routine, buffers_of
from tensorkiln.plan.schema import SizeNode

_FIRST_NUMBER = -16
"""Symbols that are not the model's count down."""


def needless_copies(graph: ModelGraph, routine: Routine) -> Iterator[tuple[int, sizes.Symbol, SizeNode]]:
    """The number of each such copy, with a size that is 1 in the runs that bind its two ports together and skip it.

    Nothing else reads the input, so those runs may change it.
    """
    inputs = {routine.inputs[name]: place for place, name in enumerate(graph.given_inputs)}
    outputs = {routine.outputs[name]: place for place, name in enumerate(graph.returned_outputs)}
    for number, call in enumerate(routine.calls):
        if _is_whole_copy(call) and (source := call.all_read[0]) in inputs and call.written in outputs:
            users = [step for step in routine.steps if not {source, call.written}.isdisjoint(buffers_of(step))]
            if users[0] is call and not any(source in buffers_of(step) for step in users[1:]):
                symbol = sizes.Symbol(_FIRST_NUMBER - number, "shared", 0, 0, 1)
                yield number, symbol, SizeNode("shared", inputs[source], outputs[call.written])


def _is_whole_copy(call: Call) -> bool:
    kernel, store = call.kernel, call.kernel.store
    if not isinstance(kernel, LoopKernel) or not isinstance(load := store.value, Load):
        return False
    is_plain = load.offset == store.offset and not (load.conditions or store.conditions)
    return is_plain and kernel.slots[load.buffer] == kernel.slots[store.buffer]
