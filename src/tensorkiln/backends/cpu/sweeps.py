"""Loops that take an axis a vector at a time, with a masked last step where one is needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.llvm import LlvmPrinter
from tensorkiln.backends.printer import Operand
from tensorkiln.ir import sizes
from tensorkiln.ir.sizes import Atom, Axis, Size


@dataclass(frozen=True)
class Step:
    """Where one pass of a loop nest is: values for its axes, and limits on those that may overhang."""

    values: dict[Atom, Size]
    limits: dict[Axis, Size]

    def at(self, axis: Axis, position: Size, *, overhangs: bool = False) -> Step:
        limit = {axis: axis.extent - 1 - position} if overhangs else {}
        return Step(self.values | {axis: position}, self.limits | limit)


Body = Callable[[Step, list[Operand]], list[Operand]]


def sweep(
    printer: LlvmPrinter,
    axis: Axis,
    step: Step,
    carried: list[Operand],
    body: Body,
    *,
    part: tuple[Size, int] | None = None,
) -> list[Operand]:
    """Run `body` for the vectors along `axis`; with `part` = (number, length), for that run of vectors only."""
    lanes = printer.lanes
    whole, every = sizes.floor_divide(axis.extent, lanes), sizes.ceil_divide(axis.extent, lanes)
    first, last = (0, every) if part is None else (part[0] * part[1], (part[0] + 1) * part[1])
    for start, stop, overhangs in ((0, whole, False), (whole, every, True)):
        if start == stop:
            continue
        vector = Axis(printer.fresh_name("vector"), stop)
        with printer.loop(vector, carried, start=sizes.maximum(start, first), stop=sizes.minimum(stop, last)) as loop:
            loop.values = body(step.at(axis, lanes * vector + printer.lane, overhangs=overhangs), loop.values)
        carried = loop.values
    return carried


def nest(
    printer: LlvmPrinter, axes: Sequence[Axis], carried: list[Operand], body: Body, *, vectors: bool
) -> list[Operand]:
    """Run `body` for all values of `axes`; with `vectors`, the last goes a vector at a time."""

    def descend(depth: int, step: Step, values: list[Operand]) -> list[Operand]:
        if depth == len(axes):
            return body(step, values)
        if vectors and depth == len(axes) - 1:
            return sweep(printer, axes[depth], step, values, body)
        counter = Axis(printer.fresh_name("counter"), axes[depth].extent)
        with printer.loop(counter, values) as loop:
            loop.values = descend(depth + 1, step.at(axes[depth], counter), loop.values)
        return loop.values

    return descend(0, Step({}, {}), carried)
