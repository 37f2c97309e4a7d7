// Plugin steps, which the program that loads the engine carries out.

#pragma once

#include "device.hpp"
#include "tensorkiln/support.h"

namespace tk {

class Callee {
public:
    // Without a host, or for a plugin that only Python can run, it throws an error that names the plugin.
    Callee(const Plugin& step, const std::optional<tk_trt_plugins>& host);

    // A copy for a new context.
    Callee copy() const;
    // `addresses` are those of the inputs and then the outputs.
    void call(const std::vector<char*>& addresses, const Numbers& sizes, Device& device, Stream stream) const;

private:
    void check(const char* problem) const;

    const Plugin* step_;
    tk_trt_plugins host_{};
    std::shared_ptr<void> plugin_;
};

using Callees = std::map<const Plugin*, Callee>;

}  // namespace tk
