#include "matching.hpp"

#include <algorithm>

#include "driver.hpp"
#include "system.hpp"

namespace tk {
namespace {

// From Hopper on, kernels use instructions that only their exact architecture has.
constexpr int first_exact_capability = 90;

using Reasons = std::vector<std::string>;

// The N of cuda:N, or -1.
int ordinal_in(const std::string& name) {
    if (name == "auto" || name == "cpu" || name == "cuda") return -1;
    const size_t digits = std::string_view("cuda:").size();
    if (name.rfind("cuda:", 0) != 0 || name.size() == digits || name.size() > digits + 4 ||
        name.find_first_not_of("0123456789", digits) != std::string::npos) {
        fail(TK_ERROR_DEVICE, quote(name), " is not a device to run on. Choose cpu, cuda or cuda:N.");
    }
    return std::stoi(name.substr(digits));
}

// A cubin also runs on later minor versions of its generation.
bool fits(const Programs& programs, const cuda::Card& card) {
    for (const Program& program : programs) {
        for (const Entry& entry : program.entries) {
            if (entry.shared_bytes > static_cast<size_t>(card.shared_bytes)) return false;
        }
    }
    const int oldest = card.capability >= first_exact_capability ? card.capability : card.capability / 10 * 10;
    for (int capability = oldest; capability <= card.capability; ++capability) {
        if (programs[0].target.name == text("sm_", capability)) return true;
    }
    return false;
}

// `instead` becomes the device to rebuild for.
Match on_a_gpu(const Plan& plan, int ordinal, Reasons& reasons, std::string& instead) {
    std::vector<cuda::Card> cards;
    try {
        cards = cuda::cards();
    } catch (const Error& error) {
        reasons.emplace_back(error.what());
        instead = "cpu";
        return {};
    }
    if (ordinal >= static_cast<int>(cards.size())) {
        fail(TK_ERROR_DEVICE, "There is no GPU cuda:", ordinal, ". There are ", cards.size(), ", numbered from 0.");
    }
    if (ordinal >= 0) cards = {cards[ordinal]};
    instead = text("cuda:", cards[0].ordinal);
    for (const cuda::Card& card : cards) {
        std::string reason =
            text("It can't run on cuda:", card.ordinal, " (", card.name, ", sm_", card.capability, ").");
        for (const Programs& programs : plan.targets) {
            if (!programs[0].target.is_gpu || !fits(programs, card)) continue;
            try {
                cuda::require_version(programs[0].target.driver_version);
            } catch (const Error& error) {
                reason = error.what();
                continue;
            }
            return {open_gpu(card.ordinal), &programs};
        }
        reasons.push_back(reason);
    }
    return {};
}

Match on_the_cpu(const Plan& plan, unsigned threads, Reasons& reasons) {
    for (const Programs& programs : plan.targets) {
        const Target& target = programs[0].target;
        if (target.is_gpu) continue;
        const std::vector<std::string> missing = missing_features(target.features);
        if (missing.empty()) return {open_cpu(threads), &programs};
        reasons.push_back(text("For ", target.name, ", this processor lacks ", joined(missing), "."));
    }
    return {};
}

}  // namespace

Match open_device(const Plan& plan, const Opening& opening) {
    const int ordinal = ordinal_in(opening.device);
    const bool is_free = opening.device == "auto";
    const bool has_gpu_code = std::any_of(plan.targets.begin(), plan.targets.end(),
                                          [](const Programs& programs) { return programs[0].target.is_gpu; });
    Match match{};
    Reasons reasons;
    std::string instead = is_free ? "cpu" : opening.device;
    if (has_gpu_code && opening.device != "cpu") match = on_a_gpu(plan, ordinal, reasons, instead);
    if (!match.device && (is_free || opening.device == "cpu")) match = on_the_cpu(plan, opening.threads, reasons);
    if (match.device) return match;

    if (reasons.empty()) reasons.push_back(text("It can't run on ", opening.device, "."));
    std::vector<std::string> names, command{"tensorkiln", "build", plan.model, "-o", opening.path, "--device", instead};
    for (const Programs& programs : plan.targets) names.push_back(programs[0].target.name);
    command.insert(command.end(), plan.build_flags.begin(), plan.build_flags.end());
    std::transform(command.begin(), command.end(), command.begin(), system::shell_word);
    fail(TK_ERROR_DEVICE, "This engine was built for ", joined(names), ". ", joined(reasons, " "),
         " Rebuild it with:\n  ", joined(command, " "));
}

}  // namespace tk
