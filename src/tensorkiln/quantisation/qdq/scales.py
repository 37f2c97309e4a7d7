"""From ranges to a scale and a zero point for each channel, and an estimate of the error that they cause.

Giving outlier channels ranges of their own moves their difficulty from the data to its readers' weights, as in
SmoothQuant (Xiao et al., 2023). How far to go is chosen for each tensor, by the error that its readers would have.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.constants.nodes import unguarded
from tensorkiln.constants.tracing import peek
from tensorkiln.dtypes import LARGEST_FLOAT8, Array, DType
from tensorkiln.ir.ranges import value_range
from tensorkiln.passes.graph.weights import WeightAxes
from tensorkiln.quantisation.calibration.ranges import Range
from tensorkiln.quantisation.qdq_placement import Route, Site

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
"""From one range for all channels, to each one's own."""
_USUAL_SHARE, _OUTLIER_FACTOR = 0.9, 2.0
_NARROWEST_CHANNEL = 2.0**-8
_SMALLEST_RANGE = 1e-20
_SAMPLED_MAPS = 64


@dataclass(frozen=True)
class Scales:
    """Each is for every channel."""

    scale: Array
    zero: Array
    mean: Array
    deviation: Array

    @staticmethod
    def along(route: Route, by_site: Mapping[Site, Scales]) -> Scales:
        return Scales(*route.gather(lambda site: by_site[site].table).T)

    @functools.cached_property
    def table(self) -> Array:
        return np.stack([self.scale, self.zero, self.mean, self.deviation], 1).astype(np.float32)


@dataclass(frozen=True)
class QuantisedGemm:
    axes: WeightAxes
    route: Route
    weights: Array

    def noise(self, data: Scales) -> float:
        """The power of the error that rounding data and weights to INT8 adds to the result, over the result's own."""
        axes, weights = self.axes, peek(self.weights)
        step = max(weights.shape[0 if axes.groups else -1] // _SAMPLED_MAPS, 1)
        scale, deviation, mean = (
            np.broadcast_to(axes.spread(own), weights.shape) for own in (data.scale, data.deviation, data.mean)
        )
        weights, scale, deviation, mean = (
            (own[::step] if axes.groups else own[..., ::step]).astype(np.float64)
            for own in (weights, scale, deviation, mean)
        )
        scaled = weights * scale
        grain = np.abs(scaled).max(axes.summed, keepdims=True) / DType.INT8.highest
        noise = ((scaled**2).sum() + ((weights != 0) * (grain * deviation / scale) ** 2).sum()) / 12
        return float(noise / max((weights**2 * (deviation**2 + mean**2)).sum(), noise, 1e-300))


def choose_scales(
    ranges: Mapping[Site, Range], readers: Sequence[QuantisedGemm], others: Sequence[Route], dtype: DType
) -> dict[Site, Scales]:
    """For the sources of the readers' routes and of the other routes."""
    routes = [*(reader.route for reader in readers), *others]
    sites = dict.fromkeys(site for route in routes for site in route.sources)
    # Padding is loaded as the quantised value 0, so that must stand for zero.
    padded = {site for route in routes if route.pads_with_zeros for site in route.sources}
    options = [
        {site: _scales(site, ranges[site], strength, dtype, symmetric=site in padded) for site in sites}
        for strength in (_STRENGTHS if dtype is DType.INT8 else [0])
    ]
    noises = {site: np.zeros(len(options)) for site in sites}
    for reader in readers if len(options) > 1 else ():
        own = [reader.noise(Scales.along(reader.route, option)) for option in options]
        for site in reader.route.sources:
            noises[site] += own
    # Where no weights take up the scales, nothing is lost by going furthest.
    return {site: options[-1 - int(noises[site][::-1].argmin())][site] for site in sites}


def _scales(site: Site, own: Range, strength: float, dtype: DType, *, symmetric: bool) -> Scales:
    ones, limit = np.ones(site.channels), own.limit
    rows = own.channels.get(site.axis)
    if rows is None or rows.shape[1] != site.channels:
        with unguarded():
            rows = np.outer([-limit * (value_range(site.value)[0] < 0), limit, 0, limit / 4], ones)
    least, most, mean, deviation = rows.astype(np.float64)
    # Floats have nothing to gain from clipping.
    below, above = (_reach(end, math.inf if dtype.is_float else limit) for end in (-least, most))
    if own.ends is not None:
        below, above = (max(end, 0) * ones for end in (-own.ends[0], own.ends[1]))
    elif limit > 1.001 * max(below.max(), above.max()):
        below, above = (limit * ones * (end.max() > 0) for end in (below, above))  # It has been widened in the cache.
    if max(below.max(), above.max()) < _SMALLEST_RANGE:
        below = above = ones
    if symmetric or dtype.is_float:
        highest = LARGEST_FLOAT8 if dtype.is_float else dtype.highest
        return Scales(_blended(np.maximum(below, above), strength) / highest, 0 * ones, mean, deviation)
    below, above = _blended(below, strength), _blended(above, strength)
    scale = (below + above) / (dtype.highest - dtype.lowest)
    return Scales(scale, dtype.lowest + np.rint(below / scale), mean, deviation)


def _reach(extremes: Array, limit: float) -> Array:
    """Channels that stand out keep their own. The rest share one, as a channel that was quiet may not always be."""
    widest = max(float(extremes.max()), 0)
    usual = max(_OUTLIER_FACTOR * float(np.quantile(extremes, _USUAL_SHARE)), widest * _NARROWEST_CHANNEL)
    return np.where(extremes > usual, extremes, min(usual, widest, limit))


def _blended(reach: Array, strength: float) -> Array:
    blended: Array = reach**strength * reach.max() ** (1 - strength)
    return blended
