"""The contents of ONNX's tensors: dense, sparse, or in a file beside the model."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from tensorkiln import files
from tensorkiln.dtypes import Array, DType, unpacked_nibbles
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import element_type

_FEWEST_MAPPED_ELEMENTS = 1 << 14


class DataFileError(ModelError):
    """A tensor's external data can't be read, which no change to the model mends."""


def read_array(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path | None, *, mapped: bool = False
) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = read_array(tensor.values, model_path), read_array(tensor.indices, model_path)
        if values.shape != places.shape[:1] or (places < 0).any():
            raise ModelError("a sparse tensor needs one position for each value, and none that is negative")
        try:
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.put(places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape), values)
        except (ValueError, IndexError, TypeError):
            raise ModelError("a sparse tensor has positions outside its shape") from None
        return dense
    dtype = element_type(tensor.data_type, quantised=True)
    if external_data_helper.uses_external_data(tensor):
        if model_path is None:
            raise DataFileError("the data is in a file beside the model, so give the model's path, not its bytes")
        return _read_external(tensor, dtype, model_path, mapped=mapped)
    try:
        return numpy_helper.to_array(tensor)
    except ValueError:
        raise ModelError("the data does not fit the declared shape") from None


def reader(tensor: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path | None) -> Callable[[], Array]:
    """Large external data are mapped at each call, and so take memory only while they are used."""
    is_external = isinstance(tensor, onnx.TensorProto) and external_data_helper.uses_external_data(tensor)
    if is_external and math.prod(tensor.dims) >= _FEWEST_MAPPED_ELEMENTS:
        return functools.partial(read_array, tensor, model_path, mapped=True)
    array = read_array(tensor, model_path)
    return lambda: array


def _read_external(tensor: onnx.TensorProto, dtype: DType, model_path: Path, *, mapped: bool) -> Array:
    """Straight into an array, as protobuf holds at most 2 GB."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, count = entries.get("location", ""), math.prod(tensor.dims)
    try:
        path, offset = (model_path.parent / location).resolve(), int(entries.get("offset", 0))
        # In a model hub's cache, the model and its data are both links into one other folder.
        inside = any(map(path.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent)))
        size_bytes = math.ceil(count / 2) if dtype.bits == 4 else count * dtype.itemsize
        whole = int(entries.get("length", size_bytes)) == size_bytes and min(offset, *tensor.dims, 0) == 0
        if inside and files.stand_in_at(path) == files.LFS_POINTER:  # Weights may start as a web page does.
            raise DataFileError(f"the data file {location!r} is {files.LFS_POINTER}")
        if inside and whole and path.is_file() and offset + size_bytes <= path.stat().st_size:
            if dtype.bits == 4:
                pairs = np.fromfile(path, np.uint8, size_bytes, offset=offset)
                return unpacked_nibbles(pairs)[:count].view(dtype.numpy).reshape(tensor.dims)
            if mapped:
                return np.asarray(np.memmap(path, dtype.numpy, "r", offset, tuple(tensor.dims)))
            return np.fromfile(path, dtype.numpy, count, offset=offset).reshape(tuple(tensor.dims))
    except (OSError, ValueError, TypeError, RuntimeError):
        pass
    raise DataFileError(
        f"the data file {location!r} must be whole, and inside the model's folder. Copy or download it there, under "
        "that name"
    )
