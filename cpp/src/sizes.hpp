// Evaluating a program's table of sizes. A size that needs more than 64 bits is a TK_ERROR_SHAPE.

#pragma once

#include <set>
#include <tuple>

#include "plan.hpp"

namespace tk {

// One list for each input.
using Shapes = std::vector<Numbers>;

// The numbers of inputs and outputs that are bound to the same memory.
using SharedPorts = std::set<std::pair<int64_t, int64_t>>;

// What a run's sizes follow from.
struct RunSizes {
    // `contents` has the elements of each input that holds sizes.
    Shapes shapes, contents;
    // Of the state.
    Numbers lengths;
    SharedPorts shared;

    bool operator<(const RunSizes& other) const {
        return std::tie(shapes, contents, lengths, shared) <
               std::tie(other.shapes, other.contents, other.lengths, other.shared);
    }
};

class SizeTable {
public:
    explicit SizeTable(const std::vector<SizeNode>& nodes);

    // Every size, with the variables at zero.
    Numbers evaluate(const RunSizes& given) const;
    void assign(Numbers& sizes, const Places& variables, const Numbers& values) const;

    const Places& variables() const { return variables_; }
    const SharedPorts& shareable() const { return shareable_; }
    bool follows_lengths(size_t place) const { return grows_[place]; }
    bool follows_variables(size_t place) const { return is_late_[place]; }

private:
    int64_t compute(size_t place, const Numbers& sizes) const;

    const std::vector<SizeNode>& nodes_;
    Places variables_, followers_;
    std::vector<bool> is_late_, grows_;
    SharedPorts shareable_;
};

Numbers picked(const Numbers& sizes, const Places& places);
int64_t volume(const Numbers& shape, int64_t times = 1);

}  // namespace tk
