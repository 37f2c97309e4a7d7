// The engine inspector. Its layers are the engine's kernels, of which it gives the names and, in detail, the tactics.

#pragma once

#include "engine_state.hpp"

namespace nvinfer1 {

class IExecutionContext;

// The text that it gives lasts until its next call.
class IEngineInspector {
public:
    bool setExecutionContext(const IExecutionContext* context) noexcept {
        context_ = context;
        return true;
    }
    const IExecutionContext* getExecutionContext() const noexcept { return context_; }

    const char* getLayerInformation(int32_t index, LayerInformationFormat format) const noexcept {
        if (static_cast<size_t>(index) >= layers_.size()) {
            tensorkiln::complain(own_->logger, "IEngineInspector",
                                 "There is no layer " + std::to_string(index) + ": the engine has " +
                                     std::to_string(layers_.size()) + ", numbered from 0.");
            return nullptr;
        }
        text_ = described(index, format);
        return text_.c_str();
    }

    const char* getEngineInformation(LayerInformationFormat format) const noexcept {
        Names layers, tensors;
        for (size_t at = 0; at < layers_.size(); ++at) layers.push_back(described(static_cast<int32_t>(at), format));
        for (const tk_tensor& tensor : own_->tensors)
            tensors.push_back(format == LayerInformationFormat::kJSON ? asJson(tensor.name) : tensor.name);
        if (format == LayerInformationFormat::kJSON) {
            text_ = "{\"Layers\": " + asList(layers) + ",\n\"Bindings\": " + asList(tensors) + "}";
        } else {
            text_ = "Layers:\n" + asLines(layers) + "\nBindings:\n" + asLines(tensors);
        }
        return text_.c_str();
    }

private:
    friend class ICudaEngine;

    using Names = std::vector<std::string>;

    explicit IEngineInspector(std::shared_ptr<const tensorkiln::EngineState> own) : own_(std::move(own)) {
        while (const char* name = tk_trt_kernel(own_->handle.get(), static_cast<int32_t>(layers_.size())))
            layers_.emplace_back(name);
    }

    std::string described(int32_t index, LayerInformationFormat format) const {
        const bool isJson = format == LayerInformationFormat::kJSON;
        const std::string& name = layers_[index];
        if (!own_->isDetailed()) return isJson ? asJson(name) : name;
        const std::string tactic = tensorkiln::orEmpty(tk_trt_tactic(own_->handle.get(), index));
        return isJson ? "{\"Name\": " + asJson(name) + ", \"TacticName\": " + asJson(tactic) + "}"
                      : "Name: " + name + ", TacticName: " + tactic;
    }

    static std::string asJson(const std::string& name) {
        std::string json = "\"";
        for (const char letter : name) {
            if (static_cast<unsigned char>(letter) < ' ' || letter == '"' || letter == '\\') {
                json.append("\\u00").append({"0123456789abcdef"[letter / 16], "0123456789abcdef"[letter % 16]});
            } else {
                json += letter;
            }
        }
        return json + '"';
    }

    static std::string asList(const Names& names) {
        std::string json = "[";
        for (const std::string& name : names) json.append(json.size() > 1 ? ",\n" : "").append(name);
        return json + ']';
    }

    static std::string asLines(const Names& names) {
        std::string lines;
        for (const std::string& name : names) lines.append(name).append("\n");
        return lines;
    }

    std::shared_ptr<const tensorkiln::EngineState> own_;
    Names layers_;
    const IExecutionContext* context_ = nullptr;
    mutable std::string text_;
};

}  // namespace nvinfer1
