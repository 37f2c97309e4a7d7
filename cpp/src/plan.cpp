// Decoding JSON, with every field's type checked.

#include "plan.hpp"

#include <algorithm>
#include <array>

#define JSON_NO_IO
#include <nlohmann/json.hpp>

namespace tk {
namespace {

using Json = nlohmann::json;

constexpr size_t deepest_note = 8;
constexpr std::array<DType, 14> dtypes{{
    {"bool", 1, false, false},
    {"int8", 1, true, true},
    {"int16", 2, true, true},
    {"int32", 4, true, true},
    {"int64", 8, true, true},
    {"uint8", 1, true, false},
    {"uint16", 2, true, false},
    {"uint32", 4, true, false},
    {"uint64", 8, true, false},
    {"float8_e4m3fn", 1, false, true},
    {"float16", 2, false, true},
    {"bfloat16", 2, false, true},
    {"float32", 4, false, true},
    {"float64", 8, false, true},
}};

Json parse(std::string_view json) {
    Json parsed = Json::parse(json.begin(), json.end(), nullptr, false);
    require(parsed.is_object(), "a part of it is not a JSON object");
    return parsed;
}

const Json& at(const Json& record, const char* field) {
    const auto found = record.find(field);
    if (found == record.end()) throw Damage(text("the field ", field, " is missing"));
    return *found;
}

int64_t whole(const Json& item) {
    require(item.is_number_integer(), "a field that should be a whole number is not");
    require(!item.is_number_unsigned() || item.get<uint64_t>() <= INT64_MAX, "a number does not fit in 64 bits");
    return item.get<int64_t>();
}

size_t natural(const Json& item) {
    require(whole(item) >= 0, "a place or a size is negative");
    return item.get<size_t>();
}

bool truth(const Json& item) {
    require(item.is_boolean(), "a field that should be true or false is not");
    return item.get<bool>();
}

std::string words(const Json& item) {
    require(item.is_string(), "a field that should be text is not");
    return item.get<std::string>();
}

template <class Item>
std::vector<Item> list(const Json& items, Item (*decode)(const Json&)) {
    require(items.is_array(), "a field that should be a list is not");
    std::vector<Item> decoded;
    decoded.reserve(items.size());
    for (const Json& item : items) decoded.push_back(decode(item));
    return decoded;
}

std::pair<std::string, std::string> metadata_entry(const Json& item) {
    return {words(at(item, "key")), words(at(item, "value"))};
}

template <class Choice>
Choice one_of(const Json& item, std::initializer_list<std::string_view> options) {
    const auto* found = std::find(options.begin(), options.end(), words(item));
    if (found == options.end()) throw Damage(text("it has the unknown word ", quote(words(item))));
    return static_cast<Choice>(found - options.begin());
}

const DType* dtype(const Json& item) {
    const std::string name = words(item);
    for (const DType& known : dtypes) {
        if (name == known.name) return &known;
    }
    throw Damage(text("it has the unknown type ", quote(name)));
}

SizeNode size_node(const Json& item) {
    return {one_of<SizeNode::Op>(at(item, "op"),
                                 {"const", "dim", "value", "length", "shared", "variable", "add", "mul", "div", "mod",
                                  "min", "max", "float", "fadd", "fmul", "fdiv", "fsqrt", "single", "floor"}),
            whole(at(item, "a")), whole(at(item, "b"))};
}

Port port(const Json& item) {
    Port port{};
    port.name = words(at(item, "name"));
    port.dtype = dtype(at(item, "dtype"));
    port.shape = list(at(item, "shape"), natural);
    port.labels = list(at(item, "labels"), words);
    port.takes_frames = item.contains("preprocess") && !at(item, "preprocess").is_null();
    return port;
}

ShapeRange shape_range(const Json& item) {
    ShapeRange range;
    range.min = list(at(item, "min"), whole);
    range.opt = list(at(item, "opt"), whole);
    range.max = list(at(item, "max"), whole);
    return range;
}

Region region(const Json& item) {
    return {one_of<Region::Space>(at(item, "space"), {"input", "output", "arena", "weights", "state", "errors"}),
            natural(at(item, "offset")), natural(at(item, "bytes"))};
}

StateTensor state_tensor(const Json& item) {
    return {natural(at(item, "offset")), natural(at(item, "bytes")), truth(at(item, "cleared"))};
}

Length length(const Json& item) {
    const std::vector<std::string> tensors = list(at(item, "tensors"), words);
    require(!tensors.empty(), "a length is of no tensor");
    Length length{};
    length.tensor = tensors[0];
    length.axis = whole(at(item, "axis"));
    length.min = whole(at(item, "min"));
    length.opt = whole(at(item, "opt"));
    length.max = whole(at(item, "max"));
    length.next = natural(at(item, "next"));
    return length;
}

HeldSize held_size(const Json& item) { return {natural(at(item, "input")), natural(at(item, "axis"))}; }

Step check(const Json& item) {
    Check check{};
    check.left = natural(at(item, "left"));
    check.right = natural(at(item, "right"));
    check.wants_equal = one_of<bool>(at(item, "relation"), {">=", "=="});
    check.message = words(at(item, "message"));
    if (item.contains("advice")) check.advice = words(at(item, "advice"));
    return check;
}

Entry entry(const Json& item) {
    Entry entry{};
    entry.module = "kernels/" + words(at(item, "module"));
    entry.symbol = words(at(item, "symbol"));
    entry.offset = natural(at(item, "offset"));
    entry.threads = natural(at(item, "threads"));
    entry.shared_bytes = natural(at(item, "shared_bytes"));
    entry.most_shared = truth(at(item, "most_shared"));
    entry.spreads = entry.most_shared && (!item.contains("spreads") || truth(at(item, "spreads")));
    return entry;
}

Argument argument(const Json& item) {
    return {one_of<Argument::Type>(at(item, "type"), {"buffer", "null", "int32", "int64", "waits"}),
            natural(at(item, "value")), item.contains("offset") ? natural(at(item, "offset")) : 0};
}

Operand operand(const Json& item) {
    return {natural(at(item, "region")), dtype(at(item, "dtype")), list(at(item, "shape"), natural)};
}

std::string from_base64(std::string_view encoded) {
    constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string bytes;
    uint32_t bits = 0;
    unsigned count = 0;
    for (const char digit : encoded.substr(0, encoded.find('='))) {
        require(digits.find(digit) != std::string_view::npos, "a plugin's state is not in base 64");
        bits = bits << 6U | static_cast<uint32_t>(digits.find(digit));
        count += 6;
        if (count >= 8) bytes += static_cast<char>(bits >> (count -= 8) & 0xFFU);
    }
    return bytes;
}

Recipe::Field field(const Json& item) {
    const std::vector<std::string> parts = list(item, words);
    require(parts.size() == 3, "a plugin's field is not a name, a type and data");
    return {parts[0], parts[1], from_base64(parts[2])};
}

Step plugin(const Json& item) {
    Plugin plugin;
    plugin.name = words(at(item, "name"));
    plugin.layer = words(at(item, "layer"));
    plugin.inputs = list(at(item, "inputs"), operand);
    plugin.outputs = list(at(item, "outputs"), operand);
    if (plugin.name.rfind("tensorrt::", 0) != 0) return plugin;
    const Json attributes = parse(words(at(item, "attributes")));
    const Json& kept = at(attributes, "recipe");
    Recipe& recipe = plugin.recipe.emplace();
    recipe.name = words(at(kept, "name"));
    recipe.version = words(at(kept, "version"));
    recipe.name_space = words(at(kept, "namespace"));
    if (kept.contains("state")) {
        recipe.state = from_base64(words(at(kept, "state")));
    } else {
        recipe.fields = list(at(kept, "fields"), field);
    }
    recipe.tactic = whole(at(attributes, "tactic"));
    recipe.open_axes = list(
        at(attributes, "open_axes"), +[](const Json& axes) { return list(axes, natural); });
    if (attributes.contains("aliases")) recipe.aliases = list(at(attributes, "aliases"), whole);
    return plugin;
}

Step read(const Json& item) {
    Read read{};
    read.region = natural(at(item, "region"));
    read.variables = list(at(item, "variables"), natural);
    read.least = list(at(item, "least"), whole);
    read.most = list(at(item, "most"), whole);
    read.message = words(at(item, "message"));
    return read;
}

Step step(const Json& item) {
    enum class Kind { launch, check, read, assign, jump, plugin };
    switch (one_of<Kind>(at(item, "step"), {"launch", "check", "read", "assign", "jump", "plugin"})) {
        case Kind::launch: {
            return Launch{natural(at(item, "entry")), natural(at(item, "grid")), natural(at(item, "kernel")),
                          list(at(item, "arguments"), argument), truth(at(item, "overlap"))};
        }
        case Kind::check: return check(item);
        case Kind::assign: {
            Places variables = list(at(item, "variables"), natural);
            Places values = list(at(item, "values"), natural);
            return Assign{std::move(variables), std::move(values)};
        }
        case Kind::jump: return Jump{natural(at(item, "to")), natural(at(item, "unless"))};
        case Kind::read: return read(item);
        default: return plugin(item);
    }
}

Target target(const Json& item) {
    Target target{one_of<bool>(at(item, "backend"), {"cpu", "cuda"}), {}, {}, whole(at(item, "driver_version"))};
    target.name = (target.is_gpu ? "" : "cpu:") + words(at(item, "architecture"));
    target.features = list(at(item, "features"), words);
    return target;
}

std::string kernel_name(const Json& item) {
    const std::vector<std::string> layers = list(at(item, "layers"), words);
    return layers.empty() ? words(at(item, "kind")) : joined(layers, " + ");
}

void tell_apart(std::vector<std::string>& names, size_t profile) {
    std::map<std::string, size_t> counts;
    for (std::string& name : names) {
        if (profile > 0) name += text(" [profile ", profile, "]");
        if (const size_t count = ++counts[name]; count > 1) name += text(" (", count, ")");
    }
}

Program program(const Json& item) {
    Program program{};
    program.target = target(at(item, "target"));
    program.profile = list(at(item, "profile"), shape_range);
    program.value_profile = list(at(item, "value_profile"), shape_range);
    program.ports = list(at(item, "inputs"), port);
    program.input_count = program.ports.size();
    for (Port& output : list(at(item, "outputs"), port)) program.ports.push_back(std::move(output));
    program.sizes = list(at(item, "sizes"), size_node);
    program.regions = list(at(item, "regions"), region);
    program.entries = list(at(item, "entries"), entry);
    program.steps = list(at(item, "steps"), step);
    program.kernel_names = list(at(item, "kernels"), kernel_name);
    program.kernel_tactics = list(
        at(item, "kernels"), +[](const Json& note) { return words(at(note, "tactic")); });
    program.arena_bytes = natural(at(item, "arena_bytes"));
    program.errors = list(at(item, "errors"), words);
    if (item.contains("state")) program.state = list(at(item, "state"), state_tensor);
    if (item.contains("lengths")) program.lengths = list(at(item, "lengths"), length);
    if (item.contains("held")) program.held = list(at(item, "held"), held_size);
    program.state_bytes = random_state_bytes;
    for (const StateTensor& own : program.state)
        program.state_bytes = std::max(program.state_bytes, own.offset + own.bytes);
    return program;
}

// Brings an older plan up to today's format, as far as the runtime reads it.
void migrate(Json& plan, int64_t version) {
    if (version > 1 || !at(plan, "programs").is_array()) return;
    for (Json& own : plan["programs"]) {
        if (own.is_object()) own["errors"] = Json::array();
    }
}

void flatten(const Json& item, std::vector<std::string>& path, Notes& notes) {
    require(path.size() < deepest_note, "its description is nested too deeply");
    if (item.is_structured()) {
        notes[path] = std::to_string(item.size());
        for (const auto& inner : item.items()) {
            path.push_back(inner.key());
            flatten(inner.value(), path, notes);
            path.pop_back();
        }
    } else if (item.is_boolean()) {
        notes[path] = item.get<bool>() ? "true" : "false";
    } else if (item.is_string() || item.is_number_integer()) {
        notes[path] = item.is_string() ? words(item) : std::to_string(whole(item));
    }
}

}  // namespace

Plan decode_plan(std::string_view json, const std::string& subject) {
    Json data = parse(json);
    const int64_t version = whole(at(data, "format_version"));
    if (version > format_version) {
        fail(TK_ERROR_ENGINE, subject, " has format version ", version, ", but this tensorkiln reads up to ",
             format_version, ". Upgrade tensorkiln, or rebuild the engine with this version.");
    }
    require(version >= 1, "its format version is not valid");
    migrate(data, version);
    Plan plan;
    plan.model = words(at(data, "model"));
    plan.build_flags = list(at(data, "build_flags"), words);
    if (data.contains("metadata")) {
        for (auto& entry : list(at(data, "metadata"), metadata_entry)) plan.metadata.insert(std::move(entry));
    }
    for (Program& own : list(at(data, "programs"), program)) {
        if (plan.targets.empty() || plan.targets.back()[0].target.name != own.target.name) plan.targets.emplace_back();
        tell_apart(own.kernel_names, plan.targets.back().size());
        plan.targets.back().push_back(std::move(own));
    }
    return plan;
}

Notes decode_notes(std::string_view json) {
    Notes notes;
    std::vector<std::string> path;
    flatten(parse(json), path, notes);
    return notes;
}

}  // namespace tk
