// TensorRT's basic types. Like all of these headers, it is C++11.
//
// Methods that programs override are not noexcept, so that an override may be that, as from version 8 on, or not.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <exception>
#include <initializer_list>
#include <string>
#include <utility>

#include "../NvInferVersion.h"
#include "enums.hpp"
#include "support.h"

#if defined(__has_include)
#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#endif
#endif

// The same types as CUDA's own, so that its header may come before, after or never.
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
struct cublasContext;
struct cudnnContext;

#define NV_TENSORRT_VERSION_INT(major, minor, patch) ((major) * ((major) < 10 ? 1000 : 10000) + (minor)*100 + (patch))
#define NV_TENSORRT_VERSION NV_TENSORRT_VERSION_INT(NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, NV_TENSORRT_PATCH)

#ifndef TENSORRTAPI
#define TENSORRTAPI
#endif
#ifndef TRT_DEPRECATED
#define TRT_DEPRECATED
#endif
#ifndef TRT_DEPRECATED_API
#define TRT_DEPRECATED_API
#endif
#ifndef TRT_DEPRECATED_ENUM
#define TRT_DEPRECATED_ENUM
#endif
#ifndef TRT_DEPRECATED_BECAUSE
#define TRT_DEPRECATED_BECAUSE(reason)
#endif
#ifndef TRT_NODISCARD
#define TRT_NODISCARD
#endif
#ifndef TRTNOEXCEPT
#define TRTNOEXCEPT
#endif

inline int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
inline int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
inline int32_t getInferLibMinorVersion() noexcept { return NV_TENSORRT_MINOR; }
inline int32_t getInferLibPatchVersion() noexcept { return NV_TENSORRT_PATCH; }
inline int32_t getInferLibBuildVersion() noexcept { return NV_TENSORRT_BUILD; }

namespace tensorkiln {

#if NV_TENSORRT_MAJOR >= 10
using Extent = int64_t;
#else
using Extent = int32_t;
#endif

}  // namespace tensorkiln

namespace nvinfer1 {

using char_t = char;
using AsciiChar = char;

class Dims {
public:
    static constexpr int32_t MAX_DIMS = 8;
    int32_t nbDims;
    tensorkiln::Extent d[MAX_DIMS];
#if NV_TENSORRT_MAJOR < 8
    DimensionType type[MAX_DIMS];
#endif
};

using Dims32 = Dims;
using Dims64 = Dims;

class Dims2 : public Dims {
public:
    Dims2() noexcept : Dims2(0, 0) {}
    Dims2(tensorkiln::Extent d0, tensorkiln::Extent d1) noexcept : Dims() {
        nbDims = 2;
        d[0] = d0;
        d[1] = d1;
    }
};

class Dims3 : public Dims2 {
public:
    Dims3() noexcept : Dims3(0, 0, 0) {}
    Dims3(tensorkiln::Extent d0, tensorkiln::Extent d1, tensorkiln::Extent d2) noexcept : Dims2(d0, d1) {
        d[nbDims++] = d2;
    }
};

class Dims4 : public Dims3 {
public:
    Dims4() noexcept : Dims4(0, 0, 0, 0) {}
    Dims4(tensorkiln::Extent d0, tensorkiln::Extent d1, tensorkiln::Extent d2, tensorkiln::Extent d3) noexcept
        : Dims3(d0, d1, d2) {
        d[nbDims++] = d3;
    }
};

#define TENSORKILN_AXIS(name, axis)                         \
    tensorkiln::Extent& name() noexcept { return d[axis]; } \
    tensorkiln::Extent name() const noexcept { return d[axis]; }

class DimsHW : public Dims2 {
public:
    using Dims2::Dims2;
    TENSORKILN_AXIS(h, 0)
    TENSORKILN_AXIS(w, 1)
};

class DimsCHW : public Dims3 {
public:
    using Dims3::Dims3;
    TENSORKILN_AXIS(c, 0)
    TENSORKILN_AXIS(h, 1)
    TENSORKILN_AXIS(w, 2)
};

class DimsNCHW : public Dims4 {
public:
    using Dims4::Dims4;
    TENSORKILN_AXIS(n, 0)
    TENSORKILN_AXIS(c, 1)
    TENSORKILN_AXIS(h, 2)
    TENSORKILN_AXIS(w, 3)
};

#undef TENSORKILN_AXIS

struct Permutation {
    int32_t order[Dims::MAX_DIMS];
};

// The values must last until the build.
class Weights {
public:
    DataType type;
    const void* values;
    int64_t count;
};

class IHostMemory {
public:
    virtual ~IHostMemory() = default;

    virtual void* data() const = 0;
    virtual size_t size() const = 0;
    virtual DataType type() const = 0;
    virtual void destroy() { delete this; }
};

enum class APILanguage : int32_t { kCPP, kPYTHON };
using InterfaceKind = const char*;

class InterfaceInfo {
public:
    InterfaceKind kind;
    int32_t major, minor;
};

class IVersionedInterface {
public:
    virtual ~IVersionedInterface() = default;

    virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
    virtual InterfaceInfo getInterfaceInfo() const = 0;
};

class ILogger {
public:
    enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };

    virtual ~ILogger() = default;
    virtual void log(Severity severity, const char* msg) = 0;
};

class ILoggerFinder {
public:
    virtual ~ILoggerFinder() = default;
    virtual ILogger* findLogger() = 0;
};

}  // namespace nvinfer1

namespace tensorkiln {

class HostBytes final : public nvinfer1::IHostMemory {
public:
    explicit HostBytes(std::string bytes) noexcept : bytes_(std::move(bytes)) {}

    void* data() const noexcept override { return &bytes_[0]; }
    size_t size() const noexcept override { return bytes_.size(); }
    nvinfer1::DataType type() const noexcept override { return nvinfer1::DataType::kINT8; }

private:
    mutable std::string bytes_;
};

inline const char* orEmpty(const char* text) noexcept { return text != nullptr ? text : ""; }

inline void tell(nvinfer1::ILogger& logger, nvinfer1::ILogger::Severity severity, const std::string& message) noexcept {
    try {
        logger.log(severity, message.c_str());
    } catch (...) {  // There is nobody else to tell.
    }
}

inline bool complain(nvinfer1::ILogger& logger, const char* call, const std::string& problem) noexcept {
    tell(logger, nvinfer1::ILogger::Severity::kERROR, call + (": " + problem));
    return false;
}

inline void warnOfNoEffect(nvinfer1::ILogger& logger, const char* call, bool isChange) noexcept {
    if (isChange) tell(logger, nvinfer1::ILogger::Severity::kWARNING, call + std::string(" has no effect."));
}

inline bool succeeded(nvinfer1::ILogger& logger, const char* call, tk_status status) noexcept {
    return status == TK_OK || complain(logger, call, tk_last_error());
}

// Call it in a handler.
inline std::string caught() {
    try {
        throw;
    } catch (const std::exception& error) {
        return error.what();
    } catch (...) {
        return "an unknown exception was thrown";
    }
}

inline nvinfer1::Dims noDims() noexcept {
    nvinfer1::Dims dims = nvinfer1::Dims();
    dims.nbDims = -1;
    return dims;
}

inline nvinfer1::Dims dimsOf(const tk_numbers& numbers, int32_t first = 0) noexcept {
    nvinfer1::Dims dims = noDims();
    if (numbers.count < first || numbers.count - first > nvinfer1::Dims::MAX_DIMS) return dims;
    for (dims.nbDims = 0; first + dims.nbDims < numbers.count; ++dims.nbDims) {
        dims.d[dims.nbDims] = static_cast<Extent>(numbers.values[first + dims.nbDims]);
    }
    return dims;
}

// Of this many elements, or 0 if there is no such type.
inline size_t bytesOf(nvinfer1::DataType type, int64_t count) noexcept {
    static const size_t bits[] = {32, 16, 8, 32, 8, 8, 8, 16, 64, 4, 4, 8};
    const auto place = static_cast<size_t>(type);
    return place < sizeof bits / sizeof *bits ? (static_cast<size_t>(count) * bits[place] + 7) / 8 : 0;
}

// Of a type by NumPy's name. It is -1 for one that TensorRT lacks.
inline nvinfer1::DataType typeNamed(const char* name) noexcept {
    int32_t number = 0;
    for (const char* own :
         {"float32", "float16", "int8", "int32", "bool", "uint8", "float8_e4m3fn", "bfloat16", "int64"}) {
        if (std::strcmp(own, name) == 0) return static_cast<nvinfer1::DataType>(number);
        ++number;
    }
    return static_cast<nvinfer1::DataType>(-1);
}

}  // namespace tensorkiln
