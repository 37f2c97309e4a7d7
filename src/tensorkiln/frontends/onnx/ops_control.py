"""ONNX's branches and loops."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import lowers
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core, flow, reading, views
from tensorkiln.ir.sizes import Size
from tensorkiln.network.network import Body

Integers = Sequence[int]

_MOST_UNROLLED_TRIPS = 1024
_USUAL_TRIPS = 16


@lowers("If")
def lower_if(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    return flow.conditional(reading.flag(condition), then_branch, else_branch)


@lowers("Loop", sequences=True)
def lower_loop(most: Value | None = None, condition: Value | None = None, *initial: Value, body: Body) -> list[Value]:
    if most is None and condition is None:
        raise ModelError("it has neither a trip count nor a condition, so it never ends")
    trips: Size = flow.UNLIMITED
    if most is not None:
        high = min(max(reading.most_of(most), 0), flow.UNLIMITED)
        (trips,) = reading.clamped_sizes(views.reshape(most, ()), "the trip count", [(0, _USUAL_TRIPS, high)])

    def step(number: Size, carried: list[Value]) -> flow.Iteration:
        proceed, *results = body(core.size_scalar(number), core.constant(True), *carried)
        if len(results) < len(carried):
            raise ModelError(f"its body gives {len(results)} values for {len(carried)} carried ones")
        going = 1 if condition is None else reading.flag(proceed)
        return flow.Iteration(results[: len(carried)], results[len(carried) :], going)

    proceed = 1 if condition is None else reading.flag(condition)
    if any(isinstance(value.primitive, primitives.Bundle) for value in initial):
        return _unrolled(trips, list(initial), step, proceed)
    return flow.loop(trips, initial, step, proceed=proceed)


def _unrolled(trips: Size, carried: list[Value], step: flow.Step, proceed: Size) -> list[Value]:
    """A sequence has no place in memory, so a loop that carries one is written out."""
    emitted: list[Sequence[Value]] = []
    while trips != len(emitted) and proceed != 0:
        if not isinstance(trips, int) or trips > _MOST_UNROLLED_TRIPS or proceed != 1:
            raise ModelError(f"a loop that carries a sequence needs a fixed count of at most {_MOST_UNROLLED_TRIPS}")
        iteration = step(len(emitted), carried)
        carried, proceed = list(iteration.carried), iteration.proceed
        emitted.append(iteration.emitted)
    return carried + [views.stack(parts, 0) for parts in zip(*emitted, strict=True)]


@lowers("Scan")
def lower_batched_scan(
    lengths: Value | None, *operands: Value, body: Body, num_scan_inputs: int, directions: Integers = ()
) -> list[Value]:
    if lengths is not None:
        raise ModelError("sequence lengths are not supported; convert the model to opset 9 or later")

    def one_sequence(number: Size, _: list[Value]) -> flow.Iteration:
        own = [views.select(operand, 0, number) for operand in operands]
        return flow.Iteration(
            [], lower_scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        )

    return flow.loop(_common_length(operands), [], one_sequence)


@lowers("Scan", since=9)
def lower_scan(
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Integers = (),
    scan_input_directions: Integers = (),
    scan_output_axes: Integers = (),
    scan_output_directions: Integers = (),
) -> list[Value]:
    count = len(operands) - num_scan_inputs
    if not 0 <= count < len(operands):
        raise ModelError(f"it can't scan {num_scan_inputs} of {len(operands)} inputs")
    scanned = [
        views.move_axis(views.flip(value, axis) if backward else value, axis, 0)
        for value, axis, backward in _with_settings(operands[count:], scan_input_axes, scan_input_directions)
    ]
    length = _common_length(scanned)

    def step(number: Size, carried: list[Value]) -> flow.Iteration:
        results = body(*carried, *(views.select(value, 0, number) for value in scanned))
        return flow.Iteration(results[:count], results[count:])

    results = flow.loop(length, operands[:count], step)
    return results[:count] + [
        views.move_axis(views.flip(value, 0) if backward else value, 0, axis)
        for value, axis, backward in _with_settings(results[count:], scan_output_axes, scan_output_directions)
    ]


def _with_settings(values: Sequence[Value], axes: Integers, directions: Integers) -> list[tuple[Value, int, int]]:
    if any(given and len(given) != len(values) for given in (axes, directions)):
        raise ModelError(f"there must be an axis and a direction for each of {len(values)} tensors")
    settings = zip(values, axes or [0] * len(values), directions or [0] * len(values), strict=True)
    return [(value, core.normalise_axis(axis, value.rank), backward) for value, axis, backward in settings]


def _common_length(values: Sequence[Value]) -> Size:
    lengths = [value.shape[core.normalise_axis(0, value.rank)] for value in values]
    for other in lengths[1:]:
        core.require_equal(lengths[0], other, "it scans lengths of both {left} and {right}")
    return min(lengths, key=sizes.high)
