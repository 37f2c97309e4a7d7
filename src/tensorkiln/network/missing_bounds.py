"""The refusal of a model that lacks bounds, which names them all, with values that have been tried.

A layer that lacks a bound hides those after it. So the model is lowered again with trial bounds until it asks for no
more, and then with other values for as long as they don't fit it, or make it very large.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import interfaces, shell
from tensorkiln.config import BoundOrRange
from tensorkiln.errors import Error
from tensorkiln.interfaces import Interface
from tensorkiln.ir import sizes
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.ir.row_independence import graphs_within
from tensorkiln.ir.sizes import Shape
from tensorkiln.network.bounds import Bound, MissingBound, bound_text
from tensorkiln.network.lowering import LoweringError, lower_reachable, lower_with_bounds
from tensorkiln.network.network import Network

_USUAL_MOST = 1000
_SMALLER = (100, 10)
_MOST_ELEMENTS = 2**28


class MissingBoundsError(LoweringError):
    """`bounds` are those to add, as `build` takes them. It is empty if the model has other problems too."""

    bounds: Mapping[str, BoundOrRange]


def lower_profiles(
    network: Network, profiles: Sequence[Mapping[str, Shape]], bounds: Mapping[str, Bound]
) -> list[ModelGraph]:
    """A graph for each profile. Raises ModelError, which names every bound that is missing."""
    try:
        return [lower_reachable(network, shapes, bounds) for shapes in profiles]
    except LoweringError as error:
        if not error.missing:
            raise
        trial = _best_trial(network, profiles, bounds, list(error.missing))
        refusal = MissingBoundsError(_refusal(trial), error.deciding_inputs)
        refusal.bounds = {} if trial.failure else {name: bound.as_option for name, bound in trial.bounds.items()}
        raise refusal from None


@dataclass(frozen=True)
class _Guess:
    most: int
    typical: int
    prefers_inputs: bool
    """An input's bound spares the run a wait, but its opt must be one that the model takes."""

    def bounds(self, missing: MissingBound) -> dict[str, Bound]:
        names = missing.inputs if self.prefers_inputs and missing.inputs else {missing.name: missing.is_signed}
        # An offset or a pad is seldom near its limit.
        typical = min(self.typical, 1) if missing.is_signed else self.typical
        return {
            name: Bound((-self.most * is_signed,), (typical if is_signed else abs(typical),), (self.most,))
            for name, is_signed in names.items()
        }


@dataclass(frozen=True)
class _Trial:
    bounds: Mapping[str, Bound]
    reasons: Mapping[str, str]
    """By name, the layer that asked for it."""
    failure: Error | None = None
    is_modest: bool = False


def _guesses(profiles: Sequence[Mapping[str, Shape]]) -> Iterator[_Guess]:
    """Sizes from data are often positions in an input, or a little beyond it."""
    longest = max((sizes.high(size) for own in profiles for shape in own.values() for size in shape), default=1)
    first = min(sizes.round_up(max(2 * longest, 1), _USUAL_MOST), 2**30)
    for most in (first, *_SMALLER):
        yield from (_Guess(most, typical, prefers_inputs=True) for typical in (most, 1, -1))
        yield _Guess(most, most, prefers_inputs=False)


def _best_trial(
    network: Network, profiles: Sequence[Mapping[str, Shape]], given: Mapping[str, Bound], missing: list[MissingBound]
) -> _Trial:
    trials: list[_Trial] = []
    for guess in _guesses(profiles):
        if all(trial.bounds != _assumed(missing, guess, given)[0] for trial in trials):
            trials.append(_try(network, profiles, given, guess, missing))
            if trials[-1].is_modest:
                return trials[-1]
    return next((trial for trial in trials if trial.failure is None), trials[0])


def _assumed(
    missing: Sequence[MissingBound], guess: _Guess, given: Mapping[str, Bound]
) -> tuple[dict[str, Bound], dict[str, str]]:
    """The bounds, and the reason for each. A name that several layers ask for is signed if any of them needs that."""
    bounds: dict[str, Bound] = {}
    reasons: dict[str, str] = {}
    for own in missing:
        for name, bound in guess.bounds(own).items():
            if name not in given:
                bounds[name] = min(bounds.get(name, bound), bound, key=lambda item: item.low)
                reasons.setdefault(name, own.reason)
    return bounds, reasons


def _try(
    network: Network,
    profiles: Sequence[Mapping[str, Shape]],
    given: Mapping[str, Bound],
    guess: _Guess,
    missing: list[MissingBound],
) -> _Trial:
    """`missing` is added to."""
    while True:
        bounds, reasons = _assumed(missing, guess, given)
        try:
            lowered = [lower_with_bounds(network, shapes, {**given, **bounds}) for shapes in profiles]
        except Error as error:
            more = [own for own in error.missing if own not in missing] if isinstance(error, LoweringError) else []
            if not more:
                return _Trial(bounds, reasons, error)
            missing += more
        else:
            # One that follows from another is not asked for.
            needed = {name: bound for name, bound in bounds.items() if any(name in used for _, used in lowered)}
            return _Trial(needed, reasons, is_modest=all(_largest(graph) <= _MOST_ELEMENTS for graph, _ in lowered))


def _largest(graph: ModelGraph) -> int:
    """The most elements of any tensor whose size comes from data."""
    held = {symbol for symbols in graph.input_sizes.values() for symbol in symbols}
    counts = {sizes.product(value.shape) for own in graphs_within(graph) for value in own.values()}
    return max((sizes.high(own) for own in counts if sizes.unknowns(own) or held & sizes.symbols(own)), default=0)


def _refusal(trial: _Trial) -> str:
    lines = [f"{trial.reasons[name]}. It needs a bound for {name!r}." for name in trial.bounds]
    lines.append(
        "Memory is planned at build time. Start from the following, and fit it to your data: " + _spelled(trial.bounds)
    )
    text = (" " if len(trial.bounds) == 1 else "\n").join(lines)
    return text if trial.failure is None else f"{text}\nWith that, this problem is left:\n{trial.failure}"


def _spelled(bounds: Mapping[str, Bound]) -> str:
    options = {name: bound.as_option for name, bound in bounds.items()}
    texts = [shell.quote(bound_text(*item)) for item in options.items()]
    flags = " ".join(f"--bound {text}" for text in texts)
    match interfaces.current():
        case Interface.PYTHON:
            return f"bounds={options} (on the command line, {flags})"
        case Interface.COMMAND_LINE:
            return flags
        case Interface.TRTEXEC:
            return " ".join(f"--bound={text}" for text in texts)
        case Interface.TENSORRT:
            calls = (
                f"profile.set_shape_input({name!r}, {list(bound.low)}, {list(bound.typical)}, {list(bound.high)})"
                for name, bound in bounds.items()
            )
            return "; ".join(calls) + " (in C++, setShapeValues), on a profile that you add to the configuration"
