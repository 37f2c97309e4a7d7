// The plugins that version 8 dropped. They have no name and no creator: a factory makes them, by their layer's name.

#pragma once

#include "plugins.hpp"

namespace nvinfer1 {

class IPlugin {
public:
    virtual ~IPlugin() = default;

    virtual int32_t getNbOutputs() const = 0;
    virtual Dims getOutputDimensions(int32_t index, const Dims* inputs, int32_t nbInputDims) = 0;
    virtual void configure(const Dims* inputDims, int32_t nbInputs, const Dims* outputDims, int32_t nbOutputs,
                           int32_t maxBatchSize) = 0;
    virtual int32_t initialize() = 0;
    virtual void terminate() = 0;
    virtual size_t getWorkspaceSize(int32_t maxBatchSize) const = 0;
    virtual int32_t enqueue(int32_t batchSize, const void* const* inputs, void** outputs, void* workspace,
                            cudaStream_t stream) = 0;
    virtual size_t getSerializationSize() = 0;
    virtual void serialize(void* buffer) = 0;

    // An IPluginExt overrides these two.
    virtual bool supportsFormat(DataType type, PluginFormat) const { return type == DataType::kFLOAT; }
    virtual void configureWithFormat(const Dims* inputDims, int32_t nbInputs, const Dims* outputDims, int32_t nbOutputs,
                                     DataType, PluginFormat, int32_t maxBatchSize) {
        configure(inputDims, nbInputs, outputDims, nbOutputs, maxBatchSize);
    }
};

class IPluginExt : public IPlugin {
public:
    virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
    void configure(const Dims*, int32_t, const Dims*, int32_t, int32_t) final {}
};

// Its plugins stay its own, and must outlive the engine.
class IPluginFactory {
public:
    virtual ~IPluginFactory() = default;
    virtual IPlugin* createPlugin(const char* layerName, const void* serialData, size_t serialLength) = 0;
};

}  // namespace nvinfer1

namespace tensorkiln {

// One of them as an IPluginV2. Its clones share the original.
class LegacyPlugin final : public nvinfer1::IPluginV2 {
public:
    explicit LegacyPlugin(nvinfer1::IPlugin& plugin) noexcept : plugin_(&plugin) {}

    static const char* type() noexcept { return "IPlugin"; }
    // The factory of the engine that this thread is deserialising, if it has one.
    static nvinfer1::IPluginFactory*& factory() noexcept {
        static thread_local nvinfer1::IPluginFactory* current = nullptr;
        return current;
    }

    const char* getPluginType() const override { return type(); }
    const char* getPluginVersion() const override { return "1"; }
    const char* getPluginNamespace() const override { return ""; }
    void setPluginNamespace(const char*) override {}
    IPluginV2* clone() const override { return new LegacyPlugin(*plugin_); }
    void destroy() override { delete this; }

    int32_t getNbOutputs() const override { return plugin_->getNbOutputs(); }
    nvinfer1::Dims getOutputDimensions(int32_t index, const nvinfer1::Dims* inputs, int32_t count) override {
        return plugin_->getOutputDimensions(index, inputs, count);
    }
    bool supportsFormat(nvinfer1::DataType dataType, nvinfer1::PluginFormat format) const override {
        return plugin_->supportsFormat(dataType, format);
    }
    void configureWithFormat(const nvinfer1::Dims* inputs, int32_t nbInputs, const nvinfer1::Dims* outputs,
                             int32_t nbOutputs, nvinfer1::DataType dataType, nvinfer1::PluginFormat format,
                             int32_t batch) override {
        plugin_->configureWithFormat(inputs, nbInputs, outputs, nbOutputs, dataType, format, batch);
    }
    int32_t initialize() override { return plugin_->initialize(); }
    void terminate() override { plugin_->terminate(); }
    size_t getWorkspaceSize(int32_t batch) const override { return plugin_->getWorkspaceSize(batch); }
    size_t getSerializationSize() const override { return plugin_->getSerializationSize(); }
    void serialize(void* buffer) const override { plugin_->serialize(buffer); }
    using IPluginV2::enqueue;
    int32_t enqueue(int32_t batch, const void* const* inputs, void** outputs, void* workspace,
                    cudaStream_t stream) override {
        return plugin_->enqueue(batch, inputs, outputs, workspace, stream);
    }

private:
    nvinfer1::IPlugin* plugin_;
};

}  // namespace tensorkiln
