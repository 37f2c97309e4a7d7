"""Laying out an engine's constants, each distinct one once, in the order that they are first used and streamed in."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tensorkiln.backends.base import Packing, packed
from tensorkiln.dtypes import Array
from tensorkiln.ir.kernels import Slot
from tensorkiln.ir.steps import Buffer
from tensorkiln.plan import memory
from tensorkiln.plan.schema import Region

_SAMPLED_ELEMENTS = 64


class Weights:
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
        weights = memory.aligned_bytes(self._end)
        weights.fill(0)
        for contents, slot, packing, region in self._entries:
            weights[region.offset : region.offset + region.bytes] = (
                packed(contents, slot, packing).reshape(-1).view(np.uint8)
            )
        return weights
