// TensorRT's Caffe parser, over tensorkiln, which is not affiliated with NVIDIA.

#pragma once

#include <list>

#include "NvInfer.h"
#include "tensorkiln/caffe_blob.hpp"

namespace nvcaffeparser1 {

class IBlobNameToTensor : public tensorkiln::Root {
public:
    nvinfer1::ITensor* find(const char* name) const noexcept { return call<nvinfer1::ITensor*>("find", name); }
};

// Its numbers are always FP32.
class IBinaryProtoBlob {
public:
    explicit IBinaryProtoBlob(tensorkiln::CaffeBlob blob) : blob_(std::move(blob)) {}
    void destroy() noexcept { delete this; }

    const void* getData() const noexcept { return blob_.numbers.data(); }
    nvinfer1::DimsNCHW getDimensions() const noexcept { return blob_.shape; }
    nvinfer1::DataType getDataType() const noexcept { return nvinfer1::DataType::kFLOAT; }

private:
    tensorkiln::CaffeBlob blob_;
};

// The weights last as long as the parser. The plugins stay the factory's.
class IPluginFactoryV2 {
public:
    virtual ~IPluginFactoryV2() = default;

    virtual bool isPluginV2(const char* layerName) = 0;
    virtual nvinfer1::IPluginV2* createPlugin(const char* layerName, const nvinfer1::Weights* weights,
                                              int32_t nbWeights, const char* libNamespace = "") = 0;
};

// The same, for the plugins that version 8 dropped.
class IPluginFactory {
public:
    virtual ~IPluginFactory() = default;

    virtual bool isPlugin(const char* layerName) = 0;
    virtual nvinfer1::IPlugin* createPlugin(const char* layerName, const nvinfer1::Weights* weights,
                                            int32_t nbWeights) = 0;
};

class IPluginFactoryExt : public IPluginFactory {
public:
    virtual int32_t getVersion() const { return NV_TENSORRT_VERSION; }
    // It is never called: `isPlugin` decides.
    virtual bool isPluginExt(const char* layerName) = 0;
};

// What `parse` returns lasts as long as the parser. It logs to the network's logger.
class ICaffeParser {
public:
    void destroy() noexcept { delete this; }

    // Without a model, the weights are random.
    const IBlobNameToTensor* parse(const char* deploy, const char* model, nvinfer1::INetworkDefinition& network,
                                   nvinfer1::DataType weightType) noexcept {
        const tensorkiln::Path weights{model != nullptr && *model != '\0' ? model : nullptr};
        return translate(tensorkiln::Path{deploy}, weights, network, weightType);
    }
    const IBlobNameToTensor* parseBuffers(const void* deploy, size_t deployLength, const void* model,
                                          size_t modelLength, nvinfer1::INetworkDefinition& network,
                                          nvinfer1::DataType weightType) noexcept {
        const tensorkiln::Bytes text{deploy, deployLength};
        if (model == nullptr) return translate(text, tensorkiln::Value(), network, weightType);
        return translate(text, tensorkiln::Bytes{model, modelLength}, network, weightType);
    }

    // It needs no builder, and so no Python and no logger: a failure is told on standard error.
    IBinaryProtoBlob* parseBinaryProto(const char* path) noexcept {
        try {
            return new IBinaryProtoBlob(tensorkiln::readCaffeBlob(path != nullptr ? path : ""));
        } catch (const std::exception& error) {
            static_cast<void>(std::fprintf(stderr, "ICaffeParser::parseBinaryProto: %s\n", error.what()));
            return nullptr;
        }
    }

    void setProtobufBufferSize(size_t /*size*/) noexcept {}
    void setPluginFactoryV2(IPluginFactoryV2* factory) noexcept { factory_ = factory; }
    void setPluginFactoryExt(IPluginFactoryExt* factory) noexcept { setPluginFactory(factory); }
    void setPluginFactory(IPluginFactory* factory) noexcept {
        legacy_.factory = factory;
        factory_ = factory != nullptr ? &legacy_ : nullptr;
    }
    void setPluginNamespace(const char* name) noexcept { namespace_ = name != nullptr ? name : ""; }
    void setErrorRecorder(nvinfer1::IErrorRecorder* recorder) noexcept { recorder_ = recorder; }
    nvinfer1::IErrorRecorder* getErrorRecorder() const noexcept { return recorder_; }

    // Python's calls to the factory, for tensorkiln::Offering.
    static const char* kind() { return "CaffeFactory"; }
    static tensorkiln::Value answer(ICaffeParser& parser, const std::string& method, const tensorkiln::Value& given,
                                    tensorkiln::Scope& scope) {
        const char* layer = given[0].text.c_str();
        if (method == "claims") return tensorkiln::encode(*scope.session, parser.factory_->isPluginV2(layer));
        std::vector<nvinfer1::Weights> weights;
        for (const tensorkiln::Value& bytes : given[1].items) {
            parser.weights_.push_back(bytes.text);
            const auto count = static_cast<int64_t>(bytes.text.size() / sizeof(float));
            weights.push_back({nvinfer1::DataType::kFLOAT, parser.weights_.back().data(), count});
        }
        nvinfer1::IPluginV2* plugin = parser.factory_->createPlugin(
            layer, weights.data(), static_cast<int32_t>(weights.size()), parser.namespace_.c_str());
        return plugin != nullptr ? tensorkiln::encode(*scope.session, plugin) : tensorkiln::Value();
    }

private:
    template <class Deploy, class Model>
    const IBlobNameToTensor* translate(const Deploy& deploy, const Model& model, nvinfer1::INetworkDefinition& network,
                                       nvinfer1::DataType weightType) noexcept;

    struct LegacyFactory final : IPluginFactoryV2 {
        IPluginFactory* factory = nullptr;
        std::list<tensorkiln::LegacyPlugin> made;

        bool isPluginV2(const char* layerName) override { return factory->isPlugin(layerName); }
        nvinfer1::IPluginV2* createPlugin(const char* layerName, const nvinfer1::Weights* weights, int32_t count,
                                          const char*) override {
            nvinfer1::IPlugin* plugin = factory->createPlugin(layerName, weights, count);
            return plugin != nullptr ? &*made.emplace(made.end(), *plugin) : nullptr;
        }
    } legacy_;

    IPluginFactoryV2* factory_ = nullptr;
    nvinfer1::IErrorRecorder* recorder_ = nullptr;
    std::string namespace_;
    std::list<std::string> weights_;
    std::vector<std::unique_ptr<IBlobNameToTensor>> results_;
};

}  // namespace nvcaffeparser1

namespace tensorkiln {

template <>
struct Codec<nvcaffeparser1::ICaffeParser*> : Offering<nvcaffeparser1::ICaffeParser, nvcaffeparser1::ICaffeParser> {};

}  // namespace tensorkiln

namespace nvcaffeparser1 {

template <class Deploy, class Model>
const IBlobNameToTensor* ICaffeParser::translate(const Deploy& deploy, const Model& model,
                                                 nvinfer1::INetworkDefinition& network,
                                                 nvinfer1::DataType weightType) noexcept {
    results_.emplace_back(tensorkiln::Root::beside<IBlobNameToTensor>(
        network, "parse_caffe", deploy, model, &network, weightType, factory_ != nullptr ? this : nullptr));
    return results_.back().get();
}

inline ICaffeParser* createCaffeParser() noexcept { return new ICaffeParser(); }
inline void shutdownProtobufLibrary() noexcept {}

}  // namespace nvcaffeparser1
