"""The peak memory of building and saving a model with 3 GB of weights, over their size.

python benchmarks/large_weights.py FOLDER --device cpu --precision fp32
"""

import argparse
import math
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import tensorkiln as tk

WEIGHTS = 12 * 8192**2


def write_model(path: Path, data: np.ndarray, layers: int) -> np.ndarray:
    """Returns the right answer for `data`."""
    rng, nodes, tensors, width = np.random.default_rng(0), [], [], data.shape[1]
    with path.with_suffix(".data").open("wb") as file:
        for layer in range(layers):
            weights = (rng.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5
            tensor = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=weights.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=Path(file.name).name)
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights.tofile(file)
            tensors.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"x{layer + 1}"]))
            data = data @ weights
    ends = ([helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, data.shape)] for at in (0, layers))
    onnx.save(helper.make_model(helper.make_graph(nodes, "large", *ends, tensors)), path)
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=12, help="how many matrices share the weights")
    options, flags = parser.parse_known_args()
    layers, width = options.layers, math.isqrt(WEIGHTS // options.layers)
    model, engine = options.folder / "large.onnx", options.folder / "large.engine"
    data = np.random.default_rng(1).standard_normal((4, width), np.float32)
    wanted = write_model(model, data, layers)
    subprocess.run([sys.executable, "-m", "tensorkiln", "build", model, "-o", engine, "-q", *flags], check=True)
    peak, weights = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, layers * width**2 * 4
    (got,) = tk.load(engine).run({"x0": data}).values()
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    print(
        f"{weights / 1e9:.1f} GB of weights, {peak / 1e9:.1f} GB at the peak, {peak / weights:.2f}x, error {error:.0e}"
    )


if __name__ == "__main__":
    main()
