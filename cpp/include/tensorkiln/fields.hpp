// Plugin fields that own their data.

#pragma once

#include <stdexcept>

#include "plugins.hpp"

namespace tensorkiln {

struct OwnField {
    std::string name;
    nvinfer1::PluginFieldType type;
    std::string data;
};

// 0 if there is no such type.
inline size_t bitsOf(nvinfer1::PluginFieldType type) noexcept {
    static const size_t bits[] = {16, 32, 64, 8, 16, 32, 8, 8 * sizeof(nvinfer1::Dims), 8, 16, 64, 8, 4, 4};
    return static_cast<size_t>(type) < sizeof bits / sizeof *bits ? bits[static_cast<size_t>(type)] : 0;
}

inline nvinfer1::PluginFieldType fieldTypeNamed(const std::string& name) {
    int32_t number = 0;
    for (const char* own : {"FLOAT16", "FLOAT32", "FLOAT64", "INT8", "INT16", "INT32", "CHAR", "DIMS", "UNKNOWN",
                            "BF16", "INT64", "FP8", "INT4", "FP4"}) {
        if (name == own) return static_cast<nvinfer1::PluginFieldType>(number);
        ++number;
    }
    throw std::runtime_error("a plugin's field has the unknown type '" + name + "'");
}

inline std::vector<OwnField> copyFields(const nvinfer1::PluginFieldCollection* given, int32_t leastLength = 0) {
    std::vector<OwnField> fields;
    for (int32_t at = 0; given != nullptr && at < given->nbFields; ++at) {
        const nvinfer1::PluginField& field = given->fields[at];
        const size_t bytes = ((std::max)(field.length, leastLength) * bitsOf(field.type) + 7) / 8;
        fields.push_back({orEmpty(field.name), field.type, {}});
        if (field.data != nullptr) fields.back().data.assign(static_cast<const char*>(field.data), bytes);
    }
    return fields;
}

// Calls `use` with the fields as a creator takes them.
template <class Use>
auto withCollection(const std::vector<OwnField>& own, const Use& use) -> decltype(use(nullptr)) {
    std::vector<nvinfer1::PluginField> fields;
    for (const OwnField& field : own) {
        const auto length = static_cast<int32_t>(field.data.size() * 8 / bitsOf(field.type));
        fields.emplace_back(field.name.c_str(), field.data.data(), field.type, length);
    }
    const nvinfer1::PluginFieldCollection collection{static_cast<int32_t>(fields.size()), fields.data()};
    return use(&collection);
}

}  // namespace tensorkiln
