"""The tensors that a GPU engine returns when its inputs were on the GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.runtime.cuda.array_interface import LEGACY_STREAM, VERSION
from tensorkiln.runtime.device import Device, Event, Memory
from tensorkiln.runtime.tensors import DLPACK_CUDA, array_at, capsule_tensor, view_of

_DLPACK_BFLOAT = 4


class DeviceArray:
    """A dense tensor in GPU memory. Other libraries take it without a copy, by DLPack or the CUDA Array Interface."""

    def __init__(self, device: Device, memory: Memory, shape: tuple[int, ...], dtype: DType, written: Event) -> None:
        self._device = device
        self._memory = memory
        self._shape = shape
        self._dtype = dtype
        self._written = written

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def numpy(self) -> Array:
        """A copy in host memory."""
        array = np.empty(self._shape, self.dtype)
        with self._device.active():
            self._written.stream_wait(0)
            self._device.read(view_of(array, "", None), self._memory.address, 0)
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._dtype is DType.BFLOAT16:
            raise AttributeError("__cuda_array_interface__ has no bfloat16. Share the array through DLPack.")
        # The stream that it names must last as long as the array, which the one that wrote it may not.
        with self._device.active():
            self._written.stream_wait(LEGACY_STREAM)
        return {
            "version": VERSION,
            "data": (self._memory.address if all(self._shape) else 0, False),
            "shape": self._shape,
            "typestr": self.dtype.str,
            "strides": None,
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._device.gpu or 0

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("A DeviceArray is only shared in place; call its numpy() for a copy.")
        if stream != -1:
            with self._device.active():
                self._written.stream_wait(stream or 0)
        # NumPy exports an array over the GPU address, which it never reads, and so looks after the lifetime in C.
        bfloat = self._dtype is DType.BFLOAT16
        capsule = array_at(
            self._memory.address, self._shape, "u2" if bfloat else self._dtype.value, None, self._memory
        ).__dlpack__()
        described = capsule_tensor(capsule)
        described.device_type, described.device_id = self.__dlpack_device__()
        if bfloat:
            described.code = _DLPACK_BFLOAT
        return capsule

    def __repr__(self) -> str:
        return f"DeviceArray({self._dtype}{list(self._shape)} on cuda:{self._device.gpu})"
