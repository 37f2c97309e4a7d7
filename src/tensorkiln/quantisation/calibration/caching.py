"""Validating a calibration cache against the model, the data and the method, and writing a new one."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence

from tensorkiln import files
from tensorkiln.config import BuildConfig
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import option
from tensorkiln.network.network import Network
from tensorkiln.quantisation.calibration import fingerprints, ranges
from tensorkiln.quantisation.calibration.measuring import by_first_names
from tensorkiln.quantisation.calibration.methods import is_minmax, spelled_method
from tensorkiln.quantisation.calibration.ranges import BudgetCheck, CalibrationCache, Range, spelled
from tensorkiln.quantisation.calibration.stores import CacheStore
from tensorkiln.quantisation.qdq_placement import QdqRoutes, Route

log = logging.getLogger(__name__)


class CacheManager:
    """Of one build's cache. Raises BuildError for one that must be neither used nor replaced."""

    def __init__(self, store: CacheStore, network: Network, profiles: Sequence[QdqRoutes], config: BuildConfig) -> None:
        self._store, self._network, self._profiles, self._config = store, network, profiles, config
        self._title = f"The calibration cache {store.name}"
        self._method = spelled_method(config.method)
        self._stale: str | None = None
        """Why the data will take its place, whatever they are."""
        self.old = self._read()
        if self.old is not None:
            self._check_model(self.old)
            self._check_method(self.old)

    @property
    def data(self) -> str | None:
        """The digest of the data that would give the old cache again, if any would."""
        return None if self.old is None or self._stale else self.old.data

    def taken(self) -> CalibrationCache:
        if self.old is not None:
            why = ", which was made from the same data" * (self._config.calibration is not None)
            log.info("Taking the ranges from the calibration cache %s%s.", self._store.name, why)
        return self.old or CalibrationCache({})

    def check_writable(self) -> None:
        if not self._is_tensorrts:
            self._store.check()

    def made(self, measured: Mapping[str, Range], data: str) -> CalibrationCache:
        if self.old is not None:
            fate = "It is left as it is" if self._is_tensorrts else "It is replaced"
            why = self._stale or "it was made from other data"
            log.warning("%s is not used, as %s. %s, and the ranges come from the data.", self._title, why, fate)
        outputs = (spelled(tensor.name) for tensor in self._network.outputs)
        names = dict.fromkeys((*measured, *outputs))
        graphs = {key: {name: own[name] for name in names if name in own} for key, own in self._graphs.items()}
        model = fingerprints.of_weights(self._network)
        return CalibrationCache(measured, model, data, self._method, graphs, is_minmax=is_minmax(self._method))

    def write(self, cache: CalibrationCache, checks: Mapping[str, BudgetCheck]) -> None:
        new = dataclasses.replace(cache, checks={**cache.checks, **checks})
        if cache is not self.old:
            if not self._is_tensorrts:
                self._store.write(ranges.encode(new))
        elif new.checks != cache.checks:
            try:
                self._store.write(ranges.encode(new))
            except BuildError as error:  # Its ranges are right, and it may well be shared and read-only.
                log.warning("The measured error is not recorded. %s", error)

    @property
    def _is_tensorrts(self) -> bool:
        return self.old is not None and self.old.version == 0

    @functools.cached_property
    def _graphs(self) -> dict[str, dict[str, str]]:
        networks = self._store.networks(self._network)
        return {front_end: fingerprints.of_tensors(network) for front_end, network in networks.items()}

    def _read(self) -> CalibrationCache | None:
        """None if there is nothing there yet."""
        contents = self._store.read()
        if not contents.strip():
            return None
        if found := files.stand_in(contents):
            raise BuildError(f"{self._title} is {found}.")
        try:
            return ranges.decode(contents)
        except ValueError as error:
            raise BuildError(f"{self._title} is not a whole one: {error}. {self._store.again}") from None

    def _check_model(self, cache: CalibrationCache) -> None:
        store, title = self._store, self._title
        if misfit := self._misfit(cache):
            names = {spelled(own) for routes in self._profiles for own in routes.names.values()}
            if not store.is_strict and self._config.calibration is not None:
                self._stale = misfit
            elif store.is_strict or cache.version or names.isdisjoint(self._ranges(cache)):
                raise BuildError(f"{title} is from another model: {misfit}. {store.again}")
            else:
                log.warning("%s may be from another model: %s. %s", title, misfit, store.again)
        elif cache.version == 1 and (name := self._lost_statistics(cache)):
            raise BuildError(
                f"{title} is not a whole one: it is cut short before the statistics of {name!r}. {store.again}"
            )
        elif cache.data is None or cache.graphs.keys().isdisjoint(self._graphs):
            self._stale = "it does not say enough of what it was made from"

    def _check_method(self, cache: CalibrationCache) -> None:
        is_other = cache.method != self._method if cache.method else cache.is_minmax != is_minmax(self._method)
        if is_other:
            old = cache.method or ("minmax" if cache.is_minmax else "another method")
            self._stale = f"it was made by {old}, not by {self._method}"
            if self._config.calibration is None and self._config.calibration_method is not None:
                raise BuildError(
                    f"{self._title} can't be used, as {self._stale}. Give data with {option('calibration')} "
                    "to calibrate again, or leave the method out."
                )

    def _ranges(self, cache: CalibrationCache) -> dict[str, Range]:
        return by_first_names(cache.ranges, self._profiles[0].graph) | dict(cache.ranges)

    def _routes(self) -> list[tuple[Route, list[str]]]:
        """To each GEMM, with the names of its sources that are the model's own."""
        return [
            (route, [spelled(own.graph.names[site.value]) for site in route.sources if site.value in own.graph.names])
            for own in self._profiles
            for route in map(own.to, own.candidates)
        ]

    def _misfit(self, cache: CalibrationCache) -> str | None:
        wanted, known = dict.fromkeys(name for _, names in self._routes() for name in names), self._ranges(cache)
        missing = [name for name in wanted if name not in known]
        if cache.version == 0 and 2 * len(missing) > len(wanted) - (len(wanted) > 1):
            return f"it has no range for {len(missing)} of this one's {len(wanted)} tensors, such as {missing[0]!r}"
        if cache.model is not None and cache.model != fingerprints.of_weights(self._network):
            return "it was made with other weights"
        for front_end, digests in cache.graphs.items():
            own = self._graphs.get(front_end, {})
            if changed := [name for name, digest in digests.items() if own.get(name, digest) != digest]:
                return f"the layers or weights that give {changed[0]!r} have changed"
        layers = {layer.name for layer in self._network.all_layers()}
        promoted = (layer for check in cache.checks.values() for layer in check.promoted)
        if gone := [layer for layer in promoted if layer not in layers]:
            return f"it keeps the layer {gone[0]!r} in floating point, and this one has none of that name"
        return None

    def _lost_statistics(self, cache: CalibrationCache) -> str | None:
        """Version 1 has no last line to miss, but it ends with the statistics of each tensor that was measured.

        A tensor has none by right if it has infinities, if its scale is copied from another, or if its number of
        channels differs between profiles, which takes a slice on the way to a GEMM.
        """
        copies = collections.Counter(own.scale for own in cache.ranges.values())
        for route, names in self._routes():
            if sum(site.channels for site in route.sources) == route.site.channels:
                for name in names:
                    own = cache.ranges.get(name)
                    if own and not own.channels and math.isfinite(own.scale) and copies[own.scale] == 1:
                        return name
        return None
