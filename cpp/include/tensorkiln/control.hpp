// Loops and conditionals, and the layers at their boundaries.

#pragma once

#include "handles.hpp"

namespace nvinfer1 {

class ILoop;
class IIfConditional;

class ILoopBoundaryLayer : public ILayer {
public:
    ILoop* getLoop() const noexcept;
};

class ITripLimitLayer : public ILoopBoundaryLayer {
public:
    TripLimit getTripLimit() const noexcept { return get<TripLimit>("kind"); }
};

class IRecurrenceLayer : public ILoopBoundaryLayer {};

class IIteratorLayer : public ILoopBoundaryLayer {
public:
    TENSORKILN_ATTRIBUTE(int32_t, Axis, "axis")
    TENSORKILN_ATTRIBUTE(bool, Reverse, "reverse")
};

class ILoopOutputLayer : public ILoopBoundaryLayer {
public:
    TENSORKILN_ATTRIBUTE(int32_t, Axis, "axis")
    LoopOutput getLoopOutput() const noexcept { return get<LoopOutput>("kind"); }
};

class IIfConditionalBoundaryLayer : public ILayer {
public:
    IIfConditional* getConditional() const noexcept;
};

class IConditionLayer : public IIfConditionalBoundaryLayer {};

class IIfConditionalInputLayer : public IIfConditionalBoundaryLayer {};

class IIfConditionalOutputLayer : public IIfConditionalBoundaryLayer {};

class ILoop : public tensorkiln::Remote {
public:
    TENSORKILN_ATTRIBUTE(const char*, Name, "name")
    ITripLimitLayer* addTripLimit(ITensor& tensor, TripLimit limit) noexcept {
        return call<ITripLimitLayer*>("add_trip_limit", &tensor, limit);
    }
    IRecurrenceLayer* addRecurrence(ITensor& initialValue) noexcept {
        return call<IRecurrenceLayer*>("add_recurrence", &initialValue);
    }
    IIteratorLayer* addIterator(ITensor& tensor, int32_t axis = 0, bool reverse = false) noexcept {
        return call<IIteratorLayer*>("add_iterator", &tensor, axis, reverse);
    }
    ILoopOutputLayer* addLoopOutput(ITensor& tensor, LoopOutput kind, int32_t axis = 0) noexcept {
        return call<ILoopOutputLayer*>("add_loop_output", &tensor, kind, axis);
    }
};

class IIfConditional : public tensorkiln::Remote {
public:
    TENSORKILN_ATTRIBUTE(const char*, Name, "name")
    IConditionLayer* setCondition(ITensor& condition) noexcept {
        return call<IConditionLayer*>("set_condition", &condition);
    }
    IIfConditionalInputLayer* addInput(ITensor& input) noexcept {
        return call<IIfConditionalInputLayer*>("add_input", &input);
    }
    IIfConditionalOutputLayer* addOutput(ITensor& ifTrue, ITensor& ifFalse) noexcept {
        return call<IIfConditionalOutputLayer*>("add_output", &ifTrue, &ifFalse);
    }
};

inline ILoop* ILoopBoundaryLayer::getLoop() const noexcept { return get<ILoop*>("loop"); }

inline IIfConditional* IIfConditionalBoundaryLayer::getConditional() const noexcept {
    return get<IIfConditional*>("conditional");
}

}  // namespace nvinfer1
