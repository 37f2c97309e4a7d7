"""From the precisions that a build asks for to those that it gets."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.calibration import budget
from tensorkiln.calibration.accounting import inner_products, share_of
from tensorkiln.calibration.choosing import Quantiser
from tensorkiln.calibration.constraints import label, listed
from tensorkiln.calibration.measuring import find_ranges
from tensorkiln.calibration.ranges import Range
from tensorkiln.calibration.request import Request
from tensorkiln.calibration.routes import Routes
from tensorkiln.calibration.scoring import Score, Scorer, Spool, with_parts
from tensorkiln.calibration.workshop import Batch, Workshop, batches_for
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.network.network import Network
from tensorkiln.passes import compile_graph
from tensorkiln.passes.simplify import simplify
from tensorkiln.passes.traits import Traits
from tensorkiln.tuning.descriptions import precision_of
from tensorkiln.tuning.progress import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settled:
    graphs: Sequence[ModelGraph]
    traits: Traits
    notes: Sequence[str] = ()
    is_calibrated: bool = False


class Settler(contextlib.ExitStack):
    """Serves every target of a build. The data are read and the ranges found once, as neither depends on the target."""

    def __init__(
        self,
        network: Network,
        graphs: Sequence[ModelGraph],
        precision: DType,
        layer_types: Mapping[str, DType],
        request: Request,
        workshop: Workshop,
        progress: Progress,
    ) -> None:
        super().__init__()
        self.network, self.request, self.progress = network, request, progress
        self.outputs = list(graphs[0].outputs)
        self._given, self._precision, self._workshop = graphs, precision, workshop
        self._code_types = {dtype for dtype in (precision, *layer_types.values()) if dtype.bits == 8}
        if len(self._code_types) > 1:
            raise BuildError("One engine can't be calibrated for both INT8 and FP8. Choose one of them.")
        has_ranges = request.cache is not None or request.ranges
        if not self._code_types and (has_ranges or (request.data is not None and request.max_error is None)):
            log.warning("Calibration has no effect, as nothing is to be quantised. Did you mean --precision int8?")

    def settle(self, traits: Traits, workshop: Workshop) -> Settled:
        """The graphs with their quantising in, and the traits with what has been lifted. Trials run in `workshop`."""
        most = self.request.max_error
        if not self._code_types and most is None:
            return Settled(self._given, traits)
        settling = _Settling(self, traits)
        for code_type in self._code_types & traits.code_types:
            settling.calibrate(code_type, is_default=self._precision is code_type)
        if most is not None:
            with contextlib.closing(Spool()) as reference:
                settling.hold(most, Scorer(workshop, self._kept, reference, self.outputs, self.request.metric))
        return settling.result()

    @functools.cached_property
    def graphs(self) -> list[ModelGraph]:
        graphs = [simplify(graph, Traits()) for graph in self._given]
        return graphs if self.request.max_error is None else list(map(with_parts, graphs))

    @functools.cached_property
    def routes(self) -> list[Routes]:
        return list(map(Routes, self.graphs))

    @property
    def has_work(self) -> bool:
        return any(routes.candidates for routes in self.routes)

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        if not self.has_work and self.routes[0].is_prequantised:
            return {}
        batches = (
            self._read() if self.request.max_error is None else map(self._kept.__getitem__, range(len(self._kept)))
        )
        return find_ranges(self.network, self.routes, self.request, self._counted(batches), self._workshop)

    def _read(self) -> Iterable[Batch]:
        return () if self.request.data is None else batches_for(self.graphs, self.request)

    @functools.cached_property
    def _kept(self) -> Spool:
        batches = self.enter_context(contextlib.closing(Spool()))
        for batch in self._read():
            batches.append(batch)
        return batches

    def _counted(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if batch.number.bit_count() == 1 or batch.number % 256 == 0:
                self.progress.say(f"Calibrating: batch {batch.number}")
            yield batch


class _Settling:
    """For one target."""

    def __init__(self, shared: Settler, traits: Traits) -> None:
        self._shared, self._traits = shared, traits
        self._graphs, self._request = shared.graphs, shared.request
        self._quantisers: list[Quantiser] = []
        self._code_type: DType | None = None
        self._lifted: set[str] = set()
        """The layers whose products the budget keeps from being quantised."""
        self._notes: list[str] = []

    def calibrate(self, dtype: DType, *, is_default: bool) -> None:
        profiles, ranges, request = self._shared.routes, self._shared.ranges, self._request
        if not ranges and profiles[0].is_prequantised:
            return
        if not ranges and self._shared.has_work:
            absent = "" if request.cache is None else f" There is no cache at {request.cache.name} yet."
            raise BuildError(
                f"{label(dtype)} needs the range of each tensor, and no Q/DQ nodes give those of the products' data."
                f"{absent} {request.advice}"
            )
        self._code_type = dtype
        self._quantisers = [Quantiser(own, ranges, self._traits, dtype, is_default=is_default) for own in profiles]

    def hold(self, most: float, scorer: Scorer) -> None:
        """First the floats alone are made to fit the budget, and then what is quantised on top of them."""
        request, asked = self._request, self._traits
        layers = [layer.name for layer in self._shared.network.all_layers()]
        fixed = {name for name, dtype in asked.layer_types.items() if request.obeys or dtype is DType.FLOAT32}
        scorer.set_reference(self._graphs.__getitem__, _in_float32(asked, layers))

        def trial(traits: Traits, quantised: Collection[str], among: Sequence[int] | None) -> Score:
            return scorer.score(lambda profile: self._quantised(profile, quantised, traits), traits, among)

        calls = (call for graph in self._graphs for call in compile_graph(graph, asked).calls)
        narrow = dict.fromkeys(call.layers for call in calls if precision_of(call.kernel) in ("tf32", "fp16", "bf16"))
        kernels = [own for own in narrow if fixed.isdisjoint(own)]

        def only(low: Sequence[tuple[str, ...]]) -> Traits:
            return _in_float32(asked, (layer for own in kernels if own not in low for layer in own))

        self._shared.progress.say(f"Measuring the error against the budget of {most:g}")
        is_smooth = request.metric is None
        widened, error = budget.hold(most, kernels, lambda low, among: trial(only(low), (), among), is_smooth=is_smooth)
        self._traits = only([own for own in kernels if own not in widened])
        self._report((layer for own in widened for layer in own), DType.FLOAT32)
        products = list(self._product_layers())
        if products:
            kept, free = [name for name in products if name in fixed], [name for name in products if name not in fixed]
            lifted, error = budget.hold(
                most, free, lambda low, among: trial(self._traits, [*kept, *low], among), is_smooth=is_smooth
            )
            self._lifted = set(lifted)
            self._report(lifted, self._traits.float_type)
        if error > most:
            raise BuildError(
                f"The error is {error:.3g} with every layer lifted that may be, which is over the budget of {most:g}. "
                "Raise --max-error" + (", or build with --precision-constraints prefer." if request.obeys else ".")
            )
        self._notes.append(f"The error over the calibration data is {error:.2g}, within the budget of {most:g}.")
        log.info("%s", self._notes[-1])

    def _report(self, layers: Iterable[str], dtype: DType) -> None:
        if names := listed(layers):
            self._notes.append(f"Lifted to {label(dtype)} to hold the error budget, the most harmful first: {names}.")
            log.info("%s", self._notes[-1])

    def _product_layers(self) -> dict[str, None]:
        products = (product for quantiser in self._quantisers for product in quantiser.products)
        return dict.fromkeys(
            product.layers[0] for product in products if self._traits.chosen_type(product.layers) is not DType.FLOAT32
        )

    def _quantised(self, profile: int, layers: Collection[str], traits: Traits) -> ModelGraph:
        if not layers:
            return self._graphs[profile]
        quantiser = self._quantisers[profile]
        return quantiser.quantised({item: None for item in quantiser.products if item.layers[0] in layers}, traits)

    def result(self) -> Settled:
        layers = self._product_layers().keys() - self._lifted
        graphs = [self._quantised(profile, layers, self._traits) for profile in range(len(self._graphs))]
        names = self._shared.outputs
        graphs = [dataclasses.replace(own, outputs={name: own.outputs[name] for name in names}) for own in graphs]
        return Settled(graphs, self._traits, [*self._explain(layers), *self._notes], self._code_type is not None)

    def _explain(self, quantised: Collection[str]) -> Iterator[str]:
        if self._code_type is None:
            return
        name, done = label(self._code_type), share_of(self._graphs[0], quantised)
        share = f"{name} has {done:.0%} of the multiply-adds with weights."
        log.log(logging.INFO if done else logging.WARNING, "%s", share)
        yield share
        by_reason: dict[str, list[str]] = {}
        for quantiser in self._quantisers:
            for anchor, reason in quantiser.reasons.items():
                by_reason.setdefault(reason, []).extend(anchor.layers[:1])
        if inner := [layer for product in inner_products(self._graphs[0]) for layer in product.layers[:1]]:
            by_reason["they are inside a branch or a loop"] = inner
        for reason, layers in by_reason.items():
            yield f"Not in {name}, as {reason}: {listed(layers)}."


def _in_float32(traits: Traits, layers: Iterable[str]) -> Traits:
    return dataclasses.replace(traits, layer_types={**traits.layer_types, **dict.fromkeys(layers, DType.FLOAT32)})
