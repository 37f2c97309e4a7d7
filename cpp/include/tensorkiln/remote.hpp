// C++ objects that stand for Python ones. A call that fails is logged, and gives null, false, 0 or -1 dimensions.

#pragma once

#include <set>
#include <type_traits>

#include "session.hpp"

namespace tensorkiln {

class Remote;

// Owns the objects and text that calls return, as a network does its layers.
class Scope {
public:
    explicit Scope(std::shared_ptr<Session> own, int64_t owner = 0) : session(std::move(own)), number(owner) {}
    ~Scope();

    const std::shared_ptr<Session> session;
    // That of the Python object that it belongs to, if any.
    const int64_t number;
    // Python's numbers are positive.
    int64_t lastStandIn = 0;

    const char* keep(const std::string& text) { return texts_.insert(text).first->c_str(); }

    // Always the same C++ object for the same Python one. `make` is given the name of its class.
    template <class Make>
    Remote* adopt(const Value& record, const Make& make);

private:
    std::map<int64_t, std::unique_ptr<Remote>> children_;
    std::set<std::string> texts_;
};

// How a type crosses: `static Value encode(Session&, const T&)` and `static T decode(Scope&, const Value&)`.
template <class T, class = void>
struct Codec;

template <class T>
Value encode(Session& session, const T& item) {
    return Codec<typename std::decay<const T>::type>::encode(session, item);
}

template <class T>
T decode(Scope& scope, const Value& value) {
    return Codec<T>::decode(scope, value);
}

template <class... Items>
Value listed(Session& session, const Items&... items) {
    static_cast<void>(session);
    std::vector<Value> values;
    static_cast<void>(std::initializer_list<int>{(values.push_back(encode(session, items)), 0)...});
    return Value::of('l', {}, std::move(values));
}

class Remote {
public:
    Remote() = default;
    Remote(const Remote&) = delete;
    Remote& operator=(const Remote&) = delete;
    virtual ~Remote() = default;

    Value tensorkilnReference(const Session& session) const {
        if (&session != scope_->session.get())
            throw std::runtime_error("An object of another builder was given. Use one builder for all.");
        return Value::of('r', "Object", {Value::whole(number_)});
    }

protected:
    template <class Result = void, class... Arguments>
    Result call(const char* method, const Arguments&... arguments) const noexcept {
        return request<Result>("call", number_, method, arguments...);
    }

    // Of the functions in src/tensorkiln/cpp_bridge/services.py.
    template <class Result = void, class... Arguments>
    Result serve(const char* function, const Arguments&... arguments) const noexcept {
        return request<Result>("call", 0, function, arguments...);
    }

    template <class Result>
    Result get(const char* attribute) const noexcept {
        return request<Result>("get", number_, attribute);
    }

    template <class T>
    bool set(const char* attribute, const T& value) noexcept {
        return request<bool>("set", number_, attribute, value);
    }

    // For a failed call that must return a reference. Its own calls fail too.
    template <class T>
    T& standIn() const noexcept {
        const Value record = Value::of('r', {}, {Value::whole(--scope_->lastStandIn)});
        return *static_cast<T*>(scope_->adopt(record, [](const std::string&) { return new T(); }));
    }

    bool refreshWeights() const noexcept { return request<bool>("refresh", number_, "weights"); }
    Reporter& logger() const noexcept { return scope_->session->logger; }

private:
    friend class Scope;
    friend class Root;

    template <class Result, class... Arguments>
    Result request(const char* action, int64_t target, const char* name, const Arguments&... arguments) const noexcept {
        Session& session = *scope_->session;
        const std::lock_guard<std::recursive_mutex> lock(session.mutex);
        try {
            return decode<Result>(
                *scope_, session.ask(listed(session, action, scope_->number, target, name, arguments...).items));
        } catch (...) {
            tell(session.logger, nvinfer1::ILogger::Severity::kERROR, caught());
            return decode<Result>(*scope_, Value());
        }
    }

    Scope* scope_ = nullptr;
    int64_t number_ = 0;
};

// One that the program deletes. It has a scope of its own, or shares another's.
class Root : public Remote {
public:
    ~Root() override {
        if (owned_ && owned_->number != number_) owned_->session->release({number_});
    }

    void destroy() noexcept { delete this; }

    template <class T>
    static T* from(const std::shared_ptr<Session>& session, const Value& record) {
        return record.isNone() ? nullptr : in<T>(std::make_shared<Scope>(session, record[0].integer), record);
    }

    // Made by a service, which takes the logger first, in a new Python process.
    template <class T, class... Arguments>
    static T* start(nvinfer1::ILogger& logger, const char* call, const char* function,
                    const Arguments&... arguments) noexcept {
        tk_trt_builder* process = nullptr;
        if (!succeeded(logger, call, tk_trt_builder_start(&process))) return nullptr;
        try {
            const auto session = std::make_shared<Session>(logger, process);
            nvinfer1::ILogger* const reporter = &session->logger;
            return from<T>(session,
                           session->ask(listed(*session, "call", 0, 0, function, reporter, arguments...).items));
        } catch (...) {
            complain(logger, call, caught());
            return nullptr;
        }
    }

    // Made by a service, in the scope of `other`.
    template <class T, class... Arguments>
    static T* beside(const Root& other, const char* function, const Arguments&... arguments) noexcept {
        const Value record = other.serve<Value>(function, arguments...);
        return record.isNone() ? nullptr : in<T>(other.owned_, record);
    }

private:
    template <class T>
    static T* in(const std::shared_ptr<Scope>& scope, const Value& record) {
        T* made = new T();
        Root& root = *made;
        root.owned_ = scope;
        root.scope_ = scope.get();
        root.number_ = record.items.front().integer;
        return made;
    }

    std::shared_ptr<Scope> owned_;
};

inline Scope::~Scope() {
    std::vector<int64_t> numbers(number != 0 ? 1 : 0, number);
    for (const auto& child : children_) numbers.push_back(child.first);
    if (!numbers.empty()) session->release(numbers);
}

template <class Make>
Remote* Scope::adopt(const Value& record, const Make& make) {
    if (record.isNone()) return nullptr;
    std::unique_ptr<Remote>& child = children_[record[0].integer];
    if (!child) {
        child.reset(make(record.text));
        child->scope_ = this;
        child->number_ = record[0].integer;
    }
    return child.get();
}

}  // namespace tensorkiln

#define TENSORKILN_ATTRIBUTE(Type, Name, attribute)                              \
    bool set##Name(Type const& value) noexcept { return set(attribute, value); } \
    Type get##Name() const noexcept { return get<Type>(attribute); }
