#include "plugins.hpp"

#include "sizes.hpp"

namespace tk {

Callee::Callee(const Plugin& step, const std::optional<tk_trt_plugins>& host) : step_(&step) {
    if (!step.recipe || !host) {
        fail(TK_ERROR_PLUGIN, "Layer ", quote(step.layer), " of this engine needs the plugin ", quote(step.name),
             step.recipe ? ". Register a C++ creator for it, and load the engine through NvInferRuntime.h."
                         : ", which is Python's. Run the engine from Python, or make the operator a formula.");
    }
    host_ = *host;
    const Recipe& kept = *step.recipe;
    std::vector<tk_trt_field> fields;
    for (size_t at = 0; kept.fields && at < kept.fields->size(); ++at) {
        const Recipe::Field& field = (*kept.fields)[at];
        fields.push_back({field.name.c_str(), field.type.c_str(), field.data.data(), field.data.size()});
    }
    const tk_trt_recipe recipe{step.layer.c_str(),
                               kept.name.c_str(),
                               kept.version.c_str(),
                               kept.name_space.c_str(),
                               kept.state.data(),
                               kept.state.size(),
                               fields.data(),
                               kept.fields ? static_cast<int32_t>(fields.size()) : -1,
                               static_cast<int32_t>(kept.tactic)};
    void* made = nullptr;
    check(host_.load(&recipe, &made));
    plugin_.reset(made, host_.release);
}

Callee Callee::copy() const {
    void* made = nullptr;
    Callee other = *this;
    check(host_.copy(plugin_.get(), &made));
    other.plugin_.reset(made, host_.release);
    return other;
}

void Callee::call(const std::vector<char*>& addresses, const Numbers& sizes, Device& device, Stream stream) const {
    // The last output is the workspace.
    const size_t inputs = step_->inputs.size(), count = addresses.size() - 1;
    Shapes shapes(count);
    std::vector<tk_trt_operand> operands(count);
    for (size_t at = 0; at < count; ++at) {
        const Operand& operand = at < inputs ? step_->inputs[at] : step_->outputs[at - inputs];
        shapes[at] = picked(sizes, operand.shape);
        operands[at] = {
            addresses[at], operand.dtype->name, {static_cast<int32_t>(shapes[at].size()), shapes[at].data()}};
    }
    const Recipe& recipe = *step_->recipe;
    for (size_t at = 0; at < recipe.aliases.size(); ++at) {
        if (recipe.aliases[at] < 0) continue;
        tk_trt_operand &input = operands[recipe.aliases[at]], &output = operands[inputs + at];
        size_t bytes = step_->outputs[at].dtype->bytes;
        for (const int64_t size : shapes[inputs + at]) bytes *= size;
        device.copy(output.address, input.address, bytes, stream);
        input.address = output.address;
    }
    for (size_t at = 0; at < recipe.open_axes.size(); ++at) {
        for (const size_t axis : recipe.open_axes[at]) shapes[inputs + at][axis] = -1;
    }
    check(host_.run(plugin_.get(), operands.data(), static_cast<int32_t>(inputs), static_cast<int32_t>(count - inputs),
                    addresses.back(), stream));
}

void Callee::check(const char* problem) const {
    if (problem != nullptr) fail(TK_ERROR_PLUGIN, "At layer ", quote(step_->layer), ", ", problem, ".");
}

}  // namespace tk
