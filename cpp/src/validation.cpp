// Checking that every reference in a plan points at something, before the runtime follows any.

#include <algorithm>

#include "bytes.hpp"
#include "sizes.hpp"

namespace tk {
namespace {

using Space = Region::Space;

constexpr const char* mismatch = "its profile does not match its inputs";

void require_in(size_t place, size_t count, const char* what) {
    if (place >= count) throw Damage(text("it refers to ", what, " that does not exist"));
}

void require_sizes(const Program& program, const Places& places) {
    for (const size_t place : places) require_in(place, program.sizes.size(), "a size");
}

void validate_range(const ShapeRange& range) {
    require(range.min.size() == range.max.size() && range.opt.size() == range.max.size(), mismatch);
    for (size_t at = 0; at < range.max.size(); ++at) {
        require(range.min[at] <= range.opt[at] && range.opt[at] <= range.max[at], "its profile is out of order");
    }
}

void validate_profile(const Program& program) {
    require(program.profile.size() == program.input_count, mismatch);
    require(program.value_profile.size() == program.input_count, mismatch);
    for (size_t input = 0; input < program.input_count; ++input) {
        const ShapeRange &shapes = program.profile[input], &elements = program.value_profile[input];
        validate_range(shapes);
        validate_range(elements);
        require(shapes.max.size() == program.ports[input].shape.size(), mismatch);
        for (const int64_t least : shapes.min) require(least >= 0, "its profile is out of order");
        const DType& dtype = *program.ports[input].dtype;
        const bool is_whole = dtype.is_integer || std::string_view(dtype.name) == "bool";
        require(elements.max.empty() || (is_whole && shapes.min == shapes.max &&
                                         volume(shapes.max) == static_cast<int64_t>(elements.max.size())),
                mismatch);
    }
}

void validate_sizes(const Program& program) {
    for (size_t place = 0; place < program.sizes.size(); ++place) {
        const SizeNode& node = program.sizes[place];
        if (node.is_operation()) {
            require_in(node.a, place, "a size");
            require_in(node.b, place, "a size");
        } else if (node.op == SizeNode::Op::dim || node.op == SizeNode::Op::value) {
            require_in(node.a, program.input_count, "an input");
            const auto& ranges = node.op == SizeNode::Op::dim ? program.profile : program.value_profile;
            require_in(node.b, ranges[node.a].max.size(), "a dimension");
        } else if (node.op == SizeNode::Op::length) {
            require_in(node.a, program.lengths.size(), "a length");
        }
    }
    for (const Port& port : program.ports) {
        require_sizes(program, port.shape);
        require(port.labels.size() == port.shape.size(), "a tensor's labels don't match its shape");
    }
}

void validate_state(const Program& program, const Program& first) {
    require(program.state_bytes == first.state_bytes && program.lengths.size() == first.lengths.size(),
            "its profiles differ in their state");
    for (const Length& length : program.lengths) {
        require_sizes(program, {length.next});
        require(0 <= length.min && length.min <= length.opt && length.opt <= length.max, "its profile is out of order");
    }
    for (const auto& [input, axis] : program.held) {
        require_in(input, program.input_count, "an input");
        require_in(axis, program.ports[input].shape.size(), "a dimension");
    }
}

void validate_memory(const Program& program, const Members& members, size_t weights_bytes) {
    constexpr const char* no_ports = "its buffers don't match its inputs and outputs";
    require(program.regions.size() >= program.ports.size(), no_ports);
    for (size_t place = 0; place < program.regions.size(); ++place) {
        const Region& region = program.regions[place];
        if (place < program.ports.size()) {
            const bool is_input = place < program.input_count;
            require(region.space == (is_input ? Space::input : Space::output), no_ports);
            require(region.offset == (is_input ? place : place - program.input_count), no_ports);
            continue;
        }
        require(region.space != Space::input && region.space != Space::output, no_ports);
        size_t limit = region.space == Space::arena ? program.arena_bytes : program.state_bytes;
        if (region.space == Space::weights) limit = weights_bytes;
        const size_t alignment = region.space == Space::arena ? pointer_alignment : buffer_alignment;
        const bool is_word = region.space == Space::errors;
        if (is_word) limit = error_word_bytes * program.errors.size();
        require(region.offset + std::max<size_t>(region.bytes, is_word ? 1 : 0) <= limit &&
                    region.offset % (is_word ? error_word_bytes : alignment) == 0,
                "a buffer is outside its memory");
    }
    for (const Entry& entry : program.entries) {
        require(members.count(entry.module) > 0, "a kernel's code is missing");
        require_in(entry.offset, members.at(entry.module).size(), "code");
        require(entry.threads > 0 && std::max(entry.threads, entry.shared_bytes) <= INT32_MAX,
                "a kernel has impossible resources");
    }
}

struct StepValidator {
    const Program& program;

    void operator()(const Check& check) const { require_sizes(program, {check.left, check.right}); }

    void operator()(const Jump& jump) const {
        require_in(jump.to, program.steps.size() + 1, "a step");
        require_sizes(program, {jump.unless});
    }

    void operator()(const Assign& assign) const {
        require_variables(assign.variables, assign.values.size());
        require_sizes(program, assign.values);
    }

    void operator()(const Read& read) const {
        require_variables(read.variables, read.least.size());
        require_variables(read.variables, read.most.size());
        require_in(read.region, program.regions.size(), "a buffer");
        require(program.regions[read.region].bytes >= 8 * read.variables.size(), "it reads past a buffer's end");
    }

    void operator()(const Plugin& plugin) const {
        require(!plugin.recipe || !plugin.outputs.empty(), "a plugin has no workspace");
        for (const auto* operands : {&plugin.inputs, &plugin.outputs}) {
            for (const Operand& operand : *operands) {
                require_in(operand.region, program.regions.size(), "a buffer");
                require_sizes(program, operand.shape);
            }
        }
        if (!plugin.recipe) return;
        const Recipe& recipe = *plugin.recipe;
        require(std::max(recipe.open_axes.size(), recipe.aliases.size()) < plugin.outputs.size(),
                "a plugin has too few outputs");
        for (size_t at = 0; at < recipe.open_axes.size(); ++at) {
            for (const size_t axis : recipe.open_axes[at]) require_in(axis, plugin.outputs[at].shape.size(), "an axis");
        }
        for (size_t at = 0; at < recipe.aliases.size(); ++at) {
            if (recipe.aliases[at] < 0) continue;
            require_in(recipe.aliases[at], plugin.inputs.size(), "an aliased input");
            const Operand &input = plugin.inputs[recipe.aliases[at]], &output = plugin.outputs[at];
            require(input.shape == output.shape && input.dtype == output.dtype,
                    "an aliased output is unlike its input");
        }
    }

    void operator()(const Launch& launch) const {
        require_in(launch.entry, program.entries.size(), "an entry");
        require_in(launch.kernel, program.kernel_names.size(), "a kernel");
        require_in(launch.grid, program.sizes.size(), "a size");
        for (const auto& [type, value, offset] : launch.arguments) {
            if (type == Argument::Type::buffer) {
                require_in(value, program.regions.size(), "a buffer");
                require(offset <= program.regions[value].bytes && offset % 16 == 0, "a pointer is outside its buffer");
            } else if (type != Argument::Type::null) {
                require_in(value, program.sizes.size(), "a size");
            }
        }
    }

    void require_variables(const Places& variables, size_t count) const {
        require_sizes(program, variables);
        require(count == variables.size(), "it sets what is not a variable");
        for (const size_t place : variables) {
            require(program.sizes[place].op == SizeNode::Op::variable, "it sets what is not a variable");
        }
    }
};

void require_same_interface(const Program& one, const Program& other) {
    constexpr const char* differ = "its programs differ in their inputs or outputs";
    require(one.input_count == other.input_count && one.ports.size() == other.ports.size(), differ);
    for (size_t at = 0; at < one.ports.size(); ++at) {
        const Port &own = one.ports[at], &theirs = other.ports[at];
        require(own.name == theirs.name && own.dtype == theirs.dtype && own.shape.size() == theirs.shape.size(),
                differ);
        require(at >= one.input_count || one.value_profile[at].max.size() == other.value_profile[at].max.size(),
                differ);
    }
}

}  // namespace

void validate(const Plan& plan, const Members& members, size_t weights_bytes) try {
    require(!plan.targets.empty(), "it has no program");
    for (const Programs& programs : plan.targets) {
        require(programs.size() == plan.targets[0].size(), "its targets differ in their profiles");
        for (const Program& program : programs) {
            validate_profile(program);
            validate_sizes(program);
            validate_state(program, programs[0]);
            validate_memory(program, members, weights_bytes);
            for (const Step& step : program.steps) std::visit(StepValidator{program}, step);
            require_same_interface(program, plan.targets[0][0]);
        }
    }
} catch (const Error&) {
    throw Damage("a size does not fit in 64 bits");
}

}  // namespace tk
