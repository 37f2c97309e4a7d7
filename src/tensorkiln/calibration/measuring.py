"""Getting a range for each tensor: from the cache, or else from data; and by hand."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln import files
from tensorkiln.calibration import ranges
from tensorkiln.calibration.constraints import listed
from tensorkiln.calibration.methods import is_minmax, parse_method
from tensorkiln.calibration.ranges import Cache, Range, spelled
from tensorkiln.calibration.request import Request
from tensorkiln.calibration.routes import Routes
from tensorkiln.calibration.statistics import Statistics, watching
from tensorkiln.calibration.stores import Store
from tensorkiln.calibration.workshop import Batch, Workshop
from tensorkiln.errors import BuildError
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.network.network import Network

log = logging.getLogger(__name__)

_SAMPLED_WEIGHTS = 256
_AGAIN = "Delete it to calibrate again, or name another file."


def find_ranges(
    network: Network, profiles: Sequence[Routes], request: Request, batches: Iterable[Batch], workshop: Workshop
) -> dict[str, Range]:
    """By `spelled` name."""
    _check_spellings(profiles)
    model = _digest(network)
    cache = None if request.cache is None else _read(request.cache, model, profiles)
    if cache is not None and request.cache is not None:
        unread = ", in place of the data" * (request.data is not None)
        level = logging.WARNING if unread and request.max_error is None else logging.INFO
        log.log(level, "Taking the ranges from the calibration cache %s%s.", request.cache.name, unread)
    elif request.data is not None:
        if request.cache is not None:
            request.cache.check()
        cache = Cache(_measure(profiles, request.method, batches, workshop), model)
        if request.cache is not None:
            request.cache.write(ranges.encode(cache, minmax=is_minmax(request.method)))
    found = dict(cache.ranges if cache else {})
    graph = profiles[0].graph
    found |= _by_first_names({spelled(name): Range.reaching(limit) for name, limit in request.limits.items()}, graph)
    known = {tensor.name for tensor in (*network.reads, *(entry.tensor for entry in network.inputs))}
    used = {name for routes in profiles for step in routes.observed if (name := routes.names.get(step.site.value))}
    for name in request.ranges:
        if name not in known | used:
            raise BuildError(f"A range is given for {name!r}, which is not a tensor of the model. Check its name.")
        ends, name = request.ends(name), graph.aliases.get(name, name)
        if name not in used:
            log.warning("The range for %r has no effect, as that tensor is not quantised.", name)
        earlier = found.get(spelled(name), Range(0))
        found[spelled(name)] = dataclasses.replace(
            Range.reaching(max(map(abs, ends))), channels=earlier.channels, ends=ends
        )
    return found


def _check_spellings(profiles: Sequence[Routes]) -> None:
    """Tensors that are spelled alike would share one range."""
    owners: dict[str, str] = {}
    for name in (name for routes in profiles for name in routes.names.values()):
        if (other := owners.setdefault(spelled(name), name)) != name:
            raise BuildError(
                f"Calibration can't tell the tensors {other!r} and {name!r} apart, as their names differ only in "
                "white space. Rename one in the model."
            )


def _by_first_names(given: Mapping[str, Range], graph: ModelGraph) -> dict[str, Range]:
    aliases = {spelled(alias): spelled(name) for alias, name in graph.aliases.items()}
    return {aliases.get(name, name): own for name, own in given.items()}


def _measure(profiles: Sequence[Routes], method: str, batches: Iterable[Batch], workshop: Workshop) -> dict[str, Range]:
    watched = [[step.site for step in routes.observed if step.selects or not step.parts] for routes in profiles]
    seen: dict[str, dict[tuple[int, int], Statistics]] = {}
    count = 0
    runs = workshop.run(batches, lambda profile: watching(profiles[profile].graph, watched[profile]))
    for batch, outputs in runs if any(watched) else ((batch, {}) for batch in batches):
        for number, site in enumerate(watched[batch.profile]):
            name = profiles[batch.profile].names[site.value]
            statistics = seen.setdefault(spelled(name), {}).setdefault((site.axis, site.channels), Statistics())
            statistics.add(outputs, number)
            if math.isnan(statistics.largest):
                raise BuildError(
                    f"On calibration batch {batch.number}, the model's tensor {name!r} has NaNs even in FP32. "
                    "Check that batch, and that it is prepared as the model expects."
                )
        count = batch.number
    log.info("Calibrated %d tensors on %d batches, by %s.", len(seen), count, method)
    found = {name: Range.measured(by_axis, parse_method(method)) for name, by_axis in seen.items()}
    if silent := [name for name, own in found.items() if own.scale == 0]:
        log.warning("These are zero in every calibration batch, so their range is taken as 1: %s.", listed(silent, 5))
    # TensorRT also wants ranges for the results of pools, concatenations and views.
    for routes in profiles:
        for step in (step for step in routes.observed if step.site.value in routes.names):
            sources = [found.get(spelled(routes.names[site.value])) for site in step.sources]
            if scales := [source.scale for source in sources if source]:
                found.setdefault(spelled(routes.names[step.site.value]), Range(max(scales)))
    return found


def _read(store: Store, model: str, profiles: Sequence[Routes]) -> Cache | None:
    """None if there is nothing there yet."""
    name, contents = store.name, store.read()
    if not contents.strip():
        return None
    if found := files.stand_in(contents):
        raise BuildError(f"The calibration cache {name} is {found}.")
    try:
        cache = ranges.decode(contents)
    except ValueError as error:
        raise BuildError(f"The calibration cache {name} is not a whole one: {error}. {_AGAIN}") from None
    cache = dataclasses.replace(cache, ranges=_by_first_names(cache.ranges, profiles[0].graph) | dict(cache.ranges))
    if misfit := _misfit(cache, model, profiles):
        names = {spelled(own) for routes in profiles for own in routes.names.values()}
        if store.is_strict or names.isdisjoint(cache.ranges):
            raise BuildError(f"The calibration cache {name} is from another model: {misfit}. {_AGAIN}")
        log.warning("The calibration cache %s may be from another model: %s. %s", name, misfit, _AGAIN)
    return cache


def _misfit(cache: Cache, model: str, profiles: Sequence[Routes]) -> str | None:
    wanted = {
        spelled(routes.names[site.value]): None
        for routes in profiles
        for product in routes.candidates
        for site in routes.to(product).sources
        if site.value in routes.graph.names
    }
    missing = [name for name in wanted if name not in cache.ranges]
    if cache.model is None and 2 * len(missing) > len(wanted) - (len(wanted) > 1):
        return f"it has no range for {len(missing)} of this one's {len(wanted)} tensors, such as {missing[0]!r}"
    if cache.model not in (None, model):
        return "it was made with other weights"
    return None


def _digest(network: Network) -> str:
    """Of samples of the weights as the model gives them, so it depends on no pass, name or order."""
    arrays = (tensor.weights for tensor in dict.fromkeys(network.reads) if tensor.weights is not None)
    samples = (
        array.flat[:: max(array.size // _SAMPLED_WEIGHTS, 1)].astype("<f4").tobytes()
        for array in arrays
        if array.size and (array.dtype.kind not in "biu" or (array.ndim > 1 and array.itemsize == 1))
    )
    return hashlib.sha256(b"".join(sorted(set(samples)))).hexdigest()[:16]
