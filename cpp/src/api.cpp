// The functions of tensorkiln.h. No exception leaves them.

#include "handles.hpp"

using namespace tk;

namespace {

constexpr int32_t most_threads = 4096, most_dimensions = 64;

tk_numbers view_of(const Numbers& numbers) { return {static_cast<int32_t>(numbers.size()), numbers.data()}; }

tk_range view_of(const ShapeRange& range) { return {view_of(range.min), view_of(range.opt), view_of(range.max)}; }

Opening opening_for(const char* device, int32_t threads) {
    if (threads < 0 || threads > most_threads) {
        fail(TK_ERROR_INPUT, "The number of threads must be up to ", most_threads, ", or 0 for every core; not ",
             threads, ".");
    }
    Opening opening;
    opening.threads = threads;
    if (device != nullptr && *device != '\0') opening.device = device;
    return opening;
}

}  // namespace

tk_status tk_engine_load(const char* path, const char* device, int32_t threads, tk_engine** engine) {
    return create(engine, [&] {
        Opening opening = opening_for(device, threads);
        opening.path = &required(path, "the path");
        auto made = std::make_shared<Engine>(read_engine_file(path), quote(path), opening, std::nullopt);
        made->load();
        return std::make_unique<tk_engine>(tk_engine{made});
    });
}

tk_status tk_engine_load_bytes(const void* bytes, size_t size, const char* device, int32_t threads,
                               tk_engine** engine) {
    return create(engine, [&] {
        std::unique_ptr<tk_engine> made = open_bytes(bytes, size, opening_for(device, threads), std::nullopt);
        made->shared->load();
        return made;
    });
}

void tk_engine_free(tk_engine* engine) { delete engine; }

const char* tk_engine_target(const tk_engine* engine) {
    return engine == nullptr ? "" : engine->shared->programs()[0].target.name.c_str();
}

const char* tk_engine_metadata(const tk_engine* engine, const char* key) {
    if (engine == nullptr || key == nullptr) return nullptr;
    const auto& metadata = engine->shared->metadata();
    const auto found = metadata.find(key);
    return found == metadata.end() ? nullptr : found->second.c_str();
}

int32_t tk_engine_tensor_count(const tk_engine* engine) {
    return engine == nullptr ? 0 : static_cast<int32_t>(engine->shared->ports().size());
}

tk_status tk_engine_tensor(const tk_engine* engine, int32_t index, tk_tensor* tensor) {
    return guarded([&] {
        const Engine& own = engine_of(engine);
        const size_t place = own.port(index);
        const Port& port = own.ports()[place];
        const int32_t is_input = place < own.programs()[0].input_count ? 1 : 0;
        required(tensor, "the result") = {port.name.c_str(), port.dtype->name, view_of(own.fixed_shape(place)),
                                          port.dtype->bytes, is_input,         own.holds_sizes(place) ? 1 : 0};
    });
}

tk_status tk_engine_find(const tk_engine* engine, const char* name, int32_t* index) {
    return guarded([&] {
        required(index, "the result") = -1;
        required(name, "the name");
        const std::vector<Port>& ports = engine_of(engine).ports();
        const auto found =
            std::find_if(ports.begin(), ports.end(), [&](const Port& port) { return port.name == name; });
        if (found == ports.end()) {
            std::vector<std::string> names(ports.size());
            std::transform(ports.begin(), ports.end(), names.begin(),
                           [](const Port& port) { return quote(port.name); });
            fail(TK_ERROR_INPUT, "The engine has no tensor named ", quote(name), ". It has ", joined(names), ".");
        }
        *index = static_cast<int32_t>(found - ports.begin());
    });
}

int32_t tk_engine_profile_count(const tk_engine* engine) {
    return engine == nullptr ? 0 : static_cast<int32_t>(engine->shared->programs().size());
}

tk_status tk_engine_range(const tk_engine* engine, int32_t profile, int32_t input, tk_range* shapes,
                          tk_range* elements) {
    return guarded([&] {
        const Program& program = engine_of(engine).program(profile);
        const size_t place = engine_of(engine).input(input);
        if (shapes != nullptr) *shapes = view_of(program.profile[place]);
        if (elements != nullptr) *elements = view_of(program.value_profile[place]);
    });
}

tk_status tk_context_create(const tk_engine* engine, tk_context** context) {
    return create(context, [&] { return std::make_unique<tk_context>(required(engine, "the engine").shared, true); });
}

void tk_context_free(tk_context* context) { delete context; }

tk_status tk_context_set_profile(tk_context* context, int32_t profile) {
    return guarded([&] { context_of(context).set_profile(profile); });
}

tk_status tk_context_set_shape(tk_context* context, int32_t input, int32_t rank, const int64_t* shape) {
    return guarded([&] {
        if (rank < 0 || rank > most_dimensions) fail(TK_ERROR_SHAPE, "A shape can't have ", rank, " dimensions.");
        if (rank > 0) required(shape, "the shape");
        Context& own = context_of(context);
        own.set_shape(own.engine().input(input), Numbers(shape, shape + rank));
    });
}

tk_status tk_context_set_address(tk_context* context, int32_t index, const void* address) {
    return guarded([&] {
        Context& own = context_of(context);
        own.set_address(own.engine().port(index), static_cast<char*>(const_cast<void*>(address)));
    });
}

tk_status tk_context_shape(tk_context* context, int32_t index, tk_numbers* shape, size_t* bytes) {
    return guarded([&] {
        Context& own = context_of(context);
        const auto found = own.shape_and_bytes(own.engine().port(index));
        if (shape != nullptr) *shape = view_of(found.first);
        if (bytes != nullptr) *bytes = found.second;
    });
}

tk_status tk_context_run(tk_context* context) {
    return guarded([&] { context_of(context).run_from_host(); });
}

tk_status tk_context_enqueue(tk_context* context, void* stream) {
    return guarded([&] { context_of(context).enqueue(stream); });
}

tk_status tk_context_reset(tk_context* context) {
    return guarded([&] { context_of(context).reset(); });
}

tk_status tk_context_wait(tk_context* context) {
    return guarded([&] { context_of(context).wait(); });
}
