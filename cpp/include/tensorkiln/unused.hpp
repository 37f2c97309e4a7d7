// Interfaces that programs implement and hand over. They are never called, and the logger is told so.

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
    virtual bool deallocate(void*) { return false; }
    // In brackets, as debugging heaps make a macro of the name.
    virtual void(free)(void*) {}

    virtual void* allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags, cudaStream_t) {
        return allocate(size, alignment, flags);
    }
    virtual bool deallocateAsync(void* memory, cudaStream_t) { return deallocate(memory); }
};

class IGpuAsyncAllocator : public IGpuAllocator {};

class IDebugListener {
public:
    virtual ~IDebugListener() = default;
    virtual bool processDebugTensor(const void* address, TensorLocation location, DataType type, const Dims& shape,
                                    const char* name, cudaStream_t stream) = 0;
};

}  // namespace nvinfer1
