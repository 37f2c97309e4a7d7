"""Inserting Q/DQ nodes around the chosen GEMMs, and quantising their weights."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tensorkiln.constants.tracing import peek
from tensorkiln.dtypes import LARGEST_FLOAT8, Array, DType
from tensorkiln.ir.evaluate import cast
from tensorkiln.ir.graph import ModelGraph, Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.ops.quantising import dequantise, quantise
from tensorkiln.passes.graph.requantising import moved
from tensorkiln.quantisation.qdq.scales import QuantisedGemm, Scales
from tensorkiln.quantisation.qdq_placement import Route, Site


def insert(
    graph: ModelGraph,
    readers: Sequence[QuantisedGemm],
    others: Sequence[Route],
    scales: Mapping[Site, Scales],
    floats: Collection[Value],
    dtype: DType,
) -> ModelGraph:
    """Whatever else uses a quantised tensor gets its dequantised values too, unless it is among the `floats`."""
    gemms = {reader.axes.anchor: reader for reader in readers}
    steps: dict[Value, dict[Route, None]] = collections.defaultdict(dict)
    for route in (*(reader.route for reader in readers), *others):
        for step in route.steps:
            steps[step.site.value][step] = None
    quantised: dict[Route, Value] = {}
    first_readers = {site.value: own.axes.anchor.layers[:1] for own in reversed(readers) for site in own.route.sources}

    @functools.cache
    def centred(route: Route) -> Value:
        """One for all readers, so that they can still be joined."""
        return dequantise(quantised[route], 1, _parameters(route, scales)[1])

    def change(value: Value, original: Value) -> Value:
        with core.building(*original.layers or first_readers.get(original, ())):
            if reader := gemms.get(original):
                value = _gemm(value, reader, centred(reader.route), Scales.along(reader.route, scales), dtype)
            own = list(steps.get(original, ()))
            for step in own:
                if step.parts:
                    fill = 0 if getattr(original.primitive, "fill", 0) == 0 else -math.inf
                    quantised[step] = moved(original, [quantised[part] for part in step.parts], fill)
                else:
                    quantised[step] = quantise(value, *_parameters(step, scales), dtype)
            if len(own) == 1 and not any(site.value in floats for site in own[0].sources) and not own[0].has_holes:
                return op.cast(dequantise(quantised[own[0]], *_parameters(own[0], scales)), value.dtype)
        return value

    with core.within(core.Scope()):
        return graph.transform(change)


def _parameters(route: Route, by_site: Mapping[Site, Scales]) -> tuple[Value, Value]:
    scales = Scales.along(route, by_site)
    return _by_channel(route.site, scales.scale), _by_channel(route.site, scales.zero)


def _by_channel(site: Site, numbers: Array) -> Value:
    return core.constant(numbers.reshape(views.replaced([1] * site.value.rank, site.axis, -1)), DType.FLOAT32)


def _gemm(anchor: Value, reader: QuantisedGemm, steps: Value, data: Scales, dtype: DType) -> Value:
    """The weights take up the data's scales. The mean error that rounding them makes is added back, as a bias."""
    axes = reader.axes
    scaled = reader.weights * axes.spread(data.scale)
    largest = np.maximum(scaled.max(axes.summed, keepdims=True), -scaled.min(axes.summed, keepdims=True))
    scale = np.maximum(largest / (LARGEST_FLOAT8 if dtype.is_float else dtype.highest), np.finfo(np.float32).tiny)
    scaled /= scale
    weights = cast(scaled, dtype) if dtype.is_float else np.rint(scaled).astype(dtype.numpy)
    scaled -= weights.astype(np.float32)
    bias = axes.response(scaled, data.mean / data.scale) * axes.by_map(scale)
    operands = (steps, dequantise(core.constant(weights), core.constant(scale, DType.FLOAT32)))
    gemm = anchor.with_operands([op.cast(operand, anchor.dtype) for operand in operands])
    return op.add(gemm, core.constant(bias, anchor.dtype)) if peek(bias).any() else gemm
