#include "weights.hpp"

#include <algorithm>

namespace tk {
namespace {

size_t rounded_up(size_t size) { return (size + buffer_alignment - 1) / buffer_alignment * buffer_alignment; }

}  // namespace

Weights::Weights(Bytes& file, std::string_view weights, const Programs& programs, Device& device)
    : device_(device), start_(weights.data() - file.data()), file_size_(file.size()) {
    if (device.is_gpu()) {
        upload(file, programs);
        file = {};
        return;
    }
    pieces_.push_back({start_, weights.size(), file.data() + start_});
    // An archive that another program has written again has lost its alignment.
    if (start_ % buffer_alignment != 0) {
        memory_ = device.allocate(weights.size());
        pieces_[0].address = memory_.get();
        device.write(memory_.get(), weights.data(), weights.size(), nullptr);
    }
    kept_ = std::move(file);
}

void Weights::upload(const Bytes& file, const Programs& programs) {
    std::vector<std::pair<size_t, size_t>> used;
    for (const Program& program : programs) {
        for (const Region& region : program.regions) {
            if (region.space == Region::Space::weights) used.emplace_back(start_ + region.offset, region.bytes);
        }
    }
    std::sort(used.begin(), used.end());
    for (const auto& [start, size] : used) {
        if (pieces_.empty() || start > pieces_.back().start + rounded_up(pieces_.back().size)) {
            pieces_.push_back({start, 0, nullptr});
        }
        pieces_.back().size = std::max(pieces_.back().size, start + size - pieces_.back().start);
    }
    size_t room = 0, moved = 0;
    for (const Piece& piece : pieces_) {
        room += rounded_up(piece.size);
        moved += piece.size;
    }
    memory_ = device_.allocate(room);
    kept_ = Bytes(file.size() - moved);
    const std::shared_ptr<void> stream = device_.new_stream();
    char *there = memory_.get(), *here = kept_.data();
    const char* rest = file.data();
    for (Piece& piece : pieces_) {
        const char* source = file.data() + piece.start;
        piece.address = there;
        device_.write(there, source, piece.size, stream.get());
        here = std::copy(rest, source, here);
        rest = source + piece.size;
        there += rounded_up(piece.size);
    }
    std::copy(rest, file.view().data() + file.size(), here);
    device_.synchronize(stream.get());
}

char* Weights::address(size_t offset) const {
    const auto later = std::upper_bound(pieces_.begin(), pieces_.end(), start_ + offset,
                                        [](size_t start, const Piece& piece) { return start < piece.start; });
    return std::prev(later)->address + (start_ + offset - std::prev(later)->start);
}

void Weights::write_file(char* bytes) const {
    const Active active(device_);
    const std::shared_ptr<void> stream = device_.new_stream();
    const char* rest = kept_.data();
    size_t written = 0;
    for (const Piece& piece : device_.is_gpu() ? pieces_ : std::vector<Piece>()) {
        std::copy_n(rest, piece.start - written, bytes + written);
        device_.read(bytes + piece.start, piece.address, piece.size, stream.get());
        rest += piece.start - written;
        written = piece.start + piece.size;
    }
    std::copy_n(rest, file_size_ - written, bytes + written);
}

}  // namespace tk
