"""Moving constant offsets from kernels into their pointers, so that kernels which differ only in those are equal.

They are the writers of a concatenation's parts, and the readers of a merged GEMM's.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.renaming import renamed
from tensorkiln.ir.scalars import Load, Store
from tensorkiln.ir.steps import Call, Routine, Step
from tensorkiln.plan.schema import POINTER_ALIGNMENT


def rebased(routine: Routine) -> Routine:
    """Only pointers into the arena can move. No access comes before its new pointer, so all are as before. Exact."""
    ports, shifted = {*routine.inputs.values(), *routine.outputs.values()}, functools.cache(_shifted)

    def rebase(call: Call) -> Call:
        starts = tuple(
            0 if buffer in ports or buffer.contents is not None else _start(call.kernel, slot)
            for slot, buffer in enumerate(call.buffers)
        )
        return dataclasses.replace(call, kernel=shifted(call.kernel, starts), starts=starts) if any(starts) else call

    return dataclasses.replace(routine, steps=[rebase(own) if isinstance(own, Call) else own for own in routine.steps])


def with_whole_offsets(step: Step) -> Step:
    """As it was before, when its offsets could be compared with other kernels'."""
    if isinstance(step, Call) and step.starts:
        return dataclasses.replace(step, kernel=_shifted(step.kernel, [-own for own in step.starts]), starts=())
    return step


def _start(kernel: Kernel, slot: int) -> int:
    offsets = [load.offset for load in kernel.loads if load.buffer == slot]
    first = min((min(sizes.low(own), sizes.terms(own).get((), 0)) for own in offsets), default=0)
    own = kernel.slots[slot]
    is_inside = 0 < first * own.dtype.itemsize < own.most_bytes
    return first - first % (POINTER_ALIGNMENT // own.dtype.itemsize) if is_inside else 0


def _shifted(kernel: Kernel, starts: Sequence[int]) -> Kernel:
    def moved(part: object) -> object:
        if isinstance(part, Load | Store):
            return dataclasses.replace(part, offset=part.offset - starts[part.buffer])
        return part

    return renamed(kernel, {}, moved)
