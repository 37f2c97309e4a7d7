"""Checking that a trace holds for every shape that an engine will take.

A trace follows one path through Python and through each operator's decomposition. torch notes what it assumed about
sizes on the way, but leaves that out of the ONNX model.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram

from tensorkiln.errors import ModelError
from tensorkiln.frontends.torch.exporting import FixedSizeError, traced_shapes


class Extent(NamedTuple):
    low: int
    typical: int
    high: int


Extents: TypeAlias = Sequence[Sequence[Extent]]
"""By input and axis."""
_Sizes: TypeAlias = dict[Any, int]
"""By SymPy symbol."""

_LONGEST_SWEEP = 512
_MOST_TRIALS = 4
_TOLERANCE = 1e-3
_ANOTHER_PATH = "the module takes another path than the one that was traced"


class Assumptions:
    def __init__(self, program: ExportedProgram) -> None:
        self.shapes = traced_shapes(program)
        values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        sizes = (size for value in values for size in value.shape if not isinstance(size, int))
        environment = next((size.node.shape_env for size in sizes), None)
        guards = {environment.replace(guard.expr): guard.sloc for guard in environment.guards} if environment else {}
        self.guards: dict[Any, Any] = guards
        """Each with the place in the code that assumed it."""

    def hold_for(self, shapes: Sequence[Sequence[int]]) -> bool:
        pairs = [pair for own in zip(self.shapes, shapes, strict=True) for pair in zip(*own, strict=True)]
        point = {traced: size for traced, size in pairs if _is_symbol(traced)}
        return all(_at(traced, point) == size for traced, size in pairs) and all(
            guard.free_symbols <= point.keys() and _holds(guard, point) for guard in self.guards
        )


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or repeated, so that it keeps to values that the module takes."""
    if not tensor.numel():
        return tensor.new_zeros(tuple(shape))
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


@torch.no_grad()
def check_assumptions(
    program: ExportedProgram,
    function: Callable[..., Sequence[torch.Tensor]],
    examples: Mapping[str, torch.Tensor],
    extents: Extents,
) -> dict[Any, str]:
    """Most assumptions only chose a stride, so the trace and the module are compared where each first breaks.

    Gives those that each run must be checked for, with their complaints: what the module itself insists on, and what
    the trace needs of the shapes between min, opt and max, such as being multiples of 8, or a mask's being its ids'.
    """
    assumptions = Assumptions(program)
    shapes = assumptions.shapes
    ranges = {
        size: extent
        for shape, own in zip(shapes, extents, strict=True)
        for size, extent in zip(shape, own, strict=True)
        if _is_symbol(size)
    }
    if not ranges:
        return {}
    unchecked = _Unchecked(program.module(check_guards=False))

    def shapes_at(point: _Sizes) -> list[list[int]]:
        return [[int(_at(size, point)) for size in shape] for shape in shapes]

    @functools.cache
    def refusal(point: tuple[tuple[Any, int], ...]) -> str | None:
        """What the module's own check raises for these sizes, "" if an operator fails, or None if it takes them."""
        inputs = list(map(resized, examples.values(), shapes_at(dict(point))))
        try:
            wanted = function(*inputs)
        except (AssertionError, ValueError) as error:
            return f"the module raises {error!r}"
        except Exception:
            return ""
        return None if _agrees(unchecked.run, inputs, wanted) else _ANOTHER_PATH

    names = {
        size: f"{name}.shape[{axis}]"
        for name, shape in zip(examples, shapes, strict=True)
        for axis, size in enumerate(shape)
    }
    twins, ties = _twins(shapes, ranges), dict[Any, Any]()

    def conditions_with_ties() -> dict[Any, str] | None:
        """None if more sizes had to be tied to their twins."""
        free = {symbol: extent for symbol, extent in ranges.items() if symbol not in ties}
        corners = [{symbol: extent[place] for symbol, extent in free.items()} for place in range(3)]
        conditions: dict[Any, str] = {}
        places = {guard.xreplace(ties): place for guard, place in assumptions.guards.items()}
        for guard, broken in _doubtful(list(places), free):
            points = [point for point in broken if all(_holds(known, point) for known in conditions)]
            points, refusals = points[:: len(points) // _MOST_TRIALS + 1], list[str]()
            for point in (own | {symbol: own[twin] for symbol, twin in ties.items()} for own in points):
                if (outcome := refusal(tuple(point.items()))) is None:
                    break
                if outcome == _ANOTHER_PATH:
                    if apart := {symbol: twin for symbol, twin in twins.items() if point[symbol] != point[twin]}:
                        ties.update(apart)
                        return None
                    if guard is None or not _is_divisibility(guard) or not all(_holds(guard, own) for own in corners):
                        given = dict(zip(examples, shapes_at(point), strict=True))
                        raise _another_path(given, guard, places.get(guard), names)
                    conditions[guard] = f"{_ANOTHER_PATH} without {_spelled(guard, names)}"
                    break
                refusals.append(outcome)
            if guard is not None and len(refusals) == len(points) and (message := next(filter(None, refusals), None)):
                conditions[guard] = message
        return conditions

    while (found := conditions_with_ties()) is None:
        pass
    return found | {sympy.Eq(*pair): f"{names[pair[0]]} must equal {names[pair[1]]}" for pair in ties.items()}


def _twins(shapes: Sequence[Sequence[Any]], ranges: Mapping[Any, Extent]) -> dict[Any, Any]:
    """For a size with the same axis and range as one of an earlier input, that one. They are likely always equal."""
    firsts: dict[tuple[int, Extent], Any] = {}
    twins: dict[Any, Any] = {}
    for axis, size in (pair for shape in shapes for pair in enumerate(shape) if _is_symbol(pair[1])):
        twins.setdefault(size, firsts.setdefault((axis, ranges[size]), twins.get(size, size)))
    return {size: twin for size, twin in twins.items() if size != twin}


def _another_path(given: Mapping[str, Sequence[int]], guard: Any, place: Any, names: Mapping[Any, str]) -> ModelError:
    listed = ", ".join(f"{name!r} {shape}" for name, shape in given.items())
    way_out = "Narrow shapes"
    if guard is not None and _is_divisibility(guard):
        way_out = f"Give min, opt and max shapes with {_spelled(guard, names)}"
    is_fixed = guard is not None and guard.is_Equality and guard.rhs.is_Integer and not _is_divisibility(guard)
    where = f"at {place}" if place else "in its code or in an operator such as adaptive pooling"
    return (FixedSizeError if is_fixed else ModelError)(
        f"The module takes another path for {listed} than for the shapes that it was traced with, {where}. "
        f"{way_out}, or branch with torch.cond."
    )


def _is_divisibility(guard: Any) -> bool:
    """Whether it asks for a size to be a multiple of a number."""
    return (
        guard.is_Equality
        and guard.rhs == 0
        and type(guard.lhs).__name__ in ("Mod", "PythonMod")
        and guard.lhs.args[1].is_Integer
    )


def _spelled(divisibility: Any, names: Mapping[Any, str]) -> str:
    size, step = divisibility.lhs.args
    symbols = {str(symbol): name for symbol, name in names.items()}
    return re.sub(r"\bs\d+\b", lambda found: symbols[found[0]], str(size)) + f" a multiple of {step}"


def _is_symbol(size: Any) -> bool:
    return not isinstance(size, int) and size.is_Symbol


def _at(size: Any, point: _Sizes) -> Any:
    return size if isinstance(size, int) else size.xreplace(point)


def _doubtful(guards: Sequence[Any], ranges: Mapping[Any, Extent]) -> Iterator[tuple[Any, list[_Sizes]]]:
    """Each guard, with the sizes that break it, the least first."""
    least = {symbol: min(max(extent.low, 2), extent.high) for symbol, extent in ranges.items()}
    typical = {symbol: max(extent.typical, least[symbol]) for symbol, extent in ranges.items()}
    most = {symbol: extent.high for symbol, extent in ranges.items()}
    for guard in sorted(guards, key=_is_divisibility, reverse=True):
        if guard.free_symbols <= ranges.keys():
            points = [
                corner | {symbol: size}
                for corner in (least, typical, most)
                for symbol in guard.free_symbols
                for size in _sweep(least[symbol], most[symbol])
            ]
            points.sort(key=lambda point: math.prod(point.values()))
            yield guard, [point for point in points if not _holds(guard, point)]
    # That no size is 1 goes without saying in a trace.
    yield from ((None, [typical | {symbol: 1}]) for symbol, extent in ranges.items() if extent.low <= 1 <= extent.high)


def _sweep(least: int, most: int) -> list[int]:
    """Every size at first, and then doublings."""
    end = min(most, least + _LONGEST_SWEEP)
    return [*range(least, end), *(end << step for step in range((most // max(end, 1)).bit_length())), most]


def _holds(guard: Any, point: _Sizes) -> bool:
    try:
        return bool(guard.xreplace(point))
    except (ZeroDivisionError, AssertionError):
        # Such sizes leave some tensor empty or worse, so they say nothing about the module's branches.
        return True


class _Unchecked(torch.fx.Interpreter):
    """Runs a trace without its assertions, as an engine does."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if str(target).startswith("aten._assert") else super().call_function(target, args, kwargs)


def _agrees(trace: Callable[..., Any], inputs: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(list(trace(*inputs)), wanted, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)
    except Exception:
        return False
    return True
