// TensorRT's functions for rearranging weights on the host. tensorkiln is not affiliated with NVIDIA.

#pragma once

#include <numeric>

#include "NvInfer.h"

namespace tensorkiln {

inline bool isPermutation(const int32_t* order, int32_t count) {
    std::vector<int32_t> places((std::max)(count, 0));
    std::iota(places.begin(), places.end(), 0);
    return order != nullptr && count >= 0 && std::is_permutation(places.begin(), places.end(), order);
}

}  // namespace tensorkiln

namespace nvinfer1 {
namespace utils {

// A transposition into `data`. `shape` is the result's, whose axis i is the input's axis `shapeOrder[i]`.
// Elements narrower than a byte are refused.
inline bool reshapeWeights(const Weights& input, const int32_t* shape, const int32_t* shapeOrder, void* data,
                           int32_t nbDims) {
    if (input.values == nullptr || data == nullptr || nbDims < 1 || !tensorkiln::isPermutation(shapeOrder, nbDims))
        return false;
    std::vector<int64_t> strides(nbDims, 1);
    int64_t count = 1;
    for (int32_t axis = 0; axis < nbDims; ++axis) {
        count *= (std::max)(shape[axis], 0);
        for (int32_t other = 0; other < nbDims; ++other)
            strides[axis] *= shapeOrder[other] > shapeOrder[axis] ? shape[other] : 1;
    }
    if (count != input.count || tensorkiln::bytesOf(input.type, 2) < 2) return false;
    const size_t width = tensorkiln::bytesOf(input.type, 1);
    const std::string source(static_cast<const char*>(input.values), count * width);
    for (int64_t place = 0; place < count; ++place) {
        int64_t from = 0, rest = place;
        for (int32_t axis = nbDims - 1; axis >= 0; rest /= shape[axis--]) from += rest % shape[axis] * strides[axis];
        source.copy(static_cast<char*>(data) + place * width, width, from * width);
    }
    return true;
}

// Moves the i-th of `num` pieces, each of `size` bytes, to the place `order[i]`.
inline bool reorderSubBuffers(void* input, const int32_t* order, int32_t num, int32_t size) {
    if (input == nullptr || size < 0 || !tensorkiln::isPermutation(order, num)) return false;
    const auto bytes = static_cast<size_t>(size);
    const std::string source(static_cast<const char*>(input), num * bytes);
    for (int32_t at = 0; at < num; ++at) source.copy(static_cast<char*>(input) + order[at] * bytes, bytes, at * bytes);
    return true;
}

// Transposes each of `num` matrices where it lies.
inline bool transposeSubBuffers(void* input, DataType type, int32_t num, int32_t height, int32_t width) {
    const int32_t shape[] = {num, width, height}, order[] = {0, 2, 1};
    return reshapeWeights({type, input, int64_t{num} * height * width}, shape, order, input, 3);
}

}  // namespace utils
}  // namespace nvinfer1
