// TensorRT's ONNX parser, over tensorkiln, which is not affiliated with NVIDIA.

#pragma once

#include "NvInfer.h"

#define NV_ONNX_PARSER_MAJOR 0
#define NV_ONNX_PARSER_MINOR 1
#define NV_ONNX_PARSER_PATCH 0
#define NV_ONNX_PARSER_VERSION 100

inline int getNvOnnxParserVersion() noexcept { return NV_ONNX_PARSER_VERSION; }

namespace nvonnxparser {

using nvinfer1::EnumMax;

TENSORKILN_ENUM(ErrorCode, 15, kSUCCESS, kINTERNAL_ERROR, kMEM_ALLOC_FAILED, kMODEL_DESERIALIZE_FAILED, kINVALID_VALUE,
                kINVALID_GRAPH, kINVALID_NODE, kUNSUPPORTED_GRAPH, kUNSUPPORTED_NODE, kUNSUPPORTED_NODE_ATTR,
                kUNSUPPORTED_NODE_INPUT, kUNSUPPORTED_NODE_DATATYPE, kUNSUPPORTED_NODE_DYNAMIC, kUNSUPPORTED_NODE_SHAPE,
                kREFIT_FAILED)
TENSORKILN_ENUM(OnnxParserFlag, 5, kNATIVE_INSTANCENORM, kENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA,
                kREPORT_CAPABILITY_DLA, kENABLE_PLUGIN_OVERRIDE, kADJUST_FOR_DLA)
using OnnxParserFlags = uint32_t;

class IParserError : public tensorkiln::Remote {
public:
    ErrorCode code() const noexcept { return call<ErrorCode>("code"); }
    const char* desc() const noexcept { return call<const char*>("desc"); }
    const char* file() const noexcept { return call<const char*>("file"); }
    int line() const noexcept { return call<int>("line"); }
    const char* func() const noexcept { return call<const char*>("func"); }
    int node() const noexcept { return call<int>("node"); }
    const char* nodeName() const noexcept { return call<const char*>("node_name"); }
    const char* nodeOperator() const noexcept { return call<const char*>("node_operator"); }
};

class ParserErrors : public tensorkiln::Root {
public:
    int getNbErrors() const noexcept { return get<int>("num_errors"); }
    const IParserError* getError(int index) const noexcept { return call<IParserError*>("get_error", index); }
    void clearErrors() noexcept { call("clear_errors"); }
};

class IParser : public ParserErrors {
public:
    bool parse(const void* model, size_t size, const char* modelPath = nullptr) noexcept {
        announceCreators();
        return call<bool>("parse", tensorkiln::Bytes{model, size}, tensorkiln::Path{modelPath});
    }
    bool parseWithWeightDescriptors(const void* model, size_t size) noexcept { return parse(model, size); }
    bool supportsModelV2(const void* model, size_t size, const char* modelPath = nullptr) noexcept {
        return parse(model, size, modelPath);
    }
    bool parseFromFile(const char* path, int /*verbosity*/) noexcept {
        announceCreators();
        return call<bool>("parse_from_file", tensorkiln::Path{path});
    }
    bool supportsOperator(const char* name) const noexcept {
        announceCreators();
        return call<bool>("supports_operator", name);
    }

    TENSORKILN_ATTRIBUTE(OnnxParserFlags, Flags, "flags")
    void setFlag(OnnxParserFlag flag) noexcept { call("set_flag", flag); }
    void clearFlag(OnnxParserFlag flag) noexcept { call("clear_flag", flag); }
    bool getFlag(OnnxParserFlag flag) const noexcept { return call<bool>("get_flag", flag); }

    const nvinfer1::ITensor* getLayerOutputTensor(const char* name, int64_t index) noexcept {
        return call<nvinfer1::ITensor*>("get_layer_output_tensor", name, index);
    }
    int64_t getNbSubgraphs() noexcept { return get<int64_t>("num_subgraphs"); }
    bool isSubgraphSupported(int64_t index) noexcept { return call<bool>("is_subgraph_supported", index); }
    // They last until the next call.
    int64_t* getSubgraphNodes(int64_t index, int64_t& length) noexcept {
        nodes_ = call<std::vector<int64_t>>("get_subgraph_nodes", index);
        length = static_cast<int64_t>(nodes_.size());
        return nodes_.data();
    }

    // It is only for DLA.
    bool setBuilderConfig(const nvinfer1::IBuilderConfig*) noexcept { return true; }

    // An engine holds no plugin's library.
    const char* const* getUsedVCPluginLibraries(int64_t& nbPluginLibs) const noexcept {
        nbPluginLibs = 0;
        return nullptr;
    }

private:
    // A node that is no known operator becomes a plugin, if a creator has its name.
    void announceCreators() const noexcept { serve("use_creators", tensorkiln::registeredCreators()); }

    std::vector<int64_t> nodes_;
};

inline IParser* createParser(nvinfer1::INetworkDefinition& network, nvinfer1::ILogger& logger) noexcept {
    return tensorkiln::Root::beside<IParser>(network, "create_parser", &network, &logger, NV_TENSORRT_MAJOR >= 10);
}

class IParserRefitter : public ParserErrors {
public:
    bool refitFromBytes(const void* model, size_t size, const char* modelPath = nullptr) noexcept {
        return call<bool>("refit_from_bytes", tensorkiln::Bytes{model, size}, tensorkiln::Path{modelPath});
    }
    bool refitFromFile(const char* path) noexcept { return call<bool>("refit_from_file", tensorkiln::Path{path}); }
};

inline IParserRefitter* createParserRefitter(nvinfer1::IRefitter& refitter, nvinfer1::ILogger& logger) noexcept {
    return tensorkiln::Root::beside<IParserRefitter>(refitter, "create_parser_refitter", &refitter, &logger);
}

}  // namespace nvonnxparser

inline void* createNvOnnxParserRefitter_INTERNAL(void* refitter, void* logger, int /*version*/) noexcept {
    return nvonnxparser::createParserRefitter(*static_cast<nvinfer1::IRefitter*>(refitter),
                                              *static_cast<nvinfer1::ILogger*>(logger));
}

inline void* createNvOnnxParser_INTERNAL(void* network, void* logger, int /*version*/) noexcept {
    return nvonnxparser::createParser(*static_cast<nvinfer1::INetworkDefinition*>(network),
                                      *static_cast<nvinfer1::ILogger*>(logger));
}
