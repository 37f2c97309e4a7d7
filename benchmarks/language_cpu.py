"""Prefill and decode of a language model on the CPU, against onnxruntime-genai and llama.cpp with as many threads.

    tensorkiln build HuggingFaceTB/SmolLM2-135M-Instruct -o smol.engine --weights int4 --device cpu
    python -m onnxruntime_genai.models.builder -i FOLDER -o genai -p int4 -e cpu --extra_options prune_lm_head=true
    python benchmarks/language_cpu.py smol.engine --genai genai --gguf q4_0.gguf --threads 1

llama.cpp's `llama-bench` must be on the PATH, and built for this processor. All are held to the same cores, on Linux.
They take turns, and each one's best round counts, as other work on the machine only ever adds time.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

import tensorkiln as tk
from tensorkiln.runtime.cpu import processor_name


class Speed(NamedTuple):
    """In tokens a second."""

    prefill: float
    decode: float


def timed(tokens: Iterator[object], prompt_length: int) -> Speed:
    """Prefill lasts until the first token."""
    started = time.perf_counter()
    times = [time.perf_counter() for _ in tokens]
    return Speed(prompt_length / (times[0] - started), (len(times) - 1) / (times[-1] - times[0]))


def ours(path: Path, prompt: list[int], count: int) -> Callable[[], Speed]:
    engine = tk.load(path, device="cpu")
    return lambda: timed(tk.generate(engine, prompt, max_tokens=count + 1, stop_tokens=(), stream=True), len(prompt))


def genai(folder: Path, prompt: list[int], count: int, threads: int) -> Callable[[], Speed]:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)

    def tokens(generator: og.Generator) -> Iterator[None]:
        generator.append_tokens(np.array(prompt, np.int32))
        for _ in range(count + 1):
            generator.generate_next_token()
            yield

    settings, length = og.GeneratorParams(model), len(prompt) + count + 1
    settings.set_search_options(min_length=length, max_length=length, do_sample=False)
    return lambda: timed(tokens(og.Generator(model, settings)), len(prompt))


def llama_cpp(path: Path, prompt: list[int], count: int, threads: int) -> Callable[[], Speed]:
    """With the better of its two kinds of attention. It samples nothing."""

    def best(*test: object) -> float:
        command = ["llama-bench", "-m", path, "-t", threads, "-fa", "0,1", "-r", 2, "-o", "json", *test]
        results = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
        return float(max(sample for result in results for sample in result["samples_ts"]))

    return lambda: Speed(best("-p", len(prompt), "-n", 0), best("-p", 0, "-n", count, "-d", len(prompt)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", type=Path, nargs="+")
    parser.add_argument("--genai", type=Path, help="a folder that onnxruntime-genai's builder made")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=1024, help="its length")
    parser.add_argument("--tokens", type=int, default=32, help="how many to decode after it")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    work = np.random.default_rng(0).integers(100, 1000, options.prompt).tolist(), options.tokens
    runs = {path.name: ours(path, *work) for path in options.engines}
    if options.genai:
        runs["onnxruntime-genai"] = genai(options.genai, *work, options.threads)
    if options.gguf:
        runs["llama.cpp"] = llama_cpp(options.gguf, *work, options.threads)
    speeds: dict[str, list[Speed]] = {name: [] for name in runs}
    for _ in range(options.rounds):
        for name, run in runs.items():
            time.sleep(0.2)  # The last contestant's idle threads spin for a while.
            speeds[name] += [run(), run()] if name != "llama.cpp" else [run()]
    print(f"{processor_name()}, {options.threads} threads, a prompt of {options.prompt}; tokens a second")
    print("| | Prefill | Decode |\n|---|---|---|")
    for name, own in speeds.items():
        print(f"| {name} | {max(speed.prefill for speed in own):,.0f} | {max(speed.decode for speed in own):,.0f} |")


if __name__ == "__main__":
    main()
