// Reading a .binaryproto, which programs do where they only run an engine and have no Python.

#pragma once

#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

#include "types.hpp"

namespace tensorkiln {

struct CaffeBlob {
    nvinfer1::DimsNCHW shape;
    std::vector<float> numbers;
};

// Protobuf's wire format. It throws at the end of the bytes.
class ProtoReader {
public:
    explicit ProtoReader(std::string bytes) : bytes_(std::move(bytes)) {}

    bool isDone() const { return position_ == bytes_.size(); }

    uint64_t varint() {
        uint64_t number = 0;
        for (unsigned shift = 0; shift < 64; shift += 7) {
            const auto byte = static_cast<uint8_t>(take(1)[0]);
            number |= static_cast<uint64_t>(byte & 0x7FU) << shift;
            if (byte < 0x80) break;
        }
        return number;
    }

    // The next field's number and its bytes, which are those that it would have if it were packed.
    std::pair<uint64_t, std::string> field() {
        const uint64_t tag = varint(), type = tag & 7U;
        if (type != 0) return {tag >> 3U, take(type == 2 ? varint() : type == 1 ? 8 : 4)};
        const size_t start = position_;
        varint();
        return {tag >> 3U, bytes_.substr(start, position_ - start)};
    }

private:
    std::string take(uint64_t size) {
        if (size > bytes_.size() - position_) throw std::out_of_range("cut short");
        position_ += size;
        return bytes_.substr(position_ - size, size);
    }

    std::string bytes_;
    size_t position_ = 0;
};

template <class Number>
void appendNumbers(const std::string& bytes, std::vector<float>& numbers) {
    for (size_t at = 0; at + sizeof(Number) <= bytes.size(); at += sizeof(Number)) {
        Number number = 0;
        std::memcpy(&number, &bytes[at], sizeof number);
        numbers.push_back(static_cast<float>(number));
    }
}

// The fields' numbers are as in src/tensorkiln/trt8/caffe/schema.py.
inline CaffeBlob parseCaffeBlob(std::string bytes) {
    CaffeBlob blob;
    std::vector<uint64_t> sizes(4);
    for (ProtoReader message(std::move(bytes)); !message.isDone();) {
        const auto field = message.field();
        if (field.first - 1 < 4) sizes.at(field.first - 1) = ProtoReader(field.second).varint();
        if (field.first == 5) appendNumbers<float>(field.second, blob.numbers);
        if (field.first == 8) appendNumbers<double>(field.second, blob.numbers);
        if (field.first != 7) continue;
        sizes.clear();
        for (ProtoReader shape(field.second); !shape.isDone();) {
            for (ProtoReader dims(shape.field().second); !dims.isDone();) sizes.push_back(dims.varint());
        }
    }
    if (sizes.size() > 4) throw std::out_of_range("too many dimensions");
    sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
    uint64_t left = blob.numbers.size();
    for (size_t axis = 0; axis < 4; ++axis) {
        left = sizes[axis] != 0 && left % sizes[axis] == 0 ? left / sizes[axis] : 0;
        blob.shape.d[axis] = static_cast<int32_t>(sizes[axis]);
    }
    if (left != 1) throw std::out_of_range("the numbers don't fill the shape");
    return blob;
}

inline CaffeBlob readCaffeBlob(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("Can't read '" + path + "'. Check the path.");
    try {
        return parseCaffeBlob({std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()});
    } catch (const std::exception&) {
        throw std::runtime_error("'" + path + "' is not a whole .binaryproto of floats in at most 4 dimensions.");
    }
}

}  // namespace tensorkiln
