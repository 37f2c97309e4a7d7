// Runs an engine once on zeros, on the best device that it fits: sample_run model.engine
#include <tensorkiln.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

static void check(tk_status status) {
    if (status == TK_OK) return;
    std::fprintf(stderr, "%s\n", tk_last_error());
    std::exit(1);
}

int main(int argc, char** argv) {
    tk_engine* engine = nullptr;
    tk_context* context = nullptr;
    check(tk_engine_load(argc > 1 ? argv[1] : "model.engine", nullptr, 0, &engine));
    check(tk_context_create(engine, &context));
    std::vector<std::vector<char>> buffers(tk_engine_tensor_count(engine));
    for (int at = 0; at < int(buffers.size()); ++at) {
        tk_tensor tensor;
        tk_range range;
        size_t bytes = 0;
        check(tk_engine_tensor(engine, at, &tensor));
        if (tensor.is_input) {
            check(tk_engine_range(engine, 0, at, &range, nullptr));
            check(tk_context_set_shape(context, at, range.opt.count, range.opt.values));
        }
        check(tk_context_shape(context, at, nullptr, &bytes));
        buffers[at].resize(bytes);
        check(tk_context_set_address(context, at, buffers[at].data()));
        std::printf("%s: %zu bytes of %s\n", tensor.name, bytes, tensor.dtype);
    }
    check(tk_context_run(context));
    std::printf("It ran on %s.\n", tk_engine_target(engine));
    tk_context_free(context);
    tk_engine_free(engine);
}
