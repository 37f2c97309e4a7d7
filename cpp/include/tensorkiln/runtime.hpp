// The runtime, which reads engines.

#pragma once

#include "engine.hpp"

namespace nvinfer1 {

class IPluginFactory;

class IStreamReader {
public:
    virtual ~IStreamReader() = default;
    // How many bytes it gave; none at the end.
    virtual int64_t read(void* destination, int64_t nbBytes) = 0;
};

class IRuntime {
public:
    explicit IRuntime(ILogger& logger) noexcept : logger_(logger) {}
    void destroy() noexcept { delete this; }

    ICudaEngine* deserializeCudaEngine(const void* blob, size_t size, IPluginFactory* /*unused*/ = nullptr) noexcept {
        return ICudaEngine::tensorkilnLoad(logger_, "IRuntime::deserializeCudaEngine", blob, size, false);
    }

    ICudaEngine* deserializeCudaEngine(IStreamReader& reader) noexcept {
        try {
            std::string bytes, piece(size_t{1} << 20U, '\0');
            const auto most = static_cast<int64_t>(piece.size());
            for (int64_t count = 0; (count = reader.read(&piece[0], most)) > 0;) bytes.append(piece, 0, count);
            return deserializeCudaEngine(bytes.data(), bytes.size());
        } catch (...) {
            tensorkiln::complain(logger_, "IRuntime::deserializeCudaEngine", tensorkiln::caught());
            return nullptr;
        }
    }

    ILogger* getLogger() const noexcept { return &logger_; }
    IPluginRegistry& getPluginRegistry() noexcept { return *::getPluginRegistry(); }

    int32_t getNbDLACores() const noexcept { return 0; }
    int32_t getDLACore() const noexcept { return -1; }
    void setDLACore(int32_t core) noexcept { ignore("setDLACore", core >= 0); }
    void setErrorRecorder(IErrorRecorder* recorder) noexcept { ignore("setErrorRecorder", recorder != nullptr); }
    void setGpuAllocator(IGpuAllocator* allocator) noexcept { ignore("setGpuAllocator", allocator != nullptr); }
    void setEngineHostCodeAllowed(bool isAllowed) noexcept { ignore("setEngineHostCodeAllowed", !isAllowed); }

private:
    void ignore(const std::string& call, bool isChange) const noexcept {
        if (isChange) tensorkiln::tell(logger_, ILogger::Severity::kWARNING, "IRuntime::" + call + " has no effect.");
    }

    ILogger& logger_;
};

inline IRuntime* createInferRuntime(ILogger& logger) noexcept { return new IRuntime(logger); }

}  // namespace nvinfer1
