"""Check many random graphs and damaged files. The input that fails is kept in build/fuzz."""

import argparse
import collections
import logging
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock

os.environ |= {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}

import onnx

from tensorkiln.runtime.cpu import usable_cores
from tensorkiln.tuning import tuner
from tests.fuzz import checking
from tests.fuzz.readers import READERS
from tests.support.compilers import LastingWorkers

_KEPT = Path("build/fuzz")


def check_graphs(part, options, folder):
    passed, large = collections.Counter(), part == "large"

    def check(sample, target):
        onnx.save(sample.model, folder / "model.onnx")  # First, in case the process dies.
        checking.check(sample, target, tuned=options.tuned)
        passed[sample.precision] += 1
        if passed.total() % 100 == 0:
            print(f"{passed.total()} passed", flush=True)

    count, shrink = options.large_graphs if large else options.graphs, not options.no_shrink
    checking.fuzz(options.device, count, options.seed, shrink=shrink, large=large, check=check)
    print(f"{part}: all {passed.total()} passed, {dict(passed)}", flush=True)


def check_files(name, options, folder):
    refused = READERS[name](options.files, random.Random(options.seed), folder)
    print(f"{name}: all {options.files} passed, {refused} by being refused", flush=True)


def main():
    parts = ["graphs", "large", *READERS]
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", default="cpu", help="for the graphs")
    parser.add_argument("--graphs", type=int, default=5000)
    parser.add_argument("--large-graphs", type=int, default=100, help="of tensors with millions of elements")
    parser.add_argument("--tuned", action="store_true", help="have the tuner judge and pick the tactics")
    parser.add_argument("--files", type=int, default=10_000, help="for each reader")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--no-shrink", action="store_true", help="stop at the first graph that fails")
    options = parser.parse_args()
    print(f"Seed {options.seed}", flush=True)
    logging.getLogger("tensorkiln").setLevel(logging.ERROR)
    pool = LastingWorkers(usable_cores())
    with tempfile.TemporaryDirectory() as cache, mock.patch.object(tuner, "Pool", pool.stand_in):
        os.environ["TENSORKILN_CACHE_DIR"] = cache
        try:
            for part in options.only:
                (folder := _KEPT.resolve() / f"{part}-{options.seed}").mkdir(parents=True, exist_ok=True)
                (check_files if part in READERS else check_graphs)(part, options, folder)
                shutil.rmtree(folder)
        finally:
            pool.close()


if __name__ == "__main__":
    main()
