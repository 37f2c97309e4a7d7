"""Build the pretrained ResNet-50 for the best device here and name what is in a photo.

    python examples/demo.py [photo]

If the model hub is out of reach, a small bundled model names drawn shapes instead.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import skimage.data
from PIL import Image, ImageOps

import resnet50
import shapes
import tensorkiln as tk

TOP_LABEL_COUNT = 5
TIMING_SECONDS = 1.0


def build(model: onnx.ModelProto | Path, inputs: dict[str, np.ndarray]) -> tk.Engine:
    """Build an engine for inputs of just these shapes."""
    start = time.perf_counter()
    input_shapes = {name: array.shape for name, array in inputs.items()}
    engine = tk.build(model, device="auto", precision="fp16", shapes=input_shapes, progress=True)
    print(f"Built for {engine.device} in {time.perf_counter() - start:.1f} s.\n")
    return engine


def print_latency(engine: tk.Engine, inputs: dict[str, np.ndarray]) -> None:
    """Time whole calls, from NumPy in to NumPy out, once the first few have warmed the engine up."""
    for _ in range(3):
        engine.run(inputs)
    latencies_ms: list[float] = []
    deadline = time.perf_counter() + TIMING_SECONDS
    while (start := time.perf_counter()) < deadline or len(latencies_ms) < 5:
        engine.run(inputs)
        latencies_ms.append((time.perf_counter() - start) * 1e3)
    median_ms = statistics.median(latencies_ms)
    print(f"\nLatency on {engine.device}: {median_ms:.3f} ms an image (median of {len(latencies_ms)} runs).")


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def classify_photo(photo: Image.Image, title: str) -> None:
    print(f"Loading {resnet50.REPOSITORY} (102 MB, downloaded once).")
    labels = resnet50.fetch_labels()
    model = resnet50.to_onnx(resnet50.fetch_weights())
    inputs = {resnet50.INPUT_NAME: resnet50.preprocess(photo)}
    engine = build(model, inputs)
    probabilities = softmax(engine.run(inputs)[resnet50.OUTPUT_NAME][0])
    print(f"What is in {title}:")
    for index in np.argsort(-probabilities)[:TOP_LABEL_COUNT]:
        print(f"  {probabilities[index]:6.1%}  {labels[index]}")
    print_latency(engine, inputs)


def classify_shapes() -> None:
    random = np.random.default_rng(1)
    drawings = [{shapes.INPUT_NAME: shapes.draw(label, random)[np.newaxis]} for label in shapes.LABELS]
    engine = build(shapes.MODEL_PATH, drawings[0])
    for label, inputs in zip(shapes.LABELS, drawings, strict=True):
        probabilities = softmax(engine.run(inputs)[shapes.OUTPUT_NAME][0])
        best = probabilities.argmax()
        print(f"  Drew a {label + ',':<9} saw a {shapes.LABELS[best]:<8} {probabilities[best]:6.1%}")
    print_latency(engine, drawings[0])


def open_photo(path: Path | None) -> tuple[Image.Image, str]:
    """Return the upright photo and what to call it."""
    if path is None:
        return Image.fromarray(skimage.data.coffee()), "scikit-image's photo of a cup of coffee"
    try:
        with Image.open(path) as photo:
            return ImageOps.exif_transpose(photo).convert("RGB"), str(path)
    except (OSError, Image.DecompressionBombError) as error:
        sys.exit(f"error: Cannot read {path} as a photo: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Name what is in a photo, with ResNet-50 on tensorkiln.")
    parser.add_argument("photo", nargs="?", type=Path, help="default: one that scikit-image ships")
    photo, title = open_photo(parser.parse_args().photo)

    logger = logging.getLogger("tensorkiln")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)

    try:
        try:
            classify_photo(photo, title)
        except resnet50.HubUnavailableError as error:
            print(f"{error}\nRunning the bundled model instead. It knows drawn shapes, not photos.")
            classify_shapes()
    except tk.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
