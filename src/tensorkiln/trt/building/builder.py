"""TensorRT's Builder."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from tensorkiln.backends.selection import select_backends
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import EngineError, Error, ModelError
from tensorkiln.frontends.onnx import import_model, read_model
from tensorkiln.network.bounds import parse_bounds
from tensorkiln.network.missing_bounds import lower_profiles
from tensorkiln.network.network import Network
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.plan.schema import Bundle
from tensorkiln.trt import devices
from tensorkiln.trt.blueprint import BATCH, Blueprint
from tensorkiln.trt.building import calibrators, refit_data
from tensorkiln.trt.building.calibrators import IInt8Calibrator, KeptCache
from tensorkiln.trt.building.config import OWN_SOURCES, IBuilderConfig
from tensorkiln.trt.building.monitor import Monitored
from tensorkiln.trt.building.profile import IOptimizationProfile
from tensorkiln.trt.building.recipe import Ranges, Recipe, network_of
from tensorkiln.trt.building.timing import BuildCache
from tensorkiln.trt.building.to_config import REFITTING, read_recipe, shapes_in
from tensorkiln.trt.error_policy import Closed, Logged, Scoped, Unused, called_back, expect, reported
from tensorkiln.trt.formats import LAYOUTS
from tensorkiln.trt.logger import ILogger, listening
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.plugins import get_plugin_registry
from tensorkiln.trt.running.engine import ICudaEngine
from tensorkiln.trt.running.engine_base import Description, serialised
from tensorkiln.trt.values import IHostMemory

log = logging.getLogger(__name__)


class IStreamWriter:
    def write(self, data: bytes) -> int:
        """How many of the bytes it took."""
        raise NotImplementedError(f"{type(self).__name__} must define write(data).")


class Builder(Logged, Scoped, Closed):
    _NETWORK: ClassVar[type[INetworkDefinition]] = INetworkDefinition
    _CONFIG: ClassVar[type[IBuilderConfig]] = IBuilderConfig
    _ENGINE: ClassVar[type[ICudaEngine]] = ICudaEngine

    num_DLA_cores = max_DLA_batch_size = 0
    max_threads = Unused(1, "kernels are compiled on every core")
    gpu_allocator = Unused[Any](None, "tactics are timed in another process")

    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self._max_batch = 1

    @property
    def logger(self) -> ILogger:
        return self._own_logger

    @property
    def platform_has_tf32(self) -> bool:
        return self._traits().tf32

    @property
    def platform_has_fast_fp16(self) -> bool:
        return DType.FLOAT16 in self._traits().half_types

    @property
    def platform_has_fast_int8(self) -> bool:
        rates = self._traits().rates
        return rates.quantised_macs > rates.float_macs

    def _traits(self) -> TargetInfo:
        try:
            return select_backends(devices.to_build_for())[0].target_info(DType.FLOAT16, tf32=True)
        except Error:
            return TargetInfo()  # The build says what is wrong.

    def reset(self) -> None:
        self._max_batch = 1

    def get_plugin_registry(self) -> Any:
        return get_plugin_registry()

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return self._NETWORK(self._logger, flags, self)

    def create_builder_config(self) -> IBuilderConfig:
        return self._CONFIG(self._logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile(self._logger)

    @reported(False)
    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        with listening(self._logger):
            _, own, recipe = self._read(network, config)
            whole = recipe.with_ports(own)
            profiles = [input_shapes(whole, shapes) for shapes in recipe.padded_config.profiles]
            lower_profiles(whole, profiles, parse_bounds(own, recipe.config.bounds or {}))
        return True

    @reported(None)
    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory:
        return self._plan(network, config)

    @reported(False)
    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: IStreamWriter
    ) -> bool:
        plan = self._plan(network, config)
        if called_back(None, writer.write, plan) != len(plan):
            raise EngineError(f"The writer did not take all of the engine's {len(plan):,} bytes.")
        return True

    @reported(None)
    def build_engine_with_config(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine:
        return self._ENGINE(self._logger, self._build(network, config))

    def _plan(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory:
        return serialised(self._build(network, config), strips="STRIP_PLAN" in config._flag_names())

    def _read(self, network: INetworkDefinition, config: IBuilderConfig) -> tuple[Blueprint, Network, Recipe]:
        blueprint = expect(network, INetworkDefinition, "The network")._blueprint()
        own = network_of(blueprint)
        return (
            blueprint,
            own,
            read_recipe(expect(config, IBuilderConfig, "The config"), blueprint, own, self._max_batch),
        )

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> Bundle:
        with listening(self._logger):
            blueprint, own, recipe = self._read(network, config)
            flags, progress = config._flag_names(), Monitored(config.progress_monitor)
            cache = BuildCache(config._timing_cache, flags)
            with progress.building():
                store, data = _calibration(config, blueprint, own, recipe, lambda: _parsed(network))
                if data is not None:
                    calibrating = recipe.changed(calibration=data.batches, calibration_method=data.method)
                    if recipe.formats or not any(_holds(profile, data.shapes) for profile in _profiles(recipe)):
                        # The batches don't fit this engine, so they get a build of their own, which fills the cache.
                        apart = calibrating.changed(shapes=data.shapes, optimization_level=0, selector=None)
                        dataclasses.replace(apart, formats={}).build(own, store, cache, progress)
                    else:
                        recipe = calibrating
                bundle = recipe.build(own, store, cache, progress)
        if self._max_batch > 1 and not network.has_implicit_batch_dimension:
            self._warn("Builder.max_batch_size has no effect, as the network has an explicit batch.")
        outputs = map(network.get_output, range(network.num_outputs))
        description = Description(
            name=network.name,
            has_implicit_batch=network.has_implicit_batch_dimension,
            verbosity=config.profiling_verbosity.name,
            tactic_sources=config._tactic_sources & OWN_SOURCES,
            formats=recipe.formats,
            channels=_padded_channels(network, recipe.formats),
            aliases=network._aliases(),
            shape_outputs={own.name: list(own.shape) for own in outputs if own.name in recipe.shape_outputs},
            value_profiles=[{name: own._values[name] for name in blueprint.shape_inputs} for own in config._profiles],
        )
        kept = refit_data.pack(blueprint, recipe, store) if flags & REFITTING else {}
        return dataclasses.replace(bundle, extras={**bundle.extras, **description.extras, **kept})


def _padded_channels(network: INetworkDefinition, formats: Mapping[str, str]) -> dict[str, int]:
    ports = *map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))
    counts = {
        own.name: LAYOUTS[formats[own.name]].channels_to_pad(list(own.shape)) for own in ports if own.name in formats
    }
    return {name: count for name, count in counts.items() if count}


class _Data(NamedTuple):
    batches: Iterator[dict[str, Array]]
    method: str
    shapes: Ranges


def _profiles(recipe: Recipe) -> Sequence[Ranges]:
    """TensorRT's API gives every input a min, opt and max."""
    return cast("Sequence[Ranges]", recipe.config.profiles)


def _calibration(
    config: IBuilderConfig, blueprint: Blueprint, network: Network, recipe: Recipe, parsed: Callable[[], Network | None]
) -> tuple[KeptCache | None, _Data | None]:
    if getattr(config, "int8_calibrator", None) is None:
        return None, None
    calibrator = expect(config.int8_calibrator, IInt8Calibrator, "The calibrator")
    if recipe.config.precision != "int8":
        log.warning("The calibrator has no effect without BuilderFlag.INT8.")
        return None, None
    cache = KeptCache.of(calibrator, network, parsed)
    if not cache.wants_batches:
        return cache, None
    profile = config._calibration_profile
    is_implicit = any((entry.dimensions or ())[:1] == (BATCH,) for entry in network.inputs)
    batch = calibrators.batch_size_of(calibrator) if is_implicit else 1
    ranges = _profiles(recipe)[0]
    if profile is not None or is_implicit:
        ranges = shapes_in(profile or IOptimizationProfile(config._logger), "The calibration profile", network, batch)
    inputs = {entry.tensor.name: (entry.dtype, ranges[entry.tensor.name][1]) for entry in network.inputs}
    batches = calibrators.batches_from(calibrator, inputs, blueprint.shape_inputs)
    if (first := next(batches, None)) is None:
        cache.check_alone()
        return cache, None
    shapes = {name: [own[1]] * 3 for name, own in ranges.items()}
    return cache, _Data(itertools.chain([first], batches), calibrators.method_of(calibrator), shapes)


def _parsed(network: INetworkDefinition) -> Network | None:
    """None too if the model has gone since, or has nodes that only TensorRT's parser takes."""
    if network._graph.parsed is not None:
        source, path = network._graph.parsed
        with contextlib.suppress(ModelError):
            return import_model(read_model(source)[0], path)
    return None


def _holds(profile: Ranges, shapes: Ranges) -> bool:
    def is_within(least: Sequence[int], shape: Sequence[int], most: Sequence[int]) -> bool:
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=False))

    return all(is_within(own[0], shapes[name][1], own[2]) for name, own in profile.items())
