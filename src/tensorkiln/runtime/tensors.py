"""A caller's tensor as an address, a shape and strides, whichever library it comes from."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError

DLPACK_CPU, DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_tensor(capsule: object) -> DLTensor:
    """The description inside a DLPack capsule. It is valid for as long as the capsule lives."""
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class TensorView(NamedTuple):
    """A tensor given by its address, which `run` and `bind` take faster than one that they must ask through DLPack.

    The address is trusted, and no stream waits for the tensor's producer.
    """

    address: int
    type_name: str
    """NumPy's name for the element type."""
    shape: tuple[int, ...]
    itemsize: int
    strides_bytes: tuple[int, ...] | None
    """None if it is dense and row-major."""
    gpu: int | None
    """The ordinal of the GPU that holds it; None for host memory."""
    owner: object
    """Whatever keeps the memory alive; None if the caller sees to that."""
    writable: bool = True

    @property
    def bytes(self) -> int:
        """Of its elements, without any gaps between them."""
        return math.prod(self.shape) * self.itemsize


class _WholeArray(NamedTuple):
    """The owner of a view that is exactly this array. A caller's own view may be any part of its owner."""

    array: Array


def host_array(view: TensorView) -> Array:
    """The same host memory as a NumPy array, of unsigned integers unless it already was one."""
    if isinstance(view.owner, _WholeArray):
        return view.owner.array
    return array_at(view.address, view.shape, f"u{view.itemsize}", view.strides_bytes, view.owner)


def dense_host_array(view: TensorView) -> Array:
    """Likewise, but row-major and in this machine's byte order, which may take a copy."""
    array = host_array(view)
    return array if view.strides_bytes is None else np.ascontiguousarray(array, array.dtype.newbyteorder("="))


class _Interface:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def array_at(
    address: int, shape: tuple[int, ...], type_code: str, strides_bytes: tuple[int, ...] | None, owner: object
) -> Array:
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "typestr": np.dtype(type_code).str,
        "strides": strides_bytes,
    }
    return np.asarray(_Interface(interface, owner))


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_unless_dense(
    strides_bytes: tuple[int, ...], shape: tuple[int, ...], itemsize: int
) -> tuple[int, ...] | None:
    """No strides at all mean dense too."""
    axes = zip(strides_bytes, dense_strides(shape, itemsize), shape, strict=False)
    return None if all(step == wanted or extent == 1 for step, wanted, extent in axes) else strides_bytes


def has_only_cuda_array_interface(tensor: Any) -> bool:
    """DLPack comes first where there are both, as it has bfloat16, and PyTorch names its stream only there."""
    return not hasattr(tensor, "__dlpack__") and hasattr(tensor, "__cuda_array_interface__")


@functools.lru_cache(maxsize=64)
def _type_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work it out."""
    return dtype.name


def view_of(tensor: Any, subject: str, stream: int | None) -> TensorView:
    """Look at a NumPy array or DLPack tensor in place.

    A GPU tensor's library makes `stream` wait for its pending work; with None, nothing waits.
    """
    if isinstance(tensor, TensorView):
        return tensor
    if isinstance(tensor, np.ndarray | np.generic):
        array = np.asarray(tensor)
        dense = array.flags.c_contiguous and array.dtype.isnative and array.flags.aligned
        strides = None if dense else array.strides
        return TensorView(
            array.ctypes.data,
            _type_name(array.dtype),
            array.shape,
            array.itemsize,
            strides,
            None,
            _WholeArray(array),
            array.flags.writeable,
        )
    if not hasattr(tensor, "__dlpack__"):
        raise InputError(
            f"{subject} is a {type(tensor).__name__}. Give a NumPy array, or a tensor that supports DLPack "
            "or, for a GPU engine, __cuda_array_interface__, such as one from PyTorch, CuPy or Numba."
        )
    try:
        kind, ordinal = tensor.__dlpack_device__()
        on_gpu = kind in (DLPACK_CUDA, _DLPACK_MANAGED)
        if not on_gpu and kind not in (DLPACK_CPU, _DLPACK_PINNED):
            raise BufferError("it is neither in host memory nor on an NVIDIA GPU")
        capsule = tensor.__dlpack__(stream=-1 if stream is None else stream) if on_gpu else tensor.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{subject} can't be shared through DLPack: {error}") from None
    described = capsule_tensor(capsule)
    shape, itemsize = tuple(described.shape[: described.ndim]), described.bits // 8
    name = (
        DType.BOOL.value
        if described.code == _DLPACK_BOOL
        else f"{_DLPACK_KINDS.get(described.code, 'other')}{described.bits}"
    )
    strides = described.strides[: described.ndim] if described.strides else ()
    # CuPy works out a negative stride as unsigned, so it is only right once the product has wrapped around.
    steps = tuple(ctypes.c_int64(stride * itemsize).value for stride in strides)
    address, layout = described.data + described.byte_offset, strides_unless_dense(steps, shape, itemsize)
    return TensorView(address, name, shape, itemsize, layout, ordinal if on_gpu else None, capsule)
