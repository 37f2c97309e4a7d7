// A cache that keeps the values that were used last.

#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

namespace tk {

template <class Key, class Value, size_t capacity>
class Recent {
public:
    template <class Make>
    std::shared_ptr<Value> find_or_make(const Key& key, const Make& make) {
        auto found = items_.find(key);
        if (found == items_.end()) {
            std::shared_ptr<Value> made = make();
            auto is_older = [](const auto& one, const auto& other) { return one.second.used < other.second.used; };
            if (items_.size() == capacity) items_.erase(std::min_element(items_.begin(), items_.end(), is_older));
            found = items_.emplace(key, Item{std::move(made), 0}).first;
        }
        found->second.used = ++uses_;
        return found->second.value;
    }

    // Removes and returns a value that passes the test, trying the one that was used last first; or else null.
    template <class Test>
    std::shared_ptr<Value> take(const Test& passes) {
        std::map<uint64_t, decltype(items_.begin()), std::greater<>> by_use;
        for (auto item = items_.begin(); item != items_.end(); ++item) by_use.emplace(item->second.used, item);
        for (const auto& [used, item] : by_use) {
            if (passes(*item->second.value)) return items_.extract(item).mapped().value;
        }
        return nullptr;
    }

    void clear() { items_.clear(); }

private:
    struct Item {
        std::shared_ptr<Value> value;
        uint64_t used;
    };

    std::map<Key, Item> items_;
    uint64_t uses_ = 0;
};

}  // namespace tk
