"""Checking a run's tensors against a program, and working out its sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.errors import InputError, ShapeError
from tensorkiln.plan.schema import Check, Port, Program
from tensorkiln.plan.sizes import evaluate_sizes
from tensorkiln.runtime.tensors import View

Shapes = tuple[tuple[int, ...], ...]


def check_names(given: object, ports: Sequence[Port], role: str, *, all_needed: bool) -> None:
    names = [port.name for port in ports]
    if not isinstance(given, Mapping):
        example = "{" + ", ".join(f"{name!r}: array" for name in names) + "}"
        raise InputError(f"The {role}s must be a dict by name, such as {example}, not a {type(given).__name__}.")
    unknown = [name for name in given if name not in names]
    missing = [name for name in names if name not in given and all_needed]
    if unknown or missing:
        problem = f"has no {role} named {unknown[0]!r}" if unknown else f"also needs the {role} {missing[0]!r}"
        raise InputError(f"This engine {problem}. Its {role}s: {', '.join(map(repr, names)) or 'none'}.")


def check_tensor(view: View, port: Port, role: str, gpu: int | None) -> None:
    if view.type_name != port.dtype.value:
        raise InputError(
            f"{role} {port.name!r} is {view.type_name}, but this engine takes {port.dtype} there. "
            f"Convert it first, for example with .astype({port.dtype.value!r})."
        )
    if view.gpu is not None and view.gpu != gpu:
        here = "the CPU" if gpu is None else f"cuda:{gpu}"
        raise InputError(f"{role} {port.name!r} is on cuda:{view.gpu}, but this engine runs on {here}. Move it there.")


def resolve(program: Program, shapes: Shapes) -> list[int]:
    """The program's sizes for inputs of these shapes. Raises ShapeError if it can't take them."""
    for port, bounds, shape in zip(program.inputs, program.profile, shapes, strict=True):
        if len(shape) != len(bounds.min):
            raise ShapeError(
                f"Input {port.name!r} has shape {list(shape)}, but this engine takes {len(bounds.min)} "
                f"dimensions there: [{', '.join(port.labels)}]. Reshape the input."
            )
        for axis, (size, least, most) in enumerate(zip(shape, bounds.min, bounds.max, strict=True)):
            if not least <= size <= most:
                accepted = f"only {least}" if least == most else f"{least} to {most}"
                raise ShapeError(
                    f"Input {port.name!r} has size {size} on axis {axis} of {list(shape)}, but this engine accepts "
                    f"{accepted}. Resize the input or, if the model allows, rebuild with a wider --shape."
                )
    sizes = evaluate_sizes(program.sizes, shapes)
    for step in program.steps:
        if isinstance(step, Check):
            left, right = sizes[step.left], sizes[step.right]
            if left != right if step.relation == "==" else left < right:
                given = ", ".join(
                    f"{port.name!r} {list(shape)}" for port, shape in zip(program.inputs, shapes, strict=True)
                )
                complaint = step.message.replace("{left}", str(left)).replace("{right}", str(right))
                raise ShapeError(
                    f"The model can't take {given}: {complaint}. Pad or resize the input to a shape that it can."
                )
    return sizes
