// Evaluating a program's table of sizes. A size that needs more than 64 bits is a TK_ERROR_SHAPE.

#pragma once

#include "plan.hpp"

namespace tk {

// One list for each input.
using Shapes = std::vector<Numbers>;

class SizeTable {
public:
    explicit SizeTable(const std::vector<SizeNode>& nodes);

    // Every size, for inputs of these shapes and contents, with the variables at zero.
    Numbers evaluate(const Shapes& shapes, const Shapes& contents) const;
    void assign(Numbers& sizes, const Places& variables, const Numbers& values) const;

    const Places& variables() const { return variables_; }
    bool follows_variables(size_t place) const { return is_late_[place]; }

private:
    int64_t compute(size_t place, const Numbers& sizes) const;

    const std::vector<SizeNode>& nodes_;
    Places variables_, followers_;
    std::vector<bool> is_late_;
};

Numbers picked(const Numbers& sizes, const Places& places);
int64_t volume(const Numbers& shape, int64_t times = 1);

}  // namespace tk
