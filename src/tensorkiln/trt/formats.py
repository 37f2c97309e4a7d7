"""The layouts that inputs and outputs may have in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FormatLayout:
    spatial_rank: int = 0
    """How many dimensions follow the channels; none in the linear layout."""
    components: int = 1
    """How many channels make a vector."""
    has_channels_last: bool = False

    def channel_axis(self, rank: int) -> int:
        return rank - 1 - self.spatial_rank

    def channels_to_pad(self, shape: Sequence[Any]) -> int | None:
        """The channels, if they are fixed and don't fill whole vectors."""
        count = shape[axis] if (axis := self.channel_axis(len(shape))) >= 0 else None
        return count if isinstance(count, int) and count > 0 and count % self.components else None

    def with_channels(self, shape: Sequence[Any], count: int | None) -> tuple[Any, ...]:
        axis = self.channel_axis(len(shape))
        return tuple(shape) if count is None else (*shape[:axis], count, *shape[axis + 1 :])

    def padded(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        count = self.channels_to_pad(shape)
        return self.with_channels(shape, count and count + -count % self.components)

    def split(self, shape: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """The shape with the channels as vectors by components, and the order of those dimensions in memory."""
        axis = self.channel_axis(len(shape))
        parts = [*shape[:axis], shape[axis] // self.components, self.components, *shape[axis + 1 :]]
        moved = [axis, axis + 1] if self.has_channels_last else [axis + 1]
        return parts, [*(place for place in range(len(parts)) if place not in moved), *moved]

    def strides(self, shape: Sequence[int]) -> list[int]:
        """In vectors."""
        if not shape:
            return []
        parts, (*order, _) = self.split(shape)
        return [math.prod(parts[later] for later in order[order.index(place) + 1 :]) for place in sorted(order)]


LAYOUTS = {
    "LINEAR": FormatLayout(),
    "HWC": FormatLayout(2, 1, True),
    "DHWC": FormatLayout(3, 1, True),
    "HWC8": FormatLayout(2, 8, True),
    "HWC16": FormatLayout(2, 16, True),
    "DHWC8": FormatLayout(3, 8, True),
    **{f"CHW{count}": FormatLayout(2, count) for count in (2, 4, 16, 32)},
    "CDHW32": FormatLayout(3, 32),
}
"""By the name of the format, in the order of preference."""
