"""Results as Markdown."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .catalogue import MODELS, PEERS, PUBLISHED_IMAGES_A_SECOND, TARGET_HOST_US, TARGET_IMAGES_A_SECOND
from .results import Results, Row, by_batch, problems, rows

_MOST_BUILD_S = {"tuned": 60, "level 0": 10}
_MOST_UNTUNED, _MOST_RANGE = 1.25, 1.15
_LARGE_BATCH = 128


def _table(heads: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    body = ["| " + " | ".join(map(str, line)) + " |" for line in lines]
    return "\n".join(["| " + " | ".join(heads) + " |", "|---" * len(heads) + "|", *body]) if body else ""


def _ms(value: float) -> str:
    return f"{value:.3f} ms" if value < 1 else f"{value:.2f} ms" if value < 10 else f"{value:.1f} ms"


def _time(figures: Mapping[str, Any] | None, key: str = "ms") -> str:
    return "not run" if figures is None else _ms(figures[key]) if figures["is_right"] else "**wrong**"


def _aim(target: str, is_met: bool) -> str:
    return f"{target}, met" if is_met else f"{target}, **missed**"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x, slower**"


def _speed(results: Results) -> str:
    def line(row: Row) -> list[object]:
        peer = results[f"{row.model}:{row.batch}"]["peers"].get(row.peer)
        return [
            *(row.title, row.batch, _time(row.ours), _ms(row.ours["floor_ms"])),
            f"{_time(peer)}, {row.peer}" if peer else "none",
            _ratio(row.ratio) if row.ratio else "",
            _aim(f"{row.target:g}x", row.ratio >= row.target) if row.ratio and row.target else "",
            f"{row.ours['error']:.0e}",
        ]

    heads = ("Model", "Batch", "tensorkiln", "Floor", "Fastest FP16 peer", "Ratio", "Target", "Error")
    return _table(heads, map(line, rows(results)))


def _peers(results: Results) -> str:
    def cell(result: Mapping[str, Any], name: str) -> str:
        return "failed" if name in result["failures"] else _time(result["peers"].get(name))

    lines = (
        [part.title, batch, *(cell(result, name) for name in PEERS)]
        for model, part in MODELS.items()
        for batch, result in by_batch(results, model)
        if result["peers"]
    )
    return _table(("Model", "Batch", *PEERS), lines)


def _throughput(results: Results) -> str:
    def line(batch: int, own: Mapping[str, Any]) -> list[object]:
        rate = batch / own["ms"] * 1000 * own["is_right"]
        aim = _aim(f"{TARGET_IMAGES_A_SECOND:,}", rate >= TARGET_IMAGES_A_SECOND)
        return [batch, _time(own), _ms(own["floor_ms"]), f"{rate:,.0f}", aim, f"{PUBLISHED_IMAGES_A_SECOND:,}"]

    heads = ("Batch", "Time", "Floor", "Images a second", "Target", "TensorRT on an H100, published and not measured")
    own = (row for row in rows(results) if (row.model, row.precision) == ("resnet50", "int8"))
    return _table(heads, (line(row.batch, row.ours) for row in own if row.batch >= _LARGE_BATCH))


def _range(results: Results) -> str:
    def line(batch: str, fixed: Mapping[str, Any], wide: Mapping[str, Any]) -> list[object]:
        ratio = wide["ms"] / fixed["ms"]
        aim = _aim(f"at most {_MOST_RANGE}", ratio <= _MOST_RANGE)
        return [batch, _time(fixed), _ms(fixed["floor_ms"]), _time(wide), f"{ratio:.2f}", aim]

    batches = results.get("range", {}).get("batches", {})
    heads = ("Batch", "Fixed engine", "Floor", "Engine for 1:8:128", "Time over the fixed one's", "Target")
    return _table(heads, (line(batch, own["fixed"], own["range"]) for batch, own in batches.items()))


def _lengths(results: Results) -> str:
    if (result := results.get("lengths")) is None:
        return ""
    ours, peers = result["ours"]["fp16"], result["peers"]

    def line(title: str, key: str) -> list[object]:
        fastest = min((own[key] for own in peers.values() if own["is_right"]), default=None)
        ratio = _ratio(fastest / ours[key]) if fastest and ours["is_right"] else ""
        return [title, _time(ours, key), *(_time(own, key) for own in peers.values()), ratio]

    heads = (f"Of {result['calls']} calls", "tensorkiln", *peers, "Ratio")
    return _table(heads, [line("Median", "median_ms"), line("99th percentile", "p99_ms")])


def _host(results: Results) -> str:
    lines = (
        [name, f"{us:.1f} us", "" if "address" in name else _aim(f"{TARGET_HOST_US} us", us <= TARGET_HOST_US)]
        for name, us in results.get("calls", {}).get("host_us", {}).items()
    )
    return _table(("Call", "Host time", "Target"), lines)


def _whole_calls(results: Results) -> str:
    columns = {
        "card_ms": "On the card",
        "tensors_ms": "`run` with GPU tensors",
        "numpy_ms": "`run` with NumPy arrays",
        "pageable_ms": "The same without pinning",
    }
    batches = results.get("calls", {}).get("batches", {})
    lines = ([batch, *(_time(own, key) for key in columns)] for batch, own in batches.items())
    return _table(("Batch", *columns.values()), lines)


def _builds(results: Results) -> str:
    def lines() -> Iterator[list[object]]:
        for batch, result in by_batch(results, "build"):
            for name, most_s in _MOST_BUILD_S.items():
                own = result["ours"][name]
                ratio = own["ms"] / result["ours"]["tuned"]["ms"]
                yield [
                    *(batch, name, f"{own['build_s']:.1f} s", _aim(f"{most_s} s", own["build_s"] <= most_s)),
                    *(_time(own), _ms(own["floor_ms"]), f"{ratio:.2f}"),
                    "" if name == "tuned" else _aim(f"at most {_MOST_UNTUNED}", ratio <= _MOST_UNTUNED),
                ]

    heads = ("Batch", "Engine", "Cold build", "Target", "Time", "Floor", "Over the tuned one's", "Target")
    return _table(heads, lines())


def kernel_table(kernels: Sequence[Mapping[str, Any]]) -> str:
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
    return _table(heads, sorted(lines, key=lambda line: -line[-1]))


def _profiles(results: Results) -> Iterator[tuple[str, str]]:
    for case, result in results.items():
        for name, own in (result.get("ours", {}) | result.get("peers", {})).items():
            yield f"Kernels of {case}, {name}", kernel_table(own.get("kernels", ()))
            yield f"Busiest kernels of {case}, {name}", _table(("Kernel", "us"), own.get("busiest", ()))


def _machines(results: Results) -> str:
    cases = collections.defaultdict(list)
    for name, result in results.items():
        level = "" if result["level"] is None else f", optimisation level {result['level']}"
        cases["{card}, {cores} cores, torch {torch}, cuDNN {cudnn}".format(**result["machine"]) + level].append(name)
    return "\n".join(f"- {machine}" + f": {', '.join(own)}" * (len(cases) > 1) for machine, own in cases.items())


def markdown(results: Results) -> str:
    sections = {
        "Machine": _machines(results),
        "Against the fastest peer": _speed(results),
        "Every peer": _peers(results),
        "ResNet-50 INT8 at a large batch": _throughput(results),
        "One ResNet-50 engine for a range of batches": _range(results),
        "BERT-base over batches of 1 to 32 and lengths of 8 to 512": _lengths(results),
        "Host time for ResNet-50": _host(results),
        "Whole calls of ResNet-50": _whole_calls(results),
        "Building ResNet-50": _builds(results),
        **dict(_profiles(results)),
        "Problems": "\n".join(f"- {case}: {text}" for case, own in results.items() for text in problems(own)),
    }
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in sections.items() if text)
