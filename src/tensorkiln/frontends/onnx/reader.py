"""Reading an ONNX model, and saying what a file is when it is not one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from tensorkiln import files
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.skimming import skimmed
from tensorkiln.ir import limits

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

_LOOK_ALIKES = (
    (b"{", "JSON, not an ONNX model. Give the .onnx file"),
    (b"PK\x03\x04", "a ZIP archive, such as an engine or a PyTorch checkpoint. Give a model exported to ONNX"),
    (b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (b"\x89HDF", "an HDF5 file, not an ONNX model. Export the model to ONNX"),
)
_IR_VERSION_TAG = b"\x08"
_FEWEST_SKIMMED_BYTES = 16 << 20


def read_model(source: ModelSource, *, skim: bool = False) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its path if it has one. With `skim`, a large file's weights are left in it, as external data."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("The ModelProto has no graph.")
        return source, None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "The model's data"), None
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    path = Path(source)
    if files.is_pt2(path):
        raise ModelError(
            f"{str(path)!r} is a PyTorch program, for `build`, `inspect` and `verify`. Give an ONNX model here."
        )
    try:
        contents = (skim and _skimmed(path)) or path.read_bytes()
    except OSError as error:
        hint = " `build` also takes a language model: OWNER/NAME on the hub, or a folder with a config.json."
        raise ModelError(
            f"Can't read the model {str(path)!r}: {files.explain(error)}. Check the path.{hint * (not path.suffix)}"
        ) from None
    return _parse(contents, repr(str(path))), path


def _skimmed(path: Path) -> bytes | None:
    """None for a small file, a pipe, or a file that is left to the parser to explain."""
    if path.stat().st_size >= _FEWEST_SKIMMED_BYTES and path.resolve().is_file():
        with path.open("rb") as stream, contextlib.suppress(ValueError):
            return skimmed(stream, path.name)
    return None


def weight_files(path: files.PathLike) -> set[Path]:
    """The files that hold a model's external data. A pipe is left alone, as what is read from it is gone."""
    if files.is_pt2(path) or not os.path.isfile(path):  # noqa: PTH113  (Path's raises for a name that is too long.)
        return set()
    entries = (entry for tensor in external_tensors(read_model(path, skim=True)[0]) for entry in tensor.external_data)
    return {Path(path).parent / os.fsdecode(entry.value) for entry in entries if entry.key == "location"}


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Wherever they are: initializers and attributes, dense or sparse, in bodies and functions too."""
    pending: list[Any] = [model.graph, *model.functions]
    while pending:
        match part := pending.pop():
            case onnx.GraphProto():
                pending += [*part.initializer, *part.sparse_initializer, *part.node]
            case onnx.FunctionProto():
                pending += [*part.attribute_proto, *part.node]
            case onnx.NodeProto():
                pending += part.attribute
            case onnx.AttributeProto():
                pending += [getattr(part, name) for name in ("t", "sparse_tensor", "g") if part.HasField(name)]
                pending += [*part.tensors, *part.sparse_tensors, *part.graphs]
            case onnx.SparseTensorProto():
                pending += [part.values, part.indices]
            case onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL):
                yield part


def _parse(contents: bytes, subject: str) -> onnx.ModelProto:
    if not contents:
        raise ModelError(f"{subject} is empty. Export or download the model again.")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(contents)
    except DecodeError as error:
        # Protobuf has a limit of its own, at about twice ours.
        if "MaxDepth" in str(error) and contents.startswith(_IR_VERSION_TAG):
            raise ModelError(f"The model is too large: {limits.TOO_DEEP}.") from None
    else:
        if model.HasField("graph") and model.opset_import:
            return model
    start = contents[:512].removeprefix(b"\xef\xbb\xbf").lstrip()
    if found := files.stand_in(start) or next((text for mark, text in _LOOK_ALIKES if start.startswith(mark)), None):
        raise ModelError(f"{subject} is {found}.")
    if contents.startswith(_IR_VERSION_TAG):
        raise ModelError(
            f"{subject} starts like an ONNX model but is cut short or damaged ({len(contents):,} bytes). "
            "Export or download it again."
        )
    raise ModelError(f"{subject} is not an ONNX model. Export the model to ONNX and give that file.")
