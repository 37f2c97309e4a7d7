"""Checking a run's tensors against a program, and choosing the program for them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tensorkiln.errors import InputError, ShapeError
from tensorkiln.interfaces import option
from tensorkiln.plan.schema import Check, Port, Program, Read, ShapeRange
from tensorkiln.runtime.tensors import TensorView

Shapes = tuple[tuple[int, ...], ...]

_RESIZE = "Pad or resize the input to a shape that it can."


def check_names(given: object, ports: Sequence[Port], role: str, *, all_needed: bool) -> None:
    names = [port.name for port in ports]
    if type(given) is dict and (list(given) == names or not (given or all_needed)):
        return
    if not isinstance(given, Mapping):
        example = "{" + ", ".join(f"{name!r}: array" for name in names) + "}"
        raise InputError(f"The {role}s must be a dict by name, such as {example}, not a {type(given).__name__}.")
    unknown = [name for name in given if name not in names]
    missing = [name for name in names if name not in given and all_needed]
    if unknown or missing:
        problem = f"has no {role} named {unknown[0]!r}" if unknown else f"also needs the {role} {missing[0]!r}"
        raise InputError(f"This engine {problem}. Its {role}s: {', '.join(map(repr, names)) or 'none'}.")


def check_tensor(view: TensorView, port: Port, role: str, gpu: int | None) -> None:
    if view.type_name != port.dtype.value:
        raise InputError(
            f"{role} {port.name!r} is {view.type_name}, but this engine takes {port.dtype} there. "
            f"Convert it first, for example with .astype({port.dtype.value!r})."
        )
    if view.itemsize != port.dtype.itemsize:
        raise InputError(f"{role} {port.name!r} has an itemsize of {view.itemsize}. Give {port.dtype.itemsize}.")
    if view.gpu is not None and view.gpu != gpu:
        here = "the CPU" if gpu is None else f"cuda:{gpu}"
        raise InputError(f"{role} {port.name!r} is on cuda:{view.gpu}, but this engine runs on {here}. Move it there.")


def best_program(programs: Sequence[Program], shapes: Shapes, lengths: Sequence[int] = ()) -> int:
    """Of the programs that take these shapes, the one that is tuned for the nearest. Raises ShapeError if none does.

    Without `lengths`, those of the state don't count.
    """
    objections = [_objection(program, shapes) or length_objection(program, lengths) for program in programs]
    if all(objections):
        ports = zip(programs[0].inputs, programs[0].profile, shapes, strict=True)
        wider = option("frames" if any(own[0].preprocess and objection(*own) for own in ports) else "shapes")
        if len(programs) == 1:
            raise ShapeError(
                f"{objections[0]}. Resize the input or, if the model allows, rebuild with a wider range in {wider}."
            )
        listed = "".join(f"\n  Profile {number}: {text}." for number, text in enumerate(objections))
        raise ShapeError(
            f"No profile takes these inputs. Resize them, or rebuild with a wider range in {wider}.{listed}"
        )

    def distance(number: int) -> float:
        pairs = zip(programs[number].profile, shapes, strict=True)
        return sum(abs(math.log((math.prod(shape) + 1) / (math.prod(bounds.opt) + 1))) for bounds, shape in pairs)

    def lengths_distance(number: int) -> int:
        return sum(abs(size - own.opt) for own, size in zip(programs[number].lengths, lengths, strict=False))

    fitting = [number for number, text in enumerate(objections) if not text]
    return min(fitting, key=lambda own: (distance(own), lengths_distance(own))) if fitting[1:] else fitting[0]


def length_objection(program: Program, lengths: Sequence[int]) -> str | None:
    for own, size in zip(program.lengths, lengths, strict=False):
        if not own.min <= size <= own.max:
            name, accepted = own.tensors[0], _range_text(own.min, own.max)
            return f"The state {name!r} has size {size} on axis {own.axis}, but this engine accepts {accepted}"
    return None


def _objection(program: Program, shapes: Shapes) -> str | None:
    return next(filter(None, map(objection, program.inputs, program.profile, shapes)), None)


def objection(port: Port, bounds: ShapeRange, shape: Sequence[int]) -> str | None:
    """Why the shape is outside the range. Raises ShapeError for another rank."""
    if len(shape) != len(bounds.min):
        raise ShapeError(
            f"Input {port.name!r} has shape {list(shape)}, but this engine takes {len(bounds.min)} "
            f"dimensions there: [{', '.join(port.labels)}]. Reshape the input."
        )
    for axis, (size, least, most) in enumerate(zip(shape, bounds.min, bounds.max, strict=True)):
        if not least <= size <= most:
            return (
                f"Input {port.name!r} has size {size} on axis {axis} of {list(shape)}, but this engine accepts "
                + _range_text(least, most)
            )
    return None


def _range_text(least: int, most: int) -> str:
    return f"only {least}" if least == most else f"{least} to {most}"


def check_contents(program: Program, contents: Shapes) -> None:
    """For the inputs whose elements are sizes."""
    for port, bounds, numbers in zip(program.inputs, program.value_profile, contents, strict=True):
        if len(numbers) != len(bounds.max):
            raise ShapeError(f"Input {port.name!r} holds {len(bounds.max)} sizes, but {len(numbers)} are given for it.")
        for number, least, most in zip(numbers, bounds.min, bounds.max, strict=True):
            if not least <= number <= most:
                raise ShapeError(
                    f"Input {port.name!r} holds {number}, but this engine accepts {_range_text(least, most)} there. "
                    f"Change it, or rebuild with a wider range in {option('bounds')}."
                )


def _refusal(program: Program, shapes: Shapes, complaint: str) -> ShapeError:
    given = ", ".join(f"{port.name!r} {list(shape)}" for port, shape in zip(program.inputs, shapes, strict=True))
    return ShapeError(f"The model can't take {given}: {complaint}")


def enforce(check: Check, sizes: Sequence[int], program: Program, shapes: Shapes) -> None:
    left, right = sizes[check.left], sizes[check.right]
    if left != right if check.relation == "==" else left < right:
        complaint = check.message.replace("{left}", str(left)).replace("{right}", str(right))
        raise _refusal(program, shapes, f"{complaint}. {check.advice or _RESIZE}")


def check_read(read: Read, numbers: Sequence[int], program: Program, shapes: Shapes) -> None:
    for number, least, most in zip(numbers, read.least, read.most, strict=True):
        if not least <= number <= most:
            complaint = read.message.replace("{found}", str(number)).replace("{range}", _range_text(least, most))
            raise _refusal(program, shapes, complaint)
