// The builder. Each has a Python process of its own, which ends with the last object that it has made.

#pragma once

#include "config.hpp"
#include "engine.hpp"
#include "network.hpp"

namespace nvinfer1 {

class IStreamWriter {
public:
    virtual ~IStreamWriter() = default;
    // How many bytes it took.
    virtual int64_t write(const void* data, int64_t nbBytes) = 0;
};

class IBuilder : public tensorkiln::Root {
public:
    INetworkDefinition* createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept {
        const bool isExplicit =
            NV_TENSORRT_MAJOR >= 10 ||
            (flags >> static_cast<uint32_t>(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH) & 1U) != 0;
        if (NV_TENSORRT_MAJOR >= 11)
            flags |= 1U << static_cast<uint32_t>(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
        return serve<INetworkDefinition*>("create_network", this, flags, !isExplicit);
    }
    // With an implicit batch.
    INetworkDefinition* createNetwork() noexcept { return serve<INetworkDefinition*>("create_network", this, 0, true); }
    IBuilderConfig* createBuilderConfig() noexcept { return call<IBuilderConfig*>("create_builder_config"); }
    // The builder owns it.
    IOptimizationProfile* createOptimizationProfile() noexcept {
        return call<IOptimizationProfile*>("create_optimization_profile");
    }

    IHostMemory* buildSerializedNetwork(INetworkDefinition& network, IBuilderConfig& config) noexcept {
        return prepare(network, &config) ? call<IHostMemory*>("build_serialized_network", &network, &config) : nullptr;
    }
    // There is no kernel text: that is for safety-certified engines.
    IHostMemory* buildSerializedNetwork(INetworkDefinition& network, IBuilderConfig& config,
                                        IHostMemory*& kernelText) noexcept {
        kernelText = nullptr;
        return buildSerializedNetwork(network, config);
    }
    bool buildSerializedNetworkToStream(INetworkDefinition& network, IBuilderConfig& config,
                                        IStreamWriter& writer) noexcept {
        const std::unique_ptr<IHostMemory> plan(buildSerializedNetwork(network, config));
        if (!plan) return false;
        const auto size = static_cast<int64_t>(plan->size());
        return writer.write(plan->data(), size) == size ||
               tensorkiln::complain(logger(), "IBuilder", "The stream did not take the whole engine.");
    }
    ICudaEngine* buildEngineWithConfig(INetworkDefinition& network, IBuilderConfig& config) noexcept {
        return prepare(network, &config) ? engineOf(call<IHostMemory*>("build_engine", &network, &config)) : nullptr;
    }
    bool isNetworkSupported(const INetworkDefinition& network, const IBuilderConfig& config) const noexcept {
        return prepare(network, &config) && call<bool>("is_network_supported", &network, &config);
    }

    bool platformHasTf32() const noexcept { return platformHas("platform_has_tf32"); }
    bool platformHasFastFp16() const noexcept { return platformHas("platform_has_fast_fp16"); }
    bool platformHasFastInt8() const noexcept { return platformHas("platform_has_fast_int8"); }
    int32_t getNbDLACores() const noexcept { return get<int32_t>("num_DLA_cores"); }
    int32_t getMaxDLABatchSize() const noexcept { return get<int32_t>("max_DLA_batch_size"); }

    TENSORKILN_ATTRIBUTE(int32_t, MaxBatchSize, "max_batch_size")
    TENSORKILN_ATTRIBUTE(int32_t, MaxThreads, "max_threads")
    TENSORKILN_RECORDER(logger())
    void setGpuAllocator(IGpuAllocator* allocator) noexcept {
        tensorkiln::warnOfNoEffect(logger(), "IBuilder::setGpuAllocator", allocator != nullptr);
    }
    void reset() noexcept { call("reset"); }
    ILogger* getLogger() const noexcept { return logger().logger(); }
    IPluginRegistry& getPluginRegistry() noexcept { return registry_ = IPluginRegistry(&logger()); }

    // In version 7 it has settings of its own, which only buildCudaEngine uses.

    ICudaEngine* buildCudaEngine(INetworkDefinition& network) noexcept {
        return prepare(network, nullptr) ? engineOf(call<IHostMemory*>("build_cuda_engine", &network)) : nullptr;
    }
    TENSORKILN_ATTRIBUTE(size_t, MaxWorkspaceSize, "max_workspace_size")
    TENSORKILN_ATTRIBUTE(bool, Fp16Mode, "fp16_mode")
    TENSORKILN_ATTRIBUTE(bool, Half2Mode, "fp16_mode")
    TENSORKILN_ATTRIBUTE(bool, Int8Mode, "int8_mode")
    TENSORKILN_ATTRIBUTE(IInt8Calibrator*, Int8Calibrator, "int8_calibrator")
    TENSORKILN_ATTRIBUTE(bool, StrictTypeConstraints, "strict_type_constraints")
    TENSORKILN_ATTRIBUTE(bool, Refittable, "refittable")
    TENSORKILN_ATTRIBUTE(bool, DebugSync, "debug_sync")
    TENSORKILN_ATTRIBUTE(int32_t, MinFindIterations, "min_find_iterations")
    TENSORKILN_ATTRIBUTE(int32_t, AverageFindIterations, "average_find_iterations")

private:
    bool prepare(const INetworkDefinition& network, const IBuilderConfig* config) const noexcept {
        return serve<bool>("use_device", tk_trt_device()) && network.refreshWeights() &&
               (config == nullptr || config->sendProfiles());
    }

    bool platformHas(const char* attribute) const noexcept {
        return serve<bool>("use_device", tk_trt_device()) && get<bool>(attribute);
    }

    ICudaEngine* engineOf(IHostMemory* built) const noexcept {
        const std::unique_ptr<IHostMemory> plan(built);
        return plan ? ICudaEngine::tensorkilnLoad(logger(), "IBuilder", plan->data(), plan->size(), true) : nullptr;
    }

    IPluginRegistry registry_;
};

// Null, once the logger has been told why, if there is no Python with this release of tensorkiln.
inline IBuilder* createInferBuilder(ILogger& logger) noexcept {
    tensorkiln::warnOfOtherVersions(logger);
    return tensorkiln::Root::start<IBuilder>(logger, "createInferBuilder", "create_builder");
}

}  // namespace nvinfer1

inline void* createInferBuilder_INTERNAL(void* logger, int32_t /*version*/) noexcept {
    return nvinfer1::createInferBuilder(*static_cast<nvinfer1::ILogger*>(logger));
}
