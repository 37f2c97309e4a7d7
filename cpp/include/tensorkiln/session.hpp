// A conversation with the Python process. src/tensorkiln/cpp_bridge/server.py is the other end, and has the protocol.

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "reporter.hpp"
#include "value.hpp"

namespace tensorkiln {

class Session : public std::enable_shared_from_this<Session> {
public:
    // Answers a method's name and its arguments.
    using Handler = std::function<Value(const std::string&, const Value&)>;

    Session(nvinfer1::ILogger& log, tk_trt_builder* builder) : logger(log), builder_(builder, tk_trt_builder_stop) {}

    Reporter logger;
    // Held for a whole exchange, in which callbacks may start others.
    std::recursive_mutex mutex;

    // Throws what Python raises, and if it has ended.
    Value ask(std::vector<Value> request) {
        send(std::move(request));
        while (true) {
            Value message = receive();
            const std::string& action = message[0].text;
            if (action == "return") return std::move(message.items.at(1));
            if (action == "raise") throw std::runtime_error(message[1].text);
            std::vector<Value> reply = handle(std::move(message.items));
            if (!reply.empty()) send(std::move(reply));
        }
    }

    // The reply to one of Python's calls, or nothing to a release.
    std::vector<Value> handle(std::vector<Value> message) {
        if (message.at(0).text != "release") return answer(std::move(message));
        objects_.erase(message.at(1).integer);
        return {};
    }

    static std::string framed(std::vector<Value> message) {
        std::string bytes(sizeof(uint64_t), '\0');
        Value::of('l', {}, std::move(message)).write(bytes);
        const uint64_t size = bytes.size() - sizeof size;
        std::memcpy(&bytes[0], &size, sizeof size);
        return bytes;
    }

    // If Python has ended, there is nothing left to release.
    void release(const std::vector<int64_t>& numbers) noexcept {
        try {
            const std::lock_guard<std::recursive_mutex> lock(mutex);
            std::vector<Value> message{Value::of('s', "release")};
            for (const int64_t number : numbers) message.push_back(Value::whole(number));
            send(std::move(message));
        } catch (const std::exception&) {
            return;
        }
    }

    // A record that Python turns into an object of that kind, whose methods the handler answers.
    Value offer(const char* kind, void* object, Handler handler, std::vector<Value> details = {}) {
        objects_[++lastNumber_] = {object, std::move(handler)};
        details.insert(details.begin(), Value::whole(lastNumber_));
        return Value::of('r', kind, std::move(details));
    }

    void* offered(const Value& record) const {
        return record.text == "Foreign" ? objects_.at(record[0].integer).first : nullptr;
    }

private:
    static void throwUnlessOk(tk_status status) {
        if (status != TK_OK) throw std::runtime_error(tk_last_error());
    }

    void send(std::vector<Value> message) {
        const std::string bytes = framed(std::move(message));
        throwUnlessOk(tk_trt_builder_send(builder_.get(), bytes.data(), bytes.size()));
    }

    Value receive() {
        uint64_t size = 0;
        throwUnlessOk(tk_trt_builder_receive(builder_.get(), &size, sizeof size));
        std::string bytes(size, '\0');
        throwUnlessOk(tk_trt_builder_receive(builder_.get(), &bytes[0], bytes.size()));
        size_t position = 0;
        return Value::read(bytes, position);
    }

    std::vector<Value> answer(std::vector<Value> call) {
        const int64_t number = call.at(1).integer;
        const std::string method = call.at(2).text;
        call.erase(call.begin(), call.begin() + 3);
        const Value arguments = Value::of('l', {}, std::move(call));
        std::vector<Value> reply{Value::of('s', "return")};
        try {
            // A copy, as the object may be released while it answers.
            const Handler handler = number == 0 ? fetchWeights : objects_.at(number).second;
            reply.push_back(handler(method, arguments));
        } catch (...) {
            reply = {Value::of('s', "raise"), Value::of('s', caught())};
        }
        return reply;
    }

    static Value fetchWeights(const std::string& /*method*/, const Value& place) {
        return Value::of('y', std::string(reinterpret_cast<const char*>(place[0].integer), place[1].integer));
    }

    std::unique_ptr<tk_trt_builder, void (*)(tk_trt_builder*)> builder_;
    std::map<int64_t, std::pair<void*, Handler>> objects_;
    int64_t lastNumber_ = 0;
};

}  // namespace tensorkiln
