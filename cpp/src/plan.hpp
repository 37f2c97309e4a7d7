// The plan: what the runtime needs of plan.json. docs/engine-format.md describes each field.

#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "archive.hpp"
#include "error.hpp"

namespace tk {

constexpr int64_t format_version = 2;
// The state of random numbers comes before a context's other state.
constexpr size_t random_state_bytes = 16, error_word_bytes = 16;

using Places = std::vector<size_t>;

struct DType {
    const char* name;
    int32_t bytes;
    bool is_integer, is_signed;
};

struct SizeNode {
    enum class Op {
        constant,
        dim,
        value,
        length,
        shared,
        variable,
        add,
        mul,
        div,
        mod,
        min,
        max,
        real,
        fadd,
        fmul,
        fdiv,
        fsqrt,
        single,
        floor
    } op;
    int64_t a, b;
    bool is_operation() const { return op >= Op::add; }
};

struct Port {
    std::string name;
    const DType* dtype;
    Places shape;
    std::vector<std::string> labels;
    bool takes_frames;
};

struct ShapeRange {
    Numbers min, opt, max;
};

struct Region {
    enum class Space { input, output, arena, weights, state, errors } space;
    size_t offset, bytes;
};

struct StateTensor {
    size_t offset, bytes;
    // Whether a reset fills it with zeros.
    bool cleared;
};

// The size of the axis that grows, in some tensors of the state. It is 0 after a reset, and then `next`.
struct Length {
    std::string tensor;
    int64_t axis, min, opt, max;
    size_t next;
};

// A dimension of an input that the state has too, so that only a reset lets it change.
struct HeldSize {
    size_t input, axis;
};

struct Entry {
    std::string module, symbol;
    size_t offset, threads, shared_bytes;
    bool most_shared, spreads;
};

struct Argument {
    enum class Type { buffer, null, int32, int64, waits } type;
    size_t value, offset;
};

struct Check {
    size_t left, right;
    bool wants_equal;
    std::string message, advice;
};

struct Launch {
    size_t entry, grid, kernel;
    std::vector<Argument> arguments;
    bool overlap;
};

struct Read {
    size_t region;
    Places variables;
    Numbers least, most;
    std::string message;
};

struct Assign {
    Places variables, values;
};

struct Jump {
    size_t to, unless;
};

struct Operand {
    size_t region;
    const DType* dtype;
    Places shape;
};

// From which a creator in TensorRT's API makes a plugin again, and how to call that.
struct Recipe {
    struct Field {
        std::string name, type, data;
    };

    std::string name, version, name_space;
    // Version 2 has a state, and version 3 fields.
    std::string state;
    std::optional<std::vector<Field>> fields;
    int64_t tactic = 0;
    // For each output: the axes whose sizes the plugin finds, and the input that it changes in place, or -1.
    std::vector<std::vector<size_t>> open_axes;
    Numbers aliases;
};

struct Plugin {
    std::string name, layer;
    std::optional<Recipe> recipe;
    std::vector<Operand> inputs, outputs;
};

using Step = std::variant<Launch, Check, Read, Assign, Jump, Plugin>;

struct Target {
    bool is_gpu;
    std::string name;
    std::vector<std::string> features;
    int64_t driver_version;
};

struct Program {
    Target target;
    std::vector<ShapeRange> profile, value_profile;
    // Inputs first, as the regions are.
    std::vector<Port> ports;
    size_t input_count;
    std::vector<SizeNode> sizes;
    std::vector<Region> regions;
    std::vector<Entry> entries;
    std::vector<Step> steps;
    std::vector<std::string> kernel_names, kernel_tactics;
    size_t arena_bytes;
    // For each error word, what it means that a kernel has set it.
    std::vector<std::string> errors;
    std::vector<StateTensor> state;
    std::vector<Length> lengths;
    std::vector<HeldSize> held;
    size_t state_bytes;
};

// One for each profile.
using Programs = std::vector<Program>;

using Metadata = std::map<std::string, std::string, std::less<>>;

struct Plan {
    std::string model;
    std::vector<std::string> build_flags;
    Metadata metadata;
    // The programs of each target, the most preferred first.
    std::vector<Programs> targets;
};

// Values by their paths; a list or an object has its length.
using Notes = std::map<std::vector<std::string>, std::string>;

// These throw Damage.
Plan decode_plan(std::string_view json, const std::string& subject);
Notes decode_notes(std::string_view json);
void validate(const Plan& plan, const Members& members, size_t weights_bytes);

}  // namespace tk
