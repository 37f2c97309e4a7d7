"""A model described in plain values, with the flags that build it."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from tensorkiln import shell
from tensorkiln.errors import BuildError, ModelError
from tensorkiln.frontends.onnx import ModelSource, import_model, importer, read_model, registry
from tensorkiln.frontends.torch.sources import exported_program
from tensorkiln.ir.sizes import Shape
from tensorkiln.network.bounds import bound_text
from tensorkiln.network.example_shapes import candidate_shapes
from tensorkiln.network.missing_bounds import MissingBoundsError, lower_profiles
from tensorkiln.network.network import Network, NetworkInput
from tensorkiln.network.profile import input_shapes
from tensorkiln.runtime.plugins import full_name
from tensorkiln.shape_names import flag_value, is_dynamic

if TYPE_CHECKING:
    import torch

    from tensorkiln.frontends.torch.programs import Program


def inspect(model: ModelSource | torch.export.ExportedProgram) -> dict[str, Any]:
    """A model's inputs, outputs, operators and metadata, and how to build it, as `inspect --json` prints them.

    It is an ONNX model, an `ExportedProgram`, or a .pt2 file that you trust. `build_options` are keywords for `build`
    with which every layer was lowered, and `build_command` is the same for a shell. Their sizes and bounds are
    examples. If none were found, both are None and `problem` says why. Raises ModelError if the model can't be read.
    """
    if (program := exported_program(model)) is None:
        proto, path = read_model(model)  # type: ignore[arg-type]
        report, source = _onnx_report(proto), "model.onnx"
        find_options = functools.partial(_onnx_options, proto, path)
    else:
        report, source = _program_report(program), "model.pt2"
        find_options = functools.partial(_program_options, program)
    is_file = isinstance(model, str | os.PathLike)
    source = str(model) if is_file else source
    report = {"model": Path(source).name if is_file else None, **report}
    try:
        options = find_options()
    except (ModelError, BuildError) as error:
        return report | {"build_options": None, "build_command": None, "problem": str(error)}
    command = shell.join(["tensorkiln", "build", source, *_flags(options)])
    return report | {"build_options": options, "build_command": command, "problem": None}


def _onnx_report(proto: onnx.ModelProto) -> dict[str, Any]:
    stored = importer.initializers(proto.graph)
    nodes = _nodes(proto.graph, *proto.functions)
    counts = collections.Counter(full_name(registry.domain_name(own.domain), own.op_type) for own in nodes)
    return {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": {registry.domain_name(own.domain) or "ai.onnx": own.version for own in proto.opset_import},
        "inputs": [_port(own) for own in proto.graph.input if own.name not in stored],
        "outputs": list(map(_port, proto.graph.output)),
        "operators": dict(counts.most_common()),
        "metadata": importer.metadata_of(proto),
    }


def _program_report(program: Program) -> dict[str, Any]:
    def port(own: NetworkInput) -> dict[str, Any]:
        return {"name": own.tensor.name, "dtype": own.dtype.value, "shape": list(own.dimensions or ())}

    return {
        "producer": "torch.export",
        "opsets": {},
        "inputs": list(map(port, program.inputs)),
        "outputs": list(map(port, program.outputs)),
        "operators": dict(collections.Counter(program.operators).most_common()),
        "metadata": {},
    }


def _nodes(*holders: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Those in their bodies too."""
    for node in (node for holder in holders for node in holder.node):
        yield node
        yield from _nodes(*(attribute.g for attribute in node.attribute))


def _port(declared: onnx.ValueInfoProto) -> dict[str, Any]:
    """What the model leaves open is None."""
    with contextlib.suppress(ModelError):
        dtype, dimensions = importer.declaration_of(declared)
        return {"name": declared.name, "dtype": dtype.value, "shape": None if dimensions is None else list(dimensions)}
    return {"name": declared.name, "dtype": None, "shape": None}


def _onnx_options(proto: onnx.ModelProto, path: Path | None) -> dict[str, Any]:
    """Raises ModelError, for the likeliest shapes, if the model takes none of them."""
    network, errors = import_model(proto, path), []
    dynamic = [own.tensor.name for own in network.inputs if is_dynamic(own.dimensions)]
    for shapes in candidate_shapes(network.inputs):
        options: dict[str, Any] = {"shapes": {name: shapes[name] for name in dynamic}} if dynamic else {}
        try:
            return options | _bounds_option(network, shapes)
        except ModelError as error:
            errors.append(f"With {shell.join(_flags(options))}: {error}" if dynamic else str(error))
    raise ModelError(errors[0])


def _program_options(program: Program) -> dict[str, Any]:
    shapes = program.needed_shapes
    network, (profile,) = program.imported([shapes])
    return ({"shapes": shapes} if shapes else {}) | _bounds_option(network, input_shapes(network, profile))


def _bounds_option(network: Network, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Those that it needs for these shapes. Raises ModelError if it can't be lowered even so."""
    try:
        lower_profiles(network, [shapes], {})
    except MissingBoundsError as error:
        if not error.bounds:
            raise
        return {"bounds": error.bounds}
    return {}


def _flags(options: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for name, shape in options.get("shapes", {}).items():
        yield from ("--shape", flag_value(name, [shape]))
    for name, bound in options.get("bounds", {}).items():
        yield from ("--bound", bound_text(name, bound))
