"""From ranges to a scale and a zero point for each channel, and an estimate of the error that they cause.

Giving a channel a range of its own moves the difficulty of outliers from the data to its readers' weights, as in
SmoothQuant (Xiao et al., 2023). How far to go is chosen for each tensor, by the error that its readers would have.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.calibration.ranges import Range
from tensorkiln.calibration.routes import Route, Site
from tensorkiln.dtypes import LARGEST_FLOAT8, Array, DType
from tensorkiln.ir.ranges import value_range
from tensorkiln.passes.weights import WeightAxes

# From one range for all channels towards each one's own. Going all the way would clip those that happened to be quiet.
_STRENGTHS = (0.0, 0.25, 0.5, 0.75)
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
class Reader:
    axes: WeightAxes
    route: Route
    weights: Array

    def noise(self, data: Scales) -> float:
        """The variance that rounding data and weights to INT8 adds to the result, over the result's own."""
        axes, weights = self.axes, self.weights
        step = max(weights.shape[0 if axes.groups else -1] // _SAMPLED_MAPS, 1)
        scale, deviation = (np.broadcast_to(axes.spread(own), weights.shape) for own in (data.scale, data.deviation))
        weights, scale, deviation = (
            (own[::step] if axes.groups else own[..., ::step]).astype(np.float64) for own in (weights, scale, deviation)
        )
        scaled = weights * scale
        grain = np.abs(scaled).max(axes.summed, keepdims=True) / DType.INT8.highest
        noise = ((scaled**2).sum() + ((weights != 0) * (grain * deviation / scale) ** 2).sum()) / 12
        return float(noise / max(((weights * deviation) ** 2).sum(), noise, 1e-300))


def choose_scales(
    ranges: Mapping[Site, Range], readers: Sequence[Reader], others: Sequence[Route], dtype: DType
) -> dict[Site, Scales]:
    """For the sources of the readers' routes and of the other routes."""
    routes = [*(reader.route for reader in readers), *others]
    sites = dict.fromkeys(site for route in routes for site in route.sources)
    # Padding is loaded as the code 0, so that must stand for zero.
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
    if rows is None:
        rows = np.outer([-limit * (value_range(site.value)[0] < 0), limit, 0, limit / 4], ones)
    least, most, mean, deviation = rows.astype(np.float64)
    below, above = np.minimum(-least, limit), np.minimum(most, limit)
    if own.ends is not None:
        below, above = (max(end, 0) * ones for end in (-own.ends[0], own.ends[1]))
    elif dtype is DType.FLOAT8 or abs(limit - max(below.max(), above.max())) > 1e-3 * limit:
        # Floats have nothing to gain from clipping; and a range that has been widened in the cache holds as it is.
        below, above = (max(limit, float(end.max())) * ones * (end.max() > 0) for end in (-least, most))
    if max(below.max(), above.max()) < _SMALLEST_RANGE:
        below = above = ones
    if symmetric or dtype is DType.FLOAT8:
        highest = LARGEST_FLOAT8 if dtype.is_float else dtype.highest
        return Scales(_blended(np.maximum(below, above), strength) / highest, 0 * ones, mean, deviation)
    below, above = _blended(below, strength), _blended(above, strength)
    scale = (below + above) / (dtype.highest - dtype.lowest)
    return Scales(scale, dtype.lowest + np.rint(below / scale), mean, deviation)


def _blended(reach: Array, strength: float) -> Array:
    widest = max(float(reach.max()), 0)
    blended: Array = np.maximum(reach, widest * _NARROWEST_CHANNEL) ** strength * widest ** (1 - strength)
    return blended
