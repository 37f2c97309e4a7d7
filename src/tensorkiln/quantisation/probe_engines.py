"""Building and running the untimed engines that collect calibration statistics and measure errors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tensorkiln.constants.nodes import unguarded
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError, InputError
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.passes import compile_graph
from tensorkiln.passes.lowering.rebasing import rebased
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.plan.schema import FORMAT_VERSION, Bundle, Plan
from tensorkiln.quantisation.data.batches import Batch, Tensors
from tensorkiln.runtime.context import run_seeded
from tensorkiln.runtime.engine import Engine
from tensorkiln.tuning.policies.base import Policy
from tensorkiln.tuning.tuner import Tuner


@dataclass(frozen=True)
class ProbeRunner:
    """Its tuner is for the build's device, or in a cross-build for this CPU, which then rounds as the target would."""

    tuner: Callable[[], Tuner]
    policy: Policy
    card: str | None

    def run(
        self, batches: Iterable[Batch], graph_for: Callable[[int], ModelGraph], target_info: TargetInfo | None = None
    ) -> Iterator[tuple[Batch, Tensors]]:
        """Each batch with its outputs. With no target it is the FP32 calibration engine, which a selector sees.

        A batch gets the same random numbers in every engine, so that they don't count as error.
        """
        context_for = functools.cache(lambda profile: self._build(profile, graph_for(profile), target_info).context())
        for batch in batches:
            try:
                outputs = run_seeded(context_for(batch.profile), batch.inputs, batch.number)
            except InputError as error:
                raise BuildError(f"Calibration batch {batch.number} does not fit the model. {error}") from None
            yield batch, outputs

    @unguarded()
    def _build(self, profile: int, graph: ModelGraph, wanted: TargetInfo | None) -> Engine:
        tuner = self.tuner()
        target_info = tuner.backend.target_info(DType.FLOAT32, tf32=wanted is not None and wanted.tf32)
        if wanted is not None:
            types = {name: getattr(wanted, name) for name in ("float_type", "half_types", "layer_types")}
            target_info = dataclasses.replace(target_info, **types)
        routine = rebased(compile_graph(graph, target_info))
        policy = Policy() if wanted else self.policy.for_calibration(profile)
        made = policy.make_programs(tuner, [graph], [routine])
        plan = Plan(FORMAT_VERSION, "", "calibration", "", (), made.programs)
        return Engine(Bundle(plan, made.modules, made.weights), device=self.card)
