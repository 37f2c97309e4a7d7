"""Streaming uint8 frames from host memory through `Context.submit`, against the engine alone and the copy alone.

YOLOv8s takes 1080p frames and gives final boxes. ResNet-50 takes batches of 224x224 frames. Needs torch and
torchvision. The weights are random. Streamed outputs must equal those of `run`, which are checked against torch's.
"""

import argparse
import collections
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import torch
import torchvision

import tensorkiln as tk
from calls import check
from zoo import engines
from zoo.catalogue import select
from zoo.subject import Subject
from zoo.timing import Runner, machine, median_ms

Outputs = dict[str, np.ndarray]

FRAME_COUNT, IN_FLIGHT, ROUNDS = 4, 2, 5
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CANDIDATES, MOST_DETECTIONS, OVERLAP = 300, 100, 0.7

# As Ultralytics does it: each anchor has its best class, and boxes are moved apart by class for one suppression.
SUPPRESSION = """
main (float[1, 84, 8400] raw) => (float[N, 4] boxes, float[N] scores, int64[N] classes, int64[N] anchors)
<int64[2] parts = {{4, 80}}, int64[1] most = {{{most}}}, float[1] overlap = {{{overlap}}}, float[1] least = {{{least}}},
 float[4, 1] apart = {{7680, 7680, 0, 0}}, int64 last = {{2}}, int64[2] ends = {{0, 2}}> {{
    places, by_class = Split <axis = 1> (raw, parts)
    best = ReduceMax <axes = [1]> (by_class)
    kinds = ArgMax <axis = 1> (by_class)
    numbers = Cast <to = 1> (kinds)
    shifts = Mul(numbers, apart)
    shifted = Add(places, shifts)
    candidates = Transpose <perm = [0, 2, 1]> (shifted)
    selected = NonMaxSuppression <center_point_box = 1> (candidates, best, most, overlap, least)
    rows = Transpose <perm = [0, 2, 1]> (places)
    pairs = Gather <axis = 1> (selected, ends)
    boxes = GatherND(rows, pairs)
    scores = GatherND(best, selected)
    classes = GatherND(kinds, selected)
    anchors = Gather <axis = 1> (selected, last)
}}
"""


def streamed(context: tk.Context, frames: Iterable[np.ndarray]) -> Iterator[Outputs]:
    runs: collections.deque[tk.PendingRun] = collections.deque()
    for frame in frames:
        runs.append(context.submit({"x": frame}))
        if len(runs) == IN_FLIGHT:
            yield runs.popleft().result()
    yield from (run.result() for run in runs)


def one_by_one(context: tk.Context, frames: Iterable[np.ndarray]) -> Iterator[Outputs]:
    return (context.run({"x": frame}) for frame in frames)


def sustained_ms(
    loop: Callable[[Iterable[np.ndarray]], Iterator[Outputs]],
    frames: Sequence[np.ndarray],
    wanted: Sequence[Outputs],
    laps: int,
) -> float:
    """By the wall clock, for each frame. The first round warms up, and every round's last lap is checked."""
    times = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        last = collections.deque(loop(itertools.chain(*[frames] * laps)), len(frames))
        times.append((time.perf_counter() - started) * 1000 / (laps * len(frames)))
        for got, right in zip(last, wanted, strict=True):
            if not all(np.array_equal(got[name], right[name]) for name in right):
                raise SystemExit("A streamed frame's outputs differ from those of `run`.")
    return statistics.median(times[1:])


def report(engine: tk.Engine, frames: Sequence[np.ndarray], wanted: Sequence[Outputs], device: str) -> None:
    pinned = [engine.pinned_array(frame.shape, frame.dtype) for frame in frames]
    for target, frame in zip(pinned, frames, strict=True):
        target[...] = frame
    x = torch.tensor(frames[0], device=device)
    kinds = {"pinned": pinned, "ordinary": frames}
    copies = {
        kind: Runner(functools.partial(x.copy_, torch.from_numpy(own[0]), non_blocking=True), [x])
        for kind, own in kinds.items()
    }
    alone = median_ms({"engine": engines.bound(engine, {"x": x}, [own.shape for own in wanted[0].values()]), **copies})
    print(f"    engine alone: {alone['engine']:.3f} ms")
    laps = max(int(400 / alone["engine"] / len(frames)), 1)
    for kind, own in kinds.items():
        submit_ms, run_ms = (
            sustained_ms(functools.partial(loop, engine.context()), own, wanted, laps)
            for loop in (streamed, one_by_one)
        )
        print(
            f"    {kind} arrays: copy alone {alone[kind]:.3f} ms, run {run_ms:.3f} ms, submit {submit_ms:.3f} ms: "
            f"{submit_ms / alone['engine']:.2f} times the engine's time, "
            f"{max(alone['engine'], alone[kind]) / submit_ms:.0%} of the pace of the slower of engine and copy",
            flush=True,
        )


def noise(*shape: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, *shape, 3), np.uint8))


def planes(frame: np.ndarray, device: str) -> torch.Tensor:
    return torch.tensor(frame, device=device).permute(0, 3, 1, 2) / 255


def with_suppression(path: Path, least_score: float) -> onnx.ModelProto:
    model = onnx.load(path)
    tail = onnx.parser.parse_graph(SUPPRESSION.format(most=MOST_DETECTIONS, overlap=OVERLAP, least=least_score))
    tail.node[0].input[0] = model.graph.output.pop().name
    for part in ("node", "initializer", "output"):
        getattr(model.graph, part).extend(getattr(tail, part))
    return model


def check_detections(outputs: Outputs, raw: torch.Tensor) -> None:
    """Rounding decides which of a random network's boxes survive, so each is held against torch's at its anchor."""
    (count,) = outputs["num_detections"]
    boxes, scores, classes, anchors = (
        torch.tensor(outputs[name][:count]) for name in ("boxes", "scores", "classes", "anchors")
    )
    if not count:
        raise SystemExit("YOLOv8s found nothing.")
    check("YOLOv8s", [boxes, scores, scores.max()], [raw[:4, anchors].T, raw[4 + classes, anchors], raw[4:].max()])
    corners = torchvision.ops.box_convert(boxes, "cxcywh", "xyxy")
    if (torchvision.ops.box_iou(corners, corners).triu(1) * (classes == classes[:, None])).max() > OVERLAP + 0.01:
        raise SystemExit("YOLOv8s kept boxes that overlap.")


def yolov8s(path: Path, options: argparse.Namespace) -> None:
    subject = Subject(*select("standard/yolov8s:1"))
    subject.export(path)
    frames, raws = [frame.repeat(3, 1).repeat(3, 2) for frame in noise(1, 360, 640)], []
    for frame in frames:
        small = torch.nn.functional.interpolate(
            planes(frame, options.device), (360, 640), mode="bilinear", antialias=True
        )
        letterboxed = torch.nn.functional.pad(small, (0, 0, 140, 140), value=114 / 255)
        raws.append(subject.module.to(options.device)(letterboxed)[0][0].cpu())
    model = with_suppression(path, raws[0][4:].amax(0).topk(CANDIDATES).values[-1].item())
    engine = build(model, frames[0], "letterbox,scale=1/255", options, max_detections=MOST_DETECTIONS)
    wanted = [engine.run({"x": frame}) for frame in frames]
    for outputs, raw in zip(wanted, raws, strict=True):
        check_detections(outputs, raw)
    print(f"YOLOv8s, from 1080p frames to {', '.join(str(own['num_detections'][0]) for own in wanted)} boxes")
    report(engine, frames, wanted, options.device)


def resnet50(path: Path, options: argparse.Namespace) -> None:
    subject = Subject(*select("standard/resnet50:1"))
    subject.export(path)
    frames = noise(options.batch, 224, 224)
    mean, std = (":".join(map(str, own)) for own in (MEAN, STD))
    engine = build(path, frames[0], f"scale=1/255,mean={mean},std={std}", options)
    wanted = [engine.run({"x": frame}) for frame in frames]
    for frame, outputs in zip(frames, wanted, strict=True):
        x = torchvision.transforms.functional.normalize(planes(frame, options.device), MEAN, STD)
        check("ResNet-50", list(map(torch.from_numpy, outputs.values())), subject.module.to(options.device)(x))
    print(f"ResNet-50, at batch {options.batch}")
    report(engine, frames, wanted, options.device)


def build(
    model: Path | onnx.ModelProto, frame: np.ndarray, preprocess: str, options: argparse.Namespace, **others: int
) -> tk.Engine:
    precision = "fp32" if options.device == "cpu" else "fp16"
    settings = {"device": options.device, "precision": precision, "optimization_level": options.level}
    return tk.build(model, frames=frame.shape[:3], preprocess=preprocess, **settings, **others)


def main() -> None:
    measures = {"yolov8s": yolov8s, "resnet50": resnet50}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=measures, help="both, if none is given")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--level", type=int, default=2, help="the optimisation level")
    parser.add_argument("--batch", type=int, default=128, help="ResNet-50's")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    print(f"{machine(options.device)['name']}, level {options.level}")
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.model] if options.model else measures:
            measures[name](Path(folder, f"{name}.onnx"), options)


if __name__ == "__main__":
    main()
