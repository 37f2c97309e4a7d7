"""Reading the CUDA Array Interface (`__cuda_array_interface__`), up to its version 3."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.runtime.cuda.driver import MemoryType, locate
from tensorkiln.runtime.tensors import TensorView, strides_unless_dense

VERSION = 3
LEGACY_STREAM = 1
"""The interface's numbers for the default streams are the driver's own handles for them."""


def read_interface(tensor: Any, subject: str, gpu: int) -> tuple[TensorView, int | None]:
    """The view, and the stream that may still have work on it. `gpu` is the current one."""
    try:
        interface = tensor.__cuda_array_interface__
        if interface["version"] > VERSION:
            raise ValueError(f"its version is {interface['version']}, and only those up to {VERSION} are known")
        if interface.get("mask") is not None:
            raise ValueError("it has a mask")
        dtype, shape = np.dtype(interface["typestr"]), tuple(map(operator.index, interface["shape"]))
        pointer, read_only = interface["data"]
        address, strides, stream = operator.index(pointer or 0), interface.get("strides"), interface.get("stream")
        steps = () if strides is None else tuple(map(operator.index, strides))
        if steps and (len(steps) != len(shape) or any(step % dtype.itemsize for step in steps)):
            raise ValueError(f"its strides, {list(steps)}, are not a whole number of elements for each dimension")
        producer = None if stream is None else operator.index(stream)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{subject} can't be shared through __cuda_array_interface__: {cause}.") from None
    if all(shape):
        memory, ordinal = locate(address)
        if memory is MemoryType.PAGEABLE:
            raise InputError(f"{subject} is at {address:#x}, where no GPU has memory. Give host data as a NumPy array.")
        gpu = ordinal if memory is MemoryType.DEVICE else gpu
    name = dtype.name if dtype.isnative else dtype.str
    layout = strides_unless_dense(steps, shape, dtype.itemsize)
    return TensorView(address, name, shape, dtype.itemsize, layout, gpu, tensor, not read_only), producer
