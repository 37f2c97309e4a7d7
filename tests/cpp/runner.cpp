// Runs engines through the C API alone: `runner JOB RESULTS`. tests/cpp/support.py writes the one and reads the other.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tensorkiln.h"

namespace {

constexpr size_t guard_bytes = 64;

struct Input {
    std::vector<int64_t> shape;
    std::string bytes;
};

int64_t read_number(std::FILE* file) {
    int64_t number = 0;
    return std::fread(&number, sizeof number, 1, file) == 1 ? number : 0;
}

std::string read_bytes(std::FILE* file) {
    std::string bytes(read_number(file), '\0');
    bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
    return bytes;
}

void put(std::string& out, int64_t number) { out.append(reinterpret_cast<char*>(&number), sizeof number); }

void put(std::string& out, const std::string& bytes) {
    put(out, static_cast<int64_t>(bytes.size()));
    out += bytes;
}

void check(tk_status status) {
    if (status != TK_OK) throw status;
}

// A status, and then the message or what the work gives.
template <class Work>
std::string outcome(const Work& work) {
    std::string out;
    try {
        const std::string given = work();
        put(out, TK_OK);
        out += given;
    } catch (tk_status status) {
        put(out, status);
        put(out, tk_last_error());
    }
    return out;
}

// Each tensor is in new memory between guard bytes, and `skew` bytes off its alignment. `bound` has the input whose
// memory an output gets instead.
std::string run(tk_engine* engine, tk_context* context, const std::vector<Input>& inputs, size_t skew,
                const std::map<int64_t, int64_t>& bound) {
    const size_t count = tk_engine_tensor_count(engine), margin = guard_bytes + skew;
    std::vector<std::string> buffers(count);
    for (int32_t at = 0; at < int32_t(count); ++at) {
        size_t size = 0;
        if (size_t(at) < inputs.size()) {
            check(tk_context_set_shape(context, at, int32_t(inputs[at].shape.size()), inputs[at].shape.data()));
        }
        check(tk_context_shape(context, at, nullptr, &size));
        buffers[at].assign(size + 2 * margin, '\xFF');
        if (size_t(at) < inputs.size()) inputs[at].bytes.copy(&buffers[at][margin], size);
        check(tk_context_set_address(context, at, size > 0 ? &buffers[at][margin] : nullptr));
    }
    for (const auto& [output, input] : bound) {
        check(tk_context_set_address(context, int32_t(output), &buffers[input][margin]));
    }
    check(tk_context_run(context));
    for (const auto& [output, input] : bound) buffers[output] = buffers[input];
    std::string out;
    put(out, int64_t(count - inputs.size()));
    for (size_t at = inputs.size(); at < count; ++at) {
        tk_tensor tensor{};
        tk_numbers shape{};
        check(tk_engine_tensor(engine, int32_t(at), &tensor));
        check(tk_context_shape(context, int32_t(at), &shape, nullptr));
        put(out, tensor.name);
        put(out, tensor.dtype);
        put(out, shape.count);
        size_t size = tensor.element_bytes;
        for (int32_t axis = 0; axis < shape.count; ++axis) {
            put(out, shape.values[axis]);
            size *= shape.values[axis];
        }
        put(out, buffers[at].substr(margin, size));
        if (buffers[at].erase(margin, size).find_first_not_of('\xFF') != std::string::npos) std::abort();
    }
    return out;
}

}  // namespace

int main(int, char** arguments) {
    std::FILE *job = std::fopen(arguments[1], "rb"), *results = std::fopen(arguments[2], "wb");
    tk_engine* engine = nullptr;
    std::vector<std::shared_ptr<tk_context>> contexts;
    while (const int64_t command = read_number(job)) {
        std::vector<std::string> answers(1);
        if (command == 'L') {
            tk_engine_free(engine);
            contexts.clear();
            const std::string path = read_bytes(job), device = read_bytes(job);
            answers[0] = outcome([&] {
                check(tk_engine_load(path.c_str(), device.c_str(), 0, &engine));
                std::string target;
                put(target, tk_engine_target(engine));
                return target;
            });
        } else if (command == 'Z') {
            answers.clear();
            for (const auto& context : contexts) check(tk_context_reset(context.get()));
        } else {
            answers.resize(read_number(job));
            const size_t skew = read_number(job);
            std::map<int64_t, int64_t> bound;
            for (int64_t left = read_number(job); left > 0; --left) {
                const int64_t output = read_number(job);
                bound[output] = read_number(job);
            }
            std::vector<Input> inputs(read_number(job));
            for (Input& input : inputs) {
                input.shape.resize(read_number(job));
                for (int64_t& size : input.shape) size = read_number(job);
                input.bytes = read_bytes(job);
            }
            contexts.resize(std::max(contexts.size(), answers.size()));
            auto work = [&](size_t at) {
                answers[at] = outcome([&] {
                    if (tk_context* made = nullptr; !contexts[at]) {
                        check(tk_context_create(engine, &made));
                        contexts[at].reset(made, tk_context_free);
                    }
                    return run(engine, contexts[at].get(), inputs, skew, bound);
                });
            };
            std::vector<std::thread> threads;
            for (size_t at = 1; at < answers.size(); ++at) threads.emplace_back(work, at);
            work(0);
            for (std::thread& thread : threads) thread.join();
        }
        for (const std::string& answer : answers) std::fwrite(answer.data(), 1, answer.size(), results);
    }
    tk_engine_free(engine);
    std::fclose(job);
    return std::fclose(results);
}
