// The refitter, stripped plans, error recorders, the editable timing cache, and the functions that rearrange weights.

#include <NvUtils.h>

#include "checks.hpp"

namespace {

CASE(a_refit_reaches_the_contexts_that_there_are) {
    Build b;
    ITensor* x = b.network->addInput("x", DataType::kFLOAT, shape({-1, 1, 1, 2}));
    const Weights kernel = b.weights(Floats{2});
    IConvolutionLayer* layer = b.network->addConvolutionNd(*x, 1, shape({1, 1}), kernel, b.weights(Floats{0.5F}));
    layer->setName("conv");
    b.network->setWeightsName(kernel, "kernel");
    b.output(layer, "y");
    b.range("x", shape({1, 1, 1, 2}), shape({2, 1, 1, 2}));
    b.config->setFlag(BuilderFlag::kREFIT);
    CHECK(b.finish().setInputShape("x", shape({2, 1, 1, 2})) &&
          isClose(b.run({1, 2, 3, 4})["y"], {2.5, 4.5, 6.5, 8.5}));
    const char* input = b.engine->getIOTensorName(0);

    const std::unique_ptr<IRefitter> refitter(createInferRefitter(*b.engine, logger));
    const char* names[2];
    WeightsRole roles[2];
    CHECK(refitter && refitter->getAll(0, nullptr, nullptr) == 2 && refitter->getAll(2, names, roles) == 2);
    CHECK(names[0] == std::string("conv") && roles[0] != roles[1] &&
          refitter->getWeightsPrototype("kernel").count == 1);
    CHECK(!refitter->setNamedWeights("kernel", b.weights(Floats{1, 2})) && logger.said("keeps their count"));
    float factor = 0, bias = 1;
    CHECK(refitter->setNamedWeights("kernel", {DataType::kFLOAT, &factor, 1}, TensorLocation::kDEVICE));
    CHECK(refitter->setWeights("conv", WeightsRole::kBIAS, {DataType::kFLOAT, &bias, 1}));
    factor = 10;
    CHECK(refitter->refitCudaEngine() && isClose(b.run({1, 2, 3, 4})["y"], {11, 21, 31, 41}));
    bias = -1;
    CHECK(refitter->refitCudaEngineAsync(nullptr) && isClose(b.run({1, 2, 3, 4})["y"], {9, 19, 29, 39}));
    CHECK(input == std::string("x") && b.engine->isRefittable());
}

CASE(an_onnx_model_refits_its_engine) {
    Build b;
    // The test has put a convolution there that triples its input.
    const std::unique_ptr<nvonnxparser::IParser> parser(nvonnxparser::createParser(*b.network, logger));
    CHECK(parser->parseFromFile("modèle 模型.onnx", 0));
    int64_t nodes = 0;
    CHECK(parser->getNbSubgraphs() == 1 && parser->isSubgraphSupported(0) && *parser->getSubgraphNodes(0, nodes) == 0);
    b.config->setFlag(BuilderFlag::kREFIT);
    b.finish();
    const char *output = b.engine->getIOTensorName(1), *name = nullptr;
    CHECK(b.engine->getTensorFormatDesc(output) == std::string("float32 (kLINEAR)"));

    const std::unique_ptr<IRefitter> refitter(createInferRefitter(*b.engine, logger));
    CHECK(refitter->getAllWeights(1, &name) == 1 && refitter->setNamedWeights(name, b.weights(Floats{5})));
    CHECK(refitter->refitCudaEngine() && isClose(b.run({1, 2})[output], {5, 10}) && refitter->unsetNamedWeights(name));
    const std::unique_ptr<nvonnxparser::IParserRefitter> reader(nvonnxparser::createParserRefitter(*refitter, logger));
    CHECK(!reader->refitFromFile("total.onnx") && reader->getNbErrors() == 1 &&
          logger.said("none of the engine's weights"));
    CHECK(reader->refitFromFile("modèle 模型.onnx") && refitter->refitCudaEngine() &&
          isClose(b.run({1, 2})[output], {3, 6}));
}

// It takes the place of the build's engine.
void load(Build& b, IHostMemory* serialized) {
    const std::unique_ptr<IHostMemory> plan(serialized);
    CHECK(plan);
    b.context.reset();
    b.engine.reset(
        std::unique_ptr<IRuntime>(createInferRuntime(logger))->deserializeCudaEngine(plan->data(), plan->size()));
    CHECK(b.engine);
    b.context.reset(b.engine->createExecutionContext());
    CHECK(b.context);
}

CASE(a_stripped_plan_runs_only_after_a_refit) {
    Build b;
    ITensor* x = b.network->addInput("x", DataType::kFLOAT, shape({1, 1, 1, 2}));
    const Weights kernel = b.weights(Floats{2}), bias = b.weights(Floats{0.5F});
    IConvolutionLayer* layer = b.network->addConvolutionNd(*x, 1, shape({1, 1}), kernel, bias);
    layer->setName("conv");
    b.output(layer, "y");
    b.config->setFlag(BuilderFlag::kSTRIP_PLAN);
    load(b, b.builder->buildSerializedNetwork(*b.network, *b.config));
    Floats input{1, 2}, output(2);
    void* bindings[] = {input.data(), output.data()};
    CHECK(b.context->getTensorShape("y") == shape({1, 1, 1, 2}) && b.context->inferShapes(0, nullptr) == 0);
    CHECK(logger.problems.empty() && !b.context->executeV2(bindings) && logger.said("refit it first"));

    const std::unique_ptr<ISerializationConfig> options(b.engine->createSerializationConfig());
    CHECK(options->getFlags() == 1 && options->clearFlag(SerializationFlag::kEXCLUDE_WEIGHTS));
    CHECK(!b.engine->serializeWithConfig(*options) && logger.said("no weights to include"));

    const std::unique_ptr<IRefitter> refitter(createInferRefitter(*b.engine, logger));
    const char* name = nullptr;
    WeightsRole role{};
    CHECK(refitter->getMissing(0, nullptr, nullptr) == 2 && refitter->setWeights("conv", WeightsRole::kKERNEL, kernel));
    CHECK(refitter->getMissing(1, &name, &role) == 1 && name == std::string("conv") && role == WeightsRole::kBIAS);
    CHECK(!refitter->refitCudaEngine() && logger.said("still lacks"));
    CHECK(refitter->setWeights("conv", WeightsRole::kBIAS, bias) && refitter->refitCudaEngine());
    CHECK(b.context->executeV2(bindings) && isClose(output, {2.5, 4.5}));
    load(b, b.engine->serializeWithConfig(*options));
    CHECK(isClose(b.run({3, 4})["y"], {6.5, 8.5}));
}

CASE(an_engine_is_stripped_as_it_is_serialized_and_its_model_refits_it) {
    Build b;
    const std::unique_ptr<nvonnxparser::IParser> parser(nvonnxparser::createParser(*b.network, logger));
    CHECK(parser->parseFromFile("modèle 模型.onnx", 0));
    b.finish();
    const std::unique_ptr<ISerializationConfig> options(b.engine->createSerializationConfig());
    CHECK(options->getFlags() == 0 && options->setFlag(SerializationFlag::kEXCLUDE_WEIGHTS));
    CHECK(!b.engine->serializeWithConfig(*options) && logger.said("Only a refittable engine"));
    b.config->setFlag(BuilderFlag::kREFIT);
    b.finish();
    load(b, b.engine->serializeWithConfig(*options));

    const std::unique_ptr<IRefitter> refitter(createInferRefitter(*b.engine, logger));
    const std::unique_ptr<nvonnxparser::IParserRefitter> reader(nvonnxparser::createParserRefitter(*refitter, logger));
    CHECK(refitter->getMissingWeights(0, nullptr) == 1 && reader->refitFromFile("modèle 模型.onnx"));
    CHECK(refitter->getMissingWeights(0, nullptr) == 0 && refitter->refitCudaEngine());
    CHECK(isClose(b.run({1, 2})[b.engine->getIOTensorName(1)], {3, 6}));
}

CASE(errors_go_to_a_recorder_and_formats_are_padded_and_tactics_can_be_edited) {
    struct : IErrorRecorder {
        std::string last;
        RefCount references = 0;
        bool reportError(ErrorCode, ErrorDesc text) override { return (last = text).empty(); }
        int32_t getNbErrors() const override { return 0; }
        ErrorCode getErrorCode(int32_t) const override { return ErrorCode::kSUCCESS; }
        ErrorDesc getErrorDesc(int32_t) const override { return ""; }
        bool hasOverflowed() const override { return false; }
        void clear() override {}
        RefCount incRefCount() override { return ++references; }
        RefCount decRefCount() override { return --references; }
    } recorder;
    {
        Build b;
        b.builder->setErrorRecorder(&recorder);
        ITensor* x = b.network->addInput("x", DataType::kFLOAT, shape({-1, 1, 1, 2}));
        CHECK(!b.network->addInput("x", DataType::kFLOAT, shape({1})) && !recorder.last.empty() &&
              logger.problems.empty());
        x->setAllowedFormats(1U << uint32_t(TensorFormat::kCHW2));
        b.output(b.network->addUnary(*x, UnaryOperation::kNEG), "y");
        b.range("x", shape({1, 1, 1, 2}), shape({2, 1, 1, 2}));
        const std::unique_ptr<ITimingCache> cache(b.config->createTimingCache(nullptr, 0));
        b.config->setTimingCache(*cache, false);
        b.config->setFlag(BuilderFlag::kEDITABLE_TIMING_CACHE);
        b.config->setProfilingVerbosity(ProfilingVerbosity::kDETAILED);
        CHECK(!b.finish().setInputShape("x", shape({3, 1, 1, 2})) &&
              recorder.last.find("accepts 1 to 2") != std::string::npos);
        CHECK(b.context->setInputShape("x", shape({1, 1, 1, 2})) &&
              b.context->getTensorShape("x") == shape({1, 1, 1, 2}));
        CHECK(isClose(b.run({1, 9, 2, 9})["y"], {-1, -2}));

        const std::unique_ptr<IEngineInspector> inspector(b.engine->createEngineInspector());
        CHECK(std::strstr(inspector->getLayerInformation(0, LayerInformationFormat::kONELINE), ", TacticName: ") !=
              nullptr);
        TimingCacheKey key{};
        CHECK(cache->query(key).tacticHash == UINT64_MAX && cache->queryKeys(&key, 1) == 1);
        CHECK(cache->update(key, {UINT64_MAX - 1, 2}) && cache->query(key).tacticHash == UINT64_MAX - 1);
    }
    CHECK(recorder.references == 0);
}

CASE(weights_are_rearranged) {
    Floats values{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, moved(12);
    const int32_t sizes[] = {3, 2, 2}, order[] = {2, 0, 1}, repeated[] = {0, 0, 1};
    CHECK(utils::reshapeWeights({DataType::kFLOAT, values.data(), 12}, sizes, order, moved.data(), 3));
    CHECK(isClose(moved, {1, 4, 7, 10, 2, 5, 8, 11, 3, 6, 9, 12}));
    CHECK(utils::transposeSubBuffers(values.data(), DataType::kFLOAT, 2, 2, 3));
    CHECK(isClose(values, {1, 4, 2, 5, 3, 6, 7, 10, 8, 11, 9, 12}));
    CHECK(!utils::reshapeWeights({DataType::kINT4, values.data(), 12}, sizes, order, moved.data(), 3));
    CHECK(!utils::reorderSubBuffers(moved.data(), repeated, 3, 16) &&
          utils::reorderSubBuffers(moved.data(), order, 3, 16));
    CHECK(isClose(moved, {2, 5, 8, 11, 3, 6, 9, 12, 1, 4, 7, 10}));
}

}  // namespace
