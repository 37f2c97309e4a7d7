// What the MNIST samples share: the digits, building an ONNX classifier for one at a time, and scoring it.

#pragma once

#include <NvOnnxParser.h>

#include <functional>

#include "common.hpp"

// From MNIST's own two files, unpacked, such as t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte.
class Digits {
public:
    static constexpr size_t side = 28, pixels = side * side, classes = 10;

    Digits(const char* images, const char* labels) : images_(readFile(images)), labels_(readFile(labels)) {
        require(labels_.size() > labelsStart && images_.size() == imagesStart + size() * pixels,
                "read the digits and their labels");
    }

    size_t size() const { return labels_.size() - labelsStart; }
    int label(size_t number) const { return labels_[labelsStart + number]; }

    std::vector<float> image(size_t number) const {
        std::vector<float> values(pixels);
        for (size_t at = 0; at < pixels; ++at)
            values[at] = static_cast<float>(uint8_t(images_[imagesStart + number * pixels + at])) / 255;
        return values;
    }

private:
    static constexpr size_t imagesStart = 16, labelsStart = 8;
    std::string images_, labels_;
};

inline void buildClassifier(nvinfer1::ILogger& logger, const char* model, const char* path,
                            const std::function<void(nvinfer1::IBuilderConfig&)>& configure) {
    const auto builder = own(nvinfer1::createInferBuilder(logger), "create a builder");
    const auto network = own(builder->createNetworkV2(0U), "create a network");
    const auto config = own(builder->createBuilderConfig(), "create a configuration");
    const auto parser = own(nvonnxparser::createParser(*network, logger), "create a parser");
    require(parser->parseFromFile(model, 0), "parse the model");
    require(network->getInput(0), "find the input")->setDimensions(nvinfer1::Dims4{1, 1, Digits::side, Digits::side});
    configure(*config);
    const auto plan = own(builder->buildSerializedNetwork(*network, *config), "build");
    writeFile(path, plan->data(), plan->size());
}

inline void classify(nvinfer1::ILogger& logger, const char* path, const Digits& digits, size_t first) {
    const std::string plan = readFile(path);
    const auto runtime = own(nvinfer1::createInferRuntime(logger), "create a runtime");
    const auto engine = own(runtime->deserializeCudaEngine(plan.data(), plan.size()), "load");
    const auto context = own(engine->createExecutionContext(), "create a context");
    require(context->getMaxOutputSize(engine->getIOTensorName(1)) == Digits::classes * sizeof(float),
            "find ten scores");
    const DeviceFloats image(Digits::pixels), scores(Digits::classes);
    context->setTensorAddress(engine->getIOTensorName(0), image.data());
    context->setTensorAddress(engine->getIOTensorName(1), scores.data());
    size_t right = 0;
    for (size_t number = first; number < digits.size(); ++number) {
        image.write(digits.image(number));
        require(context->enqueueV3(nullptr), "run");
        const std::vector<float> found = scores.read();
        if (std::max_element(found.begin(), found.end()) - found.begin() == digits.label(number)) ++right;
    }
    std::printf("On the %s, %zu of %zu digits are right.\n", isOnGpu() ? "GPU" : "CPU", right, digits.size() - first);
}
