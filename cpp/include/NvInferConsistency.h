// A type for programs that offer TensorRT's safety checks. Nothing creates it, as tensorkiln is not certified for
// safety. It is not affiliated with NVIDIA.

#pragma once

#include "NvInfer.h"

namespace nvinfer1 {
namespace consistency {

class IConsistencyChecker {
public:
    virtual ~IConsistencyChecker() = default;
    virtual bool validate() const = 0;
};

}  // namespace consistency
}  // namespace nvinfer1
