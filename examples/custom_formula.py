"""An operator of your own, as a formula. It is fused like any other, and the engine runs without this file.

python examples/custom_formula.py
tensorkiln build model.onnx --plugins examples/custom_formula.py
"""

import numpy as np
import onnx.parser

import tensorkiln as tk
from tensorkiln import ops

MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
main (float[1, 2] x) => (float[1, 2] y) <float[2, 2] weights = {1, 2, 3, 4}> {
    product = MatMul(x, weights)
    y = com.example.Snake <alpha = 0.5> (product)
}
"""


@tk.register_op("com.example::Snake")
def snake(x: ops.Tensor, *, alpha: float = 1.0) -> ops.Tensor:
    """The periodic activation of neural vocoders."""
    return x + ops.node("Sin", alpha * x) ** 2 / alpha


if __name__ == "__main__":
    engine = tk.build(onnx.parser.parse_model(MODEL))
    print("kernels:", [kernel["layers"] for kernel in engine.inspect()["kernels"]])
    print("y:", engine.run({"x": np.ones((1, 2), np.float32)})["y"].round(2))
