// Plugins with a batch of their own, in version 7's spellings, and TensorRT's own.

#include <NvCaffeParser.h>

#include <fstream>

#include "checks.hpp"

namespace {

// It gives each sample's sum times a factor. It learns the sample's size when it is configured.
class Total final : public IPluginV2IOExt {
public:
    static inline int alive = 0, started = 0;

    struct State {
        float factor;
        int64_t count;
    } state;

    explicit Total(State own) : state(own) { ++alive; }
    ~Total() override { --alive; }

    const char* getPluginType() const override { return "Total"; }
    const char* getPluginVersion() const override { return "1"; }
    const char* getPluginNamespace() const override { return nullptr; }
    void setPluginNamespace(const char*) override {}
    int getNbOutputs() const override { return 1; }
    Dims getOutputDimensions(int, const Dims* inputs, int) override {
        return inputs[0].nbDims == 1 ? shape({1}) : Dims{-1, {}};
    }
    DataType getOutputDataType(int, const DataType*, int) const override { return DataType::kFLOAT; }
    bool supportsFormatCombination(int at, const PluginTensorDesc* all, int, int) const override {
        return all[at].type == DataType::kFLOAT;
    }
    void configurePlugin(const PluginTensorDesc* in, int, const PluginTensorDesc*, int) override {
        state.count = in[0].dims.d[0];
    }
    size_t getWorkspaceSize(int batch) const override { return batch * sizeof(float); }
    int initialize() override { return ++started * 0; }
    void terminate() override { --started; }
    size_t getSerializationSize() const override { return sizeof state; }
    IPluginV2IOExt* clone() const override { return new Total(state); }
    void destroy() override { delete this; }

    void serialize(void* buffer) const override {
        CHECK(state.count > 0);
        std::memcpy(buffer, &state, sizeof state);
    }

    int enqueue(int batch, const void* const* inputs, void** outputs, void* workspace, cudaStream_t) override {
        auto* sums = static_cast<float*>(workspace);
        std::fill_n(sums, batch, 0.F);
        for (int64_t at = 0; at < batch * state.count; ++at)
            sums[at / state.count] += static_cast<const float*>(inputs[0])[at] * state.factor;
        std::copy_n(sums, batch, static_cast<float*>(outputs[0]));
        return sums[0] < 0 ? 7 : 0;
    }
};

struct TotalCreator : IPluginCreator {
    PluginField field{"factor", nullptr, PluginFieldType::kFLOAT32, 1};
    PluginFieldCollection fields{1, &field};

    const char* getPluginName() const override { return "Total"; }
    const char* getPluginVersion() const override { return "1"; }
    const char* getPluginNamespace() const override { return ""; }
    void setPluginNamespace(const char*) override {}
    const PluginFieldCollection* getFieldNames() override { return &fields; }
    IPluginV2* createPlugin(const char*, const PluginFieldCollection* given) override {
        return new Total({*static_cast<const float*>(given->fields[0].data), 0});
    }

    IPluginV2* deserializePlugin(const char*, const void* data, size_t size) override {
        Total::State state{};
        std::memcpy(&state, data, size);
        return new Total(state);
    }
};

CASE(a_plugin_with_an_implicit_batch) {
    TotalCreator creator;
    {
        Build b(true);
        b.builder->setMaxBatchSize(3);
        ITensor* x = b.network->addInput("x", DataType::kFLOAT, shape({2}));
        IPluginV2Layer* layer = b.network->addPluginV2(&x, 1, *std::make_unique<Total>(Total::State{10, 0}));
        CHECK(layer->getOutput(0)->getDimensions() == shape({1}) &&
              layer->getPlugin().getPluginType() == std::string("Total"));
        b.output(layer, "y");
        b.engine.reset(b.builder->buildEngineWithConfig(*b.network, *b.config));
        CHECK(b.engine && b.engine->createExecutionContext() == nullptr &&
              logger.said("no creator for the plugin 'Total'"));
        CHECK(getPluginRegistry()->registerCreator(creator, "") && !getPluginRegistry()->registerCreator(creator, ""));
        b.context.reset(b.engine->createExecutionContext());
        Floats values{1, 2, 3, 4, 5, 6}, sums(3);
        void* bindings[] = {values.data(), sums.data()};
        CHECK(b.context->execute(3, bindings) && isClose(sums, {30, 70, 110}) && Total::started == 1);
        values[0] = -9;
        CHECK(!b.context->execute(1, bindings) && logger.said("enqueue returned 7"));
    }
    CHECK(Total::alive == 0 && Total::started == 0 && getPluginRegistry()->deregisterCreator(creator));
}

CASE(the_parser_makes_plugins_of_unknown_nodes) {
    const PluginRegistrar<TotalCreator> registrar;
    Build b;
    const std::unique_ptr<nvonnxparser::IParser> parser(nvonnxparser::createParser(*b.network, logger));
    // The test has put a node there with a factor of 0.5, for an input of 2 by 2.
    CHECK(parser->parseFromFile("total.onnx", 0));
    b.finish();
    CHECK(isClose(b.run({1, 2, 3, 4})[b.engine->getIOTensorName(1)], {1.5, 3.5}));
}

CASE(a_plugin_of_another_version_is_warned_of) {
    const PluginRegistrar<TotalCreator, 8> registrar;
    CHECK(IRuntime(logger).deserializeCudaEngine("", 0) == nullptr &&
          logger.said("'Total' is compiled with another TENSORKILN_TRT_MAJOR than this program's 10"));
}

// It negates one number for each sample.
struct Negation final : IPlugin, IPluginFactory {
    std::string layer;

    int getNbOutputs() const override { return 1; }
    Dims getOutputDimensions(int, const Dims* inputs, int) override { return inputs[0]; }
    void configure(const Dims*, int, const Dims*, int, int) override {}
    int initialize() override { return 0; }
    void terminate() override {}
    size_t getWorkspaceSize(int) const override { return 0; }
    size_t getSerializationSize() override { return 0; }
    void serialize(void*) override {}
    int enqueue(int batch, const void* const* inputs, void** outputs, void*, cudaStream_t) override {
        const auto* values = static_cast<const float*>(inputs[0]);
        std::transform(values, values + batch, static_cast<float*>(outputs[0]), std::negate<>());
        return 0;
    }
    IPlugin* createPlugin(const char* name, const void*, size_t) override {
        layer = name;
        return this;
    }
};

CASE(a_plugin_of_version_7_comes_from_a_factory) {
    Negation negation;
    Build b(true);
    ITensor* x = b.network->addInput("x", DataType::kFLOAT, shape({1}));
    IPluginLayer* layer = b.network->addPlugin(&x, 1, negation);
    layer->setName("minus");
    b.output(layer, "y");
    const std::unique_ptr<IHostMemory> plan(b.builder->buildSerializedNetwork(*b.network, *b.config));
    IRuntime runtime(logger);
    CHECK(plan && !runtime.deserializeCudaEngine(plan->data(), plan->size()) && logger.said("needs a factory"));
    b.engine.reset(runtime.deserializeCudaEngine(plan->data(), plan->size(), &negation));
    b.context.reset(b.engine->createExecutionContext());
    CHECK(negation.layer == "minus" && isClose(b.run({3})["y"], {-3}));
}

CASE(a_version_3_plugin_from_a_library) {
    Build b;
    IPluginRegistry& registry = b.builder->getPluginRegistry();
    CHECK(registry.loadLibrary("absent.so") == nullptr && logger.said("'absent.so' can't be loaded"));
    std::FILE* theirs = std::fopen("theirs.so", "w");
    CHECK(std::fputs("libnvinfer.so.10", theirs) >= 0 && std::fclose(theirs) == 0);
    CHECK(registry.loadLibrary("theirs.so") == nullptr && logger.said("NVIDIA's own runtime. Recompile it"));
    void* library = registry.loadLibrary(PLUGIN_LIBRARY);
    CHECK(library != nullptr && registry.getPluginCreator("Times", "1") && !registry.getPluginCreator("Skim", "1"));

    const float limit = 2;
    const PluginField field{"limit", &limit, PluginFieldType::kFLOAT32, 1};
    const PluginFieldCollection fields{1, &field};
    auto* creator = static_cast<IPluginCreatorV3One*>(registry.getCreator("Skim", "1"));
    const std::unique_ptr<IPluginV3> plugin(creator->createPlugin("skim", &fields, TensorRTPhase::kBUILD));
    ITensor* x = b.network->addInput("x", DataType::kFLOAT, shape({4}));
    IPluginV3Layer* layer = b.network->addPluginV3(&x, 1, nullptr, 0, *plugin);
    CHECK(layer->getType() == LayerType::kPLUGIN_V3 && layer->getOutput(1)->getDimensions() == shape({-1}));
    b.output(b.network->addElementWise(*layer->getOutput(0), *x, ElementWiseOperation::kSUM), "left");
    b.output(b.network->addReduce(*layer->getOutput(1), ReduceOperation::kSUM, 1, true), "taken");
    b.finish();
    auto outputs = b.run({1, 5, 2, 3});
    CHECK(isClose(outputs["left"], {2, 12, 4, 10}) && isClose(outputs["taken"], {8}));
    registry.deregisterLibrary(library);
    CHECK(registry.getCreator("Skim", "1") == nullptr);
}

CASE(tensorrts_own_plugins_are_compiled) {
    CHECK(initLibNvInferPlugins(&logger, "") && initLibNvInferPlugins(&logger, ""));
    IPluginCreator* creator = getPluginRegistry()->getPluginCreator("EfficientNMS_TRT", "1");
    const int32_t most = 2;
    const float least = 0.25F;
    const PluginField given[] = {{"max_output_boxes", &most, PluginFieldType::kINT32, 1},
                                 {"score_threshold", &least, PluginFieldType::kFLOAT32}};
    const PluginFieldCollection fields{2, given};
    IPluginV2* plugin = creator->createPlugin("nms", &fields);
    Build b;
    ITensor* inputs[] = {&b.floats(shape({1, 3, 4}), {0, 0, 2, 2, 0, 0, 2, 2, 5, 5, 6, 6}),
                         b.network->addInput("scores", DataType::kFLOAT, shape({1, 3, 1}))};
    IPluginV2Layer* layer = b.network->addPluginV2(inputs, 2, *plugin);
    plugin->destroy();
    b.output(b.network->addIdentity(*layer->getOutput(2)), "kept");
    b.finish();
    CHECK(isClose(b.run({0.8F, 0.9F, 0.3F})["kept"], {0.9F, 0.3F}));
}

// A protobuf field of fewer than 128 bytes, with a number below 16.
std::string field(int number, const std::string& bytes) {
    return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

std::string blobOf(const Floats& values) {
    return field(7, field(1, {static_cast<char>(values.size())})) +
           field(5, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

struct TotalFactory : nvcaffeparser1::IPluginFactoryV2 {
    Total plugin{{0, 0}};
    const float* factor = nullptr;

    bool isPluginV2(const char* name) override { return name == std::string("total"); }
    IPluginV2* createPlugin(const char*, const Weights* weights, int32_t count, const char* space) override {
        CHECK(count == 1 && weights[0].count == 1 && space == std::string("ours"));
        factor = static_cast<const float*>(weights[0].values);
        plugin.state.factor = *factor;
        return &plugin;
    }
};

CASE(a_caffe_model_has_a_mean_and_a_plugin_from_a_factory) {
    const std::string text = R"(input: "x" input_shape { dim: [1, 2] }
        layer { name: "scale" type: "Scale" bottom: "x" top: "y" }
        layer { name: "total" type: "Total" bottom: "y" top: "z" })";
    const std::string weights =
        field(2, field(4, "scale") + field(6, blobOf({2, 3}))) + field(2, field(4, "total") + field(6, blobOf({10})));
    std::ofstream("net.prototxt") << text;
    std::ofstream("net.caffemodel", std::ios::binary) << weights;
    std::ofstream("mean.binaryproto", std::ios::binary) << blobOf({1, 4});
    const std::unique_ptr<nvcaffeparser1::ICaffeParser> parser(nvcaffeparser1::createCaffeParser());
    const std::unique_ptr<nvcaffeparser1::IBinaryProtoBlob> mean(parser->parseBinaryProto("mean.binaryproto"));
    CHECK(mean && mean->getDimensions() == shape({1, 1, 1, 2}));

    const PluginRegistrar<TotalCreator> registrar;
    TotalFactory factory;
    Build b(true);
    const std::unique_ptr<INetworkDefinition> other(b.builder->createNetwork());
    CHECK(!parser->parseBuffers(text.data(), text.size(), weights.data(), weights.size(), *other, DataType::kFLOAT));
    CHECK(logger.said("Layer 'total' (Total): this type is not supported"));
    parser->setPluginFactoryV2(&factory);
    parser->setPluginNamespace("ours");
    const auto* blobs = parser->parse("net.prototxt", "net.caffemodel", *b.network, DataType::kFLOAT);
    CHECK(blobs && blobs->find("x") == b.network->getInput(0) && !blobs->find("w") && *factory.factor == 10);
    b.network->markOutput(*blobs->find("z"));
    float result = 0;
    void* bindings[] = {const_cast<void*>(mean->getData()), &result};
    CHECK(b.finish().execute(1, bindings) && result == 140);
}

CASE(a_mean_that_is_cut_short_gives_null_and_no_exception) {
    nvcaffeparser1::ICaffeParser parser;
    const std::string whole = blobOf({1, 4});
    for (size_t size = 0; size < whole.size(); ++size) {
        std::ofstream("mean.binaryproto", std::ios::binary) << whole.substr(0, size);
        CHECK(parser.parseBinaryProto("mean.binaryproto") == nullptr);
    }
    CHECK(parser.parseBinaryProto("absent") == nullptr && parser.parseBinaryProto(".") == nullptr);
}

}  // namespace
