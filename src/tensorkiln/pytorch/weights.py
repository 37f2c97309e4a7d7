"""Detecting changed weights, cheaply enough to check before every run and without synchronising a GPU.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So each storage is marked
copy-on-write, with no second owner. torch clears that mark, and copies nothing, before it lets anything write.
Memory that can be written without torch's knowledge is `exposed`. On the CPU, it is compared with a copy instead.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import hashlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import torch

_is_marked: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_owner_count: Callable[[int], int] = torch._C._storage_Use_Count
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

    def is_intact(self, tensor: torch.Tensor) -> bool:
        return _is_marked(tensor) and tensor.untyped_storage() in self._numbers

    def renew(self, tensor: torch.Tensor) -> int | None:
        """A number that changes with each write, or None if the memory is not from torch's own allocator."""
        with self._lock:
            if not self.is_intact(tensor):
                with contextlib.suppress(RuntimeError):
                    torch._lazy_clone(tensor.detach())
                if not _is_marked(tensor):
                    return None
                self._numbers[tensor.untyped_storage()] = self.latest = self.latest + 1
            return self._numbers[tensor.untyped_storage()]


_marks = _Marks()


def exposed(tensors: Sequence[torch.Tensor]) -> dict[int, str]:
    """By place, why a write might go unseen. Taking an address clears the mark, so only those without one can."""
    doubtful = {place: tensor for place, tensor in enumerate(tensors) if not _marks.is_intact(tensor)}
    if not doubtful:
        return {}
    aliases: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    has_cuda_graphs = False
    for item in gc.get_objects():
        has_cuda_graphs |= issubclass(type(item), torch.cuda.CUDAGraph)
        if type(item) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(item):
            aliases[torch._C._storage_id(item)].append(item)  # type: ignore[attr-defined]
    reasons = {}
    for place, tensor in doubtful.items():
        if has_cuda_graphs and tensor.is_cuda:
            reasons[place] = "a CUDA graph may write to them. Call it once before any graph is captured"
        elif _is_lent(tensor, aliases[tensor.untyped_storage()._cdata]) or _marks.renew(tensor) is None:
            reasons[place] = (
                "torch shares their memory with a file, a library or a process. To avoid that, first set "
                "`weight.data = weight.data.clone()` for each"
            )
    return reasons


def _is_lent(tensor: torch.Tensor, aliases: Sequence[torch.Tensor]) -> bool:
    """Whether NumPy or a DLPack consumer may hold it. `aliases` are Python's tensors on its storage."""
    storage = tensor.untyped_storage()
    owners = _owner_count(storage._cdata) - 1
    # Neither takes a tensor that needs gradients, and a view holds its base.
    return owners > (len(aliases) if storage.resizable() else 1) or any(
        alias._use_count() > 1 + sum(other._base is alias for other in aliases)  # type: ignore[attr-defined]
        for alias in aliases
        if not alias.requires_grad
    )


class Watch:
    """Over the tensors at some addresses. `digests` are of their contents, as of the last `update`."""

    def __init__(self, on_freed: Callable[[], None]) -> None:
        self.digests: list[bytes] = []
        self._on_freed = on_freed
        self._states: list[object] = []
        self._marked: list[bool] = []
        self._copies: list[tuple[bytearray, object]] = []
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._latest = -1

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            all(map(_is_marked, itertools.compress(tensors, self._marked)))
            and self._latest == _marks.latest
            and all(itertools.starmap(operator.eq, self._copies))
        )

    def update(self, tensors: Sequence[torch.Tensor], compared: Collection[int] = ()) -> None:
        """Hashes only those that may have been written. `compared` has the places of those that are `exposed`."""
        memories = {place: _memory(tensors[place]) for place in compared}
        copies = {place: bytearray(memory) for place, memory in memories.items()}
        states = [copies[place] if place in copies else _marks.renew(tensor) for place, tensor in enumerate(tensors)]
        latest, on_freed = _marks.latest, self._on_freed
        self.digests = [
            self.digests[place] if self._states and self._states[place] == state else digest(tensors[place])
            for place, state in enumerate(states)
        ]
        self._storages = [weakref.ref(tensor.untyped_storage(), lambda _: on_freed()) for tensor in tensors]
        self._copies = [(copies[place], memory) for place, memory in memories.items()]
        self._states, self._latest = list(states), latest
        self._marked = [place not in copies for place in range(len(tensors))]


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _memory(tensor: torch.Tensor) -> memoryview:
    """On the CPU. It does not keep the tensor alive."""
    return memoryview((ctypes.c_char * span_bytes(tensor)).from_address(address(tensor)))


def digest(tensor: torch.Tensor) -> bytes:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    found = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    found.update(copy.view(-1).view(torch.uint8).numpy().data)
    return found.digest()
