"""The results file: JSON, with each case's latest result under a name such as "bert:8"."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .catalogue import MODELS, Case, Settings

Results = dict[str, dict[str, Any]]


def read(path: Path) -> Results:
    """Raises OSError or ValueError."""
    results = json.loads(path.read_text())
    if not isinstance(results, dict) or not all(isinstance(own, dict) and "machine" in own for own in results.values()):
        raise ValueError("it holds no results of this benchmark")
    return results


def write(results: Results, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def is_complete(results: Results, case: Case, settings: Settings) -> bool:
    if (result := results.get(str(case))) is None:
        return False
    if case.part == "calls":
        return "128" in result["batches"]
    wanted = {*settings.peers_of(case.part), *settings.precisions_of(case.part)}
    return case.part not in MODELS or wanted <= {*result["ours"], *result["peers"]}


def problems(result: Mapping[str, Any], within: str = "") -> Iterator[str]:
    """The contestants that failed or gave wrong values, and a card that was held back."""
    if (machine := result.get("machine", {})).get("limit_w", 0) < machine.get("default_limit_w", 0):
        yield "the card was limited to {limit_w:.0f} W, of its usual {default_limit_w:.0f} W".format(**machine)
    if result.get("is_right") is False:
        yield f"{within.strip()} is wrong, with an error of {result['error']:.0e}"
    yield from (f"{name} failed: {' '.join(reason.split())}" for name, reason in result.get("failures", {}).items())
    for name, inner in result.items():
        if isinstance(inner, dict):
            yield from problems(inner, within if name in ("ours", "peers", "batches") else f"{within} {name}")


def by_batch(results: Results, part: str) -> list[tuple[int, dict[str, Any]]]:
    named = ((name.partition(":"), result) for name, result in results.items())
    return sorted((int(batch), result) for (own, _, batch), result in named if own == part)


@dataclass(frozen=True)
class Row:
    """One of our engines, and the fastest peer that was right in the same run."""

    model: str
    precision: str
    batch: int
    ours: Mapping[str, Any]
    peer: str | None
    ratio: float | None
    """None if either has no right result."""
    target: float | None

    @property
    def title(self) -> str:
        return f"{MODELS[self.model].title} {self.precision.upper()}"


def rows(results: Results) -> Iterator[Row]:
    for model, part in MODELS.items():
        for precision, targets in part.targets.items():
            for batch, result in by_batch(results, model):
                if ours := result["ours"].get(precision):
                    right = {name: own["ms"] for name, own in result["peers"].items() if own["is_right"]}
                    peer = min(right, key=right.get, default=None)
                    ratio = right[peer] / ours["ms"] if peer and ours["is_right"] else None
                    target = dict(zip(part.batches, targets, strict=True)).get(batch)
                    yield Row(model, precision, batch, ours, peer, ratio, target)


def cards(results: Results) -> str:
    return " and ".join(dict.fromkeys(result["machine"]["card"] for result in results.values()))
