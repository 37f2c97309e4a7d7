// For programs that include this one of TensorRT's headers. tensorkiln is not affiliated with NVIDIA.

#pragma once

#include "NvInferRuntimeCommon.h"

namespace nvinfer1 {

// Programs open it, and put their own plugins in it.
namespace plugin {}

}  // namespace nvinfer1
