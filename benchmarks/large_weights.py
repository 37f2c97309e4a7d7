"""The peak memory of building and saving a model with 800 million weights, over their size.

python benchmarks/large_weights.py FOLDER --device cpu --precision fp32
"""

import argparse
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import tensorkiln as tk
from tensorkiln.dtypes import DType

WEIGHTS = 12 * 8192**2


def write_model(path: Path, data: np.ndarray, layers: int, dtype: np.dtype) -> np.ndarray:
    """Returns the right answer for `data`."""
    rng, nodes, tensors, width = np.random.default_rng(0), [], [], data.shape[1]
    element = helper.np_dtype_to_tensor_dtype(dtype)
    with path.with_suffix(".data").open("wb") as file:
        for layer in range(layers):
            weights = ((rng.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5).astype(dtype, copy=False)
            tensor = onnx.TensorProto(name=f"w{layer}", data_type=element, dims=weights.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=Path(file.name).name)
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights.view(np.uint8).tofile(file)
            tensors.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"x{layer + 1}"]))
            data = data @ weights.astype(np.float32, copy=False)
    ends = ([helper.make_tensor_value_info(f"x{at}", element, data.shape)] for at in (0, layers))
    onnx.save(helper.make_model(helper.make_graph(nodes, "large", *ends, tensors)), path)
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=12, help="how many matrices share the weights")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    options, flags = parser.parse_known_args()
    layers, width = options.layers, math.isqrt(WEIGHTS // options.layers)
    model, engine = options.folder / "large.onnx", options.folder / "large.engine"
    data = np.random.default_rng(1).standard_normal((4, width), np.float32)
    dtype = DType(options.dtype).numpy
    # A process starts with its parent's peak, so this one must stay small until the build has started.
    with ProcessPoolExecutor(1) as writer:
        wanted = writer.submit(write_model, model, data, layers, dtype).result()
    start_s = time.perf_counter()
    build = subprocess.Popen([sys.executable, "-m", "tensorkiln", "build", model, "-o", engine, "-q", *flags])
    _, status, usage = os.wait4(build.pid, 0)
    if status:
        sys.exit("The build failed.")
    peak, weights = usage.ru_maxrss * 1024, layers * width**2 * dtype.itemsize
    print(f"{weights / 1e9:.1f} GB of weights, {peak / 1e9:.2f} GB at the peak, {peak / weights:.2f}x", end=", ")
    print(f"{time.perf_counter() - start_s:.0f} s", flush=True)
    (got,) = tk.load(engine).run({"x0": data.astype(dtype)}).values()
    print(f"error {np.linalg.norm(got.astype(np.float32) - wanted) / np.linalg.norm(wanted):.0e}")


if __name__ == "__main__":
    main()
