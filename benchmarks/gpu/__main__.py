"""Time engines on a GPU against their peers, and print the tables. It runs on Linux.

Needs torch, torchvision and transformers, and ultralytics for yolov8s. The weights are random. Engines get each model's
own inputs: FP32 images with their channels first, and BERT's mask. Peers get FP16 images with their channels last, and
no mask. A floor is the sum of an engine's kernels' floors, at the peak rates of a common card of its generation.
"""

import argparse
import dataclasses
import functools
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import chart, results, tables
from .catalogue import PARTS, PEERS, TOLERANCES, Case, Settings, cases_of
from .entry import measure
from .jobs import Failure, Scheduler

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "True", "YOLO_AUTOINSTALL": "False"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<12}{part.title}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART[:BATCH,...]", help="in the order that they start; the default is all")
    add("--results", type=Path, default=Path("build/gpu.json"), help="each result is put in this file as it arrives")
    add("--merge", type=Path, nargs="+", default=[], metavar="FILE", help="first take the cases of these files")
    add("--missing", action="store_true", help="leave out the cases that the results hold in full")
    add("--report", action="store_true", help="measure nothing")
    add("--chart", type=Path, metavar="SVG", help="also draw the ratios")
    add("--jobs", type=int, default=1, help="how many cases prepare at once; try two for every three cores")
    add("--minutes", type=float, help="stop after this long")
    add("--peers", nargs="*", choices=PEERS, help="in place of each model's own")
    add("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    add("--level", type=int, choices=range(6), help="the engines' optimisation level, in place of each model's own")
    add("--profile", action="store_true", help="also time each kernel in place")
    return parser


def _measure(cases: list[Case], known: results.Results, options: argparse.Namespace) -> bool:
    """Whether every case ran to its end, with right values."""
    cores, places = len(os.sched_getaffinity(0)), min(options.jobs, len(cases))
    workers = min(max(4 * cores // places, 2), cores) if len(cases) > 1 else None
    settings = Settings(options.peers, options.precisions, options.level, options.profile, workers)
    if options.missing:
        cases = [case for case in cases if not results.is_complete(known, case, settings)]
    # Compiling takes most of the time. Earlier cases get more of the cores, so few are half done when the time is up.
    ranked = (dataclasses.replace(settings, niceness=4 + 16 * place // len(cases)) for place in range(len(cases)))
    works = {str(case): functools.partial(measure, case, own) for case, own in zip(cases, ranked, strict=True)}
    scheduler = Scheduler(works, options.jobs)
    started, fresh, told, is_sound = time.monotonic(), {}, {}, True
    for name, result in scheduler.run(options.minutes and options.minutes * 60):
        if isinstance(result, Failure):
            news = troubles = [f"failed: {result.reason}"]
        else:
            known[name] = fresh[name] = result
            results.write(known, options.results)
            troubles = list(results.problems(result))
            news = [*map(_summary, results.rows({name: result})), *troubles] or ["measured"]
        is_sound &= not troubles
        if told.get(name) != news:
            print(f"{time.monotonic() - started:4.0f} s  {name:<16}{'; '.join(news)}", file=sys.stderr, flush=True)
        told[name] = news
    held = "The tuners held the card for {card:.0f} s, and the timings the machine for {machine:.0f} s."
    print(held.format(**scheduler.held_s), file=sys.stderr)
    if unfinished := [str(case) for case in cases if not results.is_complete(fresh, case, settings)]:
        print(f"Not complete, which --missing takes up: {' '.join(unfinished)}", file=sys.stderr)
    return is_sound and not unfinished


def _summary(row: results.Row) -> str:
    against = f", {row.ratio:.2f}x {row.peer}" if row.ratio else ""
    return f"{row.precision} {row.ours['ms']:.3f} ms{against}"


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    try:
        cases = list(dict.fromkeys(case for text in options.parts or PARTS for case in cases_of(text)))
    except ValueError as error:
        parser.error(str(error))
    known: results.Results = {}
    reads_own = options.results.exists() or (options.report and not options.merge)
    for path in [options.results] * reads_own + options.merge:
        try:
            known |= results.read(path)
        except (OSError, ValueError) as error:
            parser.error(f"Can't read {path}: {error}.")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results.write(known, options.results)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # torch would keep its cache among the temporary files.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(tempfile.gettempdir(), f"inductor-{os.getuid()}")))
        os.environ |= _OFFLINE | {"TMPDIR": scratch}
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # Each case and worker would compile torch or Triton anew.
            os.environ["PYTHONPYCACHEPREFIX"] = str(Path(scratch, "bytecode"))
        is_sound = options.report or _measure(cases, known, options)
    print(tables.markdown(known))
    if options.chart:
        options.chart.write_text(chart.svg(known))
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
