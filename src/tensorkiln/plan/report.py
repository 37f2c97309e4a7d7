"""An engine described in plain values, for people and scripts. Keys are only ever added."""

from __future__ import annotations

from typing import Any

from tensorkiln.plan import codec
from tensorkiln.plan.schema import Bundle, Plugin


def describe(bundle: Bundle) -> dict[str, Any]:
    plan = bundle.plan
    program = plan.programs[0]

    tensors: list[dict[str, Any]] = [
        {"name": port.name, "dtype": port.dtype.value, "shape": list(plan.dimensions(place))}
        for place, port in enumerate(program.inputs + program.outputs)
    ]
    for place, values in enumerate(program.value_profile):
        profiles = [codec.encode(each.profile[place]) for each in plan.programs]
        tensors[place] |= profiles[0] | {"profiles": profiles, "values": codec.encode(values) if values.max else None}
    return {
        "format_version": plan.format_version,
        "producer": plan.producer,
        "model": plan.model,
        "device": program.target.name,
        "precision": plan.precision,
        "notes": list(program.notes),
        "inputs": tensors[: len(program.inputs)],
        "outputs": tensors[len(program.inputs) :],
        "kernels": [
            codec.encode(kernel) | {"tensor": kernel.tensor and kernel.tensor.name, "profile": number}
            for number, each in enumerate(plan.programs)
            for kernel in each.kernels
        ],
        "plugins": sorted({step.name for each in plan.programs for step in each.steps if isinstance(step, Plugin)}),
        "memory": {
            "weights_bytes": bundle.weights.size,
            "code_bytes": sum(map(len, bundle.modules.values())),
            "arena_bytes": max(each.arena_bytes for each in plan.programs),
            "peak_live_bytes": max(each.peak_live_bytes for each in plan.programs),
        },
    }
