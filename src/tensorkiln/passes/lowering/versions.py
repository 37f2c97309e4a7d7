"""Joining the versions of a model in one routine, which jumps to the one for a run's shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln.ir import sizes
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.ir.sizes import Shape, Size
from tensorkiln.ir.steps import Call, JumpTo, Label, Routine, Step, rebound

_MOST_GROWTH = 2
_FREE_BYTES = 64 << 20


def is_affordable(fallback: Routine, main: Routine) -> bool:
    """Memory is planned for all versions at once, so every run pays for the largest."""
    return _largest_bytes(fallback) <= _MOST_GROWTH * _largest_bytes(main) + _FREE_BYTES


def _largest_bytes(routine: Routine) -> int:
    return max((own.slot.most_bytes for call in routine.calls for own in call.all_written), default=0)


def with_fallbacks(graph: ModelGraph, main: Routine, fallbacks: Sequence[tuple[Size, ModelGraph, Routine]]) -> Routine:
    """Each fallback comes with its test, and at most one of those holds. They share their ports with the main one."""
    if not fallbacks:
        return main
    routines = [main, *(routine for _, _, routine in fallbacks)]
    outputs = {
        name: max((own.outputs[name] for own in routines), key=lambda buffer: buffer.slot.most_bytes)
        for name in main.outputs
    }
    tuned = {call.kernel for call in main.calls}

    def body(routine: Routine) -> list[Step]:
        ports = {buffer: main.inputs[name] for name, buffer in routine.inputs.items()}
        ports |= {buffer: outputs[name] for name, buffer in routine.outputs.items()}
        return [
            dataclasses.replace(step, is_timeable=False, is_fallback=True)
            if isinstance(step, Call) and step.kernel not in tuned
            else step
            for step in rebound(routine.steps, ports)
        ]

    labels, end = [Label() for _ in fallbacks], Label()
    steps: list[Step] = [JumpTo(label, unless=1 - test) for label, (test, _, _) in zip(labels, fallbacks, strict=True)]
    steps += body(main)
    for label, routine in zip(labels, routines[1:], strict=True):
        steps += [JumpTo(end), label, *body(routine)]

    def shape(name: str) -> Shape:
        return tuple(
            usual + sizes.total(test * (own.outputs[name].shape[axis] - usual) for test, own, _ in fallbacks)
            for axis, usual in enumerate(graph.outputs[name].shape)
        )

    shapes = {name: shape(name) for name in outputs}
    return dataclasses.replace(main, steps=[*steps, end], outputs=outputs, output_shapes=shapes)
