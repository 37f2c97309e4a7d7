"""IBuilderConfig."""

from __future__ import annotations

import operator
from typing import Any, ClassVar

from tensorkiln.config import BuildConfig
from tensorkiln.trt import enums
from tensorkiln.trt.building.algorithms import IAlgorithmSelector
from tensorkiln.trt.building.calibrators import IInt8Calibrator
from tensorkiln.trt.building.monitor import IProgressMonitor
from tensorkiln.trt.building.profile import IOptimizationProfile
from tensorkiln.trt.building.timing import ITimingCache
from tensorkiln.trt.devices import NO_DLA
from tensorkiln.trt.enums import DeviceType, Enum, MemoryPoolType, QuantizationFlag, TacticSource, mask_of
from tensorkiln.trt.error_policy import Closed, Logged, Scoped, Unused, expect
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.values import IHostMemory

UNLIMITED = 1 << 48
OWN_SOURCES = mask_of((TacticSource.EDGE_MASK_CONVOLUTIONS, TacticSource.JIT_CONVOLUTIONS))
_USUAL_LIMITS = {
    MemoryPoolType.DLA_MANAGED_SRAM: 0,
    MemoryPoolType.DLA_LOCAL_DRAM: 1 << 30,
    MemoryPoolType.DLA_GLOBAL_DRAM: 1 << 29,
    MemoryPoolType.TACTIC_SHARED_MEMORY: 1 << 30,
}
_ONE_TARGET = "an engine is for the device that TENSORKILN_DEVICE names"


class IBuilderConfig(Logged, Scoped, Closed):
    _FLAGS: ClassVar[type[Enum]] = enums.BuilderFlag
    _FEATURES: ClassVar[type[Enum]] = enums.PreviewFeature
    _SOURCES: ClassVar[int] = OWN_SOURCES
    _USUAL_FEATURES: ClassVar[tuple[Enum, ...]] = (enums.PreviewFeature.PROFILE_SHARING_0806,)

    flags: int
    builder_optimization_level = BuildConfig.optimization_level
    default_device_type = DeviceType.GPU
    profiling_verbosity = enums.ProfilingVerbosity.LAYER_NAMES_ONLY
    int8_calibrator: IInt8Calibrator | None = None
    algorithm_selector: IAlgorithmSelector | None = None
    progress_monitor: IProgressMonitor | None = None

    avg_timing_iterations = Unused(1, "each tactic is timed until its time is steady")
    engine_capability = Unused(enums.EngineCapability.STANDARD)
    hardware_compatibility_level = Unused(enums.HardwareCompatibilityLevel.NONE, _ONE_TARGET)
    runtime_platform = Unused(enums.RuntimePlatform.SAME_AS_BUILD, _ONE_TARGET)
    l2_limit_for_tiling = Unused(-1)
    max_aux_streams = Unused(-1, "an engine uses one stream")
    max_num_tactics = Unused(-1, "builder_optimization_level sets how many are timed")
    plugins_to_serialize = Unused[Any]([], "load the libraries wherever the engine runs")
    profile_stream = Unused(0, "tactics are timed in another process")
    quantization_flags = Unused(0, "calibration sees the tensors that are quantised")
    tiling_optimization_level = Unused(enums.TilingOptimizationLevel.NONE)

    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self.flags = mask_of([self._FLAGS["TF32"]])
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._limits: dict[MemoryPoolType, int] = {}
        self._features: set[Enum] = set(self._USUAL_FEATURES)
        self._device_types: dict[str, DeviceType] = {}
        self._tactic_sources = self._SOURCES
        self._timing_cache: ITimingCache | None = None

    @property
    def DLA_core(self) -> int:
        return -1

    @DLA_core.setter
    def DLA_core(self, core: int) -> None:
        if core != -1:
            self._warn(f"IBuilderConfig.DLA_core has no effect, as {NO_DLA}.")

    def reset(self) -> None:
        fresh = vars(type(self)(self._logger))
        vars(self).clear()
        vars(self).update(fresh)

    def set_flag(self, flag: Enum) -> None:
        self.flags |= mask_of([expect(flag, self._FLAGS, "A flag")])

    def clear_flag(self, flag: Enum) -> None:
        self.flags &= ~mask_of([expect(flag, self._FLAGS, "A flag")])

    def get_flag(self, flag: Enum) -> bool:
        return bool(self.flags & mask_of([expect(flag, self._FLAGS, "A flag")]))

    def _flag_names(self) -> set[str]:
        return {flag.name for flag in self._FLAGS if self.get_flag(flag)}

    def set_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags |= mask_of([flag])

    def clear_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags &= ~mask_of([flag])

    def get_quantization_flag(self, flag: QuantizationFlag) -> bool:
        return bool(self.quantization_flags & mask_of([flag]))

    def set_preview_feature(self, feature: Enum, enable: bool) -> None:
        self._features.discard(expect(feature, self._FEATURES, "A feature"))
        if enable:
            self._features.add(feature)
        if enable != (feature in self._USUAL_FEATURES) and feature.name != "ALIASED_PLUGIN_IO_10_03":
            self._warn(f"{feature} has no effect.")

    def get_preview_feature(self, feature: Enum) -> bool:
        return feature in self._features

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        if operator.index(pool_size) < 0:
            raise TypeError(f"A pool's size is a number of bytes, not {pool_size}.")
        if expect(pool, MemoryPoolType, "A pool") is not MemoryPoolType.WORKSPACE:
            self._warn(f"The limit on {pool} has no effect. Only the workspace has one.")
        self._limits[pool] = operator.index(pool_size)

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return self._limits.get(expect(pool, MemoryPoolType, "A pool"), _USUAL_LIMITS.get(pool, UNLIMITED))

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(expect(profile, IOptimizationProfile, "A profile"))
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = expect(profile, IOptimizationProfile, "A profile")
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = operator.index(tactic_sources)
        if absent := [own.name for own in TacticSource if mask_of([own]) & tactic_sources & ~OWN_SOURCES]:
            self._inform(f"These tactic sources are absent, as tensorkiln never loads them: {', '.join(absent)}.")
        if OWN_SOURCES & ~tactic_sources:
            self._inform("Clearing EDGE_MASK_CONVOLUTIONS or JIT_CONVOLUTIONS has no effect.")
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def create_timing_cache(self, serialized_timing_cache: bytes | IHostMemory) -> ITimingCache:
        try:
            return ITimingCache(bytes(memoryview(serialized_timing_cache)))
        except ValueError as error:
            self._warn(f"The timing cache starts empty, as {error}.")
            return ITimingCache()

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        self._timing_cache = expect(cache, ITimingCache, "The cache")
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_device_type(self, layer: Any, device_type: DeviceType) -> None:
        self._device_types[layer.name] = expect(device_type, DeviceType, "A device type")

    def get_device_type(self, layer: Any) -> DeviceType:
        return self._device_types.get(layer.name, self.default_device_type)

    def is_device_type_set(self, layer: Any) -> bool:
        return layer.name in self._device_types

    def reset_device_type(self, layer: Any) -> None:
        self._device_types.pop(layer.name, None)

    def can_run_on_DLA(self, layer: Any) -> bool:
        return False
