// Failures, which are exceptions inside the library and statuses outside it, and the text of their messages.

#pragma once

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tensorkiln.h"

namespace tk {

using Numbers = std::vector<int64_t>;

class Error : public std::runtime_error {
public:
    Error(tk_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
    tk_status status() const { return status_; }

private:
    tk_status status_;
};

std::string joined(const std::vector<std::string>& parts, std::string_view between = ", ");
std::string quote(std::string_view name);
std::string replaced(std::string whole, std::string_view part, const std::string& with);

// Of text, whole numbers and lists of numbers.
template <class... Parts>
std::string text(const Parts&... parts) {
    std::string whole;
    auto append = [&whole](const auto& part) {
        using Part = std::decay_t<decltype(part)>;
        if constexpr (std::is_integral_v<Part>) {
            whole += std::to_string(part);
        } else if constexpr (std::is_same_v<Part, Numbers>) {
            whole += '[';
            for (size_t at = 0; at < part.size(); ++at) whole += (at > 0 ? ", " : "") + std::to_string(part[at]);
            whole += ']';
        } else {
            whole += part;
        }
    };
    (append(parts), ...);
    return whole;
}

template <class... Parts>
[[noreturn]] void fail(tk_status status, const Parts&... parts) {
    throw Error(status, text(parts...));
}

// Call it in a handler: the exception becomes this thread's last error.
tk_status record_exception() noexcept;

template <class Work>
tk_status guarded(const Work& work) noexcept {
    try {
        work();
        return TK_OK;
    } catch (...) {
        return record_exception();
    }
}

template <class T>
T& required(T* pointer, const char* what) {
    if (pointer == nullptr) fail(TK_ERROR_INPUT, "A null pointer was given for ", what, ".");
    return *pointer;
}

}  // namespace tk
