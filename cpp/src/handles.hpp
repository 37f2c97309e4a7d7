// What the C API's opaque types are.

#pragma once

#include "context.hpp"

struct tk_engine {
    std::shared_ptr<tk::Engine> shared;
};

struct tk_context : tk::Context {
    using Context::Context;
};

namespace tk {

inline Engine& engine_of(const tk_engine* engine) { return *required(engine, "the engine").shared; }

inline Context& context_of(tk_context* context) { return required(context, "the context"); }

// The result is null unless it succeeds.
template <class Result, class Make>
tk_status create(Result** result, const Make& make) noexcept {
    return guarded([&] {
        required(result, "the result") = nullptr;
        *result = make().release();
    });
}

inline std::unique_ptr<tk_engine> open_bytes(const void* bytes, size_t size, Opening opening,
                                             const std::optional<tk_trt_plugins>& host) {
    if (size > 0) required(static_cast<const char*>(bytes), "the engine's bytes");
    Bytes file(std::string_view(static_cast<const char*>(bytes), size));
    return std::make_unique<tk_engine>(
        tk_engine{std::make_shared<Engine>(std::move(file), "The serialized engine", std::move(opening), host)});
}

}  // namespace tk
