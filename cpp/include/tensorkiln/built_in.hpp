// The plugins that come with TensorRT. Each only carries its fields to the builder, which compiles it like any layer.

#pragma once

#include <map>

#include "plugins.hpp"

namespace tensorkiln {

// A field with its own copy of the data.
struct OwnField {
    std::string name;
    nvinfer1::PluginFieldType type;
    std::string data;
};

inline std::vector<OwnField> copyFields(const nvinfer1::PluginFieldCollection* given) {
    static const size_t widths[] = {2, 4, 8, 1, 2, 4, 1, sizeof(nvinfer1::Dims), 1, 2, 8, 1};
    std::vector<OwnField> fields;
    for (int32_t at = 0; given != nullptr && at < given->nbFields; ++at) {
        const nvinfer1::PluginField& field = given->fields[at];
        const auto kind = static_cast<size_t>(field.type);
        fields.push_back({orEmpty(field.name), field.type, {}});
        // Programs often leave out the length of a single number.
        if (field.data != nullptr && kind < sizeof widths / sizeof *widths) {
            fields.back().data.assign(static_cast<const char*>(field.data), (std::max)(field.length, 1) * widths[kind]);
        }
    }
    return fields;
}

class BuiltInPlugin final : public nvinfer1::IPluginV2 {
public:
    BuiltInPlugin(std::string ownType, std::string ownLayer, std::vector<OwnField> ownFields)
        : type(std::move(ownType)), layer(std::move(ownLayer)), fields(std::move(ownFields)) {}

    const std::string type, layer;
    const std::vector<OwnField> fields;

    PluginKind tensorkilnKind() const noexcept override { return PluginKind::builtIn; }
    const char* getPluginType() const override { return type.c_str(); }
    const char* getPluginVersion() const override { return "1"; }
    int32_t getNbOutputs() const override { return type.find("NMS") != std::string::npos ? 4 : 1; }
    IPluginV2* clone() const override { return new BuiltInPlugin(*this); }
    void destroy() override { delete this; }
    void setPluginNamespace(const char* name) override { namespace_ = orEmpty(name); }
    const char* getPluginNamespace() const override { return namespace_.c_str(); }

    // It is never run, and so has nothing to say of the rest.
    nvinfer1::Dims getOutputDimensions(int32_t, const nvinfer1::Dims*, int32_t) override { return noDims(); }
    bool supportsFormat(nvinfer1::DataType, nvinfer1::PluginFormat) const override { return false; }
    void configureWithFormat(const nvinfer1::Dims*, int32_t, const nvinfer1::Dims*, int32_t, nvinfer1::DataType,
                             nvinfer1::PluginFormat, int32_t) override {}
    int32_t initialize() override { return 0; }
    void terminate() override {}
    size_t getWorkspaceSize(int32_t) const override { return 0; }
    size_t getSerializationSize() const override { return 0; }
    void serialize(void*) const override {}

private:
    std::string namespace_;
};

class BuiltInCreator final : public nvinfer1::IPluginCreator {
public:
    // The names of its fields of each type, with spaces between them.
    BuiltInCreator(const char* name, const char* integers, const char* floats) : name_(name) {
        declare(integers, nvinfer1::PluginFieldType::kINT32);
        declare(floats, nvinfer1::PluginFieldType::kFLOAT32);
        for (const auto& field : types_) fields_.emplace_back(field.first.c_str(), nullptr, field.second, 1);
        collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
    }
    BuiltInCreator(const BuiltInCreator&) = delete;
    ~BuiltInCreator() override { getPluginRegistry()->deregisterCreator(*this); }

    const char* getPluginName() const override { return name_; }
    const char* getPluginVersion() const override { return "1"; }
    const nvinfer1::PluginFieldCollection* getFieldNames() override { return &collection_; }
    nvinfer1::IPluginV2* createPlugin(const char* name, const nvinfer1::PluginFieldCollection* fc) override {
        return new BuiltInPlugin(name_, orEmpty(name), copyFields(fc));
    }
    nvinfer1::IPluginV2* deserializePlugin(const char*, const void*, size_t) override { return nullptr; }
    void setPluginNamespace(const char* name) override { namespace_ = orEmpty(name); }
    const char* getPluginNamespace() const override { return namespace_.c_str(); }

private:
    void declare(const std::string& names, nvinfer1::PluginFieldType type) {
        for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
            end = names.find(' ', start);
            types_[names.substr(start, end - start)] = type;
        }
    }

    const char* name_;
    std::string namespace_;
    std::map<std::string, nvinfer1::PluginFieldType> types_;
    std::vector<nvinfer1::PluginField> fields_;
    nvinfer1::PluginFieldCollection collection_{};
};

}  // namespace tensorkiln
