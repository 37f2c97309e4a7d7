"""A model in FP32 on the CPU, against onnxruntime with all its optimisations and the same number of threads.

python benchmarks/cpu.py resnet50.onnx --shape 1x3x224x224 --threads 1 2
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import tensorkiln as tk
from tensorkiln.runtime.cpu import processor_name

TOLERANCE = 1e-4
ROUNDS, RUNS_A_ROUND = 8, 8
# onnxruntime's idle threads spin for a while, and must not take cores from the next contestant.
SETTLING_S = 0.3


def median_ms(runners: dict[str, Callable[[], np.ndarray]]) -> dict[str, float]:
    """Whole calls, from NumPy to NumPy. The contestants take turns."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(SETTLING_S)
            run()
            for _ in range(RUNS_A_ROUND):
                started = time.perf_counter()
                run()
                times[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.median(samples) for name, samples in times.items()}


def compare(model: Path, engine_path: Path, inputs: dict[str, np.ndarray], threads: int) -> None:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    engine = tk.load(engine_path, threads=threads)
    runners = {
        "tensorkiln": lambda: next(iter(engine.run(inputs).values())),
        "onnxruntime": lambda: session.run(None, inputs)[0],
    }
    got, wanted = (run() for run in runners.values())
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    if not error <= TOLERANCE:
        raise SystemExit(f"the outputs differ, by a relative error of {error:.1e}")
    ours, theirs = median_ms(runners).values()
    print(f"threads {threads}: {ours:.2f} ms, onnxruntime {theirs:.2f} ms, {theirs / ours:.2f}x, error {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX model with one float32 input")
    parser.add_argument("--shape", default="1x3x224x224")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    shape = tuple(map(int, options.shape.split("x")))
    name = onnxruntime.InferenceSession(options.model, providers=["CPUExecutionProvider"]).get_inputs()[0].name
    engine = tk.build(options.model, device="cpu", shapes={name: shape})
    print(f"{options.model.name} on {processor_name()}, {engine.device}, onnxruntime {onnxruntime.__version__}")
    inputs = {name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        engine.save(Path(folder, "model.engine"))
        for threads in options.threads:
            compare(options.model, Path(folder, "model.engine"), inputs, threads)


if __name__ == "__main__":
    main()
