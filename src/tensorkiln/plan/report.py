"""An engine described in plain values, for people and scripts. Keys are only ever added."""

from __future__ import annotations

from typing import Any

from tensorkiln.plan import codec
from tensorkiln.plan.schema import Bundle, Port


def describe(bundle: Bundle) -> dict[str, Any]:
    plan = bundle.plan
    program = plan.programs[0]

    def tensor(port: Port) -> dict[str, Any]:
        return {"name": port.name, "dtype": port.dtype.value, "shape": list(program.dimensions(port))}

    return {
        "format_version": plan.format_version,
        "producer": plan.producer,
        "model": plan.model,
        "device": program.target.name,
        "precision": plan.precision,
        "notes": list(program.notes),
        "inputs": [
            tensor(port) | codec.encode(bounds) for port, bounds in zip(program.inputs, program.profile, strict=True)
        ],
        "outputs": [tensor(port) for port in program.outputs],
        "kernels": codec.encode(program.kernels),
        "memory": {
            "weights_bytes": bundle.weights.size,
            "code_bytes": sum(map(len, bundle.modules.values())),
            "arena_bytes": program.arena_bytes,
            "peak_live_bytes": program.peak_live_bytes,
        },
    }
