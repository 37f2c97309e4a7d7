// A transposed convolution in TensorRT 7.2's spellings, with an implicit batch. It writes test.engine, and checks it.
// Compile it with -DTENSORKILN_TRT_MAJOR=8.

#include "common.hpp"

using namespace nvinfer1;

namespace {

constexpr int batch = 2, maps = 256, inputCount = 10 * maps * 14 * 14, outputCount = 4 * inputCount;

void build(ILogger& logger) {
    IBuilder* builder = require(createInferBuilder(logger), "create a builder");
    INetworkDefinition* network = require(builder->createNetworkV2(0U), "create a network");
    IBuilderConfig* config = require(builder->createBuilderConfig(), "create a configuration");

    const std::vector<float> ones(size_t{maps} * maps * 2 * 2, 1.0F);
    const Weights kernel{DataType::kFLOAT, ones.data(), static_cast<int64_t>(ones.size())};
    const Weights noBias{DataType::kFLOAT, nullptr, 0};
    ITensor* input = require(network->addInput("data", DataType::kFLOAT, Dims4{10, maps, 14, 14}), "add the input");
    IDeconvolutionLayer* layer =
        require(network->addDeconvolutionNd(*input, maps, DimsHW{2, 2}, kernel, noBias), "add the layer");
    layer->setStrideNd(DimsHW{2, 2});
    layer->getOutput(0)->setName("result");
    network->markOutput(*layer->getOutput(0));

    builder->setMaxBatchSize(batch);
    config->setMaxWorkspaceSize(size_t{16} << 20U);
    config->setTacticSources(config->getTacticSources() & ~(1U << static_cast<uint32_t>(TacticSource::kCUBLAS_LT)));
    ICudaEngine* engine = require(builder->buildEngineWithConfig(*network, *config), "build");
    network->destroy();

    IHostMemory* plan = require(engine->serialize(), "serialize");
    writeFile("test.engine", plan->data(), plan->size());
    plan->destroy();
    engine->destroy();
    builder->destroy();
    config->destroy();
}

}  // namespace

int main() {
    std::printf("Building for the %s.\n", isOnGpu() ? "GPU" : "CPU");
    Logger logger;
    build(logger);

    const std::string plan = readFile("test.engine");
    IRuntime* runtime = createInferRuntime(logger);
    ICudaEngine* engine = require(runtime->deserializeCudaEngine(plan.data(), plan.size(), nullptr), "load");
    IExecutionContext* context = require(engine->createExecutionContext(), "create a context");
    const DeviceFloats input(std::vector<float>(size_t{batch} * inputCount, 1.0F)), output(size_t{batch} * outputCount);
    void* bindings[2] = {};
    bindings[engine->getBindingIndex("data")] = input.data();
    bindings[engine->getBindingIndex("result")] = output.data();
    require(context->enqueue(batch, bindings, nullptr, nullptr), "run");

    const std::vector<float> values = output.read();
    const auto right = static_cast<size_t>(std::count(values.begin(), values.end(), float{maps}));
    const Dims shape = engine->getBindingDimensions(1);
    std::printf("%d results of %dx%dx%dx%d: %zu of %zu values are %d.\n", batch, shape.d[0], shape.d[1], shape.d[2],
                shape.d[3], right, values.size(), maps);
    context->destroy();
    engine->destroy();
    runtime->destroy();
    return right == values.size() ? 0 : 1;
}
