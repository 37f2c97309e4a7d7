"""ONNX's branches and loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.ops_sequences import aggregate, padded_stack
from tensorkiln.frontends.onnx.registry import lowers
from tensorkiln.ir import induction, primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import branches, core, data_dependent_sizes, loops, views
from tensorkiln.ir.sizes import Size
from tensorkiln.network.network import Body

Integers = Sequence[int]

_MOST_UNROLLED_TRIPS = 1024
_USUAL_TRIPS = 16


@lowers("If")
def lower_if(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    return branches.conditional(data_dependent_sizes.flag(condition), then_branch, else_branch)


@lowers("Loop", sequences=True)
def lower_loop(most: Value | None = None, condition: Value | None = None, *initial: Value, body: Body) -> list[Value]:
    if most is None and condition is None:
        raise ModelError("it has neither a trip count nor a condition, so it never ends")
    trips = loops.UNLIMITED if most is None else data_dependent_sizes.trip_count(most, _USUAL_TRIPS, loops.UNLIMITED)

    def step(number: Size, carried: list[Value]) -> loops.Iteration:
        proceed, *results = body(core.size_scalar(number), core.constant(True), *carried)
        if len(results) < len(carried):
            raise ModelError(f"its body gives {len(results)} values for {len(carried)} carried ones")
        going = 1 if condition is None else data_dependent_sizes.flag(proceed)
        return loops.Iteration(results[: len(carried)], results[len(carried) :], going)

    proceed = 1 if condition is None else data_dependent_sizes.flag(condition)
    if not any(map(_is_sequence, initial)):
        return loops.loop(trips, initial, step, proceed=proceed)
    is_short = isinstance(trips, int) and trips <= _MOST_UNROLLED_TRIPS and isinstance(proceed, int)
    return (_unrolled if is_short else _appending)(trips, list(initial), step, proceed)


def _is_sequence(value: Value) -> bool:
    return isinstance(value.primitive, primitives.Aggregate)


class _RaggedError(Exception):
    """The tensors that a loop appends to the sequence at a place differ along an axis."""


def _appending(
    trips: Size, initial: list[Value], step: loops.Step, proceed: Size, ragged: Mapping[int, int] | None = None
) -> list[Value]:
    """A loop that only appends to its sequences stacks what it appends, padded along any `ragged` axis."""
    tensors = [at for at, value in enumerate(initial) if not _is_sequence(value)]
    sequences = [at for at, value in enumerate(initial) if _is_sequence(value)]
    axes, first_number = dict(ragged or {}), next(core.scope().numbers)

    def is_from_data(size: Size, number: Size, carried: Sequence[Value]) -> bool:
        given = (own for value in carried for own in (*value.shape, *induction.sizes_in(value)))
        return any(symbol.number >= first_number for symbol in sizes.symbols(size) - sizes.symbols(number, *given))

    def stacking_step(number: Size, carried: list[Value]) -> loops.Iteration:
        marks = {at: core.constant(at) for at in sequences}
        given = dict(zip(tensors, carried, strict=True)) | {at: aggregate([marks[at]], "appended") for at in sequences}
        iteration = step(number, [given[at] for at in range(len(initial))])
        added: list[Value] = []
        for at in sequences:
            marked, parts = iteration.carried[at].operands[:1], iteration.carried[at].operands[1:]
            if not parts or marked != (marks[at],) or initial[at].primitive != primitives.Aggregate():
                raise ModelError("unless its count is fixed, a loop can only append to a sequence")
            elements = [*parts, *initial[at].operands]
            if len({element.rank for element in elements}) > 1:
                raise ModelError(f"the tensors of a sequence that it appends to differ in rank: {elements}")
            if at in axes:
                added += padded_stack(parts, axes[at], max(sizes.high(own.shape[axes[at]]) for own in elements))
                continue
            for axis, size in (pair for part in parts for pair in enumerate(part.shape)):
                if is_from_data(size, number, carried) or _changes(
                    size, number, trips, iteration.proceed, first_number
                ):
                    raise _RaggedError(at, axis)
            added.append(views.stack(parts, 0))
        return loops.Iteration(
            [iteration.carried[at] for at in tensors], [*added, *iteration.emitted], iteration.proceed
        )

    try:
        results = iter(loops.loop(trips, [initial[at] for at in tensors], stacking_step, proceed=proceed))
    except _RaggedError as error:
        return _appending(trips, initial, step, proceed, axes | dict([error.args]))
    last = {at: next(results) for at in tensors}
    for at in sequences:
        stacks = [next(results) for _ in range(1 + (at in axes))]
        stacks = [views.reshape(own, (sizes.product(own.shape[:2]), *own.shape[2:])) for own in stacks]
        if earlier := initial[at].operands:
            firsts = (
                padded_stack(earlier, axes[at], stacks[0].shape[axes[at] + 1])
                if at in axes
                else [views.stack(earlier, 0)]
            )
            stacks = [views.concat(pair, 0) for pair in zip(firsts, stacks, strict=True)]
        last[at] = aggregate(stacks, "ragged", axes[at]) if at in axes else aggregate(stacks, "stacked")
    return [last[at] for at in range(len(initial))] + list(results)


def _changes(size: Size, number: Size, trips: Size, proceed: Size, first_number: int) -> bool:
    """Whether it differs between the first iteration and the last, as a last chunk does, at some sample shapes.

    Where it doesn't, it is taken to be steady, and each run checks that.
    """
    for counter in sizes.symbols(number) & sizes.symbols(size):
        stop = induction.first_stop(proceed, counter, first_number).iteration
        last = sizes.maximum(sizes.minimum(trips - 1 - (number - counter), stop), 0)
        change = sizes.with_symbols(size, {counter: last}) - sizes.with_symbols(size, {counter: 0})
        others = sizes.symbols(change)
        samples = ({own: max(own.high - less, own.low) for own in others} for less in range(2))
        if sizes.typical(change) or any(sizes.with_symbols(change, sample) for sample in samples):
            return True
    return False


def _unrolled(trips: Size, initial: list[Value], step: loops.Step, proceed: Size) -> list[Value]:
    """Written out, so that anything can be done with its sequences; unless it turns out to end on a condition."""
    carried, going = initial, proceed
    emitted: list[Sequence[Value]] = []
    while len(emitted) < sizes.low(trips) and going != 0:
        if going != 1:
            return _appending(trips, initial, step, proceed)
        iteration = step(len(emitted), carried)
        carried, going = list(iteration.carried), iteration.proceed
        emitted.append(iteration.emitted)
    return carried + [views.stack(parts, 0) for parts in zip(*emitted, strict=True)]


@lowers("Scan")
def lower_batched_scan(
    lengths: Value | None, *operands: Value, body: Body, num_scan_inputs: int, directions: Integers = ()
) -> list[Value]:
    if lengths is not None:
        raise ModelError("sequence lengths are not supported; convert the model to opset 9 or later")

    def one_sequence(number: Size, _: list[Value]) -> loops.Iteration:
        own = [views.select(operand, 0, number) for operand in operands]
        return loops.Iteration(
            [], lower_scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        )

    return loops.loop(_common_length(operands), [], one_sequence)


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

    def step(number: Size, carried: list[Value]) -> loops.Iteration:
        results = body(*carried, *(views.select(value, 0, number) for value in scanned))
        return loops.Iteration(results[:count], results[count:])

    results = loops.loop(length, operands[:count], step)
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
