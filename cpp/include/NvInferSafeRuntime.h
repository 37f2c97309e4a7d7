// Types for programs that offer TensorRT's safety-certified runtime beside the usual one. Nothing creates them, as
// tensorkiln is not certified for safety. It is not affiliated with NVIDIA.

#pragma once

#include "NvInferRuntime.h"

namespace nvinfer1 {
namespace safe {

class ICudaEngine;

class IExecutionContext : public nvinfer1::IExecutionContext {
public:
    virtual ~IExecutionContext() = default;
    virtual const ICudaEngine& getEngine() const = 0;
};

class ICudaEngine : public nvinfer1::ICudaEngine {
public:
    virtual ~ICudaEngine() = default;
    virtual IExecutionContext* createExecutionContext() = 0;
};

class IRuntime : public nvinfer1::IRuntime {
public:
    virtual ~IRuntime() = default;
    virtual ICudaEngine* deserializeCudaEngine(const void* blob, size_t size) = 0;
};

}  // namespace safe
}  // namespace nvinfer1
