// An interface that programs implement for their own use. tensorkiln is not affiliated with NVIDIA.

#pragma once

#include "NvInfer.h"

namespace nvonnxparser {

class IOnnxConfig {
public:
    using Verbosity = int32_t;

    virtual ~IOnnxConfig() = default;
    virtual void destroy() { delete this; }

    virtual nvinfer1::DataType getModelDtype() const = 0;
    virtual const char* getModelFileName() const = 0;
    virtual const char* getTextFileName() const = 0;
    virtual const char* getFullTextFileName() const = 0;
    virtual bool getPrintLayerInfo() const = 0;
    virtual Verbosity getVerbosityLevel() const = 0;

    virtual void setModelDtype(nvinfer1::DataType type) = 0;
    virtual void setModelFileName(const char* path) = 0;
    virtual void setTextFileName(const char* path) = 0;
    virtual void setFullTextFileName(const char* path) = 0;
    virtual void setPrintLayerInfo(bool isOn) = 0;
    virtual void setVerbosityLevel(Verbosity level) = 0;
    virtual void addVerbosity() = 0;
    virtual void reduceVerbosity() = 0;
};

}  // namespace nvonnxparser
