// What a call of enqueueV3 costs the host, beyond launching a CUDA graph of the same kernels:
//
//     nvcc -O2 -std=c++17 benchmarks/cpp_overhead.cpp -I P/include -L P/lib -ltensorkiln -o cpp_overhead
//     ./cpp_overhead model.engine
//
// The inputs have their opt shapes, and are small numbers. The graph is captured from the same context, and each
// way's outputs are compared.

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <functional>
#include <iterator>

namespace {

constexpr int rounds = 200, callsARound = 8;

struct Logger : nvinfer1::ILogger {
    void log(Severity, const char* message) noexcept override { std::puts(message); }
};

void require(bool condition, const char* what) {
    if (condition) return;
    std::printf("Can't %s.\n", what);
    std::exit(1);
}

struct Tensor {
    const char* name;
    bool isInput;
    size_t bytes;
    // Two places that it can be in.
    void* addresses[2];
};

std::vector<Tensor> allocate(const nvinfer1::ICudaEngine& engine, nvinfer1::IExecutionContext& context) {
    std::vector<Tensor> tensors;
    for (int at = 0; at < engine.getNbIOTensors(); ++at) {
        const char* name = engine.getIOTensorName(at);
        Tensor tensor{name, engine.getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT, 0, {}};
        if (tensor.isInput)
            context.setInputShape(name, engine.getProfileShape(name, 0, nvinfer1::OptProfileSelector::kOPT));
        tensor.bytes = context.getMaxOutputSize(name);
        for (void*& address : tensor.addresses) {
            require(cudaMalloc(&address, tensor.bytes) == cudaSuccess, "allocate");
            cudaMemset(address, engine.getTensorDataType(name) == nvinfer1::DataType::kFLOAT ? 0x3E : 0, tensor.bytes);
        }
        context.setTensorAddress(name, tensor.addresses[0]);
        tensors.push_back(tensor);
    }
    cudaDeviceSynchronize();
    return tensors;
}

// They are cleared, so that the next way must write them again.
std::string takeOutputs(const std::vector<Tensor>& tensors) {
    std::string all;
    for (const Tensor& tensor : tensors) {
        if (tensor.isInput) continue;
        all.resize(all.size() + tensor.bytes);
        cudaMemcpy(&all[all.size() - tensor.bytes], tensor.addresses[0], tensor.bytes, cudaMemcpyDeviceToHost);
        cudaMemset(tensor.addresses[0], 0xFF, tensor.bytes);
    }
    cudaDeviceSynchronize();
    return all;
}

}  // namespace

int main(int argc, char** argv) {
    require(argc == 2, "go on without an engine's path");
    std::ifstream file(argv[1], std::ios::binary);
    const std::string plan(std::istreambuf_iterator<char>(file), {});
    Logger logger;
    const std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
    const std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine != nullptr, "load the engine");
    const std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
    const std::vector<Tensor> tensors = allocate(*engine, *context);

    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    cudaStreamCreate(&stream);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    require(context->enqueueV3(stream) && cudaStreamEndCapture(stream, &graph) == cudaSuccess, "capture a run");
    require(cudaGraphInstantiateWithFlags(&replay, graph, 0) == cudaSuccess, "instantiate the graph");

    int calls = 0;
    const std::pair<const char*, std::function<bool()>> ways[] = {
        {"cudaGraphLaunch", [&] { return cudaGraphLaunch(replay, stream) == cudaSuccess; }},
        {"enqueueV3", [&] { return context->enqueueV3(stream); }},
        {"enqueueV3, new addresses", [&] {
             ++calls;
             for (const Tensor& tensor : tensors) context->setTensorAddress(tensor.name, tensor.addresses[calls % 2]);
             return context->enqueueV3(stream);
         }}};
    std::vector<double> times[std::size(ways)];
    std::string wanted;
    for (int round = 0; round < rounds; ++round) {
        for (size_t way = 0; way < std::size(ways); ++way) {
            const auto started = std::chrono::steady_clock::now();
            for (int call = 0; call < callsARound; ++call) require(ways[way].second(), "run");
            const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - started;
            times[way].push_back(taken.count() / callsARound);
            require(cudaStreamSynchronize(stream) == cudaSuccess, "wait");
            const std::string got = takeOutputs(tensors);
            if (wanted.empty()) wanted = got;
            require(got == wanted && got.find_first_not_of('\xFF') != std::string::npos, "get the same outputs");
        }
    }
    for (size_t way = 0; way < std::size(ways); ++way) {
        std::sort(times[way].begin(), times[way].end());
        const double median = times[way][rounds / 2];
        std::printf("%d kernels  %-26s%7.2f us a call, %+6.2f us\n", engine->getNbLayers(), ways[way].first, median,
                    median - times[0][rounds / 2]);
    }
}
