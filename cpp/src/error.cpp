#include "error.hpp"

#include <algorithm>
#include <array>

namespace tk {
namespace {

// Plain bytes, so that keeping a message can't fail, and a thread that ends has nothing to destroy.
thread_local std::array<char, 4096> last_error;

tk_status keep(tk_status status, std::string_view message) {
    const size_t size = std::min(message.size(), last_error.size() - 1);
    // Names come from models, and messages go to terminals. UTF-8 has further control characters after 0xC2.
    for (size_t at = 0; at < size; ++at) {
        const auto letter = static_cast<unsigned char>(message[at]);
        const bool is_further = at > 0 && message[at - 1] == '\xC2' && letter >= 0x80 && letter < 0xA0;
        if (is_further) last_error[at - 1] = '?';
        last_error[at] = is_further || letter == 0x7F || (letter < ' ' && letter != '\n') ? '?' : message[at];
    }
    last_error[size] = '\0';
    return status;
}

}  // namespace

std::string joined(const std::vector<std::string>& parts, std::string_view between) {
    std::string whole;
    for (size_t at = 0; at < parts.size(); ++at) whole.append(at > 0 ? between : "").append(parts[at]);
    return whole;
}

std::string quote(std::string_view name) {
    std::string shown(name);
    std::replace_if(
        shown.begin(), shown.end(), [](unsigned char letter) { return letter < ' ' || letter == 0x7F; }, '?');
    return "'" + shown + "'";
}

std::string replaced(std::string whole, std::string_view part, const std::string& with) {
    for (size_t at = whole.find(part); at != std::string::npos; at = whole.find(part, at + with.size())) {
        whole.replace(at, part.size(), with);
    }
    return whole;
}

tk_status record_exception() noexcept {
    constexpr std::string_view no_room = "This machine is out of memory. Free some, or build for smaller shapes.";
    try {
        throw;
    } catch (const Error& error) {
        return keep(error.status(), error.what());
    } catch (const std::bad_alloc&) {
        return keep(TK_ERROR_MEMORY, no_room);
    } catch (const std::length_error&) {
        return keep(TK_ERROR_MEMORY, no_room);
    } catch (const std::exception& error) {
        return keep(TK_ERROR_INTERNAL, error.what());
    } catch (...) {
        return keep(TK_ERROR_INTERNAL, "A callback threw an exception.");
    }
}

}  // namespace tk

const char* tk_last_error() { return tk::last_error.data(); }

const char* tk_version() { return TK_VERSION; }
