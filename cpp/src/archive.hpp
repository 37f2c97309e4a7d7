// The engine file's container: an uncompressed ZIP archive. See docs/engine-format.md.

#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tk {

// Its message is a phrase for what is wrong with an engine.
class Damage : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* complaint) {
    if (!condition) throw Damage(complaint);
}

using Members = std::map<std::string, std::string_view, std::less<>>;

// Views into the file, whose checksums hold. `subject` names it in the error for a file that is something else.
Members read_archive(std::string_view file, const std::string& subject);

}  // namespace tk
