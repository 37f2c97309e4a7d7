"""Checking that every reference in a plan points at something, before a runtime follows any."""

from __future__ import annotations

from collections.abc import Iterable, Sized

from tensorkiln.plan.schema import BUFFER_ALIGNMENT, Bundle, Check, Program
from tensorkiln.plan.sizes import evaluate_sizes


def validate(bundle: Bundle) -> None:
    """Raises ValueError, with a phrase for what is wrong."""
    _require(bool(bundle.plan.programs), "it has no program")
    for program in bundle.plan.programs:
        _validate_sizes(program)
        _validate_memory(program, bundle)
        _validate_steps(program)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _require_in(places: Iterable[int], items: Sized, what: str) -> None:
    _require(all(0 <= place < len(items) for place in places), f"it refers to {what} that does not exist")


def _validate_sizes(program: Program) -> None:
    _require(len(program.profile) == len(program.inputs), "its profile does not match its inputs")
    for port, bounds in zip(program.inputs, program.profile, strict=True):
        ranks = {len(port.shape), len(bounds.min), len(bounds.opt), len(bounds.max)}
        _require(len(ranks) == 1, "its profile does not match its inputs")
        ordered = all(
            0 <= low <= opt <= high for low, opt, high in zip(bounds.min, bounds.opt, bounds.max, strict=True)
        )
        _require(ordered, "its profile is out of order")
    for place, node in enumerate(program.sizes):
        if node.op == "dim":
            _require_in([node.a], program.inputs, "an input")
            _require_in([node.b], program.inputs[node.a].shape, "a dimension")
        elif node.op != "const":
            _require_in([node.a, node.b], range(place), "a size")
    for port in program.inputs + program.outputs:
        _require_in(port.shape, program.sizes, "a size")
        _require(len(port.labels) == len(port.shape), "a tensor's labels don't match its shape")
    try:
        evaluate_sizes(program.sizes, [bounds.max for bounds in program.profile])
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _validate_memory(program: Program, bundle: Bundle) -> None:
    _require(program.arena_bytes >= 0, "its arena has a negative size")
    ports = [("input", place) for place in range(len(program.inputs))]
    ports += [("output", place) for place in range(len(program.outputs))]
    listed = [(region.space, region.offset) for region in program.ports if region.bytes >= 0]
    _require(listed == ports, "its buffers don't match its inputs and outputs")
    limits = {"arena": program.arena_bytes, "weights": bundle.weights.size}
    for region in program.regions[len(ports) :]:
        inside = 0 <= region.offset <= region.offset + region.bytes <= limits.get(region.space, -1)
        _require(inside and region.offset % BUFFER_ALIGNMENT == 0, f"a buffer is outside the {region.space}")
    for entry in program.entries:
        _require(entry.module in bundle.modules, "a kernel's code is missing")
        _require_in([entry.offset], bundle.modules[entry.module], "code")
        _require(entry.threads > 0 and entry.shared_bytes >= 0, "a kernel has impossible resources")


def _validate_steps(program: Program) -> None:
    for place, step in enumerate(program.steps):
        if isinstance(step, Check):
            _require_in([step.left, step.right], program.sizes, "a size")
            continue
        _require_in([step.entry], program.entries, "an entry")
        _require_in([step.grid], program.sizes, "a size")
        _require_in([step.kernel], program.kernels, "a kernel")
        _require_in(step.after, range(place), "an earlier step")
        for argument in step.arguments:
            if argument.type != "null":
                _require_in(
                    [argument.value], program.regions if argument.type == "buffer" else program.sizes, "an argument"
                )
