// The values that go to and from the Python process, and their bytes, as in
// src/tensorkiln/trt/plugins/compiled/wire.py.

#pragma once

#include <stdexcept>
#include <vector>

#include "types.hpp"

namespace tensorkiln {

struct Value {
    char tag = 'n';
    int64_t integer = 0;
    double real = 0;
    // A string, bytes, or a record's kind.
    std::string text;
    std::vector<Value> items;

    static Value of(char ownTag, std::string ownText = {}, std::vector<Value> ownItems = {}) {
        Value value;
        value.tag = ownTag;
        value.text = std::move(ownText);
        value.items = std::move(ownItems);
        return value;
    }

    static Value whole(int64_t number) {
        Value value = of('i');
        value.integer = number;
        return value;
    }

    bool isNone() const noexcept { return tag == 'n'; }
    const Value& operator[](size_t place) const { return items.at(place); }

    void write(std::string& bytes) const {
        bytes += tag;
        if (tag == 'i') writeNumber(bytes, integer);
        if (tag == 'd') writeNumber(bytes, real);
        if (tag == 's' || tag == 'y' || tag == 'r') writeNumber(bytes, uint64_t{text.size()}).append(text);
        if (tag == 'l' || tag == 'r') writeNumber(bytes, uint64_t{items.size()});
        for (const Value& item : items) item.write(bytes);
    }

    // From `position`, which it advances.
    static Value read(const std::string& bytes, size_t& position) {
        Value value = of(bytes.at(position++));
        const char kind = value.tag;
        value.integer = kind == 'i' ? readNumber<int64_t>(bytes, position) : int64_t{kind == 't'};
        value.real = kind == 'd' ? readNumber<double>(bytes, position) : static_cast<double>(value.integer);
        if (kind == 's' || kind == 'y' || kind == 'r') {
            const auto size = readNumber<uint64_t>(bytes, position);
            value.text = bytes.substr(position, size);
            position += value.text.size();
        }
        for (uint64_t left = kind == 'l' || kind == 'r' ? readNumber<uint64_t>(bytes, position) : 0; left > 0; --left) {
            value.items.push_back(read(bytes, position));
        }
        return value;
    }

private:
    template <class Number>
    static std::string& writeNumber(std::string& bytes, Number number) {
        return bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
    }

    template <class Number>
    static Number readNumber(const std::string& bytes, size_t& position) {
        Number number{};
        position += bytes.copy(reinterpret_cast<char*>(&number), sizeof number, position);
        return number;
    }
};

}  // namespace tensorkiln
