"""Noticing that weights have changed, cheaply enough to ask before every run and without waiting for a GPU.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So each storage is marked
copy-on-write, with no second owner. torch clears that mark, and copies nothing, before it lets anything write.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_SAMPLED_BYTES = 64

_is_marked: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def _address_by_storage(tensor: torch.Tensor) -> int:
    return _storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


address: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _address_by_storage)
"""Unlike `data_ptr`, it does not count as a write."""


def locations(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """For each, a number that tells where it is. No Python runs for any one of them, as there are hundreds."""
    if address is not _address_by_storage:
        return tuple(map(address, tensors))
    return tuple(map(operator.add, map(_storage_address, tensors), map(torch.Tensor.storage_offset, tensors)))


class _Marks:
    """Several graphs may watch one storage, and all must learn of a write that only the first of them sees."""

    def __init__(self) -> None:
        self.latest = 0
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def renew(self, tensor: torch.Tensor) -> int | None:
        """A number that changes with each write, or None if the memory is not torch's alone."""
        storage = tensor.untyped_storage()
        if not storage.resizable():
            return None
        with self._lock:
            if storage not in self._numbers or not _is_marked(tensor):
                with contextlib.suppress(RuntimeError):
                    torch._lazy_clone(tensor.detach())
                if not _is_marked(tensor):
                    return None
                self._numbers[storage] = self.latest = self.latest + 1
            return self._numbers[storage]


_marks = _Marks()


class Watch:
    """Over the tensors at some addresses. `digests` are of their contents, as of the last `update`."""

    def __init__(self, on_freed: Callable[[], None]) -> None:
        self.digests: list[bytes] = []
        self._on_freed = on_freed
        self._states: list[Any] = []
        self._marked: list[bool] = []
        self._unmarked: list[tuple[int, Callable[[torch.Tensor], object]]] = []
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._latest = -1

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            all(map(_is_marked, itertools.compress(tensors, self._marked)))
            and self._latest == _marks.latest
            and all(probe(tensors[place]) == self._states[place] for place, probe in self._unmarked)
        )

    def update(self, tensors: Sequence[torch.Tensor]) -> None:
        """Reads only those that may have been written."""
        numbers = list(map(_marks.renew, tensors))
        latest, on_freed = _marks.latest, self._on_freed
        probes = {place: _probe(tensors[place]) for place, number in enumerate(numbers) if number is None}
        states = [probes[place](tensor) if place in probes else numbers[place] for place, tensor in enumerate(tensors)]
        self.digests = [
            self.digests[place] if self._states and self._states[place] == state else digest(tensors[place])
            for place, state in enumerate(states)
        ]
        self._storages = [weakref.ref(tensor.untyped_storage(), lambda _: on_freed()) for tensor in tensors]
        self._states, self._unmarked, self._latest = states, list(probes.items()), latest
        self._marked = [number is not None for number in numbers]


def _probe(tensor: torch.Tensor) -> Callable[[torch.Tensor], object]:
    """For memory that is mapped from a file or shared with another library: the version, and a sample of the bytes."""
    sample = memoryview(b"")
    if tensor.device.type == "cpu" and tensor.numel():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        count = (last + 1) * tensor.itemsize
        # An odd step comes to each byte of an element in turn.
        step = count // _SAMPLED_BYTES | 1
        sample = memoryview((ctypes.c_char * count).from_address(address(tensor))).cast("B")[::step]
    return lambda own: (0 if own.is_inference() else own._version, sample.tobytes())


def digest(tensor: torch.Tensor) -> bytes:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    found = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    found.update(copy.view(-1).view(torch.uint8).numpy().data)
    return found.digest()
