"""The zoo's results as text."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from .plans import FAULTS

Result = Mapping[str, Any]
_WEAK_CHECK = 0.05
"""Of torch's own error in FP16."""


def faults(result: Result) -> Iterator[str]:
    """What must never happen, unlike a refusal or a slow engine."""
    if "crashed" in result:
        yield f"crashed: {result['crashed']}"
    if not result.get("is_right", True):
        yield f"wrong: off by {result['error']:.1e}, where torch in FP16 is off by {result['torch_error']:.1e}"
    yield from (warning for warning in result.get("warnings", ()) if "plain" in warning)
    yield from (f"{flag}: {own[0]}" for flag, own in result.get("flags", {}).items() if flag in FAULTS)


def line(result: Result) -> str:
    parts = [f"{kind}: {result[kind]}" for kind in ("unexportable", "refused") if kind in result]
    if "flags" in result:
        parts += [f"{flag} ({len(own)})" for flag, own in result["flags"].items()] or ["no flags"]
    if "ms" in result:
        peer = "torch" if result["torch_in_graph"] else "torch with no graph"
        parts.append(
            f"{result['ms']:.3f} ms, {_ratio(result):.2f}x {peer}, {result['ms'] / result['floor_ms']:.1f}x its floor, "
            f"error {result['error']:.0e} (torch {result['torch_error']:.0e})"
        )
    return "; ".join([*faults(result), *parts])


def _ratio(result: Result) -> float:
    return result["torch_ms"] / result["ms"]


def summary(results: Mapping[str, Result]) -> Iterator[str]:
    timed = {name: own for name, own in results.items() if "ms" in own}
    groups = {
        "Faults": [name for name, own in results.items() if any(faults(own))],
        "torch can't export": [name for name, own in results.items() if "unexportable" in own],
        "Refused": [name for name, own in results.items() if "refused" in own],
        "Weakly checked, as torch in FP16 is far off too": [
            name for name, own in timed.items() if own["torch_error"] > _WEAK_CHECK
        ],
        "Slower than torch": [
            f"{name} {_ratio(own):.2f}x"
            for name, own in sorted(timed.items(), key=lambda item: _ratio(item[1]))
            if _ratio(own) < 1
        ],
    }
    for name, own in results.items():
        for flag in own.get("flags", ()):
            groups.setdefault(f"Flagged for {flag}", []).append(name)
    yield from (f"{heading} ({len(names)}): {', '.join(names)}" for heading, names in groups.items() if names)
    if ratios := [_ratio(own) for own in timed.values() if own["torch_in_graph"]]:
        mean = statistics.geometric_mean(ratios)
        yield f"Geometric mean, over the {len(ratios)} that torch can replay from a CUDA graph: {mean:.2f}x eager torch"
