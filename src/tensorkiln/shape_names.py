"""What the names in `--shape` stand for: an input, a named dimension, or a glob of inputs."""

from __future__ import annotations

import fnmatch
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.errors import Error

EVERY_INPUT = "*"
"""The name of a shape that is given without one."""

Dimensions: TypeAlias = Sequence[int | str | None] | None
"""Each is a size, a name, or None for a nameless dynamic one. None if the rank is open."""


@dataclass(frozen=True)
class GivenShapes:
    by_input: dict[str, Any]
    by_dimension: dict[str, tuple[int, int, int]]
    """Min, opt and max, for the inputs that have no shape of their own."""

    def covers(self, name: str, dimensions: Dimensions) -> bool:
        return name in self.by_input or not self.by_dimension.keys().isdisjoint(dimensions or ())


def flag_value(name: str, rows: Iterable[Sequence[int]]) -> str:
    """As `--shape`, `--frames` and `--bound` take it, such as x=1x3:8x3:32x3."""
    return name + "=" + ":".join("x".join(map(str, row)) for row in rows)


def is_dynamic(dimensions: Dimensions) -> bool:
    return dimensions is None or not all(isinstance(size, int) for size in dimensions)


def resolve(given: Mapping[str, Any], inputs: Mapping[str, Dimensions], error: type[Error]) -> GivenShapes:
    """A name is first an input's, then a dimension's, and else a glob. An input's own shape wins over a glob's.

    A glob passes over the inputs with fixed shapes, unless it matches no others.
    """
    labels = dict.fromkeys(size for own in inputs.values() for size in own or () if isinstance(size, str))
    by_input, by_dimension = dict[str, Any](), dict[str, tuple[int, int, int]]()
    for key, shapes in given.items():
        if key in inputs:
            continue
        if key in labels:
            by_dimension[key] = _min_opt_max(key, shapes, error)
        elif matched := [name for name in inputs if fnmatch.fnmatchcase(name, str(key))]:
            by_input |= dict.fromkeys([name for name in matched if is_dynamic(inputs[name])] or matched, shapes)
        else:
            named = f" Their named dimensions: {', '.join(map(repr, labels))}." if labels else ""
            if any(inputs.values()) and not any(map(is_dynamic, inputs.values())):
                named = " Their shapes are fixed, so give none, or build from an export with dynamic dimensions."
            raise error(
                f"A shape is given for {key!r}, which is not an input. "
                f"The model's inputs: {', '.join(map(repr, inputs)) or 'none'}.{named}"
            )
    by_input |= {key: shapes for key, shapes in given.items() if key in inputs}
    for label in by_dimension:
        if all(name in by_input for name, own in inputs.items() if label in (own or ())):
            raise error(f"A size is given for {label!r}, but so is the shape of every input that has it. Drop one.")
    return GivenShapes(by_input, by_dimension)


def _min_opt_max(label: str, given: Any, error: type[Error]) -> tuple[int, int, int]:
    try:
        numbers = list(map(operator.index, np.ravel(given)))
        low, typical, high = numbers * 3 if len(numbers) == 1 else numbers
        if 0 <= low <= typical <= high:
            return low, typical, high
        given = numbers[0] if len(numbers) == 1 else tuple(numbers)
    except (TypeError, ValueError):
        pass
    raise error(
        f"The size given for the dimension {label!r} is {given!r}. Give one number that is not negative, or three in "
        "the order min, opt, max."
    )
