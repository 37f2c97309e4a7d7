#include "execution.hpp"

#include "shapes.hpp"

namespace tk {
namespace {

// In steps, beyond the program's own number.
constexpr size_t longest_segment = 4096;

int64_t as_argument(const char* address, size_t offset) {
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) + offset);
}

}  // namespace

Execution::Execution(const Loaded& loaded, const Workspace& workspace, size_t profile, const RunSizes& given)
    : loaded_(loaded),
      workspace_(workspace),
      errors_(workspace.errors[profile].get()),
      program_((*loaded.programs)[profile]),
      table_(loaded.tables[profile]),
      functions_(loaded.functions[profile]),
      shapes_(given.shapes) {
    check_contents(program_, given.contents);
    first_ = last_ = make_segment(0, table_.evaluate(given));
}

bool Execution::resize(const RunSizes& given) {
    Segment& segment = *first_;
    if (!table_.variables().empty() || segment.end != program_.steps.size()) return false;
    check_contents(program_, given.contents);
    Numbers sizes = table_.evaluate(given);
    for (const size_t turn : segment.turns) {
        if ((sizes[turn] > 0) != (segment.sizes[turn] > 0)) return false;
    }
    for (const Check* check : segment.checks) enforce(*check, sizes, program_, given.shapes);
    for (size_t step = 0; step < segment.launches.size(); ++step) {
        const Launch& launch = *segment.launches[step];
        if (sizes[launch.grid] != segment.sizes[launch.grid]) segment.launch_list->set_grid(step, sizes[launch.grid]);
        for (size_t place = 0; place < launch.arguments.size(); ++place) {
            const auto& [type, value, offset] = launch.arguments[place];
            if (type != Argument::Type::buffer && type != Argument::Type::null &&
                sizes[value] != segment.sizes[value]) {
                segment.launch_list->set_argument(step, place, sizes[value]);
            }
        }
    }
    segment.sizes = std::move(sizes);
    shapes_ = given.shapes;
    return true;
}

bool Execution::grows_with_state(size_t port) const {
    const Places& shape = program_.ports[port].shape;
    return std::any_of(shape.begin(), shape.end(), [&](size_t size) { return table_.follows_lengths(size); });
}

Numbers Execution::last_lengths() const {
    Numbers lengths;
    for (const Length& length : program_.lengths) lengths.push_back(last_->sizes[length.next]);
    return lengths;
}

Numbers Execution::planned_shape(size_t port) const {
    if (port < shapes_.size()) return shapes_[port];
    const bool is_whole = first_->end == program_.steps.size();
    Numbers shape;
    for (const size_t size : program_.ports[port].shape) {
        shape.push_back(!is_whole && table_.follows_variables(size) ? -1 : first_->sizes[size]);
    }
    return shape;
}

void Execution::run(const std::vector<char*>& ports, Stream stream, std::vector<float>* times_ms) {
    std::shared_ptr<Segment> segment = first_;
    while (true) {
        for (const auto& [port, launch, place] : segment->uses) {
            if (ports[port] == segment->ports[port]) continue;
            const size_t offset = segment->launches[launch]->arguments[place].offset;
            segment->launch_list->set_argument(launch, place, as_argument(ports[port], offset));
        }
        segment->ports = ports;
        if (times_ms == nullptr) {
            segment->launch_list->run(stream);
        } else {
            for (size_t step = 0; step < segment->launches.size(); ++step) {
                (*times_ms)[segment->launches[step]->kernel] += segment->launch_list->time_ms(step, stream);
            }
        }
        if (segment->end == program_.steps.size()) break;
        segment = after(*segment, ports, stream);
    }
    last_ = segment;
}

std::shared_ptr<Execution::Segment> Execution::after(const Segment& segment, const std::vector<char*>& ports,
                                                     Stream stream) {
    const auto* read = std::get_if<Read>(&program_.steps[segment.end]);
    const auto* plugin = std::get_if<Plugin>(&program_.steps[segment.end]);
    const size_t start = segment.end + (read != nullptr || plugin != nullptr ? 1 : 0);
    Numbers sizes = segment.sizes;
    if (read != nullptr) {
        if (loaded_.device->is_capturing(stream)) {
            fail(TK_ERROR_INPUT, "This engine has the host read sizes as it runs, so it can't be captured in a CUDA ",
                 "graph. Enqueue it outside the capture.");
        }
        Numbers found(read->variables.size());
        loaded_.device->read(found.data(), address(read->region, ports), found.size() * sizeof(int64_t), stream);
        check_read(*read, found, program_, shapes_);
        table_.assign(sizes, read->variables, found);
    } else if (plugin != nullptr) {
        std::vector<char*> addresses;
        for (const auto* operands : {&plugin->inputs, &plugin->outputs}) {
            for (const Operand& operand : *operands) addresses.push_back(address(operand.region, ports));
        }
        workspace_.callees.at(plugin).call(addresses, sizes, *loaded_.device, stream);
    }
    Numbers key = picked(sizes, table_.variables());
    key.push_back(static_cast<int64_t>(start));
    return later_.find_or_make(key, [&] { return make_segment(start, std::move(sizes)); });
}

std::shared_ptr<Execution::Segment> Execution::make_segment(size_t place, Numbers sizes) const {
    auto segment = std::make_shared<Segment>();
    segment->sizes = std::move(sizes);
    segment->ports.resize(program_.ports.size());
    Numbers& now = segment->sizes;
    std::vector<Dispatch> dispatches;
    const std::vector<Step>& steps = program_.steps;
    for (size_t taken = 0; taken < steps.size() + longest_segment && place < steps.size(); ++taken) {
        const Step& step = steps[place];
        if (std::holds_alternative<Read>(step) || std::holds_alternative<Plugin>(step)) break;
        ++place;
        if (const auto* check = std::get_if<Check>(&step)) {
            enforce(*check, now, program_, shapes_);
            segment->checks.push_back(check);
        } else if (const auto* assign = std::get_if<Assign>(&step)) {
            table_.assign(now, assign->variables, picked(now, assign->values));
        } else if (const auto* jump = std::get_if<Jump>(&step)) {
            segment->turns.push_back(jump->unless);
            place = now[jump->unless] > 0 ? place : jump->to;
        } else {
            const auto& launch = std::get<Launch>(step);
            segment->turns.push_back(launch.grid);
            if (now[launch.grid] <= 0) continue;
            dispatches.push_back(dispatch_of(launch, *segment));
            segment->launches.push_back(&launch);
        }
    }
    segment->end = place;
    segment->launch_list = loaded_.device->launch_list(std::move(dispatches));
    return segment;
}

Dispatch Execution::dispatch_of(const Launch& launch, Segment& segment) const {
    Numbers values(launch.arguments.size());
    for (size_t place = 0; place < values.size(); ++place) {
        const auto& [type, value, offset] = launch.arguments[place];
        if (type == Argument::Type::buffer) {
            values[place] = as_argument(address(value, segment.ports), offset);
            if (value < segment.ports.size()) segment.uses.push_back({value, segment.launches.size(), place});
        } else if (type != Argument::Type::null) {
            values[place] = segment.sizes[value];
        }
    }
    return {functions_[launch.entry], segment.sizes[launch.grid], std::move(values), launch.overlap};
}

char* Execution::address(size_t region, const std::vector<char*>& ports) const {
    const Region& own = program_.regions[region];
    switch (own.space) {
        case Region::Space::arena: return workspace_.arena.get() + own.offset;
        case Region::Space::state: return workspace_.state.get() + own.offset;
        case Region::Space::errors: return errors_ + own.offset;
        case Region::Space::weights: return loaded_.weights ? loaded_.weights->address(own.offset) : nullptr;
        default: return ports[region];
    }
}

}  // namespace tk
