"""What it costs to build and load an engine, each in a new process. Further arguments go to `tensorkiln build`.

python benchmarks/build_cost.py resnet50.onnx --shape pixel_values=1x3x224x224 --device cpu
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = """
import atexit, resource
from tensorkiln.cli import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
main()
"""
LOAD = """
import json, sys, time
import tensorkiln as tk
times = []
for _ in range(2):
    started = time.perf_counter()
    engine = tk.load(sys.argv[1])
    times.append(time.perf_counter() - started)
print(json.dumps([times, engine.inspect()["memory"]]))
"""


def python(script: str, *arguments: str | Path) -> str:
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        engines = [Path(folder, f"{state}.engine") for state in ("cold", "warm")]
        for engine in engines:
            started = time.perf_counter()
            peak_kib = int(
                python(BUILD, "build", *sys.argv[1:], "-q", "-o", engine, "--cache-dir", Path(folder, "cache"))
            )
            seconds = time.perf_counter() - started
            print(f"{engine.stem} build {seconds:.1f} s, main process {peak_kib * 1024 / 1e9:.2f} GB", flush=True)
        if engines[0].read_bytes() != engines[1].read_bytes():
            raise SystemExit("the same cache gave two different engines")
        (first, again), memory = json.loads(python(LOAD, engines[0]))
    print(f"load {first:.2f} s with the device's start-up, {again:.2f} s without")
    arena, live = memory["arena_bytes"], memory["peak_live_bytes"]
    print(f"arena {arena / 1e6:.1f} MB, {arena / max(live, 1):.2f} times the peak of live tensors")


if __name__ == "__main__":
    main()
