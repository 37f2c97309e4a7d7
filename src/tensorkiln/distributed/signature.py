"""What an engine takes and gives, and which requests can be stacked into one run. It needs no device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeAlias

from tensorkiln import Engine, ShapeError, TensorInfo
from tensorkiln.dtypes import Array

Tensors: TypeAlias = Mapping[str, Array]


def rows_of(request: Tensors) -> int:
    return len(next(iter(request.values())))


class Signature:
    def __init__(self, engine: Engine, batch_size: int | None) -> None:
        self.inputs, self.outputs = engine.inputs, engine.outputs
        described = engine.inspect()["inputs"]
        self._profiles = [
            {info.name: (bounds["min"], bounds["max"]) for info, bounds in zip(self.inputs, profile, strict=True)}
            for profile in zip(*(each["profiles"] for each in described), strict=True)
        ]
        self._batch_size = batch_size
        self.stacks = (
            bool(self.inputs)
            and all(map(self.has_rows, self.inputs + self.outputs))
            and not any(each["values"] for each in described)
        )

    def has_rows(self, info: TensorInfo) -> bool:
        """Whether its first axis is the first input's."""
        return bool(info.shape) and info.shape[:1] == self.inputs[0].shape[:1]

    def takes_single_rows(self, info: TensorInfo) -> bool:
        least = (profile[info.name][0] for profile in self._profiles)
        return bool(info.shape) and (self.stacks or any(shape[0] <= 1 for shape in least))

    def check(self, request: Tensors) -> None:
        """Raise ShapeError for a request that could be run only as part of a stack."""
        if self.stacks and len(counts := {array.shape[:1] for array in request.values()}) > 1:
            raise ShapeError(f"The inputs must agree on their first axis, but have {sorted(map(list, counts))}.")
        ranges = self._row_ranges(request)
        if ranges and not any(least <= rows_of(request) <= most for least, most in ranges):
            allowed = " or ".join(str(least) if least == most else f"{least} to {most}" for least, most in ranges)
            raise ShapeError(f"The inputs have {rows_of(request)} rows, but this engine accepts {allowed}.")

    def kind(self, request: Tensors) -> Hashable:
        """Requests of one kind can be stacked."""
        return tuple(request[info.name].shape[1:] for info in self.inputs)

    def room(self, request: Tensors) -> int:
        """The most rows in a stack of this kind, or 0 if it must run alone."""
        most = max((most for _, most in self._row_ranges(request)), default=0)
        return min(most, self._batch_size or most)

    def padded_rows(self, request: Tensors, rows: int) -> int:
        """The fewest rows that the engine takes and that hold `rows` of this kind."""
        return min((max(least, rows) for least, most in self._row_ranges(request) if rows <= most), default=rows)

    def _row_ranges(self, request: Tensors) -> list[tuple[int, int]]:
        if not self.stacks:
            return []
        return [
            (max(least[0] for least, _ in profile.values()), min(most[0] for _, most in profile.values()))
            for profile in self._profiles
            if all(_fits(request[name].shape, *bounds) for name, bounds in profile.items())
        ]


def _fits(shape: tuple[int, ...], least: list[int], most: list[int]) -> bool:
    return len(shape) == len(least) and all(least[axis] <= shape[axis] <= most[axis] for axis in range(1, len(shape)))
