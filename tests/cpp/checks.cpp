// `checks CASE` runs a case, which must leave no warning or error unaccounted for.

#include "checks.hpp"

int main(int, char** arguments) {
    cases().at(arguments[1])();
    CHECK(logger.problems.empty());
}
