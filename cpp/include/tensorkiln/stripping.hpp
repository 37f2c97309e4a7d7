// Serialising an engine without its weights, which a refit puts back.

#pragma once

#include "callbacks.hpp"

namespace nvinfer1 {

// Only kEXCLUDE_WEIGHTS has an effect: there is no lean runtime, and a refittable engine stays so.
class ISerializationConfig {
public:
    bool setFlags(SerializationFlags flags) noexcept {
        flags_ = flags;
        return true;
    }
    SerializationFlags getFlags() const noexcept { return flags_; }
    bool setFlag(SerializationFlag flag) noexcept { return setFlags(flags_ | bit(flag)); }
    bool clearFlag(SerializationFlag flag) noexcept { return setFlags(flags_ & ~bit(flag)); }
    bool getFlag(SerializationFlag flag) const noexcept { return (flags_ & bit(flag)) != 0; }

private:
    static SerializationFlags bit(SerializationFlag flag) noexcept { return 1U << static_cast<uint32_t>(flag); }

    SerializationFlags flags_ = 0;
};

}  // namespace nvinfer1

namespace tensorkiln {

// A plan in a Python process of its own.
class Stripper : public Root {
public:
    static nvinfer1::IHostMemory* strip(nvinfer1::ILogger& logger, const char* call,
                                        const nvinfer1::IHostMemory& plan) noexcept {
        const std::unique_ptr<Stripper> own(
            start<Stripper>(logger, call, "read_plan", Bytes{plan.data(), plan.size()}));
        return own ? own->serve<nvinfer1::IHostMemory*>("strip", own.get()) : nullptr;
    }
};

}  // namespace tensorkiln
