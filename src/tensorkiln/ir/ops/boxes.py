"""Non-maximum suppression. A set of boxes is a list of four tensors: two least coordinates, then two greatest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, data_dependent_sizes, indexing, loops, reductions, sorting, views
from tensorkiln.ir.primitives import Suppress
from tensorkiln.ir.sizes import Size

_ROUNDS_AT_A_TIME = 128
MOST_CANDIDATES = 5000
"""Of an image's scores, as in TensorRT's EfficientNMS."""


def coordinates(boxes: Value) -> list[Value]:
    """The four numbers in the last dimension."""
    core.require_equal(boxes.shape[-1], 4, "a box has {left} numbers, not 4")
    return [op.widen(views.select(boxes, -1, place)) for place in range(4)]


def corners(numbers: Sequence[Value], *, centred: bool) -> list[Value]:
    """From two opposite corners, or from a centre and a size."""
    pairs = list(zip(numbers[:2], numbers[2:], strict=True))
    if centred:
        halves = [(centre, op.multiply(size, 0.5)) for centre, size in pairs]
        return [op.subtract(*pair) for pair in halves] + [op.add(*pair) for pair in halves]
    return [op.minimum(*pair) for pair in pairs] + [op.maximum(*pair) for pair in pairs]


def _overlaps(boxes: Sequence[Value], rims: tuple[int, int] = (0, 0)) -> Value:
    """The intersection over the union of each pair in a row, as [rows, count, count].

    `rims` are added to the sides of a box, and of an intersection, where coordinates number pixels.
    """
    one, other = ([views.unsqueeze(side, [axis]) for side in boxes] for axis in (2, 1))

    def area(box: Sequence[Value], rim: int) -> Value:
        sides = (op.subtract(box[side + 2], box[side]) for side in range(2))
        return op.multiply(*(op.maximum(op.add(side, rim) if rim else side, 0) for side in sides))

    shared = area([*map(op.maximum, one[:2], other[:2]), *map(op.minimum, one[2:], other[2:])], rims[1])
    own = area(boxes, rims[0])
    union = op.subtract(op.add(views.unsqueeze(own, [2]), views.unsqueeze(own, [1])), shared)
    return op.where(op.less(0, shared), op.divide(shared, union), 0)


def _kept(waiting: Value, clashes: Callable[[], Value], rounds: Size, *, may_stop_early: bool) -> Value:
    """Which candidates greedy selection keeps in that many rounds. Stopping early makes the host wait."""

    def suppress(states: Value, count: Size) -> Value:
        return core.make(primitives.Suppress(count), [clashes(), states], states.dtype, states.shape)

    def step(number: Size, carried: list[Value]) -> loops.Iteration:
        after = suppress(carried[0], sizes.minimum(rounds - number * _ROUNDS_AT_A_TIME, _ROUNDS_AT_A_TIME))
        return loops.Iteration(
            [after], proceed=data_dependent_sizes.flag(reductions.largest(op.equal(after, Suppress.WAITING), [0, 1]))
        )

    states = op.cast(waiting, DType.INT32)
    if may_stop_early and sizes.high(rounds) > _ROUNDS_AT_A_TIME:
        (states,) = loops.loop(sizes.ceil_divide(rounds, _ROUNDS_AT_A_TIME), [states], step)
    else:
        states = suppress(states, rounds)
    return op.equal(states, Suppress.KEPT)


def _by_class(scores: Value, least_score: Value | None) -> tuple[Value, Value]:
    """The scores with a row for each image and class, and which of them take part."""
    images, classes, count = scores.shape
    scores = views.reshape(op.widen(scores), (images * classes, count))
    return scores, op.equal(scores, scores) if least_score is None else op.less(least_score, scores)


def select_by_class(
    boxes: Sequence[Value], scores: Value, most: Size, overlap: Value, least_score: Value | None
) -> Value:
    """Rows of image, class and box, for boxes [images, count] and scores [images, classes, count].

    At most `most` are kept of a class. Those over `least_score` take part, and clash above `overlap`.
    """
    core.keep_precision()
    images, classes, _ = scores.shape
    scores, passing = _by_class(scores, least_score)
    places, counts = indexing.true_places(passing)
    waiting = op.less(op.cast(core.positions(places.shape, 1), counts.dtype), counts)
    candidates = op.where(waiting, views.take_along(scores, places, 1), -math.inf)
    width = places.shape[1]
    places = views.take_along(places, sorting.sorted_places(candidates, 1, width, descending=True), 1)
    image = sizes.floor_divide(places.axes[0], classes)
    ranked = [views.gather(side, places.shape, (image, places)) for side in boxes]
    rounds = sizes.clamp(most, 0, width)
    kept = _kept(waiting, lambda: op.less(overlap, _overlaps(ranked)), rounds, may_stop_early=True)
    chosen = indexing.flat_true_places(kept, sizes.high(images * classes * rounds))
    columns = [*indexing.unravel(chosen, (images, classes, width))[:2], views.take(views.flatten(places), chosen, 0)]
    return op.cast(views.stack(columns, 1), DType.INT64)


def select_best_by_class(
    boxes: Sequence[Value], scores: Value, most: Value, overlap: Value, least_score: Value | None, limit: int
) -> tuple[Value, Value]:
    """Of the rows of `select_by_class`, in their order, each image's `limit` best; then padding. And their count.

    The padding is rows of zeros, up to `limit` for each image. No size depends on data, so the host never waits.
    Where `most` can't bind, an image's classes are suppressed together, among its best scores: as many as it has boxes,
    and at least `MOST_CANDIDATES`.
    """
    core.keep_precision()
    images, classes, count = scores.shape
    if sizes.unknowns(count) or sizes.low(count) < 1:
        count = max(sizes.high(count), 1)
        boxes, scores = [views.resized(side, 1, count) for side in boxes], views.resized(scores, 2, count, math.nan)
    scores, passing = _by_class(scores, least_score)
    # Only what takes no part is -inf.
    scores = op.where(passing, op.maximum(scores, float(np.finfo(scores.dtype.numpy).min)), -math.inf)
    longest = limit if most.array is None else min(max(int(most.array), 1), limit)
    groups, together = (1, classes) if most.array is not None and most.array >= limit else (classes, 1)
    scores = views.reshape(scores, (images * groups, together * count))
    width = sizes.minimum(together * count, sizes.maximum(count, max(MOST_CANDIDATES, limit)))
    places = op.cast(sorting.sorted_places(scores, 1, width, descending=True), DType.INT32)
    label, box = indexing.unravel(places, (together, count))
    ranked = [views.gather(side, places.shape, (sizes.floor_divide(places.axes[0], groups), box)) for side in boxes]
    waiting = op.less(-math.inf, views.take_along(scores, places, 1))

    def clashes() -> Value:
        close = op.less(overlap, _overlaps(ranked))
        return close if together == 1 else op.both(close, _alike(label))

    rounds = sizes.minimum(width, longest)
    ranks = indexing.first_places(op.cast(_kept(waiting, clashes, rounds, may_stop_early=False), DType.INT32), rounds)
    is_kept = op.both(op.less(ranks, op.size_like(width, ranks)), op.less(core.positions(ranks.shape, 1), most))
    survivors = views.take_along(places, ranks, 1)
    merits = op.where(is_kept, views.take_along(scores, survivors, 1), -math.inf)
    starts = core.iota(ranks.axes[0] * together * count, (images * groups, 1))
    flat = op.add(survivors, op.cast(starts, DType.INT32))
    merits, flat = (views.reshape(own, (images, groups * rounds)) for own in (merits, flat))

    if groups != 1:
        best = sorting.sorted_places(merits, 1, sizes.minimum(groups * rounds, limit), descending=True)
        merits, flat = (views.take_along(own, best, 1) for own in (merits, flat))
    is_real, spare = op.less(-math.inf, merits), DType.INT32.highest
    chosen = views.resized(views.flatten(op.where(is_real, flat, spare)), 0, images * limit, spare)
    if images * classes != 1:
        owners = op.divide(chosen, op.size_like(count, chosen))
        chosen = views.take(chosen, sorting.sorted_places(owners, 0, images * limit, descending=False), 0)
    rows = views.stack(indexing.unravel(op.where(op.less(chosen, spare), chosen, 0), (images, classes, count)), 1)
    return op.cast(rows, DType.INT64), views.flatten(reductions.total(op.cast(is_real, DType.INT32), [0, 1]))


def _alike(labels: Value) -> Value:
    """Whether each pair in a row is of one class."""
    return op.equal(views.unsqueeze(labels, [2]), views.unsqueeze(labels, [1]))


@dataclass(frozen=True)
class Detections:
    """The best boxes of each image, padded with zeros."""

    count: Value
    boxes: Value
    scores: Value
    classes: Value
    places: Value
    """Which of the image's boxes each is."""

    @property
    def are_real(self) -> Value:
        return op.less(op.cast(core.positions(self.classes.shape, 1), DType.INT32), self.count)


@dataclass(frozen=True)
class _Candidates:
    """The best scores of each row in order, with their boxes and classes. A score of -inf is padding."""

    boxes: list[Value]
    scores: Value
    classes: Value
    places: Value
    """Which of the row's boxes each is."""

    @classmethod
    def best_of(cls, boxes: Sequence[Value], scores: Value, most: int) -> _Candidates:
        rows, count, classes = scores.shape
        flat = views.reshape(scores, (rows, count * classes))
        width = sizes.minimum(count * classes, most)
        places = op.cast(sorting.sorted_places(flat, 1, width, descending=True), DType.INT32)
        box, label = indexing.unravel(places, (count, classes))
        ranked = [views.gather(side, places.shape, (places.axes[0], box, label)) for side in boxes]
        return cls(ranked, views.take_along(flat, places, 1), label, box)

    @property
    def are_real(self) -> Value:
        return op.less(-math.inf, self.scores)

    def first(self, kept: Value, most: int) -> Detections:
        kept = op.cast(kept, DType.INT32)
        found = reductions.total(kept, [1])
        slots = op.cast(core.positions((kept.shape[0], most), 1), DType.INT32)
        chosen = indexing.first_places(kept, most)

        def picked(source: Value) -> Value:
            return op.where(op.less(slots, found), views.take_along(source, chosen, 1), 0)

        corners = views.stack([picked(side) for side in self.boxes], 2)
        return Detections(found, corners, picked(self.scores), picked(self.classes), picked(self.places))


def detect(
    boxes: Sequence[Value], scores: Value, passing: Value, most: int, overlap: float, *, across_classes: bool
) -> Detections:
    """EfficientNMS, for boxes and scores [images, count, classes]. Boxes clash from an IoU of `overlap` on.

    Only each image's best few thousand scores take part, so no size depends on data and the host never waits.
    """
    core.keep_precision()
    best = _Candidates.best_of(boxes, op.where(passing, scores, -math.inf), max(MOST_CANDIDATES, most))

    def clashes() -> Value:
        close = op.less_equal(overlap, _overlaps(best.boxes))
        return close if across_classes else op.both(close, _alike(best.classes))

    return best.first(_kept(best.are_real, clashes, most, may_stop_early=False), most)


def detect_by_class(
    boxes: Sequence[Value], scores: Value, passing: Value, most: int, overlap: float, top_k: int, rims: tuple[int, int]
) -> Detections:
    """BatchedNMS: the `top_k` best of each class are suppressed apart, and then each image keeps its `most` best."""
    core.keep_precision()
    images, count, classes = scores.shape

    def by_class(source: Value) -> Value:
        return views.reshape(views.move_axis(source, 2, 1), (images * classes, count, 1))

    own = _Candidates.best_of(list(map(by_class, boxes)), by_class(op.where(passing, scores, -math.inf)), top_k)
    rounds = sizes.minimum(own.scores.shape[1], most)
    kept = _kept(own.are_real, lambda: op.less_equal(overlap, _overlaps(own.boxes, rims)), rounds, may_stop_early=False)
    image, label = sizes.split_index(kept.axes[0], (images, classes))
    nothing = views.expand(core.constant(-math.inf, scores.dtype), scores.shape)
    survivors = indexing.scatter(nothing, (image, own.places, label), op.where(kept, own.scores, -math.inf))
    best = _Candidates.best_of(boxes, survivors, most)
    return best.first(best.are_real, most)
