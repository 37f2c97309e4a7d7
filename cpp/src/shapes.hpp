// Checking a run's shapes against a program, and choosing the program for them. All throw TK_ERROR_SHAPE.

#pragma once

#include "sizes.hpp"

namespace tk {

// Why the shape is outside the program's range, or nothing. It throws only for another rank.
std::string objection(const Program& program, size_t input, const Numbers& shape);
// Why the state is outside it, or nothing.
std::string length_objection(const Program& program, const Numbers& lengths);

// Of the programs that take these shapes, the one that is tuned for the nearest.
size_t best_program(const Programs& programs, const Shapes& shapes, const Numbers& lengths);

// For the inputs whose elements are sizes.
void check_contents(const Program& program, const Shapes& contents);
void enforce(const Check& check, const Numbers& sizes, const Program& program, const Shapes& shapes);
void check_read(const Read& read, const Numbers& found, const Program& program, const Shapes& shapes);

}  // namespace tk
