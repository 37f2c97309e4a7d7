// Carrying out an engine's plugin steps with the plugins that the registry's creators make.

#pragma once

#include <memory>
#include <stdexcept>

#include "plugins.hpp"

namespace tensorkiln {

using Plugin = std::shared_ptr<nvinfer1::IPluginV2>;

inline Plugin ownPlugin(nvinfer1::IPluginV2* plugin, const char* maker) {
    if (plugin == nullptr) throw std::runtime_error(std::string("the plugin's ") + maker + " returned null");
    return Plugin(plugin, [](nvinfer1::IPluginV2* own) { own->destroy(); });
}

inline nvinfer1::PluginTensorDesc describe(const nvinfer1::Dims& dims, nvinfer1::DataType type) noexcept {
    return {dims, type, nvinfer1::TensorFormat::kLINEAR, 1.0F};
}

// An engine's plugin, or a context's own copy, which keeps the engine's alive for what they may share.
class RunningPlugin {
public:
    static const tk_trt_plugins* host() noexcept {
        static const tk_trt_plugins callbacks{load, copy, run, release};
        return &callbacks;
    }

private:
    template <class Work>
    static const char* problemOf(const Work& work) noexcept {
        static thread_local char problem[1024];
        try {
            work();
            return nullptr;
        } catch (...) {
            problem[caught().copy(problem, sizeof problem - 1)] = '\0';
            return problem;
        }
    }

    static const char* load(const tk_trt_recipe* recipe, void** result) {
        return problemOf([&] {
            nvinfer1::IPluginCreator* creator =
                getPluginRegistry()->getPluginCreator(recipe->name, recipe->version, recipe->name_space);
            if (creator == nullptr) {
                throw std::runtime_error(std::string("there is no creator for the plugin '") + recipe->name +
                                         "', version '" + recipe->version + "', in the namespace '" +
                                         recipe->name_space +
                                         "'. Register one first; a plugin in Python runs only in Python");
            }
            const Plugin made = ownPlugin(creator->deserializePlugin(recipe->layer, recipe->state, recipe->state_size),
                                          "deserializePlugin");
            if (const int32_t status = made->initialize()) {
                throw std::runtime_error("the plugin's initialize returned " + std::to_string(status));
            }
            *result = new RunningPlugin(Plugin(made.get(), [made](nvinfer1::IPluginV2* own) { own->terminate(); }));
        });
    }

    static const char* copy(void* plugin, void** result) {
        return problemOf([&] {
            const Plugin original = static_cast<RunningPlugin*>(plugin)->plugin_;
            Plugin made = original;
            if (original->tensorkilnKind() != PluginKind::plain) {
                const Plugin clone = ownPlugin(original->clone(), "clone");
                auto* extended = static_cast<nvinfer1::IPluginV2Ext*>(clone.get());
                extended->attachToContext(nullptr, nullptr, nullptr);
                made = Plugin(extended, [clone](nvinfer1::IPluginV2Ext* own) { own->detachFromContext(); });
            }
            *result = new RunningPlugin(made, original);
        });
    }

    static const char* run(void* plugin, const tk_trt_operand* operands, int32_t inputs, int32_t outputs,
                           void* workspace, void* stream) {
        return problemOf([&] {
            auto* own = static_cast<RunningPlugin*>(plugin);
            own->take(operands, inputs, inputs + outputs);
            if (const int32_t status = own->enqueue(inputs, workspace, static_cast<cudaStream_t>(stream))) {
                throw std::runtime_error("the plugin's enqueue returned " + std::to_string(status));
            }
        });
    }

    static void release(void* plugin) { delete static_cast<RunningPlugin*>(plugin); }

    explicit RunningPlugin(Plugin plugin, Plugin original = nullptr)
        : original_(std::move(original)), plugin_(std::move(plugin)) {}

    nvinfer1::IPluginV2DynamicExt* dynamic() const {
        const bool isDynamic = plugin_->tensorkilnKind() == PluginKind::dynamicExt;
        return isDynamic ? static_cast<nvinfer1::IPluginV2DynamicExt*>(plugin_.get()) : nullptr;
    }

    // A dynamic plugin is configured again whenever a shape has changed.
    void take(const tk_trt_operand* operands, int32_t inputs, int32_t count) {
        bool hasChanged = descs_.empty();
        descs_.resize(count);
        addresses_.resize(count);
        for (int32_t at = 0; at < count; ++at) {
            const nvinfer1::Dims dims = dimsOf(operands[at].shape);
            hasChanged = hasChanged || !std::equal(dims.d, dims.d + nvinfer1::Dims::MAX_DIMS, descs_[at].dims.d);
            descs_[at] = describe(dims, typeNamed(operands[at].dtype));
            addresses_[at] = operands[at].address;
        }
        if (!hasChanged || dynamic() == nullptr) return;
        std::vector<nvinfer1::DynamicPluginTensorDesc> ranges;
        for (const nvinfer1::PluginTensorDesc& desc : descs_) ranges.push_back({desc, desc.dims, desc.dims, desc.dims});
        dynamic()->configurePlugin(ranges.data(), inputs, ranges.data() + inputs, count - inputs);
    }

    int32_t enqueue(int32_t inputs, void* workspace, cudaStream_t stream) {
        void* const* outputs = addresses_.data() + inputs;
        if (dynamic() != nullptr)
            return dynamic()->enqueue(descs_.data(), descs_.data() + inputs, addresses_.data(), outputs, workspace,
                                      stream);
        const Extent batch = descs_.back().dims.d[0];
        for (int32_t at = 0; at < inputs; ++at) {
            const bool mayShare = plugin_->tensorkilnKind() != PluginKind::plain && descs_[at].dims.d[0] == 1 &&
                                  static_cast<nvinfer1::IPluginV2Ext&>(*plugin_).canBroadcastInputAcrossBatch(at);
            if (descs_[at].dims.d[0] != batch && !mayShare) {
                throw std::runtime_error("the plugin's input " + std::to_string(at) +
                                         " has another batch size than its outputs. Repeat it for each sample");
            }
        }
        return plugin_->enqueue(static_cast<int32_t>(batch), addresses_.data(), outputs, workspace, stream);
    }

    Plugin original_, plugin_;
    std::vector<nvinfer1::PluginTensorDesc> descs_;
    std::vector<void*> addresses_;
};

}  // namespace tensorkiln
