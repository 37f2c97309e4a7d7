"""An operator of your own, as a Python function that the engine calls as it runs.

python examples/custom_plugin.py
tensorkiln run model.engine --input in.npz --plugins examples/custom_plugin.py
"""

from typing import Any

import numpy as np

import tensorkiln as tk

MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
main (float[rows, length] x) => (float[rows, shorter] y) {
    sizes = Abs(x)
    y = com.example.MedianFilter <width = 3> (sizes)
}
"""


def filtered_shape(x: Any, *, width: int) -> list[tuple[str, tuple[Any, ...]]]:
    return [(x.dtype, (*x.shape[:-1], x.shape[-1] - width + 1))]


@tk.register_plugin("com.example::MedianFilter", shapes=filtered_shape)
def median_filter(x: np.ndarray, *, width: int) -> np.ndarray:
    return np.median(np.lib.stride_tricks.sliding_window_view(x, width, axis=-1), axis=-1)


if __name__ == "__main__":
    import onnx.parser

    engine = tk.build(onnx.parser.parse_model(MODEL), shapes={"x": [(1, 3), (1, 100), (8, 1000)]})
    print("y:", engine.run({"x": np.array([[1, -9, 2, 3, -4]], np.float32)})["y"])
