// What lets a Python program use the plugins of a library that it has loaded. It asks the same questions as a builder's
// process does, through a function in place of a pipe. src/tensorkiln/trt/plugins/compiled/libraries.py is the other
// end.

#pragma once

#include "plugin_building.hpp"

namespace tensorkiln {

class PluginHost final : private nvinfer1::ILogger {
public:
    static void answer(const void* bytes, size_t size, void (*reply)(const void*, size_t)) noexcept {
        // It is never destroyed, as Python may hold plugins until the process ends.
        static const auto* const host = new PluginHost();
        Session& session = *host->session_;
        const std::lock_guard<std::recursive_mutex> lock(session.mutex);
        size_t position = sizeof(uint64_t);
        Value message = Value::read(std::string(static_cast<const char*>(bytes), size), position);
        std::vector<Value> said;
        if (message[0].text == "creator") {
            said = listed(session, "return", reinterpret_cast<nvinfer1::IPluginCreatorInterface*>(message[1].integer))
                       .items;
        } else {
            said = session.handle(std::move(message.items));
        }
        const std::string answered = Session::framed(std::move(said));
        reply(answered.data(), answered.size());
    }

    static void enrol(void* address) noexcept {
        auto& creator = *static_cast<nvinfer1::IPluginCreatorInterface*>(address);
        getPluginRegistry()->registerCreator(creator, creator.getPluginNamespace());
    }

private:
    // Python raises or logs what goes wrong.
    void log(Severity, const char*) override {}

    std::shared_ptr<Session> session_ = std::make_shared<Session>(static_cast<nvinfer1::ILogger&>(*this), nullptr);
};

inline tk_trt_host pluginHost() noexcept { return {PluginRunner::callbacks(), PluginHost::answer, PluginHost::enrol}; }

}  // namespace tensorkiln
