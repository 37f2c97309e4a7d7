// GPU allocators, which give execution contexts their device memory.

#pragma once

#include "types.hpp"

namespace nvinfer1 {

enum class AllocatorFlag : int32_t { kRESIZABLE };
using AllocatorFlags = uint32_t;

// Each version has programs override other methods, so none is pure.
class IGpuAllocator {
public:
    virtual ~IGpuAllocator() = default;

    virtual void* allocate(uint64_t /*size*/, uint64_t /*alignment*/, AllocatorFlags) { return nullptr; }
    virtual void* reallocate(void*, uint64_t /*alignment*/, uint64_t /*size*/) { return nullptr; }
    virtual bool deallocate(void* memory) {
        (this->free)(memory);
        return true;
    }
    // In brackets, as debugging heaps make a macro of the name.
    virtual void(free)(void*) {}

    virtual void* allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags, cudaStream_t) {
        return allocate(size, alignment, flags);
    }
    virtual bool deallocateAsync(void* memory, cudaStream_t) { return deallocate(memory); }
};

class IGpuAsyncAllocator : public IGpuAllocator {};

}  // namespace nvinfer1

namespace tensorkiln {

// As the library calls it. An allocator that throws has given, or taken back, nothing.
inline tk_trt_pool poolOf(nvinfer1::IGpuAllocator& allocator) noexcept {
    auto take = [](void* own, size_t size, size_t alignment) -> void* {
        try {
            return static_cast<nvinfer1::IGpuAllocator*>(own)->allocateAsync(size, alignment, 0, nullptr);
        } catch (...) {
            return nullptr;
        }
    };
    auto giveBack = [](void* own, void* address) {
        try {
            static_cast<nvinfer1::IGpuAllocator*>(own)->deallocateAsync(address, nullptr);
        } catch (...) {
            return;
        }
    };
    return {take, giveBack, &allocator};
}

}  // namespace tensorkiln
