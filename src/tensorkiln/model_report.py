"""An ONNX model described in plain values, with the flags that build it."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from tensorkiln import shell
from tensorkiln.build_flags import spelled
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx import ModelSource, import_model, importer, read_model, registry
from tensorkiln.network.bounds import bound_text
from tensorkiln.network.example_shapes import candidate_shapes
from tensorkiln.network.missing_bounds import MissingBoundsError, lower_profiles
from tensorkiln.network.network import Network
from tensorkiln.runtime.plugins import full_name
from tensorkiln.shape_names import is_dynamic


def inspect(model: ModelSource) -> dict[str, Any]:
    """An ONNX model's inputs, outputs, operators and metadata, and how to build it, as `inspect --json` prints them.

    `build_options` are keywords for `build` with which every layer was lowered, and `build_command` is the same for
    a shell. Their sizes and bounds are examples. If none were found, both are None and `problem` says why.
    Raises ModelError if the model can't be read.
    """
    proto, path = read_model(model)
    stored = importer.initializers(proto.graph)
    nodes = _nodes(proto.graph, *proto.functions)
    counts = collections.Counter(full_name(registry.domain_name(own.domain), own.op_type) for own in nodes)
    report = {
        "model": path.name if path else None,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": {registry.domain_name(own.domain) or "ai.onnx": own.version for own in proto.opset_import},
        "inputs": [_port(own) for own in proto.graph.input if own.name not in stored],
        "outputs": list(map(_port, proto.graph.output)),
        "operators": dict(counts.most_common()),
        "metadata": importer.metadata_of(proto),
    }
    try:
        options = _build_options(import_model(proto, path))
    except ModelError as error:
        return report | {"build_options": None, "build_command": None, "problem": str(error)}
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else "model.onnx"
    command = shell.join(["tensorkiln", "build", source, *_flags(options)])
    return report | {"build_options": options, "build_command": command, "problem": None}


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


def _build_options(network: Network) -> dict[str, Any]:
    """Raises ModelError, for the likeliest shapes, if the model takes none of them."""
    dynamic = [own.tensor.name for own in network.inputs if is_dynamic(own.dimensions)]
    errors = []
    for shapes in candidate_shapes(network.inputs):
        options: dict[str, Any] = {"shapes": {name: shapes[name] for name in dynamic}} if dynamic else {}
        try:
            lower_profiles(network, [shapes], {})
        except ModelError as error:
            if isinstance(error, MissingBoundsError) and error.bounds:
                return options | {"bounds": error.bounds}
            errors.append(f"With {shell.join(_flags(options))}: {error}" if dynamic else str(error))
        else:
            return options
    raise ModelError(errors[0])


def _flags(options: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for name, shape in options.get("shapes", {}).items():
        yield from ("--shape", spelled(name, [shape]))
    for name, bound in options.get("bounds", {}).items():
        yield from ("--bound", bound_text(name, bound))
