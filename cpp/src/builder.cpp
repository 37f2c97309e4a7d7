// Starting the Python process that builds engines, and carrying bytes to and from it.

#include <chrono>
#include <system_error>

#include "handles.hpp"
#include "system.hpp"

using namespace tk;

struct tk_trt_builder {
    std::string name;
    std::unique_ptr<system::Child> child;

    [[noreturn]] void report_end() const {
        fail(TK_ERROR_BUILDER, "The builder, ", name, ", has ended ", child->finish(), ". What it printed says why; ",
             "if it was killed, the machine may be out of memory. Create a new builder to go on.");
    }
};

namespace {

constexpr std::string_view greeting = "tensorkiln bridge ";
constexpr const char* advice =
    " Building needs the Python package tensorkiln " TK_VERSION
    ": put its `tensorkiln` command on PATH, or set TENSORKILN_PYTHON to a Python that has it.";
// Enough for a first start from a slow disk.
constexpr std::chrono::seconds patience(60);
constexpr size_t longest_line = 256;

// Whatever Python's start-up files print comes before the greeting.
std::string await_version(const tk_trt_builder& builder) {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point end = Clock::now() + patience;
    std::string line;
    while (true) {
        const auto left_ms = std::chrono::duration_cast<std::chrono::milliseconds>(end - Clock::now()).count();
        if (left_ms <= 0 || !builder.child->is_ready(static_cast<int>(left_ms))) {
            fail(TK_ERROR_BUILDER, builder.name, " did not answer in ", patience.count(), " seconds.", advice);
        }
        char letter = 0;
        if (builder.child->read(&letter, 1) == 0) {
            fail(TK_ERROR_BUILDER, builder.name, " ended ", builder.child->finish(), " before it answered.", advice);
        }
        if (letter == '\n' && line.rfind(greeting, 0) == 0) return line.substr(greeting.size());
        if (letter == '\n') {
            line.clear();
        } else if (line.size() < longest_line) {
            line += letter;
        }
    }
}

}  // namespace

tk_status tk_trt_builder_start(tk_trt_builder** builder) {
    return create(builder, [] {
        const std::string python = system::environment("TENSORKILN_PYTHON");
        std::vector<std::string> command{"tensorkiln", "bridge"};
        // With -P, a file in the current folder can't stand in for a module.
        if (!python.empty()) command.insert(command.begin(), {python, "-P", "-m"});
        auto made = std::make_unique<tk_trt_builder>();
        made->name = quote(command[0]);
        try {
            made->child = system::start(command);
        } catch (const std::system_error& error) {
            const std::string reason = error.code().message();
            fail(TK_ERROR_BUILDER, "Can't start ", made->name, ": ",
                 reason.substr(0, reason.find_last_not_of(". \r\n") + 1), ".", advice);
        }
        if (const std::string version = await_version(*made); version != TK_VERSION) {
            fail(TK_ERROR_BUILDER, made->name, " has tensorkiln ", version, ", which is another release.", advice);
        }
        return made;
    });
}

void tk_trt_builder_stop(tk_trt_builder* builder) { delete builder; }

tk_status tk_trt_builder_send(tk_trt_builder* builder, const void* bytes, size_t size) {
    return guarded([&] {
        if (!builder->child->write({static_cast<const char*>(bytes), size})) builder->report_end();
    });
}

tk_status tk_trt_builder_receive(tk_trt_builder* builder, void* bytes, size_t size) {
    return guarded([&] {
        for (size_t done = 0; done < size;) {
            const size_t count = builder->child->read(static_cast<char*>(bytes) + done, size - done);
            if (count == 0) builder->report_end();
            done += count;
        }
    });
}
