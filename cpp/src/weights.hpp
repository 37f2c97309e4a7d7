// An engine's weights on its device. It takes over the file that they are in, and can give that back whole.

#pragma once

#include "bytes.hpp"
#include "device.hpp"

namespace tk {

class Weights {
public:
    // `weights` lies in `file`. The CPU uses them there. A GPU gets only the ranges that these programs use, and the
    // host then keeps only the rest of the file.
    Weights(Bytes& file, std::string_view weights, const Programs& programs, Device& device);

    char* address(size_t offset) const;
    void write_file(char* bytes) const;

private:
    struct Piece {
        // In the file.
        size_t start, size;
        char* address;
    };

    void upload(const Bytes& file, const Programs& programs);

    Device& device_;
    size_t start_, file_size_;
    Memory memory_;
    // In order, and apart. `kept_` has the rest of the file, if they are on a GPU, and else all of it.
    std::vector<Piece> pieces_;
    Bytes kept_;
};

}  // namespace tk
