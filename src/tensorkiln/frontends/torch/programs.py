"""A `torch.export.ExportedProgram`, or a .pt2 file that holds one, as the network that `build` takes."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from tensorkiln import files, shape_names
from tensorkiln.config import Profile
from tensorkiln.dtypes import Array, DType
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


class Program:
    """An exported program, with its tensors named as an engine names them."""

    runtime = f"PyTorch {torch.__version__}"

    def __init__(self, exported: ExportedProgram) -> None:
        if exported.example_inputs is None:
            raise ModelError(
                "The exported program has lost its example inputs. Export it again with torch.export.export."
            )
        self._exported, self._call = exported, Call(exported.module(), *exported.example_inputs)
        self._traced = dict(zip(self._call.examples, exporting.traced_shapes(exported), strict=True))

    @property
    def operators(self) -> list[str]:
        return [str(node.target) for node in exporting.operator_nodes(self._exported)]

    @property
    def inputs(self) -> list[NetworkInput]:
        return [_declared(name, own, self._traced[name]) for name, own in self._call.examples.items()]

    @functools.cached_property
    def outputs(self) -> list[NetworkInput]:
        """Declared as the inputs are. The program is run to name them."""
        self._results(self._call.examples.values())
        (results,) = self._exported.graph.output_node().args
        specs = self._exported.graph_signature.output_specs
        nodes = (node for node, spec in zip(results, specs, strict=True) if spec.kind is OutputKind.USER_OUTPUT)
        tensors = [node.meta["val"] for node in nodes if node is not None]
        return [
            _declared(name, own, map(exporting.expression, own.shape))
            for name, own in zip(self._call.output_names, tensors, strict=True)
        ]

    @property
    def ports(self) -> Network:
        """A network with no layers."""
        return Network(self.inputs, outputs=[own.tensor for own in self.outputs])

    @property
    def needed_shapes(self) -> dict[str, tuple[int, ...]]:
        """The examples' shapes, if a dimension was exported with no `max`. Inputs may share it, so all are given."""
        ranges = self._exported.range_constraints
        dynamic = {name: own for name, own in self._traced.items() if shape_names.is_dynamic(own)}
        extents = (size for own in dynamic.values() for size in own if not isinstance(size, int))
        if all(size in ranges and ranges[size].upper.is_Integer for size in extents):
            return {}
        return {name: tuple(self._call.examples[name].shape) for name in dynamic}

    def imported(self, profiles: Sequence[Profile]) -> tuple[Network, list[Profile]]:
        """With the profiles in full. A dimension that they leave out has the range that it was exported with."""
        whole = [_within_export(self._exported, self._traced, self._call.examples, own) for own in profiles]
        return import_call(self._call, whole), whole

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """In PyTorch. Raises ModelError. NumPy and torch share no bfloat16, so both ways go through bytes."""
        tensors = (
            torch.tensor(inputs[name].reshape(-1).view(np.uint8))
            .view(own.dtype)
            .view(inputs[name].shape)
            .to(own.device)
            for name, own in self._call.examples.items()
        )
        results = self._results(tensors)
        return {
            name: own.cpu()
            .reshape(-1)
            .contiguous()
            .view(torch.uint8)
            .numpy()
            .view(_dtype(own).numpy)
            .reshape(own.shape)
            for name, own in zip(self._call.output_names, results, strict=True)
        }

    def _results(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad(), exporting.in_torch("PyTorch can't run it", "Check its inputs and results."):
            return self._call(*(own.clone() for own in tensors))


def _declared(name: str, tensor: torch.Tensor, traced: Iterable[Any]) -> NetworkInput:
    return NetworkInput(Tensor(name), _dtype(tensor), _dimensions(traced))


def _dimensions(traced: Iterable[Any]) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in traced)


def _dtype(tensor: torch.Tensor) -> DType:
    try:
        return DType(str(tensor.dtype).removeprefix("torch."))
    except ValueError:
        raise ModelError(f"It takes or returns {tensor.dtype}, which an engine can't. Convert it.") from None


def _within_export(
    program: ExportedProgram, traced: Mapping[str, Sequence[Any]], examples: Mapping[str, torch.Tensor], given: Profile
) -> Profile:
    declared = {name: _dimensions(shape) for name, shape in traced.items()}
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
