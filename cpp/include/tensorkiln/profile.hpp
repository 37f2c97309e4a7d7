// Optimisation profiles. C++ sets one end of a range at a time, so the ranges stay here until a build.

#pragma once

#include <array>

#include "codecs.hpp"

namespace nvinfer1 {

class IOptimizationProfile : public tensorkiln::Remote {
public:
    bool setDimensions(const char* inputName, OptProfileSelector select, const Dims& dims) noexcept {
        if (dims.nbDims < 0 || dims.nbDims > Dims::MAX_DIMS) return complain("A shape has from 0 to 8 dimensions.");
        if (std::any_of(dims.d, dims.d + dims.nbDims, [](int64_t size) { return size < 0; }))
            return complain("A size can't be negative.");
        return store(shapes_, inputName, select, dims.d, dims.nbDims);
    }

    Dims getDimensions(const char* inputName, OptProfileSelector select) const noexcept {
        const End* end = find(shapes_, inputName, select);
        return end == nullptr ? tensorkiln::noDims()
                              : tensorkiln::dimsOf({static_cast<int32_t>(end->wide.size()), end->wide.data()});
    }

    bool setShapeValues(const char* inputName, OptProfileSelector select, const int32_t* values,
                        int32_t nbValues) noexcept {
        return store(values_, inputName, select, values, nbValues);
    }
    bool setShapeValuesV2(const char* inputName, OptProfileSelector select, const int64_t* values,
                          int32_t nbValues) noexcept {
        return store(values_, inputName, select, values, nbValues);
    }

    int32_t getNbShapeValues(const char* inputName) const noexcept {
        const End* end = find(values_, inputName, OptProfileSelector::kOPT);
        return end == nullptr ? -1 : static_cast<int32_t>(end->wide.size());
    }
    const int32_t* getShapeValues(const char* inputName, OptProfileSelector select) const noexcept {
        const End* end = find(values_, inputName, select);
        return end == nullptr ? nullptr : end->narrow.data();
    }
    const int64_t* getShapeValuesV2(const char* inputName, OptProfileSelector select) const noexcept {
        const End* end = find(values_, inputName, select);
        return end == nullptr ? nullptr : end->wide.data();
    }

    TENSORKILN_ATTRIBUTE(float, ExtraMemoryTarget, "extra_memory_target")

    bool isValid() const noexcept { return firstWrong(shapes_) == nullptr && firstWrong(values_) == nullptr; }

private:
    friend class IBuilderConfig;

    struct End {
        bool isSet;
        std::vector<int64_t> wide;
        std::vector<int32_t> narrow;
    };
    using Ranges = std::map<std::string, std::array<End, 3>>;

    bool complain(const std::string& problem) const noexcept {
        return tensorkiln::complain(logger(), "IOptimizationProfile", problem);
    }

    template <class Number>
    bool store(Ranges& ranges, const char* name, OptProfileSelector select, const Number* numbers,
               int32_t count) noexcept {
        if (name == nullptr || static_cast<size_t>(select) >= 3)
            return complain("Give an input's name, and kMIN, kOPT or kMAX.");
        End& end = ranges[name][static_cast<size_t>(select)] = End{true, {}, {}};
        for (const int64_t number : tensorkiln::listOf(numbers, count)) {
            end.wide.push_back(number);
            end.narrow.push_back(static_cast<int32_t>(number));
        }
        return true;
    }

    static const End* find(const Ranges& ranges, const char* name, OptProfileSelector select) noexcept {
        const auto found = ranges.find(tensorkiln::orEmpty(name));
        const auto place = static_cast<size_t>(select);
        return found != ranges.end() && place < 3 && found->second[place].isSet ? &found->second[place] : nullptr;
    }

    static const char* firstWrong(const Ranges& ranges) noexcept {
        auto precedes = [](const End& low, const End& high) {
            return low.isSet && high.isSet && low.wide.size() == high.wide.size() &&
                   std::equal(low.wide.begin(), low.wide.end(), high.wide.begin(), std::less_equal<int64_t>());
        };
        for (const auto& range : ranges) {
            if (!precedes(range.second[0], range.second[1]) || !precedes(range.second[1], range.second[2]))
                return range.first.c_str();
        }
        return nullptr;
    }

    bool send() const noexcept { return send(shapes_, "set_shape") && send(values_, "set_shape_input"); }

    bool send(const Ranges& ranges, const char* method) const noexcept {
        if (const char* name = firstWrong(ranges)) {
            return complain("The input '" + std::string(name) +
                            "' needs a kMIN, a kOPT and a kMAX of one length, in that order of size.");
        }
        for (const auto& range : ranges)
            call(method, range.first.c_str(), range.second[0].wide, range.second[1].wide, range.second[2].wide);
        return true;
    }

    Ranges shapes_, values_;
};

}  // namespace nvinfer1
