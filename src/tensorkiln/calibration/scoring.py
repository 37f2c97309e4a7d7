"""Measuring how far a candidate engine is from FP32, over the calibration data."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import files
from tensorkiln.calibration.request import Metric
from tensorkiln.calibration.workshop import Batch, Tensors, Workshop
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import BuildError
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import ModelGraph, Value
from tensorkiln.ir.ops import core, views
from tensorkiln.passes.traits import Traits

_MOST_PARTS = 64


class Spool:
    """Items that are read many times, kept in a nameless file so that memory does not grow with their number."""

    def __init__(self) -> None:
        with _reporting():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: list[int] = []

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    def append(self, item: object) -> None:
        with _reporting():
            self._offsets.append(self._file.seek(0, 2))
            pickle.dump(item, self._file)
            self._file.flush()

    def __getitem__(self, place: int) -> Any:
        self._file.seek(self._offsets[place])
        return pickle.load(self._file)


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"Can't keep calibration data in a temporary file: {files.explain(error)}. Set TMPDIR to another folder."
        ) from None


def with_parts(graph: ModelGraph) -> ModelGraph:
    """With each concatenated part of an output as an output too, so that a large part can't hide a small one."""
    outputs = dict(graph.outputs)
    for name, value in graph.outputs.items():
        parts = _parts(value)
        if 1 < len(parts) <= _MOST_PARTS:
            outputs |= {f"{name} (part {number})": part for number, part in enumerate(parts, 1) if part.array is None}
    return dataclasses.replace(graph, outputs=outputs)


def _parts(value: Value) -> list[Value]:
    inner = value
    while isinstance(inner.primitive, primitives.Reindex) or inner.primitive == primitives.Elementwise(Function.CAST):
        inner = inner.operands[0]
    joined = inner
    while isinstance(joined.primitive, primitives.Elementwise) and joined.dtype.is_float:
        whole = [item for item in joined.operands if item.shape == inner.shape and item.array is None]
        joined = whole[0] if whole else joined.operands[0]
    if not isinstance(joined.primitive, primitives.Concat) or not joined.dtype.is_float or joined.shape != inner.shape:
        return [value]
    if joined is inner:
        return [part for operand in inner.operands for part in _parts(operand)]
    axis = joined.primitive.axis
    lengths = [operand.shape[axis] for operand in joined.operands]
    with core.within(core.Scope()), core.building(*inner.layers):
        return [views.narrow(inner, axis, sizes.total(lengths[:at]), length) for at, length in enumerate(lengths)]


@dataclass(frozen=True)
class Score:
    error: float
    """What the budget applies to."""
    harm: float
    """Roughly adds up over the layers that cause it."""
    worst_batches: Sequence[int]


class Scorer:
    def __init__(
        self, workshop: Workshop, batches: Spool, reference: Spool, outputs: Sequence[str], metric: Metric | None
    ) -> None:
        self._workshop, self._batches, self._reference = workshop, batches, reference
        self._outputs, self._metric = outputs, metric

    def set_reference(self, graph_for: Callable[[int], ModelGraph], traits: Traits) -> None:
        for _, outputs in self._workshop.run(self._read(None), graph_for, traits):
            self._reference.append(outputs)

    def score(self, graph_for: Callable[[int], ModelGraph], traits: Traits, among: Sequence[int] | None) -> Score:
        """Over the batches at those places, or all."""
        sums: dict[str, Array] = {}
        measured: list[float] = []
        by_batch: dict[int, float] = {}
        for batch, outputs in self._workshop.run(self._read(among), graph_for, traits):
            reference = self._reference[batch.number - 1]
            own = {name: _squares(outputs[name], wanted) for name, wanted in reference.items()}
            sums |= {name: sums.get(name, 0) + pair for name, pair in own.items()}
            measured += [self._measure(outputs, reference)] if self._metric else []
            by_batch[batch.number - 1] = measured[-1] if measured else _worst(own.values())
        error = float(np.mean(measured)) if measured else _worst(sums.values())
        # A metric may move in steps, and tell no layer from another; the outputs' own error then does.
        harm = max(error, 0) ** 2 + 1e-9 * min(_worst(sums.values()), 1) ** 2
        return Score(error, harm, sorted(by_batch, key=lambda place: -by_batch[place]))

    def _read(self, among: Sequence[int] | None) -> Iterator[Batch]:
        return map(self._batches.__getitem__, range(len(self._batches)) if among is None else among)

    def _measure(self, *both: Tensors) -> float:
        assert self._metric is not None
        try:
            error = float(self._metric(*({name: tensors[name] for name in self._outputs} for tensors in both)))
        except Exception as problem:
            raise BuildError(f"The error_metric must return a number, but calling it raised {problem!r}.") from problem
        return math.inf if math.isnan(error) else error


def _squares(got: Array, wanted: Array) -> Array:
    """The squared error, and the squared size that it is relative to. Integers count as right or wrong."""
    if got.shape != wanted.shape:
        return np.array([math.inf, 1])
    if not DType.of(got.dtype).is_float:
        return np.array([np.count_nonzero(got != wanted), got.size], np.float64)
    ours, theirs = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(theirs)
    if not np.isfinite(ours[finite]).all() or not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.array([math.inf, 1])
    return np.array([np.square(ours[finite] - theirs[finite]).sum(), np.square(theirs[finite]).sum()])


def _worst(pairs: Iterable[Array]) -> float:
    return max((math.sqrt(error / max(size, 1e-60)) for error, size in pairs), default=0)
