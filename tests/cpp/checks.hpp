// What the test programs of the TensorRT headers share. Each case is a function, which is run by its name.

#pragma once

#include <NvInferPlugin.h>
#include <NvOnnxParser.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>

using namespace nvinfer1;

#define CHECK(...) ((__VA_ARGS__) ? void() : failed(__FILE__, __LINE__, #__VA_ARGS__))
#define CASE(name)                                                     \
    void name();                                                       \
    const bool name##_is_listed = cases().emplace(#name, name).second; \
    void name()

using Floats = std::vector<float>;

inline std::map<std::string, void (*)()>& cases() {
    static std::map<std::string, void (*)()> all;
    return all;
}

struct Log : ILogger {
    std::string problems;

    void log(Severity severity, const char* message) override {
        if (severity <= Severity::kWARNING) problems += message + std::string("\n");
    }

    // Whether that has been logged since the last time.
    bool said(const char* words) {
        if (problems.find(words) == std::string::npos) return false;
        problems.clear();
        return true;
    }
};

inline Log logger;

[[noreturn]] inline void failed(const char* file, int line, const char* condition) {
    std::fprintf(stderr, "%s:%d: %s\n%s", file, line, condition, logger.problems.c_str());
    std::_Exit(1);
}

inline Dims shape(std::initializer_list<int64_t> sizes) {
    Dims dims{};
    for (const int64_t size : sizes) dims.d[dims.nbDims++] = size;
    return dims;
}

inline bool operator==(const Dims& one, const Dims& other) {
    return std::equal(one.d, one.d + std::max(one.nbDims, 0), other.d, other.d + std::max(other.nbDims, 0));
}

inline bool isClose(const Floats& got, const Floats& wanted) {
    auto near = [](float one, float other) { return std::abs(one - other) <= 1e-3F * (1 + std::abs(other)); };
    const bool same = std::equal(got.begin(), got.end(), wanted.begin(), wanted.end(), near);
    for (const float value : same ? Floats() : got) std::fprintf(stderr, "%g ", double{value});
    return same;
}

struct Build {
    explicit Build(bool isImplicit = false) {
        CHECK(builder);
        network.reset(isImplicit ? builder->createNetwork() : builder->createNetworkV2(0U));
        config.reset(builder->createBuilderConfig());
        config->setBuilderOptimizationLevel(0);
    }

    template <class T>
    Weights weights(const std::vector<T>& values, DataType type = DataType::kFLOAT) {
        const auto copy = std::make_shared<std::vector<T>>(values);
        kept.push_back(copy);
        return {type, copy->data(), int64_t(values.size())};
    }

    ITensor& floats(const Dims& dims, const Floats& values) {
        return *network->addConstant(dims, weights(values))->getOutput(0);
    }

    ITensor& integers(const Dims& dims, const std::vector<int32_t>& values) {
        return *network->addConstant(dims, weights(values, DataType::kINT32))->getOutput(0);
    }

    void output(ILayer* layer, const char* name) const {
        CHECK(layer != nullptr);
        layer->getOutput(0)->setName(name);
        network->markOutput(*layer->getOutput(0));
    }

    void range(const char* name, const Dims& least, const Dims& most, IOptimizationProfile* profile = nullptr) const {
        profile = profile != nullptr ? profile : builder->createOptimizationProfile();
        CHECK(config->addOptimizationProfile(profile) >= 0);
        profile->setDimensions(name, OptProfileSelector::kMIN, least);
        profile->setDimensions(name, OptProfileSelector::kOPT, least);
        profile->setDimensions(name, OptProfileSelector::kMAX, most);
    }

    IExecutionContext& finish() {
        context.reset();
        engine.reset(builder->buildEngineWithConfig(*network, *config));
        CHECK(engine);
        context.reset(engine->createExecutionContext());
        CHECK(context);
        return *context;
    }

    // For an engine of floats with one input.
    std::map<std::string, Floats> run(Floats input) const {
        std::map<std::string, Floats> outputs;
        CHECK(context->setTensorAddress(engine->getIOTensorName(0), input.data()));
        for (int32_t at = 1; at < engine->getNbIOTensors(); ++at) {
            const char* name = engine->getIOTensorName(at);
            outputs[name].resize(context->getMaxOutputSize(name) / sizeof(float));
            CHECK(context->setTensorAddress(name, outputs[name].data()));
        }
        CHECK(context->enqueueV3(nullptr));
        return outputs;
    }

    std::vector<std::shared_ptr<void>> kept;
    std::unique_ptr<IBuilder> builder{createInferBuilder(logger)};
    std::unique_ptr<INetworkDefinition> network;
    std::unique_ptr<IBuilderConfig> config;
    std::unique_ptr<ICudaEngine> engine;
    std::unique_ptr<IExecutionContext> context;
};
