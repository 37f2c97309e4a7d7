"""Name drawings with the bundled classifier: a table of them through `tensorkiln batch`, and one through `serve`.

pip install ".[ray]" "tritonclient[http]"
python examples/ray_shapes.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tritonclient.http as triton

import shapes
import tensorkiln as tk

TENSORKILN = (sys.executable, "-m", "tensorkiln")


def name_a_table(engine: Path, images: np.ndarray, labels: np.ndarray) -> None:
    drawings, named = engine.with_name("drawings.parquet"), engine.with_name("named")
    pq.write_table(pa.table({"label": labels, "pixel_values": [image.ravel() for image in images]}), drawings)
    subprocess.run([*TENSORKILN, "batch", engine, "--input", drawings, "--output", named], check=True)
    rows = pq.read_table(named).to_pylist()
    print(f"batch named {sum(np.argmax(row['logits']) == row['label'] for row in rows)} of {len(rows)} rightly")


def name_one(engine: Path, image: np.ndarray) -> str:
    with subprocess.Popen([*TENSORKILN, "serve", engine, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            endpoint = server.stdout.readline().strip().partition("http://")[2] or sys.exit(1)
            tensor = triton.InferInput("pixel_values", [1, *image.shape], "FP32").set_data_from_numpy(image[None])
            with triton.InferenceServerClient(endpoint) as client:
                return shapes.LABELS[client.infer("shapes", [tensor]).as_numpy("logits").argmax()]
        finally:
            server.terminate()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shapes.engine")
        tk.build(shapes.MODEL_PATH, shapes={"pixel_values": [(size, 1, 32, 32) for size in (1, 32, 32)]}).save(path)
        name_a_table(path, *shapes.draw_batch(1000, random))
        print("serve named a star:", name_one(path, shapes.draw("star", random)))
