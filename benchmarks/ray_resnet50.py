"""`tensorkiln batch` and `serve` against a plain loop, on ResNet-50 on the CPU. Every output is checked.

python benchmarks/ray_resnet50.py resnet50.onnx

It needs the extra `ray`, tritonclient[http], and 0.6 MB of temporary disk for each row.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tritonclient.http as triton

import tensorkiln as tk

INPUT, SHAPE, BATCH, GROUP = "pixel_values", (3, 224, 224), 8, 256
COMMAND = (sys.executable, "-m", "tensorkiln")


def images(start: int, stop: int) -> np.ndarray:
    return np.stack([np.random.default_rng(row).standard_normal(SHAPE, np.float32) for row in range(start, stop)])


def say(text: str) -> None:
    print(f"{text} (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)", flush=True)


def check(got: np.ndarray, expected: np.ndarray) -> None:
    """Each row is close to its own result, and closer to that than to any other row's."""
    np.testing.assert_allclose(got, expected, atol=1e-3)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    nearest = (np.square(expected).sum(axis=1) - 2 * got @ expected.T).argmin(axis=1)
    np.testing.assert_array_equal(nearest, np.arange(len(got)))


def plain_loop(path: Path, rows: int) -> tuple[np.ndarray, float]:
    """Only the engine is timed, with its inputs already in memory."""
    engine, results, seconds = tk.load(path, threads=1), [], 0.0
    engine.run({INPUT: images(0, BATCH)})
    for start in range(0, rows, BATCH):
        inputs = {INPUT: images(start, min(start + BATCH, rows))}
        started = time.perf_counter()
        results += engine.run(inputs).values()
        seconds += time.perf_counter() - started
    say(f"plain loop: {rows / seconds:.1f} rows/s")
    return np.concatenate(results), rows / seconds


def time_batch(path: Path, expected: np.ndarray, workers: int, plain_rate: float) -> None:
    source, output, rows = path.with_name("in"), path.with_name("out"), len(expected)
    source.mkdir()
    for start in range(0, rows, GROUP):
        own = images(start, min(start + GROUP, rows))
        table = pa.table({"id": range(start, start + len(own)), INPUT: list(own.reshape(len(own), -1))})
        pq.write_table(table, source / f"{start:08}.parquet", use_dictionary=False)
    started = time.perf_counter()
    flags = ["--workers", str(workers), "--threads", "1", "--device", "cpu", "--quiet"]
    subprocess.run([*COMMAND, "batch", path, "-i", source, "-o", output, *flags], check=True)
    whole_rate = rows / (time.perf_counter() - started) / workers
    results = pq.read_table(output)
    np.testing.assert_array_equal(results["id"], np.arange(rows))
    check(np.stack(results.column(1).to_numpy()), expected)

    first, *_, last = sorted(output.glob("*.parquet"), key=lambda part: part.stat().st_mtime)
    steady_rate = (rows - pq.read_metadata(first).num_rows) / (last.stat().st_mtime - first.stat().st_mtime) / workers
    say(
        f"batch: {whole_rate:.1f} rows/s a worker from start to exit, {whole_rate / plain_rate:.0%} of the loop; "
        f"{steady_rate:.1f} after its first part, {steady_rate / plain_rate:.0%}"
    )


def time_serve(path: Path, expected: np.ndarray, clients: int) -> None:
    got, seconds = np.full_like(expected, np.nan), np.zeros(len(expected))

    def ask(first: int) -> None:
        with triton.InferenceServerClient(endpoint) as client:
            for row in range(first, len(expected), clients):
                image = triton.InferInput(INPUT, [1, *SHAPE], "FP32").set_data_from_numpy(images(row, row + 1))
                sent = time.perf_counter()
                result = client.infer(path.stem, [image], request_id=str(row))
                seconds[row] = time.perf_counter() - sent
                np.testing.assert_equal(result.get_response()["id"], str(row))
                got[row] = result.as_numpy(result.get_response()["outputs"][0]["name"])[0]

    command = [*COMMAND, "serve", path, "--port", "0", "--threads", "1", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            endpoint = server.stdout.readline().strip().partition("http://")[2] or sys.exit("it did not start")
            started = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(ask, range(clients)))
            rate = len(expected) / (time.perf_counter() - started)
        finally:
            server.send_signal(signal.SIGTERM)
    check(got, expected)
    median, slow = np.percentile(seconds, [50, 99]) * 1000
    say(
        f"serve: {len(got)} requests from {clients} clients, none lost or mixed up; {rate:.1f} a second, "
        f"median {median:.0f} ms, 99th percentile {slow:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=4096, help="for the loop and batch; default: %(default)s")
    parser.add_argument("--workers", type=int, default=1, help="for batch; default: %(default)s")
    parser.add_argument("--requests", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=16, help="default: %(default)s")
    given = parser.parse_args()
    if given.rows < max(given.requests, GROUP):
        parser.error(f"--rows must be at least --requests, and at least {GROUP}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.engine")
        shapes = {INPUT: [(size, *SHAPE) for size in (1, BATCH, BATCH)]}
        tk.build(given.model, device="cpu", shapes=shapes).save(path)
        expected, plain_rate = plain_loop(path, given.rows)
        time_batch(path, expected, given.workers, plain_rate)
        plain_loop(path, given.rows // 4)  # Shows whether the machine's speed has changed meanwhile.
        time_serve(path, expected[: given.requests], given.clients)


if __name__ == "__main__":
    main()
