"""A language model's perplexity with low-bit weights, against FP32 and onnxruntime's own INT4 at the same block size.

    python benchmarks/weights_accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --text TEST.txt --calibration OTHER.txt

It exports the model once, with the logits of every position. It needs torch, transformers and onnx-ir.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

import numpy as np
import onnx
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import tensorkiln as tk
from catalogue import Run, Tensors
from cpu_peers import peer
from tensorkiln.runtime.cpu import usable_cores
from zoo.models.model import Flat

WINDOW = 512


def export(name: str, path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    causal = torch.full((WINDOW, WINDOW), torch.finfo().min).triu(1)[None, None]
    module = Flat(model, lambda own, ids: own(input_ids=ids, attention_mask=causal, use_cache=False).logits)
    ids = torch.zeros(1, WINDOW, dtype=torch.int64)
    torch.onnx.export(module, (ids,), path, input_names=["ids"], output_names=["logits"], dynamo=False)


def windows(name: str, text: Path, most: int) -> list[Tensors]:
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(name)(text.read_text()).input_ids)
    return [{"ids": own[None]} for own in tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)[:most]]


def perplexity(run: Run, batches: list[Tensors]) -> float:
    pairs = ((run(batch)["logits"][0, :-1], batch["ids"][0, 1:]) for batch in batches)
    return float(np.exp(np.mean([torch.nn.functional.cross_entropy(*map(torch.tensor, pair)) for pair in pairs])))


def contestants(path: Path, block_size: int, calibration: list[Tensors] | None) -> Iterator[tuple[str, Run, Path]]:
    """Each with the file that holds it, which the next one replaces."""
    yield "FP32", peer(path, usable_cores()), path
    saved = path.with_name("quantised")
    for kind in ("symmetric", "asymmetric"):
        quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=block_size, is_symmetric=kind == "symmetric")
        quantiser.process()
        onnx.save(quantiser.model.model, saved)
        del quantiser
        yield f"onnxruntime's INT4, {kind}", peer(saved, usable_cores()), saved
    builds = [("int4", None), *[("int4", calibration)] * bool(calibration), ("int8", None), ("fp8", None)]
    for weights, data in builds:
        block = None if weights == "fp8" else block_size
        engine = tk.build(path, device="cpu", weights=weights, block_size=block, calibration=data, optimization_level=0)
        engine.save(saved)
        yield f"`--weights {weights}`" + ", calibrated" * bool(data), engine.run, saved
        del engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, help="other text")
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--windows", type=int, default=16, help=f"the most of each text to take, of {WINDOW} tokens")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    scored = windows(options.model, options.text, options.windows)
    calibration = options.calibration and windows(options.model, options.calibration, options.windows)
    print(f"{len(scored) * WINDOW:,} tokens\n| | MB | Perplexity |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        export(options.model, path := Path(folder, "model.onnx"))
        for name, run, stored in contestants(path, options.block_size, calibration):
            print(f"| {name} | {stored.stat().st_size / 1e6:.0f} | {perplexity(run, scored):.2f} |", flush=True)
            del run


if __name__ == "__main__":
    main()
