"""Packing an engine's weights into one blob, deduplicated and in order of first use."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorkiln.backends.base import Packing, in_slot
from tensorkiln.dtypes import Array
from tensorkiln.ir.kernels import Slot
from tensorkiln.ir.steps import Buffer
from tensorkiln.plan import memory
from tensorkiln.plan.schema import Region
from tensorkiln.runtime.cpu import usable_cores

_SAMPLED_ELEMENTS = 64
_PART_BYTES = 16 << 20
_MOST_THREADS = 4
"""Each may hold a converted copy of its matrix."""


class WeightPacker:
    def __init__(self) -> None:
        self._alike: dict[Hashable, list[tuple[Array, Region]]] = {}
        self._entries: list[tuple[Array, Slot, Packing | None, Region]] = []
        self._end = 0

    def region(self, buffer: Buffer, packing: Packing | None) -> Region:
        contents = buffer.contents
        assert contents is not None
        bits = contents.view(f"u{contents.itemsize}")
        sample = bits.flat[:: max(bits.size // _SAMPLED_ELEMENTS, 1)].tobytes()
        alike = self._alike.setdefault((buffer.slot, packing, contents.dtype, contents.shape, sample), [])
        for other, region in alike:
            if np.array_equal(other, bits):
                return region
        slot = buffer.slot if packing is None else Slot(buffer.slot.dtype, (packing.length,))
        region = Region("weights", self._end, slot.most_bytes)
        self._end += memory.aligned(slot.most_bytes)
        alike.append((bits, region))
        self._entries.append((contents, buffer.slot, packing, region))
        return region

    def packed(self) -> Array:
        """NumPy converts and copies without the GIL, so threads share the work."""
        weights = memory.aligned_bytes(self._end)

        def write(contents: Array, slot: Slot, packing: Packing | None, region: Region) -> None:
            room = weights[region.offset : region.offset + memory.aligned(region.bytes)]
            room[region.bytes :] = 0
            _write(room[: region.bytes].view(slot.dtype.numpy), in_slot(contents, slot), packing)

        threads = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        try:
            for done in [threads.submit(write, *entry) for entry in self._entries]:
                done.result()
        finally:
            threads.shutdown(cancel_futures=True)
        return weights


def _write(target: Array, array: Array, packing: Packing | None) -> None:
    """Packing makes two copies, so a large matrix goes a few strips of columns at a time."""
    if packing is None:
        target.reshape(array.shape)[...] = array
    elif array.nbytes <= _PART_BYTES or (axis := _strip_axis(packing)) is None:
        target[...] = packing.apply(array).reshape(-1)
    else:
        (batch, columns, *depth), split, count = packing.padded, list(packing.split), packing.split[axis]
        strips = np.moveaxis(target.reshape([split[own] for own in packing.order]), packing.order.index(axis), 0)
        width, step = columns // count, max(count * _PART_BYTES // array.nbytes, 1)
        for first in range(0, count, step):
            split[axis] = taken = min(step, count - first)
            own = dataclasses.replace(packing, padded=(batch, taken * width, *depth), split=tuple(split))
            part = own.apply(array[:, first * width : (first + taken) * width])
            strips[first : first + taken] = np.moveaxis(part, packing.order.index(axis), 0)


def _strip_axis(packing: Packing) -> int | None:
    """Of its split, the outermost that runs over the columns. Other kinds of packing need the whole matrix."""
    batch, columns, *_ = packing.padded
    axes = (at for at, size in enumerate(packing.split) if size > 1 and math.prod(packing.split[:at]) == batch)
    return next((at for at in axes if type(packing) is Packing and columns % packing.split[at] == 0), None)
