// The classes that plugins and their creators derive from, and the process's registry of creators.

#pragma once

#include <vector>

#include "unused.hpp"

namespace tensorkiln {

// Which interface a plugin has, without the need for run-time type information.
enum class PluginKind { plain, ext, ioExt, dynamicExt, builtIn };

}  // namespace tensorkiln

namespace nvinfer1 {

struct PluginTensorDesc {
    Dims dims;
    DataType type;
    TensorFormat format;
    float scale;
};

struct DynamicPluginTensorDesc {
    PluginTensorDesc desc;
    Dims min, max, opt;
};

class PluginField {
public:
    PluginField(const char* name_ = nullptr, const void* data_ = nullptr,
                PluginFieldType type_ = PluginFieldType::kUNKNOWN, int32_t length_ = 0) noexcept
        : name(name_), data(data_), type(type_), length(length_) {}

    const char* name;
    const void* data;
    PluginFieldType type;
    int32_t length;
};

struct PluginFieldCollection {
    int32_t nbFields;
    const PluginField* fields;
};

class IDimensionExpr {
public:
    virtual ~IDimensionExpr() = default;
    virtual bool isConstant() const noexcept = 0;
    virtual tensorkiln::Extent getConstantValue() const noexcept = 0;
};

class IExprBuilder {
public:
    virtual ~IExprBuilder() = default;
    virtual const IDimensionExpr* constant(int64_t value) = 0;
    virtual const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& first,
                                            const IDimensionExpr& second) = 0;
};

class DimsExprs {
public:
    int32_t nbDims;
    const IDimensionExpr* d[Dims::MAX_DIMS];
};

// This and the next two see tensors without their first dimension, which is the batch.
class IPluginV2 {
public:
    virtual ~IPluginV2() = default;

    virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
    virtual const char* getPluginType() const = 0;
    virtual const char* getPluginVersion() const = 0;
    virtual int32_t getNbOutputs() const = 0;
    virtual Dims getOutputDimensions(int32_t index, const Dims* inputs, int32_t nbInputDims) = 0;
    virtual bool supportsFormat(DataType type, PluginFormat format) const = 0;
    virtual void configureWithFormat(const Dims* inputDims, int32_t nbInputs, const Dims* outputDims, int32_t nbOutputs,
                                     DataType type, PluginFormat format, int32_t maxBatchSize) = 0;
    virtual int32_t initialize() = 0;
    virtual void terminate() = 0;
    virtual size_t getWorkspaceSize(int32_t maxBatchSize) const = 0;
    virtual size_t getSerializationSize() const = 0;
    virtual void serialize(void* buffer) const = 0;
    virtual void destroy() = 0;
    virtual IPluginV2* clone() const = 0;
    virtual void setPluginNamespace(const char* pluginNamespace) = 0;
    virtual const char* getPluginNamespace() const = 0;

    // Override either: the second is version 7's.
    virtual int32_t enqueue(int32_t batchSize, const void* const* inputs, void* const* outputs, void* workspace,
                            cudaStream_t stream) {
        return enqueue(batchSize, inputs, const_cast<void**>(outputs), workspace, stream);
    }
    virtual int32_t enqueue(int32_t, const void* const*, void**, void*, cudaStream_t) { return -1; }

    virtual tensorkiln::PluginKind tensorkilnKind() const noexcept { return tensorkiln::PluginKind::plain; }
};

class IPluginV2Ext : public IPluginV2 {
public:
    virtual DataType getOutputDataType(int32_t index, const DataType* inputTypes, int32_t nbInputs) const = 0;
    virtual bool isOutputBroadcastAcrossBatch(int32_t, const bool*, int32_t) const { return false; }
    virtual bool canBroadcastInputAcrossBatch(int32_t) const { return false; }
    virtual void configurePlugin(const Dims* inputDims, int32_t nbInputs, const Dims* outputDims, int32_t nbOutputs,
                                 const DataType* inputTypes, const DataType* outputTypes, const bool* inputIsBroadcast,
                                 const bool* outputIsBroadcast, PluginFormat floatFormat, int32_t maxBatchSize) = 0;
    // All three are null.
    virtual void attachToContext(cudnnContext*, cublasContext*, IGpuAllocator*) {}
    virtual void detachFromContext() {}
    IPluginV2Ext* clone() const override = 0;

    void configureWithFormat(const Dims*, int32_t, const Dims*, int32_t, DataType, PluginFormat, int32_t) override {}
    tensorkiln::PluginKind tensorkilnKind() const noexcept override { return tensorkiln::PluginKind::ext; }
};

class IPluginV2IOExt : public IPluginV2Ext {
public:
    virtual void configurePlugin(const PluginTensorDesc* in, int32_t nbInput, const PluginTensorDesc* out,
                                 int32_t nbOutput) = 0;
    virtual bool supportsFormatCombination(int32_t pos, const PluginTensorDesc* inOut, int32_t nbInputs,
                                           int32_t nbOutputs) const = 0;

    bool supportsFormat(DataType, PluginFormat) const override { return false; }
    void configurePlugin(const Dims*, int32_t, const Dims*, int32_t, const DataType*, const DataType*, const bool*,
                         const bool*, PluginFormat, int32_t) override {}
    tensorkiln::PluginKind tensorkilnKind() const noexcept final { return tensorkiln::PluginKind::ioExt; }
};

class IPluginV2DynamicExt : public IPluginV2Ext {
public:
    static constexpr int32_t kFORMAT_COMBINATION_LIMIT = 100;

    IPluginV2DynamicExt* clone() const override = 0;
    virtual DimsExprs getOutputDimensions(int32_t outputIndex, const DimsExprs* inputs, int32_t nbInputs,
                                          IExprBuilder& exprBuilder) = 0;
    virtual bool supportsFormatCombination(int32_t pos, const PluginTensorDesc* inOut, int32_t nbInputs,
                                           int32_t nbOutputs) = 0;
    virtual void configurePlugin(const DynamicPluginTensorDesc* in, int32_t nbInputs,
                                 const DynamicPluginTensorDesc* out, int32_t nbOutputs) = 0;
    virtual size_t getWorkspaceSize(const PluginTensorDesc* inputs, int32_t nbInputs, const PluginTensorDesc* outputs,
                                    int32_t nbOutputs) const = 0;
    virtual int32_t enqueue(const PluginTensorDesc* inputDesc, const PluginTensorDesc* outputDesc,
                            const void* const* inputs, void* const* outputs, void* workspace, cudaStream_t stream) = 0;

    using IPluginV2Ext::enqueue;
    Dims getOutputDimensions(int32_t, const Dims*, int32_t) override { return tensorkiln::noDims(); }
    bool supportsFormat(DataType, PluginFormat) const override { return false; }
    void configurePlugin(const Dims*, int32_t, const Dims*, int32_t, const DataType*, const DataType*, const bool*,
                         const bool*, PluginFormat, int32_t) override {}
    size_t getWorkspaceSize(int32_t) const override { return 0; }
    tensorkiln::PluginKind tensorkilnKind() const noexcept final { return tensorkiln::PluginKind::dynamicExt; }
};

class IPluginCreator {
public:
    virtual ~IPluginCreator() = default;

    virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
    virtual const char* getPluginName() const = 0;
    virtual const char* getPluginVersion() const = 0;
    virtual const PluginFieldCollection* getFieldNames() = 0;
    virtual IPluginV2* createPlugin(const char* name, const PluginFieldCollection* fc) = 0;
    virtual IPluginV2* deserializePlugin(const char* name, const void* serialData, size_t serialLength) = 0;
    virtual void setPluginNamespace(const char* pluginNamespace) = 0;
    virtual const char* getPluginNamespace() const = 0;
};

using IPluginCreatorInterface = IPluginCreator;

class IPluginRegistry {
public:
    // False if one of that name, version and namespace is there already.
    bool registerCreator(IPluginCreator& creator, const char* pluginNamespace,
                         int32_t compiledFor = NV_TENSORRT_MAJOR) noexcept {
        const char* name = creator.getPluginName();
        if (tk_trt_add_creator(&creator, name, creator.getPluginVersion(), pluginNamespace, compiledFor) == 0)
            return false;
        creator.setPluginNamespace(tensorkiln::orEmpty(pluginNamespace));
        return true;
    }

    bool deregisterCreator(const IPluginCreator& creator) noexcept { return tk_trt_remove_creator(&creator) != 0; }

    IPluginCreator* getPluginCreator(const char* name, const char* version, const char* pluginNamespace = "") noexcept {
        return static_cast<IPluginCreator*>(tk_trt_find_creator(name, version, pluginNamespace));
    }

    IPluginCreator* getCreator(const char* name, const char* version, const char* pluginNamespace = "") noexcept {
        return getPluginCreator(name, version, pluginNamespace);
    }

    // The list lasts until this thread's next call.
    IPluginCreator* const* getPluginCreatorList(int32_t* numCreators) const noexcept {
        enum : int32_t { room = 1024 };
        static thread_local IPluginCreator* creators[room];
        void* found[room];
        *numCreators = (std::min)(tk_trt_creators(found, room), int32_t{room});
        for (int32_t at = 0; at < *numCreators; ++at) creators[at] = static_cast<IPluginCreator*>(found[at]);
        return creators;
    }

    IPluginCreator* const* getAllCreators(int32_t* numCreators) const noexcept {
        return getPluginCreatorList(numCreators);
    }
};

}  // namespace nvinfer1

inline nvinfer1::IPluginRegistry* getPluginRegistry() noexcept {
    static nvinfer1::IPluginRegistry registry;
    return &registry;
}

namespace tensorkiln {

// Dims differs between versions, so such a plugin would read and write the wrong bytes.
inline void warnOfOtherVersions(nvinfer1::ILogger& logger) noexcept {
    const std::string name = tk_trt_odd_creator(NV_TENSORRT_MAJOR);
    if (name.empty()) return;
    tell(logger, nvinfer1::ILogger::Severity::kWARNING,
         "The plugin '" + name + "' is compiled with another TENSORKILN_TRT_MAJOR than this program's " +
             std::to_string(NV_TENSORRT_MAJOR) +
             ", so using it may crash. Compile every file, CUDA's too, with the same.");
}

}  // namespace tensorkiln

namespace nvinfer1 {

inline IPluginRegistry* getBuilderPluginRegistry(EngineCapability) noexcept { return getPluginRegistry(); }

// The version is an argument, so that the linker never takes another version's constructor for this one's.
template <class Creator, int32_t version = NV_TENSORRT_MAJOR>
class PluginRegistrar {
public:
    PluginRegistrar() { getPluginRegistry()->registerCreator(creator_, "", version); }
    ~PluginRegistrar() { getPluginRegistry()->deregisterCreator(creator_); }

private:
    Creator creator_{};
};

}  // namespace nvinfer1

#define REGISTER_TENSORRT_PLUGIN(name) \
    static nvinfer1::PluginRegistrar<name> pluginRegistrar##name {}
