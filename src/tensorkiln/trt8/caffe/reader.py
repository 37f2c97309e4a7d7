"""Reading Caffe's files: the text of a network, its weights, and a single blob."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from tensorkiln import files
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.trt8.caffe import schema

Source: TypeAlias = "files.PathLike | memoryview"

_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


@dataclass(frozen=True)
class Layer:
    message: Any
    type: str
    unknown: Sequence[str]
    """The paths of its fields that are neither read nor known to be harmless."""


@dataclass(frozen=True)
class Deploy:
    inputs: Sequence[tuple[str, Sequence[int]]]
    """Those that are declared outside the layers, with their shapes."""
    layers: Sequence[Layer]
    """Those of the test phase."""


def read_deploy(source: Source) -> Deploy:
    subject, contents = _contents(source, "prototxt")
    text, net = contents.decode("utf-8-sig", errors="replace"), schema.new("Net")
    try:
        text_format.Parse(text, net, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        cause = "it is binary" if b"\0" in contents else f"{error!s:.300}"
        raise ModelError(f"{subject} is not the text of a Caffe network: {cause}.") from None
    unknown = collections.defaultdict[int | None, list[str]](list)
    for place, path in _unknown_fields(text, net.DESCRIPTOR):
        unknown[place].append(path)
    if unknown[None]:
        raise ModelError(f"{subject} has the field {unknown[None][0]!r}, which a network for inference does not.")
    if bool(net.layer) == bool(net.layers):
        raise ModelError(f"{subject} must have either `layer` or `layers` entries, and not both.")
    layers = [
        Layer(layer, layer.type if net.layer else schema.member(layer, "type"), unknown[place])
        for place, layer in enumerate(net.layer or net.layers)
        if _is_included(layer, net.state)
    ]
    shapes = [shape.dim for shape in net.input_shape]
    shapes += [net.input_dim[start : start + 4] for start in range(0, len(net.input_dim), 4)]
    if len(shapes) != len(net.input):
        raise ModelError(f"{subject} needs an input_shape, or 4 of input_dim, for each of its {len(net.input)} inputs.")
    return Deploy(list(zip(net.input, shapes, strict=True)), layers)


def read_weights(source: Source) -> dict[str, list[Array]]:
    """Each layer's blobs, flat."""
    subject, net = _binary(source, "Weights", "caffemodel")
    if not (layers := net.layer or net.layers):
        raise ModelError(f"{subject} has no layers. Give a .caffemodel.")
    return {
        layer.name.decode(errors="replace"): [_numbers(blob, subject) for blob in layer.blobs]
        for layer in layers
        if layer.blobs
    }


def read_blob(source: Source) -> Array:
    subject, blob = _binary(source, "Blob", "binaryproto")
    shape = blob.shape.dim if blob.HasField("shape") else (blob.num, blob.channels, blob.height, blob.width)
    numbers = _numbers(blob, subject)
    if not numbers.size or numbers.size != math.prod(shape):
        raise ModelError(f"{subject} has {numbers.size} numbers for the shape {list(shape)}. Give a .binaryproto.")
    return numbers


def _contents(source: Source, kind: str) -> tuple[str, bytes]:
    """With what to call it in a message."""
    if isinstance(source, memoryview):
        subject, contents = f"The {kind}", bytes(source)
    else:
        subject = repr(os.fspath(source))
        try:
            contents = Path(source).read_bytes()
        except OSError as error:
            raise ModelError(f"Can't read the {kind} {subject}: {files.explain(error)}. Check the path.") from None
    if found := files.stand_in(contents[:512]):
        raise ModelError(f"{subject} is {found}.")
    return subject, contents


def _binary(source: Source, name: str, kind: str) -> tuple[str, Any]:
    (subject, contents), message = _contents(source, kind), schema.new(name)
    try:
        message.ParseFromString(contents)
    except DecodeError:
        raise ModelError(f"{subject} is damaged or is no .{kind} ({len(contents):,} bytes). Get it again.") from None
    return subject, message


def _numbers(blob: Any, subject: str) -> Array:
    """NVCaffe's are raw."""
    if raw := blob.raw_data:
        parts, dtype = [raw], _RAW_TYPES.get(blob.raw_data_type)
    else:
        parts, dtype = (blob.double_data, "<f8") if blob.double_data else (blob.data, "<f4")
    contents = b"".join(parts)
    if dtype is None or len(contents) % np.dtype(dtype).itemsize:
        raise ModelError(f"{subject} has a blob that does not hold floats. Get it again.")
    return np.frombuffer(contents, dtype).astype(np.float32)


def _is_included(layer: Any, state: Any) -> bool:
    def holds(rule: Any) -> bool:
        return (
            schema.member(rule, "phase") == "TEST"
            and not (rule.HasField("min_level") and state.level < rule.min_level)
            and not (rule.HasField("max_level") and state.level > rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and set(rule.not_stage).isdisjoint(state.stage)
        )

    return any(map(holds, layer.include)) if layer.include else not any(map(holds, layer.exclude))


def _unknown_fields(text: str, root: Any) -> Iterator[tuple[int | None, str]]:
    """What protobuf has skipped in well-formed text, but for the harmless: a layer's number, if any, and a path."""
    tokens, place, previous, field = text_format.Tokenizer(text.split("\n")), -1, "", ""
    path: list[str] = []
    within = [root]
    while not tokens.AtEnd():
        token, message = tokens.token, within[-1]
        if token in (":", "{", "<") and previous not in (":", "[", ","):
            field = previous
            if message and field not in message.fields_by_name and not schema.HARMLESS.fullmatch(field):
                is_in_layer = path[:1] in (["layer"], ["layers"])
                yield place if is_in_layer else None, ".".join([*path[is_in_layer:], field])
        if token in ("{", "<"):
            place += not path and field in ("layer", "layers")
            known = message and message.fields_by_name.get(field)
            within.append(known and known.message_type)
            path.append(field)
        elif token in ("}", ">"):
            within.pop()
            field = path.pop()
        previous = token
        tokens.NextToken()
