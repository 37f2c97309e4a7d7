// The builder's settings and callbacks, the parser, and what happens when Python ends.

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "checks.hpp"

namespace {

void addProduct(Build& b, const Dims& dims) {
    ITensor* x = b.network->addInput("x", DataType::kFLOAT, dims);
    b.output(b.network->addConvolutionNd(*x, 1, DimsHW{1, 1}, b.weights(Floats{3}), {}), "y");
}

struct Monitor : IProgressMonitor {
    std::function<bool()> onStep = [] { return true; };
    int open = 0, phases = 0;

    void phaseStart(const char*, const char* parent, int32_t) override {
        CHECK((parent == nullptr) == (open++ == 0));
        ++phases;
    }
    bool stepComplete(const char*, int32_t) override { return onStep(); }
    void phaseFinish(const char*) override { --open; }
};

CASE(timing_caches_monitors_and_tactic_sources) {
    Build b;
    Monitor monitor;
    addProduct(b, Dims4{1, 1, 1, 2});
    b.config->setBuilderOptimizationLevel(1);
    b.config->setProgressMonitor(&monitor);
    b.config->setFlag(BuilderFlag::kSTRICT_TYPES);
    CHECK(b.config->getFlags() == (1U << uint32_t(BuilderFlag::kSTRICT_TYPES) | 1U << uint32_t(BuilderFlag::kTF32)));
    CHECK(b.config->setTacticSources(8) && b.config->getTacticSources() == 8 &&
          b.config->getProgressMonitor() == &monitor);
    b.config->setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, SIZE_MAX);
    CHECK(b.config->getMaxWorkspaceSize() == size_t{INT64_MAX});

    const std::unique_ptr<ITimingCache> empty(b.config->createTimingCache(nullptr, 0));
    CHECK(b.config->setTimingCache(*empty, false));
    b.config->setFlag(BuilderFlag::kERROR_ON_TIMING_CACHE_MISS);
    CHECK(b.builder->buildEngineWithConfig(*b.network, *b.config) == nullptr && logger.said("lacks a tactic"));
    b.config->clearFlag(BuilderFlag::kERROR_ON_TIMING_CACHE_MISS);
    b.finish();
    const std::unique_ptr<IHostMemory> saved(b.config->getTimingCache()->serialize());
    const std::unique_ptr<ITimingCache> filled(b.config->createTimingCache(saved->data(), saved->size()));
    b.config->setTimingCache(*filled, false);
    b.config->setFlag(BuilderFlag::kERROR_ON_TIMING_CACHE_MISS);
    b.finish();
    CHECK(isClose(b.run({1, 2})["y"], {3, 6}) && monitor.phases > 0 && monitor.open == 0);

    monitor.onStep = [] { return false; };
    CHECK(b.builder->buildSerializedNetwork(*b.network, *b.config) == nullptr && logger.said("cancelled"));
}

CASE(version_7s_builder_and_an_implicit_batch) {
    Build b(true);
    addProduct(b, DimsCHW{1, 1, 2});
    b.builder->setMaxBatchSize(3);
    b.builder->setMaxWorkspaceSize(1U << 20U);
    const std::unique_ptr<ICudaEngine> engine(b.builder->buildCudaEngine(*b.network));
    b.builder.reset();
    CHECK(b.network->hasImplicitBatchDimension());
    const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
    CHECK(engine->getMaxBatchSize() == 3 && engine->getBindingDimensions(1) == Dims3{1, 1, 2} &&
          !engine->bindingIsInput(1));
    Floats x{1, 2, 3, 4}, y(4);
    void* bindings[] = {x.data(), y.data()};
    CHECK(!context->executeV2(bindings) && logger.said("Run it with enqueue or execute"));
    CHECK(context->execute(2, bindings) && isClose(y, {3, 6, 9, 12}));
    CHECK(!context->execute(4, bindings) && logger.said("takes 1 to 3"));
}

CASE(the_parser) {
    Build b;
    const std::unique_ptr<nvonnxparser::IParser> parser(nvonnxparser::createParser(*b.network, logger));
    CHECK(!parser->parse("junk", 4) && logger.said("MODEL_DESERIALIZE_FAILED"));
    CHECK(!parser->parseFromFile("absent.onnx", 0) && logger.said("absent.onnx") && parser->getNbErrors() == 2);
    CHECK(parser->getError(1)->code() == nvonnxparser::ErrorCode::kMODEL_DESERIALIZE_FAILED);
    parser->clearErrors();
    // The test has put a convolution by 3 there.
    CHECK(parser->supportsOperator("Conv") && parser->parseFromFile("modèle 模型.onnx", 0) &&
          parser->getNbErrors() == 0);
    auto* conv = dynamic_cast<IConvolutionLayer*>(b.network->getLayer(0));
    CHECK(conv != nullptr && *static_cast<const float*>(conv->getKernelWeights().values) == 3);
    CHECK(parser->getLayerOutputTensor(conv->getName(), 0) == conv->getOutput(0));
    conv->setBiasWeights(b.weights(Floats{100}));
    b.finish();
    CHECK(isClose(b.run({1, 2})[b.engine->getIOTensorName(1)], {103, 106}));
}

struct Throwing : IInt8MinMaxCalibrator {
    int32_t getBatchSize() const override { return 1; }
    bool getBatch(void**, const char**, int32_t) override { throw std::runtime_error("no photos"); }
    const void* readCalibrationCache(size_t&) override { return nullptr; }
    void writeCalibrationCache(const void*, size_t) override {}
};

CASE(an_exception_in_a_callback_fails_only_the_build) {
    Build b;
    Throwing calibrator;
    addProduct(b, Dims4{1, 1, 1, 2});
    b.config->setFlag(BuilderFlag::kINT8);
    b.config->setInt8Calibrator(&calibrator);
    CHECK(b.builder->buildSerializedNetwork(*b.network, *b.config) == nullptr &&
          logger.problems.find("Calibrator: no photos") == 0 && logger.said("gave no batch"));
    b.config->setInt8Calibrator(nullptr);
    b.config->clearFlag(BuilderFlag::kINT8);
    b.finish();
}

CASE(python_is_killed_in_a_build) {
    Build b;
    Monitor monitor;
    monitor.onStep = [] {
        int child = 0;
        std::ifstream("python.pid") >> child;
        return child > 0 && kill(child, SIGKILL) == 0;
    };
    addProduct(b, Dims4{1, 1, 1, 2});
    b.config->setProgressMonitor(&monitor);
    CHECK(b.builder->buildEngineWithConfig(*b.network, *b.config) == nullptr && logger.said("has ended by signal 9"));
    CHECK(b.network->getInput(0) == nullptr && logger.said("has ended"));
    Build again;
    addProduct(again, Dims4{1, 1, 1, 2});
    again.finish();
}

CASE(a_server_that_blocks_signals_and_has_no_standard_error) {
    sigset_t all;
    sigfillset(&all);
    CHECK(sigprocmask(SIG_BLOCK, &all, nullptr) == 0 && signal(SIGCHLD, SIG_IGN) != SIG_ERR);
    CHECK(fcntl(STDERR_FILENO, F_SETFD, FD_CLOEXEC) == 0);
    const Build b;
    int child = 0;
    std::ifstream("python.pid") >> child;
    const std::filesystem::path facts = "/proc/" + std::to_string(child);
    std::ifstream status(facts / "status");
    std::map<std::string, std::string> masks;
    for (std::string key; status >> key;) std::getline(status, masks[key]);
    CHECK(std::stoull(masks["SigBlk:"], nullptr, 16) == 0);
    CHECK((std::stoull(masks["SigIgn:"], nullptr, 16) >> (SIGCHLD - 1) & 1U) == 0);
    CHECK(std::filesystem::read_symlink(facts / "fd/2") == "/dev/null");
    CHECK(kill(child, SIGKILL) == 0 && b.network->getInput(0) == nullptr && logger.said("ended in an unknown way"));
}

CASE(threads_share_a_builder) {
    const Build b;
    std::vector<std::thread> threads;
    for (int64_t size = 1; size <= 4; ++size) {
        threads.emplace_back([&b, size] {
            const std::unique_ptr<INetworkDefinition> network(b.builder->createNetworkV2(0U));
            ITensor* tensor = network->addInput("x", DataType::kFLOAT, shape({size}));
            for (int count = 0; count < 50; ++count)
                tensor = network->addUnary(*tensor, UnaryOperation::kNEG)->getOutput(0);
            CHECK(tensor->getDimensions() == shape({size}) && network->getNbLayers() == 50);
        });
    }
    for (std::thread& thread : threads) thread.join();
}

}  // namespace
