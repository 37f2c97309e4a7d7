"""Having a GEMM also store an elementwise function of its result, where both are needed.

In a pre-activation network a sum is both the next residual and, once activated, the next convolution's data. An
epilogue ends at the sum, as that is stored, so the activation would be a launch that reads it again.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import TRANSCENDENTAL, Function
from tensorkiln.ir.graph import Guard
from tensorkiln.ir.kernels import MOST_GEMV_ROWS, Contraction, LoopKernel
from tensorkiln.ir.scalars import Accumulator, Apply, Literal, Load, Substitution
from tensorkiln.ir.steps import Buffer, Call, Routine, Step, users_in
from tensorkiln.passes.lowering.slots import after, with_kernel

_MOST_NODES = 24
_LONG_FUNCTIONS = TRANSCENDENTAL - {Function.EXP, Function.ERF, Function.TANH} | {Function.REMAINDER}


def with_second_stores(routine: Routine) -> Routine:
    steps: list[Step | None] = list(routine.steps)
    users = users_in(routine)
    ports = {*routine.inputs.values(), *routine.outputs.values()}
    for place, call in enumerate(routine.steps):
        if not isinstance(call, Call) or (source := _source(call)) is None or not ports.isdisjoint(call.buffers):
            continue
        first, *others = users[source]
        is_straight = all(isinstance(own, Call | Guard | None) for own in steps[first:place])
        is_changed = any(isinstance(own := routine.steps[at], Call) and source in own.all_written for at in others)
        is_needed_twice = len(others) > 1 and users[call.written][0] == place
        if is_straight and is_needed_twice and not is_changed and (both := _joined(steps[first], call, source)):
            steps[first], steps[place] = both, None
    return dataclasses.replace(routine, steps=[step for step in steps if step is not None])


def _source(call: Call) -> Buffer | None:
    """The one tensor that it reads, if it is a light map that stores each element at the place that it read."""
    kernel = call.kernel
    if type(kernel) is not LoopKernel or kernel.row or kernel.steps or call.starts or not call.is_timeable:
        return None
    is_light = len(kernel.nodes) <= _MOST_NODES and all(
        isinstance(own, Load | Literal) or (isinstance(own, Apply) and own.function not in _LONG_FUNCTIONS)
        for own in kernel.nodes
    )
    dense = (sizes.flatten_index(kernel.axes, tuple(axis.extent for axis in kernel.axes)),)
    reads = [own for own in scalars.loads(kernel.store.value) if not kernel.slots[own.buffer].constant]
    is_in_step = len(reads) == 1 and reads[0].indices == kernel.store.address.indices == dense
    return call.buffers[reads[0].buffer] if is_light and is_in_step else None


def _joined(step: Step | None, call: Call, source: Buffer) -> Call | None:
    """The map takes the value as it is rounded to be stored, so this is exact."""
    if not isinstance(step, Call) or type(gemm := step.kernel) is not Contraction or step.all_written != [source]:
        return None
    mapping, buffers = after(gemm, call.kernel), (*step.buffers, *call.buffers)
    extents = tuple(axis.extent for axis in mapping.all_axes)
    is_whole = sizes.product(extents) == sizes.product(axis.extent for axis in (gemm.batch, gemm.m, gemm.n))
    is_plain = step.is_timeable and not (step.starts or gemm.store.conditions or gemm.packed)
    if not (is_whole and is_plain and sizes.typical(gemm.m.extent) > MOST_GEMV_ROWS):
        return None
    (read,) = (own for own in scalars.loads(mapping.store.value) if buffers[own.buffer] is source)
    places = dict[sizes.Atom, sizes.Size](
        zip(mapping.all_axes, sizes.split_index(gemm.store.offset, extents), strict=True)
    )
    result = Accumulator(read.dtype)  # A stand-in, which has no axes.
    value = Substitution(places, replace=scalars.swapping({read: result})).scalar(mapping.store.value)
    if any(gemm.m in own.variables for own in scalars.loads(value)):
        return None
    value = Substitution({}, replace=scalars.swapping({result: gemm.store.value})).scalar(value)
    second = scalars.Store(mapping.store.buffer, gemm.store.offset, value)
    both = dataclasses.replace(gemm, slots=mapping.slots, store=scalars.all_of([second, gemm.store]))
    return with_kernel(dataclasses.replace(step, layers=tuple(dict.fromkeys(step.layers + call.layers))), both, buffers)
