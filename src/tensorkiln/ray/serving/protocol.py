"""The bodies of the Open Inference Protocol (KServe v2), with Triton's binary tensors and model configuration."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import InputError, ShapeError, TensorInfo
from tensorkiln.dtypes import Array, DType
from tensorkiln.ray.signature import Signature, Tensors
from tensorkiln.ray.values import converted

HEADER_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"

_PLATFORM = "tensorkiln_engine"
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")


@dataclass(frozen=True)
class Inference:
    id: str | None
    inputs: Tensors
    outputs: dict[str, bool]
    """Those to return, and whether each is wanted in binary."""


def datatype(dtype: str) -> str:
    return dtype.replace("bfloat", "bf").replace("float", "fp").upper()


def _dims(info: TensorInfo) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in info.shape]


def model_metadata(name: str, signature: Signature) -> dict[str, Any]:
    def described(infos: Sequence[TensorInfo]) -> list[dict[str, Any]]:
        return [{"name": info.name, "datatype": datatype(info.dtype), "shape": _dims(info)} for info in infos]

    tensors = {"inputs": described(signature.inputs), "outputs": described(signature.outputs)}
    return {"name": name, "versions": [VERSION], "platform": _PLATFORM, **tensors}


def model_config(name: str, signature: Signature) -> dict[str, Any]:
    """Triton's ModelConfig. Where it has a `max_batch_size`, its `dims` leave out the batch."""
    is_batched = signature.stacks and all(_dims(info)[0] < 0 for info in (*signature.inputs, *signature.outputs))

    def described(info: TensorInfo, **fields: str) -> dict[str, Any]:
        dims = _dims(info)[is_batched:]
        return {"name": info.name, "data_type": f"TYPE_{datatype(info.dtype)}", "dims": dims, **fields}

    # Ultralytics reads this parameter as a Python literal, which an escaped surrogate pair would not survive.
    metadata = {"string_value": json.dumps(signature.metadata, ensure_ascii=False)}
    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": "tensorkiln",
        "max_batch_size": signature.most_rows if is_batched else 0,
        "input": [described(info, format="FORMAT_NONE") for info in signature.inputs],
        "output": [described(info) for info in signature.outputs],
        "parameters": {"metadata": metadata} if signature.metadata else {},
    }


def json_length(body: bytes, header_length: str | None) -> int:
    """How much of the body is JSON. Raises InputError."""
    if header_length is None:
        return len(body)
    if not header_length.isdecimal() or len(header_length) > 18 or int(header_length) > len(body):
        raise InputError(f"{HEADER_LENGTH} must be the length of the JSON, within the body's {len(body)} bytes.")
    return int(header_length)


def decode(body: bytes, length: int, signature: Signature) -> Inference:
    """`length` is the JSON's. Raises InputError for anything but a well-formed request for this engine."""
    try:
        header = json.loads(body[:length])
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not JSON: {error}. With binary tensors, set {HEADER_LENGTH}.") from None
    if not isinstance(header, dict) or not isinstance(header.get("id", ""), str):
        raise InputError("The request must be a JSON object with 'inputs', and a string for any 'id'.")

    inputs, rest = {}, memoryview(body)[length:]
    for info, entry in _entries(header.get("inputs"), signature.inputs, "input"):
        inputs[info.name], rest = _tensor(info, entry, rest)
    if missing := [info.name for info in signature.inputs if info.name not in inputs]:
        raise InputError(f"This engine also needs the input {missing[0]!r}.")
    if rest:
        raise InputError(f"The body has {len(rest)} bytes that belong to no input. Check each binary_data_size.")
    signature.check(inputs)

    binary = _parameters(header).get("binary_data_output") is True
    asked = _entries(header.get("outputs") or [], signature.outputs, "output")
    outputs = {info.name: _parameters(entry).get("binary_data", binary) is True for info, entry in asked}
    return Inference(header.get("id"), inputs, outputs or {info.name: binary for info in signature.outputs})


def encode(
    model: str, request_id: str | None, outputs: Mapping[str, bool], results: Tensors
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    entries, blobs = [], []
    for name, binary in outputs.items():
        array = results[name]
        entry: dict[str, Any] = {"name": name, "datatype": datatype(array.dtype.name), "shape": array.shape}
        if binary:
            blobs.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = array.ravel().tolist()
        entries.append(entry)
    identity = {} if request_id is None else {"id": request_id}
    header = json.dumps({"model_name": model, "model_version": VERSION, **identity, "outputs": entries}).encode()
    return b"".join([header, *blobs]), len(header) if blobs else None


def _entries(given: Any, infos: Sequence[TensorInfo], role: str) -> list[tuple[TensorInfo, dict[str, Any]]]:
    if not isinstance(given, list) or not all(isinstance(entry, dict) for entry in given):
        raise InputError(f"'{role}s' must be a list of objects, each with a 'name'.")
    names = [info.name for info in infos]
    found: dict[str, tuple[TensorInfo, dict[str, Any]]] = {}
    for entry in given:
        if (name := entry.get("name")) not in names:
            raise InputError(
                f"This engine has no {role} named {name!r:.200}. Its {role}s: {', '.join(map(repr, names))}."
            )
        if name in found:
            raise InputError(f"The {role} {name!r} is given twice.")
        found[name] = infos[names.index(name)], entry
    return list(found.values())


def _parameters(entry: dict[str, Any]) -> dict[str, Any]:
    parameters = entry.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InputError("'parameters' must be an object.")
    if refused := [name for name in _UNSUPPORTED if parameters.get(name)]:
        raise InputError(f"The parameter {refused[0]!r} is not supported. Leave it out.")
    return parameters


def _tensor(info: TensorInfo, entry: dict[str, Any], rest: memoryview) -> tuple[Array, memoryview]:
    subject, dtype, shape = f"Input {info.name!r}", DType(info.dtype), entry.get("shape")
    if entry.get("datatype") != datatype(info.dtype):
        raise InputError(f"{subject} is {entry.get('datatype')!r:.40}, but this engine takes {datatype(info.dtype)}.")
    if (
        not isinstance(shape, list)
        or len(shape) != len(info.shape)
        or not all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    ):
        raise ShapeError(f"{subject} has shape {shape!r:.200}, but this engine takes {list(info.shape)}.")
    count, size_bytes = math.prod(shape), _parameters(entry).get("binary_data_size")
    if (size_bytes is None) == (entry.get("data") is None):
        raise InputError(f"{subject} needs either 'data' or the parameter binary_data_size.")
    if size_bytes is None:
        array = _from_json(entry["data"], info)
    else:
        needed = count * dtype.itemsize
        if size_bytes != needed or needed > len(rest):
            raise InputError(
                f"{subject} of shape {shape} takes {needed} bytes, but its binary_data_size is {size_bytes!r:.40} "
                f"and the body has {len(rest)} left."
            )
        blob, rest = rest[:needed], rest[needed:]
        array = np.frombuffer(blob, np.uint8) != 0 if dtype is DType.BOOL else np.frombuffer(blob, dtype.numpy)
    try:
        return array.reshape(shape), rest
    except ValueError:
        raise ShapeError(f"{subject} has {array.size} values, which don't fill its shape {shape}.") from None


def _from_json(data: Any, info: TensorInfo) -> Array:
    # Left to guess a type, NumPy would round large integers, and pad every element to the longest string.
    try:
        objects = np.array(data, object).ravel()
        kinds = set(map(type, objects))
        if kinds <= {int, bool} and DType(info.dtype).is_integer:
            return objects.astype(info.dtype)
        if kinds <= {int, bool, float}:
            array = converted(objects.astype(np.float64), info)
            return objects.astype(info.dtype) if DType(info.dtype).is_integer else array
    except (OverflowError, ValueError):
        pass
    raise InputError(f"The data of input {info.name!r} must be a list of numbers that {datatype(info.dtype)} holds.")
