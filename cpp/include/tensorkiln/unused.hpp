// An interface that programs implement and hand over. It is never called, and the logger is told so.

#pragma once

#include "types.hpp"

namespace nvinfer1 {

class IDebugListener {
public:
    virtual ~IDebugListener() = default;
    virtual bool processDebugTensor(const void* address, TensorLocation location, DataType type, const Dims& shape,
                                    const char* name, cudaStream_t stream) = 0;
};

}  // namespace nvinfer1
