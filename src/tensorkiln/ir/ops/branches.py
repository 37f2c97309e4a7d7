"""If: a conditional over two Python functions, resolved at build time where it can be, and else at run time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic, core
from tensorkiln.ir.ops.tracing import Trace, check_tensors, is_older
from tensorkiln.ir.sizes import Shape, Size, Symbol

log = logging.getLogger(__name__)

_LONGEST_CHOICE = 1000
"""In characters. A formula grows severalfold with each branch that it passes through."""


def conditional(test: Size, *branches: Callable[[], Sequence[Value]]) -> Sequence[Value]:
    """The first branch's results if `test`, which is 0 or 1, is 1; else the second's."""
    if isinstance(test, int):
        return branches[1 - test]()

    def only(place: int, reason: str) -> Sequence[Value]:
        core.require_equal(test, 1 - place, f"the {('else', 'then')[place]} branch can't be taken, as {reason}")
        return branches[place]()

    first_number, usual = next(core.scope().numbers), 1 - sizes.typical(test)
    traces: list[Trace] = []
    outputs: list[Sequence[Value]] = []
    for place, branch in enumerate(branches):
        traces.append(Trace())
        try:
            with core.within(traces[-1].scope):
                outputs.append(branch())
        except core.MismatchError as error:
            reason = f"it does not fit the shapes that were built for. {str(error).removesuffix('.')}"
            results = only(1 - place, reason)
            log.warning("A run will fail if it takes one branch of layer %r, as %s.", core.layer_name(), reason)
            return results
        check_tensors(outputs[-1])
    pairs = list(zip(*outputs, strict=False))
    if len(outputs[0]) != len(outputs[1]) or any(one.dtype != other.dtype for one, other in pairs):
        raise ModelError(f"one branch gives {list(outputs[0])}, but the other {list(outputs[1])}")
    if any(one.rank != other.rank for one, other in pairs):
        if sizes.unknowns(test):
            raise ModelError(f"data chooses between {list(outputs[0])} and {list(outputs[1])}, of different ranks")
        return branches[1 - core.decide_rank(test, "the branch's result")]()

    assigned: dict[Symbol, Shape] = {}

    def merged(*options: Size) -> Size:
        if options[0] == options[1] and is_older(options[0], first_number):
            return options[0]
        low, high = max(min(map(sizes.low, options)), 0), max(0, *map(sizes.high, options))
        if not sizes.unknowns(test, *options) and len(sizes.fingerprint(test, *options)) <= _LONGEST_CHOICE:
            return sizes.maximum(sizes.maximum(test * options[0], (1 - test) * options[1]), low)
        symbol = core.unknown(core.layer_name(), low, sizes.typical(options[usual]), high)
        assigned[symbol] = options
        return symbol

    signature = tuple((one.dtype, tuple(map(merged, one.shape, other.shape))) for one, other in pairs)
    operands: list[Value] = []
    then, otherwise = (
        traces[place].body(operands, outputs[place], [options[place] for options in assigned.values()])
        for place in range(2)
    )
    results = core.perform(control.Conditional(signature, test, (then, otherwise), tuple(assigned)), operands)
    return [
        _chosen_sizes(test, pair[0], pair[1], first_number) or result
        for pair, result in zip(pairs, results, strict=True)
    ]


def _chosen_sizes(test: Size, one: Value, other: Value, first_number: int) -> Value | None:
    """A choice between two shapes stays a shape."""
    for value in (one, other):
        elements = value.primitive.elements if isinstance(value.primitive, primitives.SizeTensor) else ()
        if (value.array is None and not elements) or not all(is_older(size, first_number) for size in elements):
            return None
    return arithmetic.where(core.size_scalar(test, DType.BOOL), one, other) if one.shape == other.shape else None
