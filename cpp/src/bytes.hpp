// Host memory that is aligned for any kernel.

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <string_view>

namespace tk {

constexpr size_t buffer_alignment = 256;
constexpr size_t pointer_alignment = 64;

class Bytes {
public:
    Bytes() = default;

    // It is not initialised.
    explicit Bytes(size_t size) : size_(size) {
        if (size > PTRDIFF_MAX - buffer_alignment) throw std::bad_alloc();
        data_.reset(static_cast<char*>(::operator new(size, std::align_val_t(buffer_alignment))));
    }

    explicit Bytes(std::string_view contents) : Bytes(contents.size()) {
        if (!contents.empty()) std::memcpy(data(), contents.data(), contents.size());
    }

    char* data() const { return data_.get(); }
    size_t size() const { return size_; }
    std::string_view view() const { return {data(), size_}; }

private:
    struct Free {
        void operator()(char* data) const { ::operator delete(data, std::align_val_t(buffer_alignment)); }
    };

    std::unique_ptr<char, Free> data_;
    size_t size_ = 0;
};

}  // namespace tk
