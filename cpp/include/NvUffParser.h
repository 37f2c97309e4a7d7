// For programs that offer UFF beside other formats: its parser refuses every model. tensorkiln is not affiliated with
// NVIDIA.

#pragma once

#include "NvInfer.h"

namespace nvuffparser {

enum class UffInputOrder : int32_t { kNCHW, kNHWC, kNC };

class IUffParser {
public:
    void destroy() noexcept { delete this; }

    bool registerInput(const char* /*name*/, const nvinfer1::Dims&, UffInputOrder) noexcept { return true; }
    bool registerOutput(const char* /*name*/) noexcept { return true; }
    void setPluginNamespace(const char* /*name*/) noexcept {}

    bool parse(const char* /*path*/, nvinfer1::INetworkDefinition& network,
               nvinfer1::DataType = nvinfer1::DataType::kFLOAT) noexcept {
        return tensorkiln::complain(network.logger(), "IUffParser",
                                    "UFF is not supported. Convert the TensorFlow model to ONNX, as with tf2onnx.");
    }
    bool parseBuffer(const char* bytes, size_t /*size*/, nvinfer1::INetworkDefinition& network,
                     nvinfer1::DataType type = nvinfer1::DataType::kFLOAT) noexcept {
        return parse(bytes, network, type);
    }
};

inline IUffParser* createUffParser() noexcept { return new IUffParser(); }
inline void shutdownProtobufLibrary() noexcept {}

}  // namespace nvuffparser
