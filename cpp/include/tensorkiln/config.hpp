// The builder's configuration, and timing caches.

#pragma once

#include "callbacks.hpp"
#include "handles.hpp"
#include "profile.hpp"

namespace nvinfer1 {

struct TimingCacheKey {
    uint8_t data[16];
};

struct TimingCacheValue {
    static constexpr uint64_t kINVALID_TACTIC_HASH = UINT64_MAX;
    uint64_t tacticHash;
    float timingMSec;
};

class ITimingCache : public tensorkiln::Root {
public:
    IHostMemory* serialize() const noexcept { return call<IHostMemory*>("serialize"); }
    bool combine(const ITimingCache& inputCache, bool ignoreMismatch) noexcept {
        return call<bool>("combine", &inputCache, ignoreMismatch);
    }
    bool reset() noexcept { return call<bool>("reset"); }

    // It fills up to `capacity` places, and returns how many there are.
    int64_t queryKeys(TimingCacheKey* keyBuffer, int64_t capacity) const noexcept {
        const std::string keys = serve<tensorkiln::Value>("cache_keys", this).text;
        if (keyBuffer != nullptr && capacity > 0)
            keys.copy(reinterpret_cast<char*>(keyBuffer), capacity * sizeof *keyBuffer);
        return static_cast<int64_t>(keys.size() / sizeof *keyBuffer);
    }
    TimingCacheValue query(const TimingCacheKey& key) const noexcept {
        TimingCacheValue value{TimingCacheValue::kINVALID_TACTIC_HASH, -1};
        serve<tensorkiln::Value>("query_cache", this, tensorkiln::Bytes{&key, sizeof key})
            .text.copy(reinterpret_cast<char*>(&value), sizeof value);
        return value;
    }
    bool update(const TimingCacheKey& key, const TimingCacheValue& value) noexcept {
        return serve<bool>("update_cache", this, tensorkiln::Bytes{&key, sizeof key},
                           tensorkiln::Bytes{&value, sizeof value});
    }
};

class IBuilderConfig : public tensorkiln::Root {
public:
    void reset() noexcept {
        call("reset");
        profiles_.clear();
        calibrationProfile_ = nullptr;
        timingCache_ = nullptr;
    }

    TENSORKILN_ATTRIBUTE(BuilderFlags, Flags, "flags")
    void setFlag(BuilderFlag flag) noexcept { call("set_flag", flag); }
    void clearFlag(BuilderFlag flag) noexcept { call("clear_flag", flag); }
    bool getFlag(BuilderFlag flag) const noexcept { return call<bool>("get_flag", flag); }

    TENSORKILN_ATTRIBUTE(QuantizationFlags, QuantizationFlags, "quantization_flags")
    void setQuantizationFlag(QuantizationFlag flag) noexcept { call("set_quantization_flag", flag); }
    void clearQuantizationFlag(QuantizationFlag flag) noexcept { call("clear_quantization_flag", flag); }
    bool getQuantizationFlag(QuantizationFlag flag) const noexcept { return call<bool>("get_quantization_flag", flag); }

    void setPreviewFeature(PreviewFeature feature, bool enable) noexcept {
        call("set_preview_feature", feature, enable);
    }
    bool getPreviewFeature(PreviewFeature feature) const noexcept { return call<bool>("get_preview_feature", feature); }

    void setMemoryPoolLimit(MemoryPoolType pool, size_t poolSize) noexcept {
        call("set_memory_pool_limit", pool, poolSize);
    }
    size_t getMemoryPoolLimit(MemoryPoolType pool) const noexcept {
        return call<size_t>("get_memory_pool_limit", pool);
    }
    TENSORKILN_ATTRIBUTE(size_t, MaxWorkspaceSize, "max_workspace_size")

    bool setTacticSources(TacticSources sources) noexcept { return call<bool>("set_tactic_sources", sources); }
    TacticSources getTacticSources() const noexcept { return call<TacticSources>("get_tactic_sources"); }

    TENSORKILN_ATTRIBUTE(IInt8Calibrator*, Int8Calibrator, "int8_calibrator")
    TENSORKILN_ATTRIBUTE(IAlgorithmSelector*, AlgorithmSelector, "algorithm_selector")
    TENSORKILN_ATTRIBUTE(IProgressMonitor*, ProgressMonitor, "progress_monitor")
    TENSORKILN_ATTRIBUTE(int32_t, BuilderOptimizationLevel, "builder_optimization_level")
    TENSORKILN_ATTRIBUTE(ProfilingVerbosity, ProfilingVerbosity, "profiling_verbosity")
    TENSORKILN_ATTRIBUTE(int32_t, AvgTimingIterations, "avg_timing_iterations")
    TENSORKILN_ATTRIBUTE(int32_t, MinTimingIterations, "min_timing_iterations")
    TENSORKILN_ATTRIBUTE(int32_t, MaxAuxStreams, "max_aux_streams")
    TENSORKILN_ATTRIBUTE(int32_t, MaxNbTactics, "max_num_tactics")
    TENSORKILN_ATTRIBUTE(EngineCapability, EngineCapability, "engine_capability")
    TENSORKILN_ATTRIBUTE(HardwareCompatibilityLevel, HardwareCompatibilityLevel, "hardware_compatibility_level")
    TENSORKILN_ATTRIBUTE(RuntimePlatform, RuntimePlatform, "runtime_platform")
    TENSORKILN_ATTRIBUTE(TilingOptimizationLevel, TilingOptimizationLevel, "tiling_optimization_level")
    TENSORKILN_ATTRIBUTE(int64_t, L2LimitForTiling, "l2_limit_for_tiling")
    void setPluginsToSerialize(const char* const* paths, int32_t nbPaths) noexcept {
        set("plugins_to_serialize", tensorkiln::listOf(paths, nbPaths));
    }
    bool setRemoteAutoTuningConfig(const char* config) noexcept { return ignore("setRemoteAutoTuningConfig", config); }
    bool setBuildRoute(const char* route) noexcept { return ignore("setBuildRoute", route); }
    const char* getAllBuildRoutes() const noexcept { return ""; }
    void setProfileStream(cudaStream_t stream) noexcept { set("profile_stream", reinterpret_cast<intptr_t>(stream)); }

    TENSORKILN_ATTRIBUTE(int32_t, DLACore, "DLA_core")
    TENSORKILN_ATTRIBUTE(DeviceType, DefaultDeviceType, "default_device_type")
    void setDeviceType(const ILayer* layer, DeviceType type) noexcept { call("set_device_type", layer, type); }
    DeviceType getDeviceType(const ILayer* layer) const noexcept { return call<DeviceType>("get_device_type", layer); }
    bool isDeviceTypeSet(const ILayer* layer) const noexcept { return call<bool>("is_device_type_set", layer); }
    void resetDeviceType(const ILayer* layer) noexcept { call("reset_device_type", layer); }
    bool canRunOnDLA(const ILayer* layer) const noexcept { return call<bool>("can_run_on_DLA", layer); }

    // Its number, or -1.
    int32_t addOptimizationProfile(const IOptimizationProfile* profile) noexcept {
        if ((profile != nullptr && !profile->send()) ||
            call<tensorkiln::Value>("add_optimization_profile", profile).isNone())
            return -1;
        profiles_.push_back(profile);
        return getNbOptimizationProfiles() - 1;
    }
    int32_t getNbOptimizationProfiles() const noexcept { return static_cast<int32_t>(profiles_.size()); }

    bool setCalibrationProfile(const IOptimizationProfile* profile) noexcept {
        if (!call<bool>("set_calibration_profile", profile)) return false;
        calibrationProfile_ = profile;
        return true;
    }
    const IOptimizationProfile* getCalibrationProfile() noexcept { return calibrationProfile_; }

    ITimingCache* createTimingCache(const void* blob, size_t size) const noexcept {
        return call<ITimingCache*>("create_timing_cache", tensorkiln::Bytes{blob, size});
    }
    bool setTimingCache(const ITimingCache& cache, bool ignoreMismatch) noexcept {
        if (!call<bool>("set_timing_cache", &cache, ignoreMismatch)) return false;
        timingCache_ = &cache;
        return true;
    }
    const ITimingCache* getTimingCache() const noexcept { return timingCache_; }

private:
    friend class IBuilder;

    bool ignore(const char* method, const char* text) const noexcept {
        tensorkiln::warnOfNoEffect(logger(), method, *tensorkiln::orEmpty(text) != '\0');
        return true;
    }

    bool sendProfiles() const noexcept {
        auto send = [](const IOptimizationProfile* profile) { return profile == nullptr || profile->send(); };
        return std::all_of(profiles_.begin(), profiles_.end(), send) && send(calibrationProfile_);
    }

    std::vector<const IOptimizationProfile*> profiles_;
    const IOptimizationProfile* calibrationProfile_ = nullptr;
    const ITimingCache* timingCache_ = nullptr;
};

}  // namespace nvinfer1
