"""Build engines for the calls in torch's OpInfo database. It fails if one differs from eager, or crashes."""

import argparse
import collections
import gc
import os
import re

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import torch

from tensorkiln.tuning import tuner
from tests.opinfo import cases
from tests.opinfo.cases import Outcome
from tests.support.compilers import LastingWorkers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names of the operators to run")
    parser.add_argument("--samples", default="float32=6,int64=2,bool=1", help="the most calls of each, by type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="also say why calls are refused")
    options = parser.parse_args()
    tuner.Pool = LastingWorkers(1).stand_in
    torch.set_num_threads(1)
    gc.freeze()
    samples = {getattr(torch, name): int(most) for name, most in re.findall(r"(\w+)=(\d+)", options.samples)}
    counts = collections.Counter()
    for name in filter(re.compile(options.only).search, cases.OPERATORS):
        chosen = [case for dtype, most in samples.items() for case in cases.cases_of(name, dtype, most, options.seed)]
        for case, (outcome, detail) in cases.judge(chosen).items():
            counts[outcome] += 1
            if outcome in (Outcome.WRONG, Outcome.CRASHED) or (options.verbose and outcome is Outcome.REFUSED):
                print(f"{outcome.name} {case}: {detail}", flush=True)
    print(f"Of {counts.total()} calls, " + ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome))
    raise SystemExit(1 if counts[Outcome.WRONG] or counts[Outcome.CRASHED] else 0)


if __name__ == "__main__":
    main()
