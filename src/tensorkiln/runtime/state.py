"""What a context knows of the state that it keeps, such as a KV cache: how long it is, and for which batch."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ShapeError
from tensorkiln.plan.schema import Program
from tensorkiln.runtime.shapes import Shapes


class StateSizes:
    """They follow from shapes, so the host knows them as soon as a run is queued."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.reset()

    def reset(self) -> None:
        self.lengths = (0,) * len(self._program.lengths)
        self._held: Sequence[int] = ()

    def check(self, shapes: Shapes) -> None:
        """Raises ShapeError if the state was started with other sizes than these inputs have."""
        for own, size in zip(self._program.held, self._held, strict=False):
            if own.axis < len(shapes[own.input]) and (given := shapes[own.input][own.axis]) != size:
                raise ShapeError(
                    f"Input {self._program.inputs[own.input].name!r} has size {given} on axis {own.axis}, but the "
                    f"context's state was started with {size}. Keep that size, or call reset() first."
                )

    def advance(self, shapes: Shapes, lengths: tuple[int, ...]) -> None:
        self._held, self.lengths = [shapes[own.input][own.axis] for own in self._program.held], lengths
