#include "sizes.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace tk {
namespace {

using Op = SizeNode::Op;

void require_fit(bool fits) {
    if (!fits) fail(TK_ERROR_SHAPE, "A size does not fit in 64 bits. Use smaller shapes.");
}

int64_t sum(int64_t left, int64_t right) {
    require_fit(right > 0 ? left <= INT64_MAX - right : left >= INT64_MIN - right);
    return left + right;
}

int64_t product(int64_t left, int64_t right) {
    const auto wrapped = static_cast<int64_t>(static_cast<uint64_t>(left) * static_cast<uint64_t>(right));
    require_fit(left == -1 ? right != INT64_MIN : left == 0 || wrapped / left == right);
    return wrapped;
}

int64_t floor_remainder(int64_t left, int64_t right) {
    const int64_t rest = right == 0 || right == -1 ? 0 : left % right;
    return rest != 0 && (rest < 0) != (right < 0) ? rest + right : rest;
}

int64_t floor_quotient(int64_t left, int64_t right) {
    if (right == 0 || right == -1) return product(right, left);
    return left / right - static_cast<int64_t>(left % right != floor_remainder(left, right));
}

// A double is held as the bits of its magnitude, negated if it is negative.
int64_t ordinal(double number) {
    const double magnitude = std::isnan(number) ? 0 : std::min(std::abs(number), DBL_MAX);
    int64_t bits = 0;
    std::memcpy(&bits, &magnitude, sizeof bits);
    return number < 0 ? -bits : bits;
}

double real(int64_t held) {
    const uint64_t bits = held < 0 ? 0 - static_cast<uint64_t>(held) : static_cast<uint64_t>(held);
    double magnitude = 0;
    std::memcpy(&magnitude, &bits, sizeof magnitude);
    return held < 0 ? -magnitude : magnitude;
}

int64_t floor_of(double number) {
    constexpr double most = 0x1p62;
    return static_cast<int64_t>(std::floor(std::fmin(std::fmax(number, -most), most)));
}

}  // namespace

SizeTable::SizeTable(const std::vector<SizeNode>& nodes) : nodes_(nodes), is_late_(nodes.size()), grows_(nodes.size()) {
    for (size_t place = 0; place < nodes.size(); ++place) {
        const SizeNode& node = nodes[place];
        grows_[place] = node.op == Op::length || (node.is_operation() && (grows_[node.a] || grows_[node.b]));
        if (node.op == Op::shared) shareable_.emplace(node.a, node.b);
        if (node.op == Op::variable || (node.is_operation() && (is_late_[node.a] || is_late_[node.b]))) {
            is_late_[place] = true;
            (node.op == Op::variable ? variables_ : followers_).push_back(place);
        }
    }
}

Numbers SizeTable::evaluate(const RunSizes& given) const {
    Numbers sizes(nodes_.size());
    for (size_t place = 0; place < nodes_.size(); ++place) {
        const SizeNode& node = nodes_[place];
        switch (node.op) {
            case Op::constant: sizes[place] = node.a; break;
            case Op::dim: sizes[place] = given.shapes[node.a][node.b]; break;
            case Op::value: sizes[place] = given.contents[node.a][node.b]; break;
            case Op::length: sizes[place] = given.lengths[node.a]; break;
            case Op::shared: sizes[place] = static_cast<int64_t>(given.shared.count({node.a, node.b})); break;
            case Op::variable: break;
            default: sizes[place] = compute(place, sizes);
        }
    }
    return sizes;
}

void SizeTable::assign(Numbers& sizes, const Places& variables, const Numbers& values) const {
    for (size_t at = 0; at < variables.size(); ++at) sizes[variables[at]] = values[at];
    for (const size_t place : followers_) sizes[place] = compute(place, sizes);
}

int64_t SizeTable::compute(size_t place, const Numbers& sizes) const {
    const int64_t left = sizes[nodes_[place].a], right = sizes[nodes_[place].b];
    switch (nodes_[place].op) {
        case Op::add: return sum(left, right);
        case Op::mul: return product(left, right);
        case Op::div: return floor_quotient(left, right);
        case Op::mod: return floor_remainder(left, right);
        case Op::min: return std::min(left, right);
        case Op::real: return ordinal(static_cast<double>(left) / static_cast<double>(right));
        case Op::fadd: return ordinal(real(left) + real(right));
        case Op::fmul: return ordinal(real(left) * real(right));
        case Op::fdiv: return ordinal(real(left) / real(right));
        case Op::fsqrt: return ordinal(std::sqrt(real(left)));
        case Op::single: return ordinal(static_cast<float>(real(left)));
        case Op::floor: return floor_of(real(left));
        default: return std::max(left, right);
    }
}

Numbers picked(const Numbers& sizes, const Places& places) {
    Numbers values(places.size());
    std::transform(places.begin(), places.end(), values.begin(), [&](size_t place) { return sizes[place]; });
    return values;
}

int64_t volume(const Numbers& shape, int64_t times) {
    if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
    for (const int64_t size : shape) times = product(times, size);
    return times;
}

}  // namespace tk
