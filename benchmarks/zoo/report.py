"""The results as text."""

import collections
import fnmatch
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .catalogue import PEERS, TOLERANCES

Result = Mapping[str, Any]
Results = Mapping[str, Result]
_FAULTS = ("unproved range", "no code")
"""The flags that are errors. The others point to lost speed."""
_WEAK_CHECK = 0.05
"""Of torch's own error in FP16."""


class Row(NamedTuple):
    """One of our engines, and the fastest peer that was right in the same run."""

    name: str
    precision: str
    timed: Result
    peer: str | None

    @property
    def ours(self) -> Result:
        return self.timed[self.precision]

    @property
    def title(self) -> str:
        return f"{self.name} {self.precision.upper()}"

    def speed_over(self, other: str | None) -> float | None:
        """None unless both are right."""
        is_right = other in self.timed and self.timed[other]["is_right"] and self.ours["is_right"]
        return self.timed[other]["ms"] / self.ours["ms"] if is_right else None

    @property
    def speed(self) -> float | None:
        return self.speed_over(self.peer)


def rows(results: Results) -> Iterator[Row]:
    for name, result in results.items():
        timed = result.get("timed", {})
        right = {peer: own["ms"] for peer, own in timed.items() if peer in PEERS and own["is_right"]}
        yield from (
            Row(name, own, timed, min(right, key=right.get, default=None)) for own in timed if own in TOLERANCES
        )


def _troubles(result: Result) -> Iterator[tuple[str, str]]:
    yield from ((name, f"{name} failed: {reason}") for name, reason in result.get("failures", {}).items())
    for name, own in result.get("timed", {}).items():
        if not own["is_right"]:
            yield name, f"{name} is wrong, off by {own['error']:.1e}"
        yield from ((name, f"{name}: {said}") for said in own.get("warnings", ()) if "reference tactic" in said)


def _is_fault(contestant: str, result: Result) -> bool:
    """torch can't compile every model that is drawn, but a standard one must be timed against all its peers."""
    return contestant not in PEERS or result["needs_peers"]


def faults(result: Result) -> Iterator[str]:
    """What must never happen, unlike a refusal or a slow engine."""
    if "crashed" in result:
        yield f"crashed: {result['crashed']}"
    yield from (text for name, text in _troubles(result) if _is_fault(name, result))
    yield from (f"{flag}: {own[0]}" for flag, own in result.get("flags", {}).items() if flag in _FAULTS)
    if (machine := result.get("machine", {})).get("limit_w", 0) < machine.get("default_limit_w", 0):
        yield "the card was limited to {limit_w:.0f} W, of its usual {default_limit_w:.0f} W".format(**machine)


def _remarks(result: Result) -> Iterator[str]:
    yield from (f"{kind}: {result[kind]}" for kind in ("unexportable", "refused") if kind in result)
    yield from (text for name, text in _troubles(result) if not _is_fault(name, result))
    if (error := result.get("timed", {}).get("torch", {}).get("error", 0)) > _WEAK_CHECK:
        yield f"weakly checked, as torch in FP16 is off by {error:.0e} too"


def line(result: Result) -> str:
    parts = [*faults(result), *_remarks(result)]
    if "flags" in result:
        parts += [f"{flag} ({len(own)})" for flag, own in result["flags"].items()] or ["no flags"]
    for row in rows({"": result}):
        others = (row.peer, f"baseline {row.precision}", f"fixed {row.precision}")
        speeds = (f", {speed:.3f}x {other}" for other in others if (speed := row.speed_over(other)))
        share = f", {row.ours['bandwidth']:.0%} of bandwidth" if "bandwidth" in row.ours else ""
        parts.append(f"{row.precision} {_time(row.ours)}{''.join(speeds)}{share}")
    return "; ".join(parts)


def _table(heads: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    body = ["| " + " | ".join(map(str, own)) + " |" for own in lines]
    return "\n".join(["| " + " | ".join(heads) + " |", "|---" * len(heads) + "|", *body]) if body else ""


def _ms(value: float) -> str:
    return f"{value:.3f} ms" if value < 1 else f"{value:.2f} ms" if value < 10 else f"{value:.1f} ms"


def _time(figures: Result | None) -> str:
    return "" if figures is None else _ms(figures["ms"]) if figures["is_right"] else "**wrong**"


def _speed(speed: float | None, digits: int = 2) -> str:
    return "" if speed is None else f"{speed:.{digits}f}x" if speed >= 1 else f"**{speed:.{digits}f}x, slower**"


def is_level(row: Row) -> bool:
    """On a GPU, a peer that can't be replayed from a CUDA graph is held up by its launches."""
    return row.peer == "onnxruntime" or row.timed[row.peer]["in_graph"]


def _engines(results: Results) -> str:
    def cells(row: Row) -> list[object]:
        peer = row.timed.get(row.peer)
        against = f"{_time(peer)}, {row.peer}" + " with no graph" * (not is_level(row)) if peer else ""
        figures = (_time(row.ours), _ms(row.ours["floor_ms"]), against, _speed(row.speed), f"{row.ours['error']:.0e}")
        return [row.title, *figures, results[row.name]["level"], f"{row.ours['build_s']:.1f} s"]

    heads = ("Engine", "Latency", "Floor", "Fastest peer", "Speed-up", "Error", "Level", "Build")
    table = _table(heads, map(cells, rows(results)))
    for precision in TOLERANCES:
        own = (row for row in rows(results) if row.precision == precision and row.speed)
        if speeds := [row.speed for row in own if is_level(row)]:
            table += f"\n\nGeometric mean in {precision.upper()} of {len(speeds)}, without peers that have no graph: "
            table += f"{statistics.geometric_mean(speeds):.2f}x"
    return table


def _against(kind: str, results: Results) -> str:
    pairs = ((row, other) for row in rows(results) if (other := f"{kind} {row.precision}") in row.timed)
    lines = ([row.title, _time(row.ours), _time(row.timed[own]), _speed(row.speed_over(own), 3)] for row, own in pairs)
    return _table(("Engine", "Latency", kind.capitalize(), "Speed-up"), lines)


def _spreads(results: Results) -> str:
    """How much longer the slowest build of each engine takes than the fastest."""
    lines = []
    for row in rows(results):
        names = fnmatch.filter(row.timed, f"rebuild * {row.precision}")
        if len(times := [row.timed[name]["ms"] for name in (row.precision, *names)]) > 1:
            lines.append([row.title, len(times), _ms(min(times)), f"{max(times) / min(times) - 1:.1%}"])
    return _table(("Engine", "Builds", "Fastest", "Spread"), lines)


def _bandwidths(results: Results) -> str:
    """Each input and output counts once, however often the engine reads it."""
    bound = (row for row in rows(results) if "bandwidth" in row.ours)
    return _table(
        ("Engine", "Latency", "Share"), ([row.title, _time(row.ours), f"{row.ours['bandwidth']:.0%}"] for row in bound)
    )


def _peers(results: Results) -> str:
    timed = {name: own["timed"] for name, own in results.items() if own.get("timed", {}).keys() & PEERS}
    names = [peer for peer in PEERS if any(peer in own for own in timed.values())]
    return _table(("Entry", *names), ([name, *(_time(own.get(peer)) for peer in names)] for name, own in timed.items()))


def _kernels(kernels: Sequence[Result]) -> str:
    """Equal kernels share a line. The largest gap to the floor comes first."""
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[kernel["kind"], kernel["result"], kernel["tactic"], *kernel["work"].values()].append(kernel)
    lines = []
    for (kind, result, tactic, *_), own in groups.items():
        each_us, floor_us = sum(kernel["in_place_us"] for kernel in own) / len(own), own[0]["work"]["floor_us"]
        alone = "" if own[0]["time_us"] is None else f"{own[0]['time_us']:.1f}"
        figures = (f"{each_us:.1f}", alone, f"{floor_us:.1f}", round((each_us - floor_us) * len(own), 1))
        lines.append([len(own), kind, result, "".join(own[0]["layers"][:1]), tactic, *figures])
    heads = ("Count", "Kind", "Result", "First layer", "Tactic", "In place, us", "Alone", "Floor", "Gap of all")
    return _table(heads, sorted(lines, key=lambda cells: -cells[-1]))


def _profiles(results: Results) -> Iterator[tuple[str, str]]:
    for name, result in results.items():
        for contestant, own in result.get("timed", {}).items():
            yield f"Kernels of {name}, {contestant}", _kernels(own.get("kernels", ()))
            yield f"Busiest kernels of {name}, {contestant}", _table(("Kernel", "us"), own.get("busiest", ()))


def _flagged(results: Results) -> str:
    names = collections.defaultdict(list)
    for name, result in results.items():
        for flag in result.get("flags", ()):
            names[flag].append(name)
    return "\n".join(f"- {flag} ({len(own)}): {', '.join(own)}" for flag, own in names.items())


def machines(results: Results) -> str:
    return "; ".join(dict.fromkeys(own["machine"]["name"] for own in results.values() if "machine" in own))


def markdown(results: Results) -> str:
    sections = {
        **dict(_profiles(results)),
        "Machine": machines(results),
        "Every peer": _peers(results),
        "Against the fastest peer": _engines(results),
        "Against the card's memory bandwidth": _bandwidths(results),
        "Against engines for one shape": _against("fixed", results),
        "Against the baseline": _against("baseline", results),
        "Rebuilds": _spreads(results),
        "Flags": _flagged(results),
        "Remarks": "\n".join(f"- {name}: {text}" for name, own in results.items() for text in _remarks(own)),
        "Faults": "\n".join(f"- {name}: {text}" for name, own in results.items() for text in faults(own)),
    }
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in sections.items() if text)
