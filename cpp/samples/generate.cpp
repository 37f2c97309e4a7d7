// A greedy decode loop, from token ids to token ids: sample_generate model.engine MAX_TOKENS ID...
// The engine is a language model's, from `tensorkiln build HUB_NAME`. Its context keeps the KV cache and last token.
#include <tensorkiln.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <set>
#include <sstream>
#include <vector>

static void check(tk_status status) {
    if (status == TK_OK) return;
    std::fprintf(stderr, "%s\n", tk_last_error());
    std::exit(1);
}

int main(int argc, char** argv) {
    if (argc < 4) {
        std::fprintf(stderr, "Usage: sample_generate ENGINE MAX_TOKENS ID...\n");
        return 2;
    }
    std::vector<int64_t> prompt;
    for (int at = 3; at < argc; ++at) prompt.push_back(std::strtoll(argv[at], nullptr, 10));

    tk_engine* engine = nullptr;
    tk_context* context = nullptr;
    check(tk_engine_load(argv[1], nullptr, 0, &engine));
    check(tk_context_create(engine, &context));
    const auto bind = [&](const char* name, const void* address) {
        int32_t index = 0;
        check(tk_engine_find(engine, name, &index));
        check(tk_context_set_address(context, index, address));
        return index;
    };

    const int64_t zero = 0, one = 1;
    const int32_t no_padding = 0;
    const float unit = 1;
    int64_t token = 0;
    const int32_t ids = bind("input_ids", prompt.data());
    bind("top_k", &one);  // Greedy, so the next three have no effect.
    bind("top_p", &unit);
    bind("temperature", &unit);
    bind("seed", &zero);
    bind("logits_to_keep", &zero);
    bind("token", &token);
    int32_t padding = 0;  // Only an engine for batches has it.
    if (tk_engine_find(engine, "padding", &padding) == TK_OK) {
        check(tk_context_set_shape(context, padding, 1, &one));
        bind("padding", &no_padding);
    }
    const auto run = [&](const int64_t* first, int64_t count) {
        const int64_t shape[] = {1, count};
        check(tk_context_set_shape(context, ids, 2, shape));
        check(tk_context_set_address(context, ids, first));
        check(tk_context_run(context));
    };

    // Prefill, in the longest chunks that the first profile takes.
    tk_range range;
    check(tk_engine_range(engine, 0, ids, &range, nullptr));
    const int64_t chunk = range.max.values[1], length = int64_t(prompt.size());
    for (int64_t start = 0; start < length; start += chunk) run(&prompt[start], std::min(chunk, length - start));

    // Decode. A run with no ids goes on from the last token.
    std::istringstream listed(tk_engine_metadata(engine, "stop_tokens"));
    const std::set<int64_t> stop_tokens{std::istream_iterator<int64_t>(listed), std::istream_iterator<int64_t>()};
    const int64_t room = std::strtoll(tk_engine_metadata(engine, "context"), nullptr, 10) - length;
    int64_t left = std::min<int64_t>(std::strtoll(argv[2], nullptr, 10), room);
    while (left > 0 && stop_tokens.count(token) == 0) {
        std::printf("%lld ", static_cast<long long>(token));
        std::fflush(stdout);
        if (--left > 0) run(prompt.data(), 0);
    }
    std::printf("\n");
    tk_context_free(context);
    tk_engine_free(engine);
}
