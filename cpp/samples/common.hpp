// What the samples share: a logger, files, and memory on the device.

#pragma once

#include <NvInfer.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

class Logger : public nvinfer1::ILogger {
public:
    void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
    }
};

// What went wrong has been logged already.
template <class T>
T require(T result, const char* what) {
    if (result) return result;
    std::fprintf(stderr, "Can't %s.\n", what);
    std::_Exit(1);
}

template <class T>
std::unique_ptr<T> own(T* object, const char* what) {
    return std::unique_ptr<T>(require(object, what));
}

inline std::string readFile(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

inline void writeFile(const std::string& path, const void* data, size_t size) {
    std::ofstream file(path, std::ios::binary);
    require(file.write(static_cast<const char*>(data), static_cast<std::streamsize>(size)).flush().good(),
            "write a file");
}

// Call it before anything else: without CUDA's runtime there is no way to a GPU's memory.
inline bool isOnGpu() {
#ifdef SAMPLES_HAVE_CUDA
    int count = 0;
    const char* wanted = std::getenv("TENSORKILN_DEVICE");
    return (wanted == nullptr || std::strncmp(wanted, "cpu", 3) != 0) && cudaGetDeviceCount(&count) == cudaSuccess &&
           count > 0;
#elif defined(_WIN32)
    return _putenv("TENSORKILN_DEVICE=cpu") != 0;
#else
    return setenv("TENSORKILN_DEVICE", "cpu", 1) != 0;
#endif
}

// Between any two places, in order with the stream's other work.
inline void copyFloats(float* target, const float* source, size_t count, cudaStream_t stream = nullptr) {
#ifdef SAMPLES_HAVE_CUDA
    static const bool onGpu = isOnGpu();
    if (onGpu) {
        require(cudaMemcpyAsync(target, source, count * sizeof(float), cudaMemcpyDefault, stream) == cudaSuccess,
                "copy");
        return;
    }
#endif
    static_cast<void>(stream);
    std::copy_n(source, count, target);
}

class DeviceFloats {
public:
    explicit DeviceFloats(size_t count) : count_(count) {
#ifdef SAMPLES_HAVE_CUDA
        if (void* address = nullptr; isOnGpu()) {
            require(cudaMalloc(&address, count * sizeof(float)) == cudaSuccess, "allocate on the GPU");
            memory_.reset(static_cast<float*>(address), cudaFree);
            return;
        }
#endif
        memory_.reset(new float[count], std::default_delete<float[]>());
    }

    explicit DeviceFloats(const std::vector<float>& values) : DeviceFloats(values.size()) { write(values); }

    float* data() const { return memory_.get(); }
    void write(const std::vector<float>& values) const { copyFloats(data(), values.data(), count_); }

    std::vector<float> read() const {
        std::vector<float> values(count_);
        copyFloats(values.data(), data(), count_);
        return values;
    }

private:
    size_t count_;
    std::shared_ptr<float> memory_;
};
