// TensorRT's own plugins, over tensorkiln, which is not affiliated with NVIDIA.

#pragma once

#include "NvInfer.h"
#include "NvInferPluginUtils.h"
#include "tensorkiln/built_in.hpp"

// Registers the creators of the plugins that tensorkiln compiles like any layer. No engine needs them to run.
inline bool initLibNvInferPlugins(void* logger, const char* libNamespace) noexcept {
    using tensorkiln::BuiltInCreator;
    const char* const batched =
        "shareLocation backgroundLabelId numClasses topK keepTopK isNormalized clipBoxes scoreBits caffeSemantics";
    static BuiltInCreator creators[] = {
        {"EfficientNMS_TRT", "max_output_boxes background_class score_activation class_agnostic box_coding",
         "score_threshold iou_threshold"},
        {"BatchedNMS_TRT", batched, "scoreThreshold iouThreshold"},
        {"BatchedNMSDynamic_TRT", batched, "scoreThreshold iouThreshold"},
        {"InstanceNormalization_TRT", "relu", "epsilon scales bias alpha"},
        {"ROIAlign_TRT", "coordinate_transformation_mode mode output_height output_width sampling_ratio",
         "spatial_scale"},
    };
    static_cast<void>(logger);
    for (BuiltInCreator& creator : creators) getPluginRegistry()->registerCreator(creator, libNamespace);
    return true;
}
