"""Checking that every reference in a plan points at something, before a runtime follows any."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Sized

from tensorkiln.plan.schema import (
    BUFFER_ALIGNMENT,
    ERROR_WORD_BYTES,
    OFFSET_ALIGNMENT,
    POINTER_ALIGNMENT,
    STATE_BYTES,
    Assign,
    Bundle,
    Check,
    Jump,
    Launch,
    Operand,
    Plan,
    Plugin,
    Program,
    Read,
    Step,
)
from tensorkiln.plan.sizes import RunSizes, SizeTable


def validate(bundle: Bundle) -> None:
    """Raises ValueError, with a phrase for what is wrong."""
    _require(bool(bundle.plan.programs), "it has no program")
    _validate_targets(bundle.plan)
    for program in bundle.plan.programs:
        first = bundle.plan.programs[0]
        _require(_interface(program) == _interface(first), "its programs differ in their inputs or outputs")
        _validate_state(program, bundle.plan.programs_for(program.target)[0])
        _validate_sizes(program)
        _validate_memory(program, bundle)
        _validate_steps(program)
        _validate_notes(program)


def _validate_targets(plan: Plan) -> None:
    groups = [list(own) for _, own in itertools.groupby(plan.programs, lambda program: program.target)]
    _require(len(groups) == len({target.name for target in plan.targets}), "its programs are not grouped by target")
    profiles = {tuple((program.profile, program.value_profile) for program in group) for group in groups}
    _require(len(profiles) == 1, "its targets differ in their profiles")


def _interface(program: Program) -> object:
    ports = [[(port.name, port.dtype, len(port.shape)) for port in side] for side in (program.inputs, program.outputs)]
    return ports, [bool(bounds.max) for bounds in program.value_profile]


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _require_in(places: Iterable[int], items: Sized, what: str) -> None:
    _require(all(0 <= place < len(items) for place in places), f"it refers to {what} that does not exist")


def _validate_state(program: Program, first: Program) -> None:
    _require(_state_layout(program) == _state_layout(first), "its profiles differ in their state")
    for tensor in program.state:
        _require(tensor.offset >= STATE_BYTES and tensor.bytes >= 0, "a buffer is outside the state")
        _require_in(tensor.shape, program.sizes, "a size")
        _require(len(tensor.labels) == len(tensor.shape), "a tensor's labels don't match its shape")
        _require_in([] if tensor.axis is None else [tensor.axis], tensor.shape, "a dimension")
    for length in program.lengths:
        _require(bool(length.tensors), "a length is of no tensor")
        _require_in([length.next], program.sizes, "a size")
        _require(0 <= length.min <= length.opt <= length.max, "its profile is out of order")
    for size in program.held:
        _require_in([size.input], program.inputs, "an input")
        _require_in([size.axis], program.inputs[size.input].shape, "a dimension")


def _state_layout(program: Program) -> object:
    tensors = [(own.input, own.offset, own.bytes, len(own.shape)) for own in program.state]
    return tensors, program.held, len(program.lengths)


def _validate_sizes(program: Program) -> None:
    counts = {len(program.inputs), len(program.profile), len(program.value_profile)}
    _require(len(counts) == 1, "its profile does not match its inputs")
    for port, bounds, contents in zip(program.inputs, program.profile, program.value_profile, strict=True):
        ranks = {len(port.shape), len(bounds.min), len(bounds.opt), len(bounds.max)}
        lengths = {len(contents.min), len(contents.opt), len(contents.max)}
        holds_sizes = not port.dtype.is_float and bounds.min == bounds.max and lengths == {math.prod(bounds.max)}
        _require(len(ranks) == 1 and (lengths == {0} or holds_sizes), "its profile does not match its inputs")
        triples = (triple for own in (bounds, contents) for triple in zip(own.min, own.opt, own.max, strict=True))
        ordered = all(low <= opt <= high for low, opt, high in triples) and min(bounds.min, default=0) >= 0
        _require(ordered, "its profile is out of order")
    for place, node in enumerate(program.sizes):
        if node.op in ("dim", "value"):
            _require_in([node.a], program.inputs, "an input")
            _require_in(
                [node.b], (program.profile if node.op == "dim" else program.value_profile)[node.a].max, "a dimension"
            )
        elif node.op == "length":
            _require_in([node.a], program.lengths, "a length")
        elif node.op not in ("const", "shared", "variable"):
            _require_in([node.a, node.b], range(place), "a size")
    for port in program.inputs + program.outputs:
        _require_in(port.shape, program.sizes, "a size")
        _require(len(port.labels) == len(port.shape), "a tensor's labels don't match its shape")
    try:
        shapes, values = (tuple(bounds.max for bounds in own) for own in (program.profile, program.value_profile))
        SizeTable(program.sizes).evaluate(RunSizes(shapes, values, tuple(length.max for length in program.lengths)))
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _validate_memory(program: Program, bundle: Bundle) -> None:
    _require(program.arena_bytes >= 0, "its arena has a negative size")
    ports = [("input", place) for place in range(len(program.inputs))]
    ports += [("output", place) for place in range(len(program.outputs))]
    listed = [(region.space, region.offset) for region in program.ports if region.bytes >= 0]
    _require(listed == ports, "its buffers don't match its inputs and outputs")
    limits = {"arena": program.arena_bytes, "weights": bundle.weights.size, "state": program.state_bytes}
    limits["errors"] = ERROR_WORD_BYTES * len(program.errors)
    for region in program.regions[len(ports) :]:
        inside = 0 <= region.offset <= region.offset + region.bytes <= limits.get(region.space, -1)
        inside &= region.space != "errors" or region.bytes > 0
        alignment = {"errors": ERROR_WORD_BYTES, "arena": POINTER_ALIGNMENT}.get(region.space, BUFFER_ALIGNMENT)
        _require(inside and region.offset % alignment == 0, f"a buffer is outside the {region.space}")
    for entry in program.entries:
        _require(entry.module in bundle.modules, "a kernel's code is missing")
        _require_in([entry.offset], bundle.modules[entry.module], "code")
        _require(entry.threads > 0 and entry.shared_bytes >= 0, "a kernel has impossible resources")


def _validate_steps(program: Program) -> None:
    for step in program.steps:
        _require_in(_validate_step(program, step), program.sizes, "a size")


def _validate_notes(program: Program) -> None:
    for place, kernel in enumerate(program.kernels):
        _require_in(kernel.sources, range(place), "an earlier kernel")
    for block in program.arena_notes:
        _require_in([block.first, block.last], program.kernels, "a kernel")
        _require(0 <= block.offset < block.offset + block.bytes <= program.arena_bytes, "a buffer is outside the arena")
    for tensor in filter(None, (kernel.tensor for kernel in program.kernels)):
        _require_in(
            [*_validate_operand(program, tensor.stored), *tensor.strides, tensor.start], program.sizes, "a size"
        )


def _validate_step(program: Program, step: Step) -> list[int]:
    """Returns the sizes that it refers to."""
    match step:
        case Check():
            return [step.left, step.right]
        case Jump():
            _require_in([step.to], range(len(program.steps) + 1), "a step")
            return [step.unless]
        case Assign():
            _validate_variables(program, step.variables, step.values)
            return list(step.values)
        case Read():
            _validate_variables(program, step.variables, step.least, step.most)
            _require_in([step.region], program.regions, "a buffer")
            _require(program.regions[step.region].bytes >= 8 * len(step.variables), "it reads past a buffer's end")
            return []
        case Plugin():
            _require(isinstance(json.loads(step.attributes), dict), "a plugin's attributes are not an object")
            return [size for operand in step.inputs + step.outputs for size in _validate_operand(program, operand)]
        case Launch():
            _require_in([step.entry], program.entries, "an entry")
            _require_in([step.kernel], program.kernels, "a kernel")
            for item in (own for own in step.arguments if own.type == "buffer"):
                _require_in([item.value], program.regions, "a buffer")
                is_inside = 0 <= item.offset <= program.regions[item.value].bytes
                _require(is_inside and item.offset % OFFSET_ALIGNMENT == 0, "a pointer is outside its buffer")
            return [step.grid, *(item.value for item in step.arguments if item.type not in ("buffer", "null"))]


def _validate_variables(program: Program, variables: tuple[int, ...], *columns: Sized) -> None:
    _require_in(variables, program.sizes, "a size")
    settable = all(program.sizes[variable].op == "variable" for variable in variables)
    _require(settable and all(len(column) == len(variables) for column in columns), "it sets what is not a variable")


def _validate_operand(program: Program, operand: Operand) -> tuple[int, ...]:
    _require_in([operand.region], program.regions, "a buffer")
    return operand.shape
