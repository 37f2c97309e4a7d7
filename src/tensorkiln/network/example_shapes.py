"""Plausible sizes for a model's dynamic dimensions, from their names and places, to suggest in a command."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tensorkiln.network.network import NetworkInput

_IMAGE_OF_OPEN_RANK = (None, 3, None, None)
_USUAL_SIDE, _USUAL_LENGTH = 224, 64
_OTHER_SIZES = (256, 640, 384, 512, 1024, 32, 28, 16000, 1)


def example_shapes(
    inputs: Sequence[NetworkInput], *, batch: int = 1, channels: int = 3, other: int | None = None
) -> dict[str, tuple[int, ...]]:
    """Dimensions of one name agree. `other` is for those that are neither a batch nor an image's channels."""
    declared = {own.tensor.name: _IMAGE_OF_OPEN_RANK if own.dimensions is None else own.dimensions for own in inputs}
    labels = dict.fromkeys(size for own in declared.values() for size in own if isinstance(size, str))
    length, chosen = other or _USUAL_LENGTH, dict[str, int]()

    def guess(dimensions: Sequence[int | str | None], axis: int) -> int:
        label = str(dimensions[axis]).lower()
        if len(terms := label.split("+")) > 1:  # As in a decoder's "past_sequence_length + 1".
            return sum(int(term) if term.strip().isdecimal() else length for term in terms)
        if "total" in label and any("past" in own for own in labels):
            return 2 * length
        if re.search("seq|len|time|sample|frame", label):
            return length
        if axis == 0 or "batch" in label:
            return batch
        if len(dimensions) != 4:
            return length
        has_channels = dimensions[3] in (1, 3) or any("chan" in str(own).lower() for own in dimensions)
        return channels if "chan" in label or (axis == 1 and not has_channels) else other or _USUAL_SIDE

    def size(dimensions: Sequence[int | str | None], axis: int) -> int:
        own = dimensions[axis]
        if isinstance(own, int):
            return own
        return guess(dimensions, axis) if own is None else chosen.setdefault(own, guess(dimensions, axis))

    return {name: tuple(size(own, axis) for axis in range(len(own))) for name, own in declared.items()}


def candidate_shapes(inputs: Sequence[NetworkInput]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Distinct examples, the likeliest first."""
    seen = []
    for other in (None, *_OTHER_SIZES):
        for channels in (3, 1):
            if (shapes := example_shapes(inputs, channels=channels, other=other)) not in seen:
                seen.append(shapes)
                yield shapes
