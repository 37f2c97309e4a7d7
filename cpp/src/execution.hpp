// Following a program's steps for given input shapes.
//
// The host takes the checks, assignments and jumps itself, as far ahead as it can, and collects the launches that it
// passes into a segment, which the device runs with no more help. Only reading a size or calling a plugin ends one.
//
// As state grows, a segment is resized: the few arguments and grids that follow from the length are changed where they
// are, so a GPU goes on replaying one CUDA graph with those nodes patched.

#pragma once

#include "engine.hpp"
#include "recent.hpp"

namespace tk {

// A context's own working memory.
struct Workspace {
    Memory arena, state;
    // For each profile, the words that its kernels set when data fail a check; null if they check nothing.
    std::vector<Memory> errors;
    Callees callees;
};

class Execution {
public:
    // The shapes and lengths must be in the profile's range.
    Execution(const Loaded& loaded, const Workspace& workspace, size_t profile, const RunSizes& given);

    // Takes other sizes in that range, if they have the same launches. A refusal changes nothing.
    bool resize(const RunSizes& given);

    const Program& program() const { return program_; }

    // With -1 for a size that only a run finds.
    Numbers planned_shape(size_t port) const;
    // As the last run found it.
    Numbers found_shape(size_t port) const { return picked(last_->sizes, program_.ports[port].shape); }
    bool grows_with_state(size_t port) const;
    // Of the state, after the last run.
    Numbers last_lengths() const;

    // `ports` are the tensors' addresses. If `times_ms` is given, kernels run apart, and each adds to its place there.
    void run(const std::vector<char*>& ports, Stream stream, std::vector<float>* times_ms);

private:
    struct Segment {
        struct Use {
            size_t port, launch, place;
        };

        std::unique_ptr<LaunchList> launch_list;
        std::vector<const Launch*> launches;
        std::vector<const Check*> checks;
        // The sizes that decided, by being positive or not, which launches it has.
        Places turns;
        // As they are at its end, which is the first step that it has not taken.
        Numbers sizes;
        size_t end = 0;
        // The arguments that point at ports, and the addresses that they have now.
        std::vector<Use> uses;
        std::vector<char*> ports;
    };

    static constexpr size_t most_segments = 128;

    std::shared_ptr<Segment> make_segment(size_t place, Numbers sizes) const;
    Dispatch dispatch_of(const Launch& launch, Segment& segment) const;
    std::shared_ptr<Segment> after(const Segment& segment, const std::vector<char*>& ports, Stream stream);
    char* address(size_t region, const std::vector<char*>& ports) const;

    const Loaded& loaded_;
    const Workspace& workspace_;
    char* errors_;
    const Program& program_;
    const SizeTable& table_;
    const std::vector<Function>& functions_;
    Shapes shapes_;
    std::shared_ptr<Segment> first_, last_;
    // By where they start, after the values of the variables.
    Recent<Numbers, Segment, most_segments> later_;
};

}  // namespace tk
