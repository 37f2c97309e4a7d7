"""Synthetic inputs for an engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln import shape_names
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.plan.schema import Program, dimensions
from tensorkiln.runtime import shapes


def random_inputs(programs: Sequence[Program], given: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Of the shapes that are given, as `--shape` names them, or else tuned for.

    Floats are normal. Integers and bools are 0 or 1, which are valid as indices and as masks, unless they hold sizes.
    """
    declared = {port.name: dimensions(programs, place) for place, port in enumerate(programs[0].inputs)}
    named = shape_names.resolve(given, declared, InputError)
    by_label: dict[object, int] = {label: typical for label, (_, typical, _) in named.by_dimension.items()}

    def shapes_in(program: Program) -> shapes.Shapes:
        return tuple(
            named.by_input.get(name, tuple(map(by_label.get, labels, bounds.opt)))
            for (name, labels), bounds in zip(declared.items(), program.profile, strict=True)
        )

    def takes_given(program: Program) -> bool:
        return not any(map(shapes.objection, program.inputs, program.profile, shapes_in(program)))

    program = next(filter(takes_given, programs), programs[0])
    chosen = shapes_in(program)
    shapes.best_program(programs, chosen)
    generator = np.random.default_rng(0)
    inputs: dict[str, Array] = {}
    for port, shape, contents in zip(program.inputs, chosen, program.value_profile, strict=True):
        numbers = (
            generator.standard_normal(shape, np.float32) if port.dtype.is_float else generator.integers(0, 2, shape)
        )
        inputs[port.name] = np.reshape(contents.opt or numbers, shape).astype(port.dtype.numpy)
    return inputs
