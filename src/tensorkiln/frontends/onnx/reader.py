"""Reading an ONNX model, and saying what a file is when it is not one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from tensorkiln import files
from tensorkiln.errors import ModelError
from tensorkiln.ir import limits

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

_LOOK_ALIKES = (
    (b"{", "JSON, not an ONNX model. Give the .onnx file"),
    (b"PK\x03\x04", "a ZIP archive, such as an engine or a PyTorch checkpoint. Give a model exported to ONNX"),
    (b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (b"\x89HDF", "an HDF5 file, not an ONNX model. Export the model to ONNX"),
)
_IR_VERSION_TAG = b"\x08"


def read_model(source: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its path if it has one."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("The ModelProto has no graph.")
        return source, None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "The model's data"), None
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    path = Path(source)
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Can't read the model {str(path)!r}: {files.explain(error)}. Check the path.") from None
    return _parse(contents, repr(str(path))), path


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
