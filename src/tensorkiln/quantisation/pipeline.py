"""The quantisation pipeline: calibrate once, then for each target insert Q/DQ and enforce the error budget."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import interfaces
from tensorkiln.config import PRECISIONS, BuildConfig
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import Interface, option
from tensorkiln.ir.graph import ModelGraph, Value
from tensorkiln.ir.tokens import without_padding
from tensorkiln.linker.descriptions import precision_of
from tensorkiln.network.network import Network
from tensorkiln.passes import compile_graph
from tensorkiln.passes.graph.simplify import simplify
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.quantisation.budget import promotion
from tensorkiln.quantisation.budget.probes import before_decisions, with_parts
from tensorkiln.quantisation.budget.scoring import Score, Scorer
from tensorkiln.quantisation.calibration import fingerprints
from tensorkiln.quantisation.calibration.caching import CacheManager
from tensorkiln.quantisation.calibration.measuring import check_spellings, measure, with_given_ranges
from tensorkiln.quantisation.calibration.ranges import BudgetCheck, CalibrationCache, Range
from tensorkiln.quantisation.calibration.stores import CacheStore
from tensorkiln.quantisation.constraints import label, listed
from tensorkiln.quantisation.coverage_report import inner_gemms, share_of
from tensorkiln.quantisation.data.batches import Batch, calibration_batches
from tensorkiln.quantisation.data.spooling import Samples, Spool
from tensorkiln.quantisation.probe_engines import ProbeRunner
from tensorkiln.quantisation.qdq.choosing import Quantiser
from tensorkiln.quantisation.qdq_placement import QdqRoutes
from tensorkiln.tuning.progress import Progress

log = logging.getLogger(__name__)

_TRIALS_A_LINE = 4
_MOST_KEPT_BYTES = 512 << 20
"""Of data that nobody has asked to have a budget measured on."""


@dataclass(frozen=True)
class ResolvedPrecisions:
    graphs: Sequence[ModelGraph]
    target_info: TargetInfo
    notes: Sequence[str] = ()
    is_calibrated: bool = False


class PrecisionResolver(contextlib.ExitStack):
    """Serves every target of a build. The data are read and the ranges found once, as neither depends on the target."""

    def __init__(
        self,
        network: Network,
        graphs: Sequence[ModelGraph],
        layer_types: Mapping[str, DType],
        config: BuildConfig,
        store: CacheStore | None,
        runner: ProbeRunner,
        progress: Progress,
    ) -> None:
        super().__init__()
        self.network, self.config, self.store, self.progress = network, config, store, progress
        self.outputs = list(graphs[0].outputs)
        self._given, self._precision, self._runner = graphs, PRECISIONS[config.precision], runner
        self._quantised_types = {dtype for dtype in (self._precision, *layer_types.values()) if dtype.bits == 8}
        if len(self._quantised_types) > 1:
            raise BuildError("One engine can't be calibrated for both INT8 and FP8. Choose one of them.")
        self.budget = config.budget(is_fp8=DType.FLOAT8 in self._quantised_types)
        self._checks: dict[str, BudgetCheck] = {}
        self._manager: CacheManager | None = None
        self._samples: Samples | None = None
        has_ranges = store is not None or config.ranges
        has_spare_data = config.calibration is not None and not (config.has_own_budget or config.weights)
        if not self._quantised_types and (has_ranges or has_spare_data):
            log.warning(
                "Calibration has no effect, as nothing is to be quantised. Did you mean %s?",
                option("precision", "int8"),
            )

    def resolve(self, target_info: TargetInfo, runner: ProbeRunner) -> ResolvedPrecisions:
        """The graphs with their quantising in, and the target with what is promoted. Trials run in `runner`."""
        config = self.config
        if not self._quantised_types and not config.has_own_budget:
            return ResolvedPrecisions(self._given, target_info)
        target = _TargetResolver(self, target_info)
        for quantised_type in self._quantised_types & target_info.quantised_types:
            target.calibrate(quantised_type, is_default=self._precision is quantised_type)
        if config.has_own_budget or (target.gemms and self.budget < math.inf):
            checks = self._cache.checks if self._quantised_types & target_info.quantised_types else {}
            known = checks.get(settings := target.digest())
            if known and (config.calibration is None or self._stands(known)):
                target.follow(known)
            elif config.calibration is None:
                target.follow_others(checks.values())
            else:
                if settings not in self._checks:
                    self._checks[settings] = self._measured(target, runner)
                target.follow(self._checks[settings])
        return target.result()

    def write_cache(self) -> None:
        """Once every target is resolved, as it holds what each one promotes."""
        if self._manager is not None and self.config.calibration is not None:
            self._manager.write(self._cache, self._checks)

    def _stands(self, check: BudgetCheck) -> bool:
        """Whether measuring the same data again would only repeat it."""
        return not self.config.has_own_budget and not check.by_metric and check.budget == self.budget

    def _measured(self, target: _TargetResolver, runner: ProbeRunner) -> BudgetCheck:
        if self._samples is None:
            self._samples = self._new_samples()
            for batch in self._read():
                self._samples.add(batch)
        samples, has_reference = self._samples, len(self._samples.references) > 0
        with contextlib.closing(Spool()) as spare:
            reference = samples.references if has_reference else spare
            scorer = Scorer(runner, samples.batches, reference, self.outputs, self.config.error_metric)
            return target.hold(scorer, samples, has_reference=has_reference)

    @functools.cached_property
    def graphs(self) -> list[ModelGraph]:
        return [simplify(graph, TargetInfo()) for graph in self._given]

    @functools.cached_property
    def probes(self) -> list[dict[str, Value]]:
        """For each profile, the tensors that the error is measured on."""
        is_own = self.config.has_own_budget
        found = (with_parts(graph.outputs if is_own else before_decisions(graph)) for graph in self.graphs)
        return list(map(without_padding, self.graphs, found))

    @functools.cached_property
    def routes(self) -> list[QdqRoutes]:
        return list(map(QdqRoutes, self.graphs))

    @property
    def has_work(self) -> bool:
        return any(routes.candidates for routes in self.routes)

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        if self._is_prequantised:
            return {}
        return with_given_ranges(self._cache.ranges, self.network, self.routes, self.config)

    @property
    def _is_prequantised(self) -> bool:
        return not self.has_work and self.routes[0].is_prequantised

    @functools.cached_property
    def _cache(self) -> CalibrationCache:
        """The old one if there are no data, or if it was made from the same; otherwise what the data give."""
        config, data = self.config, fingerprints.DataDigest()
        if self._is_prequantised:
            return CalibrationCache({})
        check_spellings(self.routes)
        if self.store is None:
            return CalibrationCache({} if config.calibration is None else self._calibrated(self._read()))
        manager = self._manager = CacheManager(self.store, self.network, self.routes, config)
        if config.calibration is None:
            return manager.taken()
        can_read_twice = isinstance(config.calibration, os.PathLike | Sequence)
        if manager.data and can_read_twice and manager.data == fingerprints.of_data(self._read()):
            return manager.taken()
        if not manager.data or can_read_twice:
            manager.check_writable()
        measured = self._calibrated(data.passing(self._read()))
        return manager.taken() if manager.data == data.text else manager.made(measured, data.text)

    def _calibrated(self, batches: Iterable[Batch]) -> dict[str, Range]:
        config = self.config
        self._samples = self._new_samples() if self.budget < math.inf else None
        # A budget of the user's own is against FP32 even in the layers that the model has in half precision.
        probes = self.probes if config.max_error is None else None
        counted = self._counted(batches)
        return measure(self.routes, config.method, counted, self._runner, self._samples, probes)

    def _new_samples(self) -> Samples:
        most_bytes = math.inf if self.config.has_own_budget else _MOST_KEPT_BYTES
        return self.enter_context(contextlib.closing(Samples(most_bytes)))

    def _read(self) -> Iterable[Batch]:
        return calibration_batches(self.graphs, self.config)

    def _counted(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if batch.number.bit_count() == 1 or batch.number % 256 == 0:
                self.progress.say(f"Calibrating: batch {batch.number}")
            yield batch


class _TargetResolver:
    """For one target."""

    def __init__(self, shared: PrecisionResolver, target_info: TargetInfo) -> None:
        self._shared, self._target_info = shared, target_info
        self._graphs, self._config = shared.graphs, shared.config
        self._quantisers: list[Quantiser] = []
        self._quantised_type: DType | None = None
        self._promoted: set[str] = set()
        """The layers whose GEMMs the budget keeps from being quantised."""
        self._notes: list[str] = []
        self._latest: dict[int, tuple[object, ModelGraph]] = {}
        """By profile, the graph that was quantised last, and how. The last trial is usually the engine."""

    def calibrate(self, dtype: DType, *, is_default: bool) -> None:
        profiles, ranges = self._shared.routes, self._shared.ranges
        if not ranges and profiles[0].is_prequantised:
            return
        if not ranges and self._shared.has_work:
            absent = f" There is no cache at {store.name} yet." if (store := self._shared.store) else ""
            raise BuildError(
                f"{label(dtype)} needs the range of each tensor, and no Q/DQ nodes give those of the GEMMs' data."
                f"{absent} {_calibration_advice()}"
            )
        self._quantised_type = dtype
        self._quantisers = [Quantiser(own, ranges, self._target_info, dtype, is_default=is_default) for own in profiles]

    @property
    def gemms(self) -> list[str]:
        """The layers that are quantised unless they are promoted."""
        gemms = (gemm for quantiser in self._quantisers for gemm in quantiser.gemms)
        wanted = (own for own in gemms if self._target_info.chosen_type(own.layers) is not DType.FLOAT32)
        return list(dict.fromkeys(gemm.layers[0] for gemm in wanted))

    def digest(self) -> str:
        """Of what decides the error, beside the model and the data."""
        target_info, ranges = self._target_info, self._shared.ranges if self._quantised_type else {}
        scales = {name: (own.scale, own.ends) for name, own in ranges.items()}
        types = {name: dtype.value for name, dtype in target_info.layer_types.items()}
        arithmetic = self._quantised_type and self._quantised_type.value, target_info.float_type.value, target_info.tf32
        return fingerprints.digest((arithmetic, types, self.gemms, scales))

    def _fixed(self) -> set[str]:
        """The layers that are not to be promoted. The default budget gives way to all that is set by hand."""
        config, types = self._config, self._target_info.layer_types
        if config.has_own_budget:
            return {name for name, dtype in types.items() if config.obeys or dtype is DType.FLOAT32}
        ranged = (item for own in self._quantisers for item in own.gemms if own.is_ranged_by_hand(item))
        return {*types, *(gemm.layers[0] for gemm in ranged)}

    def hold(self, scorer: Scorer, samples: Samples, *, has_reference: bool) -> BudgetCheck:
        """If the budget does not hold, first the floats alone are made to fit it, and then what is quantised."""
        config, asked, gemms, probes = self._config, self._target_info, self.gemms, self._shared.probes
        self._shared.progress.say(f"Measuring the error against the budget of {self._shared.budget:g}")
        if not has_reference:
            layers = (layer.name for layer in self._shared.network.all_layers())
            scorer.set_reference(lambda profile: self._probed(profile, (), asked), _in_float32(asked, layers))
        scores: dict[object, Score] = {}

        def trial(widened: Iterable[str], quantised: Collection[str], among: Sequence[int] | None = None) -> Score:
            target_info = _in_float32(asked, widened)
            key = frozenset(target_info.layer_types.items()), frozenset(quantised), tuple(among or ())
            if key not in scores:
                self._tell_of_trial(len(scores))
                scores[key] = scorer.score(
                    lambda profile: self._probed(profile, quantised, target_info), target_info, among
                )
            return scores[key]

        def check(error: float, widened: Iterable[str] = (), promoted: Iterable[str] = ()) -> BudgetCheck:
            counts, by_metric = (len(samples.batches), samples.seen), config.error_metric is not None
            return BudgetCheck(
                error, self._shared.budget, by_metric, *counts, tuple(dict.fromkeys(widened)), tuple(promoted)
            )

        most, fixed, is_smooth = self._shared.budget, self._fixed(), config.error_metric is None
        if (error := trial((), gemms).error if any(probes) else 0) <= most:
            return check(error)
        # Often one layer with outliers is all that is wrong, and trying it takes one engine where a search takes ten.
        crests = {item.layers[0]: own.crest_factor(item) for own in self._quantisers for item in own.gemms}
        if suspect := max((name for name in gemms if name not in fixed), key=crests.__getitem__, default=None):
            rest = [name for name in gemms if name != suspect]
            if (error := trial((), rest).error) <= most:
                return check(error, promoted=[suspect])
        calls = (call for graph in self._graphs for call in compile_graph(graph, asked).calls)
        narrow = dict.fromkeys(call.layers for call in calls if precision_of(call.kernel) in ("tf32", "fp16", "bf16"))
        kernels = [own for own in narrow if fixed.isdisjoint(own)]

        def all_but(low: Collection[tuple[str, ...]]) -> list[str]:
            return [layer for own in kernels if own not in low for layer in own]

        if not config.has_own_budget:
            # What no promotion can mend is no reason to promote everything else.
            floor = trial(all_but(()), [name for name in gemms if name in fixed]).error
            most = most if floor <= most else math.hypot(floor, most)
        wide, error = promotion.hold(
            most, kernels, lambda low, among: trial(all_but(low), (), among), is_smooth=is_smooth
        )
        widened, promoted = [layer for own in wide for layer in own], list[str]()
        if gemms := [name for name in gemms if name not in widened]:
            kept, free = [name for name in gemms if name in fixed], [name for name in gemms if name not in fixed]
            promoted, error = promotion.hold(
                most, free, lambda low, among: trial(widened, [*kept, *low], among), is_smooth=is_smooth
            )
        if error > most and config.has_own_budget:
            raise BuildError(
                f"The error is {error:.3g} with every layer promoted that may be, over the budget of {most:g}. "
                f"Raise {option('max_error')}"
                + (f", or build with {option('precision_constraints', 'prefer')}." if config.obeys else ".")
            )
        return check(error, widened, promoted)

    def _tell_of_trial(self, number: int) -> None:
        """The first, 0, measures the engine that was asked for. The search that may follow can take minutes."""
        if number == 1:
            self._shared.progress.say(
                f"It is over the budget, so trials will find the layers to promote. A larger {option('max_error')} "
                "takes fewer, and an infinite one none."
            )
        elif number and number % _TRIALS_A_LINE == 0:
            self._shared.progress.say(f"Finding the layers to promote: trial {number}")

    def follow(self, check: BudgetCheck) -> None:
        self._promote(check.widened, check.promoted)
        error, most = check.error, check.budget
        some = f"{check.measured_batches} of the {check.batches} calibration batches"
        data = "the calibration data" if check.measured_batches == check.batches else some
        outcome = f"within the budget of {most:g}."
        if error > most:
            outcome = (
                f"over the budget of {most:g}, and promotion can't mend it: it comes from the precisions and ranges "
                "that are set by hand, or from the model's own Q/DQ nodes."
            )
        is_large = error > most or (error > self._shared.budget and not check.by_metric)
        self._note(f"The error over {data} is {error:.2g}, {outcome}", is_warning=is_large)

    def follow_others(self, checks: Collection[BudgetCheck]) -> None:
        """With no data and no check for these settings, promote whatever any build with the same ranges had to."""
        asked, gemms = self._target_info.layer_types, self.gemms
        has_halves = self._target_info.float_type is not DType.FLOAT32 or self._target_info.tf32
        self._promote(
            [layer for own in checks for layer in own.widened if layer not in asked and has_halves],
            [layer for own in checks for layer in own.promoted if layer not in asked and layer in gemms],
        )
        log.info("The error of this build is not measured, as that takes calibration data.")

    def _promote(self, widened: Sequence[str], promoted: Sequence[str]) -> None:
        self._target_info, self._promoted = _in_float32(self._target_info, widened), set(promoted)
        for layers, dtype in ((widened, DType.FLOAT32), (promoted, self._target_info.float_type)):
            if names := listed(layers):
                note = f"Promoted to {label(dtype)} to hold the error budget, the most harmful first: {names}."
                self._note(note, is_warning=not self._config.has_own_budget)

    def _note(self, note: str, *, is_warning: bool) -> None:
        self._notes.append(note)
        log.log(logging.WARNING if is_warning else logging.INFO, "%s", note)

    def _probed(self, profile: int, layers: Collection[str], target_info: TargetInfo) -> ModelGraph:
        return self._quantised(profile, layers, target_info, self._shared.probes[profile])

    def _quantised(
        self, profile: int, layers: Collection[str], target_info: TargetInfo, outputs: Iterable[str]
    ) -> ModelGraph:
        graph, key = self._graphs[profile], (frozenset(layers), target_info.layer_types)
        if profile not in self._latest or self._latest[profile][0] != key:
            graph = dataclasses.replace(graph, outputs={**graph.outputs, **self._shared.probes[profile]})
            if layers:
                quantiser = self._quantisers[profile]
                gemms = {item: None for item in quantiser.gemms if item.layers[0] in layers}
                graph = quantiser.quantised(gemms, target_info, graph)
            self._latest[profile] = key, graph
        graph = self._latest[profile][1]
        return dataclasses.replace(graph, outputs={name: graph.outputs[name] for name in outputs})

    def result(self) -> ResolvedPrecisions:
        layers, outputs = set(self.gemms) - self._promoted, self._shared.outputs
        graphs = [self._quantised(profile, layers, self._target_info, outputs) for profile in range(len(self._graphs))]
        return ResolvedPrecisions(
            graphs, self._target_info, [*self._explain(layers), *self._notes], self._quantised_type is not None
        )

    def _explain(self, quantised: Collection[str]) -> Iterator[str]:
        if self._quantised_type is None:
            return
        name, done = label(self._quantised_type), share_of(self._graphs[0], quantised)
        share = f"{name} has {done:.0%} of the multiply-adds with weights."
        log.log(logging.INFO if done else logging.WARNING, "%s", share)
        yield share
        by_reason: dict[str, list[str]] = {}
        for quantiser in self._quantisers:
            for anchor, reason in quantiser.reasons.items():
                by_reason.setdefault(reason, []).extend(anchor.layers[:1])
        if inner := [layer for gemm in inner_gemms(self._graphs[0]) for layer in gemm.layers[:1]]:
            by_reason["they are inside a branch or a loop"] = inner
        for reason, layers in by_reason.items():
            yield f"Not in {name}, as {reason}: {listed(layers)}."


def _in_float32(target_info: TargetInfo, layers: Iterable[str]) -> TargetInfo:
    return dataclasses.replace(
        target_info, layer_types={**target_info.layer_types, **dict.fromkeys(layers, DType.FLOAT32)}
    )


def _calibration_advice() -> str:
    if interfaces.current() is Interface.TENSORRT:
        return f"Set {option('calibration')}, or each tensor's dynamic_range."
    if interfaces.current() is Interface.TRTEXEC:
        return f"Give {option('calibration')} a cache that was made for this model."
    return (
        f"Give sample inputs with {option('calibration')}, an earlier build's {option('calibration_cache')}, "
        f"or each tensor's range with {option('ranges')}."
    )
