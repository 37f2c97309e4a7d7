"""Stream video through a detector, so that a GPU takes each frame while it computes the last. It runs on the CPU too.

python examples/video.py

The video is drawn here, and the detector is a toy that finds its coloured squares. A real one is built and run alike.
"""

import collections
import itertools
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.parser

import tensorkiln as tk

FRAME_COUNT, HEIGHT, WIDTH, SQUARE = 8, 720, 1280, 128
COLOURS = ("red", "green", "blue")
SIDE = 160
IN_FLIGHT = 2

# Each 16x16 window is a candidate box, and its mean in a channel is its score for that colour.
DETECTOR = """
<ir_version: 10, opset_import: ["": 21]>
main (float[1, 3, 160, 160] image) => (float[N, 4] boxes, float[N] scores, int64[N] classes)
<int64[3] flat = {1, 3, -1}, int64[1] most = {10}, float[1] overlap = {0.1}, float[1] least = {0.8},
 int64 class_column = {1}, int64[2] box_columns = {0, 2}> {
    means = AveragePool <kernel_shape = [16, 16], strides = [4, 4]> (image)
    candidates = Reshape(means, flat)
    selected = NonMaxSuppression(windows, candidates, most, overlap, least)
    places = Gather <axis = 1> (selected, box_columns)
    boxes = GatherND(windows, places)
    scores = GatherND(candidates, selected)
    classes = Gather <axis = 1> (selected, class_column)
}
"""


def detector() -> onnx.ModelProto:
    starts = range(0, SIDE - 15, 4)
    windows = np.array([[(x, y, x + 16, y + 16) for y in starts for x in starts]], np.float32)
    model = onnx.parser.parse_model(DETECTOR)
    model.graph.initializer.append(onnx.numpy_helper.from_array(windows, "windows"))
    return model


def decode(number: int, frame: np.ndarray) -> None:
    """Stands for a decoder that writes into your array, as OpenCV's `capture.read(frame)` does."""
    frame[...] = 0
    for channel in range(1 + number % 3):
        left, top = 32 * (1 + number * (channel + 1)), 40 + 224 * channel
        frame[top : top + SQUARE, left : left + SQUARE, channel] = 255


def detect(engine: tk.Engine) -> Iterator[dict[str, np.ndarray]]:
    """Each frame's outputs, in order. A buffer is written again only once its run has given its result."""
    context = engine.context()
    buffers = itertools.cycle([engine.pinned_array((1, HEIGHT, WIDTH, 3), np.uint8) for _ in range(IN_FLIGHT)])
    runs: collections.deque[tk.PendingRun] = collections.deque()
    for number in range(FRAME_COUNT):
        buffer = next(buffers)
        decode(number, buffer[0])
        runs.append(context.submit({"image": buffer}))
        if len(runs) == IN_FLIGHT:
            yield runs.popleft().result()
    yield from (run.result() for run in runs)


def in_the_frame(boxes: np.ndarray) -> np.ndarray:
    """Undo the letterbox."""
    zoom = min(SIDE / HEIGHT, SIDE / WIDTH)
    left, top = (SIDE - round(WIDTH * zoom)) // 2, (SIDE - round(HEIGHT * zoom)) // 2
    return ((boxes - (left, top, left, top)) / zoom).round().astype(int)


def main() -> None:
    engine = tk.build(detector(), frames=(1, HEIGHT, WIDTH), preprocess="letterbox,scale=1/255", max_detections=10)
    for number, outputs in enumerate(detect(engine)):
        (count,) = outputs["num_detections"]
        found = zip(outputs["classes"][:count], in_the_frame(outputs["boxes"][:count]).tolist(), strict=True)
        print(f"frame {number}:", ", ".join(f"{COLOURS[kind]} {box}" for kind, box in found))


if __name__ == "__main__":
    main()
