"""Take models from torchvision, timm, transformers and diffusers through the compiler, with random weights.

By default it needs no GPU: it fuses each model and generates its code for sm_90 and sm_86, and flags what would be
wrong or slow. With --card or --cpu it builds engines and peers, several entries at a time, and then checks and times
the entries one by one. It runs on Linux, takes up where it stopped, and fails if a model crashes, is wrong
or has an index that may overflow.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import chart, report
from .catalogue import PEERS, TOLERANCES, Entry, Settings, select
from .visit import visit

_CORES = sorted(os.sched_getaffinity(0))
_CORES_IN_SHARES = 4
"""A job may use this many times its share of the cores, as it is often idle."""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], metavar="GLOB[:BATCH,...]", help="such as 'timm/*' or standard/bert:1,8")
    add("--card", dest="device", action="store_const", const="cuda", help="build, check and time on a GPU")
    add("--cpu", dest="device", action="store_const", const="cpu", help="the same in one job on the CPU, in FP32")
    add("--slice", type=int, nargs=2, default=(1, 1), metavar=("K", "N"), help="only every Nth entry, from the Kth")
    add("--jobs", type=int, default=min(max(len(_CORES) // 2, 1), 8), help="each needs up to 20 GB")
    add("--results", type=Path, default=Path("build/zoo/results.json"), help="each result is put here as it arrives")
    add("--merge", type=Path, nargs="+", default=[], metavar="FILE", help="first take the results of these files")
    add("--again", action="store_true", help="also take the entries that have a result")
    add("--list", action="store_true", help="print the entries and their results, and run nothing")
    add("--exports", type=Path, metavar="FOLDER", help="without a device, keep the exports here and use them again")
    add = parser.add_argument_group("on a device").add_argument
    add("--level", type=int, choices=range(6), help="the optimisation level, in place of each entry's own")
    add("--precisions", nargs="+", choices=TOLERANCES, help="in place of each entry's own")
    add("--peers", nargs="*", choices=PEERS, help="in place of each entry's own")
    add("--baseline", type=Path, metavar="FOLDER", help="also time the package tensorkiln that is in this folder")
    add("--replay", action="store_true", help="build from the baseline's tactic files, so that only the code differs")
    add("--builds-alone", action="store_true", help="build one engine at a time, so that no tuner is disturbed")
    add("--cold", action="store_true", help="give each build an empty cache; with --jobs 1, that measures build time")
    add("--rebuilds", type=int, default=0, metavar="N", help="tune each engine N times more, and compare the results")
    add("--profile", action="store_true", help="also time each kernel in place, on a GPU")
    add("--threads", type=int, help="on the CPU, use only this many cores")
    add("--chart", type=Path, metavar="SVG", help="also draw the speed-ups")
    return parser


def _chosen(options: argparse.Namespace) -> list[Entry]:
    """Raises ValueError for options that make no sense."""
    if min(options.jobs, *options.slice, 1 if options.threads is None else options.threads) < 1:
        raise ValueError("--jobs, --slice and --threads take positive numbers.")
    if options.device != "cpu" and (options.threads or "onnxruntime" in (options.peers or ())):
        raise ValueError("--threads and the peer onnxruntime need --cpu.")
    if options.baseline and not (options.device and (options.baseline / "tensorkiln/__init__.py").exists()):
        raise ValueError("--baseline needs --card or --cpu, and a folder with a package tensorkiln, such as src.")
    if options.replay and not options.baseline:
        raise ValueError("--replay needs --baseline.")

    def adjusted(entry: Entry) -> Entry:
        on_cpu = options.device == "cpu"
        names = options.peers if options.peers is not None else ["onnxruntime"] if on_cpu else entry.peers
        has_cudnn = options.device == "cuda" and "cuDNN fused" in entry.peers
        return dataclasses.replace(
            entry,
            half=entry.half and not on_cpu,
            level=entry.level if options.level is None else options.level,
            precisions=tuple(options.precisions or entry.precisions[: 1 if on_cpu else None]),
            peers=tuple(name for name in names if name != "cuDNN fused" or has_cudnn),
        )

    named = {entry.name: adjusted(entry) for pattern in options.names for entry in select(pattern)}
    return list(named.values())[options.slice[0] - 1 :: options.slice[1]]


def _visits(entries: Sequence[Entry], options: argparse.Namespace) -> Iterator[tuple[str, report.Result]]:
    """Each entry's name and result, as they finish."""
    jobs = 1 if options.device == "cpu" else max(min(options.jobs, len(entries)), 1)
    share, width = max(len(_CORES) // jobs, 1), max(_CORES_IN_SHARES * len(_CORES) // jobs, 1)
    share, width = min(share, options.threads or share), options.threads or width
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(jobs) as threads:
        os.environ |= _OFFLINE | dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(share))
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # Each process would compile torch or Triton anew.
            os.environ["PYTHONPYCACHEPREFIX"] = str(Path(scratch, "bytecode"))
        flags = {own.name: getattr(options, own.name) for own in dataclasses.fields(Settings)[1:]}
        settings, names = Settings(Path(scratch), **flags), {}
        for place, entry in enumerate(entries):
            cores = {_CORES[(place * share + core) % len(_CORES)] for core in range(width)}
            names[threads.submit(visit, entry, settings, cores)] = entry.name
        try:
            yield from ((names[done], done.result()) for done in concurrent.futures.as_completed(names))
        finally:
            threads.shutdown(cancel_futures=True)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    options.baseline = options.baseline and options.baseline.resolve()
    tiers: dict[str, dict[str, report.Result]] = {"plans": {}, "cuda": {}, "cpu": {}}
    try:
        chosen = _chosen(options)
        for path in [options.results] * options.results.exists() + options.merge:
            stored = json.loads(path.read_text())
            tiers = {tier: own | stored.get(tier, {}) for tier, own in tiers.items()}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    results, started = tiers[options.device or "plans"], time.monotonic()
    if options.list:
        print(*(f"{own.name} ({own.form}): {report.line(results.get(own.name, {}))}" for own in chosen), sep="\n")
    waiting = [own for own in chosen if not options.list and (options.again or own.name not in results)]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name, result in _visits(waiting, options):
        results[name] = result
        (partial := options.results.with_suffix(".partial")).write_text(json.dumps(tiers, indent=1))
        partial.replace(options.results)
        print(f"{time.monotonic() - started:4.0f} s  {name}: {report.line(result)}", flush=True)
    results = {own.name: results[own.name] for own in chosen if own.name in results}
    print(report.markdown(results))
    if options.chart:
        options.chart.write_text(chart.svg(results))
    sys.exit(any(any(report.faults(result)) for result in results.values()))


if __name__ == "__main__":
    main()
