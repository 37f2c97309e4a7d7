"""Loops that take an axis a vector at a time, with a masked last step where one is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import LONGEST_SERIAL_SUM
from tensorkiln.backends.cpu.llvm.printer import LlvmPrinter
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
Merge = Callable[[list[Operand], list[Operand]], list[Operand]]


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
    printer: LlvmPrinter,
    axes: Sequence[Axis],
    carried: list[Operand],
    body: Body,
    *,
    vectors: bool,
    merge: Merge | None = None,
    stops: Mapping[Axis, Size] | None = None,
) -> list[Operand]:
    """Run `body` for all values of `axes`; with `vectors`, the last goes a vector at a time.

    With `merge`, a long loop goes in runs that each start from `carried` again, and their results are merged in
    a tree. That keeps a sum from growing so large that its terms are rounded away. An axis that is not in vectors
    ends early at its place in `stops`.
    """
    steps = [sizes.ceil_divide(axis.extent, printer.lanes if vectors and axis is axes[-1] else 1) for axis in axes]
    most = [max(sizes.high(count), 1) for count in steps]

    def descend(depth: int, step: Step, values: list[Operand]) -> list[Operand]:
        if depth == len(axes):
            return body(step, values)
        if merge is None or math.prod(most[depth:]) <= LONGEST_SERIAL_SUM:
            return along(depth, step, values, None)
        lengths = [max(LONGEST_SERIAL_SUM // math.prod(most[depth + 1 :]), 1)]
        while lengths[0] * LONGEST_SERIAL_SUM < most[depth]:
            lengths.insert(0, lengths[0] * LONGEST_SERIAL_SUM)
        return in_runs(depth, step, values, lengths, 0)

    def in_runs(depth: int, step: Step, values: list[Operand], lengths: Sequence[int], parent: Size) -> list[Operand]:
        """The runs of the first length within the run `parent`, each made of runs of the other lengths."""
        assert merge is not None
        length, *shorter = lengths
        number = Axis(printer.fresh_name("run"), sizes.ceil_divide(steps[depth], length))
        start, stop = parent * LONGEST_SERIAL_SUM, sizes.minimum((parent + 1) * LONGEST_SERIAL_SUM, number.extent)
        with printer.loop(number, values, start=start, stop=stop) as loop:
            own = (
                in_runs(depth, step, carried, shorter, number)
                if shorter
                else along(depth, step, carried, (number, length))
            )
            loop.values = merge(loop.values, own)
        return loop.values

    def along(depth: int, step: Step, values: list[Operand], part: tuple[Size, int] | None) -> list[Operand]:
        axis = axes[depth]
        if vectors and depth == len(axes) - 1:
            return sweep(printer, axis, step, values, body, part=part)
        start, stop = (0, axis.extent) if part is None else (part[0] * part[1], (part[0] + 1) * part[1])
        counter = Axis(printer.fresh_name("counter"), axis.extent)
        stop = sizes.minimum(stop, (stops or {}).get(axis, axis.extent))
        with printer.loop(counter, values, start=start, stop=stop) as loop:
            loop.values = descend(depth + 1, step.at(axis, counter), loop.values)
        return loop.values

    return descend(0, Step({}, {}), carried)
