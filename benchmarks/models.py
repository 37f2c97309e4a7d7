"""Real models against onnxruntime at several shapes; on the CPU, also their speed in FP32 with as many threads.

    python benchmarks/models.py FOLDER/*.onnx --threads 1 2 --openvino
    python benchmarks/models.py FOLDER/*.onnx --device cuda --precision fp16

Each file must have one of the names in `catalogue.py`.
"""

import argparse
import functools
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import tensorkiln as tk
from catalogue import MODELS, Run, Tensors
from tensorkiln.runtime.cpu import processor_name

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
ROUNDS, ROUND_S = 5, 0.3
# onnxruntime's idle threads spin for a while, and must not take cores from the next contestant.
SETTLING_S = 0.2


def median_ms(runners: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Whole calls, from NumPy to NumPy. The contestants take turns."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(SETTLING_S)
            run()
            end = time.perf_counter() + ROUND_S
            while (started := time.perf_counter()) < end:
                run()
                times[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.median(samples) for name, samples in times.items()}


def peer(path: Path, threads: int) -> Run:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def openvino_peer(path: Path, threads: int, inputs: Tensors) -> Run:
    """Compiled for these inputs' shapes. Left alone, it would compute in BF16 where the processor can."""
    sys.modules["openvino_telemetry"] = None
    import openvino

    model = openvino.Core().read_model(path)
    model.reshape({name: array.shape for name, array in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()
    return lambda given: {port.any_name: array for port, array in request.infer(given, share_inputs=True).items()}


def worst_error(got: Tensors, wanted: Tensors) -> float:
    if any(got[name].shape != array.shape for name, array in wanted.items()):
        return math.inf
    errors = [np.linalg.norm(got[name] - array) / max(np.linalg.norm(array), 1e-30) for name, array in wanted.items()]
    return float(np.max(errors))


def report(path: Path, options: argparse.Namespace) -> bool:
    model, started = MODELS[path.stem], time.perf_counter()
    settings = {"device": options.device, "precision": options.precision, "optimization_level": options.level}
    engine = tk.build(path, shapes=model.shapes, bounds=model.bounds, tf32=False, **settings)
    line = f"{path.stem:<32}{engine.device:<10}built in {time.perf_counter() - started:5.1f} s"
    right, feeds = peer(path, 0), list(model.feeds(engine.run))
    error = np.max([worst_error(engine.run(inputs), right(inputs)) for inputs in feeds])
    passed = bool(error <= TOLERANCES[options.precision])
    print(f"{line}, worst error of {len(feeds)} runs {error:.1e}{'' if passed else ', OVER THE TOLERANCE'}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for threads in options.threads if passed and engine.device.startswith("cpu") else ():
            engine.save(Path(folder, "model.engine"))
            inputs, ours = feeds[model.timed], tk.load(Path(folder, "model.engine"), threads=threads).run
            runs = {"tensorkiln": ours, "onnxruntime": peer(path, threads)}
            if options.openvino:
                runs["OpenVINO"] = openvino_peer(path, threads, inputs)
                passed &= worst_error(runs["OpenVINO"](inputs), right(inputs)) <= TOLERANCES["fp32"]
            times = median_ms({name: functools.partial(run, inputs) for name, run in runs.items()})
            listed = ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items())
            own_ms = times.pop("tensorkiln")
            print(f"    threads {threads}: {listed}, {min(times.values()) / own_ms:.2f}x", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    parser.add_argument("--level", type=int, default=3, help="the optimisation level")
    parser.add_argument("--threads", type=int, nargs="*", default=[1], help="give none to skip the timing")
    parser.add_argument("--openvino", action="store_true", help="time OpenVINO too, and compare with the faster")
    options = parser.parse_args()
    if unknown := [path.name for path in options.models if path.stem not in MODELS]:
        parser.error(f"{', '.join(unknown)} must be named as one of {', '.join(MODELS)}")
    print(f"{processor_name()}, onnxruntime {onnxruntime.__version__}")
    results = [report(path, options) for path in options.models]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
