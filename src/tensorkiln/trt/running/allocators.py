"""GPU allocators, which give execution contexts their device memory."""

from __future__ import annotations

import weakref

from tensorkiln.errors import OutOfMemoryError
from tensorkiln.plan.schema import BUFFER_ALIGNMENT
from tensorkiln.runtime.device import Device, Memory
from tensorkiln.trt.error_policy import called_back


class IGpuAllocator:
    """Define `allocate` and `deallocate`, or their asynchronous forms."""

    def allocate(self, size: int, alignment: int, flags: int) -> int | None:
        raise NotImplementedError(f"{type(self).__name__} must define allocate(size, alignment, flags).")

    def deallocate(self, memory: int) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must define deallocate(memory).")

    def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> int | None:
        return self.allocate(size, alignment, flags)

    def deallocate_async(self, memory: int, stream: int) -> bool:
        return self.deallocate(memory)


class IGpuAsyncAllocator(IGpuAllocator):
    """Define `allocate_async` and `deallocate_async`."""


class _Block:
    """The owner of an allocation, which is given back when this is dropped."""


def allocate(allocator: IGpuAllocator, device: Device, size_bytes: int) -> Memory:
    with device.active():
        address = int(called_back(None, allocator.allocate_async, size_bytes, BUFFER_ALIGNMENT, 0, 0) or 0)
        device.synchronize(0)
    if not address:
        raise OutOfMemoryError(f"The GPU allocator gave no memory for {size_bytes:,} bytes.")
    block = _Block()
    weakref.finalize(block, _free, allocator, device, address).atexit = False
    return Memory(address, size_bytes, block)


def _free(allocator: IGpuAllocator, device: Device, address: int) -> None:
    with device.active():
        device.synchronize_all()
        called_back(False, allocator.deallocate_async, address, 0)
