"""Run all of ONNX's node conformance cases, and write the table of operators. It fails on a wrong value or a crash."""

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
import os
import re
import textwrap
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import onnx

from tensorkiln.frontends.onnx import composites, registry
from tensorkiln.runtime.cpu import usable_cores
from tests.conformance import cases
from tests.conformance.cases import Outcome

MARK = "<!-- `make conformance` writes what follows. -->\n\n"


def support(op_type):
    if op_type in registry.op_types():
        return "yes"
    return "by its function" if composites.is_composite(onnx.defs.get_schema(op_type)) else "no"


def paragraph(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False) + "\n\n"


def document(outcomes):
    plain = {name: outcome for name, outcome in outcomes.items() if cases.is_plain(cases.all_cases()[name])}
    counts = collections.Counter(outcome for outcome, _ in plain.values())
    others = collections.Counter(outcome for name, (outcome, _) in outcomes.items() if name not in plain)
    text = paragraph(
        f"Of the {len(plain):,} plain numeric node cases of onnx {onnx.__version__}, {counts[Outcome.PASSED]:,} pass "
        f"and {counts[Outcome.REFUSED]} are refused. In {counts[Outcome.ROUNDED_APART]}, the result matches ONNX's "
        "reference in float64, but not the case's values, which have rounding errors of their own. Of the "
        f"{others.total()} other cases, {others[Outcome.PASSED]} pass and {others[Outcome.REFUSED]} are refused; "
        "those with random numbers are only held to their type and shape."
    )
    by_operator = collections.defaultdict(list)
    for name, (outcome, _) in plain.items():
        by_operator[cases.operator_of(name)].append(outcome is Outcome.PASSED)
    op_types = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    text += "| Operator | Supported | Plain cases passed |\n|---|---|---|\n"
    for op_type in op_types:
        own = by_operator[op_type]
        text += f"| {op_type} | {support(op_type)} | {f'{sum(own)} of {len(own)}' if own else 'it has none'} |\n"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="CPU", help="CPU, CUDA or CUDA:N")
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to run")
    parser.add_argument("--docs", type=Path, help="the page to write the table into")
    options = parser.parse_args()
    chosen = {name: case for name, case in cases.all_cases().items() if re.search(options.only, name)}
    spawning = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(min(usable_cores(), 12), spawning, cases.start_worker) as workers:
        judge = functools.partial(cases.judge, device=options.device, optimization_level=0)
        outcomes = dict(zip(chosen, workers.map(judge, chosen.values(), chunksize=8), strict=True))
    failed = {name: result for name, result in outcomes.items() if result[0] in (Outcome.WRONG, Outcome.CRASHED)}
    for name, (outcome, detail) in outcomes.items():
        if outcome not in (Outcome.PASSED, Outcome.REFUSED):
            print(f"{name}: {outcome.value}: {detail}")
    for is_plain, title in ((True, "Plain"), (False, "Other")):
        counts = collections.Counter(
            outcomes[name][0].value for name in chosen if cases.is_plain(chosen[name]) == is_plain
        )
        print(f"{title} cases: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    if options.docs and not failed and not options.only:
        options.docs.write_text(options.docs.read_text().partition(MARK)[0] + MARK + document(outcomes))
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
