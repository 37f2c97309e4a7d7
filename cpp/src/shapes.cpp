#include "shapes.hpp"

#include <cmath>

namespace tk {
namespace {

std::string range_text(int64_t least, int64_t most) {
    return least == most ? text("only ", least) : text(least, " to ", most);
}

double log_volume(const Numbers& shape) { return std::log1p(static_cast<double>(volume(shape))); }

[[noreturn]] void refuse(const Program& program, const Shapes& shapes, const std::string& complaint) {
    std::vector<std::string> given;
    for (size_t input = 0; input < shapes.size(); ++input) {
        given.push_back(text(quote(program.ports[input].name), " ", shapes[input]));
    }
    fail(TK_ERROR_SHAPE, "The model can't take ", joined(given), ": ", complaint);
}

}  // namespace

std::string objection(const Program& program, size_t input, const Numbers& shape) {
    const Port& port = program.ports[input];
    const ShapeRange& range = program.profile[input];
    if (shape.size() != range.min.size()) {
        fail(TK_ERROR_SHAPE, "Input ", quote(port.name), " has shape ", shape, ", but this engine takes ",
             range.min.size(), " dimensions there: [", joined(port.labels), "]. Reshape the input.");
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] < range.min[axis] || shape[axis] > range.max[axis]) {
            return text("Input ", quote(port.name), " has size ", shape[axis], " on axis ", axis, " of ", shape,
                        ", but this engine accepts ", range_text(range.min[axis], range.max[axis]));
        }
    }
    return {};
}

std::string length_objection(const Program& program, const Numbers& lengths) {
    for (size_t at = 0; at < lengths.size(); ++at) {
        if (const Length& own = program.lengths[at]; lengths[at] < own.min || lengths[at] > own.max) {
            return text("The state ", quote(own.tensor), " has size ", lengths[at], " on axis ", own.axis,
                        ", but this engine accepts ", range_text(own.min, own.max));
        }
    }
    return {};
}

size_t best_program(const Programs& programs, const Shapes& shapes, const Numbers& lengths) {
    std::optional<std::tuple<double, double, size_t>> best;
    std::string problem, listed, flag = "--shape";
    for (size_t number = 0; number < programs.size(); ++number) {
        double distance = 0, lengths_distance = 0;
        problem.clear();
        for (size_t input = 0; input < shapes.size(); ++input) {
            problem = objection(programs[number], input, shapes[input]);
            if (!problem.empty()) {
                flag = programs[number].ports[input].takes_frames ? "--frames" : "--shape";
                break;
            }
            distance += std::abs(log_volume(shapes[input]) - log_volume(programs[number].profile[input].opt));
        }
        if (problem.empty()) problem = length_objection(programs[number], lengths);
        for (size_t at = 0; at < lengths.size(); ++at) {
            lengths_distance +=
                std::abs(static_cast<double>(lengths[at]) - static_cast<double>(programs[number].lengths[at].opt));
        }
        const std::tuple own{distance, lengths_distance, number};
        if (problem.empty() && (!best || own < *best)) best = own;
        listed += text("\n  Profile ", number, ": ", problem, ".");
    }
    if (best) return std::get<size_t>(*best);
    if (programs.size() == 1) {
        fail(TK_ERROR_SHAPE, problem, ". Resize the input or, if the model allows, rebuild with a wider ", flag, ".");
    }
    fail(TK_ERROR_SHAPE, "No profile takes these inputs. Resize them, or rebuild with a wider ", flag, ".", listed);
}

void check_contents(const Program& program, const Shapes& contents) {
    for (size_t input = 0; input < contents.size(); ++input) {
        const ShapeRange& range = program.value_profile[input];
        for (size_t at = 0; at < contents[input].size(); ++at) {
            if (const int64_t number = contents[input][at]; number < range.min[at] || number > range.max[at]) {
                fail(TK_ERROR_SHAPE, "Input ", quote(program.ports[input].name), " holds ", number,
                     ", but this engine accepts ", range_text(range.min[at], range.max[at]),
                     " there. Change it, or rebuild with a wider --bound.");
            }
        }
    }
}

void enforce(const Check& check, const Numbers& sizes, const Program& program, const Shapes& shapes) {
    const int64_t left = sizes[check.left], right = sizes[check.right];
    if (check.wants_equal ? left != right : left < right) {
        const std::string complaint = replaced(replaced(check.message, "{left}", text(left)), "{right}", text(right));
        const char* resize = "Pad or resize the input to a shape that it can.";
        refuse(program, shapes, complaint + ". " + (check.advice.empty() ? resize : check.advice));
    }
}

void check_read(const Read& read, const Numbers& found, const Program& program, const Shapes& shapes) {
    for (size_t at = 0; at < found.size(); ++at) {
        if (found[at] < read.least[at] || found[at] > read.most[at]) {
            const std::string range = range_text(read.least[at], read.most[at]);
            refuse(program, shapes, replaced(replaced(read.message, "{found}", text(found[at])), "{range}", range));
        }
    }
}

}  // namespace tk
