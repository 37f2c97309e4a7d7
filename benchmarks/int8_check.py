"""What measuring the error, and lifting layers where need be, adds to an INT8 build.

    python benchmarks/int8_check.py {resnet50,lite0,vit,mnist-8,minilm}.onnx --photos PHOTOS --digits mnist.npz

The data are those of int8_accuracy.py. Each build has default options and an empty cache of code and timings. Times
are the processor's, with the compiler's workers, and the median of the runs.
"""

import argparse
import math
import os
import statistics
import tempfile
from pathlib import Path

import tensorkiln as tk
from int8_accuracy import TRIALS, Trial


def build_s(path: Path, trial: Trial, device: str, max_error: float | None) -> float:
    settings = {"shapes": trial.shapes, "calibration": trial.calibration, "max_error": max_error}
    with tempfile.TemporaryDirectory() as folder:
        before = os.times()
        tk.build(path, device=device, precision="int8", cache_dir=folder, **settings)
        return sum(os.times()[:4]) - sum(before[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--digits", type=Path, required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    if unknown := [path.name for path in options.models if path.stem not in TRIALS]:
        parser.error(f"{', '.join(unknown)} must be named as one of {', '.join(TRIALS)}")
    for path in options.models:
        trial = TRIALS[path.stem](options)
        runs = [[build_s(path, trial, options.device, most) for most in (math.inf, None)] for _ in range(options.runs)]
        without, checked = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{path.stem:<10}{without:6.1f} s without, {checked:6.1f} s with: {checked / without - 1:+.0%}", flush=True
        )


if __name__ == "__main__":
    main()
