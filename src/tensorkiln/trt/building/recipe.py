"""Building a blueprint's network with a `BuildConfig`, and the formats that TensorRT's API adds to one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorkiln.trt.network.lowering
import tensorkiln.trt.plugins.lowering  # noqa: F401  These two register the lowerings of a blueprint's nodes.
from tensorkiln.builder import build_network
from tensorkiln.config import BuildConfig
from tensorkiln.frontends.onnx import import_model
from tensorkiln.network.network import Network
from tensorkiln.plan.schema import Bundle
from tensorkiln.trt.blueprint import Blueprint
from tensorkiln.trt.building.calibrators import KeptCache
from tensorkiln.trt.building.reformatting import with_formats, with_sizes_as_shapes
from tensorkiln.trt.formats import LAYOUTS
from tensorkiln.tuning.cache import TuningCache
from tensorkiln.tuning.policies.base import Policy
from tensorkiln.tuning.progress import Progress

Ranges: TypeAlias = Mapping[str, Sequence[Sequence[int]]]
"""By input, a min, opt and max."""

tensorrt_config = functools.partial(BuildConfig, constrains_gemms_only=True)


def network_of(blueprint: Blueprint) -> Network:
    return import_model(blueprint.model, None, blueprint.weights)


@dataclass(frozen=True)
class Recipe:
    """What decides an engine's kernels, apart from its network. A refit builds with the same one."""

    config: BuildConfig
    formats: Mapping[str, str]
    """Of the inputs and outputs that are not linear."""
    shape_outputs: Sequence[str]

    def changed(self, **options: Any) -> Recipe:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **options))

    def with_ports(self, network: Network) -> Network:
        return with_sizes_as_shapes(with_formats(network, self.formats), self.shape_outputs)

    @property
    def padded_config(self) -> BuildConfig:
        """For the network `with_ports`, whose inputs' channels fill whole vectors."""

        def padded(name: str, ends: Any) -> Any:
            return list(map(LAYOUTS[self.formats[name]].padded, ends)) if name in self.formats else ends

        shapes = [{name: padded(name, ends) for name, ends in own.items()} for own in self.config.profiles]
        return dataclasses.replace(self.config, shapes=shapes)

    def build(
        self,
        network: Network,
        store: KeptCache | None,
        cache: TuningCache,
        progress: Progress,
        policy: Policy | None = None,
    ) -> Bundle:
        return build_network(self.with_ports(network), self.padded_config, cache, progress, store=store, policy=policy)
