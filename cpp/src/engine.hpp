// An engine: its file, and the code and weights on its device, which all contexts share.

#pragma once

#include <atomic>
#include <mutex>

#include "bytes.hpp"
#include "plugins.hpp"
#include "sizes.hpp"
#include "target_selection.hpp"
#include "weights.hpp"

namespace tk {

struct Loaded {
    std::unique_ptr<Device> device;
    const Programs* programs = nullptr;
    // For each profile.
    std::vector<SizeTable> tables;
    std::vector<std::vector<Function>> functions;
    // For each port, the most that any profile needs.
    std::vector<size_t> port_bytes;
    // A stripped engine has none.
    std::optional<Weights> weights;
    Callees callees;
};

// Nothing, with errno set, if it can't be read.
std::optional<Bytes> read_file(const std::string& path);
Bytes read_engine_file(const std::string& path);

class Engine {
public:
    // It reads and checks the file, but takes no device yet.
    Engine(Bytes file, const std::string& subject, Opening opening, const std::optional<tk_trt_plugins>& host);

    const Loaded& load();

    // Those that run here or, until it is loaded, the first target's.
    const Programs& programs() const { return *programs_; }
    // Where there is a choice, it tries to load first, as targets differ in their kernels and working memory.
    const Programs& settled_programs() noexcept;
    const Program& program(int64_t profile) const;
    const std::vector<Port>& ports() const { return plan_.targets[0][0].ports; }
    // These check a number from the caller.
    size_t port(int64_t index) const;
    size_t input(int64_t index) const;
    // With -1 where it varies.
    const Numbers& fixed_shape(size_t port) const { return fixed_shapes_[port]; }
    bool holds_sizes(size_t port) const;

    const Metadata& metadata() const { return plan_.metadata; }
    const Notes& notes() const { return notes_; }
    size_t file_size() const { return file_size_; }
    void write_file(char* bytes);

    uint64_t next_context_number() { return contexts_++; }

private:
    Bytes file_;
    size_t file_size_;
    bool is_stripped_ = false;
    Members members_;
    Plan plan_;
    Notes notes_;
    Shapes fixed_shapes_;
    Opening opening_;
    std::optional<tk_trt_plugins> host_;
    std::mutex loading_;
    std::unique_ptr<Loaded> loaded_;
    std::atomic<const Programs*> programs_{};
    std::atomic<uint64_t> contexts_{};
};

}  // namespace tk
