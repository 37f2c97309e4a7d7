"""A `torch.export.ExportedProgram`, or a .pt2 file that holds one, as the network that `build` takes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from tensorkiln import files, shape_names
from tensorkiln.config import Profile
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError, ModelError
from tensorkiln.frontends.torch import exporting
from tensorkiln.frontends.torch.modules import Call, import_call
from tensorkiln.ir import sizes
from tensorkiln.network.network import Network, NetworkInput, Tensor
from tensorkiln.network.profile import input_shapes


def load_program(path: files.PathLike) -> ExportedProgram:
    subject = repr(os.fspath(path))
    if found := files.stand_in_at(path):
        raise ModelError(f"{subject} is {found}.")
    try:
        stream = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise ModelError(f"Can't read the model {subject}: {files.explain(error)}. Check the path.") from None
    with stream, exporting.in_torch(f"torch can't load {subject}", "Write it with this torch's torch.export.save."):
        return torch.export.load(stream)


def import_program(
    program: ExportedProgram, example_inputs: Any, profiles: Sequence[Profile]
) -> tuple[Network, list[Profile]]:
    """With the profiles in full. A dimension that they leave out has the range that it was exported with."""
    if example_inputs is not None:
        raise BuildError("An exported program has its own example inputs. Leave out example_inputs, and give shapes.")
    if program.example_inputs is None:
        raise ModelError("The exported program has lost its example inputs. Export it again with torch.export.export.")
    call = Call(program.module(), *program.example_inputs)
    traced = dict(zip(call.examples, exporting.traced_shapes(program), strict=True))
    whole = [_within_export(program, traced, call.examples, profile) for profile in profiles]
    return import_call(call, whole), whole


def _within_export(
    program: ExportedProgram, traced: Mapping[str, Sequence[Any]], examples: Mapping[str, torch.Tensor], given: Profile
) -> Profile:
    declared = {
        name: tuple(size if isinstance(size, int) else str(size) for size in shape) for name, shape in traced.items()
    }
    chosen = shape_names.resolve(given, declared, BuildError)
    implied = {size for name, own in declared.items() if name in chosen.by_input for size in own}
    exported = {
        str(size): (max(int(own.lower), 1), extent, int(own.upper))
        for name, shape in traced.items()
        for size, extent in zip(shape, examples[name].shape, strict=True)
        if (own := program.range_constraints.get(size)) is not None and own.upper.is_Integer
        if str(size) not in implied
    }
    network = Network([NetworkInput(Tensor(name), DType.FLOAT32, own) for name, own in declared.items()])
    shapes = input_shapes(network, {**exported, **given})
    ranges = {
        name: [tuple(map(end, shape)) for end in (sizes.low, sizes.typical, sizes.high)]
        for name, shape in shapes.items()
    }
    for name, (least, _, most) in ranges.items():
        for axis, size in enumerate(traced[name]):
            own = program.range_constraints.get(size)
            # torch records a least size of 2 for dimensions that may also be 0 or 1.
            if own is not None and (most[axis] > own.upper or (own.lower > 2 and least[axis] < own.lower)):
                allowed = f"{own.lower} to {own.upper}" if own.upper.is_Integer else f"{own.lower} or more"
                raise BuildError(
                    f"Input {name!r} is given sizes {least[axis]} to {most[axis]} on axis {axis}, but the program was "
                    f"exported for {allowed}. Narrow the shapes, or export it again with a wider torch.export.Dim."
                )
    return {name: own for name, own in ranges.items() if shape_names.is_dynamic(declared[name])}
