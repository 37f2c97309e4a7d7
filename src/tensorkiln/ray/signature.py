"""What an engine takes and gives, and which requests can be stacked into one run. It needs no device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeAlias

from tensorkiln import Engine, ShapeError, TensorInfo
from tensorkiln.dtypes import Array

Tensors: TypeAlias = Mapping[str, Array]


UNPROVED = (
    "This engine's rows are not proved independent, so they are neither stacked nor padded. If an earlier version "
    "built it, rebuild it. If you know that no row affects another, add --independent-rows."
)


def rows_of(request: Tensors) -> int:
    return len(next(iter(request.values())))


class Signature:
    def __init__(self, engine: Engine, batch_size: int | None, *, vouched: bool = False) -> None:
        """`vouched` is the user's word that rows are independent, in place of the build's proof."""
        self.inputs, self.outputs, self.metadata = engine.inputs, engine.outputs, engine.metadata
        report = engine.inspect()
        described = report["inputs"]
        self._profiles = [
            {info.name: (bounds["min"], bounds["max"]) for info, bounds in zip(self.inputs, profile, strict=True)}
            for profile in zip(*(each["profiles"] for each in described), strict=True)
        ]
        self._batch_size = batch_size
        could_stack = (
            bool(self.inputs)
            and all(
                self.has_rows(info) or (info.shape and isinstance(info.shape[0], str))
                for info in self.inputs + self.outputs
            )
            and not any(each["values"] for each in described)
        )
        self.stacks = could_stack and bool(vouched or report["independent_rows"])
        most = max((most[0] for own in self._profiles for _, most in own.values()) if could_stack else [0])
        self.most_rows: int = most
        self.lacks_proof = not self.stacks and min(most, batch_size or most) > 1
        """Whether only that keeps it from stacking."""

    def has_rows(self, info: TensorInfo) -> bool:
        """Whether its first axis is the first input's."""
        return bool(info.shape) and info.shape[:1] == self.inputs[0].shape[:1]

    def takes_single_rows(self, info: TensorInfo) -> bool:
        least = (profile[info.name][0] for profile in self._profiles)
        return bool(info.shape) and (self.stacks or any(shape[0] <= 1 for shape in least))

    def check(self, request: Tensors) -> None:
        """Raise ShapeError for a request that could be run only as part of a stack."""
        counts = {array.shape[:1] for array in request.values()}
        if self.stacks and len(counts) > 1 and all(map(self.has_rows, self.inputs)):
            raise ShapeError(f"The inputs must agree on their first axis, but have {sorted(map(list, counts))}.")
        ranges = self._row_ranges(request)
        if ranges and not any(least <= rows_of(request) <= most for least, most in ranges):
            allowed = " or ".join(str(least) if least == most else f"{least} to {most}" for least, most in ranges)
            raise ShapeError(f"The inputs have {rows_of(request)} rows, but this engine accepts {allowed}.")

    def kind(self, request: Tensors) -> Hashable:
        """Requests of one kind can be stacked."""
        return _rows_agree(request), *(request[info.name].shape[1:] for info in self.inputs)

    def room(self, request: Tensors) -> int:
        """The most rows in a stack of this kind, or 0 if it must run alone."""
        most = max((most for _, most in self._row_ranges(request)), default=0)
        return min(most, self._batch_size or most)

    def padded_rows(self, request: Tensors, rows: int) -> int:
        """The fewest rows that the engine takes and that hold `rows` of this kind."""
        return min((max(least, rows) for least, most in self._row_ranges(request) if rows <= most), default=rows)

    def _row_ranges(self, request: Tensors) -> list[tuple[int, int]]:
        if not self.stacks or not _rows_agree(request):
            return []
        return [
            (max(least[0] for least, _ in profile.values()), min(most[0] for _, most in profile.values()))
            for profile in self._profiles
            if all(_fits(request[name].shape, *bounds) for name, bounds in profile.items())
        ]


def _rows_agree(request: Tensors) -> bool:
    return len({array.shape[:1] for array in request.values()}) == 1


def _fits(shape: tuple[int, ...], least: list[int], most: list[int]) -> bool:
    return len(shape) == len(least) and all(least[axis] <= shape[axis] <= most[axis] for axis in range(1, len(shape)))
