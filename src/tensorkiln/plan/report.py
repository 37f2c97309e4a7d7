"""An engine described in plain values, for people and scripts. Keys are only ever added."""

from __future__ import annotations

from typing import Any

from tensorkiln.plan import codec, memory
from tensorkiln.plan.schema import Bundle, Plugin, Target
from tensorkiln.plan.sharing import constants_of, part_for


def describe(bundle: Bundle) -> dict[str, Any]:
    plan = bundle.plan
    program, groups = plan.programs[0], list(map(plan.programs_for, plan.targets))

    tensors: list[dict[str, Any]] = [
        {"name": port.name, "dtype": port.dtype.value, "shape": list(plan.dimensions(place))}
        for place, port in enumerate(program.inputs + program.outputs)
    ]
    for place, values in enumerate(program.value_profile):
        profiles = [codec.encode(each.profile[place]) for each in groups[0]]
        tensors[place] |= profiles[0] | {"profiles": profiles, "values": codec.encode(values) if values.max else None}
    return {
        "format_version": plan.format_version,
        "producer": plan.producer,
        "model": plan.model,
        "device": plan.device,
        "targets": [_target(bundle, target) for target in plan.targets],
        "precision": plan.precision,
        "notes": _notes(bundle),
        "inputs": tensors[: len(program.inputs)],
        "outputs": tensors[len(program.inputs) :],
        "kernels": [
            codec.encode(kernel)
            | {"tensor": kernel.tensor and kernel.tensor.name, "profile": number, "device": each.target.name}
            for group in groups
            for number, each in enumerate(group)
            for kernel in each.kernels
        ],
        "arena": [
            codec.encode(block) | {"profile": number, "device": each.target.name}
            for group in groups
            for number, each in enumerate(group)
            for block in each.arena_notes
        ],
        "plugins": sorted({step.name for each in plan.programs for step in each.steps if isinstance(step, Plugin)}),
        "memory": {
            "weights_bytes": bundle.weights.size,
            "code_bytes": sum(map(len, bundle.modules.values())),
            "arena_bytes": max(each.arena_bytes for each in plan.programs),
            "peak_live_bytes": max(each.peak_live_bytes for each in plan.programs),
        },
    }


def _target(bundle: Bundle, target: Target) -> dict[str, Any]:
    part = part_for(bundle, target, compact=False)
    return {
        "device": target.name,
        "weights_bytes": sum(memory.aligned(region.bytes) for region in constants_of(part.plan.programs)),
        "code_bytes": sum(map(len, part.modules.values())),
        "arena_bytes": max(program.arena_bytes for program in part.plan.programs),
    }


def _notes(bundle: Bundle) -> list[str]:
    """One that does not hold for every target names those that it does."""
    targets = bundle.plan.targets
    holders: dict[str, list[str]] = {}
    for target in targets:
        for note in bundle.plan.programs_for(target)[0].notes:
            holders.setdefault(note, []).append(target.name)
    return [
        note if len(own) == len(targets) or note.startswith(own[0]) else f"For {', '.join(own)}: {note}"
        for note, own in holders.items()
    ]
