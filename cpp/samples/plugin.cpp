// A plugin that repeats its input along the first axis, between two of TensorRT's layers, with a dynamic shape.
// It works by copies alone, so that it needs no CUDA compiler.

#include "common.hpp"

using namespace nvinfer1;

namespace {

class Repeat final : public IPluginV2DynamicExt {
public:
    explicit Repeat(int32_t times) : times_(times) {}

    const char* getPluginType() const noexcept override { return "Repeat"; }
    const char* getPluginVersion() const noexcept override { return "1"; }
    const char* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(const char* /*name*/) noexcept override {}
    int32_t getNbOutputs() const noexcept override { return 1; }
    DataType getOutputDataType(int32_t, const DataType* types, int32_t) const noexcept override { return types[0]; }

    DimsExprs getOutputDimensions(int32_t, const DimsExprs* inputs, int32_t, IExprBuilder& sizes) noexcept override {
        DimsExprs shape = inputs[0];
        shape.d[0] = sizes.operation(DimensionOperation::kPROD, *shape.d[0], *sizes.constant(times_));
        return shape;
    }

    bool supportsFormatCombination(int32_t place, const PluginTensorDesc* tensors, int32_t, int32_t) noexcept override {
        return tensors[place].type == DataType::kFLOAT && tensors[place].format == TensorFormat::kLINEAR;
    }

    int32_t enqueue(const PluginTensorDesc* descs, const PluginTensorDesc*, const void* const* inputs,
                    void* const* outputs, void*, cudaStream_t stream) noexcept override {
        size_t count = 1;
        for (int32_t axis = 0; axis < descs[0].dims.nbDims; ++axis) count *= descs[0].dims.d[axis];
        for (int32_t copy = 0; copy < times_; ++copy) {
            copyFloats(static_cast<float*>(outputs[0]) + copy * count, static_cast<const float*>(inputs[0]), count,
                       stream);
        }
        return 0;
    }

    void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                         int32_t) noexcept override {}
    size_t getWorkspaceSize(const PluginTensorDesc*, int32_t, const PluginTensorDesc*,
                            int32_t) const noexcept override {
        return 0;
    }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    size_t getSerializationSize() const noexcept override { return sizeof times_; }
    void serialize(void* buffer) const noexcept override { std::memcpy(buffer, &times_, sizeof times_); }
    IPluginV2DynamicExt* clone() const noexcept override { return new Repeat(times_); }
    void destroy() noexcept override { delete this; }

private:
    int32_t times_;
};

class RepeatCreator final : public IPluginCreator {
public:
    const char* getPluginName() const noexcept override { return "Repeat"; }
    const char* getPluginVersion() const noexcept override { return "1"; }
    const char* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(const char* /*name*/) noexcept override {}
    const PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }

    IPluginV2* createPlugin(const char*, const PluginFieldCollection* given) noexcept override {
        return new Repeat(given->nbFields > 0 ? *static_cast<const int32_t*>(given->fields[0].data) : 1);
    }

    IPluginV2* deserializePlugin(const char*, const void* data, size_t size) noexcept override {
        int32_t times = 0;
        if (size != sizeof times) return nullptr;
        std::memcpy(&times, data, size);
        return new Repeat(times);
    }

private:
    PluginField field_{"times", nullptr, PluginFieldType::kINT32, 1};
    PluginFieldCollection fields_{1, &field_};
};

REGISTER_TENSORRT_PLUGIN(RepeatCreator);

constexpr int32_t times = 3, width = 2;

std::unique_ptr<IHostMemory> build(ILogger& logger) {
    const auto builder = own(createInferBuilder(logger), "create a builder");
    const auto network = own(builder->createNetworkV2(0U), "create a network");
    const auto config = own(builder->createBuilderConfig(), "create a configuration");

    const PluginField field("times", &times, PluginFieldType::kINT32, 1);
    const PluginFieldCollection fields{1, &field};
    IPluginV2* plugin = getPluginRegistry()->getPluginCreator("Repeat", "1")->createPlugin("repeat", &fields);
    ITensor* tensor = require(network->addInput("x", DataType::kFLOAT, Dims2{-1, width}), "add the input");
    tensor = require(network->addActivation(*tensor, ActivationType::kRELU), "add a layer")->getOutput(0);
    tensor = require(network->addPluginV2(&tensor, 1, *plugin), "add the plugin")->getOutput(0);
    plugin->destroy();
    tensor = require(network->addUnary(*tensor, UnaryOperation::kSQRT), "add a layer")->getOutput(0);
    tensor->setName("y");
    network->markOutput(*tensor);

    IOptimizationProfile* profile = builder->createOptimizationProfile();
    profile->setDimensions("x", OptProfileSelector::kMIN, Dims2{1, width});
    profile->setDimensions("x", OptProfileSelector::kOPT, Dims2{2, width});
    profile->setDimensions("x", OptProfileSelector::kMAX, Dims2{8, width});
    config->addOptimizationProfile(profile);
    return own(builder->buildSerializedNetwork(*network, *config), "build");
}

}  // namespace

int main() {
    std::printf("Building for the %s.\n", isOnGpu() ? "GPU" : "CPU");
    Logger logger;
    const auto plan = build(logger);
    const auto runtime = own(createInferRuntime(logger), "create a runtime");
    const auto engine = own(runtime->deserializeCudaEngine(plan->data(), plan->size()), "load");
    const auto context = own(engine->createExecutionContext(), "create a context");
    for (const std::vector<float>& values : {std::vector<float>{4, -1}, {1, 9, -4, 16}}) {
        const DeviceFloats input(values), output(times * values.size());
        void* bindings[] = {input.data(), output.data()};
        context->setInputShape("x", Dims2{static_cast<int32_t>(values.size()) / width, width});
        require(context->executeV2(bindings), "run");
        for (const float value : output.read()) std::printf("%g ", double{value});
        std::printf("\n");
    }
}
