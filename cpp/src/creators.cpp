// The process's plugin creators. To the library they are only addresses.

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "engine.hpp"
#include "system.hpp"
#include "tensorkiln/support.h"

namespace {

using Key = std::array<std::string, 3>;

struct Creator {
    Key key;
    void* address;
    int32_t trt_major;
};

struct Registry {
    std::mutex mutex;
    std::vector<Creator> creators;
    std::map<const void*, tk_trt_host> hosts;
};

// It is never destroyed, as other modules' static objects use it until their own end.
Registry& registry() {
    static auto* const only = new Registry;
    return *only;
}

template <class Work>
void with_creators(const Work& work) noexcept {
    tk::guarded([&] {
        const std::lock_guard lock(registry().mutex);
        work(registry().creators);
    });
}

Key key_of(const char* name, const char* version, const char* name_space) {
    auto own = [](const char* given) { return given == nullptr ? "" : given; };
    return {own(name), own(version), own(name_space)};
}

// The first function is TensorRT 10's, and the second 8.6's.
std::vector<void*> exported_creators(void* library) {
    for (const char* name : {"getCreators", "getPluginCreators"}) {
        if (void* symbol = tk::system::find_symbol(library, name)) {
            int32_t count = 0;
            void* const* creators = reinterpret_cast<void* const* (*)(int32_t&)>(symbol)(count);
            if (creators != nullptr) return {creators, creators + count};
        }
    }
    return {};
}

void require_our_headers(const std::string& path, std::string_view contents) {
    if (contents.find("nvinfer") == std::string_view::npos || contents.find("tk_trt_") != std::string_view::npos)
        return;
    tk::fail(
        TK_ERROR_PLUGIN, tk::quote(path),
        " was built for NVIDIA's own runtime. Recompile it against tensorkiln's headers, and link it to tensorkiln.");
}

}  // namespace

int32_t tk_trt_add_creator(void* creator, const char* name, const char* version, const char* name_space,
                           int32_t trt_major) {
    int32_t is_added = 0;
    with_creators([&](auto& creators) {
        const Key key = key_of(name, version, name_space);
        if (std::any_of(creators.begin(), creators.end(), [&](const auto& own) { return own.key == key; })) return;
        creators.push_back({key, creator, trt_major});
        is_added = 1;
    });
    return is_added;
}

int32_t tk_trt_remove_creator(const void* creator) {
    int32_t is_removed = 0;
    with_creators([&](auto& creators) {
        const auto end =
            std::remove_if(creators.begin(), creators.end(), [&](const auto& own) { return own.address == creator; });
        is_removed = end == creators.end() ? 0 : 1;
        creators.erase(end, creators.end());
    });
    return is_removed;
}

void* tk_trt_find_creator(const char* name, const char* version, const char* name_space) {
    void* found = nullptr;
    with_creators([&](const auto& creators) {
        const Key wanted = key_of(name, version, name_space);
        for (const Creator& own : creators) found = own.key == wanted ? own.address : found;
    });
    return found;
}

int32_t tk_trt_creators(void** creators, int32_t room) {
    int32_t count = 0;
    with_creators([&](const auto& known) {
        for (const auto& own : known) {
            if (count < room) creators[count] = own.address;
            ++count;
        }
    });
    return count;
}

const char* tk_trt_odd_creator(int32_t trt_major) {
    thread_local std::array<char, 256> name;
    name[0] = '\0';
    with_creators([&](const auto& creators) {
        for (const Creator& own : creators) {
            if (own.trt_major != trt_major) name[own.key[0].copy(name.data(), name.size() - 1)] = '\0';
        }
    });
    return name.data();
}

void tk_trt_set_host(const void* creator, const tk_trt_host* host) {
    with_creators([&](const auto&) {
        registry().hosts.erase(creator);
        if (host != nullptr) registry().hosts.emplace(creator, *host);
    });
}

const tk_trt_host* tk_trt_find_host(const void* creator) {
    const tk_trt_host* host = nullptr;
    with_creators([&](const auto&) {
        if (const auto found = registry().hosts.find(creator); found != registry().hosts.end()) host = &found->second;
    });
    return host;
}

tk_status tk_trt_add_library(const char* path, void** library) {
    return tk::guarded([&] {
        std::string name = &tk::required(path, "the path");
        // A name that is no file here is left to the system's search.
        if (const std::optional<tk::Bytes> contents = tk::read_file(name)) {
            require_our_headers(name, contents->view());
            name = tk::system::full_path(name);
        }
        *library = tk::system::open_library(name);
        for (void* creator : exported_creators(*library)) {
            if (const tk_trt_host* host = tk_trt_find_host(creator)) host->enrol(creator);
        }
    });
}

void tk_trt_remove_library(void* library) {
    tk::guarded([&] {
        for (const void* creator : exported_creators(&tk::required(static_cast<char*>(library), "the library")))
            tk_trt_remove_creator(creator);
    });
}
