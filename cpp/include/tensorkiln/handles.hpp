// ITensor and ILayer. The network owns them.

#pragma once

#include <limits>

#include "codecs.hpp"

namespace nvinfer1 {

class ITensor : public tensorkiln::Remote {
public:
    TENSORKILN_ATTRIBUTE(const char*, Name, "name")
    TENSORKILN_ATTRIBUTE(Dims, Dimensions, "shape")
    TENSORKILN_ATTRIBUTE(DataType, Type, "dtype")
    TENSORKILN_ATTRIBUTE(TensorLocation, Location, "location")
    TENSORKILN_ATTRIBUTE(TensorFormats, AllowedFormats, "allowed_formats")
    TENSORKILN_ATTRIBUTE(bool, BroadcastAcrossBatch, "broadcast_across_batch")

    bool isNetworkInput() const noexcept { return get<bool>("is_network_input"); }
    bool isNetworkOutput() const noexcept { return get<bool>("is_network_output"); }
    bool isShapeTensor() const noexcept { return get<bool>("is_shape_tensor"); }
    bool isExecutionTensor() const noexcept { return get<bool>("is_execution_tensor"); }

    bool setDynamicRange(float least, float most) noexcept { return call<bool>("set_dynamic_range", least, most); }
    void resetDynamicRange() noexcept { call("reset_dynamic_range"); }
    bool dynamicRangeIsSet() const noexcept { return !get<std::vector<float>>("dynamic_range").empty(); }
    float getDynamicRangeMin() const noexcept { return rangeEnd(0); }
    float getDynamicRangeMax() const noexcept { return rangeEnd(1); }

    void setDimensionName(int32_t index, const char* name) noexcept { call("set_dimension_name", index, name); }
    const char* getDimensionName(int32_t index) const noexcept {
        const char* name = call<const char*>("get_dimension_name", index);
        return *name != '\0' ? name : nullptr;
    }

private:
    float rangeEnd(size_t end) const noexcept {
        const auto range = get<std::vector<float>>("dynamic_range");
        return range.empty() ? std::numeric_limits<float>::quiet_NaN() : range[end];
    }
};

class ILayer : public tensorkiln::Remote {
public:
    TENSORKILN_ATTRIBUTE(const char*, Name, "name")
    TENSORKILN_ATTRIBUTE(const char*, Metadata, "metadata")
    LayerType getType() const noexcept { return serve<LayerType>("layer_type", this); }

    int32_t getNbInputs() const noexcept { return get<int32_t>("num_inputs"); }
    int32_t getNbOutputs() const noexcept { return get<int32_t>("num_outputs"); }
    ITensor* getInput(int32_t index) const noexcept { return call<ITensor*>("get_input", index); }
    ITensor* getOutput(int32_t index) const noexcept { return call<ITensor*>("get_output", index); }
    void setInput(int32_t index, ITensor& tensor) noexcept { call("set_input", index, &tensor); }

    TENSORKILN_ATTRIBUTE(DataType, Precision, "precision")
    bool precisionIsSet() const noexcept { return get<bool>("precision_is_set"); }
    void resetPrecision() noexcept { call("reset_precision"); }

    void setOutputType(int32_t index, DataType type) noexcept { call("set_output_type", index, type); }
    DataType getOutputType(int32_t index) const noexcept { return call<DataType>("get_output_type", index); }
    bool outputTypeIsSet(int32_t index) const noexcept { return call<bool>("output_type_is_set", index); }
    void resetOutputType(int32_t index) noexcept { call("reset_output_type", index); }
};

}  // namespace nvinfer1
